"""The patients who have opted out. Where the list leaves any doubt, a patient is treated as being on it."""

import codecs
import csv
import io
import logging
import re
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from forechart.errors import InputError
from forechart.pipeline.exclusions import ids_of_cells, near_matches
from forechart.reading.column import MISSING
from forechart.reading.headers import HEADER_SEARCH_ROWS, normalise_name

OPTED_OUT = "the patient has opted out"
UNTRUSTED_LIST = "the list of opt-outs cannot be trusted"

_ID_HEADERS = ("patientfhirid", "fhirid", "patientid", "subjectid", "patient", "id")  # the likeliest first
_OTHER_HEADER = re.compile(r"(?!.*\d).*(mrn|record|number|account|name|birth|dob|date).*")
_FHIR_ID = r"^[A-Za-z0-9.-]+$"
_COMMENT = re.compile(r"(^|[ \t])#[ \t].*", re.MULTILINE)
_RECORD_NUMBER = r"^([A-Za-z]{0,4}-?)\d{3,}$"  # its prefix is captured
_GROUPED_NUMBER = re.compile(r"\d{1,3}(,\d{3})+")
_SETTLING_SECONDS = 0.2
_RETAINED_SECONDS = 86_400
_MIN_IDS_FOR_LENGTH = 3
_FORMAT = "Give one FHIR Patient id a line, or a table with a column patient_id."


class OptOuts:
    """A file of opt-outs, which is read for every call, so that a new one acts at once. Any thread may call it.

    A file that was cut short at the end of a line looks whole. So when the list shrinks, the ids that left it still
    count for a day. An empty file is what a failed export leaves, so it never replaces a list.
    """

    def __init__(self, path: Path, *, had_opt_outs: bool = False) -> None:
        """Read the file, and raise an InputError if it cannot be trusted, or is empty though it `had_opt_outs`."""
        self._path = path
        self._lock = threading.Lock()
        self._content: bytes | None = None
        self._in_file = self._ids = pl.Series(dtype=pl.String)
        self._removed: list[tuple[float, pl.Series]] = []  # each with the time until which it counts
        self._prefixes: set[str | None] = set()
        self._refresh()
        if had_opt_outs and self._is_blank(self._content or b""):
            raise InputError(
                f"{path} is empty, as it would be after a failed export, and it has listed patients before.",
                "Export it again or, if nobody has opted out any more, give it the one line: patient_id",
            )

    def reason_to_withhold(self, patient: str, identifiers: Sequence[str] = ()) -> tuple[str, str | None] | None:
        """Return why a patient must get no card and a detail, or None. `identifiers` are those in the chart."""
        try:
            with self._lock:
                self._refresh()
                ids, prefixes = self._ids, self._prefixes
        except InputError as error:
            return UNTRUSTED_LIST, str(error)
        if patient in ids:
            return OPTED_OUT, None
        if doubt := _doubt(ids, prefixes, patient, identifiers):
            return UNTRUSTED_LIST, doubt
        return None

    def _refresh(self) -> None:
        content = self._settled_content()
        now = time.monotonic()
        if content != self._content and self._is_blank(content):
            kept = "Its last list still holds" if len(self._ids) else "Nobody is taken to have opted out"
            logging.getLogger(__name__).warning("The file of opt-outs is empty. %s.", kept)
        elif content != self._content:
            ids = self._parse(content)
            if len(ids) < len(self._in_file):
                removed = self._in_file.filter(~self._in_file.is_in(ids.implode()))
                self._removed.append((now + _RETAINED_SECONDS, removed))
            self._in_file, self._prefixes = ids, set(ids.str.extract(_RECORD_NUMBER).unique())
        self._content = content
        self._removed = [(until, ids) for until, ids in self._removed if until > now and len(ids)]
        self._ids = pl.concat([self._in_file, *(ids for _, ids in self._removed)])

    def _is_blank(self, content: bytes) -> bool:
        return not _decoded(content, self._path).strip()

    def _settled_content(self) -> bytes:
        """Read the file. If it has only just changed, wait, and require that it has not changed again."""
        try:
            content = self._path.read_bytes()
            if content == self._content or time.time() - self._path.stat().st_mtime > _SETTLING_SECONDS:
                return content
            time.sleep(_SETTLING_SECONDS)
            if self._path.read_bytes() == content:
                return content
        except OSError as error:
            raise InputError(f"{self._path} cannot be read: {error.strerror}.", _FORMAT) from None
        raise InputError(f"{self._path} is being written.", "Write it under another name, and then rename it.")

    def _parse(self, content: bytes) -> pl.Series:
        """Return the file's ids, or raise an InputError that quotes none of them."""
        text = _decoded(content, self._path)
        cells = pl.Series(_id_cells(_COMMENT.sub("", text), self._path), dtype=pl.String)
        ids = ids_of_cells(cells, str(self._path))
        if others := (~ids.str.contains(_FHIR_ID)).sum() or cells.is_in(MISSING).sum():
            raise InputError(f"{self._path} has {others:,} entries that are not FHIR ids.", _FORMAT)
        if not text.endswith(("\n", "\r")) and self._ends_in_part_of_an_id(ids):
            raise InputError(
                f"{self._path} seems to be cut short in its last line.",
                "Export it again or, if it is whole, end it with a line break.",
            )
        return ids.unique()

    def _ends_in_part_of_an_id(self, ids: pl.Series) -> bool:
        """Return whether the last id is the start of one that was listed, or is shorter than ids of one length."""
        if ids.is_empty():
            return False
        last, lengths = ids[-1], ids[:-1].str.len_chars()
        if last not in self._ids and self._ids.str.starts_with(last).any():
            return True
        return len(lengths) >= _MIN_IDS_FOR_LENGTH and lengths.n_unique() == 1 and len(last) < lengths[0]


