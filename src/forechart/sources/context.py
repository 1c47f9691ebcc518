"""What a source is handed: its files, how they are written, and the timeline to fill."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from forechart.progress import step
from forechart.reading import ColumnSpec, Conventions, Rows, read_rows
from forechart.sources.facts import note_codes
from forechart.study.data import Data
from forechart.timeline import TableAccount, TimelineWriter

Files = dict[str, list[Path]]


@dataclass(frozen=True)
class SourceContext:
    data: Data
    files: Files
    writer: TimelineWriter

    @property
    def conventions(self) -> Conventions:
        return Conventions.of(self.data, self.writer.ledger)

    def rows(self, table: str, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Rows]:
        return self.mapped_rows(table, ColumnSpec(required, optional))

    def mapped_rows(self, table: str, wanted: ColumnSpec) -> Iterator[Rows]:
        for path in self.files.get(table, []):
            with step(f"Reading {path.name}") as advance:
                for rows in read_rows(path, wanted, self.conventions, table):
                    yield rows
                    advance(rows.frame.height)

    def add_notes(self, table: str, notes: pl.DataFrame) -> None:
        """Add a batch of a table's notes."""
        account = self.writer.ledger.table(table)
        self.writer.add_events(table, notes_as_events(notes, self.data.summary_types, account))


def notes_as_events(notes: pl.DataFrame, summary_types: Sequence[str], account: TableAccount) -> pl.DataFrame:
    """Turn notes, which have a `note_type` in place of a code, into events. Empty ones are dropped and counted."""
    notes = notes.with_columns(kind=pl.lit("note"), code=note_codes(notes["note_type"], summary_types))
    return account.drop(notes, pl.col("text_value").is_null(), "no text")
