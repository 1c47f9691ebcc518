"""Where outputs may go, and writing tables as Parquet or CSV, whole or not at all."""

from collections.abc import Iterable
from pathlib import Path

import polars as pl
from pyarrow import parquet

from forechart.errors import InputError
from forechart.pipeline.folder import refuse_reserved
from forechart.report.spreadsheet import escape_formulas
from forechart.storage import atomic_write

_ROWS_PER_GROUP = 500_000
_REPORT_MARK = b'<table id="model_card">'


def check_table_path(path: Path) -> None:
    if path.suffix.lower() not in (".parquet", ".csv") or path.is_dir():
        raise InputError(f"{path} cannot take a table.", "Give a file name that ends in .parquet or .csv.")
    refuse_reserved(path)


def check_page_path(path: Path) -> None:
    """Refuse a place where a patient's page could be taken for a report, and shared."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"{path} cannot take a page.", "Give a file name that ends in .html.")
    refuse_reserved(path)
    if path.is_file() and _REPORT_MARK in path.read_bytes():
        raise InputError(f"{path} is a run's report, which may be shared.", "Write the page somewhere else.")


def refuse_inputs(path: Path, inputs: Iterable[Path]) -> None:
    if path.resolve() in {file.resolve() for file in inputs}:
        raise InputError(f"{path} is one of the files that are being read.", "Write to another name.")


def _for_csv(column: pl.Series) -> pl.Series:
    """Return a column as text, if CSV has no form for its type or its categories could be formulas."""
    if column.dtype in (pl.Categorical, pl.Enum):
        return column.cast(pl.String)
    if column.dtype.is_nested() or column.dtype in (pl.Duration, pl.Binary):
        return pl.Series(column.name, [None if cell is None else str(cell) for cell in column.to_list()], pl.String)
    return column


def write_table(table: pl.DataFrame, path: Path) -> None:
    write_batches([table], table.schema, path)


def write_batches(batches: Iterable[pl.DataFrame], schema: pl.Schema, path: Path) -> None:
    empty = pl.DataFrame(schema=schema)
    with atomic_write(path) as draft, draft.open("wb") as file:
        if path.suffix.lower() == ".csv":
            header = escape_formulas(pl.DataFrame({"name": list(schema)})).transpose()
            file.write(header.write_csv(include_header=False).encode())
            for batch in batches:
                cells = pl.DataFrame([_for_csv(batch[name]) for name in schema])
                file.write(escape_formulas(cells).write_csv(include_header=False).encode())
            return
        with parquet.ParquetWriter(file, empty.to_arrow().schema, compression="zstd") as writer:
            held, rows = [empty], 0
            for batch in batches:
                held.append(pl.DataFrame([batch[name] for name in schema]))
                if (rows := rows + batch.height) >= _ROWS_PER_GROUP:
                    writer.write_table(pl.concat(held).to_arrow())
                    held, rows = [empty], 0
            writer.write_table(pl.concat(held).to_arrow())
