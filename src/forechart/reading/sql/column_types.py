"""Give the columns that a query computes with the types that it expects, without changing what any cell means.

DuckDB's own guess would turn the code 250.00 into 250. Text alone is no better: there '5.4' = 5 is true, and
'10/1/21' comes before '9/1/19'.
"""

import re
from dataclasses import dataclass, field
from datetime import datetime

import polars as pl

from forechart.errors import InputError
from forechart.reading.numbers import with_plain_digits
from forechart.reading.rows import Rows
from forechart.reading.sql.parsing import TEXT_IN_QUERY, WHOLE_NUMBER_IN_QUERY, QueryParts
from forechart.reading.subjects import WHOLE_NUMBER

# A column takes the first of these that fits all of its cells.
_TYPES = ("empty", "integer", "decimal", "date", "timestamp", "text")

_NULLS = ["", "NULL", "\\N"]
_NUMERAL = r"^[-+]?(0|[1-9]\d{0,14})?([.,]\d+)*([eE]-\d+)?$"  # with leading zeros, it is an id or a code
_FRACTION = r"^\s*-?\d*\.\d*[1-9]\d*\s*$"
_DECIMAL_COMMA, _DOTTED_THOUSANDS = r"^-?\d+,\d\d?$", r"^-?[1-9]\d{0,2}\.\d{3}$"
_NAME_OF_CODES = re.compile(r"icd|code|diag|dgns|dx|procedure|prcdr|cpt|drg|ndc|zip|(?<![a-z])(cd|proc)(?![a-z])")
_NAME_OF_IDS = re.compile(r"((?<![a-z])|pat|subject|patient|stay|person)(id|key|mrn)$")
_DATE = r"(?i)^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?([-/.]\d\d?[-/.]|[- ]?[a-z]{3,9}[- ]?)\d{2,4}|[a-z]{3,9} \d\d?, \d{4})"
# A timestamp would lose an offset, and would hide that a birth year had two digits.
_LOSSLESS_DATE = r"(?i)^[^:]*\b\d{4}\b[^:]*(:[\d:.]+( ?[ap]m)?)?$"
_DISTANT_PAST, _DISTANT_FUTURE = datetime(1900, 1, 1), datetime(9999, 12, 31)


@dataclass
class TypedColumn:
    """A column of a file, with the types that all of its cells have fitted so far."""

    name: str
    query: QueryParts
    fitting: list[str] = field(default_factory=lambda: list(_TYPES))
    has_fractions: bool = False
    has_dates: bool = False
    has_decimal_commas: bool = False
    has_dotted_thousands: bool = False

    @property
    def type(self) -> str:
        return self.fitting[0]

    @property
    def _key(self) -> str:
        return self.name.lower()

    def in_each_type(self, rows: Rows) -> dict[str, pl.Series]:
        """Return a batch of the column in each type that still fits it."""
        raw = rows.column(self.name).values
        raw = raw.cast(pl.String) if raw.dtype == pl.Null else raw
        forms = {"text": raw}
        if raw.dtype == pl.String:
            is_matched = (self._key, TEXT_IN_QUERY) in self.query.equated  # a note's line keeps its spaces
            forms["text"] = (raw.str.strip_chars() if is_matched else raw).replace(_NULLS, None)
            forms |= self._typed(rows, forms["text"])
        self.fitting = [kind for kind in self.fitting if kind in forms]
        return {kind: forms[kind] for kind in self.fitting}

    def _typed(self, rows: Rows, text: pl.Series) -> dict[str, pl.Series]:
        cells = rows.text(self.name)
        distinct = cells.drop_nulls().unique()
        is_computed = self._key in self.query.computed
        forms = {"empty": text} if text.is_null().all() else {}
        if distinct.is_empty() and not forms:  # "NA" alone may be sodium
            return {}
        holds_ids, holds_codes = _NAME_OF_IDS.search(self._key), _NAME_OF_CODES.search(self._key)
        self.has_fractions |= distinct.str.contains(_FRACTION).any()
        if not (holds_ids or holds_codes or rows.conventions.decimal):
            self.has_decimal_commas |= rows.origin.delimiter == ";" or distinct.str.contains(_DECIMAL_COMMA).any()
            self.has_dotted_thousands |= distinct.str.contains(_DOTTED_THOUSANDS).any()
        # Dates are always parsed, as the rows that a query keeps may not show the order of day and month.
        is_date = distinct.str.contains(_DATE)
        self.has_dates |= is_date.any() and not holds_codes
        if is_date.all() and (self._key in self.query.ordered or distinct.str.contains(_LOSSLESS_DATE).all()):
            forms |= self._as_times(rows)
        if not is_computed:
            return forms
        if (holds_ids or not holds_codes) and distinct.str.contains(WHOLE_NUMBER).all():
            forms["integer"] = cells.cast(pl.Int64)
        if not (holds_ids or holds_codes or is_date.any()) and with_plain_digits(distinct).str.contains(_NUMERAL).all():
            numbers = rows.numbers(self.name)
            forms |= {"decimal": numbers} if numbers.count() == cells.count() else {}
        return forms

    def _as_times(self, rows: Rows) -> dict[str, pl.Series]:
        try:
            times = rows.exact_times(self.name)
        except InputError:
            if self._key in self.query.ordered:
                raise
            return {}  # it stays text, and is refused if a section reads it
        is_future = rows.text(self.name).str.extract(r"(\d{4})").cast(pl.Int32) > _DISTANT_PAST.year
        placeholder = pl.when(is_future).then(_DISTANT_FUTURE).otherwise(_DISTANT_PAST)
        instants = pl.select(pl.when(times.is_placeholder).then(placeholder).otherwise(times.earliest)).to_series()
        is_date = times.latest != times.earliest
        forms = {"date": instants.dt.date()} if is_date.all() else {}
        if rows.conventions.midnight_is_a_date or not is_date.any():  # or else a date would be known from its midnight
            forms["timestamp"] = instants
        return forms


def refuse_misleading_comparisons(columns: list[TypedColumn], whole_numbers: set[str], label: str) -> None:
    """Raise an InputError where DuckDB would sort dates as text or round text, or a number is in doubt."""
    for column in columns:
        key, query = column.name.lower(), column.query
        if column.type != "text":
            continue
        if column.has_decimal_commas and column.has_dotted_thousands:  # the query may drop the rows that show it
            raise InputError(
                f"{label}: numbers like 1.250 in '{column.name}' could hold a decimal mark or a thousands mark.",
                'Set decimal = "." or "," under [data].',
            )
        if column.has_dates and key in query.ordered:
            raise InputError(
                f"{label}: the query compares '{column.name}' by size, but not all of its cells are dates of one kind.",
                "Mend those cells, or convert the column in the query, with TRY_CAST or try_strptime.",
            )
        if column.has_fractions and any(
            (key, other) in query.equated for other in {*whole_numbers, WHOLE_NUMBER_IN_QUERY}
        ):
            raise InputError(
                f"{label}: the query matches the text of '{column.name}' with whole numbers, so 250.4 would equal 250.",
                "Make both sides text, as in '250' or number::text, or both numbers, with TRY_CAST(... AS DOUBLE).",
            )
