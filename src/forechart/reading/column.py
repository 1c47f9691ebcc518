"""One column of a batch of rows, able to say where its bad cells are."""

from dataclasses import dataclass
from typing import NoReturn

import polars as pl

from forechart.errors import InputError

BLANKS = ["", "NULL", "null", "Null", "\\N"]
MISSING = [*BLANKS, "NA", "N/A", "n/a", "na", "#N/A", "NaN", "nan", "NAN", "NaT", "None", "<NA>", ".", "-"]


@dataclass(frozen=True)
class Column:
    source: str
    name: str
    values: pl.Series
    row_numbers: pl.Series
    inferred_format: dict[str, str]  # what earlier batches of this file showed, such as the order of day and month

    def text(self, missing: list[str] = MISSING) -> pl.Series:
        values = self.values
        if values.dtype.is_nested() or values.dtype == pl.Binary:
            self.refuse(values.is_not_null(), "cells hold nested or binary data", "Export plain values.")
        if values.dtype.is_float():
            # A table with one missing id turns the others into floats.
            self.refuse(values.is_finite() & (values.abs() >= 2**53), "numbers have lost digits", "Export as text.")
            values = values.cast(pl.String).str.strip_suffix(".0")
        stripped = pl.first().cast(pl.String).str.strip_chars()
        return values.to_frame().select(pl.when(~stripped.is_in(missing)).then(stripped)).to_series()

    def refuse(self, bad: pl.Series, problem: str, fix: str) -> None:
        if bad.any():
            self.fail(bad, problem, fix)

    def fail(self, bad: pl.Series, problem: str, fix: str) -> NoReturn:
        # Point at the cell without quoting it: it may identify a patient.
        rows = self.row_numbers.filter(bad.fill_null(False))
        raise InputError(f"{self.source}, column '{self.name}': {len(rows)} {problem} (first in row {rows[0]}).", fix)
