"""Read any extract: a folder of long or wide tables, under the standard names or the user's own."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar, get_args

import polars as pl

from forechart.codes.icd import are_icd_values
from forechart.codes.systems import kind_of, normalise_codes
from forechart.errors import InputError
from forechart.reading import ColumnSpec, Rows, find_table
from forechart.reading.tables import unused_columns
from forechart.sources.context import Files, SourceContext
from forechart.sources.facts import UNKNOWN_SEXES, normalise_names, result_columns, sexes, split_pressures
from forechart.study.data import Data, EventFiles, EventKind, MappedFiles, NoteFiles, StayFiles, SubjectFiles
from forechart.study.section import duration

_STAY_TYPES = {
    **dict.fromkeys(["inpatient", "ip", "imp", "i", "admission", "hospital", "observation", "icu"], "inpatient"),
    **dict.fromkeys(["emergency", "ed", "er", "e", "emer", "a&e", "urgent care"], "emergency"),
    **dict.fromkeys(["outpatient", "op", "o", "amb", "ambulatory", "clinic", "office", "telehealth"], "outpatient"),
}
_ICD_SHAPE = r"^[A-Za-z]?\d[\w.]{1,7}$"

MappingT = TypeVar("MappingT", bound=MappedFiles)


def _mappings_by_table(mappings: Sequence[MappingT], section: type[MappingT], name: str) -> dict[str, MappingT]:
    """Key a section's mappings by the table names that the ledger shows.

    A section with no mappings gets a default one, for the table with the standard `name`.
    """
    if not mappings:
        return {name: section(files=(name,))}
    return {f"{', '.join(mapping.files)} ({name} {number})": mapping for number, mapping in enumerate(mappings, 1)}


def locate(data: Data) -> Files:
    """Find the files of each mapping in the study, or of the standard tables where it maps none."""
    files: Files = {}
    sections: list[tuple[Sequence[MappedFiles], type[MappedFiles], str]] = [
        (data.subjects, SubjectFiles, "subjects"),
        (data.stays, StayFiles, "stays"),
        (data.events, EventFiles, "events"),
        (data.notes, NoteFiles, "notes"),
    ]
    for mappings, section, name in sections:
        for table, mapping in _mappings_by_table(mappings, section, name).items():
            if mappings:
                paths = [path for pattern in mapping.files for path in _matching_files(data.path, pattern)]
            else:
                paths = find_table(data.path, name)
            files[table] = sorted(set(paths))
    if not any(files.values()):
        raise InputError(
            f"{data.path} has no table named events, notes, stays or subjects.",
            "Map your files in the study; `forechart init --from FOLDER` drafts that.",
        )
    return files


def _matching_files(folder: Path, pattern: str) -> list[Path]:
    """List the files that a pattern names, trying it as a path, then as a glob, then as a table's name."""
    if (folder / pattern).is_file():
        return [folder / pattern]
    paths = []
    if not Path(pattern).is_absolute():
        paths = [path for path in folder.glob(pattern or ".") if path.is_file()]
    paths = paths or find_table(folder, pattern)
    if not paths:
        raise InputError(f"{folder} has no file that matches '{pattern}'.", "Check `files` in the study.")
    return paths


def read(context: SourceContext) -> None:
    """Write the subjects, stays, events and notes to the timeline."""
    context.writer.ledger.assume(
        "Events and notes are known at `known_at`, else at `time` plus the table's `delay`. "
        "A date with no time of day is known at the end of that day."
    )
    if context.data.midnight == "date":
        context.writer.ledger.assume(
            'A time of exactly midnight is taken for a date. If yours are real, set midnight = "time".'
        )
    _read_subjects(context)
    _read_stays(context)
    _read_events(context)
    _read_notes(context)


def _read_subjects(context: SourceContext) -> None:
    for table, mapping in _mappings_by_table(context.data.subjects, SubjectFiles, "subjects").items():
        for rows in _mapped_rows(context, table, mapping, ["subject_id"]):
            context.writer.add_subjects(table, parse_subjects(rows, mapping))


def _read_stays(context: SourceContext) -> None:
    for table, mapping in _mappings_by_table(context.data.stays, StayFiles, "stays").items():
        required = ["subject_id", "stay_id", "start"]
        if mapping.stay_type != "outpatient":
            required.append("end")
        for rows in _mapped_rows(context, table, mapping, required):
            if not mapping.stay_type:
                rows.account.remark("no stay_type: taken for inpatient", rows.text("stay_type").null_count())
            context.writer.add_stays(table, _parse_stays(rows, mapping))


