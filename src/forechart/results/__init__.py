"""Metrics, leak checks, warnings and the suppression of small counts, as typed tables."""
