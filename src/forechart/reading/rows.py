"""Hold a batch of rows from any table, and parse its columns by type."""

import zlib
from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from forechart.reading.column import BLANKS, Column, Origin
from forechart.reading.conventions import Conventions
from forechart.reading.markup import plain_notes
from forechart.reading.numbers import read_ages, read_booleans, read_numbers
from forechart.reading.offsets import read_offsets
from forechart.reading.times import Times, read_times
from forechart.timeline import TableAccount

MAX_NOTE_CHARACTERS = 5_000_000
ROW = "(row)"  # the column of row numbers
FILE = "(file)"  # the column of file numbers
_HAD_PLACEHOLDER = "({} had a placeholder)"
_ORIGIN_COLUMNS = [f"(origin {part})" for part in Times._fields]

_WHOLE_NUMBER_WITH_FRACTION = r"^(-?\d+)[.,]0{1,2}$"  # as pandas writes an integer column that has a gap
_GROUPED_NUMBER = r"^[1-9]\d{0,2}(,\d{3})+$"
_ROUND_NUMBER = r"^\de\+(0\d|1[0-4])$"  # as R writes 100000
SCIENTIFIC_NOTATION = r"^\d[.,]\d+[eE]\+\d+$"


def file_id(source: str) -> int:
    return zlib.crc32(source.encode(errors="surrogateescape"))


def _whole_numbers(cells: pl.Series) -> pl.Series | None:
    """Return the cells as text if each is empty or a whole number, and so needs no tidying. This is the fast path."""
    if cells.dtype.is_integer() or cells.dtype == pl.Null:
        return cells.cast(pl.String)
    if cells.dtype != pl.String:
        return None
    is_number = cells.cast(pl.Int64, strict=False).is_not_null()
    if is_number.all():
        return cells
    if not (is_number | (cells == "")).all():
        return None
    return cells.zip_with(is_number, cells.clear(1))


