"""Recognise the tables that say who has the outcome, and which must therefore never be inputs."""

import re
from dataclasses import replace
from typing import Any

from forechart.sources.drafting import cells, names
from forechart.sources.drafting.notes import holds_notes
from forechart.sources.drafting.plan import DraftSection, listed
from forechart.sources.drafting.samples import Sample
from forechart.study.section import GAP

_MAX_COLUMNS_OF_A_PLAIN_LIST = 4
_PROJECT_WORDS = rf"cohorts?|trials?|ipv|dv|registry|{names.OUTCOMES}"
_MOMENT = (r"(prediction|index|landmark|cutoff)(date)?(time|date|dt|at)",)
_OUTCOME_COLUMN = r"(is|has)?(label|outcome|target|case|y|died|dead|death|mortality|readmi.*)|.*(label|death|mortality)"


def draft_list(sample: Sample) -> DraftSection | None:
    """Draft the [task] or [split] of a table of labels, cases or splits. Return None for any other table."""
    if sample.first(["predictiontime|booleanvalue"]):
        return _labels(sample)
    is_plain = len(sample.columns) <= _MAX_COLUMNS_OF_A_PLAIN_LIST
    if is_plain and sample.first(["split"]):
        return _split(sample)
    if sample.is_named(f"{names.PROGRAMME}|{names.OTHER_LISTS}"):
        return _labels(sample) if _outcome_columns(sample) else _cases(sample)
    if sample.is_named(names.OUTCOMES):
        return _labels(sample)
    if _is_named_as_chart(sample):
        return None
    if _outcome_columns(sample) and not sample.time(names.ADMISSION) and not sample.first(names.BIRTH):
        return _labels(sample)
    is_report = holds_notes(sample) or sample.first([*names.NUMBER, *names.VALUE])
    enrolments = [name for name in sample.times(names.ENROLMENT) if not (is_report and "report" in name.lower())]
    return _cases(sample) if enrolments and not sample.first(["redcap.+|.+complete"]) else None


def _is_named_as_chart(sample: Sample) -> bool:
    return sample.is_named("|".join([names.SUBJECTS, names.STAYS, names.NOTES, *names.KIND_BY_TABLE.values()]))


def without_project_name(samples: list[Sample]) -> list[Sample]:
    """Remove from the tables' titles a word such as "IPV" or "cohort", where it is in most and so names the project."""
    titles = [names.words_of(sample.title) for sample in samples]
    words = {word for title in titles for word in title.split() if re.fullmatch(_PROJECT_WORDS, word)}
    for word in words:
        named = [sample for sample in samples if sample.is_named(word)]
        if 2 * len(named) > len(samples) and sum(map(_is_named_as_chart, named)) > 1:
            titles = [" ".join(other for other in title.split() if other != word) for title in titles]
    return [replace(sample, title=title) for sample, title in zip(samples, titles, strict=True)]


def _outcome_columns(sample: Sample) -> list[str]:
    return [name for name in sample.matching([_OUTCOME_COLUMN]) if sample.holds(name, cells.BOOLEAN)]


def _stay_id(sample: Sample) -> dict[str, str]:
    return {"stay_id": column} if (column := sample.first(names.STAY_ID)) else {}


def _place(sample: Sample, key: str) -> dict[str, Any]:
    """Return the key that says where a task's table is. A path still starts at the data's folder."""
    files = sample.place.get("files")
    if not files:
        return {key: sample.place}
    return {key: files if isinstance(files, str) and "[0-9]*" not in files else GAP}


def _split(sample: Sample) -> DraftSection:
    section = DraftSection("split", {**_place(sample, "path"), "columns": _stay_id(sample)})
    if section.keys["path"] != sample.place.get("files"):
        section.keys["path"] = GAP
        section.doubts.append("A split is read from one file. Export it as one.")
    return section


def _labels(sample: Sample) -> DraftSection:
    flags = [name for name in sample.columns if sample.holds(name, cells.BOOLEAN)]
    flags = [name for name in flags if name not in sample.matching([names.ANY_ID])]
    outcomes = sample.matching(["booleanvalue"]) or _outcome_columns(sample) or flags
    moment = sample.time(["predictiontime"], _MOMENT)
    columns = {
        **_stay_id(sample),
        "prediction_time": moment or GAP,
        "boolean_value": outcomes[0] if len(outcomes) == 1 else GAP,
    }
    section = DraftSection("task", {"kind": "labels", **_place(sample, "path"), "columns": columns})
    if not moment:
        section.doubts.append("It seems to hold outcomes, which are never inputs. No column says when to predict them.")
    elif len(outcomes) != 1:
        choices = f" Those of yes or no are {listed(outcomes)}." if outcomes else ""
        section.doubts.append(f"It seems to hold outcomes, which are never inputs. Choose their column.{choices}")
    elif section.keys["path"] == GAP:
        section.doubts.append("The labels must be one table. Join these files.")
    return section


def _cases(sample: Sample) -> DraftSection:
    date = sample.time(names.ENROLMENT)
    is_programme = sample.is_named(names.PROGRAMME) and bool(date or not _is_named_as_chart(sample))
    dates = [name for name in sample.dates if name not in sample.matching(names.BIRTH)]
    if not date and is_programme and len(dates) == 1:
        date = dates[0]
    keys = {"kind": "screening", "condition": "ipv", **_place(sample, "cases"), "columns": {"report_date": date or GAP}}
    section = DraftSection("task", keys)
    is_plain = len(sample.columns) <= _MAX_COLUMNS_OF_A_PLAIN_LIST
    if not date or sample.is_named(names.OTHER_LISTS) or not (is_programme or is_plain):
        section.doubts.append(
            "It seems to list chosen patients, and as an input it could give the outcome away. "
            "If they are the cases, make it the task."
        )
    elif keys["cases"] == GAP:
        section.doubts.append("The cases must be one table. Join these files.")
    else:
        section.remarks.append("It seems to list enrolments, so its patients are the cases. Check the `condition`.")
    return section
