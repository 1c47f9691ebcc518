"""Cut a text file into blocks of whole rows, each of which can be parsed alone and in any process."""

import codecs
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_MIN_LAST_BLOCK_BYTES = 2**16  # so that a footer lies wholly in the last block
_SEARCH_BYTES = 2**17
_QUOTE, _LINE_FEED, _RETURN = b'"\n\r'


class Cut(NamedTuple):
    """The whole rows at the start of a text."""

    length: int  # in bytes
    rows: int


class RowTooLongError(Exception):
    """No row ends within a block."""


@dataclass(frozen=True)
class Block:
    """Whole rows of a file, as UTF-8."""

    path: Path
    first_row: int
    is_last: bool
    size: int
    start: int | None  # where the file holds these very bytes, if it is neither compressed nor in another encoding
    _text: memoryview | bytes | None

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out the text if another process can read it from the file."""
        text = bytes(self.text()) if self.start is None else None
        return Block, (self.path, self.first_row, self.is_last, self.size, self.start, text)

    def text(self) -> memoryview | bytes:
        if self._text is not None:
            return self._text
        with self.path.open("rb") as file:
            file.seek(self.start or 0)
            return file.read(self.size)


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def read_blocks(
    path: Path, encoding: str, skipped_lines: int, cut: Callable[[bytes, int], Cut], size: int, *, limits_rows: bool
) -> Iterator[Block]:
    """Yield what follows the `skipped_lines` in blocks of about `size` bytes.

    `cut` finds the rows that end within so many bytes of a text. With `limits_rows`, each row must fit in a block.
    """
    is_plain = not is_gzipped(path) and codecs.lookup(encoding).name == "utf-8"
    tail = min(_MIN_LAST_BLOCK_BYTES, size)
    heading = re.compile(rb"(?:[^\r\n]*+(?>\r\n|\r|\n)){%d}(?=(?s:.))" % skipped_lines)
    with pa.input_stream(str(path), compression="gzip" if is_gzipped(path) else None) as file:
        stream = pa.transcoding_input_stream(file, encoding, "utf-8")
        text, start, row, is_last = b"", 0, skipped_lines + 1, False
        while not is_last:
            more = stream.read(size)
            text, is_last = text + more, len(more) < size
            if not start:
                if not (skipped := heading.match(text)):
                    continue
                text, start = text[skipped.end() :], skipped.end()
            length, rows = Cut(len(text), 0) if is_last else cut(text, max(len(text) - tail, 0))
            if length:
                yield Block(path, row, is_last, length, start if is_plain else None, memoryview(text)[:length])
                text, start, row = text[length:], start + length, row + rows
            elif limits_rows and len(text) > size + tail:
                raise RowTooLongError


def cut_after_row(text: bytes, limit: int, delimiter: str, *, quoted: bool) -> Cut:
    """Cut delimited text after the last row that ends within `limit` bytes. A quoted line break ends no row."""
    ends = _line_ends(text, limit)
    if quoted and b'"' in text:
        ends = ends[~_are_quoted(ends, np.frombuffer(text, np.uint8, limit), delimiter)]
    return Cut(int(ends[-1]) + 1 if len(ends) else 0, len(ends))


def cut_after_marker(text: bytes, limit: int, marker: str) -> Cut:
    """Cut text after the last line within `limit` bytes that ends with the marker. Each line counts as a row."""
    ends = _line_ends(text, limit)
    for line in reversed(range(len(ends))):
        start = ends[line - 1] + 1 if line else 0
        if text[start : ends[line]].rstrip().endswith(marker.encode()):
            return Cut(int(ends[line]) + 1, line + 1)
    return Cut(0, 0)


def _line_ends(text: bytes, limit: int) -> NDArray[np.intp]:
    """Return the position of each line's last byte, whether it ends with LF, CRLF or CR. `text` goes past `limit`."""
    characters = np.frombuffer(text, np.uint8)
    ends = _positions(_LINE_FEED, characters[:limit])
    if b"\r" not in text:
        return ends
    returns = _positions(_RETURN, characters[:limit])
    return np.sort(np.concatenate([ends, returns[characters[returns + 1] != _LINE_FEED]]))


def _positions(character: int, characters: NDArray[np.uint8]) -> NDArray[np.intp]:
    """Find a character, in stretches that are short enough for the processor's cache."""
    starts = range(0, max(len(characters), 1), _SEARCH_BYTES)
    return np.concatenate([np.flatnonzero(characters[at : at + _SEARCH_BYTES] == character) + at for at in starts])


def _are_quoted(positions: NDArray[np.intp], characters: NDArray[np.uint8], delimiter: str) -> NDArray[np.bool_]:
    """Check which positions lie within a quoted cell, as Arrow reads it: a quote opens a cell only at its start.

    A run of an even number of quotes changes nothing. An odd run at what could be a cell's start opens a cell, or
    closes an open one. Any other odd run closes a cell or is mere text, as in 5" nail, so no cell is open after it.
    """
    quotes = _positions(_QUOTE, characters)
    firsts = np.flatnonzero(np.diff(quotes, prepend=-2) > 1)
    odd_runs = quotes[firsts[np.diff(firsts, append=len(quotes)) % 2 == 1]]
    may_open = (odd_runs == 0) | np.isin(characters[odd_runs - 1], [ord(delimiter), _LINE_FEED, _RETURN])
    numbers = np.arange(1, len(odd_runs) + 1)
    runs_since_closed = numbers - np.maximum.accumulate(np.where(may_open, 0, numbers))
    is_open_after: NDArray[np.bool_] = np.concatenate([[False], runs_since_closed % 2 == 1])
    return is_open_after[np.searchsorted(odd_runs, positions)]
