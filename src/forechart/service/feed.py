"""Watch a service's charts for an input that has gone missing from all of them, or become unreadable.

One chart with no notes is just sparse, but so is every chart of a feed that has lost its notes. What is remembered
decides only whether a chart is scored, and never its score.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import TypeVar

import polars as pl

from forechart.models.compatibility.census import Census
from forechart.models.compatibility.comparison import Comparison
from forechart.models.compatibility.verdict import Expectations, Verdict
from forechart.models.compatibility.wording import MIN_SUBJECTS_WITH_NOTES
from forechart.timeline import Timeline

_MAX_PATIENTS_REMEMBERED = 10_000
_MAX_CHARTS_POOLED = 200
_MAX_CHARTS_WITH_NOTES_POOLED = 2 * MIN_SUBJECTS_WITH_NOTES  # few, so that a feed that breaks is soon noticed
_CALLS_PER_POOLING = 10  # pooling for every call would slow the service

_Value = TypeVar("_Value")


@dataclass
class _Sightings:
    """How often the feed has had one input."""

    lacking: set[str] = field(default_factory=set)  # the patients who were due and lacked it, since one last had it
    having: int = 0
    earlier_lacking: int = 0

    def record(self, patient: str, *, has_it: bool, is_due: bool) -> None:
        if has_it:
            self.having, self.earlier_lacking = self.having + 1, self.earlier_lacking + len(self.lacking)
            self.lacking.clear()
        elif is_due and len(self.lacking) < _MAX_PATIENTS_REMEMBERED:
            self.lacking.add(patient)

    def weighted_lacking(self, coverage: float) -> float:
        """Count the patients who lack it. Each counts for less at a site that has it, but more rarely than training."""
        rate_here = self.having / (self.having + self.earlier_lacking) if self.having else 1.0
        return len(self.lacking) * min(1.0, rate_here / coverage) if coverage else 0.0


class _RecentCharts:
    """The census and the measured notes of the latest patients. It holds no note's text."""

    def __init__(self, expectations: Expectations) -> None:
        self._expectations = expectations
        self._censuses: dict[str, Census] = {}
        self._notes: dict[str, pl.DataFrame] = {}
        self._calls_since_pooling = 0
        self.pooled: Comparison | None = None

    def record(self, patient: str, comparison: Comparison) -> None:
        _remember(self._censuses, patient, comparison.census, _MAX_CHARTS_POOLED)
        if comparison.measured_notes is not None and comparison.measured_notes.height:
            _remember(self._notes, patient, comparison.measured_notes, _MAX_CHARTS_WITH_NOTES_POOLED)
        self._calls_since_pooling += 1
        if self._calls_since_pooling >= _CALLS_PER_POOLING:
            self._calls_since_pooling = 0
            self.pooled = self._expectations.pooled(list(self._censuses.values()), list(self._notes.values()))


def _remember(latest: dict[str, _Value], patient: str, value: _Value, most: int) -> None:
    """Make a patient the newest entry, and forget the oldest if there are more than `most`."""
    latest.pop(patient, None)
    latest[patient] = value
    if len(latest) > most:
        del latest[next(iter(latest))]


class FeedWatch:
    """Judges each chart by itself, and with the charts before it. It is not safe for several threads at once."""

    def __init__(self, expectations: Expectations, mapped: frozenset[str] | None) -> None:
        """For a model that was trained on another format, `mapped` has the codes that the site's renames give."""
        self._expectations, self._mapped = expectations, mapped
        self._sightings: dict[str, _Sightings] = defaultdict(_Sightings)
        self._recent = _RecentCharts(expectations)

    def judge(self, prepared: Timeline, moment: pl.DataFrame) -> Verdict:
        comparison = self._expectations.compare(prepared, moment, self._mapped)
        alone = self._expectations.judge(comparison)
        if alone.problems:  # a chart in other codes says nothing of what the next one should have
            return alone
        patient = moment["subject_id"].item()
        self._recent.record(patient, comparison)
        return self._expectations.judge(comparison, self._record(comparison, patient), self._recent.pooled)

    def _record(self, comparison: Comparison, patient: str) -> dict[str, float]:
        """Remember a chart, and count the patients in a row who lack each input that it is due to have."""
        lacking = {}
        for one, having, due in comparison.presence():
            sightings = self._sightings[one.key]
            sightings.record(patient, has_it=bool(having), is_due=bool(due))
            if due:
                lacking[one.key] = sightings.weighted_lacking(one.coverage)
        return lacking
