"""Reading the rows that are added to a followed stay, with the code that reads the `tables` format."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, time, timedelta
from typing import Any

import polars as pl

from forechart.errors import InputError
from forechart.features.signals import SIGNAL
from forechart.models.model import Model
from forechart.reading import ColumnSpec, Conventions, Rows, read_rows
from forechart.sources.cell_values import decode
from forechart.sources.context import notes_as_events
from forechart.sources.renaming import rename_events
from forechart.sources.results import PLACEHOLDER_NUMBERS
from forechart.sources.table_rows import parse_events, parse_notes, parse_subjects
from forechart.study.data import Data
from forechart.study.renames import Conversion
from forechart.study.table_sections import EventFiles, NoteFiles, SubjectFiles
from forechart.timeline import Ledger
from forechart.timeline.schema import EVENTS, IS_NOTE
from forechart.timeline.staging import clean_events

Row = dict[str, Any]

_TABLE = "added"
_LARGEST_PLAIN_NUMBER = 1e30
_ORDINARY_YEARS = range(1901, 2300)


@dataclass(frozen=True)
class ParsedRow:
    events: list[Row]  # several where, say, a blood pressure is two numbers
    ignored: list[tuple[str, str | None, str]]  # the code, unit and reason of each event that the model cannot use


class LiveReader:
    """Turns one row at a time into events, under the settings of the model's training data."""

    def __init__(self, model: Model, data: Data) -> None:
        self._model, self._data = model, data
        self._conventions = Conventions.of(data, Ledger())
        self._converts_values = any(isinstance(unit, Conversion) for unit in data.rename.units.values())
        self._coded_numbers = _coded_numbers(data)
        self._numeric_templates: dict[tuple[Any, ...], tuple[ParsedRow, timedelta]] = {}

    def read_event(self, row: Row) -> ParsedRow:
        """Read a row of an events table.

        Reading takes many times as long as MIHST takes to score one more event. So a plain number at a plain time is
        put into the event that the reader made of the first such row with the same code.
        """
        row = _without_pandas_values(row)
        if not _is_plain(row) or self._converts_values or row["numeric_value"] in self._coded_numbers:
            return self._parse_event(row)
        key = tuple(row[name] for name in ("code", "code_system", "kind", "unit", "description"))
        if key not in self._numeric_templates:
            first = self._parse_event(row | {"known_at": None})
            self._numeric_templates[key] = (
                first,
                first.events[0]["known_at"] - row["time"] if first.events else timedelta(),
            )
        template, delay = self._numeric_templates[key]
        known_at = row["known_at"] if row["known_at"] and row["known_at"] >= row["time"] else row["time"] + delay
        filled = {"time": row["time"], "known_at": known_at, "numeric_value": float(row["numeric_value"])}
        return replace(template, events=[event | filled for event in template.events])

    def read_note(self, row: Row) -> ParsedRow:
        """Read a row of a notes table."""
        row = _without_pandas_values(row)
        mappings = self._data.notes or (NoteFiles(files=()),)
        of_this_type = [
            mapping for mapping in mappings if (mapping.note_type or "").lower() == str(row["note_type"]).lower()
        ]
        candidates = of_this_type or [mapping for mapping in mappings if not mapping.note_type] or mappings
        account = self._conventions.ledger.table(_TABLE)
        notes = [parse_notes(self._rows(row), mapping, self._data) for mapping in candidates]
        latest = max(notes, key=lambda note: note["known_at"].to_list())  # where several delays could apply
        return self._judged(self._renamed(notes_as_events(latest, self._data.summary_types, account)))

    def read_subject(self, row: Row) -> pl.DataFrame:
        """Read a row of a subjects table."""
        with_sexes = [mapping for mapping in self._data.subjects if "sex" in mapping.values]
        mapping = with_sexes[0] if with_sexes else SubjectFiles(files=())
        return parse_subjects(decode(self._rows(_without_pandas_values(row)), mapping), mapping)

    def _parse_event(self, row: Row) -> ParsedRow:
        """Read the row as the training table that holds its code would be read, or its only table, or as it stands."""
        rows = self._rows(row)
        kinds = {(signal.code, signal.kind) for signal in self._model.vocabulary}
        readings = list(self._readings(rows))
        familiar = [events for events in readings if events.height and events.select("code", "kind").row(0) in kinds]
        if familiar:
            return self._judged(max(familiar, key=lambda events: events["known_at"][0]))  # doubt resolves late
        if readings and len(self._data.events) == 1:
            return self._judged(readings[0])
        return self._judged(self._read(rows, EventFiles(files=())))

    def _readings(self, rows: Rows) -> Iterator[pl.DataFrame]:
        """Yield the row's events under the code system, kind and delay of each of the training data's tables."""
        code = rows.codes("code").item() or ""
        for mapping in self._data.events:
            has_system = code.startswith(f"{(mapping.code_system or '').upper()}/")
            if not mapping.wide or code.rpartition("/")[2] in mapping.wide or code in mapping.wide:
                for_one_row: Row = {"wide": (), "code_system": None if has_system else mapping.code_system}
                if mapping.wide:
                    for_one_row |= _keys_of_wide_column(
                        mapping, code if code in mapping.wide else code.rpartition("/")[2]
                    )
                try:
                    yield self._read(rows, mapping.model_copy(update=for_one_row))
                except InputError:  # it is no row of that table
                    continue

    def _read(self, rows: Rows, mapping: EventFiles) -> pl.DataFrame:
        return self._renamed(parse_events(rows, mapping, self._data))

    def _renamed(self, events: pl.DataFrame) -> pl.DataFrame:
        """Return parsed events under their new names, as a timeline would take them in."""
        ledger = self._conventions.ledger
        return clean_events(rename_events(events, self._data, ledger.table(_TABLE), ledger), ledger.table(_TABLE))

    def _rows(self, row: Row) -> Rows:
        for name in ("time", "known_at"):
            if isinstance(row.get(name), datetime) and row[name].tzinfo and not self._data.timezone:
                raise InputError("A time has a zone, and the model has none.", "Give the hospital's local time.")
        # An empty `known_at` would mean "not yet known", so it is left out.
        frame = pl.DataFrame({name: [value] for name, value in row.items() if name != "known_at" or value is not None})
        (rows,) = read_rows(frame, ColumnSpec(frame.columns), self._conventions, _TABLE)
        if "time" in row:
            rows.require("time", rows.times("time").earliest)
        return rows

    def _judged(self, events: pl.DataFrame) -> ParsedRow:
        """Note which of a row's events the model cannot use, and leave out the stay's own billing codes."""
        model = self._model
        reads_notes, note_types = "notes" in model.card.inputs, model.expectations.note_types
        reason = (
            pl.when("billing")
            .then(pl.lit("it is a billing code, which is known only after its stay"))
            .when(IS_NOTE & (not reads_notes))
            .then(pl.lit("the model reads no notes"))
            .when(IS_NOTE & (~pl.col("code").is_in(note_types) if note_types else False))
            .then(pl.lit("the model has not learnt its note type, so the text counts for little or nothing"))
            .when(~IS_NOTE & ~SIGNAL.is_in([signal.key for signal in model.vocabulary]))
            .then(pl.lit("the model does not know its code, unit or worded result"))
        )
        ignored = events.select("code", "unit", reason=reason).drop_nulls("reason").rows()
        if events.is_empty():
            ignored = [("", None, "it has no code or no text, or a value that the study ignores")]
        kept = events.filter(~pl.col("billing")).select(list(EVENTS))
        return ParsedRow(kept.to_dicts(), ignored)


