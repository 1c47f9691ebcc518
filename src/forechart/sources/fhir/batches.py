"""Buffer the rows made from FHIR resources, then parse and write them to the timeline in batches."""

import calendar
from collections import defaultdict
from typing import Any, Literal

import polars as pl

from forechart.codes.cells import with_codes
from forechart.codes.systems import kind_of
from forechart.reading.column import Column, Origin
from forechart.reading.numbers import MAX_MAGNITUDE, numbers_in_text
from forechart.reading.rows import file_id
from forechart.reading.times import Times, read_times
from forechart.sources.context import SourceContext
from forechart.sources.facts import normalise_names, note_columns
from forechart.sources.fhir.codes import Row
from forechart.sources.fhir.documents import Entry
from forechart.sources.results import result_columns, split_pressures
from forechart.timeline.death_events import is_fatal
from forechart.timeline.schema import ERASED, NEVER, TIME

Destination = Literal["events", "stays", "icu_stays", "subjects", "deaths", "erased"]

_ROWS_PER_BATCH = 20_000
_PARTIAL_DATE_LENGTHS = (len("2024"), len("2024-03"))

# An event is known no earlier than any of these.
_EARLIEST_KNOWN = ("end", "created", "revised_at")
_LATE_TIMES = ("known_at", "withdrawn_at", *_EARLIEST_KNOWN)
# `time` holds the first day of a partial date, and `last_day` its last.
_TIME_COLUMNS = ("time", "last_day", *_LATE_TIMES)
_EVENT_TEXT_COLUMNS = (
    *("subject_id", "stay_id", "kind", "value", "system", "written_system"),
    *("description", "wording", "text_value", "unit"),
)
_ATTRIBUTES = ("marital_status", "language")
_SCHEMAS: dict[Destination, dict[str, Any]] = {
    "events": {
        **dict.fromkeys([*_EVENT_TEXT_COLUMNS, *_TIME_COLUMNS], pl.String),
        **dict.fromkeys(["billing", "is_result", "is_backdated", "never_known", "is_extra"], pl.Boolean),
        "numeric_value": pl.Float64,
        "file": pl.UInt32,
    },
    "stays": {
        **dict.fromkeys(["subject_id", "stay_id", "stay_type", "written", "admission_id", *_TIME_COLUMNS], pl.String),
        **dict.fromkeys(["disposition", "site"], pl.String),
        **dict.fromkeys(["is_open", "began_in_emergency", "is_icu"], pl.Boolean),
    },
    "icu_stays": {
        **dict.fromkeys(["subject_id", "stay_id", "icu_stay_id", *_TIME_COLUMNS], pl.String),
        "is_part": pl.Boolean,
    },
    "deaths": {**dict.fromkeys(["subject_id", *_TIME_COLUMNS], pl.String), "is_dead": pl.Boolean},
    "subjects": dict.fromkeys(
        ["subject_id", "birth_date", "gender", "us_core_sex", "race", "ethnicity", "zip", "site", *_ATTRIBUTES],
        pl.String,
    ),
    "erased": dict(ERASED),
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

    def __init__(self, context: SourceContext, events_table: str | None = None) -> None:
        """With an `events_table`, the events of all resource types are one batch, and are counted under that name."""
        self._context, self._events_table = context, events_table
        self._rows: dict[tuple[Destination, str], list[Row]] = defaultdict(list)  # by destination and resource type

    def add(self, destination: Destination, entry: Entry, row: Row) -> None:
        """Buffer a row, with its partial dates completed and the position of the entry that it came from."""
        row = {**row, "time": first_day(row.get("time")), "last_day": last_day(row.get("time"))}
        row |= {name: last_day(row[name]) for name in _LATE_TIMES if name in row}
        if not entry.id:  # only its content can show that another file repeats it
            row["file"] = file_id(entry.source)
        row["source"], row["number"] = entry.source, entry.number
        table = self._events_table if self._events_table and destination == "events" else entry.type
        self._rows[destination, table].append(row)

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
            elif destination == "icu_stays":
                self._context.writer.add_icu_stays(table, self._with_periods(frame, table))
            elif destination == "deaths":
                self._write_deaths(table, frame)
            elif destination == "erased":
                self._context.writer.add_erased(frame)
            else:
                self._write_events(table, frame)
        self._rows.clear()

    def _write_subjects(self, table: str, subjects: pl.DataFrame) -> None:
        subjects = subjects.with_columns(
            birth_date=self._parse_times(subjects, table, "birth_date", births=True).earliest,
            sex=self._context.read_sexes(table, subjects["gender"], subjects["us_core_sex"]),
            race=normalise_names(subjects["race"]),
            ethnicity=normalise_names(subjects["ethnicity"]),
        )
        self._context.writer.add_subjects(table, subjects)
        self._context.add_attributes(table, subjects["subject_id"], subjects.select(_ATTRIBUTES).to_dict())

    def _write_deaths(self, table: str, deaths: pl.DataFrame) -> None:
        time = self._time_range(deaths, table)
        deaths = deaths.with_columns(earliest=time.earliest, latest=time.latest)
        self._context.writer.add_deaths(table, deaths.filter("is_dead"))

    def _write_stays(self, table: str, stays: pl.DataFrame) -> None:
        is_open = pl.col("is_open").fill_null(False) | pl.col("has_placeholder_end")
        stays = self._with_periods(stays, table).with_columns(is_open=is_open, died=is_fatal(pl.col("disposition")))
        self._context.add_stays(table, stays)

    def _with_periods(self, stays: pl.DataFrame, table: str) -> pl.DataFrame:
        start, end = self._time_range(stays, table), self._parse_times(stays, table, "end")
        return stays.with_columns(
            start=start.earliest, start_known_at=start.latest, end=end.latest, has_placeholder_end=end.is_placeholder
        )

    def _write_events(self, table: str, events: pl.DataFrame) -> None:
        """Write events, each known at the latest of the times that bear on it."""
        time = self._time_range(events, table)
        late_times = {name: self._parse_times(events, table, name).latest for name in _LATE_TIMES}
        events = self._with_codes_and_results(
            events.with_columns(
                time=time.earliest,
                latest=pl.max_horizontal(time.latest, late_times["end"]),
                had_placeholder=time.is_placeholder,
                **late_times,
            ),
            table,
        )
        # A placeholder in place of `recordedDate` leaves only an onset, which nobody may have known of.
        is_only_backdated = pl.col("is_backdated") & pl.col("known_at").is_null() & pl.col("stay_id").is_null()
        events = self._context.with_known_at(
            table, events.with_columns(never_known=pl.col("never_known") | is_only_backdated)
        )
        never = pl.when("never_known").then(pl.lit(NEVER))
        events = events.with_columns(known_at=pl.max_horizontal("known_at", never, *_EARLIEST_KNOWN))
        self._context.add_events(table, split_pressures(events))

    def _with_codes_and_results(self, events: pl.DataFrame, table: str) -> pl.DataFrame:
        """Give each event its normalised code, and read text such as "<0.5" as a number unless it is a note."""
        context, is_note = self._context, pl.col("kind") == "note"
        notes, events = events.filter(is_note), events.filter(~is_note)
        parts = []
        if notes.height:
            columns = note_columns(notes["value"], context.data.summary_types)
            context.count_note_types(notes["value"], columns["code"])
            parts.append(notes.with_columns(pl.col("text_value").str.replace_all(r"\r\n?", "\n"), **columns))
        if events.height:
            events = with_codes(events.with_columns(code="value"))
            context.count_systems(events["written_system"], events["code"])
            numbers = events["numeric_value"].fill_null(numbers_in_text(events["text_value"]))
            numbers = pl.select(pl.when(numbers.abs() < MAX_MAGNITUDE).then(numbers)).to_series()
            parts.append(
                events.with_columns(
                    kind=pl.when(kind_of(pl.col("code")) == "imaging").then(pl.lit("imaging")).otherwise("kind"),
                    **result_columns(numbers, events["text_value"], context.ledger.table(table)),
                )
            )
        return pl.concat(parts, how="diagonal")

    def _time_range(self, frame: pl.DataFrame, table: str) -> Times:
        """Return the earliest and latest instant that each row's `time` could mean, allowing for partial dates."""
        time = self._parse_times(frame, table, "time")
        if frame["last_day"].equals(frame["time"]):
            return time
        return time._replace(latest=self._parse_times(frame, table, "last_day").latest)

    def _parse_times(self, frame: pl.DataFrame, table: str, name: str, *, births: bool = False) -> Times:
        if frame[name].null_count() == frame.height:
            no_times = frame[name].cast(TIME)
            return Times(no_times, no_times, no_times.is_not_null())
        sources = frame["source"].unique(maintain_order=True).to_list()
        origin = Origin(table, self._context.writer.ledger.table(table), sources)
        file_numbers = frame["source"].cast(pl.Enum(sources)).to_physical()
        column = Column(f"{table}'s {name.replace('_', ' ')}", frame[name], frame["number"], file_numbers, origin)
        return read_times(column, self._context.conventions, births=births)
