"""Fitting a trained model's calibration and threshold again, on part of a site's cohort."""

from dataclasses import replace

import numpy as np
import polars as pl

from forechart.errors import InputError
from forechart.models.estimator import ScoresIncrementally
from forechart.models.model import Model
from forechart.models.sampling import MIN_SUBJECTS_PER_CLASS, minority_subjects, subject_numbers
from forechart.pipeline.data_settings import portable_settings
from forechart.pipeline.development import RECALIBRATION_SPLIT, SeenSubjects, copy_baselines, recalibration_step
from forechart.pipeline.folder import VERSION, RunFolder
from forechart.pipeline.preparation import PreparedStudy
from forechart.pipeline.unseen_scores import UnseenScores
from forechart.progress import step
from forechart.storage import fingerprint
from forechart.timeline import Cohort


def with_splits_renamed(prepared: PreparedStudy, names: dict[str, str]) -> PreparedStudy:
    return replace(prepared, cohort=prepared.cohort.renamed(names))


def moments_to_fit_on(model: Model, prepared: PreparedStudy) -> Cohort:
    """Return the moments of the recalibration split that are like those met in use. Refuse too few."""
    fitted, held_out = (prepared.cohort.split(name) for name in (RECALIBRATION_SPLIT, "held_out"))
    if fitted.moments.height:
        at_events = isinstance(model.estimator, ScoresIncrementally)
        fitted = prepared.task.training_moments(fitted, prepared.prepared, prepared.study.seed, at_events=at_events)
    fitted, held_out = (_scored_by(model, prepared, part) for part in (fitted, held_out))
    if (count := _rarer_outcome(fitted)) < MIN_SUBJECTS_PER_CLASS:
        raise InputError(
            f"There are too few cases to recalibrate on. It takes {MIN_SUBJECTS_PER_CLASS} subjects with the outcome "
            f"and as many without, and of those who are not held out for the report, {count} have the rarer one.",
            "Add subjects, hold out fewer under [split], or validate without --recalibrate.",
        )
    if not _rarer_outcome(held_out):
        raise InputError(
            "The held-out subjects do not have both outcomes, so a recalibration could not be tested.",
            "Add subjects, or hold out more under [split].",
        )
    return fitted


def _scored_by(model: Model, prepared: PreparedStudy, cohort: Cohort) -> Cohort:
    reasons = model.task.exclusion_reasons(prepared.prepared, cohort.moments)
    return cohort.take(np.flatnonzero(reasons.is_null().to_numpy()))


def _rarer_outcome(cohort: Cohort) -> int:
    return minority_subjects(cohort.outcomes, subject_numbers(cohort.moments)) if cohort.moments.height else 0


def write_recalibrated(
    model: Model, prepared: PreparedStudy, fitted: Cohort, seen: SeenSubjects | None, folder: RunFolder
) -> Model:
    """Fit the calibration and the threshold, save the model with them in the folder, and return it."""
    study = prepared.study
    with step("Recalibrating"):
        scores = UnseenScores.of_cohort(model.estimator, prepared.prepared, fitted, study.seed)
    card = scores.calibrate(model.card, study.evaluation)
    if card.calibration.skipped:
        raise InputError(f"The model cannot be recalibrated, as {card.calibration.skipped}.", "Check the study's data.")
    key = fingerprint(prepared.key, model.card.fingerprint, card.calibration.model_dump())
    card = card.model_copy(
        update={
            "version": VERSION,
            "recalibration": key,
            "data": portable_settings(study.data),  # the calibration holds for the data as it was read here
            "synthetic": card.synthetic or study.data.synthetic,
        }
    )
    recalibrated = replace(model, card=card, folder=folder.models / card.name)
    subjects = [*([seen.table] if seen else []), fitted.subjects.select("subject_id", "split")]
    with folder.doing(recalibration_step(card), key):
        SeenSubjects(pl.concat(subjects)).save(folder, card)
        copy_baselines(model, folder)
        recalibrated.save(folder.work / "model")
        folder.install_model(folder.work / "model", card.name)
    return recalibrated
