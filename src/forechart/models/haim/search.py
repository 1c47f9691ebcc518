"""Fitting one label: a cross-validated grid search, then a final fit on all training moments.

Folds keep each subject and each matched set whole.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forechart.errors import StudyError
from forechart.models.haim.feature_set import MIN_GROUPS_PER_CLASS, Labelled
from forechart.models.haim.fitting import can_stop_early, fit_model
from forechart.models.haim.grids import CANDIDATES_WITH_TERMS, DEFAULT_GRIDS, HAIM_GRID, check_grid
from forechart.models.haim.learners import LabelModel
from forechart.models.haim.settings import HaimSettings
from forechart.models.haim.trials import cross_validate
from forechart.models.linear import Hyperparameters, Linear
from forechart.models.sampling import subsample
from forechart.timeline.schema import MIN_SUBJECTS

_EVEN_WEIGHT_TOLERANCE = 0.05  # weights count as even if their range is under this fraction of the largest

_QUICK_LEARNING_RATE = 0.1  # for the default search, and where there is none
_FINAL_LEARNING_RATE = 0.025
_ROUNDS_FACTOR_FOR_ALL_FOLDS = 1.15  # the final fit has more moments than a training fold


@dataclass(frozen=True)
class LabelFit:
    """One label's fitted model, and the record of the search that chose its settings."""

    model: LabelModel
    trials: list[dict[str, Any]]  # one row per candidate
    # Training rows and their out-of-fold scores, if the search ran on an evenly weighted sample.
    out_of_fold: tuple[NDArray[np.integer], NDArray[np.float32]] | None = None


def candidates(settings: HaimSettings, labels: int, *, has_terms: bool) -> list[Hyperparameters]:
    """Return every combination of hyperparameters to try, or an empty list for no search.

    With several labels the default is no search, which would multiply the cost by the folds and the grid.
    """
    if isinstance(settings.search, dict):
        grid = settings.search
    elif settings.search == "haim":
        if settings.learner != "xgboost":
            raise StudyError('search = "haim" is a grid for XGBoost.', "Remove it, or the learner.")
        grid = HAIM_GRID
    elif settings.search == "none" or labels > 1:
        return []
    elif has_terms and settings.learner in CANDIDATES_WITH_TERMS:
        return CANDIDATES_WITH_TERMS[settings.learner]
    else:
        grid = DEFAULT_GRIDS[settings.learner]
    check_grid(grid, settings.learner)
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def fit_label(
    settings: HaimSettings, grid: list[Hyperparameters], train: Labelled, tuning: Labelled, seed: int
) -> LabelFit:
    """Choose the best candidate of the grid on a subsample, then fit it on all training moments."""
    part, outcomes = train
    known = np.flatnonzero(outcomes >= 0)
    # Weights on terms that were fitted to one or two subjects would spell out their notes.
    if not part.has_enough_per_class(outcomes, MIN_SUBJECTS if part.rows.terms.shape[1] else 1):
        return LabelFit(Linear.constant(outcomes), [])

    drawn, sampling_weights = subsample(outcomes[known] == 1, settings.search_moments, seed)
    rows = known[drawn]
    # A search on all the rows shares their bins with the final fit.
    sample = part.take(rows, sampling_weights) if grid and len(rows) < len(outcomes) else part
    if not grid or not sample.has_enough_per_class(outcomes[rows], max(MIN_GROUPS_PER_CLASS, 2 * settings.folds)):
        chosen = _settings_without_search(settings.learner, grid)
        return LabelFit(fit_model(settings.learner, chosen, train, tuning, seed), [])

    is_default_boosting = settings.search == "default" and settings.learner == "xgboost"
    if is_default_boosting:
        grid = [{**candidate, "learning_rate": _QUICK_LEARNING_RATE} for candidate in grid]
    trials = cross_validate(settings, grid, (sample, outcomes[rows]), seed)
    best = max(trials, key=lambda trial: trial.auroc)
    chosen = best.settings
    if is_default_boosting and "n_estimators" in chosen:
        chosen = _with_final_learning_rate(chosen)
        # A fit on many more moments than the search saw finds its number of rounds by early stopping.
        if len(rows) < len(known) / 2 and can_stop_early(tuning):
            del chosen["n_estimators"]
    # Out-of-fold scores can calibrate only if positives and negatives were sampled at the same rate.
    class_weights = [sample.weights[outcomes[rows] == outcome].max() for outcome in (0, 1)]
    is_evenly_weighted = np.ptp(class_weights) < _EVEN_WEIGHT_TOLERANCE * max(class_weights)
    return LabelFit(
        fit_model(settings.learner, chosen, train, tuning, seed),
        [trial.row(is_chosen=trial is best) for trial in trials],
        (rows, best.out_of_fold_scores) if is_evenly_weighted else None,
    )


def _settings_without_search(learner: str, grid: list[Hyperparameters]) -> Hyperparameters:
    """Return the settings for a label that has no grid, or too few subjects to compare candidates."""
    if len(grid) == 1:
        return grid[0]
    if not grid and learner == "xgboost":
        return {"learning_rate": _QUICK_LEARNING_RATE}
    return {}


def _with_final_learning_rate(chosen: Hyperparameters) -> Hyperparameters:
    """Lower the learning rate and add rounds to match. Smaller steps do a little better, and are affordable once."""
    rounds = chosen["n_estimators"] * _QUICK_LEARNING_RATE / _FINAL_LEARNING_RATE * _ROUNDS_FACTOR_FOR_ALL_FOLDS
    return {**chosen, "learning_rate": _FINAL_LEARNING_RATE, "n_estimators": round(rounds)}
