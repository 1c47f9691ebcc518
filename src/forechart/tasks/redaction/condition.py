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
from forechart.timeline.schema import IS_UPPER_LIMIT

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

    name: str = Field(description="The questionnaire's name, for your own reference.")
    codes: CodeSet = Field({}, description="The questionnaire's codes, by code system.")
    names: Expressions = Field(
        (),
        description="Regular expressions for the questionnaire's code or description. An expression must match the "
        "whole text, in any case, with punctuation read as spaces.",
    )
    positive_from: float | None = Field(None, description="The lowest score that counts as positive.")
    positive_answers: tuple[str, ...] = Field((), description="The worded results that count as positive, in any case.")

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
        return has_positive_answer | (has_positive_score & ~IS_UPPER_LIMIT)


class NoteRules(Section):
    """The note types, sections and exact phrases that are redacted from notes."""

    leave_out: tuple[str, ...] = Field(
        (),
        description="The note types that are left out whole, each given by a part of its name. A part of up to three "
        "letters must match a whole word.",
    )
    reports: tuple[str, ...] = Field(
        (), description="The note types of which only the `safe_sections` are kept, such as radiology reports."
    )
    safe_sections: Expressions = Field(
        (), description="Regular expressions for the headers of the sections that are kept in those `reports`."
    )
    reason_sections: Expressions = Field(
        (),
        description="Regular expressions for the headers of the sections that are removed from every note, such as "
        "the reason for an exam.",
    )
    disclosures: Expressions = Field(
        (),
        description="Regular expressions for exact phrases. A sentence or an event that matches is removed, whatever "
        "the classifier says.",
    )
    harmless: Expressions = Field(
        (),
        description="Regular expressions for phrases that only resemble a disclosure. The classifier and "
        "`disclosures` both skip these phrases.",
    )
    not_affirming: Expressions = Field(
        (),
        description="Regular expressions for text that never counts as a sign of the condition, such as advice or a "
        "blank form.",
    )


class Examples(Section):
    """The sentences that teach the disclosure classifier: bundled sets, and a site's own."""

    bundled: Annotated[tuple[Literal["ipv"], ...], OneOrMore] = Field(
        (), description="The bundled sets of examples to train on."
    )
    affirms: tuple[str, ...] = Field(
        (),
        description="Examples which say that the patient has the condition, as sentences or as rows written like "
        '`"NAME: answer"`. Text like this is removed, and counts as a sign.',
    )
    mentions: tuple[str, ...] = Field(
        (),
        description="Examples that are about the condition but do not affirm it, such as a denial, a question or a "
        "referral. Text like this is removed, but is not a sign.",
    )
    harmless: tuple[str, ...] = Field(
        (),
        description="Examples that resemble a disclosure but are unrelated to the condition. Text like this is kept.",
    )


class Wording(Section):
    """What pages say about a score for the condition."""

    use: str = Field(
        "A score is a prompt to assess the patient, and is not a diagnosis.",
        description="The sentence that says what a score is for.",
    )
    danger: str = Field(
        "It may harm the patient if the wrong person sees it.",
        description="The sentence that says why a score must stay private.",
    )
    low_score: str = Field(
        "A low score does not rule the condition out.",
        description="The sentence that warns against relying on a low score.",
    )
    next_step: str = Field(
        "Ask the patient about it, and follow your own guidance.",
        description="What the patient page tells a clinician to do when a score reaches the threshold.",
    )
    statement: str = Field(
        "a report",
        description='What the patient page calls a sentence that affirms the condition, such as "a disclosure".',
    )
    controls: str = Field(
        "Controls may include people in whom it was never recorded.",
        description="The report's caveat about who the controls are.",
    )


class Condition(Section):
    """The contents of a condition file."""

    name: str = Field(description="The condition's name, which pages show and which is the label in predictions.")
    min_age: int | None = Field(
        None,
        description="The youngest eligible age, in years. A model gives no score for a patient who is not eligible.",
    )
    max_age: int | None = Field(None, description="The oldest eligible age, in years.")
    sexes: tuple[Literal["female", "male", "other"], ...] = Field(
        (), description="The eligible sexes. By default, every sex is eligible."
    )
    case_codes: CodeSet = Field(
        {},
        description="The codes that make a subject a case, by code system. These codes are also hidden from the "
        "models.",
    )
    screens: tuple[Screen, ...] = Field(
        (), description="The screening questionnaires that have a rule of their own, each in a `[[screens]]` section."
    )
    hidden_codes: CodeSet = Field({}, description="Further codes to hide from the models, by code system.")
    notes: NoteRules = Field(
        NoteRules(), description="The note types, sections and exact phrases that are removed from notes."
    )
    # The examples may come from charts, so no model folder has them.
    examples: Examples = Field(
        Examples(), exclude=True, description="The sentences from which the disclosure classifier is trained."
    )
    wording: Wording = Field(Wording(), description="What the pages say about a score for the condition.")
    groups: dict[str, IcdPatterns] = Field(
        {}, description="Named groups of ICD-10-CM codes that always become features, however rare they are."
    )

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
