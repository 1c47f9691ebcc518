"""Hold a batch of rows from any table, and parse its columns by type."""

from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from forechart.reading.column import BLANKS, Column
from forechart.reading.conventions import Conventions
from forechart.reading.numbers import read_booleans, read_numbers
from forechart.reading.times import Times, read_times
from forechart.timeline import TableAccount

MAX_NOTE_CHARACTERS = 5_000_000
ROW = "(row)"  # the column of row numbers

_SCIENTIFIC_NOTATION = r"^\d[.,]\d+[eE]\+\d+$"


@dataclass(frozen=True)
class Rows:
    """A batch of rows, whose columns have their standard names.

    A column that the table lacks reads as all missing.
    """

    table: str
    source: str
    frame: pl.DataFrame  # with each row's number in ROW
    headers: dict[str, str]  # the user's name for each column
    conventions: Conventions
    inferred_format: dict[str, str]  # shared by all batches of one file

    @property
    def account(self) -> TableAccount:
        """The ledger's counts for this table."""
        return self.conventions.ledger.table(self.table)

    def has(self, name: str) -> bool:
        return name in self.frame.columns

    def column(self, name: str) -> Column:
        """Return a column's raw cells, which are all null if the table lacks it."""
        values = self.frame[name] if self.has(name) else pl.repeat(None, self.frame.height, eager=True)
        return Column(self.source, self.headers.get(name, name), values, self.frame[ROW], self.inferred_format)

    def drop(self, unwanted: pl.Series, reason: str) -> Self:
        """Return the batch without the `unwanted` rows, and count them in the ledger under `reason`."""
        return replace(self, frame=self.account.drop(self.frame, pl.lit(unwanted), reason))

    def text(self, name: str) -> pl.Series:
        """Read a column as stripped text, with null for spellings of a missing value such as "N/A"."""
        return self.column(name).text()

    def codes(self, name: str) -> pl.Series:
        """Read a column as text in which only blanks are missing. As a code, "NA" is sodium."""
        return self.column(name).text(BLANKS)

    def ids(self, name: str) -> pl.Series:
        """Read a column of ids as text. Raise an InputError for ids that a spreadsheet has rounded."""
        ids = self.text(name)
        self.column(name).refuse(
            ids.str.contains(_SCIENTIFIC_NOTATION),
            "ids are in scientific notation, and have lost digits",
            "Export the column again, as text.",
        )
        return ids

    def note_text(self, name: str) -> pl.Series:
        """Read a column of notes, with uniform line breaks. Raise an InputError for a note that is too long."""
        text = self.column(name).text(BLANKS)
        self.column(name).refuse(
            text.str.len_chars() > MAX_NOTE_CHARACTERS,
            f"notes have more than {MAX_NOTE_CHARACTERS:,} characters",
            "Remove embedded attachments.",
        )
        return text.str.replace_all(r"\r\n?", "\n")

    def times(self, name: str) -> Times:
        return read_times(self.column(name), self.conventions)

    def births(self, name: str) -> pl.Series:
        """Read a column of birth dates, in which a year alone means January 1."""
        return read_times(self.column(name), self.conventions, births=True).earliest

    def numbers(self, name: str) -> pl.Series:
        return read_numbers(self.column(name), self.conventions)

    def booleans(self, name: str) -> pl.Series:
        """Read a column of true-or-false cells as booleans."""
        return read_booleans(self.column(name))

    def require(self, name: str, values: pl.Series) -> pl.Series:
        """Return the `values` parsed from a column. Raise an InputError if any is missing."""
        self.column(name).refuse(values.is_null(), "cells are empty", "Fill them, or remove their rows.")
        return values
