"""Buffer the rows made from FHIR resources, then parse and write them to the timeline in batches."""

import calendar
from collections import defaultdict
from typing import Any, Literal

import polars as pl

from forechart.codes.systems import kind_of, normalise_codes
from forechart.reading.column import Column, Origin
from forechart.reading.numbers import MAX_MAGNITUDE
from forechart.reading.times import Times, read_times
from forechart.sources.context import SourceContext
from forechart.sources.facts import normalise_names, note_codes, sexes, split_pressures
from forechart.sources.fhir.documents import Entry
from forechart.sources.fhir.events import Row
from forechart.study.section import duration
from forechart.timeline.schema import NEVER

Destination = Literal["events", "stays", "subjects"]

_ROWS_PER_BATCH = 20_000
_PARTIAL_DATE_LENGTHS = (len("2024"), len("2024-03"))

# `time` holds the first day of a partial date, and `last_day` its last.
_TIME_COLUMNS = ("time", "known_at", "last_day")
_EVENT_TEXT_COLUMNS = ("subject_id", "stay_id", "kind", "value", "system", "description", "text_value", "unit")
_SCHEMAS: dict[Destination, dict[str, Any]] = {
    "events": {
        **dict.fromkeys([*_EVENT_TEXT_COLUMNS, *_TIME_COLUMNS], pl.String),
        **dict.fromkeys(["billing", "needs_lab_delay", "never_known"], pl.Boolean),
        "numeric_value": pl.Float64,
    },
    "stays": dict.fromkeys(["subject_id", "stay_id", "stay_type", "admission_id", "end", *_TIME_COLUMNS], pl.String),
    "subjects": dict.fromkeys(["subject_id", "birth_date", "sex", "race", "ethnicity", "zip", "site"], pl.String),
}
_ORIGIN_SCHEMA = {"source": pl.String, "number": pl.Int64}  # for error messages


def first_day(date: str | None) -> str | None:
    """Complete a partial date, such as "2024" or "2024-03", with its first day."""
    if not date or len(date) not in _PARTIAL_DATE_LENGTHS:
        return date
    return f"{date}-01-01"[: len("2024-01-01")]


def last_day(date: str | None) -> str | None:
    """Complete a partial date, such as "2024" or "2024-03", with its last day."""
    if not date or len(date) not in _PARTIAL_DATE_LENGTHS:
        return date
    year, _, month = date.partition("-")
    month = month or "12"
    try:
        _, days_in_month = calendar.monthrange(int(year), int(month))
    except ValueError:
        return date  # parsing it as a time fails later, with an error that says where it is
    return f"{year}-{month}-{days_in_month}"


class BatchWriter:
    """A buffer of rows whose times and codes are still text."""

    def __init__(self, context: SourceContext) -> None:
        self._context = context
        self._rows: dict[tuple[Destination, str], list[Row]] = defaultdict(list)  # by destination and resource type

    def add(self, destination: Destination, entry: Entry, row: Row) -> None:
        """Buffer a row, with its partial dates completed and the position of the entry that it came from."""
        times = {
            "time": first_day(row.get("time")),
            "last_day": last_day(row.get("time")),
            "known_at": last_day(row.get("known_at")),
        }
        self._rows[destination, entry.type].append({**row, **times, "source": entry.source, "number": entry.number})

    def flush_if_full(self) -> None:
        if sum(map(len, self._rows.values())) >= _ROWS_PER_BATCH:
            self.flush()

    def flush(self) -> None:
        """Write all buffered rows to the timeline, and empty the buffer."""
        for (destination, table), rows in self._rows.items():
            frame = pl.DataFrame(rows, _SCHEMAS[destination] | _ORIGIN_SCHEMA)
            if destination == "subjects":
                self._write_subjects(table, frame)
            elif destination == "stays":
                self._write_stays(table, frame)
            else:
                self._write_events(table, frame)
        self._rows.clear()

    def _write_subjects(self, table: str, subjects: pl.DataFrame) -> None:
        subjects = subjects.with_columns(
            birth_date=self._parse_times(subjects, table, "birth_date", births=True).earliest,
            sex=sexes(subjects["sex"]),
            race=normalise_names(subjects["race"]),
            ethnicity=normalise_names(subjects["ethnicity"]),
        )
        self._context.writer.add_subjects(table, subjects)

    def _write_stays(self, table: str, stays: pl.DataFrame) -> None:
        start = self._time_range(stays, table)
        end = self._parse_times(stays, table, "end")
        stays = stays.with_columns(start=start.earliest, start_known_at=start.latest, end=end.latest)
        self._context.writer.add_stays(table, stays)

    def _write_events(self, table: str, events: pl.DataFrame) -> None:
        """Write events, each known at the latest of its recorded time and any delay that applies to it."""
        time = self._time_range(events, table)
        recorded_at = self._parse_times(events, table, "known_at").latest.fill_null(time.latest)
        lab_delay = duration(self._context.data.lab_delay)
        after_lab_delay = pl.when("needs_lab_delay").then(pl.lit(time.earliest) + lab_delay)
        never = pl.when("never_known").then(pl.lit(NEVER))
        known_at = pl.max_horizontal(recorded_at, after_lab_delay, never)
        events = self._with_codes_and_results(events.with_columns(time=time.earliest, known_at=known_at))
        self._context.writer.add_events(table, split_pressures(events))

    def _with_codes_and_results(self, events: pl.DataFrame) -> pl.DataFrame:
        """Give each event its normalised code, and read text such as "<0.5" as a number unless it is a note."""
        is_note, text = pl.col("kind") == "note", pl.col("text_value")
        codes = normalise_codes(events["value"], events["system"], events["kind"])
        text_as_number = pl.when(~is_note).then(text.str.strip_chars("<>= ").cast(pl.Float64, strict=False))
        number = pl.coalesce("numeric_value", text_as_number)
        return events.with_columns(
            code=pl.when(is_note).then(note_codes(events["value"], self._context.data.summary_types)).otherwise(codes),
            kind=pl.when(kind_of(pl.lit(codes)) == "imaging").then(pl.lit("imaging")).otherwise("kind"),
            numeric_value=pl.when(number.abs() < MAX_MAGNITUDE).then(number),
            text_value=pl.when(number.is_null()).then(text.str.replace_all(r"\r\n?", "\n")),
        )

    def _time_range(self, frame: pl.DataFrame, table: str) -> Times:
        """Return the earliest and latest instant that each row's `time` could mean, allowing for partial dates."""
        time = self._parse_times(frame, table, "time")
        if frame["last_day"].equals(frame["time"]):
            return time
        return time._replace(latest=self._parse_times(frame, table, "last_day").latest)

    def _parse_times(self, frame: pl.DataFrame, table: str, name: str, *, births: bool = False) -> Times:
        sources = frame["source"].unique(maintain_order=True).to_list()
        origin = Origin(table, self._context.writer.ledger.table(table), sources)
        file_numbers = frame["source"].cast(pl.Enum(sources)).to_physical()
        column = Column(f"{table}'s {name.replace('_', ' ')}", frame[name], frame["number"], file_numbers, origin)
        return read_times(column, self._context.conventions, births=births)
