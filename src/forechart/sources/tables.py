"""Read any extract: a folder of long or wide tables, under the standard names or the user's own."""

from functools import partial

import polars as pl

from forechart.reading import ColumnSpec, Rows
from forechart.reading.headers import RPDR_END_MARKER
from forechart.sources import table_deaths
from forechart.sources.cell_values import decode
from forechart.sources.context import SourceContext, warn_of_numeric_icd9
from forechart.sources.note_lines import LineBuffer, has_lines
from forechart.sources.stay_clock import Calendar, StayClock
from forechart.sources.table_places import locate, locate_sql, mappings_by_table
from forechart.sources.table_rows import (
    notes_of_lines,
    parse_events,
    parse_lines,
    parse_notes,
    parse_stays,
    parse_subjects,
    stay_rows,
)
from forechart.sources.visits import ICU, as_icu_stays
from forechart.sources.workers import map_rows
from forechart.study.cell_values import CodedFiles
from forechart.study.table_sections import EventFiles, NoteFiles, StayFiles, SubjectFiles
from forechart.timeline.deaths import earliest_end
from forechart.timeline.schema import ALWAYS

__all__ = ["locate", "locate_sql", "read"]


def read(context: SourceContext) -> None:
    """Write the subjects, stays, events and notes to the timeline."""
    context.writer.ledger.assume(
        "Events and notes are known at `known_at`, else at `time` plus the table's `delay`. "
        "A result or note whose `known_at` is empty is not yet known. "
        "A date with no time of day is known at the end of that day."
    )
    context.writer.coverage.deaths_fix = table_deaths.FIX
    context.writer.coverage.icu_stays_fix = 'Map their table under [[data.stays]], with stay_type = "icu".'
    clock = StayClock(
        has_stays=bool(context.data.stays or context.files.get("stays") or context.sql_tables.get("stays"))
    )
    _read_subjects(context, clock)
    _read_stays(context, clock)
    _read_events(context, clock)
    _read_notes(context, clock)
    if fault := clock.fault_of_deaths():
        context.writer.coverage.unreadable_deaths = fault


def _read_subjects(context: SourceContext, clock: StayClock) -> None:
    for table, mapping in mappings_by_table(context.data.subjects, SubjectFiles, "subjects").items():
        for batch in context.rows_by_spec(table, _columns(context, table, mapping, ["subject_id"])):
            rows = decode(batch, mapping)
            subjects = parse_subjects(rows, mapping)
            context.add_attributes(table, subjects["subject_id"], context.attribute_cells(rows))
            table_deaths.add_deaths(rows, subjects, mapping, context)
            if rows.has("follow_up_end"):
                periods = subjects.select("subject_id", start=pl.lit(ALWAYS), end=rows.times("follow_up_end").latest)
                context.writer.add_observation_periods(table, periods.drop_nulls("subject_id"))
            clock.add_deaths(table, rows)
            clock.add_births(table, subjects)
            context.writer.add_ages(table, subjects.with_columns(at_first_event=not clock.has_stays))
            context.writer.add_subjects(
                table, subjects.with_columns(sex=context.read_sexes(table, subjects["written_sex"]))
            )


def _read_stays(context: SourceContext, clock: StayClock) -> None:
    mappings = mappings_by_table(context.data.stays, StayFiles, "stays")
    has_hospital_stays = any(mapping.stay_type != ICU for mapping in mappings.values())
    for table, mapping in mappings.items():
        required = ["subject_id", "stay_id"] if mapping.offsets else ["subject_id", "stay_id", "start"]
        if mapping.stay_type != "outpatient":
            required.append("end")
        if mapping.visit_classes:
            required.append("stay_type")
        for batch in context.rows_by_spec(table, _columns(context, table, mapping, required)):
            rows = stay_rows(batch, mapping)
            stays = parse_stays(rows, mapping, context.data)
            stays = stays.with_columns(died=table_deaths.add_deaths(rows, stays, mapping, context))
            clock.add_stays(batch, stays)
            if mapping.stay_type == ICU and has_hospital_stays:
                _add_icu_stays(context, table, stays)
                continue
            ages = stays.drop_nulls("start").with_columns(age_at=pl.col("start"), known_at=pl.col("start_known_at"))
            context.writer.add_ages(table, ages)
            context.add_stays(table, stays)


def _add_icu_stays(context: SourceContext, table: str, stays: pl.DataFrame) -> None:
    """Add a table of ICU stays that are parts of other stays. One that ended in death gives the time of that."""
    context.writer.add_icu_stays(table, as_icu_stays(stays, are_listed=False))
    if stays["died"].any():
        deaths = stays.filter("died").select("subject_id", earliest=earliest_end(), latest="end")
        context.writer.add_deaths(table, deaths, in_stays=True)


def _read_events(context: SourceContext, clock: StayClock) -> None:
    for table, mapping in mappings_by_table(context.data.events, EventFiles, "events").items():
        required = ["subject_id", *(mapping.wide or ["code"])]
        spec = _columns(context, table, mapping, required)
        for calendar in map_rows(context, table, spec, partial(_add_events, mapping, clock)):
            clock.add_calendar(table, calendar)


def _add_events(mapping: EventFiles, clock: StayClock, context: SourceContext, rows: Rows) -> Calendar:
    events = parse_events(clock.place(rows, mapping), mapping, context.data)
    context.count_systems(events["written_system"], events["code"])
    warn_of_numeric_icd9(rows, "code", events["code"])
    context.add_events(rows.table, events)
    return clock.calendar


def _read_notes(context: SourceContext, clock: StayClock) -> None:
    for table, mapping in mappings_by_table(context.data.notes, NoteFiles, "notes").items():
        required = ["subject_id", "time", "text"]
        if not mapping.note_type:
            required.append("note_type")
        if "line" in mapping.columns:
            required.append("note_id")
        buffer = LineBuffer(context.writer.folder)
        spec = _columns(context, table, mapping, required)
        for calendar, waiting in map_rows(context, table, spec, partial(_add_notes, mapping, clock)):
            clock.add_calendar(table, calendar)
            if waiting is not None:
                buffer.add(waiting)
        for lines in buffer.batches():
            context.add_notes(table, notes_of_lines(lines, table, context.ledger.table(table), mapping, context.data))


def _add_notes(
    mapping: NoteFiles, clock: StayClock, context: SourceContext, batch: Rows
) -> tuple[Calendar, pl.DataFrame | None]:
    """Add a batch of notes or, if it holds their lines, return those."""
    rows = clock.place(batch, mapping)
    if has_lines(rows):
        return clock.calendar, parse_lines(rows, mapping)
    context.add_notes(rows.table, parse_notes(rows, mapping, context.data))
    return clock.calendar, None


def _columns(context: SourceContext, table: str, mapping: CodedFiles, required: list[str]) -> ColumnSpec:
    """Return a table's columns, and record in the ledger which of its first file's are not read."""
    required = list(dict.fromkeys([*required, *mapping.values]))
    optional = [name for name in mapping.COLUMNS if name not in required]
    end_marker = mapping.end_marker if isinstance(mapping, NoteFiles) else None
    spec = ColumnSpec(
        required, optional, mapping.columns, table_deaths.ALIASES, end_marker=end_marker or RPDR_END_MARKER
    )
    if isinstance(mapping, SubjectFiles):
        spec = context.with_attributes(table, spec)
    if unused := context.unused_columns(table, spec):
        context.writer.ledger.assume(f"{table}: these columns are not read: {', '.join(unused)}.")
    return spec