def _coded_numbers(data: Data) -> set[float]:
    """Return the numbers that some table of events reads as a placeholder or as a code."""
    written = [
        value
        for mapping in data.events
        for column in ("numeric_value", *mapping.wide)
        for value in (*mapping.placeholders(column), *mapping.meanings(column))
    ]
    return set(pl.Series(written, dtype=pl.String).cast(pl.Float64, strict=False).drop_nulls())


def _keys_of_wide_column(mapping: EventFiles, column: str) -> Row:
    """Return a wide column's `values` and `missing`, for a row that has its cell as a number or as a text."""
    results = ("numeric_value", "text_value")
    return {
        "values": dict.fromkeys(results, mapping.values[column]) if column in mapping.values else {},
        "missing": dict.fromkeys(results, mapping.placeholders(column)),
    }


def _without_pandas_values(row: Row) -> Row:
    """Return the row with None for pandas' missing values, and its timestamps as plain datetimes."""
    pandas = sys.modules.get("pandas")
    if pandas is None:
        return row
    plain = {name: None if pandas.isna(value) is True else value for name, value in row.items()}
    return plain | {name: value.to_pydatetime() for name, value in plain.items() if isinstance(value, pandas.Timestamp)}


def _is_plain(row: Row) -> bool:
    """Return whether the reader would leave the row's number and times exactly as they are."""
    value = row["numeric_value"]
    is_number = isinstance(value, int | float) and abs(value) < _LARGEST_PLAIN_NUMBER and row["text_value"] is None
    is_number = is_number and value not in PLACEHOLDER_NUMBERS
    return is_number and _is_plain_time(row["time"]) and (row["known_at"] is None or _is_plain_time(row["known_at"]))


def _is_plain_time(given: Any) -> bool:
    # Midnight may stand for a date.
    return type(given) is datetime and not given.tzinfo and given.time() != time(0) and given.year in _ORDINARY_YEARS
