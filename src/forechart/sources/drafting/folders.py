"""Find the tables in a folder, and read the start of each."""

import codecs
import glob
import gzip
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import fastexcel
import polars as pl

from forechart.errors import ForechartError, InputError
from forechart.reading.files import TABLE_EXTENSION, open_file, table_name
from forechart.reading.headers import HEADER_SEARCH_ROWS
from forechart.sources.drafting import names
from forechart.sources.drafting.headers import EveryColumn, sure_names
from forechart.sources.drafting.plan import DraftTable
from forechart.sources.drafting.samples import SAMPLE_ROWS, Sample, named_rows
from forechart.timeline import TableAccount

_MAX_DEPTH = 4
_MANY_FILES = 12  # more parts than this are named by a pattern, and only a few of them are opened
_ENCODING_CHECK_BYTES = 2**20
_SKIPPED_PREFIXES = (".", "~$", "__MACOSX")
_TEXT_FILE = re.compile(r"\.(csv|tsv|psv|txt)(\.gz)?$", re.IGNORECASE)
_NUMBERS = re.compile(r"\d+(?:[-_.]\d+)*")
_PART_NAME = re.compile(r"(part|data|shard|chunk)?[\W\d_]*|part-.*", re.IGNORECASE)


def files_under(folder: Path) -> list[Path]:
    """List the files in a folder and its subfolders, apart from hidden ones and forechart's own runs."""
    paths = []
    for parent, subfolders, files in os.walk(folder, followlinks=True):
        depth = len(Path(parent).relative_to(folder).parts)
        is_run = depth > 0 and {"manifest.json", ".lock"} <= set(files)
        if is_run or depth == _MAX_DEPTH:
            subfolders.clear()
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(_SKIPPED_PREFIXES))
        if not is_run:
            paths += [Path(parent, name) for name in sorted(files) if not name.startswith(_SKIPPED_PREFIXES)]
    return paths


def sample_files(folder: Path, paths: list[Path], encoding: str) -> list[Sample | DraftTable]:
    """Sample each table among the files. One that cannot be sampled is returned with the reason."""
    found: list[Sample | DraftTable] = []
    for pattern, parts in _by_pattern(folder, [path for path in paths if TABLE_EXTENSION.search(path.name)]).items():
        found += _sample_parts(folder, pattern, parts, encoding)
    others = [path for path in paths if not TABLE_EXTENSION.search(path.name)]
    unread = [table for table in found if isinstance(table, DraftTable)]
    unread += [DraftTable(_relative(path, folder), reason="It is of no type that holds a table.") for path in others]
    return [*(table for table in found if isinstance(table, Sample)), *_in_few_lines(unread)]


def folder_of_tables(folder: Path, paths: list[Path]) -> Path:
    """Return the innermost folder that holds all the tables, as an unpacked archive often has one more."""
    tables = [path for path in paths if TABLE_EXTENSION.search(path.name)]
    if not tables or all(_PART_NAME.fullmatch(table_name(path)) for path in tables):
        return folder
    return Path(os.path.commonpath([path.parent for path in tables]) or ".")


def _title(path: Path) -> str:
    """Return a file's name, with its folders' names where those may tell more of what it holds."""
    folders = " ".join(path.parent.parts)
    if _PART_NAME.fullmatch(table_name(path)):
        return folders
    holds_lists = re.fullmatch(f"{names.OUTCOMES}|{names.PROGRAMME}", names.words_of(path.parent.name))
    return f"{path.parent.name} {table_name(path)}" if holds_lists else table_name(path)


def _relative(path: Path, folder: Path) -> str:
    return path.relative_to(folder).as_posix()


def _in_few_lines(unread: list[DraftTable]) -> list[DraftTable]:
    """Name many unread files of one folder and type by a pattern, as each may bear a patient's name."""
    groups = defaultdict(list)
    for table in unread:
        folder, slash, name = table.name.rpartition("/")
        groups[f"{folder}{slash}*{Path(name).suffix}"].append(table)
    tables = []
    for pattern, group in groups.items():
        if len(group) > _MANY_FILES:
            group = [
                DraftTable(pattern, reason=f"{len(group):,} such files are not read. The first: {group[0].reason}")
            ]
        tables += group
    return tables


def _by_pattern(folder: Path, paths: list[Path]) -> dict[str, list[Path]]:
    """Group the files whose paths differ only in their numbers, under a glob pattern."""
    groups = defaultdict(list)
    for path in paths:
        groups[_NUMBERS.sub("0", _relative(path, folder))].append(path)
    patterns = {}
    for parts in groups.values():
        levels = zip(*(path.relative_to(folder).parts for path in _few_of(parts)), strict=True)
        patterns["/".join(map(_pattern, levels))] = parts
    return patterns


def _pattern(alike: tuple[str, ...]) -> str:
    if len(set(alike)) == 1:
        return glob.escape(alike[0])
    return "[0-9]*".join(map(glob.escape, _NUMBERS.split(alike[0])))


