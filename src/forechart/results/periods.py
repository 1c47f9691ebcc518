"""Months, quarters and years. Each is numbered from the year 0, and has a name that sorts in time."""

from dataclasses import dataclass

import polars as pl

_MONTHS_PER_YEAR = 12


@dataclass(frozen=True)
class Period:
    per_year: int
    pattern: str

    def number_of(self, time: pl.Expr) -> pl.Expr:
        months = time.dt.year().cast(pl.Int64) * _MONTHS_PER_YEAR + time.dt.month() - 1
        return months * self.per_year // _MONTHS_PER_YEAR

    def name(self, number: int) -> str:
        year, part = divmod(number, self.per_year)
        return self.pattern.format(year=year, part=part + 1)


PERIODS = {
    "month": Period(12, "{year}-{part:02}"),
    "quarter": Period(4, "{year}-Q{part}"),
    "year": Period(1, "{year}"),
}


def with_periods(rows: pl.DataFrame, period: Period) -> pl.DataFrame:
    """Add the name of each prediction's period as its `group`, and its number as its `position`."""
    rows = rows.with_columns(position=period.number_of(pl.col("prediction_time")))
    names = {number: period.name(number) for number in rows["position"].drop_nulls().unique()}
    return rows.with_columns(group=pl.col("position").replace_strict(names, default=None, return_dtype=pl.String))
