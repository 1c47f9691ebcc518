"""Leaving subjects off a worklist, such as those who are already enrolled."""

import polars as pl

from forechart.errors import InputError
from forechart.pipeline.reading_notices import dropped_rows
from forechart.pipeline.user_tables import TableLike, as_table
from forechart.progress import say, warn
from forechart.reading import ColumnSpec, Conventions, read_rows
from forechart.study.data import Data
from forechart.timeline import Ledger
from forechart.timeline.ids import look_alikes

_CHECK_IDS = "Export its ids as text, written as the data writes them."


def read_exclusions(given: TableLike, data: Data) -> pl.Series:
    """Return the distinct ids in a table's `subject_id` column."""
    spec, ledger = ColumnSpec(["subject_id"], can_be_renamed=False), Ledger()
    parts = [pl.Series("subject_id", [], pl.String)]
    for rows in read_rows(as_table(given, data, "exclusions", spec), spec, Conventions.of(data, ledger), "exclusions"):
        parts.append(rows.drop(rows.ids("subject_id").is_null(), "no subject").ids("subject_id"))
    for sentence in dropped_rows(ledger):
        warn(sentence)
    return pl.concat(parts).unique()


def is_excluded(subjects: pl.Series, exclusions: pl.Series, known: pl.Series) -> pl.Series:
    """Return whether each of the `subjects` is excluded, and count those who are.

    An id that only looks like a subject's is refused, unless it is that of another `known` subject.
    """
    listed = subjects.drop_nulls().unique()
    is_listed_excluded = listed.is_in(exclusions.implode())
    strangers = exclusions.filter(~exclusions.is_in(pl.concat([known, listed]).implode()))
    if doubtful := len(look_alikes(strangers, listed.filter(~is_listed_excluded))):
        raise InputError(
            f"{doubtful:,} ids of the exclusion table match a subject only if leading zeros and case are ignored.",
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
