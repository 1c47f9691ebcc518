"""Find a table's files, and open each in the format that it was saved in."""

import os
import re
from collections import Counter
from pathlib import Path

import polars as pl
import pyarrow as pa

from forechart.errors import InputError
from forechart.reading.delimited import delimited_pieces, find_layout
from forechart.reading.headers import HEADER_SEARCH_ROWS, ColumnSpec, HeaderScore, normalise_name
from forechart.reading.opened import OpenTable, as_batch, loaded, open_frame
from forechart.reading.parquet import open_parquet
from forechart.reading.sas import SAS_SUFFIXES, open_sas

TABLE_EXTENSION = re.compile(r"\.((csv|tsv|psv|txt)(\.gz)?|parquet|feather|xlsx|xlsm|xls|sas7bdat|xpt)$", re.IGNORECASE)
_PART_NUMBER = r"[-_. ](part[-_]?)?\d+"  # as in "labs_2" or "labs-part-002"
_HIDDEN_FILE_PREFIXES = (".", "~$")  # the second is that of Excel's lock files
_DATE_AT_MIDNIGHT = r"^(\d{4}-\d\d-\d\d) 00:00:00$"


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


def read_header(path: Path, spec: ColumnSpec, encoding: str) -> list[str]:
    """Return the names of all of a file's columns. `spec` helps to tell the header from any rows above it."""
    if path.suffix.lower() == ".parquet":
        return open_parquet(path, spec).header
    if path.suffix.lower() == ".feather":
        return _read_feather(path).columns
    if path.suffix.lower() in SAS_SUFFIXES:
        return open_sas(path, spec, encoding).header
    if path.suffix.lower().startswith(".xls"):
        return _open_workbook(path, spec).header
    return find_layout(path, spec, encoding).header


def unused_columns(path: Path, spec: ColumnSpec, encoding: str) -> list[str]:
    """List the file's named columns that `spec` does not ask for."""
    header = read_header(path, spec, encoding)
    used = spec.locate(header, str(path)).values() if header else ()
    return [name.strip() for position, name in enumerate(header) if position not in used and normalise_name(name)]


def open_file(table: Path, spec: ColumnSpec, encoding: str) -> OpenTable:
    """Open a file with the reader that its extension calls for."""
    if not table.is_file():
        raise InputError(f"{table} is not a file.", "Check the path. In a study it starts at the study's folder.")
    if table.suffix.lower() == ".parquet":
        return open_parquet(table, spec)
    if table.suffix.lower() == ".feather":
        return open_frame(_read_feather(table), spec, str(table))
    if table.suffix.lower() in SAS_SUFFIXES:
        return open_sas(table, spec, encoding)
    if table.suffix.lower().startswith(".xls"):
        return _open_workbook(table, spec)
    return _open_delimited(table, spec, encoding)


def _open_delimited(path: Path, spec: ColumnSpec, encoding: str) -> OpenTable:
    layout = find_layout(path, spec, encoding)
    if not layout.header:
        raise InputError(f"{path} is empty, without even a header.", "Export it again, or remove it.")
    positions = spec.locate(layout.header, str(path))
    pieces = delimited_pieces(path, layout, list(positions.values()), encoding)
    return OpenTable(layout.header, positions, pieces, layout.delimiter)


def _read_feather(path: Path) -> pl.DataFrame:
    from pyarrow import feather  # most data has no use for it

    try:
        return pl.DataFrame(feather.read_table(path))
    except (pa.ArrowException, OSError):
        raise InputError(f"{path} is damaged, cut short or not Feather.", "Copy or export it again.") from None


def _open_workbook(path: Path, spec: ColumnSpec) -> OpenTable:
    """Read the sheet of an Excel workbook that holds the table, as one batch."""
    sheet, header_index = _choose_sheet(path, spec)
    header = [cell or "" for cell in sheet.row(header_index)] if sheet.height else []
    positions = spec.locate(header, str(path))
    columns = {position: sheet.columns[position] for position in positions.values()}
    body_index = header_index + 1
    body = as_batch(sheet[body_index:], columns, first_row=body_index + 1)
    # A workbook has no type for a date alone, and stores one as its midnight.
    without_midnights = pl.selectors.string().str.replace(_DATE_AT_MIDNIGHT, "$1")
    return OpenTable(header, positions, [loaded(body.with_columns(without_midnights))])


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
    import fastexcel  # most data has no use for it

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
