"""Read a table in batches, wherever it is stored."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import polars as pl

from forechart.cluster import Held, hold_on_workers
from forechart.errors import ForechartError
from forechart.reading.column import EvidenceByFile, Origin
from forechart.reading.conventions import Conventions
from forechart.reading.files import open_file
from forechart.reading.headers import ColumnSpec
from forechart.reading.opened import OpenTable, Piece, open_frame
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
Cells = TypeVar("Cells")  # a frame, here or on a worker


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
    reader = TableReader.of(parts, wanted, name, subjects)
    evidence: EvidenceByFile = {}
    for layout, frames in reader.batches(parts, conventions.encoding, conventions.ledger.table(reader.name)):
        rows = reader.rows(layout, frames, conventions, evidence)
        if rows.frame.height:
            yield rows


class BatchLayout(NamedTuple):
    """What rows must have in common to be parsed together."""

    headers: dict[str, str]  # the user's name for each column
    delimiter: str | None
    dtypes: list[pl.DataType]


@dataclass(frozen=True)
class _FilePiece:
    """A piece of one of a table's files, which reads as frames with the standard names."""

    read: Piece
    file: int
    positions: dict[str, int]
    headers: dict[str, str]
    delimiter: str | None
    only: SubjectFilter | None

    def frames(self, footers: TableAccount) -> Iterator[tuple[BatchLayout, float, pl.DataFrame]]:
        """Yield each frame, after its layout and its size."""
        for batch in self.read(footers):
            columns = {column: batch[str(position)] for column, position in self.positions.items()}
            file_numbers = pl.Series([self.file], dtype=pl.UInt32).new_from_index(0, batch.height)
            frame = pl.DataFrame({ROW: batch["row"], FILE: file_numbers, **columns})
            if self.only:  # so that only the few ids that may match are parsed
                frame = frame.filter(self.only.may_match(self.only.column, frame.schema[self.only.column]))
            yield BatchLayout(self.headers, self.delimiter, frame.dtypes), frame.estimated_size(), frame


class _Loaded(NamedTuple):
    """What a worker says of a piece whose frames it keeps."""

    frames: list[tuple[BatchLayout, float]]  # the layout and the size of each
    footers: TableAccount
    error: ForechartError | None  # that stopped it after those


@dataclass(frozen=True)
class TableReader:
    """The two steps of reading a table: splitting it into batches of cells, and making `Rows` of each."""

    name: str
    spec: ColumnSpec
    sources: list[str]  # what messages call each file
    only: SubjectFilter | None

    @classmethod
    def of(cls, parts: Sequence[Table], spec: ColumnSpec, name: str | None, subjects: pl.Series | None) -> Self:
        sources = [f"The {name} table" if isinstance(part, pl.DataFrame) else str(part) for part in parts]
        return cls(name or Path(sources[0]).name, spec, sources, SubjectFilter.of(spec, subjects))

    def batches(
        self, parts: Sequence[Table], encoding: str, account: TableAccount
    ) -> Iterator[tuple[BatchLayout, list[pl.DataFrame]]]:
        """Yield the frames of each batch, and then count the files' footers."""
        footers = TableAccount()
        yield from _in_batches(frame for piece in self._pieces(parts, encoding) for frame in piece.frames(footers))
        account.add(footers)

    def batches_on_workers(
        self, parts: Sequence[Table], encoding: str, footers: TableAccount
    ) -> Iterator[tuple[BatchLayout, list[Held[pl.DataFrame]]]]:
        """Yield the same batches as `batches`, which the cluster's workers read and keep. Count the `footers`."""

        def frames() -> Iterator[tuple[BatchLayout, float, Held[pl.DataFrame]]]:
            for loaded, held in hold_on_workers(_load, self._pieces(parts, encoding), pl.DataFrame.estimated_size):
                footers.add(loaded.footers)
                yield from ((layout, size, frame) for (layout, size), frame in zip(loaded.frames, held, strict=True))
                if loaded.error:
                    raise loaded.error

        return _in_batches(frames())

    def rows(
        self, layout: BatchLayout, frames: list[pl.DataFrame], conventions: Conventions, evidence: EvidenceByFile
    ) -> Rows:
        """Count a batch's rows, and return those that hold data. There may be none."""
        account = conventions.ledger.table(self.name)
        origin = Origin(self.name, account, self.sources, layout.delimiter, evidence)
        as_rows = partial(Rows, headers=layout.headers, conventions=conventions, origin=origin)
        frame = pl.concat(frames, rechunk=len(frames) > 1)
        if self.only:
            frame = frame.filter(as_rows(frame).ids(self.only.column).is_in(self.only.ids.implode()))
        frame = _drop_empty_and_header_rows(frame, layout.headers)
        account.read += frame.height
        return as_rows(_drop_totals(frame, layout.headers, account))

    def _pieces(self, parts: Sequence[Table], encoding: str) -> Iterator[_FilePiece]:
        for number, part in enumerate(parts):
            opened = _open_table(part, self.spec, self.sources[number], encoding, self.only)
            headers = {column: opened.header[position].strip() for column, position in opened.positions.items()}
            for piece in opened.pieces:
                yield _FilePiece(piece, number, opened.positions, headers, opened.delimiter, self.only)


def _load(piece: _FilePiece) -> tuple[_Loaded, list[pl.DataFrame]]:
    loaded, frames = _Loaded([], TableAccount(), None), []
    try:
        for layout, size, frame in piece.frames(loaded.footers):
            loaded.frames.append((layout, size))
            frames.append(frame)
    except ForechartError as error:
        return loaded._replace(error=error), frames
    return loaded, frames


def _in_batches(frames: Iterable[tuple[BatchLayout, float, Cells]]) -> Iterator[tuple[BatchLayout, list[Cells]]]:
    """Join successive frames that are laid out alike, as parsing a small one costs nearly as much as a large one."""
    for layout, alike in itertools.groupby(frames, lambda frame: frame[0]):
        batch, batch_size = [], 0.0
        for _, size, cells in alike:
            batch.append(cells)
            batch_size += size
            if batch_size >= _SMALL_BATCH_BYTES:
                yield layout, batch
                batch, batch_size = [], 0
        if batch:
            yield layout, batch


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
