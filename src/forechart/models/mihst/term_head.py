"""MIHST's view of exact terms: a logistic regression per label, whose logit is blended with the network's.

A frozen encoder blurs rare words, and a small cohort cannot teach the network to find them again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy import sparse

from forechart.features.rows import FeatureRows, stack_in_order
from forechart.features.terms import Terms
from forechart.models.blending import fit_blend, moments_to_blend
from forechart.models.estimator import EVIDENCE, TrainingData
from forechart.models.evidence_rows import baseline_row, with_one_baseline
from forechart.models.linear import Linear
from forechart.models.sampling import minority_subjects, subject_numbers, weighted_sample
from forechart.models.term_evidence import Passages, driving_terms
from forechart.progress import step
from forechart.timeline import Charts, Cohort, Timeline
from forechart.timeline.schema import IS_NOTE, MIN_SUBJECTS

_FOLDER, _FILE = "terms", "terms.json"
_MAX_LABELS = 200
_MAX_TRAINING_TERMS = 50_000_000  # over all moments
_TERMS_PER_BATCH = 5_000_000

Logits = NDArray[np.float64]  # moments by labels


class _Saved(BaseModel, frozen=True):
    terms: Terms
    labels: list[int]
    weight: float
    network_weight: float
    intercept: float


@dataclass(frozen=True)
class TermHead:
    terms: Terms
    learners: dict[int, Linear]  # by label. The rarest labels have none, and keep the network's logit.
    weight: float = 1
    network_weight: float = 0
    intercept: float = 0

    @classmethod
    def fit(
        cls, terms: Terms, data: TrainingData, network_logits: Callable[[Cohort], Logits]
    ) -> tuple[Self, pl.DataFrame]:
        """Fit on the training split, and weigh it against the network on the tuning split. Also list its terms."""
        most = _MAX_TRAINING_TERMS // max(1, terms.per_subject)
        train, weights = weighted_sample(data.train, data.train_at_cutoffs, most, data.seed)
        rows = _rows(terms, data.timeline, train.moments)
        positives, _ = data.train_at_cutoffs.class_counts()
        commonest = np.argsort(-positives, kind="stable")[:_MAX_LABELS]
        subjects = subject_numbers(train.moments)
        labels = [
            label
            for label in sorted(commonest.tolist())
            if minority_subjects(train.outcomes[:, [label]], subjects) >= MIN_SUBJECTS
        ]
        learners = {}
        with step("Training on terms", len(labels)) as advance:
            for label in labels:
                learners[label] = Linear.fit(rows, train.outcome(label), {}, weights)
                advance(1)

        tuning = data.tuning.sample(min(most, moments_to_blend(len(data.labels))), data.seed)
        unweighted = cls(terms, learners)
        own_logits = unweighted.logits(_rows(terms, data.timeline, tuning.moments).terms)
        both = np.stack([own_logits, network_logits(tuning)[:, labels]])
        (weight, network_weight), intercept = fit_blend(
            both, tuning.outcomes[:, labels].toarray(), subject_numbers(tuning.moments)
        )

        table = driving_terms(terms, data, rows, learners).with_columns(pl.col("effect") * weight)
        return cls(terms, learners, weight, network_weight, intercept), table

    def logits(self, terms: sparse.csr_array) -> Logits:
        """Return the logits of the labels that it has, for rows of terms."""
        rows = FeatureRows.of_terms(terms)
        by_label = [learner.logits(rows) for learner in self.learners.values()]
        return np.reshape(by_label, (len(self.learners), len(rows))).T

    def logits_at(self, charts: Charts) -> Logits:
        notes = self.terms.read(charts)
        batches = charts.moments.iter_slices(_TERMS_PER_BATCH // max(1, self.terms.per_subject))
        return np.concatenate([self.logits(self.terms.matrix(notes, moments)) for moments in batches])

    def blend(self, network_logits: Logits, own_logits: Logits) -> Logits:
        blended, labels = network_logits.copy(), list(self.learners)
        blended[:, labels] = self.network_weight * blended[:, labels] + self.weight * own_logits + self.intercept
        return blended

    def blend_evidence(self, network_evidence: pl.DataFrame, charts: Charts, labels: list[int]) -> pl.DataFrame:
        """Return the network's evidence at its weight, followed by the passages that have the terms."""
        passages = Passages(self.terms, charts)
        rows = FeatureRows.of_terms(self.terms.matrix(passages.notes, charts.moments))
        table: list[tuple[object, ...]] = []
        for label in filter(self.learners.__contains__, labels):
            _, terms, base = self.learners[label].attributions(rows)
            for index, row in enumerate(charts.moments["row"]):
                found = passages.evidence(row, self.weight * terms[[index]].toarray()[0])
                start = baseline_row(self.weight * base[index] + self.intercept)
                table += [(row, label, *cells) for cells in (start, *found)]
        network_weight = pl.when(pl.col("label").is_in(list(self.learners))).then(self.network_weight).otherwise(1)
        both = pl.concat(
            [
                network_evidence.with_columns(pl.col("share") * network_weight),
                pl.DataFrame(table, EVIDENCE, orient="row"),
            ]
        )
        return with_one_baseline(both)

    def save(self, folder: Path) -> None:
        (folder / _FOLDER).mkdir()
        saved = _Saved(
            terms=self.terms,
            labels=list(self.learners),
            weight=self.weight,
            network_weight=self.network_weight,
            intercept=self.intercept,
        )
        (folder / _FOLDER / _FILE).write_text(saved.model_dump_json(), encoding="utf-8")
        for label, learner in self.learners.items():
            learner.save(folder / _FOLDER / str(label))

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """Load the head of the model in this folder, if it has one."""
        if not (folder / _FOLDER).is_dir():
            return None
        saved = _Saved.model_validate_json((folder / _FOLDER / _FILE).read_bytes())
        learners = {label: Linear.load(folder / _FOLDER / str(label)) for label in saved.labels}
        return cls(saved.terms, learners, saved.weight, saved.network_weight, saved.intercept)


class TermState:
    """The terms that an open stay's notes have mentioned so far, and their logits."""

    def __init__(self, head: TermHead, chart: Charts) -> None:
        self._head = head
        self._mentioned = head.terms.matrix(head.terms.read(chart), chart.moments).toarray()
        self._logits = head.logits(sparse.csr_array(self._mentioned))

    def extend(self, events: pl.DataFrame) -> None:
        if "note" in events["kind"].to_list():  # far quicker than a filter, and most events are not notes
            self._mentioned[0, self._head.terms.mentions(events.filter(IS_NOTE)["text_value"]).indices] = 1
            self._logits = self._head.logits(sparse.csr_array(self._mentioned))

    def blend(self, network_logits: NDArray[np.float64]) -> NDArray[np.float64]:
        blended: NDArray[np.float64] = self._head.blend(network_logits[None], self._logits)[0]
        return blended


def _rows(terms: Terms, timeline: Timeline, moments: pl.DataFrame) -> FeatureRows:
    parts = [
        (charts.moments["row"].to_numpy(), terms.matrix(terms.read(charts), charts.moments))
        for charts in timeline.charts(moments, IS_NOTE)
    ]
    return FeatureRows.of_terms(stack_in_order(parts, len(terms.terms)))
