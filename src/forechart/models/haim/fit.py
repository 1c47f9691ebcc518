"""Training HAIM's learners, one per label."""

import numpy as np
import polars as pl

from forechart.features.tabular import TabularFeatures
from forechart.models.estimator import FitResult, TrainingData, TrainingTables
from forechart.models.haim.attributions import shap_summaries
from forechart.models.haim.feature_set import FeatureSet
from forechart.models.haim.learners import LabelModel
from forechart.models.haim.note_audit import note_leak_warnings
from forechart.models.haim.search import candidates, fit_label
from forechart.models.haim.settings import HaimSettings
from forechart.models.note_wording import NoteWording
from forechart.models.sampling import minority_subjects, subject_numbers, weighted_sample
from forechart.models.term_evidence import driving_terms
from forechart.progress import step
from forechart.timeline import Cohort

_TUNING_FRACTION = 0.25  # of the cap on training moments
_EXPLAINED_MOMENTS = 1000


def fit_learners(
    settings: HaimSettings, data: TrainingData, features: TabularFeatures
) -> tuple[list[LabelModel], FitResult]:
    """Fit a learner for each label and list its terms. With one label, add SHAP summaries and audit the notes."""
    train, train_part = _sample(settings, data, data.train, data.train_at_cutoffs, features, 1)
    tuning, tuning_part = _sample(settings, data, data.tuning, data.tuning_at_cutoffs, features, _TUNING_FRACTION)
    grid = candidates(settings, len(train.labels), has_terms=bool(features.terms))
    fits = []
    with step("Training HAIM", len(train.labels)) as advance:
        for label in range(len(train.labels)):
            labelled = (train_part, train.outcome(label)), (tuning_part, tuning.outcome(label))
            fits.append(fit_label(settings, grid, *labelled, data.seed))
            advance(1)
    learners = [fit.model for fit in fits]
    trials = pl.DataFrame(
        [{"label": label, **trial} for label, fit in zip(train.labels, fits, strict=True) for trial in fit.trials]
    )
    terms = pl.DataFrame()
    if features.terms:
        terms = driving_terms(features.terms, data, train_part.rows, dict(enumerate(learners)))
    if len(fits) > 1:
        return learners, FitResult(tables=TrainingTables.of(search=trials, terms=terms))

    cohort, part = (tuning, tuning_part) if len(tuning_part.rows) else (train, train_part)
    explained = np.random.default_rng(data.seed).permutation(len(part.rows))[:_EXPLAINED_MOMENTS]
    wording = None
    is_common = minority_subjects(data.train.outcomes, subject_numbers(data.train.moments)) > data.suppress_up_to
    if is_common and (features.notes or features.terms):
        note_types = features.notes.types if features.notes else []
        wording = NoteWording.of(data, cohort.moments[explained], settings.lookback, note_types)
    shap = shap_summaries(features, learners[0], part.rows.take(explained), wording, name_terms=bool(terms.height))
    tables = TrainingTables.of(search=trials, terms=terms, **shap)
    out_of_fold = None
    if fits[0].out_of_fold:
        rows, scores = fits[0].out_of_fold
        out_of_fold = train.take(rows), scores[:, None]
    return learners, FitResult(
        note_leak_warnings(features, train_part, train.outcome(), data.seed), tables, out_of_fold
    )


def _sample(
    settings: HaimSettings,
    data: TrainingData,
    cohort: Cohort,
    at_cutoffs: Cohort,
    features: TabularFeatures,
    fraction: float,
) -> tuple[Cohort, FeatureSet]:
    """Subsample the cohort to this fraction of `max_moments`, and build its feature matrix."""
    max_moments = int(features.max_moments(settings, cohort) * fraction)
    sample, weights = weighted_sample(cohort, at_cutoffs, max_moments, data.seed)
    with step("Computing features"):
        rows = features.rows(data.timeline, sample.moments)
    vector_columns = len(features.notes.features) if features.notes else 0
    return sample, FeatureSet(rows, sample.moments["group"].rank("dense").to_numpy(), weights, vector_columns)
