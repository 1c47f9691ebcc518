"""Scoring a run's cohort with its models, or with those of its folds. Scores are kept for a resumed run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from forechart.pipeline.cross_validation import Fold
from forechart.pipeline.folder import RunFolder
from forechart.pipeline.preparation import PreparedStudy
from forechart.pipeline.scoring import write_predictions
from forechart.pipeline.training import TrainedModel
from forechart.storage import fingerprint
from forechart.timeline import Cohort


@dataclass(frozen=True)
class RunScores:
    """Each model's predictions at the study's moments, and at those of the figure over the course of a stay."""

    predictions: list[pl.LazyFrame] = field(default_factory=list)
    course: list[Path] = field(default_factory=list)

    def __add__(self, other: "RunScores") -> "RunScores":
        return RunScores(self.predictions + other.predictions, self.course + other.course)


def score_splits(
    prepared: PreparedStudy,
    folder: RunFolder,
    models: Sequence[TrainedModel],
    splits: Sequence[str],
    course_split: str | None = None,
) -> RunScores:
    """Score these splits with each model."""
    cohorts: dict[str, Cohort] = {"predictions": prepared.cohort.split(*splits)}
    if course_split:
        main = prepared.cohort.split(course_split)
        if course := prepared.task.course_moments(main, prepared.timeline, prepared.study.seed):
            cohorts["course"] = course
    scores = RunScores()
    for trained in models:
        paths = {purpose: folder.work / purpose / f"{trained.card.name}.parquet" for purpose in cohorts}
        name, key = f"score {trained.card.name}", fingerprint(prepared.key, trained.key)
        if not folder.is_done(name, key, *paths.values()):
            with folder.doing(name, key):
                model = trained.load()
                for purpose, cohort in cohorts.items():
                    write_predictions(model, prepared.prepared, cohort, paths[purpose])
        scores.predictions.append(pl.scan_parquet(paths["predictions"], glob=False))
        scores.course.extend([paths["course"]] if "course" in paths else [])
    return scores


def score_folds(
    prepared: PreparedStudy, folder: RunFolder, models: Sequence[TrainedModel], folds: Sequence[Fold]
) -> RunScores:
    """Score each fold with the models that were trained without it, and any validation cohort with the final ones.

    Each fold's models chose their own thresholds, so every prediction carries its `flag`.
    """
    scores = RunScores()
    for fold in folds:
        own = [fold.models.get(model.card.name, model) for model in models]
        scores += _flagged(score_splits(fold.prepared, fold.folder, own, ["held_out"], "held_out"), own, fold.number)
    if others := sorted(set(prepared.evaluated.subjects["split"]) - {"held_out"}):
        scores += _flagged(score_splits(prepared, folder, models, others), models, None)
    return scores


def _flagged(scores: RunScores, models: Sequence[TrainedModel], fold: int | None) -> RunScores:
    predictions = [
        rows.with_columns(
            fold=pl.lit(fold, pl.Int64),
            flag=pl.col("probability") >= pl.lit(model.card.calibration.threshold, pl.Float64),
        )
        for rows, model in zip(scores.predictions, models, strict=True)
    ]
    return RunScores(predictions, scores.course)
