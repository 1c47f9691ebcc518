"""Apply a mapped table's `missing` and `values` to its rows."""

from dataclasses import replace

import polars as pl

from forechart.reading import Rows
from forechart.reading.column import BLANKS
from forechart.reading.numbers import with_plain_digits
from forechart.study.cell_values import IGNORE, CodedFiles, value_key
from forechart.timeline import TableAccount

_DATE_COLUMNS = ("time", "known_at", "start", "end", "birth_date", "age_at", "death_time", "follow_up_end")
_MIDNIGHT = r"[ t]00:00(:00(\.0+)?)?$"
_WORD = r"\p{L}{4}"  # shorter runs of letters, as in "W" or "UNK", are codes
# A row cannot do without one of these, so "ignore" drops it. In any other column it empties the cell.
_DEFINING_COLUMNS = ("status", "note_type", "code", "code_system", "kind", "text_value")
# Their readers stop at a value that they do not know.
_SELF_CHECKING_COLUMNS = ("sex", "kind")
_DEATH_FLAGS = ("died", "deceased")  # a code that their mapping lacks means no death
# The other coded columns can hold any number of values, and patients' own words. So they are never listed.
_LISTED_COLUMNS = (*_SELF_CHECKING_COLUMNS, "race", "ethnicity", "site", "status", "note_type", "code_system")

IGNORED_ROW = "a value that the study ignores"


def decode(rows: Rows, mapping: CodedFiles) -> Rows:
    """Return the rows with no placeholders and with each coded value's meaning. Ignored rows are dropped."""
    rows, is_ignored = decode_keeping_ignored(rows, mapping)
    return rows.drop(is_ignored, IGNORED_ROW)


def decode_keeping_ignored(rows: Rows, mapping: CodedFiles) -> tuple[Rows, pl.Series]:
    """Return the decoded rows, and which of them the study ignores."""
    for column in rows.headers:
        if placeholders := mapping.placeholders(column):
            rows = _without_placeholders(rows, column, placeholders)
    is_ignored = pl.repeat(False, rows.frame.height, eager=True)
    for column in mapping.values:
        if column == "stay_type" or not rows.has(column):  # `VisitClasses` needs a stay's class as it was written
            continue
        rows, has_ignored_value = _with_meanings(rows, column, mapping.meanings(column))
        if column in _DEFINING_COLUMNS:
            is_ignored |= has_ignored_value
        else:
            rows.account.remark(f"cells of {column} have {IGNORED_ROW}: read as empty", has_ignored_value.sum())
    return rows, is_ignored


def _without_placeholders(rows: Rows, column: str, placeholders: tuple[str, ...]) -> Rows:
    """Empty and count the cells that equal a placeholder, as text, as a number or as a date."""

    def as_text(cells: pl.Series) -> pl.Series:
        return with_plain_digits(cells).str.strip_chars().str.to_lowercase().str.replace(_MIDNIGHT, "")

    cells, listed = as_text(rows.column(column).values.cast(pl.String)), as_text(pl.Series(placeholders))
    numbers = _as_numbers(cells, rows.conventions.decimal)
    listed_numbers = listed.cast(pl.Float64, strict=False).drop_nulls()
    is_placeholder = (cells.is_in(listed.implode()) | numbers.is_in(listed_numbers.implode())).fill_null(False)
    days = listed.str.to_date("%Y-%m-%d", strict=False).drop_nulls()
    if len(days) and column in _DATE_COLUMNS and not rows.offset_unit:  # however the file writes that date
        emptied = rows.without_placeholders(column, is_placeholder)
        quietly = replace(emptied, origin=replace(rows.origin, account=TableAccount()))
        times = quietly.births(column) if column == "birth_date" else quietly.exact_times(column).earliest
        is_placeholder |= times.dt.date().is_in(days.implode()).fill_null(False)
    rows.account.remark(f"cells of {column} are listed under `missing`: read as empty", is_placeholder.sum())
    return rows.without_placeholders(column, is_placeholder)


def _as_numbers(cells: pl.Series, decimal_mark: str | None) -> pl.Series:
    """Parse the cells that are plain numbers. Unlike `read_numbers`, this takes any column, and "<1" is not 1."""
    thousands_mark = "." if decimal_mark == "," else ","
    is_grouped = cells.str.contains(rf"^-?\d{{1,3}}([{thousands_mark}]\d{{3}})+([.,]\d+)?$").fill_null(False)
    ungrouped = cells.str.replace_all(thousands_mark, "", literal=True).zip_with(is_grouped, cells)
    return ungrouped.str.replace(",", ".").cast(pl.Float64, strict=False)


def _with_meanings(rows: Rows, column: str, meanings: dict[str, str]) -> tuple[Rows, pl.Series]:
    """Replace a column's values by their meanings, and count that. Also return the cells that were ignored."""
    written = rows.column(column).text(BLANKS)
    distinct = written.drop_nulls().unique()
    found = pl.Series([meanings.get(value_key(value)) for value in distinct], dtype=pl.String)
    meaning = written.replace_strict(distinct, found, default=None, return_dtype=pl.String)
    is_empty = rows.text(column).is_null()
    meaning = pl.select(pl.coalesce(meaning, pl.when(is_empty).then(pl.lit(meanings.get(value_key(None)))))).to_series()
    meaning = meaning.cast(pl.String)

    is_a_meaning = written.str.to_lowercase().is_in([value.lower() for value in meanings.values()])
    is_lacking = meaning.is_null() & ~is_empty & ~is_a_meaning
    if column in _LISTED_COLUMNS:
        read_as = pl.select(pl.when(is_lacking).then(pl.lit("as it is written")).otherwise(meaning)).to_series()
        rows.conventions.ledger.count_mappings(f"values.{column}", written, read_as)
    if column not in (*_SELF_CHECKING_COLUMNS, *_DEATH_FLAGS):
        _count_lacking(rows, column, written.filter(is_lacking))

    is_ignored = meaning.eq_missing(IGNORE)
    decoded = pl.select(pl.when(~is_ignored).then(meaning.fill_null(written))).to_series()
    return rows.with_cells(column, decoded), is_ignored


def _count_lacking(rows: Rows, column: str, values: pl.Series) -> None:
    """Count the values that the mapping lacks, and warn of those that do not speak for themselves."""
    codes = int((~values.str.contains(_WORD)).sum()) if column in _LISTED_COLUMNS else 0
    rows.account.warn(
        f"cells of {column} have a code that values.{column} lacks, and are read as they are written",
        codes,
        f'`forechart check` lists them. Give each its meaning, or "{IGNORE}".',
    )
    rows.account.remark(f"cells of {column} are not in values.{column}: read as they are written", len(values) - codes)
