"""Training HAIM's learners, one per label."""

import numpy as np
import polars as pl

from forechart.features.tabular import TabularFeatures
from forechart.models.estimator import FitResult, TrainingData, TrainingTables
from forechart.models.haim.attributions import shap_summaries
from forechart.models.haim.learners import LabelModel
from forechart.models.haim.note_audit import note_leak_warnings
from forechart.models.haim.search import FeatureSet, candidates, fit_label, subsample
from forechart.models.haim.settings import HaimSettings
from forechart.progress import step
from forechart.timeline import Cohort
from forechart.timeline.cohort import ADDED_MOMENT_WEIGHT

_TUNING_SAMPLE_FRACTION = 0.25  # of the cap on training moments
_EXPLAINED_MOMENTS = 1000


def fit_learners(
    settings: HaimSettings, data: TrainingData, features: TabularFeatures
) -> tuple[list[LabelModel], FitResult]:
    """Fit a learner for each label. With one label, also summarise its SHAP values and audit its notes."""
    train, train_part = _sample(settings, data, data.train, data.train_at_cutoffs, features, None)
    tuning, tuning_part = _sample(settings, data, data.tuning, data.tuning_at_cutoffs, features, train_part)
    grid = candidates(settings, len(train.labels))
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
    if len(fits) > 1:
        return learners, FitResult(tables=TrainingTables.of(search=trials))

    explained = tuning_part.matrix if len(tuning_part.matrix) else train_part.matrix
    explained = explained[np.random.default_rng(data.seed).permutation(len(explained))[:_EXPLAINED_MOMENTS]]
    tables = TrainingTables.of(search=trials, **shap_summaries(features, learners[0], explained))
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
    train: FeatureSet | None,
) -> tuple[Cohort, FeatureSet]:
    """Subsample the cohort to `max_moments` and build its feature matrix. A tuning sample takes the bins of `train`."""
    max_moments = features.max_moments(settings, cohort)
    if train:
        max_moments = int(max_moments * _TUNING_SAMPLE_FRACTION)
    has_a_positive = np.asarray((cohort.outcomes > 0).sum(axis=1)) > 0
    rows, sampling_weights = subsample(has_a_positive, max_moments, data.seed)
    sample = cohort.take(rows)
    with step("Computing features"):
        matrix = features.matrix(data.timeline, sample.moments)
    is_at_a_cutoff = sample.moments["cutoff"].is_in(at_cutoffs.cutoffs).to_numpy()
    cutoff_weight = at_cutoffs.count_stays() / max(1, at_cutoffs.moments.height)
    weights = sampling_weights * np.where(is_at_a_cutoff, cutoff_weight, ADDED_MOMENT_WEIGHT)
    return sample, FeatureSet(matrix, sample.moments["group"].rank("dense").to_numpy(), weights, train)
