"""Read a table in batches, wherever it is stored."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from forechart.reading.column import Origin
from forechart.reading.conventions import Conventions
from forechart.reading.files import open_file
from forechart.reading.headers import ColumnSpec
from forechart.reading.opened import OpenTable, open_frame
from forechart.reading.parquet import open_parquet
from forechart.reading.rows import FILE, ROW, Rows
from forechart.reading.sql.source import SqlTable
from forechart.reading.subjects import SubjectFilter
from forechart.timeline import TableAccount
from forechart.timeline.ledger import FOOTER

_TOTALS = [
    case(word) for word in ("total", "totals", "grand total", "sum") for case in (str.lower, str.title, str.upper)
]
_SMALL_BATCH_BYTES = 4 * 2**20

Table = Path | pl.DataFrame | SqlTable


def read_rows(
    table: Table | Sequence[Table],
    wanted: ColumnSpec,
    conventions: Conventions,
    name: str | None = None,
    subjects: pl.Series | None = None,
) -> Iterator[Rows]:
    """Yield a table, or all of its files, in batches. Its rows are counted in the ledger under `name`.

    Empty rows are skipped. With `subjects`, so are the rows of everyone else, which are not counted.
    """
    parts: Sequence[Table] = [table] if isinstance(table, Table) else table
    sources = [f"The {name} table" if isinstance(part, pl.DataFrame) else str(part) for part in parts]
    name = name or Path(sources[0]).name
    origin = Origin(name, conventions.ledger.table(name), sources)
    only = SubjectFilter.of(wanted, subjects)
    for rows in _join_small_batches(_batches(parts, wanted, conventions, origin, only)):
        frame = rows.frame.filter(rows.ids(only.column).is_in(only.ids.implode())) if only else rows.frame
        frame = _drop_empty_and_header_rows(frame, rows.headers)
        origin.account.read += frame.height
        frame = _drop_totals(frame, rows.headers, origin.account)
        if frame.height:
            yield replace(rows, frame=frame)


def _batches(
    parts: Sequence[Table], wanted: ColumnSpec, conventions: Conventions, origin: Origin, subjects: SubjectFilter | None
) -> Iterator[Rows]:
    for number, part in enumerate(parts):
        opened = _open_table(part, wanted, origin.sources[number], conventions.encoding, subjects)
        headers = {column: opened.header[position].strip() for column, position in opened.positions.items()}
        for batch in (batch for piece in opened.pieces for batch in piece(origin.account)):
            columns = {column: batch[str(position)] for column, position in opened.positions.items()}
            file_numbers = pl.Series([number], dtype=pl.UInt32).new_from_index(0, batch.height)
            frame = pl.DataFrame({ROW: batch["row"], FILE: file_numbers, **columns})
            if subjects:  # so that only the few ids that may match are parsed
                frame = frame.filter(subjects.may_match(subjects.column, frame.schema[subjects.column]))
            yield Rows(frame, headers, conventions, replace(origin, delimiter=opened.delimiter))


def _join_small_batches(batches: Iterable[Rows]) -> Iterator[Rows]:
    """Join successive batches that are laid out alike, as parsing a small one costs nearly as much as a large one."""

    def layout(rows: Rows) -> object:
        return rows.headers, rows.frame.dtypes, rows.origin.delimiter

    def joined(group: list[Rows]) -> Rows:
        return replace(group[0], frame=pl.concat([rows.frame for rows in group], rechunk=len(group) > 1))

    for _, alike in itertools.groupby(batches, layout):
        group, size = [], 0.0
        for rows in alike:
            group.append(rows)
            size += rows.frame.estimated_size()
            if size >= _SMALL_BATCH_BYTES:
                yield joined(group)
                group, size = [], 0
        if group:
            yield joined(group)


def _drop_totals(frame: pl.DataFrame, headers: dict[str, str], account: TableAccount) -> pl.DataFrame:
    """Drop the rows in which a spreadsheet adds up the others, which have a word such as "Total" for an id."""
    id_column = next(iter(headers), "")
    if not id_column.endswith("_id") or frame.schema[id_column] != pl.String:
        return frame
    return account.drop(frame, pl.col(id_column).is_in(_TOTALS), FOOTER)


def _drop_empty_and_header_rows(frame: pl.DataFrame, headers: dict[str, str]) -> pl.DataFrame:
    """Drop empty rows, and the repeated headers of files that were joined end to end."""
    if not headers:
        return frame

    def is_empty_or_header(column: str) -> pl.Expr:
        if frame.schema[column] != pl.String:
            return pl.col(column).is_null()
        return pl.col(column).str.strip_chars("\ufeff \t").is_in(["", headers[column]]).fill_null(True)

    # Testing one column first spares nearly every row the test of all columns.
    first_column = next(iter(headers))
    if not frame.select(is_empty_or_header(first_column).any()).item():
        return frame
    numbered = frame.with_row_index("(position)")
    to_drop = numbered.filter(is_empty_or_header(first_column)).filter(*map(is_empty_or_header, headers))
    if to_drop.is_empty():
        return frame
    return numbered.join(to_drop, on="(position)", how="anti", maintain_order="left").drop("(position)")


def _open_table(
    table: Table, spec: ColumnSpec, source: str, encoding: str, subjects: SubjectFilter | None
) -> OpenTable:
    if isinstance(table, pl.DataFrame):
        return open_frame(table, spec, source)
    if isinstance(table, SqlTable):
        return table.open(spec, subjects)
    if subjects and table.suffix.lower() == ".parquet":
        return open_parquet(table, spec, subjects)
    return open_file(table, spec, encoding)