def _few_of(parts: list[Path]) -> list[Path]:
    return parts if len(parts) <= _MANY_FILES else [parts[0], parts[len(parts) // 2], parts[-1]]


def _sample_parts(folder: Path, pattern: str, parts: list[Path], encoding: str) -> list[Sample | DraftTable]:
    """Sample files that are named alike. Those with the same columns are parts of one table."""
    opened = [_sample_file(folder, path, encoding) for path in _few_of(parts)]
    if len(opened) < len(parts):
        first = opened[0][0]
        if all(isinstance(table, DraftTable) for tables in opened for table in tables):
            return [replace(first, name=pattern)]
        layouts = {tuple(table.columns) for tables in opened for table in tables}
        if isinstance(first, Sample) and len(layouts) == 1:
            is_exact = set(folder.glob(pattern)) == set(parts)
            files = pattern if is_exact else [_relative(path, folder) for path in parts]
            return [replace(first, name=pattern, place={"files": files})]
        opened = [_sample_file(folder, path, encoding) for path in parts]

    tables = [table for tables in opened for table in tables]
    alike = defaultdict(list)
    for table in tables:
        if isinstance(table, Sample):
            alike[tuple(table.columns)].append(table)
    return [*map(_joined, alike.values()), *(table for table in tables if isinstance(table, DraftTable))]


def _joined(parts: list[Sample]) -> Sample:
    files = list(dict.fromkeys(part.place["files"] for part in parts))
    if len(files) == 1:
        return parts[0]
    rows = pl.concat(part.rows for part in parts)
    return replace(parts[0], name=", ".join(files), place={"files": files}, rows=rows)


def _sample_file(folder: Path, path: Path, encoding: str) -> list[Sample | DraftTable]:
    """Sample a file's table, or each of a workbook's."""
    name = _relative(path, folder)
    if any("\ud800" <= character <= "\udfff" for character in name):
        return [DraftTable(name, reason="Its name is not UTF-8, so a study cannot hold it. Rename it.")]
    try:
        tables = list(_first_rows(path, encoding))
    except ForechartError as error:
        return [DraftTable(name, reason=str(error).replace(f"{path}, row", "Row").replace(str(path), "It"))]
    except OSError as error:
        return [DraftTable(name, reason=f"It cannot be opened: {error.strerror}.")]

    title = _title(path.relative_to(folder))
    samples: list[Sample | DraftTable] = []
    for sheet, rows in tables:
        # A sheet's name is a hint, but is not quoted, as it may be a patient's.
        label = f"{name}, sheet {len(samples) + 1}" if len(tables) > 1 else name
        if rows.width:
            samples.append(Sample(label, f"{title} {sheet}", {"files": name}, rows))
        else:
            samples.append(DraftTable(label, reason="It has no row that is surely a header, so none is quoted here."))
    return samples or [DraftTable(name, reason="It is empty.")]


def _first_rows(path: Path, encoding: str) -> Iterator[tuple[str, pl.DataFrame]]:
    """Yield the sheet's name, if any, and the first rows of each table in a file."""
    suffix = path.suffix.lower()
    if suffix.startswith(".xls"):
        yield from _first_rows_of_sheets(path)
    elif suffix in (".parquet", ".feather") and path.is_file():
        try:
            scan = pl.scan_parquet if suffix == ".parquet" else pl.scan_ipc
            rows = scan(path, glob=False).head(SAMPLE_ROWS).collect()
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
            raise InputError(f"{path} is damaged, cut short or of another type.", "Copy or export it again.") from None
        yield "", named_rows(rows.columns, rows)
    else:
        opened = open_file(path, EveryColumn(), encoding)
        no_rows = pl.DataFrame(schema=dict.fromkeys(opened.positions, pl.String))
        batches = (batch for piece in opened.pieces for batch in piece(TableAccount()))
        rows = next(batches, no_rows).head(SAMPLE_ROWS).select(*opened.positions)
        yield "", (_under_sure_names if opened.delimiter else named_rows)(opened.header, rows)


def _under_sure_names(header: list[str], rows: pl.DataFrame) -> pl.DataFrame:
    named = named_rows(header, rows)
    return pl.DataFrame([named.get_column(name) for name in sure_names(named)])


def _first_rows_of_sheets(path: Path) -> Iterator[tuple[str, pl.DataFrame]]:
    try:
        workbook = fastexcel.read_excel(path)
        sheets = [
            workbook.load_sheet(name, header_row=None, n_rows=SAMPLE_ROWS, dtypes="string")
            for name in workbook.sheet_names
        ]
        frames = [(sheet.name, sheet.to_polars()) for sheet in sheets if sheet.height]
    except fastexcel.FastExcelError:
        raise InputError(f"{path} is damaged, protected or not a workbook.", "Save it again as .xlsx or CSV.") from None
    for name, frame in frames:
        scores = [EveryColumn().header_score(row) for row in frame.head(HEADER_SEARCH_ROWS).rows()]
        header_index = scores.index(max(scores))
        yield name, _under_sure_names([cell or "" for cell in frame.row(header_index)], frame[header_index + 1 :])


def shared_encoding(folder: Path, paths: list[Path]) -> str:
    """Return the encoding in which all the text files can be read, or else UTF-8. A study has only one."""
    groups = _by_pattern(folder, [path for path in paths if _TEXT_FILE.search(path.name)])
    encodings = {_encoding_of(path) for parts in groups.values() for path in _few_of(parts)} - {None}
    if encodings == {"utf-16"}:
        return "utf-16"
    return "cp1252" if encodings - {"ascii"} == {"cp1252"} else "utf-8"


def _encoding_of(path: Path) -> str | None:
    """Name the encoding of a file's start, or return None if it is no text."""
    start = first_bytes(path, _ENCODING_CHECK_BYTES)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if not start or b"\0" in start:
        return None
    for encoding in ("ascii", "utf-8", "cp1252"):
        try:
            codecs.getincrementaldecoder(encoding)().decode(start)
        except UnicodeError:
            continue
        return encoding
    return None


def first_bytes(path: Path, count: int) -> bytes:
    """Return the start of a file, which may be gzipped, or nothing if it cannot be read."""
    if not path.is_file():
        return b""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            return file.read(count)
    except (OSError, EOFError, zlib.error):
        return b""
