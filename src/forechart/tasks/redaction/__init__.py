"""Removing from a chart what would give its outcome away. Any task can use it."""
