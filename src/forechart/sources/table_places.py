"""Find where each table of an extract is: in files, in a database, or behind a query."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from forechart.errors import InputError
from forechart.reading import find_table
from forechart.reading.files import table_name
from forechart.reading.patterns import matching_files
from forechart.reading.sql.source import SqlSource, SqlTable
from forechart.sources.context import Files, SqlTables, tables_to_read
from forechart.study.data import Data
from forechart.study.mapping import MappedFiles
from forechart.study.sql import Sql
from forechart.study.table_sections import EventFiles, NoteFiles, StayFiles, SubjectFiles

MappingT = TypeVar("MappingT", bound=MappedFiles)

_STANDARD_NAMES = "no table named events, notes, stays or subjects"


def mappings_by_table(mappings: Sequence[MappingT], section: type[MappingT], name: str) -> dict[str, MappingT]:
    """Key a section's mappings by the table names that the ledger shows.

    A section with no mappings gets a default one, for the table with the standard `name`.
    """
    if not mappings:
        return {name: section(files=(name,))}
    return {f"{mapping.title} ({name} {number})": mapping for number, mapping in enumerate(mappings, 1)}


def _all_mappings(data: Data) -> Iterator[tuple[str, MappedFiles, bool]]:
    """Yield each table's name and mapping, and whether the study gives it. Any other table may be absent."""
    sections: list[tuple[Sequence[MappedFiles], type[MappedFiles], str]] = [
        (data.subjects, SubjectFiles, "subjects"),
        (data.stays, StayFiles, "stays"),
        (data.events, EventFiles, "events"),
        (data.notes, NoteFiles, "notes"),
    ]
    wanted = tables_to_read(data, [name for _, _, name in sections])
    for mappings, section, name in sections:
        if not mappings and name not in wanted:
            continue
        for table, mapping in mappings_by_table(mappings, section, name).items():
            if not mapping.names and not mapping.query:
                raise InputError(
                    f"Nothing says where '{table}' is. A model does not keep the queries that it was trained with.",
                    "Give the study file as the data, in place of a folder or a URL.",
                )
            yield table, mapping, bool(mappings)


def locate(data: Data) -> Files:
    """Find the files of each mapping in the study, or of the standard tables where it maps none."""
    files: Files = {}
    for table, mapping, is_given in _all_mappings(data):
        if not is_given:
            files[table] = sorted(find_table(data.folder, table))
        elif not mapping.query:
            files[table] = sorted({path for pattern in mapping.names for path in _files(data.folder, pattern)})
    if not any(files.values()) and not data.queries:
        raise InputError(
            f"{data.folder} has {_STANDARD_NAMES}.",
            "Map your files in the study. `forechart init --from FOLDER` drafts that; if it has, uncomment the "
            "sections that you need, and fill in their gaps.",
        )
    return files


def _files(folder: Path, pattern: str) -> list[Path]:
    if paths := matching_files(folder, pattern):
        return paths
    raise InputError(
        f"{folder} has no file that matches '{pattern}'.",
        "Add the file, or correct `files` in the study. If you are scoring new data whose files differ from the "
        "training data's, give a study file that maps them as the data, in place of the folder.",
    )


def locate_sql(data: Data, source: SqlSource) -> SqlTables:
    """Return the study's queries and, if it reads a database, its tables. There a file's name is a table's."""
    tables: SqlTables = {}
    for table, mapping, is_given in _all_mappings(data):
        if mapping.query:
            tables[table] = [SqlTable(source, Sql(query=mapping.query), table)]
        elif data.url:
            names = [table_name(Path(name)) for name in mapping.names if is_given or source.has(name)]
            tables[table] = [SqlTable(source, Sql(table=name), name) for name in names]
    if not any(tables.values()):
        raise InputError(f"The database has {_STANDARD_NAMES}.", "Map yours in the study, with `table` or `query`.")
    return tables
