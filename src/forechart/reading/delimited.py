"""Stream delimited text files, plain or gzipped, in batches of rows."""

import csv
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TextIO

import numpy as np
import polars as pl
import pyarrow as pa
from pyarrow import csv as arrow_csv

from forechart.errors import InputError
from forechart.reading.blocks import Block, RowTooLongError, cut_after_marker, cut_after_row, is_gzipped, read_blocks
from forechart.reading.headers import HEADER_SEARCH_ROWS, ColumnSpec
from forechart.reading.opened import Piece
from forechart.reading.reports import ends_rows_with, read_reports
from forechart.timeline import TableAccount

MAX_ROW_BYTES = 16 * 2**20
_DELIMITERS = ",;\t|"
_SAMPLE_CHARACTERS = 2**20  # read from the start of a file to find its header
_NUL_CHECK_CHARACTERS = 1000
_MAX_HEADER_CHARACTERS = 100_000
_UNCLOSED_QUOTE_CHECK_LINES = 50
_BYTE_ORDER_MARK = "\ufeff"
_DOS_END_OF_FILE = "\x1a"


@dataclass(frozen=True)
class Layout:
    """Where a delimited file's header is, and how its cells are separated and quoted."""

    header: list[str]
    delimiter: str
    skipped_lines: int  # up to and including the header
    has_rows: bool
    quoted: bool = True
    end_marker: str | None = None  # what ends each row, if that is not a line break


@dataclass
class _InvalidRows:
    """A record of the rows that have a different number of cells from the header."""

    delimiter: str
    first_row: int  # of the block, as Arrow counts from its start
    skipped: list[int] = field(default_factory=list)  # row numbers of blank, comment and single-cell rows
    single_cell: list[int] = field(default_factory=list)  # row numbers; these are allowed only as a footer
    ragged: list[tuple[int, int]] = field(default_factory=list)  # row number and number of cells

    def handle(self, row: arrow_csv.InvalidRow) -> str:
        """Record a row, and tell Arrow whether to skip it or to stop with an error."""
        number = self.first_row + row.number - 1
        has_content = row.text.strip(f" \t{_DOS_END_OF_FILE}{self.delimiter}")
        is_comment = row.text.startswith("#")
        if has_content and not is_comment:
            if row.actual_columns > 1:
                self.ragged.append((number, row.actual_columns))
                return "error"
            self.single_cell.append(number)
        self.skipped.append(number)
        return "skip"

    def row_numbers(self, count: int) -> pl.Series:
        """Return the file's row numbers of the `count` rows that were not skipped."""
        numbers = np.arange(self.first_row, self.first_row + count + len(self.skipped))
        return pl.Series("row", numbers[~np.isin(numbers, self.skipped)] if self.skipped else numbers)


def find_layout(path: Path, spec: ColumnSpec, encoding: str) -> Layout:
    """Find the header and the delimiter, by trying each delimiter on each of the file's first lines."""
    sample = _read_sample(path, encoding)
    if not sample.strip():
        return Layout([], ",", 0, has_rows=False)
    layout = _find_header(sample, spec)
    if len(layout.header) > 1 and ends_rows_with(spec.end_marker, sample, layout.delimiter, len(layout.header)):
        return replace(layout, end_marker=spec.end_marker)
    return layout


def _find_header(sample: str, spec: ColumnSpec) -> Layout:
    lines = list(itertools.islice(io.StringIO(sample), HEADER_SEARCH_ROWS + 1))
    candidates = []
    for line_number, line in enumerate(lines[:HEADER_SEARCH_ROWS], start=1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:_MAX_HEADER_CHARACTERS]], delimiter=delimiter))
            candidates.append(Layout(cells, delimiter, line_number, has_rows=line_number < len(lines)))
            if spec.is_header(cells) and delimiter == max(_DELIMITERS, key=line.count):
                return _with_quoting(candidates[-1], line, spec)
    best = max(candidates, key=lambda layout: spec.header_score(layout.header))
    return _with_quoting(best, lines[best.skipped_lines - 1], spec)


def _with_quoting(layout: Layout, header_line: str, spec: ColumnSpec) -> Layout:
    is_unquoted = layout.delimiter == "\t" and not spec.quotes_with_tabs and '"' not in header_line
    return replace(layout, quoted=not is_unquoted)


