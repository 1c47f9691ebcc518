"""Fitting one label: a cross-validated grid search, then a final fit on all training moments.

Folds keep each subject and each matched set whole.
"""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xgboost
from numpy.typing import NDArray
from sklearn.metrics import log_loss, roc_auc_score

from forechart.cluster import current_client
from forechart.errors import StudyError
from forechart.models.haim.distributed import Rows, boost_on_cluster
from forechart.models.haim.feature_set import MIN_GROUPS_PER_CLASS, Labelled
from forechart.models.haim.grids import CANDIDATES_WITH_TERMS, DEFAULT_GRIDS, HAIM_GRID, check_grid
from forechart.models.haim.learners import (
    LabelModel,
    Trees,
    early_stopping_rounds,
    tree_parameters,
)
from forechart.models.haim.selection import with_selected_columns
from forechart.models.haim.settings import HaimSettings
from forechart.models.linear import Hyperparameters, Linear, smoothed_rate
from forechart.models.sampling import Fold, grouped_folds, subsample
from forechart.progress import step
from forechart.timeline.schema import MIN_SUBJECTS

_EVEN_WEIGHT_TOLERANCE = 0.05  # weights count as even if their range is under this fraction of the largest
_MIN_CELLS_FOR_CLUSTER = 20_000_000  # a smaller feature matrix is not sent to a cluster

_ROUNDS_WITHOUT_EARLY_STOPPING = 100
_ROUNDS_FOR_SELECTED = 200
_GROUPS_TO_STOP_SELECTED = 100  # of each class
_MAX_ROUNDS = 2000
_MAX_LEAF_FLOOR = 0.1  # as a fraction of the root's Hessian
_ROUNDS_PER_CHECK = 10
_CV_PATIENCE = 40  # in rounds
_CV_MIN_IMPROVEMENT = 1e-5  # in log loss

_LEARNING_RATE_WITHOUT_SEARCH = 0.1
_FINAL_LEARNING_RATE = 0.025
_ROUNDS_FACTOR_FOR_FINAL_RATE = 2  # the final learning rate is half that of the search
_ROUNDS_FACTOR_FOR_ALL_FOLDS = 1.15  # the final fit has more moments than a training fold


@dataclass(frozen=True)
class LabelFit:
    """One label's fitted model, and the record of the search that chose its settings."""

    model: LabelModel
    trials: list[dict[str, Any]]  # one row per candidate
    # Training rows and their out-of-fold scores, if the search ran on an evenly weighted sample.
    out_of_fold: tuple[NDArray[np.integer], NDArray[np.float32]] | None = None


@dataclass(frozen=True)
class _Trial:
    """The cross-validated result of one candidate."""

    settings: Hyperparameters
    auroc: float
    out_of_fold_scores: NDArray[np.float32]

    def row(self, is_chosen: bool) -> dict[str, Any]:
        description = ", ".join(f"{name} = {value:g}" for name, value in self.settings.items())
        return {"settings": description, "auroc": self.auroc, "chosen": is_chosen}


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
    sample = part.take(rows, sampling_weights) if grid else part
    if not grid or not sample.has_enough_per_class(outcomes[rows], max(MIN_GROUPS_PER_CLASS, 2 * settings.folds)):
        chosen = _settings_without_search(settings.learner, grid)
        return LabelFit(_fit_final(settings.learner, chosen, train, tuning, seed), [])

    trials = _search(settings, grid, (sample, outcomes[rows]), seed)
    best = max(trials, key=lambda trial: trial.auroc)
    chosen = best.settings
    if settings.search == "default" and settings.learner == "xgboost" and "n_estimators" in chosen:
        chosen = _with_final_learning_rate(chosen)
        # A fit on many more moments than the search saw finds its number of rounds by early stopping.
        if len(rows) < len(known) / 2 and _can_stop_early(tuning):
            del chosen["n_estimators"]
    # Out-of-fold scores can calibrate only if positives and negatives were sampled at the same rate.
    class_weights = [sample.weights[outcomes[rows] == outcome].max() for outcome in (0, 1)]
    is_evenly_weighted = np.ptp(class_weights) < _EVEN_WEIGHT_TOLERANCE * max(class_weights)
    return LabelFit(
        _fit_final(settings.learner, chosen, train, tuning, seed),
        [trial.row(is_chosen=trial is best) for trial in trials],
        (rows, best.out_of_fold_scores) if is_evenly_weighted else None,
    )


def _fit_final(learner: str, chosen: Hyperparameters, train: Labelled, tuning: Labelled, seed: int) -> LabelModel:
    """Fit the model that is kept. It stops early if the tuning split has enough of each class."""
    if learner == "logistic":
        return _fit(learner, chosen, train, None, seed)
    selection, selected, selected_tuning = with_selected_columns(train, tuning)
    model = _fit(learner, chosen, selected, selected_tuning if _can_stop_early(tuning) else None, seed)
    if not isinstance(model, Trees):
        return Linear.constant(train[1])
    return model.reading(selection) if selection else model


