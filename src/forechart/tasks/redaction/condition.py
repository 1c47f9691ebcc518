"""A condition file: who is eligible, which codes make a case, and which codes and sentences must be hidden."""

import re
from collections.abc import Mapping, Sequence
from importlib.resources import as_file, files
from pathlib import Path
from typing import Annotated, Literal

import polars as pl
from pydantic import AfterValidator

from forechart.codes.systems import ICD_SYSTEMS, STANDARD_SYSTEMS, normalise_codes, system_of, undotted
from forechart.errors import StudyError
from forechart.study.section import Section, read_toml, validated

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
_LAST_PART = _CODE.str.extract(r"([^/]*)$")  # of SYSTEM/value, the value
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


def _checked_expressions(patterns: tuple[str, ...]) -> tuple[str, ...]:
    """Check that Polars, which will run them, accepts these regular expressions."""
    for pattern in patterns:
        try:
            pl.Series([""]).str.contains(pattern)
        except pl.exceptions.PolarsError:
            raise ValueError(f"'{pattern}' is no regular expression (look-around is not supported).") from None
    return patterns


CodeSet = Annotated[dict[str, tuple[str, ...]], AfterValidator(_checked_codes)]
Expressions = Annotated[tuple[str, ...], AfterValidator(_checked_expressions)]


class Screen(Section):
    """A screening questionnaire for the condition, and the results that count as positive."""

    name: str
    codes: CodeSet
    names: Expressions = ()
    positive_from: float | None = None
    positive_answers: tuple[str, ...] = ()

    def is_result(self) -> pl.Expr:
        """Return whether an event is a result of this screen: its code is listed, or spells one of the `names`."""
        words = _LAST_PART.str.replace_all(r"[\W_]+", " ").str.strip_chars()
        has_name = [words.str.contains(f"(?i)^(?:{name})$") for name in self.names]
        return pl.any_horizontal(matches(self.codes), *has_name)

    def is_positive(self) -> pl.Expr:
        """Return whether an event is a result of this screen with a positive answer or a high enough score."""
        answers = [answer.lower() for answer in self.positive_answers]
        has_positive_answer = pl.col("text_value").str.to_lowercase().is_in(answers)
        has_positive_score = pl.col("numeric_value") >= pl.lit(self.positive_from, pl.Float32)
        return self.is_result() & (has_positive_answer | has_positive_score)


class NoteRules(Section):
    """The note types, sections and phrases that decide what is redacted from notes."""

    leave_out: tuple[str, ...] = ()
    reports: tuple[str, ...] = ()
    safe_sections: Expressions = ()
    reason_sections: Expressions = ()
    disclosures: Expressions = ()
    harmless: Expressions = ()


class Condition(Section):
    """The contents of a condition file."""

    name: str
    min_age: int | None = None
    max_age: int | None = None
    sexes: tuple[Literal["female", "male", "other"], ...] = ()
    case_codes: CodeSet = {}
    screens: tuple[Screen, ...] = ()
    hidden_codes: CodeSet = {}
    notes: NoteRules = NoteRules()
    groups: dict[str, Annotated[tuple[str, ...], AfterValidator(_checked_icd)]] = {}

    def is_eligible_age(self, age: pl.Expr) -> pl.Expr:
        old_enough = age >= (self.min_age or 0)
        return old_enough if self.max_age is None else old_enough & (age <= self.max_age)

    def is_case_code(self) -> pl.Expr:
        return matches(self.case_codes)

    def is_positive_screen(self) -> pl.Expr:
        """Return whether an event is a positive result of any of the screens."""
        return _any_of([screen.is_positive() for screen in self.screens])

    def is_hidden_code(self) -> pl.Expr:
        """Return whether an event must be hidden: a case code, one of `hidden_codes`, or any result of a screen."""
        screen_results = [screen.is_result() for screen in self.screens]
        return pl.any_horizontal(self.is_case_code(), matches(self.hidden_codes), *screen_results)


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
    return _any_of(tests)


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
    """Return whether the code is of this ICD system, or is local and looks so, and fits one of the patterns."""
    value = _LAST_PART.str.to_uppercase()
    looks_like_system = value.str.contains(_LOOKS_LIKE_ICD10 if system.startswith("ICD10") else _LOOKS_LIKE_ICD9)
    is_of_system = (system_of(_CODE) == system) | (_IS_LOCAL & looks_like_system)
    fits_a_pattern = pl.any_horizontal(_fits_icd_pattern(undotted(value), pattern) for pattern in patterns)
    return is_of_system & fits_a_pattern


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


def _any_of(tests: list[pl.Expr]) -> pl.Expr:
    """Return whether any test is true. The result is never null, and is false if there are no tests."""
    return pl.any_horizontal(pl.lit(False), *tests).fill_null(False)


def load_condition(name: str) -> Condition:
    """Load a bundled condition by its name, or the user's own by its path."""
    if name.endswith(".toml"):
        contents = read_toml(Path(name))
    else:
        bundled = files(__package__) / f"{name}.toml"
        if not name.isalnum() or not bundled.is_file():
            raise StudyError(f"No condition is named '{name}'.", 'Use "ipv", or the path of a .toml file.')
        with as_file(bundled) as path:
            contents = read_toml(path)
    return validated(Condition, contents, folder=Path(), source=name)
