"""Opening a table, whatever it was saved as."""

import re
from collections.abc import Iterator
from pathlib import Path

import fastexcel
import polars as pl
import pyarrow as pa
from pyarrow import feather, parquet

from forechart.errors import InputError
from forechart.reading.conventions import Conventions
from forechart.reading.delimited import find_layout, read_delimited
from forechart.reading.headers import HEADER_SEARCH_ROWS, ColumnSpec, plain
from forechart.reading.rows import ROW, Rows

TABLE_ENDING = re.compile(r"\.((csv|tsv|psv|txt)(\.gz)?|parquet|feather|xlsx|xlsm|xls)$", re.IGNORECASE)
_PARQUET_BATCH_ROWS = 250_000

Table = Path | pl.DataFrame
_Opened = tuple[list[str], dict[str, int], Iterator[pl.DataFrame]]


def table_files(folder: Path) -> list[Path]:
    visible = (path for path in folder.iterdir() if path.is_file() and not path.name.startswith((".", "~$")))
    return sorted(path for path in visible if TABLE_ENDING.search(path.name))


def table_name(path: Path) -> str:
    return TABLE_ENDING.sub("", path.name)


def find_table(folder: Path, name: str) -> list[Path]:
    """The file of that name in any case and with any ending, or its numbered parts, or a folder of parts."""
    if not folder.is_dir():
        return []
    own = re.compile(rf"{re.escape(name)}([-_. ](part[-_]?)?\d+)?", re.IGNORECASE)
    files = [path for path in table_files(folder) if own.fullmatch(table_name(path))]
    for path in folder.iterdir():
        if path.is_dir() and path.name.lower() == name.lower():
            files += table_files(path)
    names = [table_name(path).lower() for path in files]
    for path, found in zip(files, names, strict=True):
        if names.count(found) > 1:
            raise InputError(f"{folder} holds {table_name(path)} twice, with different endings.", "Remove one.")
    return files


def read_rows(table: Table, wanted: ColumnSpec, conventions: Conventions, name: str | None = None) -> Iterator[Rows]:
    """The table in batches, counted in the ledger under `name`. Empty rows are passed over."""
    source = str(table) if isinstance(table, Path) else f"The {name} table"
    name = name or Path(source).name
    account = conventions.ledger.table(name)
    inferred_format: dict[str, str] = {}
    if isinstance(table, pl.DataFrame):
        header, places, batches = _open_frame(table, wanted, source)
    elif not table.is_file():
        raise InputError(f"{table} is not a file.", "Check the path. In a study it starts at the study's folder.")
    elif table.suffix.lower() == ".parquet":
        header, places, batches = _open_parquet(table, wanted)
    elif table.suffix.lower() == ".feather":
        header, places, batches = _open_frame(_read_feather(table), wanted, source)
    elif table.suffix.lower().startswith(".xls"):
        header, places, batches = _open_workbook(table, wanted)
    else:
        layout = find_layout(table, wanted, conventions.encoding)
        if not layout.header:
            raise InputError(f"{table} is empty, without even a header.", "Export it again, or remove it.")
        header, places = layout.header, wanted.locate(layout.header, source)
        inferred_format["delimiter"] = layout.delimiter
        batches = read_delimited(table, layout, list(places.values()), conventions.encoding, account)

    headers = {ours: header[place].strip() for ours, place in places.items()}
    for batch in batches:
        frame = batch.select(pl.col("row").alias(ROW), *(pl.col(str(at)).alias(ours) for ours, at in places.items()))
        frame = _without_filler(frame, headers)
        account.read += frame.height
        if frame.height:
            yield Rows(name, source, frame, headers, conventions, inferred_format)


def read_header(path: Path, wanted: ColumnSpec, encoding: str) -> list[str]:
    if path.suffix.lower() == ".parquet":
        return _open_parquet(path, wanted)[0]
    if path.suffix.lower() == ".feather":
        return _read_feather(path).columns
    if path.suffix.lower().startswith(".xls"):
        return _open_workbook(path, wanted)[0]
    return find_layout(path, wanted, encoding).header


