"""Read any extract: a folder of long or wide tables, under the standard names or the user's own."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from forechart.errors import InputError
from forechart.reading import ColumnSpec, Rows, find_table
from forechart.reading.tables import unused_columns
from forechart.sources.context import Files, SourceContext, warn_of_numeric_icd9
from forechart.sources.table_rows import parse_events, parse_notes, parse_stays, parse_subjects
from forechart.study.data import Data, EventFiles, MappedFiles, NoteFiles, StayFiles, SubjectFiles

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
        "A result or note whose `known_at` is empty is not yet known. "
        "A date with no time of day is known at the end of that day."
    )
    _read_subjects(context)
    _read_stays(context)
    _read_events(context)
    _read_notes(context)


def _read_subjects(context: SourceContext) -> None:
    for table, mapping in _mappings_by_table(context.data.subjects, SubjectFiles, "subjects").items():
        for rows in _mapped_rows(context, table, mapping, ["subject_id"]):
            subjects = parse_subjects(rows, mapping)
            context.writer.add_subjects(table, subjects.with_columns(sex=context.read_sexes(table, rows.text("sex"))))


def _read_stays(context: SourceContext) -> None:
    for table, mapping in _mappings_by_table(context.data.stays, StayFiles, "stays").items():
        required = ["subject_id", "stay_id", "start"]
        if mapping.stay_type != "outpatient":
            required.append("end")
        if mapping.types:
            required.append("stay_type")
        for rows in _mapped_rows(context, table, mapping, required):
            context.add_stays(table, parse_stays(rows, mapping, context.data))


def _read_events(context: SourceContext) -> None:
    for table, mapping in _mappings_by_table(context.data.events, EventFiles, "events").items():
        required = ["subject_id", *(mapping.wide or ["code"])]
        for rows in _mapped_rows(context, table, mapping, required):
            events = parse_events(rows, mapping, context.data)
            context.count_systems(events["written_system"], events["code"])
            warn_of_numeric_icd9(rows, "code", events["code"])
            context.add_events(table, events)


def _read_notes(context: SourceContext) -> None:
    for table, mapping in _mappings_by_table(context.data.notes, NoteFiles, "notes").items():
        required = ["subject_id", "time", "text"]
        if not mapping.note_type:
            required.append("note_type")
        for rows in _mapped_rows(context, table, mapping, required):
            context.add_notes(table, parse_notes(rows, mapping, context.data))


def _mapped_rows(context: SourceContext, table: str, mapping: MappedFiles, required: list[str]) -> Iterator[Rows]:
    """Return a table's batches, and record in the ledger which columns of its first file are not read."""
    optional = [name for name in mapping.COLUMNS if name not in required]
    spec = ColumnSpec(required, optional, mapping.columns)
    paths = context.files[table]
    if paths and (unused := unused_columns(paths[0], spec, context.data.encoding)):
        context.writer.ledger.assume(f"{table}: these columns are not read: {', '.join(unused)}.")
    return context.rows_by_spec(table, spec)
