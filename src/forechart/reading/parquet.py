"""Read Parquet files in batches."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import polars as pl
import pyarrow as pa

from forechart.errors import InputError
from forechart.reading.headers import ColumnSpec
from forechart.reading.opened import OpenTable, Piece, as_batch
from forechart.reading.subjects import SubjectFilter
from forechart.timeline import TableAccount

_PARQUET_ROWS_PER_BATCH = 250_000


def open_parquet(path: Path, spec: ColumnSpec, subjects: SubjectFilter | None = None) -> OpenTable:
    """Read a Parquet file's schema now, and its rows only as its pieces are read."""
    from pyarrow import parquet  # slow to import, and most data has no use for it

    try:
        with parquet.ParquetFile(path) as file:
            header = file.schema_arrow.names
            heights = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
    except (pa.ArrowException, OSError, UnicodeError):
        raise _damaged_file_error(path) from None
    positions = spec.locate(header, str(path))
    columns = {position: header[position] for position in positions.values()}
    if subjects:
        id_column = header[positions[subjects.column]]
        return OpenTable(header, positions, [partial(_read_subjects, path, columns, id_column, subjects)])
    return OpenTable(header, positions, _pieces(path, columns, heights))


def _pieces(path: Path, columns: dict[int, str], heights: list[int]) -> Iterator[Piece]:
    """Yield runs of row groups, each long enough to fill a batch."""
    groups, first_row, rows = [], 1, 0
    for group, height in enumerate(heights):
        groups.append(group)
        rows += height
        if rows >= _PARQUET_ROWS_PER_BATCH or group == len(heights) - 1:
            yield partial(_read_row_groups, path, columns, groups, first_row)
            groups, first_row, rows = [], first_row + rows, 0


def _read_row_groups(
    path: Path, columns: dict[int, str], groups: list[int], first_row: int, _account: TableAccount
) -> Iterator[pl.DataFrame]:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(_PARQUET_ROWS_PER_BATCH, groups, list(columns.values())):
                batch.validate(full=True)
                yield as_batch(pl.DataFrame(batch), columns, first_row)
                first_row += batch.num_rows
    except (pa.ArrowException, OSError, UnicodeError):
        raise _damaged_file_error(path) from None


def _read_subjects(
    path: Path, columns: dict[int, str], id_column: str, subjects: SubjectFilter, _account: TableAccount
) -> Iterator[pl.DataFrame]:
    """Let polars decode the other columns only where the id may match."""
    try:
        rows = pl.scan_parquet(path, glob=False, row_index_name="(row)", row_index_offset=1)
        rows = rows.filter(subjects.may_match(id_column, rows.collect_schema()[id_column]))
        by_position = (pl.nth(position + 1).alias(str(position)) for position in columns)
        yield from rows.select(pl.col("(row)").alias("row"), *by_position).collect_batches(
            chunk_size=_PARQUET_ROWS_PER_BATCH
        )
    except (pl.exceptions.PolarsError, OSError):
        raise _damaged_file_error(path) from None


def _damaged_file_error(path: Path) -> InputError:
    return InputError(f"{path} is damaged, cut short or not Parquet.", "Copy or export it again.")
