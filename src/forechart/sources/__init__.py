"""One module a format. Each has `locate`, which lists its files, and `read`, which fills a timeline."""

from importlib import import_module
from pathlib import Path

import polars as pl

from forechart.cluster import worker_count
from forechart.errors import InputError
from forechart.registry import SOURCES
from forechart.sources.context import Files, SourceContext
from forechart.sources.renaming import unmatched_renames
from forechart.sources.results import delay_assumption
from forechart.study.data import Data
from forechart.timeline import Ledger, Timeline, TimelineWriter
from forechart.timeline.ledger import VISIT_CLASS

_BYTES_PER_SHARD = 48 * 2**20
_COMPRESSION_RATIO = 8
_SHARDS_PER_WORKER = 2


def locate_files(data: Data) -> Files:
    """Return the files of each table that the format reads."""
    if not data.path.exists():
        raise InputError(
            f"{data.path} does not exist.", "Check the data path. In a study it starts at the study's folder."
        )
    if not data.path.is_dir() and data.format != "fhir":
        raise InputError(f"{data.path} is a file.", "Point the data path at the folder that holds the tables.")
    files: Files = import_module(SOURCES[data.format]).locate(data)
    return files


def read_timeline(data: Data, folder: Path | None, subjects: pl.Series | None = None) -> Timeline:
    """Read the data into a timeline, whose shards lie in `folder` or, without one, in memory.

    With `subjects`, the rows of others may be left unread.
    """
    files = locate_files(data)
    size = sum(
        path.stat().st_size * (_COMPRESSION_RATIO if path.suffix.lower() in (".gz", ".parquet") else 1)
        for paths in files.values()
        for path in paths
    )
    writer = TimelineWriter(folder, shards=max(size // _BYTES_PER_SHARD + 1, _SHARDS_PER_WORKER * worker_count()))
    if absent := [table for table, paths in files.items() if not paths]:
        writer.ledger.assume(f"Not found, and so not read: {', '.join(absent)}.")
    if data.timezone:
        writer.ledger.assume(f"Times are in {data.timezone}. Those written with an offset were converted.")
    writer.ledger.assume(delay_assumption(data))
    if data.midnight == "date":
        writer.ledger.assume(
            "A time of exactly midnight is taken for a date, and so for that day's end, except in the charted times "
            'of MIMIC and MEDS. If your midnights are real, set midnight = "time".'
        )
    context = SourceContext(data, files, writer)
    import_module(SOURCES[data.format]).read(context)
    context.count_icd_faults()
    _note_unmatched_settings(data, writer.ledger)
    return writer.finish()


def _note_unmatched_settings(data: Data, ledger: Ledger) -> None:
    """Say which note types, visit classes and renames in the study the data lacks. A later one may have them."""
    visit_classes = [*data.encounter_types, *(name for table in data.stays for name in table.visit_classes)]
    for field, names in (("note type", data.summary_types), (VISIT_CLASS, visit_classes)):
        written = {name.strip().lower() for name in ledger.mappings.get(field, {})}
        if unmatched := [name for name in names if name and name.strip().lower() not in written]:
            ledger.assume(f"No {field} in the data is written as: {', '.join(unmatched)}.")
    if unmatched := unmatched_renames(data.rename, ledger):
        ledger.assume(f"Some entries of [data.rename] match nothing in the data: {', '.join(unmatched)}.")