def _without_filler(frame: pl.DataFrame, headers: dict[str, str]) -> pl.DataFrame:
    """Less empty rows, and the repeated headers of files that were joined end to end."""
    if not headers:
        return frame

    def is_filler(ours: str) -> pl.Expr:
        if frame.schema[ours] != pl.String:
            return pl.col(ours).is_null()
        return pl.col(ours).str.strip_chars("\ufeff \t").is_in(["", headers[ours]]).fill_null(True)

    suspects = frame.filter(is_filler(next(iter(headers))))
    filler = suspects.filter(*map(is_filler, headers))
    return frame.filter(~pl.col(ROW).is_in(filler[ROW].implode())) if filler.height else frame


def _by_place(frame: pl.DataFrame, columns: dict[int, str], first_row: int) -> pl.DataFrame:
    named = (frame[name].alias(str(place)) for place, name in columns.items())
    return pl.DataFrame(named).with_row_index("row", first_row)


def _open_frame(frame: pl.DataFrame, wanted: ColumnSpec, source: str) -> _Opened:
    places = wanted.locate(frame.columns, source)
    columns = {place: frame.columns[place] for place in places.values()}
    return frame.columns, places, iter([_by_place(frame, columns, 1)])


def _read_feather(path: Path) -> pl.DataFrame:
    try:
        return pl.DataFrame(feather.read_table(path))
    except (pa.ArrowException, OSError):
        raise InputError(f"{path} is damaged, cut short or not Feather.", "Copy or export it again.") from None


def _open_parquet(path: Path, wanted: ColumnSpec) -> _Opened:
    damaged = InputError(f"{path} is damaged, cut short or not Parquet.", "Copy or export it again.")
    try:
        header = parquet.read_schema(path).names
    except (pa.ArrowException, OSError, UnicodeError):
        raise damaged from None
    places = wanted.locate(header, str(path))
    columns = {place: header[place] for place in places.values()}

    def batches() -> Iterator[pl.DataFrame]:
        first_row = 1
        try:
            with parquet.ParquetFile(path) as file:
                for batch in file.iter_batches(_PARQUET_BATCH_ROWS, columns=list(columns.values())):
                    batch.validate(full=True)
                    yield _by_place(pl.DataFrame(batch), columns, first_row)
                    first_row += batch.num_rows
        except (pa.ArrowException, OSError, UnicodeError):
            raise damaged from None

    return header, places, batches()


def _open_workbook(path: Path, wanted: ColumnSpec) -> _Opened:
    try:
        workbook = fastexcel.read_excel(path)
        sheets = [
            workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string").to_polars()
            for name in workbook.sheet_names
        ]
    except fastexcel.FastExcelError:
        raise InputError(f"{path} is damaged, protected or not a workbook.", "Save it again as .xlsx or CSV.") from None
    tops = [
        max(
            ((wanted.fit(row), -at) for at, row in enumerate(sheet.head(HEADER_SEARCH_ROWS).rows())),
            default=((0, 0), 0),
        )
        for sheet in sheets
    ]
    best = max(fit for fit, _ in tops)
    fitting = [number for number, (fit, _) in enumerate(tops) if fit == best]
    if len(fitting) > 1 and best[0] >= len(wanted.required) > 0:
        raise InputError(f"{path} has several sheets that could be the table.", "Keep one, or join them.")
    sheet, at = sheets[fitting[0]], -tops[fitting[0]][1]
    header = [cell or "" for cell in sheet.row(at)] if sheet.height else []
    places = wanted.locate(header, str(path))
    body = _by_place(sheet[at + 1 :], {place: sheet.columns[place] for place in places.values()}, at + 2)
    # A workbook has no type for a date alone.
    dates = pl.selectors.string().str.replace(r"^(\d{4}-\d\d-\d\d) 00:00:00$", "$1")
    return header, places, iter([body.with_columns(dates)])


def unused_columns(path: Path, wanted: ColumnSpec, encoding: str) -> list[str]:
    header = read_header(path, wanted, encoding)
    used = wanted.locate(header, str(path)).values() if header else ()
    return [name.strip() for place, name in enumerate(header) if place not in used and plain(name)]
