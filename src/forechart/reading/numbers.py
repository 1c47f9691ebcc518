"""Numbers and yes-or-no answers as people write them."""

import polars as pl

from forechart.reading.column import Column
from forechart.reading.conventions import Conventions

_NUMBER = r"^(?:[<>]=?|[≤≥=~])? ?([-+]?[\d.,]*\d[\d.,]*(?:[eE][-+]?\d+)?) ?%?$"
_GROUPED_BY = {",": r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$", ".": r"^[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$"}
# The minus sign and full-width forms. NFKC would also turn a power's exponent into more digits.
_LOOKALIKES = {"\u2212": "-"} | {chr(ord(plain) + 0xFEE0): plain for plain in "0123456789.,+-<>"}
_LARGEST = 3e38  # the timeline holds single precision
_ANSWERS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0", "1,0"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0", "0,0"], False),
}


def read_numbers(column: Column, conventions: Conventions) -> pl.Series:
    """Finite numbers, and null for other cells. A bound such as "<0.5" is read as its limit."""
    if column.values.dtype.is_numeric() or column.values.dtype in (pl.Boolean, pl.Null):
        return _finite(column.values)
    decimal = conventions.decimal or column.inferred_format.get("decimal")
    if column.values.dtype == pl.String and decimal != ",":
        plain = column.values.cast(pl.Float64, strict=False)
        if (plain.is_not_null() | (column.values == "")).all() and column.inferred_format.get("delimiter") != ";":
            return _finite(plain)

    text = column.text().str.replace_many(_LOOKALIKES).str.replace_all(r"(\d)[\s'\u2019](\d{3})\b", "$1$2")
    digits = text.str.extract(_NUMBER)
    decimal = decimal or _decimal_mark(digits, column)
    grouping = "." if decimal == "," else ","
    column.refuse(
        digits.str.contains(rf"^[-+]?\d*[{grouping}]\d+$") & ~digits.str.contains(_GROUPED_BY[grouping]),
        f"numbers have '{grouping}' where '{decimal}' is the decimal mark",
        "Use one decimal mark in a file, and check `decimal` under [data].",
    )
    ungrouped = digits.str.replace_all(grouping, "", literal=True)
    kept = ungrouped.zip_with(digits.str.contains(_GROUPED_BY[grouping]).fill_null(False), digits)
    return _finite(kept.str.replace(decimal, ".", literal=True).cast(pl.Float64, strict=False))


def _decimal_mark(digits: pl.Series, column: Column) -> str:
    for mark in ",.":
        if (digits.str.contains(rf"[{mark}]\d+(?:[eE].*)?$") & ~digits.str.contains(_GROUPED_BY[mark])).any():
            column.inferred_format["decimal"] = mark
            return mark
    # Where semicolons part the cells, a dot may group thousands.
    marks = "[.,]" if column.inferred_format.get("delimiter") == ";" else ","
    column.refuse(
        digits.str.contains(rf"^[-+]?\d+{marks}\d{{3}}$"),
        "numbers like 1,234 could hold a decimal mark or a thousands mark",
        'Set decimal = "." or "," under [data].',
    )
    return "."


def _finite(values: pl.Series) -> pl.Series:
    number = pl.first().cast(pl.Float64)
    return values.to_frame().select(pl.when(number.abs() < _LARGEST).then(number)).to_series()


def read_answers(column: Column) -> pl.Series:
    text = column.text().str.to_lowercase()
    answers = text.replace_strict(_ANSWERS, default=None, return_dtype=pl.Boolean)
    column.refuse(text.is_not_null() & answers.is_null(), "cells are neither true nor false", "Use true/false or 1/0.")
    return answers
