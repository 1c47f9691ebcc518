"""What a database and a queried folder have in common, and a table that is read from either."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import polars as pl

from forechart.errors import InputError
from forechart.reading.headers import ColumnSpec
from forechart.reading.opened import OpenTable, loaded
from forechart.reading.subjects import SubjectFilter
from forechart.storage import fingerprint
from forechart.study.sql import Sql

_LOW_BITS = 2**32  # so that the sum of a batch's hashes cannot overflow


class SqlSource(Protocol):
    """Something that answers SQL. `label` is what error messages call the table."""

    def has(self, name: str) -> bool:
        """Check whether there is a table of this name."""

    def header(self, sql: Sql, label: str) -> list[str]:
        """Return the names of a table's columns, without reading its rows."""

    def batches(
        self, sql: Sql, label: str, columns: Sequence[str], subjects: SubjectFilter | None
    ) -> Iterator[pl.DataFrame]:
        """Yield these columns, in this order. The filter names its column as the table does."""


def as_subquery(query: str) -> str:
    """Return a query in brackets, where nothing but one SELECT is valid. It may end in a semicolon or a comment."""
    lines = query.strip().splitlines()
    while lines and (not lines[-1].strip() or lines[-1].lstrip().startswith("--")):
        lines.pop()
    return "(" + re.sub(r"[;\s]*;\s*(--[^\n']*)?$", "", "\n".join(lines)) + "\n)"


@dataclass
class SqlTable:
    """A table or query of an open source, which keeps a fingerprint of the rows that were read from it."""

    source: SqlSource
    sql: Sql
    label: str
    _hash_sums: list[int] = field(default_factory=lambda: [0, 0, 0])

    def __str__(self) -> str:
        return self.label

    @cached_property
    def header(self) -> list[str]:
        return self.source.header(self.sql, self.label)

    @property
    def fingerprint(self) -> str:
        """A hash of the cells that were read. A database promises no order of rows, so it ignores theirs."""
        return fingerprint(self._hash_sums)

    def open(self, spec: ColumnSpec, subjects: SubjectFilter | None = None) -> OpenTable:
        """Find the columns that `spec` asks for. No other column leaves the source."""
        positions = spec.locate(self.header, self.label)
        wanted = sorted(set(positions.values()))
        if subjects:
            subjects = SubjectFilter(self.header[positions[subjects.column]], subjects.ids)

        def batches() -> Iterator[pl.DataFrame]:
            first_row = 1
            for batch in self.source.batches(self.sql, self.label, [self.header[one] for one in wanted], subjects):
                batch.columns = [str(position) for position in wanted]
                self._add_to_fingerprint(batch)
                yield batch.with_row_index("row", first_row)
                first_row += batch.height

        return OpenTable(self.header, positions, map(loaded, batches()))

    def as_frame(self, spec: ColumnSpec | None) -> pl.DataFrame:
        """Read the columns that `spec` asks for, or all, into memory under the table's own names."""
        positions = sorted({*spec.locate(self.header, self.label).values()}) if spec else range(len(self.header))
        names = [self.header[position] for position in positions]
        if len(set(names)) < len(names):
            raise InputError(f"{self.label} has two columns of one name.", "Rename one with AS.")
        parts = [pl.DataFrame(schema=dict.fromkeys(names, pl.Null))]
        for batch in self.source.batches(self.sql, self.label, names, None):
            batch.columns = names
            parts.append(batch)
        return pl.concat(parts, how="vertical_relaxed")

    def _add_to_fingerprint(self, batch: pl.DataFrame) -> None:
        # A batch's types follow its cells, and so the order of the rows. Their text does not.
        cells = batch.select(pl.exclude(pl.Binary).cast(pl.String))
        hashes = cells.hash_rows() if cells.width else pl.Series(dtype=pl.UInt64)
        sums = (batch.height, (hashes % _LOW_BITS).sum(), (hashes // _LOW_BITS).sum())
        self._hash_sums = [total + int(more) for total, more in zip(self._hash_sums, sums, strict=True)]
