"""Delimited text, plain or gzipped, read as a stream."""

import csv
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl
import pyarrow as pa
from pyarrow import csv as arrow_csv

from forechart.errors import InputError
from forechart.reading.headers import HEADER_SEARCH_ROWS, ColumnSpec
from forechart.timeline import TableAccount

MAX_ROW_BYTES = 16 * 2**20
_HEAD_CHARACTERS = 2**20
_ENCODING_FIX = 'Save it as UTF-8, or set its encoding under [data], such as encoding = "cp1252" or "utf-16".'


@dataclass(frozen=True)
class Layout:
    header: list[str]
    delimiter: str
    skipped_lines: int  # up to and with the header
    has_rows: bool
    quoted: bool = True


def find_layout(path: Path, wanted: ColumnSpec, encoding: str) -> Layout:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding=encoding) as file:
            head = file.read(_HEAD_CHARACTERS).removeprefix("\ufeff")
    except UnicodeError:
        raise InputError(f"{path} is not {encoding} text.", _ENCODING_FIX) from None
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise _damaged(path) from None
    if "\0" in head[:1000]:
        raise InputError(f"{path} is not {encoding} text.", _ENCODING_FIX)
    lines = list(itertools.islice(io.StringIO(head), HEADER_SEARCH_ROWS + 1))
    if not head.strip():
        return Layout([], ",", 0, has_rows=False)
    candidates = [
        Layout(next(csv.reader([line[:100_000]], delimiter=delimiter)), delimiter, number, number < len(lines))
        for number, line in enumerate(lines[:HEADER_SEARCH_ROWS], start=1)
        for delimiter in ",;\t|"
    ]
    best = max(candidates, key=lambda layout: wanted.fit(layout.header))
    is_bare = best.delimiter == "\t" and not wanted.quotes_with_tabs and '"' not in lines[best.skipped_lines - 1]
    return replace(best, quoted=not is_bare)


def read_delimited(
    path: Path, layout: Layout, places: list[int], encoding: str, account: TableAccount
) -> Iterator[pl.DataFrame]:
    """Batches of text columns, named by their places, with each row's number in `row`."""
    names = [str(place) for place in range(len(layout.header))]
    included = list(dict.fromkeys([*map(str, places), names[-1]]))
    skipped: list[int] = []
    lone_cells: list[int] = []
    ragged: list[tuple[int, int]] = []

    def on_odd_row(row: arrow_csv.InvalidRow) -> str:
        if row.text.strip(f" \t\x1a{layout.delimiter}") and not row.text.startswith("#"):
            if row.actual_columns > 1:
                ragged.append((row.number, row.actual_columns))
                return "error"
            lone_cells.append(row.number)
        skipped.append(row.number)
        return "skip"

    if not layout.has_rows:
        return
    next_row, last_filled, last_cell = layout.skipped_lines + 1, 0, ""
    try:
        with pa.input_stream(str(path), compression="gzip" if path.suffix.lower() == ".gz" else None) as stream:
            batches = arrow_csv.open_csv(
                stream,
                arrow_csv.ReadOptions(
                    column_names=names,
                    skip_rows=layout.skipped_lines,
                    encoding=encoding,
                    block_size=MAX_ROW_BYTES,
                    use_threads=False,  # or odd rows come without their numbers
                ),
                arrow_csv.ParseOptions(
                    delimiter=layout.delimiter,
                    quote_char='"' if layout.quoted else False,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=on_odd_row,
                ),
                arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), include_columns=included),
            )
            for batch in batches:
                if batch.num_rows:
                    numbers = pl.int_range(next_row, next_row + batch.num_rows + len(skipped), eager=True)
                    numbers = numbers.filter(~numbers.is_in(skipped))[: batch.num_rows]
                    frame = pl.DataFrame(batch).with_columns(row=numbers)
                    next_row, last_cell = numbers[-1] + 1, frame[names[-1]][-1]
                    if (filled := numbers.filter(frame[included[0]] != "")).len():
                        last_filled = filled[-1]
                    yield frame
    except UnicodeError:
        raise InputError(f"{path} is not {encoding} text.", _ENCODING_FIX) from None
    except (pa.ArrowException, OSError) as error:
        raise _explained(str(error), path, layout, ragged, encoding) from None

    if lone_cells and lone_cells[0] < last_filled:
        raise _ragged(path, layout, lone_cells[0], 1)
    if _swallowed_rows(last_cell, layout):
        raise InputError(f"{path}, row {next_row - 1}: a quote is opened and never closed.", "Close or double it.")
    account.read += len(lone_cells)
    account.count_dropped("a footer", len(lone_cells))


def _swallowed_rows(cell: str, layout: Layout) -> bool:
    """An unclosed quote in the last column takes the rest of the file, without any complaint from Arrow."""
    rows = [line.split(layout.delimiter) for line in cell.splitlines()[1:50] if line]
    return bool(rows) and all(
        len(row) >= max(len(layout.header), 2) and " " not in row[0] and not row[1].startswith(" ") for row in rows
    )


def _explained(complaint: str, path: Path, layout: Layout, ragged: list[tuple[int, int]], encoding: str) -> InputError:
    """Arrow's own messages quote the row, so they are never passed on."""
    if ragged:
        return _ragged(path, layout, *ragged[0])
    if "UTF8" in complaint:
        return InputError(f"{path} is not {encoding} text.", _ENCODING_FIX)
    if "straddl" in complaint or "block size" in complaint:
        return InputError(
            f"{path} has a row of more than {MAX_ROW_BYTES >> 20} MB.",
            "Look for a quote that is never closed.",
        )
    return _damaged(path)


def _ragged(path: Path, layout: Layout, row: int, cells: int) -> InputError:
    return InputError(
        f"{path}, row {row}: {cells} cells, where the header has {len(layout.header)}.",
        "Put quotes around cells that hold the delimiter or a line break, and check that the file is whole.",
    )


def _damaged(path: Path) -> InputError:
    return InputError(f"{path} is damaged or cut short.", "Copy or export it again.")
