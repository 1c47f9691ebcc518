"""Draft the sections of subjects and of stays."""

from collections.abc import Sequence

import polars as pl

from forechart.sources.drafting import cells, names
from forechart.sources.drafting.plan import DraftSection, listed, quoted
from forechart.sources.drafting.samples import Sample, is_named_like
from forechart.sources.facts import UNKNOWN_SEXES, sexes
from forechart.sources.visits import VisitClasses
from forechart.study.section import GAP
from forechart.timeline.death_events import is_fatal
from forechart.timeline.schema import UNCLASSIFIED


def has_demographics(sample: Sample) -> bool:
    return bool(sample.matching([*names.BIRTH, *names.SEX, *names.RACE, *names.ETHNICITY]))


def draft_subjects(sample: Sample) -> DraftSection:
    """Draft a section of subjects. What a number stands for is never guessed."""
    years = [name for name in sample.matching(names.BIRTH) if sample.holds(name, cells.YEAR)]
    columns = {"birth_date": sample.time(names.BIRTH) or next(iter(years), None)}
    section = DraftSection("subjects", {**sample.place, "columns": {}})
    if not columns["birth_date"] and (age := sample.first(names.AGE)):
        columns["age"] = age
        section.remarks.append(f"{quoted(age)} is taken to hold at the first stay. If it held at the export, say when.")
        section.suggestions["age_at"] = GAP
    for column, patterns in {"sex": names.SEX, "race": names.RACE, "ethnicity": names.ETHNICITY}.items():
        candidates = sample.matching(patterns)
        columns[column] = next((name for name in candidates if _is_in_words(sample, name, column)), None)
        if candidates and not columns[column]:
            _ask_for_values(section, column, candidates[0])
    columns |= {"zip": sample.first(names.ZIP), "site": sample.first(names.SITE)}
    columns |= {"death_time": sample.time(names.DEATH), "deceased": death_flag(sample, names.DECEASED)}
    section.keys["columns"] = {column: name for column, name in columns.items() if name}
    return section


def death_flag(sample: Sample, patterns: Sequence[str]) -> str | None:
    """Return the first such column that says who died: as yes or no, or in words of which some name a death."""
    for name in sample.matching(patterns):
        is_flag = sample.holds(name, cells.BOOLEAN) and not is_named_like(name, names.DIED[-1])
        is_worded = sample.holds(name, r".*[A-Za-z]{3}.*") and sample.rows.select(is_fatal(pl.col(name)).any()).item()
        if is_flag or is_worded:
            return name
    return None


def holds_deaths(sample: Sample) -> bool:
    """Check whether a table is a register of deaths, which adds a date to some of the subjects."""
    return sample.is_named(names.DEATHS) and bool(sample.time(names.DEATH)) and not sample.first(["predictiontime"])


def drop_changing_columns(section: DraftSection, sample: Sample) -> None:
    """Leave out what may differ between the rows of one subject, as a later row would then be known from the start."""
    columns = section.keys["columns"]
    for column in ("zip", "site", "ethnicity"):
        rows = sample.rows.select(columns["subject_id"], columns[column]).drop_nulls() if column in columns else None
        if rows is not None and rows.unique().to_series().is_duplicated().any():
            name = columns.pop(column)
            message = f"{quoted(name)} changes from row to row of one subject."
            if is_named_like(name, column):  # it is read under that name
                section.doubts.append(f"{message} Leave it out with a `query`.")
            else:
                section.remarks.append(message)


def _is_in_words(sample: Sample, name: str, column: str) -> bool:
    written = sample.rows[name].drop_nulls()
    if column == "sex":
        return bool((sexes(written).is_not_null() | written.str.to_lowercase().is_in(UNKNOWN_SEXES)).all())
    return not sample.holds(name, cells.NUMBER)


def _ask_for_values(section: DraftSection, column: str, name: str) -> None:
    """Suggest the keys that read a coded column. The codes are cells, so they too are left as gaps."""
    request = f"{quoted(name)} is coded. Fill in `values.{column}` from your data dictionary."
    meanings = ("female", "male") if column == "sex" else (GAP,)
    values = {f"values.{column}": {f"{GAP} ({meaning})" if meaning != GAP else GAP: meaning for meaning in meanings}}
    if column == "sex" and is_named_like(name, column):  # it is read under that name, and would stop the reading
        section.doubts.append(request)
        section.keys |= values
        return
    section.remarks.append(request)
    if not is_named_like(name, column):
        section.suggestions[f"columns.{column}"] = name
    section.suggestions |= values


