"""One module a format. Each has `locate`, which lists its files, and `read`, which fills a timeline."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import polars as pl

from forechart.cluster import worker_count
from forechart.errors import InputError
from forechart.progress import say
from forechart.reading.inference import UnsettledConventionError
from forechart.reading.patterns import matching_files
from forechart.reading.sql import sql_source
from forechart.registry import SOURCES
from forechart.sources.context import Files, SourceContext, SqlTables
from forechart.sources.renaming import unmatched_renames
from forechart.sources.results import delay_assumption
from forechart.study.data import Data
from forechart.timeline import Ledger, Timeline, TimelineWriter
from forechart.timeline.ledger import VISIT_CLASS

_BYTES_PER_SHARD = 48 * 2**20
_COMPRESSION_RATIO = 8
_SHARDS_PER_WORKER = 2


def locate_files(data: Data) -> Files:
    """Return the files of each table that the format reads, apart from those behind a query."""
    if data.path is None:
        return {}
    if not data.path.exists():
        raise InputError(
            f"{data.path} does not exist.", "Check the data path. In a study it starts at the study's folder."
        )
    if not data.path.is_dir() and data.format != "fhir":
        raise InputError(f"{data.path} is a file.", "Point the data path at the folder that holds the tables.")
    files: Files = import_module(SOURCES[data.format]).locate(data)
    return files


def queried_files(data: Data, queries: Sequence[str]) -> list[Path]:
    """List the files of the data's folder that these queries read."""
    if data.path is None or not queries:
        return []
    from forechart.reading.sql.parsing import parse  # imports DuckDB

    return [path for query in queries for _, name in parse(query).tables for path in matching_files(data.path, name)]


def read_timeline(
    data: Data, folder: Path | None, subjects: pl.Series | None = None, *, subject_columns: Sequence[str] = ()
) -> Timeline:
    """Read the data into a timeline, whose shards lie in `folder` or, without one, in memory.

    With `subjects`, the rows of others are left unread, in every format but FHIR. Of the subjects' further columns,
    only `subject_columns` are read.
    """
    if subjects is not None:
        try:
            return read_fingerprinted(data, folder, subjects, subject_columns=subject_columns)[0]
        except UnsettledConventionError:
            say("These subjects' rows do not show how dates or numbers are written, so everyone's are read.")
            if folder:
                shutil.rmtree(folder)
    return read_fingerprinted(data, folder, subject_columns=subject_columns)[0]


def read_fingerprinted(
    data: Data, folder: Path | None, subjects: pl.Series | None = None, *, subject_columns: Sequence[str] = ()
) -> tuple[Timeline, dict[str, dict[str, str]]]:
    """Return the timeline, and a fingerprint of the rows of each table that was read through SQL."""
    files = locate_files(data)
    # How much a database or a few subjects' rows come to is known only once they are read.
    writer = TimelineWriter(folder, shards=None if data.uses_sql or subjects is not None else _shard_count(files))
    with open_sql_tables(data) as sql_tables:
        _read(SourceContext(data, files, writer, sql_tables, subjects, subject_columns))
    fingerprints = {
        table: {f"({part})": part.fingerprint for part in parts} for table, parts in sql_tables.items() if parts
    }
    return writer.finish(), fingerprints


@contextmanager
def open_sql_tables(data: Data) -> Iterator[SqlTables]:
    """Yield the tables that are read through SQL, whose connection lasts until the block ends."""
    if not data.uses_sql:
        yield {}
        return
    with sql_source(data) as source:
        yield import_module(SOURCES[data.format]).locate_sql(data, source)


def _shard_count(files: Files) -> int:
    size = sum(
        path.stat().st_size * (_COMPRESSION_RATIO if path.suffix.lower() in (".gz", ".parquet") else 1)
        for paths in files.values()
        for path in paths
    )
    return max(size // _BYTES_PER_SHARD + 1, _SHARDS_PER_WORKER * worker_count())


def _read(context: SourceContext) -> None:
    data, writer = context.data, context.writer
    if absent := [table for table, parts in (*context.files.items(), *context.sql_tables.items()) if not parts]:
        writer.ledger.assume(f"Not found, and so not read: {', '.join(absent)}.")
    if data.queries:
        writer.ledger.assume("Some tables come from queries. The rows that a query leaves out are not counted.")
    if data.timezone:
        writer.ledger.assume(f"Times are in {data.timezone}. Those written with an offset were converted.")
    writer.ledger.assume(delay_assumption(data))
    if data.midnight == "date":
        writer.ledger.assume(
            "A time of exactly midnight is taken for a date, and so for that day's end, except in the charted times "
            'of MIMIC and MEDS. If your midnights are real, set midnight = "time".'
        )
    import_module(SOURCES[data.format]).read(context)
    context.count_icd_faults()
    _note_unmatched_settings(data, writer.ledger)


def _note_unmatched_settings(data: Data, ledger: Ledger) -> None:
    """Say which note types, visit classes and renames in the study the data lacks. A later one may have them."""
    visit_classes = [*data.encounter_types, *(name for table in data.stays for name in table.visit_classes)]
    for field, names in (("note type", data.summary_types), (VISIT_CLASS, visit_classes)):
        written = {name.strip().lower() for name in ledger.mappings.get(field, {})}
        if unmatched := [name for name in names if name and name.strip().lower() not in written]:
            ledger.assume(f"No {field} in the data is written as: {', '.join(unmatched)}.")
    if unmatched := unmatched_renames(data.rename, ledger):
        ledger.assume(f"Some entries of [data.rename] match nothing in the data: {', '.join(unmatched)}.")
