"""Find the header of a table about which nothing is known, and tell it from a row of patient data."""

import re
from collections.abc import Iterable, Sequence

import polars as pl

from forechart.reading import ColumnSpec
from forechart.reading.column import BLANKS
from forechart.reading.headers import HeaderScore, normalise_name
from forechart.sources.drafting import cells, names

_KNOWN_NAME = re.compile(
    "|".join(
        (
            *(*names.SUBJECT_ID, *names.STAY_ID, *names.BIRTH, *names.ADMISSION, *names.DISCHARGE, *names.START),
            *(*names.KNOWN_AT, *names.TIME, *names.ENROLMENT, *names.CODE, *names.VALUE, *names.NUMBER, *names.TEXT),
            *(*names.SEX, *names.RACE, *names.ZIP, *names.UNIT, names.VITAL_SIGN, "id|split|predictiontime"),
        )
    )
)
_SUBJECT_ID = re.compile("|".join(names.SUBJECT_ID[:-1]))  # the last are plain words, which a cell could hold
_MAX_NAME_CHARACTERS = 100
_COMMON_CELLS = r"(male|female|true|false|yes|no|unknown|pending|positive|negative|declined|refused)$"
_LOOKS_LIKE_DATA = re.compile(rf"{cells.DATE}|{cells.NUMBER}|.*(\d{{5}}|\d[-/:]\d|\w@\w+\.)|{_COMMON_CELLS}")
_SNAKE_CASE = re.compile(r"[A-Za-z]+(_[A-Za-z]+)+")


class EveryColumn(ColumnSpec):
    """A spec that asks for all columns, and takes for the header the row with the most names that are known."""

    def __init__(self) -> None:
        super().__init__(required=[])

    def locate(self, header: Sequence[str], source: str) -> dict[str, int]:
        return {str(position): position for position in range(len(header))}

    def header_score(self, row: Iterable[str | None]) -> HeaderScore:
        filled = [cell.strip() for cell in row if cell and cell.strip()]
        plain = [cell for cell in filled if not _looks_like_data(cell)]
        known = sum(map(_is_known, plain))
        has_subject_id = any(map(_is_subject_id, plain))
        if len(plain) < len(filled) and not (has_subject_id and known > 1):
            return HeaderScore(0, 0)
        # One known word, or two among many, may be chance.
        is_telling = len(filled) > 1 and (has_subject_id or 2 * known >= max(len(filled), 4))
        return HeaderScore(known * is_telling, min(len(filled), 2))


def _is_known(name: str) -> bool:
    return bool(_KNOWN_NAME.fullmatch(normalise_name(name)))


def _is_subject_id(name: str) -> bool:
    return bool(_SUBJECT_ID.fullmatch(normalise_name(name)))


def _looks_like_data(cell: str) -> bool:
    return len(cell) > _MAX_NAME_CHARACTERS or cell in BLANKS or bool(_LOOKS_LIKE_DATA.match(cell))


def sure_names(rows: pl.DataFrame) -> list[str]:
    """Return the names of the columns that may be quoted, which are none unless their row is surely a header.

    A file may have no header, and its first row is then a patient's.
    """
    plain = [values for values in rows.iter_columns() if not _is_like_its_cells(values)]
    header = [values.name for values in plain]
    known = sum(map(_is_known, header))
    over_dates = sum(cells.mostly(values, cells.DATE) for values in plain)
    over_numbers = sum(cells.mostly(values, cells.NUMBER) for values in plain)
    if subject_id := next(filter(_is_subject_id, header), None):
        # Some names may be numbers, as in a table with a column per lab. A title such as "MRN,123" has its id next.
        following = rows.columns[rows.columns.index(subject_id) + 1 :][:1]
        is_sure = len(plain) == rows.width or (known > 1 and set(following) <= set(header))
    elif len(plain) < rows.width or rows.width < 2:
        is_sure = False
    elif over_dates or over_numbers:
        is_sure = known + 2 * over_dates + over_numbers > 1
    else:
        is_sure = all(_is_known(name) or _SNAKE_CASE.fullmatch(name) for name in header)
    return header if is_sure else []


def _is_like_its_cells(values: pl.Series) -> bool:
    """Check whether the top of a column is a number, a date or prose, or is like the cells below it."""
    name = values.name
    below = set(values.drop_nulls().to_list())
    if _looks_like_data(name) or name in below:
        return True
    if _is_known(name) or not any(map(str.isdigit, name)):
        return False
    return _shape(name) in map(_shape, below)


def _shape(cell: str) -> str:
    return re.sub(r"[^\W\d_]+", "a", re.sub(r"\d+", "0", cell[:_MAX_NAME_CHARACTERS]))
