"""A condition file: eligibility, case codes, give-aways and note rules."""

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

_PATTERN = re.compile(r"(?P<low>[A-Z0-9]+)-(?P<high>[A-Z0-9]+)(?P<tail>\?[A-Z0-9?]*)?|(?P<prefix>[A-Z0-9][A-Z0-9?]*)")


def _icd_pattern(written: str) -> re.Match[str]:
    found = _PATTERN.fullmatch(re.sub(r"[.\s]", "", written.upper()))
    if not found or (found["low"] and (len(found["low"]) != len(found["high"]) or found["low"] > found["high"])):
        raise ValueError(f"'{written}' is no ICD prefix or range. Write it like 'F41', 'T74.?1' or 'S00-S09'.")
    return found


def _checked_icd(patterns: tuple[str, ...]) -> tuple[str, ...]:
    for pattern in patterns:
        _icd_pattern(pattern)
    return patterns


def _checked_codes(given: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    systems = normalise_codes(pl.Series(["0"] * len(given), dtype=pl.String), pl.Series([*given], dtype=pl.String))
    codes: dict[str, tuple[str, ...]] = {}
    for system, patterns in zip(systems.str.strip_suffix("/0"), given.values(), strict=True):
        codes[system] = codes.get(system, ()) + (_checked_icd(patterns) if system in ICD_SYSTEMS else patterns)
    return codes


def _checked_expressions(patterns: tuple[str, ...]) -> tuple[str, ...]:
    for pattern in patterns:
        try:
            pl.Series([""]).str.contains(pattern)
        except pl.exceptions.PolarsError:
            raise ValueError(f"'{pattern}' is no regular expression (look-around is not supported).") from None
    return patterns


CodeSet = Annotated[dict[str, tuple[str, ...]], AfterValidator(_checked_codes)]
Expressions = Annotated[tuple[str, ...], AfterValidator(_checked_expressions)]


class Screen(Section):
    name: str
    codes: CodeSet
    names: Expressions = ()
    positive_from: float | None = None
    positive_answers: tuple[str, ...] = ()

    def is_result(self) -> pl.Expr:
        words = pl.col("code").str.extract(r"([^/]*)$").str.replace_all(r"[\W_]+", " ").str.strip_chars()
        return pl.any_horizontal(matches(self.codes), *(words.str.contains(f"(?i)^(?:{n})$") for n in self.names))


class NoteRules(Section):
    leave_out: tuple[str, ...] = ()
    reports: tuple[str, ...] = ()
    safe_sections: Expressions = ()
    reason_sections: Expressions = ()
    disclosures: Expressions = ()
    harmless: Expressions = ()


class Condition(Section):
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
        return old_enough & (age <= self.max_age) if self.max_age else old_enough

    def is_case_code(self) -> pl.Expr:
        return matches(self.case_codes)

    def is_positive_screen(self) -> pl.Expr:
        positives = [pl.lit(False)]
        for screen in self.screens:
            answered = pl.col("text_value").str.to_lowercase().is_in([a.lower() for a in screen.positive_answers])
            scored = pl.col("numeric_value") >= pl.lit(screen.positive_from, pl.Float32)
            positives.append(screen.is_result() & (answered | scored))
        return pl.any_horizontal(positives).fill_null(False)

    def is_hidden_code(self) -> pl.Expr:
        return pl.any_horizontal(self.is_case_code(), matches(self.hidden_codes), *map(Screen.is_result, self.screens))


def matches(codes: Mapping[str, Sequence[str]]) -> pl.Expr:
    """Whether `code` is in the set. Under a local system, or none, a code counts if it looks like a listed one."""
    code = pl.col("code")
    is_local = ~system_of(code).is_in(STANDARD_SYSTEMS).fill_null(False)
    value = code.str.extract(r"([^/]*)$").str.to_uppercase()
    tests = [pl.lit(False)]
    for system, patterns in codes.items():
        if system not in ICD_SYSTEMS:
            tests.append(code.is_in([f"{system}/{own}" for own in patterns]))
            if system in STANDARD_SYSTEMS:
                tests.append(is_local & code.str.split("/").list.eval(pl.element().is_in(patterns)).list.any())
        elif patterns:
            shape = r"^[A-Z]\d[\dA]\.?[0-9A-Z]{0,4}$" if system.startswith("ICD10") else r"^([EV]\d+\.?\d*|\d{3}\.\d+)$"
            is_of_system = (system_of(code) == system) | (is_local & value.str.contains(shape))
            tests.append(is_of_system & pl.any_horizontal(_icd_test(undotted(value), own) for own in patterns))
    return pl.any_horizontal(tests).fill_null(False)


def _icd_test(digits: pl.Expr, pattern: str) -> pl.Expr:
    found = _icd_pattern(pattern)
    if found["prefix"]:
        return digits.str.contains("^" + found["prefix"].replace("?", "."))
    length = len(found["low"])
    in_range = digits.str.slice(0, length).is_between(pl.lit(found["low"]), pl.lit(found["high"]))
    return in_range & digits.str.contains(f"^.{{{length}}}" + (found["tail"] or "").replace("?", "."))


def load_condition(name: str) -> Condition:
    """Load a bundled condition by its name, or the user's own by its path."""
    if name.endswith(".toml"):
        given = read_toml(Path(name))
    else:
        bundled = files(__package__) / f"{name}.toml"
        if not name.isalnum() or not bundled.is_file():
            raise StudyError(f"No condition is named '{name}'.", 'Use "ipv", or the path of a .toml file.')
        with as_file(bundled) as path:
            given = read_toml(path)
    return validated(Condition, given, folder=Path(), source=name)
