"""Turning charts into numbers. Any model may use these."""
