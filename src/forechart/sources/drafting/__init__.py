"""Draft the [data] of a study from a source's tables: map what is sure, and say what is not.

Names and the shapes of cells are the evidence. No cell is copied into the draft.
"""

import re
from pathlib import Path

from forechart.errors import InputError
from forechart.sources.drafting import names
from forechart.sources.drafting.databases import sample_database
from forechart.sources.drafting.folders import files_under, folder_of_tables, sample_files, shared_encoding
from forechart.sources.drafting.formats import (
    fhir_has_icd_codes,
    fhir_starts,
    format_of_tables,
    meds_root,
    omop_has_coded_stays,
)
from forechart.sources.drafting.plan import Draft, DraftSection, DraftTable, listed
from forechart.sources.drafting.samples import Sample
from forechart.sources.drafting.tables import DATA_SECTIONS, draft_tables
from forechart.sources.drafting.zones import TIME_OF_DAY, draft_time_zone
from forechart.study.section import GAP
from forechart.study.sql import VARIABLE

__all__ = ["Draft", "DraftSection", "DraftTable", "draft_database", "draft_folder"]

_DAY_AND_MONTH = r"^(?<left>\d\d?)[-/.] ?(?<middle>\d\d?)[-/.] ?\d{2,4}"
_MONTHS = 12


def draft_folder(folder: Path) -> Draft:
    """Draft a study's data from a folder. The draft's paths are `Path`s, and its `files` start at its `path`."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.", "Give --from the folder that holds the data.")
    paths = files_under(folder)
    if root := meds_root(folder, paths):
        data = DraftSection("data", {"format": "meds", "path": root})
        shards = [path for path in paths if path.is_relative_to(root / "data")][:1]
        draft_time_zone(data, _times(_samples(sample_files(root, shards, "utf-8"))))
        return Draft(data, has_coded_stays=True)

    root = folder_of_tables(folder, paths)
    encoding = shared_encoding(root, paths)
    found = sample_files(root, [path for path in paths if path.is_relative_to(root)], encoding)
    samples = _samples(found)
    documents = fhir_starts(paths)
    if documents and not any(sample.first(names.CODE) and sample.first(names.SUBJECT_ID) for sample in samples):
        data = DraftSection("data", {"format": "fhir", "path": folder})
        draft_time_zone(data, (time[0] for text in documents for time in TIME_OF_DAY.finditer(text) if time["offset"]))
        return Draft(data, has_coded_stays=fhir_has_icd_codes(documents))

    data = DraftSection("data", {"format": "tables", "path": root})
    if encoding != "utf-8":
        data.keys["encoding"] = encoding
        data.remarks.append(f"The files are not UTF-8, and seem to be {encoding}. Check the `encoding`.")
    _draft_conventions(data, samples)
    if standard := format_of_tables(samples):
        data.keys["format"], patients = standard
        data.keys["path"] = _root(root, patients)
        return Draft(data, has_coded_stays=data.keys["format"] != "omop" or omop_has_coded_stays(samples))

    draft = draft_tables(data, samples)
    for table in draft.tables:
        _locate_lists(table, root)
    draft.tables += [table for table in found if isinstance(table, DraftTable)]
    _skip_standard_names(draft)
    return draft


def draft_database(url: str) -> Draft:
    """Draft a study's data from the database whose URL is in a variable, which is named as in "${WAREHOUSE_URL}"."""
    if not VARIABLE.fullmatch(url):
        raise InputError(
            "A study names a database only by the environment variable that holds its URL.",
            "Give that in single quotes, so that the shell leaves it as it is: --from '${WAREHOUSE_URL}'.",
        )
    found = sample_database(url)
    samples = _samples(found)
    data = DraftSection("data", {"format": "tables", "url": url})
    _draft_conventions(data, samples)
    if (standard := format_of_tables(samples)) and standard[0] == "omop":
        data.keys["format"] = "omop"
        return Draft(data, has_coded_stays=omop_has_coded_stays(samples))
    draft = draft_tables(data, samples)
    draft.tables += [table for table in found if isinstance(table, DraftTable)]
    _skip_standard_names(draft)
    return draft


def _samples(found: list[Sample | DraftTable]) -> list[Sample]:
    return [table for table in found if isinstance(table, Sample)]


def _root(folder: Path, patients: Sample) -> Path:
    """Return the folder of a standard dataset, which may lie within the given one."""
    files = patients.place["files"]
    parent = (folder / (files if isinstance(files, str) else files[0])).parent
    is_within_root = parent != folder and parent.name.lower() in ("hosp", "person", "patients")
    return parent.parent if is_within_root else parent


def _times(samples: list[Sample]) -> list[str]:
    """Return the distinct cells of the columns of dates, other than births and the times of the export."""
    times = []
    for sample in samples:
        others = sample.matching([*names.BIRTH, r".*(import|extract|load|update).*"])
        times += [time for name in sample.dates if name not in others for time in sample.rows[name].drop_nulls()]
    return times


def _draft_conventions(data: DraftSection, samples: list[Sample]) -> None:
    draft_time_zone(data, _times(samples))
    if unclear := [sample.name for sample in samples if _has_unclear_date_order(sample)]:
        data.remarks.append(f"Day or month may come first in {listed(unclear)}. If `check` asks, set `date_order`.")
        data.suggestions["date_order"] = "mdy"


def _has_unclear_date_order(sample: Sample) -> bool:
    fields = [sample.rows[name].str.extract_groups(_DAY_AND_MONTH).struct.unnest() for name in sample.dates]
    numbers = [int(number) for frame in fields for column in frame for number in column.drop_nulls().unique()]
    return bool(numbers) and max(numbers) <= _MONTHS


def _locate_lists(table: DraftTable, folder: Path) -> None:
    """Give the tables of the task and the split their whole paths, as those do not start at the data's folder."""
    for section in table.sections:
        for key in ("path", "cases"):
            if isinstance(section.keys.get(key), str) and section.keys[key] != GAP:
                section.keys[key] = folder / section.keys[key]


def _skip_standard_names(draft: Draft) -> None:
    """Keep a table such as notes.csv from being read by its name alone, where the draft has not placed it."""
    placed = {section.name for table in draft.tables for section in table.sections if section.is_sure}
    is_listed = {
        name for name in DATA_SECTIONS for table in draft.tables if re.match(rf"(?i){name}(\W|_\d|$)", table.name)
    }
    if skipped := sorted(is_listed - placed):
        draft.data.keys["skip_tables"] = skipped