def _can_stop_early(tuning: Labelled) -> bool:
    """Return whether the tuning split is large enough. Trees on selected columns overfit slowly, and so need more."""
    part, outcomes = tuning
    fewest = _GROUPS_TO_STOP_SELECTED if part.rows.terms.shape[1] else MIN_GROUPS_PER_CLASS
    return part.has_enough_per_class(outcomes, fewest)


def _settings_without_search(learner: str, grid: list[Hyperparameters]) -> Hyperparameters:
    """Return the settings for a label that has no grid, or too few subjects to compare candidates."""
    if len(grid) == 1:
        return grid[0]
    if not grid and learner == "xgboost":
        return {"learning_rate": _LEARNING_RATE_WITHOUT_SEARCH}
    return {}


def _with_final_learning_rate(chosen: Hyperparameters) -> Hyperparameters:
    """Lower the learning rate and add rounds to match. Smaller steps do a little better, and are affordable once."""
    rounds = chosen["n_estimators"] * _ROUNDS_FACTOR_FOR_FINAL_RATE * _ROUNDS_FACTOR_FOR_ALL_FOLDS
    return {**chosen, "learning_rate": _FINAL_LEARNING_RATE, "n_estimators": round(rounds)}


def _search(settings: HaimSettings, grid: list[Hyperparameters], sample: Labelled, seed: int) -> list[_Trial]:
    """Cross-validate every candidate on the same folds."""
    part, outcomes = sample
    folds = grouped_folds(outcomes, part.groups, settings.folds, seed)
    stops_early = settings.learner == "xgboost" and "n_estimators" not in grid[0]
    fold_sets = [_split(sample, fold) for fold in folds]  # built once, so that they are binned once for all candidates
    if settings.learner == "logistic":  # which selects its own terms
        return _search_linear(grid, fold_sets, folds)
    fold_sets = [with_selected_columns(*fold)[1:] for fold in fold_sets]
    if not all(train.rows.dense.shape[1] for (train, _), _ in fold_sets):  # XGBoost needs a column
        stops_early = False
    trials = []
    with step("Searching settings", len(grid)) as advance:
        for candidate in grid:
            if stops_early:
                rounds, models = _boost_folds_together(candidate, fold_sets, seed)
                candidate = {**candidate, "n_estimators": rounds}
            else:
                models = [_fit(settings.learner, candidate, train, None, seed) for train, _ in fold_sets]
            trials.append(_score_out_of_fold(candidate, models, fold_sets, folds))
            advance(1)
    return trials


def _search_linear(
    grid: list[Hyperparameters], fold_sets: list[tuple[Labelled, Labelled]], folds: list[Fold]
) -> list[_Trial]:
    """Cross-validate logistic regressions a fold at a time, so that all candidates share its design matrix."""
    by_fold = []
    with step("Searching settings", len(folds)) as advance:
        for (part, outcomes), _ in fold_sets:
            by_fold.append(Linear.fit_each(part.rows, outcomes, grid, part.weights))
            advance(1)
    return [
        _score_out_of_fold(candidate, [models[number] for models in by_fold], fold_sets, folds)
        for number, candidate in enumerate(grid)
    ]


def _split(sample: Labelled, fold: Fold) -> tuple[Labelled, Labelled]:
    """Return a fold's training set, and its validation set, which takes the training set's bins."""
    (part, outcomes), (train_rows, validation_rows) = sample, fold
    train = part.take(train_rows)
    validation = replace(part.take(validation_rows), reference=train)
    return (train, outcomes[train_rows]), (validation, outcomes[validation_rows])


def _score_out_of_fold(
    candidate: Hyperparameters, models: list[LabelModel], fold_sets: list[tuple[Labelled, Labelled]], folds: list[Fold]
) -> _Trial:
    """Score each fold's validation rows with that fold's model, and average the AUROC over the folds.

    The folds' base rates differ in just the way that would count against an AUROC of the pooled scores.
    """
    scores = np.empty(sum(len(rows) for _, rows in folds), np.float32)
    aurocs = []
    for model, (_, (part, outcomes)), (_, rows) in zip(models, fold_sets, folds, strict=True):
        scores[rows] = model.predict(part.rows)
        if len(np.unique(outcomes)) > 1:
            aurocs.append(roc_auc_score(outcomes, scores[rows]))
    return _Trial(candidate, float(np.mean(aurocs)), scores)


