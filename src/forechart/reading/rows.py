"""A batch of rows from any table, with a way to read each type of cell."""

from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from forechart.reading.column import BLANKS, Column
from forechart.reading.conventions import Conventions
from forechart.reading.numbers import read_answers, read_numbers
from forechart.reading.times import Times, read_times
from forechart.timeline import TableAccount

MAX_NOTE_CHARACTERS = 5_000_000
ROW = "(row)"


@dataclass(frozen=True)
class Rows:
    """Columns go by our names. One that the table lacks reads as all missing."""

    table: str
    source: str
    frame: pl.DataFrame  # with each row's number in ROW
    headers: dict[str, str]  # the user's name for each column
    conventions: Conventions
    inferred_format: dict[str, str]

    @property
    def account(self) -> TableAccount:
        return self.conventions.ledger.table(self.table)

    def has(self, name: str) -> bool:
        return name in self.frame.columns

    def column(self, name: str) -> Column:
        values = self.frame[name] if self.has(name) else pl.repeat(None, self.frame.height, eager=True)
        return Column(self.source, self.headers.get(name, name), values, self.frame[ROW], self.inferred_format)

    def drop(self, unwanted: pl.Series, reason: str) -> Self:
        return replace(self, frame=self.account.drop(self.frame, pl.lit(unwanted), reason))

    def text(self, name: str) -> pl.Series:
        return self.column(name).text()

    def codes(self, name: str) -> pl.Series:
        """Like `text`, but "NA" is sodium."""
        return self.column(name).text(BLANKS)

    def ids(self, name: str) -> pl.Series:
        ids = self.text(name)
        self.column(name).refuse(
            ids.str.contains(r"^\d[.,]\d+[eE]\+\d+$"),
            "ids are in scientific notation, and have lost digits",
            "Export the column again, as text.",
        )
        return ids

    def note_text(self, name: str) -> pl.Series:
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
        return read_times(self.column(name), self.conventions, births=True).earliest

    def numbers(self, name: str) -> pl.Series:
        return read_numbers(self.column(name), self.conventions)

    def answers(self, name: str) -> pl.Series:
        return read_answers(self.column(name))

    def require(self, name: str, values: pl.Series) -> pl.Series:
        self.column(name).refuse(values.is_null(), "cells are empty", "Fill them, or remove their rows.")
        return values
