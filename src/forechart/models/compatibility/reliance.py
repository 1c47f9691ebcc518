"""Measure how much an estimator relies on its inputs, by ablation: scoring a sample of charts without each."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import logit

from forechart.features.signals import SIGNAL
from forechart.models.compatibility.census import sample_of_subjects
from forechart.models.compatibility.profile import NOTICEABLE_RELIANCE
from forechart.models.estimator import Estimator, TrainingData
from forechart.models.scoring import checked_scores, events_read_by
from forechart.timeline import Charts

_SUBJECTS, _MIN_SUBJECTS = 128, 24
_MAX_EVENTS = 50_000
_MAX_GROUP_ABLATIONS = 48
_PARTS_PER_GROUP = 4
_SCORE_MARGIN = 1e-4  # from 0 and 1; a change beyond it alters no decision
_MIN_VARIANCE = 1e-6  # of logits, below which all scores count as the same


class Ablation:
    """One training moment of each of some subjects, and the estimator's logits for them."""

    def __init__(self, estimator: Estimator, data: TrainingData) -> None:
        self._estimator, self._labels = estimator, len(data.labels)
        shuffled = data.train.moments.sort(pl.struct("subject_id", "prediction_time").hash(0), "cutoff")
        moments = sample_of_subjects(shuffled.unique("subject_id", keep="first"), _SUBJECTS)
        timeline = data.timeline.in_memory(moments["subject_id"])
        (self._charts,) = timeline.charts(moments, events_read_by(estimator))
        if self._charts.events.height > _MAX_EVENTS:  # they are scored dozens of times, so long charts must be few
            fewer = max(_MIN_SUBJECTS, moments.height * _MAX_EVENTS // self._charts.events.height)
            (self._charts,) = timeline.charts(moments.head(fewer), events_read_by(estimator))
        self._signals = self._charts.events.select(SIGNAL).to_series()
        self._logits = self._score(self._charts)
        # An input counts if any one label relies on it, but a label whose scores hardly vary cannot make it count.
        variances = self._logits.var(axis=0)
        self._variances = variances.clip(max(variances.mean(), _MIN_VARIANCE))

    def reliance_on_kind(self, kind: str, except_signals: Sequence[str] = ()) -> float:
        return self._effect_of_removing((self._charts.events["kind"] == kind) & ~self._signals.is_in(except_signals))

    def names_matter(self, kind: str) -> bool:
        """Return whether any score changes when the events of a kind get codes that the estimator has never met."""
        code = pl.when(kind=kind).then(pl.col("code") + " (renamed)").otherwise("code")
        renamed = replace(self._charts, events=self._charts.events.with_columns(code=code))
        return self._effect(renamed.only(events_read_by(self._estimator))[0]) > 0

    def reliance_on_signals(self, signals: Mapping[str, Sequence[str]], kinds: Mapping[str, float]) -> dict[str, float]:
        """Return the signals that the estimator noticeably relies on, given each kind's signals and its reliance.

        There may be thousands, so groups are removed together, and the group that matters most is divided next.
        Once the budget is spent, the members of a group share its effect.
        """
        present = set(self._signals)
        groups = [(-kinds[kind], [key for key in keys if key in present]) for kind, keys in signals.items()]
        heapq.heapify(groups)
        reliance: dict[str, float] = {}
        ablations = 0
        while groups and -groups[0][0] >= NOTICEABLE_RELIANCE:
            negated_effect, keys = heapq.heappop(groups)
            if not keys:
                continue
            if ablations >= _MAX_GROUP_ABLATIONS:
                reliance |= dict.fromkeys(keys, -negated_effect / len(keys))
                continue
            for part in np.array_split(keys, min(len(keys), _PARTS_PER_GROUP)):
                effect, ablations = self._effect_of_removing(self._signals.is_in(part.tolist())), ablations + 1
                if len(part) == 1:
                    reliance[str(part[0])] = effect
                else:
                    heapq.heappush(groups, (-effect, part.tolist()))
        return {key: effect for key, effect in reliance.items() if effect >= NOTICEABLE_RELIANCE}

    def _effect_of_removing(self, is_removed: pl.Series) -> float:
        """Score again just the charts that lose an event, as no other score can change."""
        losing = self._charts.events["chart"].filter(is_removed).unique().implode()
        is_changed = self._charts.moments["chart"].is_in(losing)
        if not is_changed.any():
            return 0.0
        changed = replace(self._charts, moments=self._charts.moments.filter(is_changed))
        kept, _ = changed.only(pl.col("chart").is_in(losing) & ~pl.lit(is_removed))
        return self._effect(kept, is_changed.to_numpy())

    def _effect(self, charts: Charts, moments: NDArray[np.bool_] | slice = slice(None)) -> float:
        """Return how far the logits move, where `charts` are these of the moments and the others stay as they were."""
        squared_changes = (self._score(charts) - self._logits[moments]) ** 2
        return float((squared_changes.sum(axis=0) / len(self._logits) / self._variances).max())

    def _score(self, charts: Charts) -> NDArray[np.float64]:
        scores = checked_scores(self._estimator, charts, self._labels).astype(np.float64)
        logits: NDArray[np.float64] = logit(scores.clip(_SCORE_MARGIN, 1 - _SCORE_MARGIN))
        return logits
