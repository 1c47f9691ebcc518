"""Hold one column of a batch of rows, and report invalid cells by their row numbers."""

from dataclasses import dataclass
from typing import NoReturn

import polars as pl

from forechart.errors import InputError

# Spellings of an empty cell. BLANKS is for codes and notes, where a word such as "NA" can be a real value.
BLANKS = ["", "NULL", "null", "Null", "\\N"]
MISSING = [*BLANKS, "NA", "N/A", "n/a", "na", "#N/A", "NaN", "nan", "NAN", "NaT", "None", "<NA>", ".", "-"]

_FLOAT_EXACT_INTEGER_LIMIT = 2**53


@dataclass(frozen=True)
class Column:
    """A column's raw cells, with the file, column name and row numbers that an error message needs."""

    source: str
    name: str
    values: pl.Series
    row_numbers: pl.Series
    inferred_format: dict[str, str]  # what earlier batches of this file showed, such as the order of day and month

    def text(self, missing: list[str] = MISSING) -> pl.Series:
        """Return the cells as stripped strings, with null for each spelling in `missing`."""
        values = self.values
        if values.dtype.is_nested() or values.dtype == pl.Binary:
            self.refuse(values.is_not_null(), "cells hold nested or binary data", "Export plain values.")
        if values.dtype.is_float():
            # A table with one missing id turns the others into floats.
            has_lost_digits = values.is_finite() & (values.abs() >= _FLOAT_EXACT_INTEGER_LIMIT)
            self.refuse(has_lost_digits, "numbers have lost digits", "Export as text.")
            values = values.cast(pl.String).str.strip_suffix(".0")
        stripped = pl.first().cast(pl.String).str.strip_chars()
        return values.to_frame().select(pl.when(~stripped.is_in(missing)).then(stripped)).to_series()

    def refuse(self, bad: pl.Series, problem: str, fix: str) -> None:
        """Raise an InputError if any cell is marked as `bad`."""
        if bad.any():
            self.fail(bad, problem, fix)

    def fail(self, bad: pl.Series, problem: str, fix: str) -> NoReturn:
        """Raise an InputError that counts the `bad` cells and gives the row of the first.

        The cell itself is never quoted, because it may identify a patient.
        """
        rows = self.row_numbers.filter(bad.fill_null(False))
        raise InputError(f"{self.source}, column '{self.name}': {len(rows)} {problem} (first in row {rows[0]}).", fix)
