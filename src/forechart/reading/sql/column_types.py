"""Give a file's columns the types that a query expects, without changing what any cell means.

DuckDB's own guess would turn the code 250.00 into 250. Text alone is no better, as there '5.4' = 5 is true.
"""

import re
from datetime import datetime

import polars as pl

from forechart.errors import InputError
from forechart.reading.rows import Rows
from forechart.reading.subjects import WHOLE_NUMBER

# A column takes the first of these that fits all of its cells.
TYPES = ("empty", "integer", "decimal", "date", "timestamp", "as written")

_NULLS = ["", "NULL", "\\N"]
_DECIMAL = r"^-?((0|[1-9]\d{0,14})(\.\d+)?|\.\d+)([eE]-\d+)?$"  # with leading zeros, it is an id or a code
_NAME_OF_CODES = re.compile(r"icd|code|diag|dgns|dx|proc|prcdr|cpt|drg|ndc|zip|(?<![a-z])cd(?![a-z])", re.IGNORECASE)
_NAME_OF_IDS = re.compile(r"(id|num|key)$", re.IGNORECASE)
# A timestamp would lose an offset, and would hide that a birth year had two digits.
_DATE_WITH_CENTURY = r"(?i)^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?([-/.]\d\d?[-/.]|[- ]?[a-z]{3}[- ]?)\d{4})"
_WITHOUT_OFFSET = r"([ t:][\d:.]+( ?[ap]m)?)?$"
_DISTANT_PAST, _DISTANT_FUTURE = datetime(1900, 1, 1), datetime(9999, 12, 31)


def in_each_type(rows: Rows, name: str, *, is_text: bool) -> dict[str, pl.Series]:
    """Return a batch of a column in each of the `TYPES` that fits it. `is_text` spares trying the others."""
    raw = rows.column(name).values
    if raw.dtype != pl.String:
        return {"as written": raw}
    forms = {"as written": raw.replace(_NULLS, None)}
    if is_text:
        return forms
    if forms["as written"].is_null().all():
        forms["empty"] = forms["as written"]
    cells = rows.text(name)
    distinct = cells.drop_nulls().unique()
    if distinct.is_empty() and "empty" not in forms:  # "NA" alone may be sodium
        return forms
    holds_codes = _NAME_OF_CODES.search(name) and not _NAME_OF_IDS.search(name)
    if not holds_codes and distinct.str.contains(WHOLE_NUMBER).all():
        forms["integer"] = cells.cast(pl.Int64)
    if not holds_codes and distinct.str.contains(_DECIMAL).all():
        forms["decimal"] = cells.cast(pl.Float64)
    if distinct.str.contains(_DATE_WITH_CENTURY + _WITHOUT_OFFSET).all():
        forms |= _as_times(rows, name)
    return forms


def _as_times(rows: Rows, name: str) -> dict[str, pl.Series]:
    try:
        times = rows.exact_times(name)
    except InputError:  # it stays text, and is refused if a section reads it
        return {}
    is_future = rows.text(name).str.extract(r"(\d{4})").cast(pl.Int32) > _DISTANT_PAST.year
    placeholder = pl.when(is_future).then(_DISTANT_FUTURE).otherwise(_DISTANT_PAST)
    instants = pl.select(pl.when(times.is_placeholder).then(placeholder).otherwise(times.earliest)).to_series()
    is_date = times.latest != times.earliest
    forms = {"date": instants.dt.date()} if is_date.all() else {}
    if rows.conventions.midnight_is_a_date or not is_date.any():  # or else a date would be known from its midnight
        forms["timestamp"] = instants
    return forms
