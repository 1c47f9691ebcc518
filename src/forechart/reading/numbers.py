"""Parse numbers, ages and booleans from text, allowing for decimal commas, thousands marks and bounds."""

import polars as pl

from forechart.reading.column import Column
from forechart.reading.conventions import Conventions
from forechart.reading.inference import Convention, files_with_commas, infer

MAX_MAGNITUDE = 3e38  # the timeline holds single precision

# Captures the number in a cell such as "1,234.5", "<0.5" or "12 %".
_NUMBER = r"^(?:[<>]=?|[≤≥=~])? ?([-+]?[\d.,]*\d[\d.,]*(?:[eE][-+]?\d+)?) ?%?$"
# For each thousands mark, a number that uses it correctly: "1,234.5" and "1.234,5".
_GROUPED_BY = {",": r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$", ".": r"^[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$"}
_THOUSANDS_MARKS = {".": ",", ",": "."}  # by decimal mark
_PLAIN_NUMBER = r"^(?:[<>]=?|[≤≥=~])? ?([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?) ?(?:%|\*|\(?(?:HH?|LL?)\)?)?$"
_GROUPED_BY_SPACE_OR_APOSTROPHE = r"(\d)[\s'\u2019](\d{3})\b(?:[\s'\u2019](\d{3})\b)?"
# The minus sign and full-width forms. NFKC would also turn a power's exponent into more digits.
_FULL_WIDTH_OFFSET = 0xFEE0
_ASCII_EQUIVALENTS = {"\u2212": "-"} | {chr(ord(char) + _FULL_WIDTH_OFFSET): char for char in "0123456789.,+-<>"}
BOOLEANS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0", "1,0"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0", "0,0"], False),
}
_AGE = (
    r"^(?<bound>[<>]=?|[≤≥]|over|under)? ?[\[(]?(?<years>[0-9]*\.?[0-9]+(?:e[-+]?[0-9]+)?)"
    r"(?: ?(?:[-\u2013]|to) ?(?<last>[0-9]+)(?<excluded>\))?\]?)?"
    r" ?\+? ?(?:y|yrs?|years?(?: old)?|yo)? ?(?:(?:or|and) (?:older|over|above))?$"
)
_MAX_AGE = 125
_DECIMAL_MARK = Convention(
    setting="decimal",
    name="decimal mark",
    choices={".": "decimal-point", ",": "decimal-comma"},
    cells="numbers",
    ambiguity="like 1,234 could hold a decimal mark or a thousands mark",
)


def read_numbers(column: Column, conventions: Conventions) -> pl.Series:
    """Parse the cells as finite numbers, with null for any other cell. A bound such as "<0.5" is read as its limit."""
    if column.values.dtype.is_numeric() or column.values.dtype in (pl.Boolean, pl.Null):
        return _finite_or_null(column.values)
    if (numbers := _ordinary_numbers(column, conventions)) is not None:
        return _finite_or_null(numbers)

    numerals = with_plain_digits(column.text()).str.extract(_NUMBER)
    if conventions.decimal:
        _refuse_other_mark(numerals, conventions.decimal, column)
        return _finite_or_null(_as_floats(numerals, conventions.decimal))
    has_decimal_comma = _infer_decimal_marks(numerals, column, conventions).eq_missing(",")
    numbers = _as_floats(numerals, ".")
    if has_decimal_comma.any():
        numbers = _as_floats(numerals, ",").zip_with(has_decimal_comma, numbers)
    return _finite_or_null(numbers)


def with_plain_digits(text: pl.Series) -> pl.Series:
    """Write digits and signs in ASCII, with no spaces or apostrophes between thousands."""
    in_ascii = text.str.replace_many(_ASCII_EQUIVALENTS)
    return in_ascii.str.replace_all(_GROUPED_BY_SPACE_OR_APOSTROPHE, "$1$2$3")


def numbers_in_text(texts: pl.Series) -> pl.Series:
    """Parse the free text that is a number or a bound, perhaps flagged H or L. Any other, like "7,8", is null."""
    if texts.null_count() == len(texts):
        return texts.cast(pl.Float64)
    numerals = texts.cast(pl.String).str.strip_chars().str.extract(_PLAIN_NUMBER)
    return _finite_or_null(numerals.cast(pl.Float64, strict=False))


def _ordinary_numbers(column: Column, conventions: Conventions) -> pl.Series | None:
    """Return the numbers if every cell is empty or can be cast as it stands. This is the fast path."""
    if column.values.dtype != pl.String or conventions.decimal == "," or _dot_may_group_thousands(column):
        return None
    numbers = column.values.cast(pl.Float64, strict=False)
    if not (numbers.is_not_null() | (column.values == "")).all():
        return None
    if conventions.decimal:
        return numbers
    if files_with_commas(column.origin.evidence):
        return None
    no_cell = pl.repeat(False, len(numbers), eager=True)
    infer(_DECIMAL_MARK, column, {".": numbers != numbers.floor()}, no_cell, conventions.ledger)
    return numbers


