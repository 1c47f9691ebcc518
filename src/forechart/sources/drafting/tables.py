"""Decide what each table holds, and draft its sections."""

from typing import Any

from forechart.reading.headers import normalise_name
from forechart.sources.drafting import cells, names
from forechart.sources.drafting.events import draft_codes_of_stays, draft_events, has_facts, holds_icd_codes
from forechart.sources.drafting.lists import draft_list, without_project_name
from forechart.sources.drafting.notes import draft_notes, holds_notes
from forechart.sources.drafting.offsets import draft_eicu_stays
from forechart.sources.drafting.people import (
    draft_stays,
    draft_subjects,
    drop_changing_columns,
    has_demographics,
    holds_deaths,
    holds_stays,
)
from forechart.sources.drafting.plan import Draft, DraftSection, DraftTable, quoted
from forechart.sources.drafting.samples import Sample
from forechart.sources.drafting.subject_ids import SubjectIds
from forechart.study.mapping import ColumnMapping
from forechart.study.section import GAP
from forechart.study.table_sections import EventFiles, NoteFiles, StayFiles, SubjectFiles
from forechart.study.tasks import Split
from forechart.tasks.labels import LabelsSettings
from forechart.tasks.screening.settings import CaseSource

DATA_SECTIONS = ("subjects", "stays", "events", "notes")
_SETTINGS: dict[str, type[ColumnMapping]] = {
    **{"subjects": SubjectFiles, "stays": StayFiles, "events": EventFiles, "notes": NoteFiles},
    **{"labels": LabelsSettings, "screening": CaseSource, "split": Split},
}
_MIN_STAYS_FOR_A_TASK = 20


def draft_tables(data: DraftSection, samples: list[Sample]) -> Draft:
    """Draft the sections of every table, each in the light of the others."""
    samples = without_project_name(samples)
    subject_ids = SubjectIds(samples)
    has_stays = any(
        holds_stays(sample) and subject_ids.of(sample) and draft_stays(sample).is_sure for sample in samples
    )
    tables = [_draft_table(sample, has_stays) for sample in samples]
    _add_subjects_from_stays(samples, tables)
    for sample, table in zip(samples, tables, strict=True):
        _add_subject_id(sample, table, subject_ids)
    _doubt_repeated_stays(samples, tables)
    for name in ("task", "split"):
        _doubt_rivals([section for table in tables for section in table.sections if section.name == name])
    draft = Draft(data, tables, _has_coded_stays(samples, tables))
    for table in tables:
        for section in table.sections:
            _drop_standard_names(section, table)
    return draft


def _has_coded_stays(samples: list[Sample], tables: list[DraftTable]) -> bool:
    """Check whether there are ICD codes, and enough stays that may be admissions to learn them from."""
    sure = [
        (section, sample)
        for sample, table in zip(samples, tables, strict=True)
        for section in table.sections
        if section.is_sure
    ]
    stays = sum(sample.rows.height for section, sample in sure if _may_be_admissions(section))
    return stays >= _MIN_STAYS_FOR_A_TASK and any(
        holds_icd_codes(section, sample) for section, sample in sure if section.name == "events"
    )


def _draft_table(sample: Sample, has_stays: bool) -> DraftTable:
    table = DraftTable(sample.name, sample.columns)
    is_insurance = sample.is_named(names.PROGRAMME) and sample.matching([names.COVERAGE_COLUMN])
    if sample.is_named(names.MERGES):
        table.reason = "It seems to link one id to another. A `query` of each other table can apply it."
    elif is_insurance or sample.is_named(names.COVERAGE):
        table.reason = "It seems to list who was insured, which is neither a fact of the chart nor an outcome."
    elif holds_deaths(sample):
        table.sections = [draft_subjects(sample)]
    elif listing := draft_list(sample):
        table.sections = [listing]
        if not listing.is_sure and not sample.time(names.ENROLMENT):
            for section in _chart_sections(sample, has_stays):
                if section.is_sure:
                    section.doubts.append("Read it so only if it covers all patients, whatever their outcome.")
                    table.sections.append(section)
    else:
        table.sections = _chart_sections(sample, has_stays)
    return table


def _chart_sections(sample: Sample, has_stays: bool) -> list[DraftSection]:
    if stays := draft_eicu_stays(sample):
        subjects = draft_subjects(sample)
        if person_id := sample.first(["uniquepid"]):
            subjects.keys["columns"]["person_id"] = person_id
        return [subjects, stays]
    if holds_notes(sample):
        return [draft_notes(sample)]
    if holds_stays(sample):
        stays = draft_stays(sample)
        return [stays, *draft_codes_of_stays(sample, stays)]
    if has_demographics(sample) and (sample.is_named(names.SUBJECTS) or not has_facts(sample)):
        return [draft_subjects(sample)]
    return draft_events(sample, has_stays)


