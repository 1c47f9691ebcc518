"""Finding ids that a spreadsheet or a database has respelt."""

import polars as pl


def look_alikes(ids: pl.Series, others: pl.Series) -> pl.Series:
    """Return the `ids` that are not among the `others`, but would be if leading zeros and case were ignored."""
    unmatched = ids.filter(~ids.is_in(others.implode()))
    return unmatched.filter(_loosely(unmatched).is_in(_loosely(others).implode()))


def _loosely(ids: pl.Series) -> pl.Series:
    return ids.str.to_lowercase().str.replace(r"^(\D*?)0+(\d)", "$1$2")
