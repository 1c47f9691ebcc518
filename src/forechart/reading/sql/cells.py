"""Turn the rows that a database's driver returns into a frame."""

import math
from collections.abc import Sequence
from datetime import date, datetime
from decimal import Decimal
from operator import itemgetter
from typing import Any

import polars as pl
import pyarrow as pa
import sqlalchemy as sa

_ARROW_TYPES: dict[type, pa.DataType] = {
    **{str: pa.large_string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_(), bytes: pa.large_binary()},
    **{date: pa.date32(), datetime: pa.timestamp("us")},
}
# Some of PostgreSQL's types by their ids, and how it writes its times.
_DATE, _TIMESTAMP, _TIMESTAMP_WITH_ZONE = 1082, 1114, 1184
_PADDED_TEXT = 1042
_TIME_FORMATS = {_DATE: "%F", _TIMESTAMP: "%F %T%.f", _TIMESTAMP_WITH_ZONE: "%F %T%.f%#z"}
_REST_OF_A_DAY = {_DATE: "", _TIMESTAMP: " 00:00:00", _TIMESTAMP_WITH_ZONE: " 12:00:00+00"}


def fetch_times_as_text(connection: sa.Connection) -> None:
    """Have psycopg leave times for `frame_of` to parse. It is slow at that, and fails on 'infinity'."""
    from psycopg.types.string import TextLoader

    connection.exec_driver_sql("SET LOCAL DateStyle = 'ISO'")
    for type_id in _TIME_FORMATS:
        connection.connection.adapters.register_loader(type_id, TextLoader)


def frame_of(rows: Sequence[Sequence[Any]], postgresql_types: Sequence[Any] = ()) -> pl.DataFrame:
    """Return a frame whose columns are named by their positions. Each takes the type of its cells."""
    columns = [_column(list(map(itemgetter(position), rows))) for position in range(len(rows[0]))]
    for position, type_id in enumerate(postgresql_types):
        if type_id in _TIME_FORMATS and columns[position].dtype == pl.String:
            columns[position] = _times(columns[position], type_id)
        elif type_id == _PADDED_TEXT and columns[position].dtype == pl.String:
            columns[position] = columns[position].str.strip_chars_end(" ")
    return pl.DataFrame({str(position): column for position, column in enumerate(columns)})


def _times(text: pl.Series, type_id: int) -> pl.Series:
    """Parse PostgreSQL's times. A column with any other, such as a year BC, stays text for the readers to refuse."""
    rest = _REST_OF_A_DAY[type_id]
    text = text.replace({"infinity": f"9999-12-31{rest}", "-infinity": f"1900-01-01{rest}"})
    times = text.str.to_datetime(_TIME_FORMATS[type_id], time_unit="us", strict=False)
    if times.null_count() > text.null_count():
        return text
    return times.dt.date() if type_id == _DATE else times


def _column(cells: list[Any]) -> pl.Series:
    """Return a column in its own type if the readers know it, and as text if not, or if SQLite has mixed several."""
    types = set(map(type, cells)) - {type(None)}
    if not types:
        return pl.Series(cells, dtype=pl.Null)
    if types <= {Decimal, int, float} and types not in ({int}, {float}):
        return _numbers(cells)
    cell_type = types.pop()
    if not types and cell_type in _ARROW_TYPES:
        has_zone = cell_type is datetime and next(filter(None, cells)).tzinfo
        try:
            return pl.Series(pa.array(cells, pa.timestamp("us", "UTC") if has_zone else _ARROW_TYPES[cell_type]))
        except OverflowError:  # a whole number of more than 64 bits
            pass
    return pl.Series([None if cell is None else _text(cell) for cell in cells], dtype=pl.String)


def _numbers(cells: list[Any]) -> pl.Series:
    """Return exact or mixed numbers as integers or floats. As text, 1.234 could be taken for a thousand."""
    if not all(cell is None or (math.isfinite(cell) and cell == int(cell)) for cell in cells):
        return pl.Series([None if cell is None else float(cell) for cell in cells], dtype=pl.Float64)
    return _column([None if cell is None else int(cell) for cell in cells])


def _text(cell: Any) -> str:
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
