"""The ensemble as an estimator. Its folder holds a copy of each member."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy.special import expit

from forechart.errors import InputError
from forechart.features.reach import Reach
from forechart.features.signals import Signal
from forechart.models.blending import fit_blend, logits_of, moments_to_blend
from forechart.models.ensemble.settings import EnsembleSettings
from forechart.models.estimator import (
    EVIDENCE,
    Estimator,
    Explains,
    FitResult,
    HasReach,
    HasVocabulary,
    Member,
    Scores,
    TrainingData,
    TrainingTables,
)
from forechart.models.evidence_rows import in_whole_charts, with_one_baseline
from forechart.models.loading import load_family
from forechart.models.sampling import subject_numbers
from forechart.models.scoring import checked_scores, events_read_by, score_all
from forechart.timeline import Charts, Cohort
from forechart.timeline.schema import MOMENTS, conform

_FILE, _MEMBERS_FOLDER = "ensemble.json", "members"


class _Saved(BaseModel, frozen=True):
    labels: int
    families: list[str]  # this and the weights are by member
    weights: list[float]


class EnsembleEstimator:
    estimators: list[Estimator]
    saved: _Saved  # once it is trained or loaded

    def __init__(self, settings: EnsembleSettings | None = None) -> None:
        self._members: Sequence[Member] = ()

    def combine(self, members: Sequence[Member]) -> None:
        self._members, self.estimators = members, [member.estimator for member in members]
        self.inputs = tuple(dict.fromkeys(name for member in members for name in member.inputs))
        self.method = f"Ensemble ({', '.join(dict.fromkeys(member.section for member in members))})"

    def fit(self, data: TrainingData) -> FitResult:
        """Weigh the members on the tuning split, and on the training moments that all have scored out of fold."""
        labels = len(data.labels)
        tuning = data.tuning.sample(moments_to_blend(labels), data.seed)
        on_tuning = np.stack([score_all(member, data.timeline, tuning.moments, labels) for member in self.estimators])
        train, out_of_fold = _scored_out_of_fold(data.train, self._members)

        # The seeds of one section are averaged, and share its weight.
        sections = list(dict.fromkeys(member.section for member in self._members))
        is_seed_of = np.array([[member.section == section for member in self._members] for section in sections])
        averaging = is_seed_of / is_seed_of.sum(1, keepdims=True)
        section_weights = fit_blend(
            np.tensordot(averaging, logits_of(np.concatenate([on_tuning, out_of_fold], axis=1)), 1),
            np.concatenate([tuning.outcomes.toarray(), train.outcomes.toarray()]),
            subject_numbers(pl.concat([tuning.moments, train.moments])),
        ).shares
        families = [member.family for member in self._members]
        self.saved = _Saved(labels=labels, families=families, weights=(section_weights @ averaging).tolist())
        return FitResult(
            tables=TrainingTables.of(blend=pl.DataFrame({"member": sections, "weight": section_weights})),
            out_of_fold=(train, self._blend(out_of_fold)) if train.moments.height else None,
        )

    def predict(self, charts: Charts) -> Scores:
        # Each member sees only what it would read alone, so that it scores as it does alone.
        scores = [
            checked_scores(member, charts.only(events_read_by(member))[0], self.saved.labels)
            for member in self.estimators
        ]
        return self._blend(np.stack(scores))

    def _blend(self, scores: NDArray[np.float32]) -> Scores:
        blended: Scores = expit(np.tensordot(self.saved.weights, logits_of(scores), 1)).astype(np.float32)
        return blended

    def explain(self, charts: Charts, labels: list[int]) -> pl.DataFrame:
        parts = []
        for member, weight in zip(self.estimators, self.saved.weights, strict=True):
            if not isinstance(member, Explains):
                raise InputError("A member of this ensemble gives no explanations.", "Explain one of the others.")
            own_charts, rows = charts.only(events_read_by(member))
            evidence = in_whole_charts(conform(member.explain(own_charts, labels), EVIDENCE), rows)
            parts.append(evidence.with_columns(share=pl.col("share") * weight))
        same_evidence = pl.concat(parts).group_by(pl.exclude("share"), maintain_order=True)
        return with_one_baseline(same_evidence.sum().select(*EVIDENCE))

    def vocabulary(self) -> list[Signal]:
        known = (member.vocabulary() for member in self.estimators if isinstance(member, HasVocabulary))
        return list({signal.key: signal for signals in known for signal in signals}.values())

    def reads(self) -> pl.Expr:
        return pl.any_horizontal(map(events_read_by, self.estimators))

    def reaches(self) -> list[Reach]:
        return [reach for member in self.estimators if isinstance(member, HasReach) for reach in member.reaches()]

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(self.saved.model_dump_json(), encoding="utf-8")
        for number, member in enumerate(self.estimators):
            (place := folder / _MEMBERS_FOLDER / str(number)).mkdir(parents=True)
            member.save(place)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls.load_with_encoder(folder, None, None)

    @classmethod
    def load_with_encoder(cls, folder: Path, encoder: str | None, cache: Path | None) -> Self:
        loaded = cls()
        loaded.saved = _Saved.model_validate_json((folder / _FILE).read_bytes())
        loaded.estimators = [
            load_family(family, folder / _MEMBERS_FOLDER / str(number), encoder, cache)
            for number, family in enumerate(loaded.saved.families)
        ]
        return loaded


def _scored_out_of_fold(train: Cohort, members: Sequence[Member]) -> tuple[Cohort, NDArray[np.float32]]:
    """Return the training moments that every member has scored out of fold, and those scores by member."""
    common = train.moments.select(*MOMENTS).with_row_index("row")
    for number, member in enumerate(members):
        scored = member.out_of_fold_moments.select(*MOMENTS).with_row_index(str(number))
        common = common.join(scored, on=list(MOMENTS), nulls_equal=True, maintain_order="left")
    scores = [member.out_of_fold_scores[common[str(number)].to_numpy()] for number, member in enumerate(members)]
    return train.take(common["row"].to_numpy()), np.stack(scores)
