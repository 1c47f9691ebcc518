"""Parse numbers and booleans from text, allowing for decimal commas, thousands marks and bounds."""

import polars as pl

from forechart.reading.column import Column
from forechart.reading.conventions import Conventions

MAX_MAGNITUDE = 3e38  # the timeline holds single precision

# Captures the number in a cell such as "1,234.5", "<0.5" or "12 %".
_NUMBER = r"^(?:[<>]=?|[≤≥=~])? ?([-+]?[\d.,]*\d[\d.,]*(?:[eE][-+]?\d+)?) ?%?$"
# For each thousands mark, a number that uses it correctly: "1,234.5" and "1.234,5".
_GROUPED_BY = {",": r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$", ".": r"^[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$"}
_GROUPED_BY_SPACE_OR_APOSTROPHE = r"(\d)[\s'\u2019](\d{3})\b"
# The minus sign and full-width forms. NFKC would also turn a power's exponent into more digits.
_FULL_WIDTH_OFFSET = 0xFEE0
_ASCII_EQUIVALENTS = {"\u2212": "-"} | {chr(ord(char) + _FULL_WIDTH_OFFSET): char for char in "0123456789.,+-<>"}
_BOOLEANS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0", "1,0"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0", "0,0"], False),
}


def read_numbers(column: Column, conventions: Conventions) -> pl.Series:
    """Parse the cells as finite numbers, with null for any other cell. A bound such as "<0.5" is read as its limit."""
    if column.values.dtype.is_numeric() or column.values.dtype in (pl.Boolean, pl.Null):
        return _finite_or_null(column.values)
    decimal_mark = conventions.decimal or column.inferred_format.get("decimal")
    if column.values.dtype == pl.String and decimal_mark != ",":
        # The fast path: every cell is empty or already an ordinary number.
        numbers = column.values.cast(pl.Float64, strict=False)
        all_parsed = (numbers.is_not_null() | (column.values == "")).all()
        if all_parsed and not _dot_may_group_thousands(column):
            return _finite_or_null(numbers)

    text = column.text().str.replace_many(_ASCII_EQUIVALENTS).str.replace_all(_GROUPED_BY_SPACE_OR_APOSTROPHE, "$1$2")
    numerals = text.str.extract(_NUMBER)
    decimal_mark = decimal_mark or _infer_decimal_mark(numerals, column)
    numerals = _remove_thousands_marks(numerals, decimal_mark, column)
    return _finite_or_null(numerals.str.replace(decimal_mark, ".", literal=True).cast(pl.Float64, strict=False))


def _dot_may_group_thousands(column: Column) -> bool:
    """Check for a semicolon delimiter, which is usual where one thousand is written 1.000."""
    return column.inferred_format.get("delimiter") == ";"


def _infer_decimal_mark(numerals: pl.Series, column: Column) -> str:
    """Infer the decimal mark from a number in which it cannot be a thousands mark, and keep it for later batches."""
    for mark in ",.":
        is_last_mark = numerals.str.contains(rf"[{mark}]\d+(?:[eE].*)?$")
        could_group_thousands = numerals.str.contains(_GROUPED_BY[mark])
        if (is_last_mark & ~could_group_thousands).any():
            column.inferred_format["decimal"] = mark
            return mark
    ambiguous_mark = "[.,]" if _dot_may_group_thousands(column) else ","
    column.refuse(
        numerals.str.contains(rf"^[-+]?\d+{ambiguous_mark}\d{{3}}$"),
        "numbers like 1,234 could hold a decimal mark or a thousands mark",
        'Set decimal = "." or "," under [data].',
    )
    return "."


def _remove_thousands_marks(numerals: pl.Series, decimal_mark: str, column: Column) -> pl.Series:
    """Remove the marks that group thousands. Raise an InputError where one is used as a decimal mark."""
    thousands_mark = "." if decimal_mark == "," else ","
    is_grouped = numerals.str.contains(_GROUPED_BY[thousands_mark])
    column.refuse(
        numerals.str.contains(rf"^[-+]?\d*[{thousands_mark}]\d+$") & ~is_grouped,
        f"numbers have '{thousands_mark}' where '{decimal_mark}' is the decimal mark",
        "Use one decimal mark in a file, and check `decimal` under [data].",
    )
    ungrouped = numerals.str.replace_all(thousands_mark, "", literal=True)
    return ungrouped.zip_with(is_grouped.fill_null(False), numerals)


def _finite_or_null(values: pl.Series) -> pl.Series:
    """Cast to floats, with null for NaN and for anything too large to store."""
    number = pl.first().cast(pl.Float64)
    return values.to_frame().select(pl.when(number.abs() < MAX_MAGNITUDE).then(number)).to_series()


def read_booleans(column: Column) -> pl.Series:
    """Parse cells such as "yes", "F" or "1" as booleans. Raise an InputError for any other text."""
    text = column.text().str.to_lowercase()
    booleans = text.replace_strict(_BOOLEANS, default=None, return_dtype=pl.Boolean)
    column.refuse(text.is_not_null() & booleans.is_null(), "cells are neither true nor false", "Use true/false or 1/0.")
    return booleans
