"""Hold one column of a batch of rows, and report invalid cells by their row numbers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

import polars as pl

from forechart.errors import InputError
from forechart.timeline import TableAccount

# Spellings of an empty cell. BLANKS is for codes and notes, where a word such as "NA" can be a real value.
BLANKS = ["", "NULL", "null", "Null", "\\N"]
MISSING = [*BLANKS, "NA", "N/A", "n/a", "na", "#N/A", "NaN", "nan", "NAN", "NaT", "None", "<NA>", ".", "-"]

_FLOAT_EXACT_INTEGER_LIMIT = 2**53


@dataclass
class Evidence:
    """What one file's cells have shown so far about one of its conventions, such as the order of day and month."""

    votes: Counter[str] = field(default_factory=Counter)  # cells that can be read in only one way
    first_rows: dict[str, int] = field(default_factory=dict)  # of the cells that voted for each choice
    ambiguous: int = 0  # cells whose meaning depends on the choice


EvidenceByFile = dict[tuple[int, str], Evidence]  # by file number and setting


@dataclass(frozen=True)
class Origin:
    """The table and the files that rows come from. Small files are read together, so a batch may have several."""

    table: str
    account: TableAccount
    sources: Sequence[str]  # what messages call each file
    delimiter: str | None = None
    evidence: EvidenceByFile = field(default_factory=dict)


@dataclass(frozen=True)
class Column:
    """A column's raw cells, with the name, files and row numbers that an error message needs."""

    name: str
    values: pl.Series
    row_numbers: pl.Series
    file_numbers: pl.Series  # positions in the origin's `sources`
    origin: Origin

    def text(self, missing: list[str] = MISSING, *, strip: bool = True) -> pl.Series:
        """Return the cells as strings, stripped by default, with null for each spelling in `missing`."""
        values = self.values
        if values.dtype.is_nested() or values.dtype == pl.Binary:
            self.refuse(values.is_not_null(), "cells hold nested or binary data", "Export plain values.")
        if values.dtype.is_float():
            # A table with one missing id turns the others into floats.
            has_lost_digits = values.is_finite() & (values.abs() >= _FLOAT_EXACT_INTEGER_LIMIT)
            self.refuse(has_lost_digits, "numbers have lost digits", "Export as text.")
            values = values.cast(pl.String).str.strip_suffix(".0")
        if values.dtype == pl.Null:
            return values.cast(pl.String)
        cells = values.cast(pl.String)
        if strip and not values.dtype.is_numeric():
            cells = cells.str.strip_chars()
        return cells.to_frame().select(pl.when(~pl.first().is_in(missing)).then(pl.first())).to_series()

    def where(self, wanted: pl.Series) -> "Column":
        """Return the column with only the `wanted` cells, and nulls for the others, which then cost little to read."""
        return replace(self, values=pl.select(pl.when(wanted).then(self.values)).to_series())

    def refuse(self, bad: pl.Series, problem: str, fix: str) -> None:
        """Raise an InputError if any cell is marked as `bad`."""
        if bad.any():
            self.fail(bad, problem, fix)

    def fail(self, bad: pl.Series, problem: str, fix: str) -> NoReturn:
        """Raise an InputError that names the first file with `bad` cells, counts them and gives the first one's row.

        The cell itself is never quoted, because it may identify a patient.
        """
        bad = bad.fill_null(False)
        file_number = self.file_numbers.filter(bad)[0]
        rows = self.row_numbers.filter(bad & (self.file_numbers == file_number))
        place = f"{self.origin.sources[file_number]}, column '{self.name}'"
        raise InputError(f"{place}: {len(rows)} {problem} (first in row {rows[0]}).", fix)