def _decoded(content: bytes, path: Path) -> str:
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Ids are ASCII, so a letter of another encoding can be only in a name or a comment.
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not a text file, or is damaged.", f"{_FORMAT} Save it as CSV.")
    return text.rstrip("\x1a")


def _id_cells(text: str, path: Path) -> list[str]:
    """Return the cells of the column of ids or, if the file has no header, all its cells."""
    delimiter = max(",;\t|", key=text.count)
    try:
        lines = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True)
        rows = [cells for row in lines if any(cells := [cell.strip() for cell in row])]
    except csv.Error:
        raise InputError(f"{path} has a quote that is out of place, or is cut short.", "Export it again.") from None
    if not rows:
        return []
    for number, row in enumerate(rows[:HEADER_SEARCH_ROWS]):
        names = [normalise_name(cell) for cell in row]
        if header := next((name for name in _ID_HEADERS if name in names), None):
            return _column(rows, number, names.index(header), path)
    if any(_OTHER_HEADER.fullmatch(normalise_name(cell)) for cell in rows[0]):
        raise InputError(f"{path} has no column patient_id.", _FORMAT)
    whole_lines = (",".join(row) for row in rows if delimiter == ",")
    numbers = [line.replace(",", "") for line in whole_lines if _GROUPED_NUMBER.fullmatch(line)]  # one id or several
    return [cell for row in rows for cell in row if cell] + numbers


def _column(rows: list[list[str]], header_row: int, position: int, path: Path) -> list[str]:
    """Return a column's cells. A row without one stands for a patient who cannot be recognised."""
    header = rows[header_row]
    titles = [row for row in rows[:header_row] if re.search("[ =]", "".join(row))]  # or Excel's "sep=;"
    body = [row for row in rows if row != header and row not in titles]
    if lacking := sum(len(row) <= position or not row[position] for row in body):
        raise InputError(f"{path} has {lacking:,} rows with no id.", "Fill them in, and check that the file is whole.")
    if longer := sum(any(row[len(header) :]) for row in body):
        raise InputError(
            f"{path} has {longer:,} rows with more cells than its header, so their ids cannot be told.",
            "Give one patient a row, and put quotes around any cell that has a comma.",
        )
    cells = [row[position] for row in body]
    is_numbering = bool(cells) and cells == [str(number) for number in range(1, len(cells) + 1)]
    if is_numbering and len(header) > 1 and normalise_name(header[position]) == "id":
        raise InputError(f"{path} has no column patient_id, and its column id only numbers the rows.", _FORMAT)
    return cells


def _doubt(ids: pl.Series, prefixes: set[str | None], patient: str, identifiers: Sequence[str]) -> str | None:
    """Return why a list that lacks a patient's id may still be meant to have it, or None.

    `prefixes` are those of its ids that look like record numbers, with None if some do not.
    """
    as_text = "Export the ids as text."
    if len(near_matches(ids, pl.Series([patient]))):
        return f"The list has the patient's id with other zeros, digits or case. {as_text}"
    if patient.isdigit() and patient.startswith("0") and ids.str.contains(rf"^\d{{1,{len(patient) - 1}}}$").any():
        return f"The patient's id has leading zeros, and some on the list have lost theirs. {as_text}"
    others = pl.Series(list(identifiers), dtype=pl.String)
    if ids.is_in(others.implode()).any() or (len(others) and len(near_matches(ids, others))):
        return f"The list has one of the patient's identifiers, such as a record number. {_FORMAT}"
    if prefixes and None not in prefixes and not any(re.fullmatch(rf"{prefix}\d+", patient) for prefix in prefixes):
        return f"The list seems to hold record numbers, and the patient's id has another form. {_FORMAT}"
    return None
