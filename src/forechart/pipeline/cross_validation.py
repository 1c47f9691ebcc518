"""Cross-validation: training every model once for each fold, in a folder of the fold's own."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from forechart.pipeline.folder import RunFolder
from forechart.pipeline.jobs import TrainingJob
from forechart.pipeline.outputs import write_table
from forechart.pipeline.preparation import PreparedStudy, require_trainable
from forechart.pipeline.training import TrainedModel, train
from forechart.progress import say
from forechart.study import FREQUENCY_BASELINE
from forechart.tasks.folds import fold_cohort
from forechart.timeline import Cohort


@dataclass(frozen=True)
class Fold:
    """One fold, with the models that were trained without it."""

    number: int
    prepared: PreparedStudy  # its held-out split is the fold
    folder: RunFolder
    models: dict[str, TrainedModel]


def fold_cohorts(prepared: PreparedStudy) -> list[Cohort]:
    """Return each fold's cohort, or none if the study has no folds. Refuse one that cannot be trained on."""
    cohorts = []
    for number in range(1, (prepared.folds or 0) + 1):
        cohorts.append(fold_cohort(prepared.cohort, number, prepared.timeline.subjects, prepared.study))
        require_trainable(cohorts[-1], f"the training split of fold {number}")
    return cohorts


def train_folds(
    prepared: PreparedStudy,
    cohorts: list[Cohort],
    folder: RunFolder,
    jobs_of: Callable[[PreparedStudy], list[TrainingJob]],
) -> list[Fold]:
    """Train each fold's models. All that is learnt from many rows, from the codebook on, is learnt again.

    The label frequency is not. Holding out a fold with many positives lowers it, so pooled over folds it would score
    worse than chance, and flatter every model that is compared with it.
    """
    assert prepared.resplit
    folds = []
    for number, (cohort, place) in enumerate(zip(cohorts, folder.folds(len(cohorts)), strict=True), 1):
        say(f"Fold {number} of {len(cohorts)}")
        fold = replace(prepared.resplit(cohort, place), study=prepared.study)
        place.record(cohort=None)
        write_table(cohort.subjects, place.path / "cohort.parquet")
        place.record(cohort=fold.key)
        jobs = [job for job in jobs_of(fold) if job.name != FREQUENCY_BASELINE]
        folds.append(Fold(number, fold, place, {job.name: train(job, fold, place) for job in jobs}))
    if folds:
        say("The final models, from all folds")
    return folds