def stay_id_of(sample: Sample) -> str | None:
    return sample.first([*names.STAY_ID, *(["id|(appt|appointment)id"] if sample.is_named(names.STAYS) else [])])


def _starts(sample: Sample) -> list[str]:
    return sample.times(
        names.ADMISSION, names.START, names.APPOINTMENT, names.CONTACT, names.VISIT_DAY, names.TIME[-1:]
    )


def holds_stays(sample: Sample) -> bool:
    """Check whether each row is a stay, and not one of the facts of a stay, which have the same ids and times."""
    if sample.is_named("|".join([*names.KIND_BY_TABLE.values(), names.EVENTS, names.NOTES, names.STAY_DETAILS])):
        return False
    stay_id = stay_id_of(sample)
    if sample.is_named(names.STAYS) and (stay_id or _starts(sample)):
        return True
    if not stay_id or sample.matching([*names.NUMBER, *names.VALUE]):
        return False
    is_one_row_per_stay = sample.rows[stay_id].drop_nulls().n_unique() >= cells.MOST * sample.filled(stay_id)
    if sample.time(names.ADMISSION) and sample.time(names.DISCHARGE, names.END):
        return is_one_row_per_stay
    return is_one_row_per_stay and bool(sample.time(names.ADMISSION, names.START)) and not sample.first(names.CODE)


def draft_stays(sample: Sample) -> DraftSection:
    """Draft a section of stays."""
    starts = _starts(sample)
    start, end = sample.fullest(starts), sample.time(names.DISCHARGE, names.END)
    written_type = max(sample.matching(names.STAY_TYPE), key=lambda name: _classified(sample, name), default=None)
    named_type = next((kind for kind, words in names.STAY_TYPE_BY_TABLE.items() if sample.is_named(words)), None)
    if named_type and written_type and not _classified(sample, written_type):
        written_type = None  # such as an admission's "elective"
    statuses = sample.matching(names.STATUS)
    status = next((name for name in statuses if not sample.holds(name, cells.NUMBER)), None)
    columns = {"stay_id": stay_id_of(sample) or GAP, "start": start or GAP, "end": end}
    columns |= {"stay_type": written_type, "status": status}
    columns |= {"died": death_flag(sample, names.DIED), "death_time": sample.time(names.DEATH)}
    section = DraftSection("stays", {**sample.place, "columns": {}, "stay_type": None if written_type else named_type})

    if not stay_id_of(sample):
        section.doubts.append("No column is known to be the stay id.")
    if not start:
        section.doubts.append("No column of dates is known to be the start of a stay.")
    elif start != starts[0] and sample.filled(starts[0]):
        exact = listed(starts[: starts.index(start)])
        section.remarks.append(f"Only some rows have {exact}. A `query` can start each stay at its best time.")
    if not end and (named_type in ("inpatient", "emergency") or (not written_type and sample.time(names.ADMISSION))):
        columns["end"] = GAP
        section.doubts.append("No column of dates is known to be the end of a stay.")
    elif not end:
        section.keys["stay_type"] = "outpatient"
    elif not written_type and not named_type:
        section.remarks.append("No column gives a class of visit, so each row is read as an admission.")
        section.suggestions["stay_type"] = "outpatient"
    if written_type and _classified(sample, written_type) < sample.filled(written_type):
        section.remarks.append(f"Some classes in {quoted(written_type)} are not known. `check` lists them.")
    if statuses and not status:
        section.remarks.append(f"{quoted(statuses[0])} is coded, so cancelled visits count until a `query` drops them.")
    section.keys["columns"] = {column: name for column, name in columns.items() if name}
    return section


def _classified(sample: Sample, column: str) -> int:
    """Count the rows whose class of visit the reader would know."""
    return int((VisitClasses({}).columns(sample.rows[column])["stay_type"] != UNCLASSIFIED).sum())
