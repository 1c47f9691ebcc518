"""Draft the sections of events: long tables with a code per row, and wide ones with a column per measurement."""

import re
from typing import get_args

import polars as pl

from forechart.codes.systems import STANDARD_SYSTEMS, systems_of
from forechart.reading.headers import normalise_name
from forechart.sources.drafting import cells, names
from forechart.sources.drafting.people import holds_stays, stay_id_of
from forechart.sources.drafting.plan import DraftSection, listed, quoted
from forechart.sources.drafting.samples import Sample, is_named_like
from forechart.sources.drafting.timing import add_billing_times, add_times
from forechart.study.section import GAP
from forechart.study.table_sections import EventKind

_BILLED_KINDS = ("diagnosis", "procedure")
_KIND_BY_SYSTEM = {"RXNORM": "medication", "NDC": "medication"}
_MIN_ROWS_OF_A_LIST = 20


def has_facts(sample: Sample) -> bool:
    """Check whether the table has dated codes or measurements."""
    has_dates = set(sample.dates) - set(sample.matching([names.OTHER_TIME]))
    return bool(has_dates and (sample.first(names.CODE) or _measurements(sample)))


def draft_events(sample: Sample, has_stays: bool) -> list[DraftSection]:
    """Draft the sections that read a table as events. There is always one, if only a skeleton."""
    billed = _billed_columns(sample)
    is_wide_bill = len(billed) > 1 and any(re.search(r"(?<!icd)(?<!\d)[1-8]$", normalise_name(name)) for name in billed)
    if is_wide_bill:
        return [_long_events(sample, column, kind, has_stays, is_alone=False) for column, kind in billed.items()]
    code = sample.fullest(sample.matching(names.CODE))
    has_results = any(_result_columns(sample).values())
    if _measurements(sample) and not (code and has_results) and _table_kind(sample) in (None, "vital", "lab"):
        return _wide_events(sample)
    if not code:
        return [_skeleton(sample)]
    if is_named_like(code, names.LOCAL_ID):
        code = sample.first(names.DESCRIPTION) or code
    # A sparse column of standard codes is still better than a full one of local names, as labels and cases need them.
    code = next((name for name in billed if sample.filled(name) and not has_results), code)
    return [_long_events(sample, code, _table_kind(sample) or billed.get(code), has_stays, is_alone=True)]


def draft_codes_of_stays(sample: Sample, stays: DraftSection) -> list[DraftSection]:
    """Draft a section for each column of diagnoses or procedures in a table of stays. Those say when each was known."""
    columns = {column: kind for column, kind in _billed_columns(sample).items() if _system(sample, column, kind)}
    sections = [_long_events(sample, column, kind, has_stays=True, is_alone=False) for column, kind in columns.items()]
    for section in sections if stays.doubts else ():
        section.doubts.append("These codes are known when their stay has ended, so they need its section.")
    return sections


def _table_kind(sample: Sample) -> str | None:
    """Return the kind of event that the table's name tells of, if it tells of just one."""
    kinds = [kind for kind, words in names.KIND_BY_TABLE.items() if sample.is_named(words)]
    return kinds[0] if len(kinds) == 1 else None


def _billed_columns(sample: Sample) -> dict[str, str]:
    """Map each column that is named as one of diagnoses or procedures to its kind."""
    return dict.fromkeys(sample.matching(names.DIAGNOSIS_CODE), "diagnosis") | dict.fromkeys(
        sample.matching(names.PROCEDURE_CODE), "procedure"
    )


def _section(sample: Sample) -> DraftSection:
    stay_id = stay_id_of(sample)
    return DraftSection("events", {**sample.place, "columns": {"stay_id": stay_id} if stay_id else {}})


def _result_columns(sample: Sample) -> dict[str, str | None]:
    number, value, words = (sample.first(role) for role in (names.NUMBER, names.VALUE, names.WORDED_VALUE))
    return {"numeric_value": number or value, "text_value": words or (value if number else None)}


def _long_events(sample: Sample, code: str, kind: str | None, has_stays: bool, *, is_alone: bool) -> DraftSection:
    """Draft a section for one column of codes. Only if it `is_alone` do the table's other columns describe it."""
    section = _section(sample)
    results = _result_columns(sample) if is_alone else {}
    has_results = any(results.values())
    system_column = _system_column(sample)
    system = None if system_column else _system(sample, code, kind)
    kind = kind or _KIND_BY_SYSTEM.get(system or "")
    is_charted = is_alone and sample.is_named(f"{names.PROBLEM_LIST}|{names.ORDERS}")
    if kind in _BILLED_KINDS and not is_charted:
        add_billing_times(section, sample, has_stays=has_stays, is_of_stays=holds_stays(sample))
    else:
        add_times(section, sample, is_result=has_results or kind == "lab")

    columns = {"code": code, "code_system": system_column, **results}
    if is_alone:
        columns["unit"] = sample.first(names.UNIT) if has_results else None
        columns["description"] = next((name for name in sample.matching(names.DESCRIPTION) if name != code), None)
    section.keys["columns"] |= {column: name for column, name in columns.items() if name}
    section.keys |= {"kind": kind, "code_system": system}
    if kind in _BILLED_KINDS and is_charted:
        section.keys["billed"] = False
    if not has_results:
        _doubt_bare_codes(section, sample)
    codes = sample.rows[code].drop_nulls()
    is_named_as_chart = _table_kind(sample) or sample.is_named(names.EVENTS)
    if is_alone and not is_named_as_chart and len(codes) >= _MIN_ROWS_OF_A_LIST and codes.n_unique() == 1:
        section.doubts.append("Its first rows all have one code, like a list of chosen patients.")
    kinds = sample.first(["kind"])
    if kinds and sample.filled(kinds) and not sample.holds(kinds, f"(?i)^({'|'.join(get_args(EventKind))})$"):
        section.doubts.append(f"{quoted(kinds)} would be read as the kind of event. Say what its values mean.")
        section.keys["values.kind"] = {GAP: "lab"}
    return section


