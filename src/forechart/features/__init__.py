"""Turning charts into numbers. Any model may use these."""

MAGNITUDE_BINS = 256  # of a numeric value; here, so that networks can import it without numpy or polars
