"""A condition's lists of codes, and which of the data's codes they match."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated

import polars as pl
from pydantic import AfterValidator

from forechart.codes.systems import ICD_SYSTEMS, STANDARD_SYSTEMS, normalise_codes, system_of, undotted

# An ICD pattern, once its dots and spaces are removed. A "?" stands for any one character.
_ICD_PATTERN = re.compile(
    r"""
    (?P<low>[A-Z0-9]+) - (?P<high>[A-Z0-9]+)  # a range, such as S00-S09,
    (?P<tail>\?[A-Z0-9?]*)?                   # with any further characters that a code must have,
    | (?P<prefix>[A-Z0-9][A-Z0-9?]*)          # or a prefix, such as F41 or T74?1
    """,
    re.VERBOSE,
)
# What a code of a local system must look like to be taken for an ICD code.
_LOOKS_LIKE_ICD10 = r"^[A-Z]\d[\dA]\.?[0-9A-Z]{0,4}$"
_LOOKS_LIKE_ICD9 = r"^([EV]\d+\.?\d*|\d{3}\.\d+)$"  # a bare number needs its dot, or it could be any local id

_CODE = pl.col("code")
LAST_PART = _CODE.str.extract(r"([^/]*)$")  # of SYSTEM/value, the value
_IS_LOCAL = ~system_of(_CODE).is_in(STANDARD_SYSTEMS).fill_null(False)  # true also for a code with no system


def _parse_icd_pattern(written: str) -> re.Match[str]:
    """Split an ICD pattern into the groups of `_ICD_PATTERN`. A range's ends must be of one length and in order."""
    parsed = _ICD_PATTERN.fullmatch(re.sub(r"[.\s]", "", written.upper()))
    if parsed and parsed["prefix"]:
        return parsed
    if parsed and len(parsed["low"]) == len(parsed["high"]) and parsed["low"] <= parsed["high"]:
        return parsed
    raise ValueError(f"'{written}' is no ICD prefix or range. Write it like 'F41', 'T74.?1' or 'S00-S09'.")


def _checked_icd(patterns: tuple[str, ...]) -> tuple[str, ...]:
    for pattern in patterns:
        _parse_icd_pattern(pattern)
    return patterns


def _checked_codes(written: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    """Check the ICD patterns, and key all patterns by the standard name of their system."""
    codes: dict[str, tuple[str, ...]] = {}
    for system, patterns in zip(_normalise_systems(list(written)), written.values(), strict=True):
        if system in ICD_SYSTEMS:
            _checked_icd(patterns)
        codes[system] = codes.get(system, ()) + patterns
    return codes


def _normalise_systems(systems: list[str]) -> pl.Series:
    """Spell code systems as the readers do, by normalising a dummy code of each."""
    dummy_codes = pl.Series(["0"] * len(systems), dtype=pl.String)
    return normalise_codes(dummy_codes, pl.Series(systems, dtype=pl.String)).str.strip_suffix("/0")


CodeSet = Annotated[dict[str, tuple[str, ...]], AfterValidator(_checked_codes)]
IcdPatterns = Annotated[tuple[str, ...], AfterValidator(_checked_icd)]


def matches(codes: Mapping[str, Sequence[str]]) -> pl.Expr:
    """Return whether an event's `code` is in the set, which lists codes or ICD patterns per system.

    Under a local system, or none, a code counts if it looks like a listed one.
    """
    tests = []
    for system, listed in codes.items():
        if system not in ICD_SYSTEMS:
            tests.append(_matches_exactly(system, listed))
        elif listed:
            tests.append(_matches_icd(system, listed))
    return any_test(tests)


def could_match(codes: Mapping[str, Sequence[str]]) -> pl.Expr:
    """Return whether an event's `code` is of a system that the set lists, so that another such code might match."""
    systems = [system for system, listed in codes.items() if listed]
    return any_test([matches(codes), *map(_is_of_system, systems)])


def shortest_icd_pattern(codes: Mapping[str, Sequence[str]]) -> int:
    """Return how many characters an ICD code needs to match anything in the set."""
    patterns = [_parse_icd_pattern(pattern) for system in ICD_SYSTEMS for pattern in codes.get(system, ())]
    return min((len(one["prefix"] or one["low"] + (one["tail"] or "")) for one in patterns), default=0)


def example_codes(codes: Mapping[str, Sequence[str]]) -> list[str]:
    """Return one code for each entry of the set: the entry itself, or a code that fits its ICD pattern."""

    def fitting(pattern: str) -> str:
        parsed = _parse_icd_pattern(pattern)
        return (parsed["prefix"] or parsed["low"] + (parsed["tail"] or "")).replace("?", "1").ljust(3, "1")

    examples = []
    for system, listed in codes.items():
        if system in ICD_SYSTEMS:
            examples += normalise_codes(pl.Series(map(fitting, listed), dtype=pl.String), system).to_list()
        else:
            examples += [f"{system}/{value}" for value in listed]
    return examples


def _is_of_system(system: str) -> pl.Expr:
    """Return whether the code is of this system, or is local and looks like a code of this ICD system."""
    if system not in ICD_SYSTEMS:
        return system_of(_CODE) == system
    shape = _LOOKS_LIKE_ICD10 if system.startswith("ICD10") else _LOOKS_LIKE_ICD9
    return (system_of(_CODE) == system) | (_IS_LOCAL & LAST_PART.str.to_uppercase().str.contains(shape))


def _matches_exactly(system: str, values: Sequence[str]) -> pl.Expr:
    """Return whether the code is one of these values of a system other than ICD.

    If the system is a standard one, a local code also matches when any part between its slashes is one of the values.
    """
    is_listed = _CODE.is_in([f"{system}/{value}" for value in values])
    if system not in STANDARD_SYSTEMS:
        return is_listed
    has_listed_part = _CODE.str.split("/").list.eval(pl.element().is_in(values)).list.any()
    return is_listed | (_IS_LOCAL & has_listed_part)


def _matches_icd(system: str, patterns: Sequence[str]) -> pl.Expr:
    """Return whether the code is of this ICD system and fits one of the patterns."""
    value = undotted(LAST_PART.str.to_uppercase())
    return _is_of_system(system) & pl.any_horizontal(_fits_icd_pattern(value, pattern) for pattern in patterns)


def _fits_icd_pattern(undotted_code: pl.Expr, pattern: str) -> pl.Expr:
    """Return whether a code starts with the pattern's prefix, or starts within its range and goes on with its tail."""
    parsed = _parse_icd_pattern(pattern)
    if parsed["prefix"]:
        return undotted_code.str.contains("^" + _wildcards_to_regex(parsed["prefix"]))
    length = len(parsed["low"])
    is_in_range = undotted_code.str.slice(0, length).is_between(pl.lit(parsed["low"]), pl.lit(parsed["high"]))
    has_tail = undotted_code.str.contains("^" + _wildcards_to_regex("?" * length + (parsed["tail"] or "")))
    return is_in_range & has_tail


def _wildcards_to_regex(pattern: str) -> str:
    return pattern.replace("?", ".")


def any_test(tests: list[pl.Expr]) -> pl.Expr:
    """Return whether any test is true. The result is never null, and is false if there are no tests."""
    return pl.any_horizontal(pl.lit(False), *tests).fill_null(False)
