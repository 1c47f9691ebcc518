"""A model's scores for subjects that it was not fitted on. Calibration and ensembles learn from them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from forechart.models.calibration import Calibration
from forechart.models.card import ModelCard
from forechart.models.estimator import Estimator, Scores, TrainingData
from forechart.models.sampling import MIN_SUBJECTS_PER_CLASS, grouped_folds, minority_subjects, subject_numbers
from forechart.models.scoring import score_all
from forechart.progress import say
from forechart.storage import private_folder
from forechart.study.tasks import Evaluation
from forechart.timeline import Cohort, Timeline
from forechart.timeline.schema import MOMENTS
from forechart.timeline.visibility import stay_hours

_MAX_SCORES = 20_000_000
_FOLDS = 4
_ARRAYS_FILE, _MOMENTS_FILE = "unseen_scores.safetensors", "unseen_moments.parquet"


@dataclass(frozen=True)
class UnseenScores:
    moments: pl.DataFrame  # the moment columns, with `split` and `hours`
    scores: Scores
    outcomes: NDArray[np.int8]

    @classmethod
    def of(cls, estimator: Estimator, data: TrainingData, out_of_fold: tuple[Cohort, Scores] | None) -> Self:
        """Score the tuning split, and add any scores of training moments from folds that did not see them."""
        return cls.of_cohort(estimator, data.timeline, data.tuning, data.seed, out_of_fold)

    @classmethod
    def of_cohort(
        cls,
        estimator: Estimator,
        timeline: Timeline,
        unseen: Cohort,
        seed: int,
        out_of_fold: tuple[Cohort, Scores] | None = None,
    ) -> Self:
        """Score a cohort that the estimator was not fitted on, or a sample of a very large one."""
        sample = unseen.sample(_MAX_SCORES // len(unseen.labels), seed)
        parts = [(sample, score_all(estimator, timeline, sample.moments, len(unseen.labels)))]
        parts += [out_of_fold] if out_of_fold else []
        moments = pl.concat([cohort.moments.select(*MOMENTS, "split") for cohort, _ in parts])
        return cls(
            moments.with_columns(hours=stay_hours(moments, timeline.stays)),
            np.concatenate([scores for _, scores in parts]),
            np.concatenate([cohort.outcomes.toarray() for cohort, _ in parts]),
        )

    def calibrate(self, card: ModelCard, settings: Evaluation) -> ModelCard:
        """Return the card with its calibration, its threshold, and the deciles that drift is measured against."""
        scores, hours = self.scores, self.moments["hours"].to_numpy()
        calibration = Calibration.fit(scores, self.outcomes, subject_numbers(self.moments), hours, settings)
        if not calibration.knots:
            return card.model_copy(update={"calibration": calibration})
        deciles = np.quantile(scores, np.linspace(0.1, 0.9, 9))
        fractions = np.bincount(np.searchsorted(deciles, scores.ravel()), minlength=10) / scores.size
        return card.model_copy(
            update={"calibration": calibration, "score_deciles": deciles.tolist(), "score_shares": fractions.tolist()}
        )

    def out_of_fold(self) -> tuple[pl.DataFrame, Scores]:
        is_train = self.moments["split"] == "train"
        return self.moments.filter(is_train), self.scores[is_train.to_numpy()]

    def save(self, folder: Path) -> None:
        self.moments.write_parquet(folder / _MOMENTS_FILE)
        save_file({"scores": self.scores, "outcomes": self.outcomes}, folder / _ARRAYS_FILE)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(pl.read_parquet(folder / _MOMENTS_FILE, glob=False), **load_file(folder / _ARRAYS_FILE))


def needs_cross_fitting(data: TrainingData) -> bool:
    """Return whether the tuning split is too small to calibrate on, and the training split can make up for that."""
    in_tuning, in_train = (
        minority_subjects(part.outcomes, subject_numbers(part.moments)) for part in (data.tuning, data.train)
    )
    return (
        in_tuning < MIN_SUBJECTS_PER_CLASS <= in_tuning + in_train and data.train.moments["group"].n_unique() >= _FOLDS
    )


def cross_fit(fit: Callable[[TrainingData], Estimator], data: TrainingData) -> tuple[Cohort, Scores]:
    """Score each training moment with a model that was fitted without its subject or matched set."""
    train, labels = data.train, len(data.labels)
    has_a_positive = train.has_any_outcome().astype(np.int8)
    groups = train.moments["group"]
    scores = np.empty((train.moments.height, labels), np.float32)
    folds = grouped_folds(has_a_positive, groups.rank("dense").to_numpy(), _FOLDS, data.seed)
    say(f"  The tuning split is too small to calibrate on, so the model is trained {_FOLDS} more times.")
    for number, (fitted, unseen) in enumerate(folds, 1):
        subjects = train.moments["subject_id"][fitted].unique()
        fold = replace(
            data,
            timeline=data.timeline.only(pl.concat([subjects, data.tuning.subjects["subject_id"]])),
            train=train.only(subjects),
            train_at_cutoffs=data.train_at_cutoffs.only(subjects),
            work=private_folder(data.work / f"fold{number}"),
        )
        scores[unseen] = score_all(fit(fold), data.timeline, train.moments[unseen], labels)
    return train, scores
