"""Watch a service's charts for an input that has gone missing from all of them.

One chart with no notes is just sparse, but so is every chart of a feed that has lost its notes. What is remembered
decides only whether a chart is scored, and never its score.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import polars as pl

from forechart.models.compatibility.findings import Comparison
from forechart.models.compatibility.verdict import Expectations, Verdict
from forechart.timeline import Timeline

_MAX_PATIENTS_REMEMBERED = 10_000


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


class FeedWatch:
    """Judges each chart by itself, and with the charts before it. It is not safe for several threads at once."""

    def __init__(self, expectations: Expectations) -> None:
        self._expectations = expectations
        self._sightings: dict[str, _Sightings] = defaultdict(_Sightings)

    def judge(self, prepared: Timeline, moment: pl.DataFrame) -> Verdict:
        comparison = self._expectations.compare(prepared, moment)
        alone = self._expectations.judge(comparison)
        if alone.problems:  # a chart in other codes says nothing of what the next one should have
            return alone
        return self._expectations.judge(comparison, self._record(comparison, moment["subject_id"].item()))

    def _record(self, comparison: Comparison, patient: str) -> dict[str, float]:
        """Remember a chart, and count the patients in a row who lack each input that it is due to have."""
        lacking = {}
        for one, having, due in comparison.presence():
            sightings = self._sightings[one.key]
            sightings.record(patient, has_it=bool(having), is_due=bool(due))
            if due:
                lacking[one.key] = sightings.weighted_lacking(one.coverage)
        return lacking
