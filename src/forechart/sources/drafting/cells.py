"""Tell what a column holds from the shapes of its first cells. No cell is ever passed on."""

import re
from collections import Counter

import polars as pl

from forechart.codes.systems import SNOMED_SHAPE
from forechart.codes.validity import could_be_icd
from forechart.reading.column import MISSING

MOST = 0.9  # of a column's filled cells, so that a few slips decide nothing

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = (
    rf"(?i)^([a-z]+,? )?(\d{{4}}[-/. ](\d\d?|{_MONTH})[-/. ]\d\d?|\d\d?[-/.] ?\d\d?[-/.] ?\d{{2,4}}|"
    r"(1[89]|2[0-3])\d\d(0[1-9]|1[0-2])[0-3]\d|"
    rf"\d\d?(st|nd|rd|th)?[-/. ]*{_MONTH}[-/., ]*\d{{2,4}}|{_MONTH}[-/. ]+\d\d?(st|nd|rd|th)?[-/, ]+\d{{2,4}})"
    r"([t ,:_].*)?$"
)
NUMBER = r"^[<>]?=? ?[-+]?[\d.,]*\d(e[-+]?\d+)?$"
MEASUREMENT = rf"{NUMBER}|^\d+ ?/ ?\d+$"
YEAR = r"^(1[89]|2[0-3])\d\d$"
BOOLEAN = r"(?i)^([01](\.0)?|true|false|t|f|yes|no|y|n)$"
SYSTEM_PREFIX = r"^[A-Za-z][\w-]+:\S"

_LOINC = r"^\d{3,6}-\d$"
_ONLY_ICD10 = re.compile(r"[A-DF-UW-Z]\d|E\d\d\.", re.IGNORECASE)
_ONLY_ICD9 = re.compile(r"\d{3}")
_VERHOEFF_PERMUTATION = (1, 5, 7, 6, 2, 8, 3, 0, 9, 4)


def as_text(position: int, dtype: pl.DataType) -> pl.Expr:
    """Return a column's cells as stripped text, with null for those that are missing or that no reader could use."""
    if dtype.is_nested() or dtype in (pl.Binary, pl.Object, pl.Duration):
        return pl.repeat(None, pl.len(), dtype=pl.String)
    text = pl.nth(position).cast(pl.String).str.strip_chars()
    if dtype.is_float():
        text = text.str.strip_suffix(".0")
    return pl.when(~text.is_in(MISSING)).then(text)


def mostly(values: pl.Series, shape: str) -> bool:
    """Check whether the column has filled cells, and nearly all of them have this shape.

    Python keeps a compiled pattern, and polars does not, which matters in a table with thousands of columns.
    """
    counts, pattern = Counter(values.drop_nulls().to_list()), re.compile(shape)
    return (
        bool(counts) and sum(count for cell, count in counts.items() if pattern.search(cell)) >= MOST * counts.total()
    )


def diagnosis_system(values: pl.Series) -> str | None:
    """Return the ICD version of a column of diagnoses, if its codes are valid and can be of only one."""
    codes = _icd_codes(values)
    has_icd10, has_icd9 = (any(map(shape.match, codes)) for shape in (_ONLY_ICD10, _ONLY_ICD9))
    if has_icd10 == has_icd9:
        return None
    return "ICD10CM" if has_icd10 else "ICD9CM"


def _icd_codes(values: pl.Series) -> list[str]:
    """Return the first code of each distinct cell, if nearly all of them are ICD codes."""
    codes = values.drop_nulls().str.extract(r"^([^\s,;|]+)").drop_nulls().unique().to_list()
    return codes if sum(map(could_be_icd, codes)) >= MOST * len(codes) else []


def has_icd_codes(values: pl.Series) -> bool:
    """Check whether any cell begins with an ICD code. The reader refuses those where their system is not given."""
    return any(map(could_be_icd, values.drop_nulls().str.extract(r"^([^\s,;|]+)").drop_nulls().unique()))


def system_by_shape(values: pl.Series) -> str | None:
    """Recognise LOINC and SNOMED, whose codes have a shape of their own."""
    if mostly(values, _LOINC):
        return "LOINC"
    distinct = values.drop_nulls().unique()
    if mostly(distinct, SNOMED_SHAPE):
        concepts = distinct.filter(distinct.str.contains(SNOMED_SHAPE))
        return "SNOMED" if all(map(_has_verhoeff_check_digit, concepts)) else None
    return None


def _has_verhoeff_check_digit(digits: str) -> bool:
    """Check a number's last digit by Verhoeff's scheme, which multiplies the symmetries of a pentagon."""
    product = 0
    for position, digit in enumerate(map(int, reversed(digits))):
        for _ in range(position % 8):
            digit = _VERHOEFF_PERMUTATION[digit]
        rotation = (product + digit if product < 5 else product - digit) % 5
        is_reflection = (product >= 5) != (digit >= 5)
        product = rotation + 5 * is_reflection
    return product == 0
