"""Turn the rows of an extract's tables into subjects, stays, notes and events. `follow` reads its rows so too."""

from collections.abc import Sequence
from typing import get_args

import polars as pl

from forechart.codes.cells import with_codes
from forechart.codes.roles import role_of_event, with_roles
from forechart.codes.systems import kind_of
from forechart.codes.validity import could_be_icd
from forechart.errors import InputError
from forechart.reading import Rows
from forechart.reading.numbers import numbers_in_text
from forechart.sources.cell_values import IGNORED_ROW, decode, decode_keeping_ignored
from forechart.sources.facts import UNKNOWN_SEXES, normalise_names, sexes
from forechart.sources.note_lines import join_lines, line_columns, numbered_notes
from forechart.sources.renaming import with_renamed_reports
from forechart.sources.results import (
    COMPARATOR,
    has_value,
    is_report,
    is_vital_sign,
    result_columns,
    split_pressures,
    with_known_at,
)
from forechart.sources.stay_clock import stay_starts
from forechart.sources.visits import NO_STAY, OPEN, VisitClasses, read_statuses
from forechart.study.data import Data
from forechart.study.section import duration
from forechart.study.table_sections import EventFiles, EventKind, NoteFiles, StayFiles, SubjectFiles
from forechart.timeline import TableAccount
from forechart.timeline.schema import NEVER, TIME
from forechart.timeline.staging import ROWS

_ICD_SHAPE = r"[A-Za-z]?\d[\w.]{1,7}"
_LIST_OF_CODES = rf"^({_ICD_SHAPE})\s*([,;|]\s*{_ICD_SHAPE}\s*)*$"


def parse_subjects(rows: Rows, mapping: SubjectFiles) -> pl.DataFrame:
    """Turn decoded rows of a subjects table into subjects, each with its `written_sex`, and its `age` and `age_at`.

    Raise an InputError for a sex that is not recognised.
    """
    raw_sex = rows.text("sex")
    sex = sexes(raw_sex)
    rows.column("sex").refuse(
        sex.is_null() & ~raw_sex.str.to_lowercase().is_in(UNKNOWN_SEXES),
        "cells do not say a sex in words or letters",
        'Say what each code means under [[data.subjects]], as in values.sex = { 1 = "female", 2 = "male" }. '
        "Or write female, male, other or unknown, or F, M, X or U.",
    )
    return pl.DataFrame({"subject_id": rows.ids("subject_id"), "birth_date": rows.births("birth_date")}).with_columns(
        person_id=rows.ids("person_id"),
        **_ages(rows, mapping),
        sex=sex,
        written_sex=raw_sex,
        race=normalise_names(rows.text("race")),
        ethnicity=normalise_names(rows.text("ethnicity")),
        zip=rows.ids("zip"),
        site=pl.coalesce(rows.ids("site"), pl.lit(mapping.site, pl.String)),
    )


def _ages(rows: Rows, mapping: SubjectFiles) -> dict[str, pl.Expr | pl.Series]:
    """Return the ages and when they held. Beside birth dates, a column of ages is read only if the study names it."""
    if not rows.has("age") or (rows.has("birth_date") and "age" not in mapping.columns):
        return {"age": pl.lit(None, pl.Float64), "age_at": pl.lit(None, TIME)}
    age_at = pl.coalesce(rows.times("age_at").earliest, pl.lit(mapping.age_at).cast(TIME))
    return {"age": rows.ages("age"), "age_at": age_at}


def stay_rows(rows: Rows, mapping: StayFiles) -> Rows:
    """Return the decoded rows of the stays that took place, with their times counted from each one's start."""
    rows = decode(rows, mapping)
    if rows.has("status") and "status" not in mapping.values:
        rows.account.warn(
            "stays have a number for a status, and are read as having taken place",
            rows.ids("status").str.contains(r"^\d+$").sum(),
            'Say what each means under [[data.stays]], as in values.status = { 2 = "completed", 3 = "cancelled" }.',
        )
    if rows.has("status"):
        rows.conventions.ledger.count_mappings("stay status", rows.text("status"), read_statuses(rows.text("status")))
    rows = rows.drop(read_statuses(rows.text("status")) == NO_STAY, "cancelled, missed or only booked")
    return rows.counted_from(stay_starts(rows), mapping.offsets) if mapping.offsets else rows


def parse_stays(rows: Rows, mapping: StayFiles, data: Data) -> pl.DataFrame:
    """Turn `stay_rows` into stays. A table that has no classes at all holds admissions."""
    default = mapping.stay_type
    if not default and not rows.has("stay_type"):
        default = "inpatient"
        rows.account.remark("no stay_type: taken for inpatient", rows.frame.height)
    written = rows.ids("stay_type")
    classes = VisitClasses(({"": default} if default else {}) | data.encounter_types | mapping.visit_classes).columns(
        written
    )
    start, end = rows.origins() if mapping.offsets else stay_starts(rows), rows.times("end")
    return classes.with_columns(
        subject_id=rows.ids("subject_id"),
        stay_id=rows.ids("stay_id"),
        start=start.earliest,
        start_known_at=start.latest,
        end=end.latest,
        age=rows.ages("age"),
        site=rows.ids("site"),
        is_open=(read_statuses(rows.text("status")) == OPEN) | end.is_placeholder,
    )


