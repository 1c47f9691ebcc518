"""Turn a column of subjects or predictions into a few named groups."""

import re
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.results.bootstrap import Floats, Integers
from forechart.timeline.attributes import as_numbers

MAX_SUBGROUPS = 12  # per column, beside these two:
OTHERS, NOT_RECORDED = "all others", "not recorded"
MIN_SUBJECTS_TO_JUDGE = 11  # with each outcome, even where small counts are not suppressed
_QUARTILES = (0.25, 0.5, 0.75)
_DATE = r"^\d{4}-\d\d-\d\d"
_LEADING_ZERO = r"^0\d"  # as a code has, and no quantity
_MAX_EDGE_DIGITS = 15


def subgroup_column(name: str) -> str:
    """Return the column of predictions that holds a characteristic, which may be called "split" or "score"."""
    return f"by {name}"


def banded(values: pl.Series) -> pl.Series:
    """Return a column as text, with dates as years, and numbers that have many values as quartile bands.

    A cell such as ">60" among numbers stays as it is.
    """
    texts = (values.fill_nan(None) if values.dtype.is_float() else values).cast(pl.String)
    recorded = texts.drop_nulls()
    if recorded.str.contains(_DATE).all():
        texts = texts.str.head(4)
    numbers = as_numbers(texts)
    if 2 * numbers.count() <= len(recorded) or recorded.str.contains(_LEADING_ZERO).any():
        return texts
    if numbers.drop_nulls().n_unique() <= MAX_SUBGROUPS:
        return texts.str.replace(r"\.0+$", "")
    edges = _band_edges(numbers.drop_nulls().to_numpy())
    shown = [np.format_float_positional(edge, trim="-") for edge in edges]
    names = [f"under {shown[0]}", *(f"{low} to under {high}" for low, high in pairwise(shown)), f"{shown[-1]} and over"]
    band = pl.Series(np.searchsorted(edges, numbers.fill_null(0).to_numpy(), "right"))
    return pl.Series(values.name, names).gather(band).zip_with(numbers.is_not_null(), texts)


def _band_edges(numbers: Floats) -> list[float]:
    """Return the quartiles, with as few digits as keep them apart and above the lowest number."""
    above_lowest = numbers[numbers > numbers.min()]
    quartiles = np.unique(np.quantile(numbers, _QUARTILES, method="nearest").clip(min=above_lowest.min()))
    for digits in range(2, _MAX_EDGE_DIGITS):
        edges = [float(f"{quartile:.{digits}g}") for quartile in quartiles]
        if (np.diff([numbers.min(), *edges]) > 0).all():
            break
    return edges


def reading_order(value: str) -> tuple[bool, bool, float, str]:
    """Return a key that sorts bands and numbers from low to high, then words, then those that are no one value."""
    number = re.match(r"-?\d+(\.\d+)?", value)
    return (
        value in (OTHERS, NOT_RECORDED),
        not value.startswith("under "),
        float(number[0]) if number else np.inf,
        value,
    )


def subgroups(values: pl.Series, subjects: Integers) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """Yield each group's name and rows, if there are several. Beyond the largest twelve, values are taken together."""
    rows = pl.DataFrame({"value": values.cast(pl.String), "subject": subjects})
    sizes = rows.drop_nulls().group_by("value").agg(pl.col("subject").n_unique())
    rare = sizes.sort("subject", "value", descending=[True, False])["value"].slice(MAX_SUBGROUPS)
    names = rows["value"].replace(rare, OTHERS).fill_null(NOT_RECORDED)
    if names.n_unique() > 1:
        for name in sorted(names.unique(), key=reading_order):
            yield name, (names == name).to_numpy()
