"""Find where each table of an extract is."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from forechart.errors import InputError
from forechart.reading import find_table
from forechart.sources.context import Files
from forechart.study.data import Data
from forechart.study.mapping import MappedFiles
from forechart.study.table_sections import EventFiles, NoteFiles, StayFiles, SubjectFiles

MappingT = TypeVar("MappingT", bound=MappedFiles)


def mappings_by_table(mappings: Sequence[MappingT], section: type[MappingT], name: str) -> dict[str, MappingT]:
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
        for table, mapping in mappings_by_table(mappings, section, name).items():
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