def _boost_folds_together(
    candidate: Hyperparameters, folds: list[tuple[Labelled, Labelled]], seed: int
) -> tuple[int, list[LabelModel]]:
    """Boost on all folds until their joint validation loss stops falling. Return the rounds and each fold's model.

    The folds stop together, so that none is scored on rows that alone chose its number of rounds. `xgboost.cv` does
    this job too, but it cannot take binned matrices, and on dense features it took 1.7 times the memory.
    """
    matrices = [[part.to_dmatrix(outcomes) for part, outcomes in fold] for fold in folds]
    boosters = [
        xgboost.Booster(_xgboost_parameters("xgboost", candidate, train, seed), both)
        for (train, _), both in zip(folds, matrices, strict=True)
    ]
    outcomes = np.concatenate([outcomes for _, (_, outcomes) in folds])
    weights = np.concatenate([validation.weights for _, (validation, _) in folds])
    best_loss, best_rounds = np.inf, 0
    for rounds in range(_ROUNDS_PER_CHECK, _MAX_ROUNDS + 1, _ROUNDS_PER_CHECK):
        scores = []
        for booster, (train, validation) in zip(boosters, matrices, strict=True):
            for iteration in range(rounds - _ROUNDS_PER_CHECK, rounds):
                booster.update(train, iteration)
            scores.append(booster.predict(validation))
        loss = log_loss(outcomes, np.concatenate(scores), sample_weight=weights)
        if loss < best_loss - _CV_MIN_IMPROVEMENT:
            best_loss, best_rounds = loss, rounds
        elif rounds - best_rounds >= _CV_PATIENCE:
            break
    return best_rounds, [Trees(booster[:best_rounds]) for booster in boosters]


def _fit(
    learner: str, chosen: Hyperparameters, train: Labelled, early_stopping_set: Labelled | None, seed: int
) -> LabelModel:
    """Fit one model. Boosting stops early only if the settings leave the number of rounds open."""
    part, outcomes = train
    if learner == "logistic" or not part.rows.dense.shape[1]:  # with no features, it is constant
        return Linear.fit(part.rows, outcomes, chosen, part.weights)

    parameters = _xgboost_parameters(learner, chosen, train, seed)
    if "n_estimators" in parameters:
        rounds, early_stopping_set = parameters.pop("n_estimators"), None
    elif early_stopping_set:
        rounds = _MAX_ROUNDS
    else:
        rounds = _ROUNDS_WITHOUT_EARLY_STOPPING if part.column_weights is None else _ROUNDS_FOR_SELECTED
    if current_client() and part.rows.dense.size >= _MIN_CELLS_FOR_CLUSTER:
        early_stopping_rows = _as_arrays(early_stopping_set) if early_stopping_set else None
        booster = boost_on_cluster(parameters, rounds, _as_arrays(train), early_stopping_rows, part.column_weights)
    else:
        booster = _boost_locally(parameters, rounds, train, early_stopping_set)
    booster.set_attr(averages_outcomes=None if learner == "xgboost" else "yes")  # read by `Trees.attributions`
    return Trees(booster)


def _boost_locally(
    parameters: dict[str, Any], rounds: int, train: Labelled, early_stopping_set: Labelled | None
) -> xgboost.Booster:
    """Boost in this process. With early stopping, keep only the trees up to the best round."""
    part, outcomes = train
    if early_stopping_set is None:
        return xgboost.train(parameters, part.to_dmatrix(outcomes), rounds)
    tuning_part, tuning_outcomes = early_stopping_set
    booster = xgboost.train(
        parameters,
        part.to_dmatrix(outcomes),
        rounds,
        evals=[(tuning_part.to_dmatrix(tuning_outcomes), "tuning")],
        early_stopping_rounds=early_stopping_rounds(parameters),
        verbose_eval=False,
    )
    return booster[: booster.best_iteration + 1]


def _xgboost_parameters(learner: str, chosen: Hyperparameters, train: Labelled, seed: int) -> dict[str, Any]:
    """Return XGBoost's parameters for a model that starts from the weighted outcome rate."""
    part, outcomes = train
    total_weight = float(part.weights @ (outcomes >= 0))
    rate = smoothed_rate(float(part.weights @ (outcomes == 1)), total_weight)
    parameters = tree_parameters(
        learner, chosen, part.rows.dense.shape[1], rate, seed, selected=part.column_weights is not None
    )
    if learner == "xgboost" and "min_child_weight" not in chosen:
        # A rare outcome in a small cohort has so little Hessian that the usual floor would allow no split at all.
        hessian = total_weight * rate * (1 - rate)
        parameters["min_child_weight"] = min(parameters.get("min_child_weight", 1), _MAX_LEAF_FLOOR * hessian)
    return parameters


def _as_arrays(labelled: Labelled) -> Rows:
    """Return features, outcomes and weights, with a weight of 0 where the outcome is unknown."""
    part, outcomes = labelled
    return part.rows.dense, outcomes.clip(0), (outcomes >= 0) * part.weights