def _add_subjects_from_stays(samples: list[Sample], tables: list[DraftTable]) -> None:
    """Take demographics from the tables of stays or events, if they have no table of their own."""
    drafted = [
        table for sample, table in zip(samples, tables, strict=True) if table.sections and not holds_deaths(sample)
    ]
    if any(table.sections[0].name == "subjects" for table in drafted):
        return
    for sample, table in zip(samples, tables, strict=True):
        # Those of a table that only some patients are in would give away who is in it.
        is_of_everyone = len(samples) == 1 or holds_stays(sample)
        is_chart = table.sections and table.sections[0].name in DATA_SECTIONS
        if is_of_everyone and is_chart and has_demographics(sample):
            table.sections.insert(0, draft_subjects(sample))
            return


def _add_subject_id(sample: Sample, table: DraftTable, subject_ids: SubjectIds) -> None:
    column = subject_ids.of(sample)
    is_of_patients = column or sample.dates or sample.matching([*names.SUBJECT_ID, *names.STAY_ID, names.OFFSET])
    if not is_of_patients and [section.name for section in table.sections] == ["events"]:
        table.sections = []
        table.reason = "It has no subject id and no dates. If it is a dictionary of codes, a `query` can join it."
    for section in table.sections:
        if section.name == "split" and not column and "stay_id" in section.keys["columns"]:
            continue
        join = None if column or section.name == "split" else subject_ids.join(sample)
        section.keys["columns"] = {"subject_id": column or (join.column if join else GAP), **section.keys["columns"]}
        if join:
            section.doubts.insert(0, join.doubt)
            section.keys = dict(_from_query(key, value, join.query) for key, value in section.keys.items())
        elif not column:
            section.doubts.insert(0, subject_ids.doubt(sample))
        elif section.name == "subjects":
            drop_changing_columns(section, sample)


def _from_query(key: str, value: Any, query: str) -> tuple[str, Any]:
    """Replace the key that says where a table is by one that gives a query. Return any other as it is."""
    if key in ("files", "table"):
        return "query", query
    return (key, {"query": query}) if key in ("cases", "path") else (key, value)


def _doubt_repeated_stays(samples: list[Sample], tables: list[DraftTable]) -> None:
    """Keep only the first of the tables that list the same stays. An ICU's stays are parts of the hospital's."""
    kept: list[tuple[Sample, str]] = []
    admissions: list[Sample] = []
    for sample, table in sorted(zip(samples, tables, strict=True), key=lambda pair: pair[0].is_named(names.ICU)):
        for section in table.sections:
            if section.name != "stays" or not section.is_sure:
                continue
            column = section.keys["columns"]["stay_id"]
            rivals = [other for other, name in kept if _overlap(sample, column, other, name)]
            if sample.is_named(names.ICU):
                section.keys["stay_type"] = "icu"
                section.keys["columns"].pop("stay_type", None)
                if admissions:  # so its rows are no stays of their own
                    section.keys["columns"]["stay_id"] = sample.first([names.ICU_STAY_ID]) or column
                    continue
            if rivals:
                section.doubts.append(f"It repeats stays of {quoted(rivals[0].name)}. Keep the better of the two.")
                continue
            kept.append((sample, column))
            if _may_be_admissions(section):
                admissions.append(sample)


def _may_be_admissions(section: DraftSection) -> bool:
    return section.name == "stays" and section.keys["stay_type"] in (None, "inpatient", "icu")


def _overlap(sample: Sample, column: str, other: Sample, other_column: str) -> bool:
    """Check whether two columns of stay ids have one name, and share more than a few ids."""
    stays = sample.rows[column].drop_nulls()
    shared = stays.is_in(other.rows[other_column].implode()).sum()
    return normalise_name(column) == normalise_name(other_column) and shared > (1 - cells.MOST) * len(stays)


def _doubt_rivals(sections: list[DraftSection]) -> None:
    """Leave the choice to a person where several tables could give a section that a study has only once."""
    sure = [section for section in sections if section.is_sure]
    for section in sure if len(sure) > 1 else ():
        section.doubts.append(f"Several tables could give the [{section.name}], and a study has only one.")


def _drop_standard_names(section: DraftSection, table: DraftTable) -> None:
    """Remove from `columns` those that the reader finds without it, and record all that it will read."""
    columns = section.keys["columns"]
    settings = _SETTINGS[section.keys["kind"] if section.name == "task" else section.name]
    standard = {normalise_name(column) for column in settings.COLUMNS if column not in columns}
    section.columns_read = [*columns.values(), *section.keys.get("wide", ())]
    section.columns_read += [name for name in table.columns if normalise_name(name) in standard]
    section.keys["columns"] = {
        column: name for column, name in columns.items() if normalise_name(name) != normalise_name(column)
    }
    section.keys = {key: value for key, value in section.keys.items() if value is not None and value != {}}
