"""A table's header and first rows, from which everything about it is judged."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from forechart.reading.headers import normalise_name
from forechart.sources.drafting import cells, names

SAMPLE_ROWS = 1000


@dataclass(frozen=True, eq=False)
class Sample:
    """The first rows of a table, as text under the names of its columns."""

    name: str  # what the draft calls the table
    title: str  # the part of its name that may say what it holds
    place: dict[str, Any]  # the keys that tell a section where the table is
    rows: pl.DataFrame

    @cached_property
    def columns(self) -> list[str]:
        return self.rows.columns

    def is_named(self, words: str) -> bool:
        """Check whether the table's name has one of these words."""
        return bool(re.search(rf"\b({words})\b", names.words_of(self.title)))

    def matching(self, patterns: Sequence[str]) -> list[str]:
        """List the columns whose names match, those of the first pattern first."""
        found = (name for pattern in patterns for name in self.columns if re.fullmatch(pattern, normalise_name(name)))
        return list(dict.fromkeys(found))

    def first(self, patterns: Sequence[str]) -> str | None:
        return next(iter(self.matching(patterns)), None)

    def fullest(self, columns: Sequence[str]) -> str | None:
        """Return the first of these columns that is nearly as full as any of them."""
        most = max(map(self.filled, columns), default=0)
        return next((name for name in columns if self.filled(name) >= cells.MOST * most), None)

    def filled(self, column: str) -> int:
        return self.rows.height - self.rows[column].null_count()

    def holds(self, column: str, shape: str) -> bool:
        return cells.mostly(self.rows[column], shape)

    @cached_property
    def dates(self) -> list[str]:
        """The columns that hold dates or times."""
        return [name for name in self.columns if self.holds(name, cells.DATE)]

    def times(self, *roles: Sequence[str]) -> list[str]:
        """List the columns that are named for one of these roles, and hold nothing but dates."""
        matching = self.matching([pattern for role in roles for pattern in role])
        return [name for name in matching if name in self.dates or not self.filled(name)]

    def time(self, *roles: Sequence[str]) -> str | None:
        """Return the best column of dates for the first of these roles that has one. An empty column comes last."""
        return min(self.times(*roles), key=lambda name: not self.filled(name), default=None)


def is_named_like(column: str, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, normalise_name(column)))


def named_rows(header: Sequence[str], rows: pl.DataFrame) -> pl.DataFrame:
    """Return the rows as text under the header's names, without unnamed or repeated columns, or empty rows."""
    columns: dict[str, pl.Expr] = {}
    for position, (name, dtype) in enumerate(zip(header, rows.dtypes, strict=True)):
        if normalise_name(name):
            # Without the space, polars would take a name such as "^x$" for a pattern.
            plain_name = re.sub(r"(?s)^(\^.*\$)$", r"\1 ", name.strip())
            columns.setdefault(normalise_name(name), cells.as_text(position, dtype).alias(plain_name))
    if not columns:
        return pl.DataFrame()
    frame = rows.select(columns.values())
    # Files that were joined end to end repeat their header.
    return frame.filter(pl.any_horizontal(pl.nth(position) != name for position, name in enumerate(frame.columns)))