def _ids_and_times(rows: Rows) -> pl.DataFrame:
    """Return each row's subject, stay and file, with the times that `_with_known_at` takes."""
    time = rows.times("time")
    return pl.DataFrame(
        {
            "subject_id": rows.ids("subject_id"),
            "stay_id": rows.ids("stay_id"),
            "file": rows.files,
            "time": time.earliest,
            "latest": time.latest,
            "had_placeholder": time.is_placeholder,
            "known_at": rows.times("known_at").latest,
        }
    ).with_columns(says_when_known=rows.has("known_at"))


def _with_known_at(
    events: pl.DataFrame, account: TableAccount, delay: str | None, data: Data, pending: pl.Expr
) -> pl.DataFrame:
    """Fill in `known_at` from the table's `delay`, or else by the rule for results.

    In a table that says when its rows were known, a `pending` row that does not say so is not yet known.
    """
    if delay:
        return with_known_at(events.with_columns(pl.col("latest") + duration(delay), is_result=False), data, account)
    if events["says_when_known"].any():
        is_pending = pending & pl.col("says_when_known") & pl.col("known_at").is_null() & pl.col("time").is_not_null()
        account.warn(
            "results or notes have an empty known_at, and are read as not yet known",
            events.filter(is_pending).select(ROWS if "is_extra" in events.columns else pl.len()).item(),
            "If they were known, fill it in, or give their table a `delay`.",
        )
        events = events.with_columns(known_at=pl.when(is_pending).then(NEVER).otherwise("known_at"))
    return with_known_at(events, data, account)


def parse_notes(rows: Rows, mapping: NoteFiles, data: Data) -> pl.DataFrame:
    """Turn rows of a notes table into notes, each with its `note_type`."""
    rows = decode(rows, mapping)
    notes = _ids_and_times(rows).with_columns(note_type=rows.ids("note_type"), text_value=rows.note_text("text"))
    return _with_types_and_known_at(notes, rows.account, mapping, data)


def parse_lines(rows: Rows, mapping: NoteFiles) -> pl.DataFrame:
    """Turn rows of a notes table into the lines that `notes_of_lines` takes."""
    rows, is_ignored = decode_keeping_ignored(rows, mapping)
    return _ids_and_times(rows).with_columns(
        note_type=rows.ids("note_type"), is_ignored=is_ignored, **line_columns(rows)
    )


def notes_of_lines(
    lines: pl.DataFrame, table: str, account: TableAccount, mapping: NoteFiles, data: Data
) -> pl.DataFrame:
    """Turn all the lines of some notes into those notes."""
    lines = account.drop(numbered_notes(lines), pl.col("is_ignored"), IGNORED_ROW)
    return join_lines(_with_types_and_known_at(lines, account, mapping, data), mapping.line_separator, table, account)


def _with_types_and_known_at(
    notes: pl.DataFrame, account: TableAccount, mapping: NoteFiles, data: Data
) -> pl.DataFrame:
    types = pl.col("note_type").fill_null(mapping.note_type or "note")
    notes = notes.with_columns(note_type=types, code=types)
    notes = with_renamed_reports(notes.with_columns(is_result=is_report(pl.col("note_type"))), data.rename)
    return _with_known_at(notes, account, mapping.delay, data, pending=pl.lit(True))


def parse_events(rows: Rows, mapping: EventFiles, data: Data) -> pl.DataFrame:
    """Turn rows of an events table into events, each with its code system as `written_system`."""
    if not any(map(rows.has, ("time", "known_at", "stay_id"))):
        raise InputError(
            f"{rows.source} has no column 'time'.",
            'Add it, or name yours in the study: columns = { time = "..." }.',
        )
    rows = decode(rows, mapping)
    system = pl.coalesce(rows.ids("code_system"), pl.lit(mapping.code_system, pl.String))
    common_columns = _ids_and_times(rows).with_columns(
        kind=pl.coalesce(_parse_kinds(rows), pl.lit(mapping.kind, pl.String)),
        system=system,
        written_system=system,
        unit=rows.text("unit"),
    )
    events = _wide_events(rows, common_columns, mapping.wide) if mapping.wide else _long_events(rows, common_columns)
    events = split_pressures(events)
    is_text_result = events["text_value"].is_not_null() & events["numeric_value"].is_null()
    rows.account.remark("results that are not numbers: kept as text", is_text_result.sum())
    events = _with_kinds(events, mapping.billed)
    return _with_known_at(events, rows.account, mapping.delay, data, pending=pl.col("is_result"))


