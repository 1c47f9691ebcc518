"""Find the ICD codes that cannot be right, and say what most likely happened to them."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from enum import Enum

from forechart.codes.icd import billable_values, sorted_values, system_and_value
from forechart.codes.systems import ICD_SYSTEMS

_SHAPES = {
    "ICD9CM": re.compile(r"\d{3,5}|V\d{2,4}|E\d{3,4}"),
    "ICD9PCS": re.compile(r"\d{2,4}"),
    "ICD10CM": re.compile(r"([A-Z]\d|QA)[0-9A-Z]{1,5}"),
    "ICD10PCS": re.compile(r"[0-9A-HJ-NP-Z]{3,7}"),
}
_CATEGORY_LENGTHS = {"ICD9CM": 3, "ICD9PCS": 2, "ICD10CM": 3, "ICD10PCS": 3}


class Fault(Enum):
    """What is wrong with a code, and what to do about it. A fault with no advice is only counted."""

    LOST_ZEROS = (
        "ICD-9 codes are not billable unless leading zeros are restored",
        "A spreadsheet or a column of numbers probably dropped them. Export the codes as text.",
    )
    OTHER_SYSTEM = (
        "ICD codes exist only in another ICD version, or only as the other of diagnosis and procedure",
        "Check the table's code system and kind.",
    )
    MALFORMED = (
        "ICD codes cannot exist",
        "They may be local codes, titles, or several codes run together. `forechart check` lists them.",
    )
    CUT_SHORT = ("ICD codes are categories that cannot be billed today: perhaps cut short, or subdivided since", "")
    UNLISTED = ("ICD codes are in no bundled list: perhaps retired, recent or of another country", "")

    def __init__(self, remark: str, advice: str) -> None:
        self.remark, self.advice = remark, advice


def _begins_a_code(value: str, system: str) -> bool:
    """Check whether a value is a billable code, or a category or subcategory above one."""
    values = sorted_values(system)
    following = values[min(bisect_left(values, value), len(values) - 1)]
    return len(value) >= _CATEGORY_LENGTHS[system] and following.startswith(value)


def fault_of(code: str) -> Fault | None:
    """Return what is wrong with a normalised ICD code, or None if it is billable."""
    system, value = system_and_value(code)
    if value in billable_values(system):
        return None
    is_numeric_icd9 = system.startswith("ICD9") and value.isdigit()
    if is_numeric_icd9 and any("0" * zeros + value in billable_values(system) for zeros in (1, 2)):
        return Fault.LOST_ZEROS
    is_well_formed = bool(_SHAPES[system].fullmatch(value))
    if is_well_formed and _begins_a_code(value, system):
        return Fault.CUT_SHORT
    if any(value in billable_values(other) for other in _SHAPES if other != system):
        return Fault.OTHER_SYSTEM
    if is_well_formed and _begins_a_code(value[: _CATEGORY_LENGTHS[system]], system):
        return Fault.UNLISTED
    return Fault.MALFORMED


def possible_systems(value: str, systems: Sequence[str] = ICD_SYSTEMS) -> list[str]:
    """Return those of the systems in which a value in capitals, with or without its dot, is a code or begins one.

    If no bundled list has it, as with a retired or recent code, return those that have its category.
    """
    bare, dot = value.replace(".", ""), value.find(".")
    shaped = [system for system in systems if _SHAPES[system].fullmatch(bare) and dot in (-1, _dot_of(bare, system))]
    listed = [system for system in shaped if _begins_a_code(bare, system)]
    return listed or [system for system in shaped if _begins_a_code(bare[: _dot_of(bare, system)], system)]


def _dot_of(value: str, system: str) -> int:
    """Return the length of a value's category. That of an ICD-9 external cause has three digits after its E."""
    return _CATEGORY_LENGTHS[system] + (system == "ICD9CM" and value.startswith("E"))


def could_be_icd(value: str) -> bool:
    """Check whether a value with no system is an ICD code, with or without its dot, or an ICD-10-CM category."""
    value = value.upper()
    bare = value.replace(".", "")
    dot = value.find(".")
    systems = {-1: list(_SHAPES), 2: ["ICD9PCS"], 3: ["ICD9CM", "ICD10CM"], 4: ["ICD9CM"] * value.startswith("E")}
    is_billable = any(bare in billable_values(system) for system in systems.get(dot, []))
    return is_billable or (dot in (-1, 3) and _begins_a_code(bare, "ICD10CM"))
