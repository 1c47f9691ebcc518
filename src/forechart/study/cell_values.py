"""The keys that say what a mapped table's cells stand for: `values` and `missing`."""

import re
from collections.abc import Mapping
from datetime import date
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from forechart.study.mapping import MappedFiles
from forechart.study.section import suggestion

IGNORE = "ignore"
_BLANK_KEY = "(blank)"
_WHOLE_NUMBER_WITH_FRACTION = re.compile(r"(-?\d+)[.,]0+")


def value_key(written: str | None) -> str:
    """Return the form in which values are compared: in any case and spacing, and with 1.0 as 1."""
    key = " ".join((written or "").lower().split()) or _BLANK_KEY
    whole_number = _WHOLE_NUMBER_WITH_FRACTION.fullmatch(key)
    return whole_number[1] if whole_number else key


def _as_text(given: Any) -> Any:
    return str(given) if isinstance(given, int | float | date) else given


def _as_value_map(given: Any) -> Any:
    """Accept numbers as keys, and refuse keys that match the same cells but disagree."""
    if not isinstance(given, Mapping):
        return given
    meanings: dict[str, Any] = {}
    for written, meaning in given.items():
        if isinstance(meaning, Mapping):  # TOML reads 1.0 = "x" as a table named 1
            raise ValueError(f'a key that has a dot needs quotes, as in "{written}.{next(iter(meaning), 0)}" = "...".')
        if meanings.setdefault(value_key(str(written)), meaning) != meaning:
            raise ValueError(f"'{written}' is given two meanings. Case, spacing and a trailing .0 make no difference.")
    return {str(written): _as_text(meaning) for written, meaning in given.items()}


def _as_placeholders(given: Any) -> Any:
    """Accept one placeholder, a list of them, or such a list for each column."""
    if isinstance(given, Mapping):
        return {column: _as_placeholders(placeholders) for column, placeholders in given.items()}
    return [_as_text(placeholder) for placeholder in (given if isinstance(given, list | tuple) else [given])]


AsValueMap = BeforeValidator(_as_value_map)


class CodedFiles(MappedFiles):
    """A mapped table whose cells may be codes, or placeholders for no value."""

    # The columns that `values` may name, each with the meanings that it can have. An empty tuple allows any.
    CODED_COLUMNS: ClassVar[dict[str, tuple[str, ...]]] = {}

    values: dict[str, Annotated[dict[str, str], AsValueMap]] = Field(
        {},
        description='What the coded values of each column mean, as in `values.sex = { 1 = "female", 2 = "male" }`. '
        'The meaning `"ignore"` discards a value, and the key `"(blank)"` stands for an empty cell.',
    )
    missing: Annotated[tuple[str, ...] | dict[str, tuple[str, ...]], BeforeValidator(_as_placeholders)] = Field(
        (),
        description='The placeholders that the table writes where it has no value, such as `[-1, "Not done"]`. Those '
        "cells are read as empty, and are counted. To give each column its own list, write "
        "`{ ph = [-1], stay_id = [0] }`.",
    )

    @model_validator(mode="after")
    def _refuse_unknown_columns_and_meanings(self) -> Self:
        wide: tuple[str, ...] = getattr(self, "wide", ())
        coded_columns = self.CODED_COLUMNS | dict.fromkeys(wide, ())
        for column, meanings in self.values.items():
            if column not in coded_columns:
                raise ValueError(f"`values` does not apply to '{column}'. {suggestion(column, [*coded_columns])}")
            choices = [*coded_columns[column], IGNORE]
            for meaning in meanings.values():
                if not meaning.strip() or (coded_columns[column] and meaning.strip().lower() not in choices):
                    raise ValueError(f"values.{column}: '{meaning}' is no {column}. {suggestion(meaning, choices)}")
        for column in self.missing if isinstance(self.missing, dict) else ():
            if column not in (*self.COLUMNS, *wide):
                raise ValueError(f"missing: '{column}' is no column here. {suggestion(column, [*self.COLUMNS, *wide])}")
        return self

    def meanings(self, column: str) -> dict[str, str]:
        """Return what a column's values stand for, by their `value_key`."""
        has_fixed_meanings = bool(self.CODED_COLUMNS.get(column))
        meanings = {value_key(written): meaning.strip() for written, meaning in self.values.get(column, {}).items()}
        return {
            key: meaning.lower() if has_fixed_meanings or meaning.lower() == IGNORE else meaning
            for key, meaning in meanings.items()
        }

    def placeholders(self, column: str) -> tuple[str, ...]:
        """Return what stands for no value in a column. A plain list spares those in which any value can be real."""
        if isinstance(self.missing, dict):
            return self.missing.get(column, ())
        return () if self._can_be_any_value(column) else self.missing

    def _can_be_any_value(self, column: str) -> bool:
        return column.endswith("_id") or column in ("code", "line", "text")
