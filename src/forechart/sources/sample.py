"""Find the ids of a few of the data's subjects, without reading all of it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module

import polars as pl

from forechart.reading import ColumnSpec, Rows
from forechart.reading.subjects import subject_column
from forechart.registry import SOURCES
from forechart.sources import locate_files, open_sql_tables
from forechart.sources.context import SourceContext
from forechart.study.data import Data
from forechart.timeline import TimelineWriter


class _EnoughSubjects(Exception):
    """Stops a format's reader."""


@dataclass(frozen=True)
class _IdCollector(SourceContext):
    """Takes the ids from the tables that a format asks for, and hands it no subject's rows."""

    count: int = 0
    ids: set[str] = field(default_factory=set)

    @property
    def uses_workers(self) -> bool:
        return False

    def rows_by_spec(self, table: str, spec: ColumnSpec) -> Iterator[Rows]:
        column = subject_column(spec)
        for rows in super().rows_by_spec(table, spec):
            if column is None:
                yield rows
                continue
            self.ids.update(rows.ids(column).drop_nulls().unique())
            if len(self.ids) >= self.count:
                raise _EnoughSubjects


def first_subjects(data: Data, count: int) -> pl.Series:
    """Return the ids in the data's first batches of rows: at least `count` of them, if it has that many."""
    with open_sql_tables(data) as sql_tables:
        collector = _IdCollector(data, locate_files(data), TimelineWriter(None), sql_tables, count=count)
        with suppress(_EnoughSubjects):
            import_module(SOURCES[data.format]).read(collector)
    return pl.Series("subject_id", sorted(collector.ids), pl.String)
