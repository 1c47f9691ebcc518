"""The number of magnitude bins. It stands alone so that networks can import it without numpy or polars."""

MAGNITUDE_BINS = 256
