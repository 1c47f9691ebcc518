"""Lists of subjects to leave out, of a worklist or of the service's cards, and the ways in which their ids go wrong."""

import polars as pl

from forechart.errors import InputError
from forechart.pipeline.reading_notices import dropped_rows
from forechart.pipeline.user_tables import TableLike, as_table
from forechart.progress import say, warn
from forechart.reading import ColumnSpec, Conventions, Table, read_rows
from forechart.reading.rows import SCIENTIFIC_NOTATION
from forechart.study.data import Data
from forechart.timeline import Ledger
from forechart.timeline.ids import look_alikes

_SPEC = ColumnSpec(["subject_id"], can_be_renamed=False)
_CHECK_IDS = "Export its ids as text, written as the data writes them."
_PATIENT_REFERENCE = r"^(?:(?:.*/)?(?i:Patient)/|urn:uuid:)([^/]+)(?:/_history/.*)?$"
_TEXT_IN_A_SPREADSHEET = r"""^(?:="(.*)"|'(.*?)'?)$"""  # ="007" and '007
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DATES = (
    r"\d{1,2}/\d{1,2}/(\d\d)?\d\d",
    r"\d{1,2}[.-]\d{1,2}[.-](19|20)\d\d",
    r"(19|20)\d\d[/-](0\d|1[0-2])[/-][0-3]\d",
    rf"\d{{1,2}}[ .-]+{_MONTH}([ .-]+\d{{2,4}})?",
    rf"{_MONTH}[ .-]+\d{{1,4}}",
)
_SPOILT = {
    "dates": rf"(?i)^({'|'.join(_DATES)})([ T]\d+:.*)?$",
    "in scientific notation": r"^\dE\+\d+$",  # the reader refuses those that have a decimal point
    "a spreadsheet's error values": r"^#(#+|N/A|[A-Z/0]+[!?])$",
}
_SPREADSHEET_DIGITS = 15  # it keeps so many of a number, and makes the rest zeros


def read_exclusions(given: TableLike, data: Data) -> pl.Series:
    """Return the distinct ids in a table's `subject_id` column. One such as "Patient/7" also stands for "7"."""
    ledger = Ledger()
    ids = _read_ids(as_table(given, data, "exclusions", _SPEC), Conventions.of(data, ledger), "exclusions")
    for sentence in dropped_rows(ledger):
        warn(sentence)
    return pl.concat([ids, _bare(ids)]).unique()


def ids_of_cells(cells: pl.Series, source: str) -> pl.Series:
    """Return the id in each cell of a list, in order. Raise an InputError if a spreadsheet has spoilt any."""
    # The reader refuses these too, but would name a column and a row that the list does not have.
    for form, pattern in [("in scientific notation", SCIENTIFIC_NOTATION), *_SPOILT.items()]:
        if len(spoilt := cells.str.contains(pattern).arg_true()):
            raise InputError(
                f"{source} has ids that are {form}: {len(spoilt):,} of {len(cells):,}. "
                f"The first is entry {spoilt[0] + 1:,}.",
                "Export the ids again, as text.",
            )
    return _bare(_read_ids(cells.to_frame("subject_id"), Conventions(), source))


def _read_ids(table: Table, conventions: Conventions, name: str) -> pl.Series:
    parts = [pl.Series("subject_id", [], pl.String)]
    for rows in read_rows(table, _SPEC, conventions, name):
        ids = rows.ids("subject_id")
        for form, pattern in _SPOILT.items():
            is_spoilt = rows.column("subject_id").values.cast(pl.String).str.strip_chars().str.contains(pattern)
            rows.column("subject_id").refuse(is_spoilt, f"ids are {form}", _CHECK_IDS)
        parts.append(rows.drop(ids.is_null(), "no subject").ids("subject_id"))
    return pl.concat(parts)


def _bare(ids: pl.Series) -> pl.Series:
    """Return ids without what makes them references to FHIR resources, or text in a spreadsheet."""
    return ids.str.replace(_TEXT_IN_A_SPREADSHEET, "$1$2").str.replace(_PATIENT_REFERENCE, "$1")


def near_matches(exclusions: pl.Series, subjects: pl.Series) -> pl.Series:
    """Return the `exclusions` that are no subject's id, but may be one whose zeros, case or last digits changed."""
    long = subjects.filter(subjects.str.contains(rf"^\d{{{_SPREADSHEET_DIGITS + 1},}}$"))
    digits = [subject.lstrip("0") for subject in long]
    rounded = pl.Series([number[:_SPREADSHEET_DIGITS].ljust(len(number), "0") for number in digits], dtype=pl.String)
    strangers = exclusions.filter(~exclusions.is_in(subjects.implode()))
    return strangers.filter(strangers.is_in(pl.concat([look_alikes(strangers, subjects), rounded]).implode()))


def is_excluded(subjects: pl.Series, exclusions: pl.Series, known: pl.Series) -> pl.Series:
    """Return whether each of the `subjects` is excluded, and count those who are.

    An id that only looks like a subject's is refused, unless it is that of another `known` subject.
    """
    listed = subjects.drop_nulls().unique()
    is_listed_excluded = listed.is_in(exclusions.implode())
    strangers = exclusions.filter(~exclusions.is_in(pl.concat([known, listed]).implode()))
    if doubtful := len(near_matches(strangers, listed.filter(~is_listed_excluded))):
        raise InputError(
            f"{doubtful:,} ids of the exclusion table match a subject only if leading zeros, case "
            "and digits that a spreadsheet rounds away are ignored.",
            _CHECK_IDS,
        )
    if excluded := is_listed_excluded.sum():
        warn(f"{excluded:,} of {len(listed):,} subjects are excluded, and are left out before ranking.")
    elif len(exclusions) and len(listed) and _forms(exclusions).isdisjoint(_forms(listed)):
        warn(f"No subject is excluded, and the ids of the exclusion table have another form. {_CHECK_IDS}")
    else:
        say(f"0 of {len(listed):,} subjects are excluded. The exclusion table has {len(exclusions):,} ids.")
    return subjects.is_in(exclusions.implode()).fill_null(False)


def _forms(ids: pl.Series) -> set[str]:
    """Return the forms of some ids, in which every digit is a 9."""
    return set(ids.str.replace_all(r"\d", "9").unique())
