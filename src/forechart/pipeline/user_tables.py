"""The tables that come with a request to score: its moments, and the subjects to leave out."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeAlias

import polars as pl

from forechart.errors import InputError
from forechart.pipeline.meds_predictions import OUTCOME
from forechart.pipeline.sql_arguments import fetch_argument, is_sql
from forechart.reading import ColumnSpec, Conventions, Rows, Table, read_rows
from forechart.reading.headers import normalise_name
from forechart.study.data import Data
from forechart.study.frames import Frame, as_polars
from forechart.tasks.moments import moment_columns
from forechart.timeline import Ledger, Timeline
from forechart.timeline.schema import MOMENTS

TableLike: TypeAlias = "str | PathLike[str] | Mapping[str, Any] | Frame"
_NAME = "moments"
_CLASH_SUFFIX = "_given"


def as_table(given: TableLike, data: Data, name: str, spec: ColumnSpec | None = None) -> Table:
    """Return what the user gave as `at` or `exclude`, as `read_rows` takes it. SQL fetches the `spec`, or all."""
    if isinstance(given, Mapping) or is_sql(given):
        return fetch_argument(given, data, name, spec)
    return Path(given) if isinstance(given, str | PathLike) else as_polars(given)


@dataclass(frozen=True)
class EveryColumn(ColumnSpec):
    """Asks also for a table's other columns, and notes their headers, which a table with no rows has too."""

    others: dict[str, str] = field(default_factory=dict)  # each header, by the column's name in a batch

    def locate(self, header: Sequence[str], source: str) -> dict[str, int]:
        positions = super().locate(header, source)
        others = {f"({position})": position for position in range(len(header)) if position not in positions.values()}
        self.others.update({column: header[position].strip() for column, position in others.items()})
        return positions | others


@dataclass(frozen=True)
class MomentsTable:
    """The user's table of moments. It is read once, before the data, as it says whose data to read."""

    batches: list[Rows]
    headers: dict[str, str]  # of its other columns, by their names in a batch
    types: Mapping[str, pl.DataType]  # by header, where they are stored
    ledger: Ledger

    @classmethod
    def read(cls, given: TableLike, data: Data) -> Self:
        spec = EveryColumn(["subject_id", "prediction_time"], ["stay_id", "cutoff"], can_be_renamed=False)
        table, ledger = as_table(given, data, _NAME), Ledger()
        batches = [
            rows.drop(rows.ids("subject_id").is_null() & rows.text("prediction_time").is_null(), "no subject or time")
            for rows in read_rows(table, spec, Conventions.of(data, ledger), _NAME)
        ]
        return cls([rows for rows in batches if rows.frame.height], spec.others, _stored_types(table), ledger)

    @property
    def subjects(self) -> pl.Series:
        """Each row's subject, which is null where it names none."""
        return pl.concat([pl.Series("subject_id", [], pl.String), *(rows.ids("subject_id") for rows in self.batches)])

    def moments(self, timeline: Timeline, conventions: Conventions, *, may_have_gaps: bool) -> pl.DataFrame:
        """Parse the moments as the data's times were parsed, and add the table's counts to the data's ledger.

        If it `may_have_gaps`, a row may lack its subject or its time, as long as some row has a time.
        """
        timeline.ledger.tables.update(self.ledger.tables)
        parts = [pl.DataFrame(schema=MOMENTS)]
        for rows in self.batches:
            timed = _without_words_for_times(rows) if may_have_gaps else rows
            parts.append(moment_columns(replace(timed, conventions=conventions), timeline, may_have_gaps=may_have_gaps))
        moments = pl.concat(parts)
        if moments.height and not moments["prediction_time"].count():
            raise InputError("No row of the table of moments has a time.", "Fill its column prediction_time.")
        return moments

    def refuse_unknown(self, known: pl.Series) -> None:
        """Raise an InputError if any row's subject is not among the `known`."""
        for rows in self.batches:
            rows.column("subject_id").refuse(
                ~rows.ids("subject_id").is_in(known.implode()).fill_null(False),
                "moments are of subjects who are not in the data",
                "Check that both write ids alike, leading zeros too.",
            )

    def other_columns(self, taken: Sequence[str]) -> list[pl.Series]:
        """Return the other columns as they were given, under names that differ from the `taken` ones.

        Names differ by more than their case, since a database or a spreadsheet may ignore that.
        """
        used, columns = {name.casefold() for name in taken}, []
        for column, header in self.headers.items():
            cells = self._cells(column)
            if not header and cells.is_null().all():  # as after a delimiter at the end of each line
                continue
            stem = header or "unnamed"
            numbered = (f"{stem}{_CLASH_SUFFIX}_{number}" for number in itertools.count(2))
            names = itertools.chain([stem, stem + _CLASH_SUFFIX], numbered)
            name = next(name for name in names if name.casefold() not in used)
            used.add(name.casefold())
            columns.append(cells.alias(name))
        return columns

    def outcomes(self) -> list[pl.Series]:
        """Return the outcomes of a label table as one column of booleans, or no column if it is another table."""
        columns = [column for column, header in self.headers.items() if _is_outcome(header)]
        return [self._booleans(column).alias(OUTCOME) for column in columns[:1]]

    def _booleans(self, column: str) -> pl.Series:
        return pl.concat([pl.Series(dtype=pl.Boolean), *(rows.booleans(column) for rows in self.batches)])

    def _cells(self, column: str) -> pl.Series:
        if _is_outcome(self.headers[column]):  # a column of ours has one type, whether it comes as a file or a frame
            with suppress(InputError):
                return self._booleans(column)
        if not self.batches:
            return pl.Series(dtype=self.types.get(self.headers[column], pl.String))
        cells = pl.concat([rows.frame.select(column) for rows in self.batches], how="vertical_relaxed").to_series()
        return cells.replace("", None) if self.batches[0].origin.delimiter else cells


def _without_words_for_times(rows: Rows) -> Rows:
    """Empty the times that have no digit, such as "TBD" or "walk-in"."""
    cells = rows.column("prediction_time").values
    if cells.dtype != pl.String:
        return rows
    return rows.without_placeholders("prediction_time", ~cells.str.contains(r"\d").fill_null(True))


def _is_outcome(header: str) -> bool:
    return normalise_name(header) == normalise_name(OUTCOME)


def _stored_types(table: Table) -> Mapping[str, pl.DataType]:
    """Return the types of a table's columns, if it has those even without rows."""
    if isinstance(table, Path) and table.suffix.lower() == ".parquet":
        return pl.scan_parquet(table, glob=False).collect_schema()
    return table.schema if isinstance(table, pl.DataFrame) else {}
