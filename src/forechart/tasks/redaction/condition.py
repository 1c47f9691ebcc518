"""A condition file: who is eligible, which codes make a case, and which codes and sentences must be hidden."""

from collections.abc import Mapping
from importlib.resources import as_file, files
from pathlib import Path
from typing import Annotated, Any, Literal

import polars as pl
from pydantic import AfterValidator, Field, ValidationInfo

from forechart.errors import StudyError
from forechart.study.section import OneOrMore, Section, read_toml, validated
from forechart.tasks.redaction.code_sets import LAST_PART, CodeSet, IcdPatterns, any_test, matches

# A list adds to that of the file that is extended. These say who is eligible, so they replace it.
_REPLACED_LISTS = ("sexes",)
_SCORE_IN_TEXT = pl.col("text_value").str.extract(r"^\s*([0-9]{1,3})\s*(?:/|of|out of)\s*\d").cast(pl.Float32)  # 15/20


def _checked_expressions(patterns: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
    """Check that Polars, which will run them, accepts these regular expressions."""
    for pattern in patterns:
        if "\b" in pattern and info.context:  # only a file has a context; a saved model must open as it is
            raise ValueError("in double quotes, \\b is a backspace. Write a regular expression in 'single quotes'.")
        try:
            pl.Series([""]).str.contains(pattern)
        except pl.exceptions.PolarsError:
            raise ValueError(f"'{pattern}' is no regular expression (look-around is not supported).") from None
    return patterns


Expressions = Annotated[tuple[str, ...], AfterValidator(_checked_expressions)]


class Screen(Section):
    """A screening questionnaire for the condition, and the results that count as positive."""

    name: str
    codes: CodeSet = {}
    names: Expressions = ()
    positive_from: float | None = None
    positive_answers: tuple[str, ...] = ()

    def is_result(self) -> pl.Expr:
        """Return whether an event is a result of this screen: its code is listed, or it has one of the `names`."""
        spellings = [
            text.str.replace_all(r"[\W_]+", " ").str.strip_chars() for text in (LAST_PART, pl.col("description"))
        ]
        has_name = [words.str.contains(f"(?i)^(?:{name})$") for name in self.names for words in spellings]
        return any_test([matches(self.codes), *has_name])

    def is_positive(self) -> pl.Expr:
        """Return whether a result of this screen has a positive answer or a high enough score."""
        answers = [answer.lower() for answer in self.positive_answers]
        has_positive_answer = pl.col("text_value").str.to_lowercase().is_in(answers)
        has_positive_score = pl.coalesce("numeric_value", _SCORE_IN_TEXT) >= pl.lit(self.positive_from, pl.Float32)
        return has_positive_answer | has_positive_score


class NoteRules(Section):
    """The note types, sections and exact phrases that are redacted from notes."""

    leave_out: tuple[str, ...] = ()
    reports: tuple[str, ...] = ()
    safe_sections: Expressions = ()
    reason_sections: Expressions = ()
    disclosures: Expressions = ()
    harmless: Expressions = ()
    not_affirming: Expressions = ()


class Examples(Section):
    """The sentences that teach the disclosure classifier: bundled sets, and a site's own."""

    bundled: Annotated[tuple[Literal["ipv"], ...], OneOrMore] = ()
    affirms: tuple[str, ...] = ()
    mentions: tuple[str, ...] = ()
    harmless: tuple[str, ...] = ()


class Wording(Section):
    """What pages say about a score for the condition."""

    use: str = "A score is a prompt for a private, supportive conversation, and no diagnosis."
    danger: str = "It may harm the patient if the wrong person sees it."
    low_score: str = "A low score does not rule the condition out."
    controls: str = "Controls may include people who never disclosed it."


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
    examples: Examples = Field(Examples(), exclude=True)  # they may come from charts, so no model folder has them
    wording: Wording = Wording()
    groups: dict[str, IcdPatterns] = {}

    def is_eligible_age(self, age: pl.Expr) -> pl.Expr:
        old_enough = age >= (self.min_age or 0)
        return old_enough if self.max_age is None else old_enough & (age <= self.max_age)

    def is_case_code(self) -> pl.Expr:
        return matches(self.case_codes)

    def is_hidden_code(self) -> pl.Expr:
        """Return whether an event's code is a case code or one of `hidden_codes`."""
        return self.is_case_code() | matches(self.hidden_codes)

    def is_screen_result(self) -> pl.Expr:
        return any_test([screen.is_result() for screen in self.screens])

    def is_positive_screen(self) -> pl.Expr:
        return any_test([screen.is_result() & screen.is_positive() for screen in self.screens])


def load_condition(name: str) -> Condition:
    """Load a bundled condition by its name, or the user's own by its path."""
    return validated(Condition, _read_extended(name, ()), folder=Path(), source=name)


def _read_extended(name: str, extended_by: tuple[Path, ...]) -> dict[str, Any]:
    """Read a condition file on top of the one that it extends. `extended_by` has the files that led here."""
    if not name.endswith(".toml"):
        return _read_bundled(name)
    path = Path(name).resolve()
    if path in extended_by:
        raise StudyError(f"{name} extends itself.", 'End the chain with a file that has no `extend`, or with "ipv".')
    contents = read_toml(path)
    base = contents.pop("extend", None)
    if base is None:
        return contents
    if not isinstance(base, str):
        raise StudyError(f"{name}, extend: is not one name.", 'Give "ipv", or the path of a .toml file.')
    base = str(path.parent / base) if base.endswith(".toml") else base
    return _merged(_read_extended(base, (*extended_by, path)), contents)


def _read_bundled(name: str) -> dict[str, Any]:
    bundled = files(__package__) / f"{name}.toml"
    if not name.isalnum() or not bundled.is_file():
        raise StudyError(f"No condition is named '{name}'.", 'Use "ipv", or the path of a .toml file.')
    with as_file(bundled) as path:
        return read_toml(path)


def _merged(base: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Merge tables key by key, and join lists. Any other value replaces that of the base."""
    merged = dict(base)
    for key, value in own.items():
        inherited = base.get(key)
        if isinstance(inherited, dict) and isinstance(value, dict):
            merged[key] = _merged(inherited, value)
        elif isinstance(inherited, list) and isinstance(value, list) and key not in _REPLACED_LISTS:
            merged[key] = inherited + value
        else:
            merged[key] = value
    return merged
