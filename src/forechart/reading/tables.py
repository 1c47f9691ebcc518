"""Find a table's files and read them in batches, whichever format they were saved in."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import fastexcel
import polars as pl
import pyarrow as pa
from pyarrow import feather, parquet

from forechart.errors import InputError
from forechart.reading.column import Origin
from forechart.reading.conventions import Conventions
from forechart.reading.delimited import find_layout, read_delimited
from forechart.reading.headers import HEADER_SEARCH_ROWS, ColumnSpec, HeaderScore, normalise_name
from forechart.reading.rows import FILE, ROW, Rows
from forechart.timeline import TableAccount

TABLE_EXTENSION = re.compile(r"\.((csv|tsv|psv|txt)(\.gz)?|parquet|feather|xlsx|xlsm|xls)$", re.IGNORECASE)
_PART_NUMBER = r"[-_. ](part[-_]?)?\d+"  # as in "labs_2" or "labs-part-002"
_HIDDEN_FILE_PREFIXES = (".", "~$")  # the second is that of Excel's lock files
_DATE_AT_MIDNIGHT = r"^(\d{4}-\d\d-\d\d) 00:00:00$"
_TOTALS = [
    case(word) for word in ("total", "totals", "grand total", "sum") for case in (str.lower, str.title, str.upper)
]
_PARQUET_ROWS_PER_BATCH = 250_000
_SMALL_BATCH_BYTES = 4 * 2**20

Table = Path | pl.DataFrame


class _OpenTable(NamedTuple):
    """A table whose header has been read, and whose rows are ready to be."""

    header: list[str]
    positions: dict[str, int]  # of each requested column in the header
    batches: Iterator[pl.DataFrame]  # columns are named by their positions, and `row` holds the row numbers
    delimiter: str | None = None


def table_files(folder: Path) -> list[Path]:
    """List the files in a folder that have a table's extension, leaving out hidden ones."""
    names = sorted(entry.name for entry in os.scandir(folder) if entry.is_file())
    return [
        folder / name for name in names if TABLE_EXTENSION.search(name) and not name.startswith(_HIDDEN_FILE_PREFIXES)
    ]


def table_name(path: Path) -> str:
    """Return a file's name without its extension, such as "labs" for labs.csv.gz."""
    return TABLE_EXTENSION.sub("", path.name)


def find_table(folder: Path, name: str) -> list[Path]:
    """List the files of the table with this name, in any case and with any extension.

    A table may be one file, numbered parts, or a folder of parts.
    """
    if not folder.is_dir():
        return []
    name_pattern = re.compile(rf"{re.escape(name)}({_PART_NUMBER})?", re.IGNORECASE)
    files = [path for path in table_files(folder) if name_pattern.fullmatch(table_name(path))]
    for path in folder.iterdir():
        if path.name.lower() == name.lower() and path.is_dir():
            files += table_files(path)
    stems = Counter(table_name(path).lower() for path in files)
    for path in files:
        if stems[table_name(path).lower()] > 1:
            raise InputError(f"{folder} holds {table_name(path)} twice, with different endings.", "Remove one.")
    return files


def read_rows(
    table: Table | Sequence[Path], wanted: ColumnSpec, conventions: Conventions, name: str | None = None
) -> Iterator[Rows]:
    """Yield a table, or all of its files, in batches. Its rows are counted in the ledger under `name`.

    Empty rows are skipped.
    """
    parts: Sequence[Table] = [table] if isinstance(table, Path | pl.DataFrame) else table
    sources = [str(part) if isinstance(part, Path) else f"The {name} table" for part in parts]
    name = name or Path(sources[0]).name
    origin = Origin(name, conventions.ledger.table(name), sources)
    for rows in _join_small_batches(_batches(parts, wanted, conventions, origin)):
        frame = _drop_empty_and_header_rows(rows.frame, rows.headers)
        origin.account.read += frame.height
        frame = _drop_totals(frame, rows.headers, origin.account)
        if frame.height:
            yield replace(rows, frame=frame)


def _batches(parts: Sequence[Table], wanted: ColumnSpec, conventions: Conventions, origin: Origin) -> Iterator[Rows]:
    for number, part in enumerate(parts):
        opened = _open_table(part, wanted, origin.sources[number], conventions.encoding, origin.account)
        headers = {column: opened.header[position].strip() for column, position in opened.positions.items()}
        for batch in opened.batches:
            columns = {column: batch[str(position)] for column, position in opened.positions.items()}
            file_numbers = pl.Series([number], dtype=pl.UInt32).new_from_index(0, batch.height)
            frame = pl.DataFrame({ROW: batch["row"], FILE: file_numbers, **columns})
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


def read_header(path: Path, spec: ColumnSpec, encoding: str) -> list[str]:
    """Return the names of all of a file's columns. `spec` helps to tell the header from any rows above it."""
    if path.suffix.lower() == ".parquet":
        return _open_parquet(path, spec).header
    if path.suffix.lower() == ".feather":
        return _read_feather(path).columns
    if path.suffix.lower().startswith(".xls"):
        return _open_workbook(path, spec).header
    return find_layout(path, spec, encoding).header


def unused_columns(path: Path, spec: ColumnSpec, encoding: str) -> list[str]:
    """List the file's named columns that `spec` does not ask for."""
    header = read_header(path, spec, encoding)
    used = spec.locate(header, str(path)).values() if header else ()
    return [name.strip() for position, name in enumerate(header) if position not in used and normalise_name(name)]


