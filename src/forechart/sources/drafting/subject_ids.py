"""Choose each table's subject id, such that all of them number the same patients in the same way."""

import re
from collections import Counter
from typing import NamedTuple

import polars as pl

from forechart.reading.headers import normalise_name
from forechart.sources.drafting import names
from forechart.sources.drafting.offsets import EICU_STAY_ID
from forechart.sources.drafting.people import holds_stays
from forechart.sources.drafting.plan import listed, quoted
from forechart.sources.drafting.samples import Sample, is_named_like
from forechart.study.sql import sql_identifier

_MAX_CANDIDATES = 4
_MIN_SHARED_FRACTION = 0.5


class Join(NamedTuple):
    query: str
    column: str  # of the subject id that the query adds
    doubt: str


class SubjectIds:
    """The kind of subject id that the tables share."""

    def __init__(self, samples: list[Sample]) -> None:
        self._samples = samples
        self._table_counts = Counter(normalise_name(name) for sample in samples for name in sample.columns)
        # Each table votes for its best id, so that a list which has only a record number cannot outvote an EMPI.
        best = [candidates[0] for sample in samples if (candidates := _candidates(sample))]
        votes = Counter(map(normalise_name, best))
        self._shared = max(best, key=lambda name: votes[normalise_name(name)], default="")
        columns = [sample.rows[name] for sample in samples if (name := self._by_shared_name(sample))]
        self._values = pl.concat(columns).drop_nulls().unique() if columns else pl.Series(dtype=pl.String)

    def _by_shared_name(self, sample: Sample) -> str | None:
        return next((name for name in sample.columns if normalise_name(name) == normalise_name(self._shared)), None)

    def of(self, sample: Sample) -> str | None:
        """Return the table's column of subject ids, if it is sure to be of the shared kind."""
        if name := self._by_shared_name(sample):
            return name
        return next((name for name in _candidates(sample) if self._is_of_shared_kind(sample, name)), None)

    def _is_of_shared_kind(self, sample: Sample, name: str) -> bool:
        """Judge an id that goes by another name than the shared one."""
        if normalise_name(name) != "id" and self._link(name):
            return False
        values = sample.rows[name].drop_nulls().unique()
        if values.is_empty() or self._values.is_empty():
            return True
        if is_named_like(name, names.RECORD_NUMBER) != is_named_like(self._shared, names.RECORD_NUMBER):
            shared = values.is_in(self._values.implode()).sum()
            return shared >= _MIN_SHARED_FRACTION * min(len(values), len(self._values))
        return not _shapes(values).isdisjoint(_shapes(self._values))

    def _link(self, name: str) -> tuple[Sample, str] | None:
        """Find a table that has the shared id and, beside it, a different id like this one. Return its name too."""
        pattern = names.RECORD_NUMBER if is_named_like(name, names.RECORD_NUMBER) else re.escape(normalise_name(name))
        for sample in sorted(
            self._samples, key=lambda sample: (not sample.is_named(names.SUBJECTS), not holds_stays(sample))
        ):
            if shared := self._by_shared_name(sample):
                others = sorted(
                    sample.matching([pattern]), key=lambda other: normalise_name(other) != normalise_name(name)
                )
                others = [other for other in others if other != shared]
                if others and not any(sample.rows[other].equals(sample.rows[shared]) for other in others):
                    return sample, others[0]
        return None

    def join(self, sample: Sample) -> Join | None:
        """Draft a query that adds the shared id to a table, by another id of its subjects or by that of its stays."""
        for column in (*_candidates(sample), *sample.matching(names.STAY_ID)):
            link = self._link(column) if normalise_name(column) != "id" else None
            if not link or not _sql_name(sample) or not _sql_name(link[0]):
                continue
            other, other_column = link
            shared = self._by_shared_name(other) or ""
            sides = [f"t.{sql_identifier(column)}", f"ids.{sql_identifier(other_column)}"]
            if sample.rows[column].str.starts_with("0").any() != other.rows[other_column].str.starts_with("0").any():
                sides = [f"ltrim(CAST({side} AS VARCHAR), '0')" for side in sides]  # as a spreadsheet drops them
            # With an inner join, a row that has no match would vanish uncounted.
            query = (
                f"SELECT ids.{sql_identifier(shared)}, t.* FROM {_sql_name(sample)} t LEFT JOIN "
                f"(SELECT DISTINCT {sql_identifier(shared)}, {sql_identifier(other_column)} "
                f"FROM {_sql_name(other)}) ids ON {' = '.join(sides)}"
            )
            doubt = (
                f"It has no {quoted(shared)}, which a query takes from {quoted(other.name)}. "
                f"Check that its {quoted(column)} is the {quoted(other_column)} there."
            )
            return Join(query, shared, doubt)
        return None

    def doubt(self, sample: Sample) -> str:
        """Say why a table has no subject id, and where to look for one."""
        if candidates := _candidates(sample):
            return f"Its {quoted(candidates[0])} may be another id than the {quoted(self._shared)} of other tables."
        ids = [name for name in sample.matching([names.ANY_ID]) if name not in sample.matching(names.STAY_ID)]
        ids = sorted(ids, key=lambda name: -self._table_counts[normalise_name(name)])[:_MAX_CANDIDATES]
        return "No column is known to be the subject id." + (f" Its ids are {listed(ids)}." if ids else "")


def _sql_name(sample: Sample) -> str | None:
    """Return what a query calls the table, unless it is a list of files."""
    (name,) = sample.place.values()
    return sql_identifier(name) if isinstance(name, str) else None


def _candidates(sample: Sample) -> list[str]:
    """List the columns that are named as subject ids, the best first."""
    patterns = list(names.SUBJECT_ID) if sample.dates else [*names.SUBJECT_ID, EICU_STAY_ID]
    if sample.is_named(names.SUBJECTS) and not sample.is_named(names.STAYS):
        patterns.append("id")
    if sample.matching([r"redcap.+|.+complete"]):
        patterns.append("recordid|studyid")
    # A column such as "Patient" may hold names.
    return [name for name in sample.matching(patterns) if not sample.holds(name, r"^\D+ \D+$")]


def _shapes(ids: pl.Series) -> set[str]:
    """Tell ids of digits alone from those with letters."""
    return set(ids.str.contains(r"\pL").cast(pl.String))
