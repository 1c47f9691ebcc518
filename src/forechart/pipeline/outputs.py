"""Writing tables as Parquet or CSV, whole or not at all."""

from collections.abc import Iterable
from pathlib import Path

import polars as pl
from pyarrow import parquet

from forechart.errors import InputError
from forechart.report.spreadsheet import inert
from forechart.storage import replacing

_ROWS_PER_GROUP = 500_000


def check_table_path(path: Path) -> None:
    if path.suffix.lower() not in (".parquet", ".csv") or path.is_dir():
        raise InputError(f"{path} cannot take a table.", "Give a file name that ends in .parquet or .csv.")


def write_table(table: pl.DataFrame, path: Path) -> None:
    write_batches([table], table.schema, path)


def write_batches(batches: Iterable[pl.DataFrame], schema: pl.Schema, path: Path) -> None:
    empty = pl.DataFrame(schema=schema)
    with replacing(path) as draft, draft.open("wb") as file:
        if path.suffix.lower() == ".csv":
            file.write(empty.write_csv().encode())
            for batch in batches:
                file.write(inert(batch.select(list(schema))).write_csv(include_header=False).encode())
            return
        with parquet.ParquetWriter(file, empty.to_arrow().schema, compression="zstd") as writer:
            held, rows = [empty], 0
            for batch in batches:
                held.append(batch.select(list(schema)))
                if (rows := rows + batch.height) >= _ROWS_PER_GROUP:
                    writer.write_table(pl.concat(held).to_arrow())
                    held, rows = [empty], 0
            writer.write_table(pl.concat(held).to_arrow())