def _read_events(context: SourceContext) -> None:
    for table, mapping in _mappings_by_table(context.data.events, EventFiles, "events").items():
        required = ["subject_id", *(mapping.wide or ["code"])]
        for rows in _mapped_rows(context, table, mapping, required):
            context.writer.add_events(table, parse_events(rows, mapping))


def _read_notes(context: SourceContext) -> None:
    for table, mapping in _mappings_by_table(context.data.notes, NoteFiles, "notes").items():
        required = ["subject_id", "time", "text"]
        if not mapping.note_type:
            required.append("note_type")
        for rows in _mapped_rows(context, table, mapping, required):
            context.add_notes(table, parse_notes(rows, mapping))


def _mapped_rows(context: SourceContext, table: str, mapping: MappedFiles, required: list[str]) -> Iterator[Rows]:
    """Return a table's batches, and record in the ledger which columns of its first file are not read."""
    optional = [name for name in mapping.COLUMNS if name not in required]
    spec = ColumnSpec(required, optional, mapping.columns)
    paths = context.files[table]
    if paths and (unused := unused_columns(paths[0], spec, context.data.encoding)):
        context.writer.ledger.assume(f"{table}: these columns are not read: {', '.join(unused)}.")
    return context.rows_by_spec(table, spec)


def parse_subjects(rows: Rows, mapping: SubjectFiles) -> pl.DataFrame:
    """Turn rows of a subjects table into subjects. Raise an InputError for a sex that is not recognised."""
    raw_sex = rows.text("sex")
    sex = sexes(raw_sex)
    rows.column("sex").refuse(
        sex.is_null() & ~raw_sex.str.to_lowercase().is_in(UNKNOWN_SEXES),
        "cells do not say a sex in words or letters",
        "Use female, male, other or unknown, or F, M, X or U.",
    )
    return pl.DataFrame({"subject_id": rows.ids("subject_id"), "birth_date": rows.births("birth_date")}).with_columns(
        sex=sex,
        race=normalise_names(rows.text("race")),
        ethnicity=normalise_names(rows.text("ethnicity")),
        zip=rows.text("zip"),
        site=pl.coalesce(rows.text("site"), pl.lit(mapping.site, pl.String)),
    )


def _parse_stays(rows: Rows, mapping: StayFiles) -> pl.DataFrame:
    """Turn rows of a stays table into stays. Raise an InputError for a type of stay that is not recognised."""
    raw_types = rows.text("stay_type").str.to_lowercase()
    type_by_name = _STAY_TYPES | {name.lower(): stay_type for name, stay_type in mapping.types.items()}
    stay_types = raw_types.replace_strict(type_by_name, default=None, return_dtype=pl.String)
    rows.column("stay_type").refuse(
        raw_types.is_not_null() & stay_types.is_null(),
        "stays are not inpatient, emergency or outpatient",
        'Say what yours mean under [[data.stays]]: types = { "Day case" = "outpatient" }.',
    )
    start = rows.times("start")
    return pl.DataFrame(
        {
            "subject_id": rows.ids("subject_id"),
            "stay_id": rows.ids("stay_id"),
            "start": start.earliest,
            "start_known_at": start.latest,
            "end": rows.times("end").latest,
            "stay_type": stay_types.fill_null(mapping.stay_type or "inpatient"),
        }
    )


def _ids_and_times(rows: Rows, delay: str) -> pl.DataFrame:
    """Return each row's subject, stay, time and `known_at`, which defaults to `delay` after the time."""
    time = rows.times("time")
    return pl.DataFrame(
        {
            "subject_id": rows.ids("subject_id"),
            "stay_id": rows.ids("stay_id"),
            "time": time.earliest,
            "known_at": rows.times("known_at").latest.fill_null(time.latest + duration(delay)),
        }
    )


def parse_notes(rows: Rows, mapping: NoteFiles) -> pl.DataFrame:
    """Turn rows of a notes table into notes, each with its `note_type`."""
    types = pl.lit(rows.text("note_type")).fill_null(mapping.note_type or "note")
    return _ids_and_times(rows, mapping.delay).with_columns(note_type=types, text_value=rows.note_text("text"))