@contextmanager
def _open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Open the file as text. Raise an InputError if it turns out to be damaged or in another encoding."""
    open_file = gzip.open if is_gzipped(path) else open
    try:
        with open_file(path, "rt", encoding=encoding) as file:
            yield file
    except UnicodeError:
        raise encoding_error(path, encoding) from None
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise _damaged_file_error(path) from None


def _read_sample(path: Path, encoding: str) -> str:
    with _open_text(path, encoding) as file:
        sample = file.read(_SAMPLE_CHARACTERS).removeprefix(_BYTE_ORDER_MARK)
    if "\0" in sample[:_NUL_CHECK_CHARACTERS]:
        raise encoding_error(path, encoding)
    return sample


def delimited_pieces(path: Path, layout: Layout, positions: list[int], encoding: str) -> Iterator[Piece]:
    """Yield the pieces of a file, whose batches have the columns at `positions` as text."""
    if not layout.has_rows:
        return
    if marker := layout.end_marker:
        cut = partial(cut_after_marker, marker=marker)
        read = partial(_read_up_to_markers, layout, marker, encoding)
    else:
        cut = partial(cut_after_row, delimiter=layout.delimiter, quoted=layout.quoted)
        read = partial(_read_block, layout, positions, encoding)
    try:
        for block in read_blocks(path, encoding, layout.skipped_lines, cut, MAX_ROW_BYTES, limits_rows=not marker):
            yield partial(read, block)
    except UnicodeError:
        raise encoding_error(path, encoding) from None
    except (pa.ArrowException, OSError):
        raise _damaged_file_error(path) from None
    except RowTooLongError:
        raise InputError(
            f"{path} has a row of more than {MAX_ROW_BYTES // 2**20} MB.", "Look for a quote that is never closed."
        ) from None


def _read_block(
    layout: Layout, positions: list[int], encoding: str, block: Block, account: TableAccount
) -> list[pl.DataFrame]:
    """Split a block into cells, and count the file's footer if this holds it."""
    path = block.path
    # The last column is always read, because an unclosed quote shows only there.
    last_column = str(len(layout.header) - 1)
    columns = list(dict.fromkeys([*map(str, positions), last_column]))
    invalid_rows = _InvalidRows(layout.delimiter, block.first_row)
    try:
        cells = _read_csv(block, layout, columns, invalid_rows)
    except UnicodeError:
        raise encoding_error(path, encoding) from None
    except (pa.ArrowException, OSError) as error:
        raise _translate_arrow_error(str(error), path, layout, invalid_rows, encoding) from None
    frame = pl.DataFrame(cells).hstack([invalid_rows.row_numbers(cells.num_rows)])

    if footer_rows := invalid_rows.single_cell:
        is_followed_by_data = (frame[columns[0]].filter(frame["row"] > footer_rows[0]) != "").any()
        if is_followed_by_data or not block.is_last:
            raise _ragged_row_error(path, layout, footer_rows[0], cells=1)
    if block.is_last and frame.height and _has_swallowed_rows(frame[last_column][-1], layout):
        raise InputError(f"{path}, row {frame['row'][-1]}: a quote is opened and never closed.", "Close or double it.")
    account.count_footer(len(footer_rows))
    return [frame] if frame.height else []


def _read_up_to_markers(
    layout: Layout, marker: str, encoding: str, block: Block, account: TableAccount
) -> list[pl.DataFrame]:
    schema = {"row": pl.Int64, **{str(position): pl.String for position in range(len(layout.header))}}
    lines = enumerate(io.TextIOWrapper(io.BytesIO(block.text()), encoding="utf-8"), start=block.first_row)
    reports = read_reports(lines, layout.header, layout.delimiter, marker, block.path, account, is_last=block.is_last)
    try:
        batch = [(row, *cells) for row, cells in reports]
    except UnicodeError:
        raise encoding_error(block.path, encoding) from None
    return [pl.DataFrame(batch, schema, orient="row")] if batch else []


def _read_csv(block: Block, layout: Layout, columns: list[str], invalid_rows: _InvalidRows) -> pa.Table:
    """Read every cell of these columns as text."""
    names = [str(position) for position in range(len(layout.header))]
    return arrow_csv.read_csv(
        pa.py_buffer(block.text()),
        arrow_csv.ReadOptions(
            column_names=names,
            block_size=block.size + 1,
            use_threads=False,  # with threads, invalid rows come without their numbers
        ),
        arrow_csv.ParseOptions(
            delimiter=layout.delimiter,
            quote_char='"' if layout.quoted else False,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=invalid_rows.handle,
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), include_columns=columns),
    )


def _has_swallowed_rows(cell: str, layout: Layout) -> bool:
    """Check whether the lines of a cell, after its first, look like rows of the table and not like prose.

    An unclosed quote in the last column takes in the rest of the file, and Arrow reports no error.
    """

    def looks_like_row(line: str) -> bool:
        cells = line.split(layout.delimiter)
        if len(cells) < max(len(layout.header), 2):
            return False
        return " " not in cells[0] and not cells[1].startswith(" ")

    lines = [line for line in cell.splitlines()[1:_UNCLOSED_QUOTE_CHECK_LINES] if line]
    return bool(lines) and all(map(looks_like_row, lines))


def _translate_arrow_error(
    message: str, path: Path, layout: Layout, invalid_rows: _InvalidRows, encoding: str
) -> InputError:
    """Turn an Arrow error into an InputError. Arrow's messages quote the row, so they are never passed on."""
    if invalid_rows.ragged:
        return _ragged_row_error(path, layout, *invalid_rows.ragged[0])
    if "UTF8" in message:
        return encoding_error(path, encoding)
    return _damaged_file_error(path)


def _ragged_row_error(path: Path, layout: Layout, row: int, cells: int) -> InputError:
    return InputError(
        f"{path}, row {row}: {cells} cells, where the header has {len(layout.header)}.",
        "Put quotes around cells that hold the delimiter or a line break, and check that the file is whole. "
        'If a marker ends each note, name it under [[data.notes]]: end_marker = "...".',
    )


def encoding_error(path: Path, encoding: str) -> InputError:
    return InputError(
        f"{path} is not {encoding} text.",
        'Save it as UTF-8, or set its encoding under [data], such as encoding = "cp1252" or "utf-16".',
    )


def _damaged_file_error(path: Path) -> InputError:
    return InputError(f"{path} is damaged or cut short.", "Copy or export it again.")