def _results(rows: Rows, name: str, texts: pl.Series) -> dict[str, pl.Series | pl.Expr]:
    """Return a column's results, and mark the cells that had one, even if only a placeholder."""
    numbers = rows.numbers(name).fill_null(numbers_in_text(texts))
    has_result = (
        numbers.is_not_null() | texts.is_not_null() | rows.had_placeholder(name) | rows.had_placeholder("text_value")
    )
    return {**result_columns(numbers, texts, rows.account), "has_result": has_result}


def _wide_events(rows: Rows, common_columns: pl.DataFrame, value_columns: Sequence[str]) -> pl.DataFrame:
    """Make one event per filled cell of the `value_columns`, with the column's name as its code."""
    per_column = []
    has_event = pl.repeat(False, rows.frame.height, eager=True)
    for name in value_columns:
        cells = common_columns.with_columns(
            code=pl.lit(name), is_extra=has_event, **_results(rows, name, rows.text(name))
        )
        has_event = has_event | cells.select(has_value()).to_series()
        per_column.append(cells.filter(has_value()))
    rows.account.count_dropped("no value", int((~has_event).sum()))
    return with_codes(pl.concat(per_column).with_columns(wording=pl.lit(None, pl.String)))


def _long_events(rows: Rows, common_columns: pl.DataFrame) -> pl.DataFrame:
    """Make one event per row, from its `code` and its result."""
    texts, numbers_as_written = rows.text("text_value"), rows.text("numeric_value")
    # A text such as "<40" says more than the number beside it, as do words beside a placeholder.
    is_placeholder = numbers_as_written.str.contains(r"^-?9+(\.0+)?$").fill_null(False)
    is_censored = texts.str.contains(COMPARATOR).fill_null(False)
    result_texts = texts.zip_with(is_placeholder | is_censored, numbers_as_written).fill_null(texts)
    description = rows.text("description")
    events = common_columns.with_columns(
        code=rows.codes("code"),
        description=description,
        wording=description,
        **_results(rows, "numeric_value", result_texts),
    )
    rows.refuse_rounded("code", events["code"])
    _refuse_icd_without_system(rows, events)
    events = with_codes(events)
    if events["code"].str.starts_with("ICD/").any():
        is_bare = rows.text("code_system").str.to_uppercase().eq("ICD").fill_null(True)
        rows.column("code_system").fail(is_bare, "codes have the system ICD, with no version", "Use ICD9CM or ICD10CM.")
    return events


def _with_kinds(events: pl.DataFrame, billed: bool | None) -> pl.DataFrame:
    """Infer each missing `kind` from the code or from whether there is a result. Mark results and billing codes."""
    has_result = pl.col("has_result")
    is_vital = events["kind"].is_null() & is_vital_sign(events["code"])
    if events["kind"].has_nulls():
        distinct = events.select(pl.col("code").unique())
        address = pl.when(pl.col("code").str.starts_with("ZIP/")).then(pl.lit("address"))
        distinct = with_roles(distinct).with_columns(by_system=pl.coalesce(kind_of(pl.col("code")), address))
        by_result = pl.when(has_result).then(pl.lit("lab")).otherwise(pl.lit("other"))
        events = events.join(distinct, on="code", how="left", maintain_order="left")
        events = events.with_columns(kind=pl.coalesce("kind", "by_system", role_of_event(), by_result))
    kind = pl.col("kind")
    by_role = pl.when(kind.is_in(["diagnosis", "procedure"])).then(True)
    return events.with_columns(
        is_result=((kind == "lab") & ~is_vital) | ((kind == "imaging") & has_result),
        billing=by_role if billed is None else pl.lit(billed),
    )


def _parse_kinds(rows: Rows) -> pl.Series:
    """Read the `kind` column. Raise an InputError for a value that is not a kind of event."""
    kinds = rows.text("kind").str.to_lowercase()
    rows.column("kind").refuse(
        ~kinds.is_in(get_args(EventKind)),
        "cells name no kind of event",
        f"Use {', '.join(get_args(EventKind))}.",
    )
    return kinds


def _refuse_icd_without_system(rows: Rows, events: pl.DataFrame) -> None:
    """Raise an InputError for ICD codes whose system is not given. Each row is judged alone.

    Read as local codes they would escape the billing rule and redaction, and many are valid in both versions.
    """
    has_billing_kind = events["kind"].is_in(["diagnosis", "procedure"]).fill_null(True)
    is_candidate = events["system"].is_null() & events["numeric_value"].is_null() & has_billing_kind
    is_candidate &= ~events["has_result"] | events["code"].str.contains(".", literal=True)
    candidates = events["code"].filter(is_candidate).unique()
    first_values = zip(candidates, candidates.str.extract(_LIST_OF_CODES), strict=True)
    icd_codes = [cell for cell, value in first_values if value and could_be_icd(value)]
    rows.column("code").refuse(
        is_candidate & events["code"].is_in(icd_codes),
        "codes look like ICD codes, but have no code system",
        'Add a code_system column, or set code_system under [[data.events]]: "ICD10CM", "ICD9CM" or a name of yours. '
        "If they are no diagnoses or procedures, give their kind.",
    )