def _dot_may_group_thousands(column: Column) -> bool:
    """Check for a semicolon delimiter, which is usual where one thousand is written 1.000."""
    return column.origin.delimiter == ";"


def _shows_decimal_mark(numerals: pl.Series, mark: str) -> pl.Series:
    """Mark the numbers that can be read only with this decimal mark, such as 1.5 or 1,234,567 for the point."""
    ends_in_fraction = numerals.str.contains(rf"^[^{mark}]*[{mark}]\d+(?:[eE].*)?$")
    could_group_thousands = numerals.str.contains(_GROUPED_BY[mark])
    other = _THOUSANDS_MARKS[mark]
    is_well_formed = ~numerals.str.contains(other, literal=True) | numerals.str.contains(_GROUPED_BY[other])
    has_two_groups = numerals.str.count_matches(other, literal=True) > 1
    return is_well_formed & ((ends_in_fraction & ~could_group_thousands) | has_two_groups)


def _infer_decimal_marks(numerals: pl.Series, column: Column, conventions: Conventions) -> pl.Series:
    """Infer the decimal mark of each number's file. With no sign of a decimal comma, 1.234 has a decimal point."""
    votes = {mark: _shows_decimal_mark(numerals, mark) for mark in _THOUSANDS_MARKS}
    files = [*files_with_commas(column.origin.evidence), *column.file_numbers.filter(votes[","]).unique()]
    dot_is_ambiguous = column.file_numbers.is_in(files) | _dot_may_group_thousands(column)
    has_one_group = numerals.str.contains(r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$")
    ambiguous = has_one_group & (numerals.str.contains(",", literal=True) | dot_is_ambiguous)
    return infer(_DECIMAL_MARK, column, votes, ambiguous, conventions.ledger)


def _refuse_other_mark(numerals: pl.Series, decimal_mark: str, column: Column) -> None:
    other = _THOUSANDS_MARKS[decimal_mark]
    column.refuse(
        _shows_decimal_mark(numerals, other),
        f"numbers have '{other}' where '{decimal_mark}' is the decimal mark",
        "Use one decimal mark in a file, and check `decimal` under [data].",
    )


def _as_floats(numerals: pl.Series, decimal_mark: str) -> pl.Series:
    """Remove the marks that group thousands, and cast."""
    thousands_mark = _THOUSANDS_MARKS[decimal_mark]
    is_grouped = numerals.str.contains(_GROUPED_BY[thousands_mark]).fill_null(False)
    ungrouped = numerals.str.replace_all(thousands_mark, "", literal=True).zip_with(is_grouped, numerals)
    return ungrouped.str.replace(decimal_mark, ".", literal=True).cast(pl.Float64, strict=False)


def _finite_or_null(values: pl.Series) -> pl.Series:
    """Cast to floats, with null for NaN and for anything too large to store."""
    number = pl.first().cast(pl.Float64)
    return values.to_frame().select(pl.when(number.abs() < MAX_MAGNITUDE).then(number)).to_series()


def read_ages(column: Column) -> pl.Series:
    """Parse ages as years, each in the middle of what it could mean: 40 is 40.5, and 40-49 is 45.

    A bound is the nearest age within it, so "> 89" is read as 90 is. Any other cell is null, and is warned of.
    """
    text = with_plain_digits(column.text()).str.to_lowercase().str.replace(",", ".")
    years, last, bound = pl.col("years").cast(pl.Float64), pl.col("last").cast(pl.Float64), pl.col("bound")
    middle = (
        pl.when(last.is_not_null())
        .then((years + last + pl.col("excluded").is_null()) / 2)
        .when(years != years.floor())
        .then(years)
        .otherwise(
            years + 0.5 + bound.is_in([">", "over"]).fill_null(False) - bound.is_in(["<", "under"]).fill_null(False)
        )
    )
    parts = text.str.extract_groups(_AGE).struct.unnest()
    ages = parts.select(pl.when(middle.is_between(0, _MAX_AGE)).then(middle)).to_series()
    column.origin.account.warn(
        f"ages are no number of years up to {_MAX_AGE}, and are read as unknown",
        (text.is_not_null() & ages.is_null()).sum(),
        "Write them like 40, 0.5, 40-49 or > 89, and list any placeholder under `missing`.",
    )
    return ages


def read_booleans(column: Column) -> pl.Series:
    """Parse cells such as "yes", "F" or "1" as booleans. Raise an InputError for any other text."""
    text = column.text().str.to_lowercase()
    booleans = text.replace_strict(BOOLEANS, default=None, return_dtype=pl.Boolean)
    column.refuse(text.is_not_null() & booleans.is_null(), "cells are neither true nor false", "Use true/false or 1/0.")
    return booleans