def _doubt_bare_codes(section: DraftSection, sample: Sample) -> None:
    """Add the doubts about codes that have no results: which system they are of, and whether they are the chart's."""
    code, kind = section.keys["columns"]["code"], section.keys["kind"]
    codes = sample.rows[code].drop_nulls()
    names_its_system = "code_system" in section.keys["columns"] or sample.holds(code, cells.SYSTEM_PREFIX)
    has_system = names_its_system or section.keys["code_system"]
    if kind in (None, *_BILLED_KINDS) and not has_system and cells.has_icd_codes(codes):
        section.keys["code_system"] = GAP
        section.doubts.append(f"{quoted(code)} may hold ICD codes. Give its `code_system`, such as ICD9CM or ICD10CM.")
    elif not (kind or names_its_system or sample.is_named(names.EVENTS)):
        section.doubts.append(f"Nothing says what kind of fact {quoted(code)} is, or that it is from the chart.")


def holds_icd_codes(section: DraftSection, sample: Sample) -> bool:
    """Check whether a section of events has billed ICD codes."""
    columns = section.keys["columns"]
    if "code" not in columns or not section.keys.get("billed", True):
        return False
    codes = sample.rows[columns["code"]]
    system = pl.repeat(section.keys["code_system"], len(codes), dtype=pl.String, eager=True)
    systems = systems_of(codes, sample.rows[columns["code_system"]] if "code_system" in columns else system)
    return bool(systems.str.starts_with("ICD").any())


def _system_column(sample: Sample) -> str | None:
    """Return the column that names each row's code system. One such as DX_TYPE must show that it does."""
    if column := sample.first(names.CODE_SYSTEM):
        return column
    for column in sample.matching(names.POSSIBLE_CODE_SYSTEM):
        written = sample.rows[column].drop_nulls().unique()
        if systems_of(pl.repeat("", len(written), eager=True), written).is_in(STANDARD_SYSTEMS).any():
            return column
    return None


def _system(sample: Sample, code: str, kind: str | None) -> str | None:
    """Return the system that a column's name gives, or else that its codes show."""
    for pattern, system in names.SYSTEM_BY_COLUMN.items():
        if re.search(pattern, normalise_name(code)):
            return system
    if is_named_like(code, names.ANY_ID):
        return None  # local numbers can pass for ICD-9 codes
    by_shape = cells.system_by_shape(sample.rows[code])
    return by_shape or (cells.diagnosis_system(sample.rows[code]) if kind == "diagnosis" else None)


def _measurements(sample: Sample) -> dict[str, list[str]]:
    """Return, by kind, the columns that are named as a vital sign or a lab test, and hold measurements."""
    found = {
        kind: [name for name in sample.matching([pattern]) if _holds_measurements(sample, name)]
        for kind, pattern in {"vital": names.VITAL_SIGN, "lab": names.LAB_TEST}.items()
    }
    return {kind: columns for kind, columns in found.items() if columns}


def _holds_measurements(sample: Sample, column: str) -> bool:
    return sample.holds(column, cells.MEASUREMENT) or not sample.filled(column)


def _other_numbers(sample: Sample, taken: list[str]) -> list[str]:
    """List the columns of numbers that might be measurements, being no ids, codes, flags or times."""
    others = sample.matching([names.ANY_ID, names.OFFSET, *names.CODE, *names.ZIP, *names.LINE, r".*(code|cd)\d*"])
    excluded = {
        *taken,
        *others,
        *sample.dates,
        *sample.matching([*names.SUBJECT_ID, *names.SEX, *names.RACE, *names.AGE]),
    }
    numbers = [name for name in sample.columns if name not in excluded and sample.holds(name, cells.MEASUREMENT)]
    return [name for name in numbers if not sample.holds(name, cells.BOOLEAN)]


def _wide_events(sample: Sample) -> list[DraftSection]:
    """Draft a section for the vital signs and one for the labs, which take longer to be known."""
    measurements = _measurements(sample)
    sections = []
    for kind, columns in measurements.items():
        section = _section(sample)
        add_times(section, sample, is_result=True)
        section.keys |= {"kind": kind, "wide": columns}
        sections.append(section)
    if others := _other_numbers(sample, [name for columns in measurements.values() for name in columns]):
        sections[-1].remarks.append(
            f"Add to `wide` any of these that was measured at the row's time: {listed(others)}."
        )
    return sections


def _skeleton(sample: Sample) -> DraftSection:
    """Draft a section for a table in which neither codes nor measurements were recognised."""
    section = _section(sample)
    add_times(section, sample, is_result=True)
    results = {column: name for column, name in _result_columns(sample).items() if name}
    if not results and (numbers := _other_numbers(sample, [])):
        section.keys["wide"] = [GAP]
        section.doubts.append(f"Put in `wide` any of these that was measured at the row's time: {listed(numbers)}.")
    else:
        section.keys["columns"] |= {"code": GAP, **results}
        section.doubts.append("No column is known to say what each row is.")
    return section