def parse_events(rows: Rows, mapping: EventFiles) -> pl.DataFrame:
    """Turn rows of an events table into events. `follow` reads its live events with this too."""
    if not any(map(rows.has, ("time", "known_at", "stay_id"))):
        raise InputError(
            f"{rows.source} has no column 'time'.",
            'Add it, or name yours in the study: columns = { time = "..." }.',
        )
    common_columns = _ids_and_times(rows, mapping.delay).with_columns(
        kind=pl.coalesce(_parse_kinds(rows), pl.lit(mapping.kind, pl.String)),
        system=pl.coalesce(rows.text("code_system"), pl.lit(mapping.code_system, pl.String)),
        unit=rows.text("unit"),
    )
    events = _wide_events(rows, common_columns, mapping.wide) if mapping.wide else _long_events(rows, common_columns)
    events = split_pressures(events)
    is_text_result = events["text_value"].is_not_null() & events["numeric_value"].is_null()
    rows.account.remark("results that are not numbers: kept as text", is_text_result.sum())
    return events.with_columns(kind=pl.coalesce("kind", _inferred_kind()))


def _wide_events(rows: Rows, common_columns: pl.DataFrame, value_columns: Sequence[str]) -> pl.DataFrame:
    """Make one event per filled cell of the `value_columns`, with the column's name as its code."""
    per_column = [
        common_columns.with_columns(code=pl.lit(name), **result_columns(rows.numbers(name), rows.text(name)))
        for name in value_columns
    ]
    filled_cells = pl.DataFrame(rows.text(name).is_not_null() for name in value_columns)
    is_empty_row = ~filled_cells.select(pl.any_horizontal(pl.all())).to_series()
    subjects = common_columns["subject_id"]
    rows.account.count_dropped("no value", int((is_empty_row & subjects.is_not_null()).sum()))
    rows.account.count_dropped("no subject", subjects.null_count())
    events = pl.concat([part.filter(_has_value()) for part in per_column]).drop_nulls("subject_id")
    return events.with_columns(code=normalise_codes(events["code"], events["system"], events["kind"]))


def _long_events(rows: Rows, common_columns: pl.DataFrame) -> pl.DataFrame:
    """Make one event per row, from its `code` and its result."""
    result_texts = rows.text("numeric_value").fill_null(rows.text("text_value"))
    events = common_columns.with_columns(
        code=rows.codes("code"), **result_columns(rows.numbers("numeric_value"), result_texts)
    )
    codes = normalise_codes(events["code"], events["system"], events["kind"])
    _refuse_icd_without_system(rows, events, codes)
    return events.with_columns(code=codes, description=rows.text("description"))


def _has_value() -> pl.Expr:
    return pl.col("numeric_value").is_not_null() | pl.col("text_value").is_not_null()


def _inferred_kind() -> pl.Expr:
    """Infer the kind of an event from its code's system, or else from whether it has a result."""
    address = pl.when(pl.col("code").str.starts_with("ZIP/")).then(pl.lit("address"))
    lab_or_other = pl.when(_has_value()).then(pl.lit("lab")).otherwise(pl.lit("other"))
    return pl.coalesce(kind_of(pl.col("code")), address, lab_or_other)


def _parse_kinds(rows: Rows) -> pl.Series:
    """Read the `kind` column. Raise an InputError for a value that is not a kind of event."""
    kinds = rows.text("kind").str.to_lowercase()
    rows.column("kind").refuse(
        ~kinds.is_in(get_args(EventKind)),
        "cells name no kind of event",
        f"Use {', '.join(get_args(EventKind))}.",
    )
    return kinds


def _refuse_icd_without_system(rows: Rows, events: pl.DataFrame, codes: pl.Series) -> None:
    """Raise an InputError for ICD codes whose system or version is not given.

    Read as local codes they would escape the billing rule and redaction, and many are valid in both versions.
    """
    rows.column("code_system").refuse(
        codes.str.starts_with("ICD/"), "codes have the system ICD, with no version", "Use ICD9CM or ICD10CM."
    )
    has_no_system = events["system"].is_null() & (codes == events["code"])
    has_no_result = events["numeric_value"].is_null() & events["text_value"].is_null()
    has_billing_kind = events["kind"].is_in(["diagnosis", "procedure"]).fill_null(True)
    could_be_icd = has_no_system & has_no_result & has_billing_kind & codes.str.contains(_ICD_SHAPE)
    if not could_be_icd.any():
        return
    is_icd = could_be_icd & are_icd_values(codes)
    most_are_icd = codes.filter(is_icd).n_unique() > codes.filter(could_be_icd).n_unique() / 2
    if not most_are_icd:
        # A few local ids will equal ICD codes by chance, so only those with a dot count.
        is_icd &= codes.str.contains(r"\.")
    rows.column("code").refuse(
        is_icd,
        "codes look like ICD codes, but have no code system",
        'Add a code_system column, or set code_system under [[data.events]]: "ICD10CM", "ICD9CM" or a name of yours.',
    )
