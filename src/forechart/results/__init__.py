"""Metrics, intervals, curves and lead time. Tables go in and tables come out."""