@dataclass(frozen=True)
class Rows:
    """A batch of rows, whose columns have their standard names.

    A column that the table lacks reads as all missing.
    """

    frame: pl.DataFrame  # with each row's number in ROW, and its file's in FILE
    headers: dict[str, str]  # the user's name for each column
    conventions: Conventions
    origin: Origin
    offset_unit: str | None = None  # if its times are offsets

    @property
    def table(self) -> str:
        return self.origin.table

    @property
    def account(self) -> TableAccount:
        """The ledger's counts for this table."""
        return self.origin.account

    @property
    def source(self) -> str:
        """What messages call the batch's first file."""
        return self.origin.sources[int(self.frame[FILE][0])]

    @property
    def files(self) -> pl.Series:
        """A number for each row's file, which tells it from every other file of the dataset."""
        numbers = self.frame[FILE]
        present = numbers.unique().to_list()
        if len(present) == 1:
            return pl.Series(FILE, [file_id(self.source)], pl.UInt32).new_from_index(0, len(numbers))
        return numbers.replace_strict(
            present, [file_id(self.origin.sources[n]) for n in present], return_dtype=pl.UInt32
        )

    def has(self, name: str) -> bool:
        return name in self.frame.columns

    def column(self, name: str) -> Column:
        """Return a column's raw cells, which are all null if the table lacks it."""
        values = self.frame[name] if self.has(name) else pl.Series(name).clear(self.frame.height)
        return Column(self.headers.get(name, name), values, self.frame[ROW], self.frame[FILE], self.origin)

    def drop(self, unwanted: pl.Series, reason: str) -> Self:
        """Return the batch without the `unwanted` rows, and count them in the ledger under `reason`."""
        return replace(self, frame=self.account.drop(self.frame, pl.lit(unwanted), reason))

    def with_cells(self, name: str, cells: pl.Series) -> Self:
        """Return the batch with these cells in a column."""
        return replace(self, frame=self.frame.with_columns(cells.alias(name)))

    def without_placeholders(self, name: str, is_placeholder: pl.Series) -> Self:
        """Return the batch with these cells of a column emptied. `had_placeholder` tells them from empty ones."""
        emptied = pl.when(~is_placeholder).then(pl.col(name)).alias(name)
        return replace(
            self, frame=self.frame.with_columns(emptied, is_placeholder.alias(_HAD_PLACEHOLDER.format(name)))
        )

    def counted_from(self, origins: Times, unit: str) -> Self:
        """Return the batch with its times read as offsets from these origins, in a unit such as "minutes"."""
        columns = dict(zip(_ORIGIN_COLUMNS, origins, strict=True))
        return replace(self, frame=self.frame.with_columns(**columns), offset_unit=unit)

    def origins(self) -> Times:
        """Return the times that `counted_from` was given."""
        return Times(*self.frame.select(_ORIGIN_COLUMNS))

    def had_placeholder(self, name: str) -> pl.Series:
        return self.column(_HAD_PLACEHOLDER.format(name)).values.cast(pl.Boolean).fill_null(False)

    def text(self, name: str) -> pl.Series:
        """Read a column as stripped text, with null for spellings of a missing value such as "N/A"."""
        return self.column(name).text()

    def codes(self, name: str) -> pl.Series:
        """Read a column as text in which only blanks are missing. As a code, "NA" is sodium."""
        return self.column(name).text(BLANKS)

    def ids(self, name: str) -> pl.Series:
        """Read a column of ids as text, with 12.0 as 12. Raise an InputError for ids that a spreadsheet has rounded."""
        if (plain := _whole_numbers(self.column(name).values)) is not None:
            return plain
        ids = self.text(name)
        if not ids.str.contains_any([".", ",", "+"]).any():
            return ids
        self.refuse_rounded(name, ids)
        in_full = ids.cast(pl.Float64, strict=False).cast(pl.Int64, strict=False).cast(pl.String)
        ids = in_full.zip_with(ids.str.contains(_ROUND_NUMBER).fill_null(False), ids)
        ids = ids.str.replace_all(",", "").zip_with(ids.str.contains(_GROUPED_NUMBER).fill_null(False), ids)
        return ids.str.replace(_WHOLE_NUMBER_WITH_FRACTION, "$1")

    def refuse_rounded(self, name: str, ids: pl.Series) -> None:
        """Raise an InputError for ids or codes that a spreadsheet has rounded."""
        self.column(name).refuse(
            ids.str.contains(SCIENTIFIC_NOTATION),
            "ids are in scientific notation, and have lost digits",
            "Export the column again, as text.",
        )

    def note_text(self, name: str) -> pl.Series:
        """Read a column of notes as plain text. Raise an InputError for a note that is too long."""
        text = plain_notes(self.column(name).text(BLANKS), self.account)
        self.column(name).refuse(
            text.str.len_chars() > MAX_NOTE_CHARACTERS,
            f"notes have more than {MAX_NOTE_CHARACTERS:,} characters",
            "Remove embedded attachments.",
        )
        return text

    def times(self, name: str) -> Times:
        """Read a column of dates or times. By default, midnight stands for a date."""
        if self.offset_unit:
            times = read_offsets(self.column(name), self.origins(), self.offset_unit, self.conventions)
        else:
            times = read_times(self.column(name), self.conventions)
        return times._replace(is_placeholder=times.is_placeholder | self.had_placeholder(name))

    def exact_times(self, name: str) -> Times:
        """Read a column of times in which midnight is as exact as any other."""
        return read_times(self.column(name), replace(self.conventions, midnight_is_a_date=False))

    def births(self, name: str) -> pl.Series:
        """Read a column of birth dates, in which a year alone means January 1."""
        return read_times(self.column(name), self.conventions, births=True).earliest

    def ages(self, name: str) -> pl.Series:
        return read_ages(self.column(name))

    def numbers(self, name: str) -> pl.Series:
        return read_numbers(self.column(name), self.conventions)

    def booleans(self, name: str) -> pl.Series:
        """Read a column of true-or-false cells as booleans."""
        return read_booleans(self.column(name))

    def require(self, name: str, values: pl.Series) -> pl.Series:
        """Return the `values` parsed from a column. Raise an InputError if any is missing."""
        self.column(name).refuse(values.is_null(), "cells are empty", "Fill them, or remove their rows.")
        return values
