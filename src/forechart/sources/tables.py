"""Any extract: a folder of tables under our names, or under the user's own, long or wide."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar, get_args

import polars as pl

from forechart.codes.icd import are_icd_values
from forechart.codes.systems import kind_of, spell_codes
from forechart.errors import InputError
from forechart.reading import ColumnSpec, Rows, find_table
from forechart.reading.tables import unused_columns
from forechart.sources.context import Files, SourceContext
from forechart.sources.facts import UNKNOWN_SEXES, group_names, result_columns, sexes, split_pressures
from forechart.study.data import Data, EventFiles, EventKind, MappedFiles, NoteFiles, StayFiles, SubjectFiles
from forechart.study.section import duration

_STAY_TYPES = {
    **dict.fromkeys(["inpatient", "ip", "imp", "i", "admission", "hospital", "observation", "icu"], "inpatient"),
    **dict.fromkeys(["emergency", "ed", "er", "e", "emer", "a&e", "urgent care"], "emergency"),
    **dict.fromkeys(["outpatient", "op", "o", "amb", "ambulatory", "clinic", "office", "telehealth"], "outpatient"),
}
M = TypeVar("M", bound=MappedFiles)


def _mappings(own: Sequence[M], section: type[M], name: str) -> dict[str, M]:
    """Each mapping under the name that the ledger shows. Without any, the table goes by our name."""
    if not own:
        return {name: section(files=(name,))}
    named: dict[str, M] = {}
    for mapping in own:
        label = ", ".join(mapping.files)
        named[f"{label} ({name} {len(named) + 1})"] = mapping
    return named


def locate(data: Data) -> Files:
    files: Files = {}
    sections: list[tuple[Sequence[MappedFiles], type[MappedFiles], str]] = [
        (data.subjects, SubjectFiles, "subjects"),
        (data.stays, StayFiles, "stays"),
        (data.events, EventFiles, "events"),
        (data.notes, NoteFiles, "notes"),
    ]
    for own, section, name in sections:
        for table, mapping in _mappings(own, section, name).items():
            found = (
                [_matching(data.path, pattern) for pattern in mapping.files] if own else [find_table(data.path, name)]
            )
            files[table] = sorted({path for paths in found for path in paths})
    if not any(files.values()):
        raise InputError(
            f"{data.path} has no table named events, notes, stays or subjects.",
            "Map your files in the study; `forechart init --from FOLDER` drafts that.",
        )
    return files


def _matching(folder: Path, pattern: str) -> list[Path]:
    if (folder / pattern).is_file():
        return [folder / pattern]
    found = (
        []
        if Path(pattern).is_absolute()
        else [
            p
            for p in folder.glob(
                pattern or ".",
            )
            if p.is_file()
        ]
    )
    if not (found := found or find_table(folder, pattern)):
        raise InputError(f"{folder} has no file that matches '{pattern}'.", "Check `files` in the study.")
    return found


def read(context: SourceContext) -> None:
    data = context.data
    context.writer.ledger.assume(
        "Events and notes are known at `known_at`, else at `time` plus the table's `delay`. "
        "A date with no time of day is known at the end of that day."
    )
    if data.midnight == "date":
        context.writer.ledger.assume(
            'A time of exactly midnight is taken for a date. If yours are real, set midnight = "time".'
        )
    for table, subjects in _mappings(data.subjects, SubjectFiles, "subjects").items():
        for rows in _rows(context, table, subjects, ["subject_id"]):
            context.writer.add_subjects(table, parse_subjects(rows, subjects))
    for table, stays in _mappings(data.stays, StayFiles, "stays").items():
        for rows in _rows(
            context,
            table,
            stays,
            ["subject_id", "stay_id", "start", *([] if stays.stay_type == "outpatient" else ["end"])],
        ):
            if not stays.stay_type:
                rows.account.remark("no stay_type: taken for inpatient", rows.text("stay_type").null_count())
            context.writer.add_stays(table, _stays(rows, stays))
    for table, events in _mappings(data.events, EventFiles, "events").items():
        for rows in _rows(context, table, events, ["subject_id", *(events.wide or ["code"])]):
            context.writer.add_events(table, parse_events(rows, events))
    for table, notes in _mappings(data.notes, NoteFiles, "notes").items():
        for rows in _rows(
            context, table, notes, ["subject_id", "time", "text", *([] if notes.note_type else ["note_type"])]
        ):
            context.add_notes(table, parse_notes(rows, notes))


def _rows(context: SourceContext, table: str, mapping: MappedFiles, required: list[str]) -> Iterator[Rows]:
    wanted = ColumnSpec(required, [name for name in mapping.COLUMNS if name not in required], mapping.columns)
    for path in context.files[table][:1]:
        if unused := unused_columns(path, wanted, context.data.encoding):
            context.writer.ledger.assume(f"{table}: these columns are not read: {', '.join(unused)}.")
    return context.mapped_rows(table, wanted)


def parse_subjects(rows: Rows, mapping: SubjectFiles) -> pl.DataFrame:
    written = rows.text("sex")
    sex = sexes(written)
    rows.column("sex").refuse(
        sex.is_null() & ~written.str.to_lowercase().is_in(UNKNOWN_SEXES),
        "cells do not say a sex in words or letters",
        "Use female, male, other or unknown, or F, M, X or U.",
    )
    return pl.DataFrame({"subject_id": rows.ids("subject_id"), "birth_date": rows.births("birth_date")}).with_columns(
        sex=sex,
        race=group_names(rows.text("race")),
        ethnicity=group_names(rows.text("ethnicity")),
        zip=rows.text("zip"),
        site=pl.coalesce(rows.text("site"), pl.lit(mapping.site, pl.String)),
    )


def _stays(rows: Rows, mapping: StayFiles) -> pl.DataFrame:
    written = rows.text("stay_type").str.to_lowercase()
    known = _STAY_TYPES | {theirs.lower(): ours for theirs, ours in mapping.types.items()}
    types = written.replace_strict(known, default=None, return_dtype=pl.String)
    rows.column("stay_type").refuse(
        written.is_not_null() & types.is_null(),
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
            "stay_type": types.fill_null(mapping.stay_type or "inpatient"),
        }
    )


def _placed(rows: Rows, delay: str) -> pl.DataFrame:
    time = rows.times("time")
    return pl.DataFrame(
        {
            "subject_id": rows.ids("subject_id"),
            "stay_id": rows.ids("stay_id"),
            "time": time.earliest,
            "known_at": rows.times("known_at").latest.fill_null(time.latest + duration(delay)),
        }
    )


def parse_events(rows: Rows, mapping: EventFiles) -> pl.DataFrame:
    """Turn rows of an events table into events. `follow` reads its live events with this too."""
    if not any(map(rows.has, ("time", "known_at", "stay_id"))):
        raise InputError(
            f"{rows.source} has no column 'time'.",
            'Add it, or name yours in the study: columns = { time = "..." }.',
        )
    placed = _placed(rows, mapping.delay).with_columns(
        kind=pl.coalesce(_kinds(rows), pl.lit(mapping.kind, pl.String)),
        system=pl.coalesce(rows.text("code_system"), pl.lit(mapping.code_system, pl.String)),
        unit=rows.text("unit"),
    )
    if mapping.wide:
        cells = [
            placed.with_columns(code=pl.lit(name), **result_columns(rows.numbers(name), rows.text(name)))
            for name in mapping.wide
        ]
        filled = pl.DataFrame(rows.text(name).is_not_null() for name in mapping.wide).select(
            pl.any_horizontal(pl.all())
        )
        rows.account.count_dropped("no value", int((~filled.to_series() & placed["subject_id"].is_not_null()).sum()))
        rows.account.count_dropped("no subject", placed["subject_id"].null_count())
        has_value = pl.col("numeric_value").is_not_null() | pl.col("text_value").is_not_null()
        events = pl.concat([cell.filter(has_value) for cell in cells]).drop_nulls("subject_id")
    else:
        written = rows.text("numeric_value").fill_null(rows.text("text_value"))
        events = placed.with_columns(code=rows.codes("code"), **result_columns(rows.numbers("numeric_value"), written))
    codes = spell_codes(events["code"], events["system"], events["kind"])
    if not mapping.wide:
        _refuse_icd_without_system(rows, events, codes)
        events = events.with_columns(description=rows.text("description"))
    events = split_pressures(events.with_columns(code=codes))
    rows.account.remark(
        "results that are not numbers: kept as text",
        (events["text_value"].is_not_null() & events["numeric_value"].is_null()).sum(),
    )
    by_value = (
        pl.when(pl.coalesce("numeric_value", pl.col("text_value").str.len_chars()).is_null())
        .then(pl.lit("other"))
        .otherwise(pl.lit("lab"))
    )
    address = pl.when(pl.col("code").str.starts_with("ZIP/")).then(pl.lit("address"))
    return events.with_columns(kind=pl.coalesce("kind", kind_of(pl.col("code")), address, by_value))


def parse_notes(rows: Rows, mapping: NoteFiles) -> pl.DataFrame:
    """Turn rows of a notes table into notes, each with its `note_type`."""
    types = pl.lit(rows.text("note_type")).fill_null(mapping.note_type or "note")
    return _placed(rows, mapping.delay).with_columns(note_type=types, text_value=rows.note_text("text"))


def _kinds(rows: Rows) -> pl.Series:
    kinds = rows.text("kind").str.to_lowercase()
    rows.column("kind").refuse(
        ~kinds.is_in(get_args(EventKind)),
        "cells name no kind of event",
        f"Use {', '.join(get_args(EventKind))}.",
    )
    return kinds


def _refuse_icd_without_system(rows: Rows, events: pl.DataFrame, codes: pl.Series) -> None:
    """Read as local codes they would escape the billing rule and redaction, and many are valid in both versions."""
    rows.column("code_system").refuse(
        codes.str.starts_with("ICD/"), "codes have the system ICD, with no version", "Use ICD9CM or ICD10CM."
    )
    bare = events["system"].is_null() & (codes == events["code"]) & codes.str.contains(r"^[A-Za-z]?\d[\w.]{1,7}$")
    bare &= events["numeric_value"].is_null() & events["text_value"].is_null()
    bare &= events["kind"].is_in(["diagnosis", "procedure"]).fill_null(True)
    if not bare.any():
        return
    icd = bare & are_icd_values(codes)
    mostly = codes.filter(icd).n_unique() > codes.filter(bare).n_unique() / 2
    rows.column("code").refuse(
        icd if mostly else icd & codes.str.contains(r"\."),
        "codes look like ICD codes, but have no code system",
        'Add a code_system column, or set code_system under [[data.events]]: "ICD10CM", "ICD9CM" or a name of yours.',
    )