def _drop_totals(frame: pl.DataFrame, headers: dict[str, str], account: TableAccount) -> pl.DataFrame:
    """Drop the rows in which a spreadsheet adds up the others, which have a word such as "Total" for an id."""
    id_column = next(iter(headers), "")
    if not id_column.endswith("_id") or frame.schema[id_column] != pl.String:
        return frame
    return account.drop(frame, pl.col(id_column).is_in(_TOTALS), "a footer")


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
    numbered = frame.with_row_index("(position)")
    to_drop = numbered.filter(is_empty_or_header(first_column)).filter(*map(is_empty_or_header, headers))
    if to_drop.is_empty():
        return frame
    return numbered.join(to_drop, on="(position)", how="anti", maintain_order="left").drop("(position)")


def _open_table(table: Table, spec: ColumnSpec, source: str, encoding: str, account: TableAccount) -> _OpenTable:
    """Open a data frame, or a file with the reader that its extension calls for."""
    if isinstance(table, pl.DataFrame):
        return _open_frame(table, spec, source)
    if not table.is_file():
        raise InputError(f"{table} is not a file.", "Check the path. In a study it starts at the study's folder.")
    if table.suffix.lower() == ".parquet":
        return _open_parquet(table, spec)
    if table.suffix.lower() == ".feather":
        return _open_frame(_read_feather(table), spec, source)
    if table.suffix.lower().startswith(".xls"):
        return _open_workbook(table, spec)
    return _open_delimited(table, spec, encoding, account)


def _as_batch(frame: pl.DataFrame, columns: dict[int, str], first_row: int) -> pl.DataFrame:
    """Select the columns, name each by its position, and number the rows from `first_row`."""
    by_position = (frame[name].alias(str(position)) for position, name in columns.items())
    return pl.DataFrame(by_position).with_row_index("row", first_row)


def _open_delimited(path: Path, spec: ColumnSpec, encoding: str, account: TableAccount) -> _OpenTable:
    layout = find_layout(path, spec, encoding)
    if not layout.header:
        raise InputError(f"{path} is empty, without even a header.", "Export it again, or remove it.")
    positions = spec.locate(layout.header, str(path))
    batches = read_delimited(path, layout, list(positions.values()), encoding, account)
    return _OpenTable(layout.header, positions, batches, layout.delimiter)


def _open_frame(frame: pl.DataFrame, spec: ColumnSpec, source: str) -> _OpenTable:
    positions = spec.locate(frame.columns, source)
    columns = {position: frame.columns[position] for position in positions.values()}
    return _OpenTable(frame.columns, positions, iter([_as_batch(frame, columns, first_row=1)]))


def _read_feather(path: Path) -> pl.DataFrame:
    try:
        return pl.DataFrame(feather.read_table(path))
    except (pa.ArrowException, OSError):
        raise InputError(f"{path} is damaged, cut short or not Feather.", "Copy or export it again.") from None


def _open_parquet(path: Path, spec: ColumnSpec) -> _OpenTable:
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
                    yield _as_batch(pl.DataFrame(batch), columns, first_row)
                    first_row += batch.num_rows
        except (pa.ArrowException, OSError, UnicodeError):
            raise damaged from None

    return _OpenTable(header, positions, batches())


def _open_workbook(path: Path, spec: ColumnSpec) -> _OpenTable:
    """Read the sheet of an Excel workbook that holds the table, as one batch."""
    sheet, header_index = _choose_sheet(path, spec)
    header = [cell or "" for cell in sheet.row(header_index)] if sheet.height else []
    positions = spec.locate(header, str(path))
    columns = {position: sheet.columns[position] for position in positions.values()}
    body_index = header_index + 1
    body = _as_batch(sheet[body_index:], columns, first_row=body_index + 1)
    # A workbook has no type for a date alone, and stores one as its midnight.
    without_midnights = pl.selectors.string().str.replace(_DATE_AT_MIDNIGHT, "$1")
    return _OpenTable(header, positions, iter([body.with_columns(without_midnights)]))


def _choose_sheet(path: Path, spec: ColumnSpec) -> tuple[pl.DataFrame, int]:
    """Return the sheet with the best header, and the index of that header's row."""
    sheets = _read_sheets(path)
    headers = [_best_header_row(sheet, spec) for sheet in sheets]
    scores = [score for score, _ in headers]
    best_score = max(scores)
    has_required_columns = best_score.matched_columns >= len(spec.required) > 0
    if scores.count(best_score) > 1 and has_required_columns:
        raise InputError(f"{path} has several sheets that could be the table.", "Keep one, or join them.")
    chosen = scores.index(best_score)
    _, header_index = headers[chosen]
    return sheets[chosen], header_index


def _read_sheets(path: Path) -> list[pl.DataFrame]:
    """Read every sheet as text, taking no row for a header."""
    try:
        workbook = fastexcel.read_excel(path)
        return [
            workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string").to_polars()
            for name in workbook.sheet_names
        ]
    except fastexcel.FastExcelError:
        raise InputError(f"{path} is damaged, protected or not a workbook.", "Save it again as .xlsx or CSV.") from None


def _best_header_row(sheet: pl.DataFrame, spec: ColumnSpec) -> tuple[HeaderScore, int]:
    """Return the score and the index of the row that looks most like the header. The topmost wins a tie."""
    scores = [spec.header_score(row) for row in sheet.head(HEADER_SEARCH_ROWS).rows()]
    if not scores:
        return HeaderScore(0, 0), 0
    best_score = max(scores)
    return best_score, scores.index(best_score)
