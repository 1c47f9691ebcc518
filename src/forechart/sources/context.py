"""Give each source format its files, their conventions and the timeline to write to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from forechart.progress import step
from forechart.reading import ColumnSpec, Conventions, Rows, read_rows
from forechart.sources.facts import note_codes
from forechart.study.data import Data
from forechart.timeline import TableAccount, TimelineWriter

Files = dict[str, list[Path]]  # the files of each table


@dataclass(frozen=True)
class SourceContext:
    """The study's data settings, the files that were found, and the writer of the timeline."""

    data: Data
    files: Files
    writer: TimelineWriter

    @property
    def conventions(self) -> Conventions:
        return Conventions.of(self.data, self.writer.ledger)

    def rows(self, table: str, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Rows]:
        """Yield the named columns of a table in batches."""
        return self.rows_by_spec(table, ColumnSpec(required, optional, can_be_renamed=False))

    def rows_by_spec(self, table: str, spec: ColumnSpec) -> Iterator[Rows]:
        """Yield batches from all of a table's files, and show the progress. An absent table yields nothing."""
        if paths := self.files.get(table):
            with step(f"Reading {table}") as advance:
                for rows in read_rows(paths, spec, self.conventions, table):
                    yield rows
                    advance(rows.frame.height)

    def add_notes(self, table: str, notes: pl.DataFrame) -> None:
        """Add a batch of a table's notes to the timeline, as events."""
        account = self.writer.ledger.table(table)
        self.writer.add_events(table, notes_as_events(notes, self.data.summary_types, account))


def notes_as_events(notes: pl.DataFrame, summary_types: Sequence[str], account: TableAccount) -> pl.DataFrame:
    """Turn notes, which have a `note_type` in place of a code, into events. Empty ones are dropped and counted."""
    notes = notes.with_columns(kind=pl.lit("note"), code=note_codes(notes["note_type"], summary_types))
    return account.drop(notes, pl.col("text_value").is_null(), "no text")
