"""Parse times that are written as a number of minutes, or of another unit, since some other time."""

from datetime import timedelta
from zoneinfo import ZoneInfo

import polars as pl

from forechart.reading.column import Column
from forechart.reading.conventions import Conventions
from forechart.reading.numbers import read_numbers
from forechart.reading.times import Times, to_wall_clock
from forechart.timeline.schema import INSTANT, TIME

_MAX_OFFSET = timedelta(days=150 * 365)
_COARSE_UNITS = ("hours", "days")


def read_offsets(column: Column, origins: Times, unit: str, conventions: Conventions) -> Times:
    """Add each cell's offset to its origin. A whole number of hours or days could mean any time within the next one."""
    step = timedelta(**{unit: 1})
    numbers = read_numbers(column, conventions)
    column.refuse(
        column.text().is_not_null() & ~(numbers.abs() <= _MAX_OFFSET / step).fill_null(False),
        f"cells are no number of {unit}",
        "Check `offsets` in the table's section, and list any placeholder under `missing`.",
    )
    elapsed = (numbers * (step / INSTANT)).round().cast(pl.Int64)
    slack = (numbers == numbers.floor()).cast(pl.Int64) * (step // INSTANT - 1 if unit in _COARSE_UNITS else 0)
    earliest = _after(origins.earliest, elapsed, conventions.timezone)
    latest = _after(origins.latest, elapsed + slack, conventions.timezone)
    return Times(earliest, latest, pl.repeat(False, len(numbers), eager=True))


def _after(origins: pl.Series, microseconds: pl.Series, timezone: str | None) -> pl.Series:
    """Return what the clock showed so long after each origin, allowing for clocks that changed in between."""
    elapsed = microseconds.cast(pl.Duration("us"))
    if timezone is None:
        return origins + elapsed
    zone, distinct = ZoneInfo(timezone), origins.drop_nulls().unique()
    offsets = pl.Series([zone.utcoffset(origin.replace(fold=1)) for origin in distinct], dtype=pl.Duration("us"))
    in_utc = origins.replace_strict(distinct, distinct - offsets, default=None, return_dtype=TIME)
    return to_wall_clock(in_utc + elapsed, zone)
