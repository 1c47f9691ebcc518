"""A table whose header has been read, whatever it is stored in."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import polars as pl

from forechart.reading.headers import ColumnSpec
from forechart.timeline import TableAccount

# Reads a part of a table, in any process, and counts a footer in the account that it is given. In its batches,
# columns are named by their positions, and `row` holds the row numbers.
Piece = Callable[[TableAccount], Iterable[pl.DataFrame]]


class OpenTable(NamedTuple):
    """A table whose header has been read, and whose rows are ready to be."""

    header: list[str]
    positions: dict[str, int]  # of each requested column in the header
    pieces: Iterable[Piece]
    delimiter: str | None = None


def loaded(batch: pl.DataFrame) -> Piece:
    """Return the piece of a batch that has been read already."""
    return lambda _account: [batch]


def as_batch(frame: pl.DataFrame, columns: dict[int, str], first_row: int) -> pl.DataFrame:
    """Select the columns, name each by its position, and number the rows from `first_row`."""
    by_position = (frame[name].alias(str(position)) for position, name in columns.items())
    return pl.DataFrame(by_position).with_row_index("row", first_row)


def open_frame(frame: pl.DataFrame, spec: ColumnSpec, source: str) -> OpenTable:
    positions = spec.locate(frame.columns, source)
    columns = {position: frame.columns[position] for position in positions.values()}
    return OpenTable(frame.columns, positions, [loaded(as_batch(frame, columns, first_row=1))])
