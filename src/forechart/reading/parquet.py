"""Read Parquet files in batches."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl
import pyarrow as pa
from pyarrow import parquet

from forechart.errors import InputError
from forechart.reading.headers import ColumnSpec
from forechart.reading.opened import OpenTable, as_batch
from forechart.reading.subjects import SubjectFilter

_PARQUET_ROWS_PER_BATCH = 250_000


def open_parquet(path: Path, spec: ColumnSpec, subjects: SubjectFilter | None = None) -> OpenTable:
    """Read a Parquet file's schema now, and its rows only as the batches are consumed."""
    damaged = InputError(f"{path} is damaged, cut short or not Parquet.", "Copy or export it again.")
    try:
        header = parquet.read_schema(path).names
    except (pa.ArrowException, OSError, UnicodeError):
        raise damaged from None
    positions = spec.locate(header, str(path))
    columns = {position: header[position] for position in positions.values()}

    def batches() -> Iterator[pl.DataFrame]:
        first_row = 1
        try:
            with parquet.ParquetFile(path) as file:
                for batch in file.iter_batches(_PARQUET_ROWS_PER_BATCH, columns=list(columns.values())):
                    batch.validate(full=True)
                    yield as_batch(pl.DataFrame(batch), columns, first_row)
                    first_row += batch.num_rows
        except (pa.ArrowException, OSError, UnicodeError):
            raise damaged from None

    def batches_of(subjects: SubjectFilter) -> Iterator[pl.DataFrame]:
        """Let polars decode the other columns only where the id may match."""
        name = header[positions[subjects.column]]
        try:
            rows = pl.scan_parquet(path, glob=False, row_index_name="(row)", row_index_offset=1)
            rows = rows.filter(subjects.may_match(name, rows.collect_schema()[name]))
            by_position = (pl.nth(position + 1).alias(str(position)) for position in columns)
            yield from rows.select(pl.col("(row)").alias("row"), *by_position).collect_batches(
                chunk_size=_PARQUET_ROWS_PER_BATCH
            )
        except (pl.exceptions.PolarsError, OSError):
            raise damaged from None

    return OpenTable(header, positions, batches_of(subjects) if subjects else batches())
