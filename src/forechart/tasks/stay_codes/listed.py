"""Turn the codes, categories or groups that a study lists into labels."""

from collections.abc import Sequence

import polars as pl

from forechart.codes.groups import UNDER, Groups
from forechart.codes.icd import billable_under, describe_categories
from forechart.codes.systems import ICD_DIAGNOSES, ICD_SYSTEMS, category_of, normalise_codes, system_of, undotted
from forechart.codes.validity import possible_systems
from forechart.errors import StudyError
from forechart.study.section import suggestion
from forechart.tasks.stay_codes.settings import StayCodesSettings

_MAX_SUGGESTED_GROUPS = 12


def listed_groups(names: Sequence[str], groups: Groups) -> list[str]:
    """Return the names of groups that a study lists, or raise a StudyError for one that its table lacks."""
    for name in names:
        if name not in groups.members:
            is_short = len(groups.members) <= _MAX_SUGGESTED_GROUPS
            hint = suggestion(name, list(groups.members)) if is_short else "Write it as the table does."
            raise StudyError(f"task.codes: '{name}' is no group of the table of groups.", hint)
    return list(dict.fromkeys(names))


def listed_codes(task: StayCodesSettings, billed: pl.Series) -> Groups:
    """Return each code that the study lists as a group of itself and all the codes under it."""
    keys = billed.unique().to_frame("code").select(undotted(pl.col("code"))).to_series()
    readings = {written: _readings(written.strip(), task.icd_version, keys) for written in task.codes or ()}
    versions = {_version(codes[0]) for codes in readings.values() if len(codes) == 1}
    labels = []
    for written, codes in readings.items():
        like_the_others = [code for code in codes if _version(code) in versions] or codes
        if len(like_the_others) > 1:
            _refuse_ambiguous(written.strip(), like_the_others)
        labels.append(like_the_others[0])
    if task.level == "category":
        _require_categories(labels)
    # A billable code keeps the data's own description.
    parents = [label for label in labels if billable_under(label)]
    return Groups(members={label: label + UNDER for label in labels}, descriptions=describe_categories(parents))


def _version(code: str) -> int:
    return 9 if code.startswith("ICD9") else 10


def _readings(written: str, version: int | None, keys: pl.Series) -> list[str]:
    """Return the normalised codes that a listed one may be: those that stays have, if there are any.

    `keys` are the data's codes without their dots.
    """
    with_system = normalise_codes(pl.Series([written]), None)
    if with_system.to_frame().select(system_of(pl.first()).is_in(ICD_SYSTEMS)).item():
        codes = with_system.to_list()
    else:
        codes = _bare_readings(written, keys)
    if not codes:
        raise StudyError(f"task.codes: '{written}' is no ICD code or category.", "Write it like 'I50' or '428.0'.")
    codes = [code for code in codes if version in (None, _version(code))]
    if not codes:
        raise StudyError(
            f"task.codes: '{written}' is not in ICD-{version}, which icd_version asks for.",
            "Remove the one or the other.",
        )
    in_data = [code for code in codes if keys.str.starts_with(code.replace(".", "")).any()]
    return in_data or [code for code in codes if code.startswith(ICD_DIAGNOSES)] or codes


def _bare_readings(written: str, keys: pl.Series) -> list[str]:
    """Return the codes that a value with no system may be. One that the data has counts, even if no list has it."""
    value, codes = written.upper(), []
    known = possible_systems(value)
    for system in ICD_SYSTEMS:
        code = normalise_codes(pl.Series([value]), system).item()
        is_billed = code.replace(".", "") in keys and ("." not in value or code.endswith(f"/{value}"))
        # Three digits with no dot are a category of diagnoses, such as 486, and not procedures under 48.6.
        is_unlikely = system == "ICD9PCS" and len(value) == len("486") and bool(billable_under(code))
        if is_billed or (system in known and not is_unlikely):
            codes.append(code)
    return codes


def _refuse_ambiguous(written: str, codes: Sequence[str]) -> None:
    is_one_version = len(set(map(_version, codes))) == 1
    problem = "is both a diagnosis and a procedure" if is_one_version else "is a code of both ICD-9 and ICD-10"
    choices = " or ".join(f"'{code}'" for code in codes)
    raise StudyError(f"task.codes: '{written}' {problem}.", f"Write it with its system, as {choices}.")


def _require_categories(labels: Sequence[str]) -> None:
    table = pl.DataFrame({"label": labels}).with_columns(category=category_of(pl.col("label")))
    for label, category in table.filter(pl.col("label") != pl.col("category")).iter_rows():
        raise StudyError(f"task.codes: '{label}' is no category.", f"Write '{category}', or remove `level`.")
