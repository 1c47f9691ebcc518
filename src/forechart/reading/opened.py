"""A table whose header has been read, whatever it is stored in."""

from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from forechart.reading.headers import ColumnSpec


class OpenTable(NamedTuple):
    """A table whose header has been read, and whose rows are ready to be."""

    header: list[str]
    positions: dict[str, int]  # of each requested column in the header
    batches: Iterator[pl.DataFrame]  # columns are named by their positions, and `row` holds the row numbers
    delimiter: str | None = None


def as_batch(frame: pl.DataFrame, columns: dict[int, str], first_row: int) -> pl.DataFrame:
    """Select the columns, name each by its position, and number the rows from `first_row`."""
    by_position = (frame[name].alias(str(position)) for position, name in columns.items())
    return pl.DataFrame(by_position).with_row_index("row", first_row)


def open_frame(frame: pl.DataFrame, spec: ColumnSpec, source: str) -> OpenTable:
    positions = spec.locate(frame.columns, source)
    columns = {position: frame.columns[position] for position in positions.values()}
    return OpenTable(frame.columns, positions, iter([as_batch(frame, columns, first_row=1)]))
