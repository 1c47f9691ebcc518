"""Fitting one label: a cross-validated grid search, then a final fit on all training moments.

Folds keep each subject and each matched set whole.
"""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xgboost
from numpy.typing import NDArray
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold

from forechart.cluster import current_client
from forechart.errors import StudyError
from forechart.features.tabular import Matrix
from forechart.models.haim.distributed import Rows, boost_on_cluster
from forechart.models.haim.grids import DEFAULT_GRIDS, HAIM_GRID, check_grid
from forechart.models.haim.learners import (
    BINS,
    Hyperparameters,
    LabelModel,
    Linear,
    Outcomes,
    Trees,
    early_stopping_rounds,
    tree_parameters,
)
from forechart.models.haim.settings import HaimSettings
from forechart.progress import step

MIN_GROUPS_PER_CLASS = 10  # subjects or matched sets of each class, below which a comparison is noise
_MAX_POSITIVE_FRACTION = 0.25  # of a subsample, unless positives are more common than that
_EVEN_WEIGHT_TOLERANCE = 0.05  # weights count as even if their range is under this fraction of the largest
_MIN_CELLS_FOR_CLUSTER = 20_000_000  # a smaller feature matrix is not sent to a cluster

_ROUNDS_WITHOUT_EARLY_STOPPING = 100
_MAX_ROUNDS = 2000
_ROUNDS_PER_CHECK = 10
_CV_PATIENCE = 40  # in rounds
_CV_MIN_IMPROVEMENT = 1e-5  # in log loss

_LEARNING_RATE_WITHOUT_SEARCH = 0.1
_FINAL_LEARNING_RATE = 0.025
_ROUNDS_FACTOR_FOR_FINAL_RATE = 2  # the final learning rate is half that of the search
_ROUNDS_FACTOR_FOR_ALL_FOLDS = 1.15  # the final fit has more moments than a training fold

Fold = tuple[NDArray[np.intp], NDArray[np.intp]]  # training rows and validation rows


@dataclass
class FeatureSet:
    """The feature matrix of one split, with each moment's group and sample weight.

    Weights add up to about one per stay or subject, so a setting means the same however often each is scored.
    """

    matrix: Matrix
    groups: NDArray[np.integer]  # the subject or matched set
    weights: NDArray[np.float64]
    reference: "FeatureSet | None" = None  # the training part, whose bin edges this one uses

    @cached_property
    def _binned(self) -> xgboost.QuantileDMatrix:
        reference = self.reference._binned if self.reference else None
        return xgboost.QuantileDMatrix(self.matrix, max_bin=BINS, ref=reference)

    def to_dmatrix(self, outcomes: Outcomes) -> xgboost.QuantileDMatrix:
        """Return the binned matrix with these outcomes as its labels, and a weight of 0 where they are unknown.

        Features are binned once for all labels, so each call relabels the same object.
        """
        self._binned.set_info(label=outcomes.clip(0), weight=(outcomes >= 0) * self.weights)
        return self._binned

    def take(
        self,
        rows: NDArray[np.integer],
        sampling_weights: NDArray[np.float64] | float = 1,
    ) -> "FeatureSet":
        """Return these rows, with their weights multiplied by the number of rows that each stands for."""
        return FeatureSet(self.matrix[rows], self.groups[rows], self.weights[rows] * sampling_weights)

    def has_enough_per_class(self, outcomes: Outcomes, fewest: int = MIN_GROUPS_PER_CLASS) -> bool:
        """Return whether the positives and the negatives each come from at least `fewest` groups."""
        return all(len(np.unique(self.groups[outcomes == outcome])) >= fewest for outcome in (0, 1))


Labelled = tuple[FeatureSet, Outcomes]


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


def candidates(settings: HaimSettings, labels: int) -> list[Hyperparameters]:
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
    else:
        grid = DEFAULT_GRIDS[settings.learner]
    check_grid(grid, settings.learner)
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def grouped_folds(outcomes: Outcomes, groups: NDArray[np.integer], folds: int, seed: int) -> list[Fold]:
    """Split rows into stratified folds that keep each group whole."""
    return list(StratifiedGroupKFold(folds, shuffle=True, random_state=seed).split(groups, outcomes, groups))


def subsample(positive: NDArray[np.bool_], most: int, seed: int) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Subsample to at most `most` rows, and return them with their inverse-probability weights.

    Rare positives are all kept, up to a quarter of the rows.
    """
    if len(positive) <= most:
        return np.arange(len(positive)), np.ones(len(positive))
    positive_rows, negative_rows = np.flatnonzero(positive), np.flatnonzero(~positive)
    room_for_positives = max(int(most * _MAX_POSITIVE_FRACTION), round(most * positive.mean()))
    kept_positives = min(len(positive_rows), room_for_positives)
    kept_negatives = most - kept_positives

    random = np.random.default_rng(seed)
    drawn = [random.permutation(positive_rows)[:kept_positives], random.permutation(negative_rows)[:kept_negatives]]
    rows = np.sort(np.concatenate(drawn))
    positive_weight = len(positive_rows) / max(1, kept_positives)
    negative_weight = len(negative_rows) / max(1, kept_negatives)
    return rows, np.where(positive[rows], positive_weight, negative_weight)


def fit_label(
    settings: HaimSettings, grid: list[Hyperparameters], train: Labelled, tuning: Labelled, seed: int
) -> LabelFit:
    """Choose the best candidate of the grid on a subsample, then fit it on all training moments."""
    part, outcomes = train
    known = np.flatnonzero(outcomes >= 0)
    columns = part.matrix.shape[1]
    if len(np.unique(outcomes[known])) < 2 or not columns:  # nothing can be learned but the outcome rate
        return LabelFit(Linear.constant(columns, _smoothed_rate(np.sum(outcomes == 1), len(known))), [])

    tuning_part, tuning_outcomes = tuning
    early_stopping_set = tuning if tuning_part.has_enough_per_class(tuning_outcomes) else None
    drawn, sampling_weights = subsample(outcomes[known] == 1, settings.search_moments, seed)
    rows = known[drawn]
    sample = part.take(rows, sampling_weights) if grid else part
    if not grid or not sample.has_enough_per_class(outcomes[rows], max(MIN_GROUPS_PER_CLASS, 2 * settings.folds)):
        chosen = _settings_without_search(settings.learner, grid)
        return LabelFit(_fit(settings.learner, chosen, train, early_stopping_set, seed), [])

    trials = _search(settings, grid, (sample, outcomes[rows]), seed)
    best = max(trials, key=lambda trial: trial.auroc)
    chosen = best.settings
    if settings.search == "default" and settings.learner == "xgboost":
        chosen = _with_final_learning_rate(chosen)
        # A fit on many more moments than the search saw finds its number of rounds by early stopping.
        if len(rows) < len(known) / 2 and early_stopping_set:
            del chosen["n_estimators"]
    # Out-of-fold scores can calibrate only if positives and negatives were sampled at the same rate.
    class_weights = [sample.weights[outcomes[rows] == outcome].max() for outcome in (0, 1)]
    is_evenly_weighted = np.ptp(class_weights) < _EVEN_WEIGHT_TOLERANCE * max(class_weights)
    return LabelFit(
        _fit(settings.learner, chosen, train, early_stopping_set, seed),
        [trial.row(is_chosen=trial is best) for trial in trials],
        (rows, best.out_of_fold_scores) if is_evenly_weighted else None,
    )


def _smoothed_rate(positives: float, total: float) -> float:
    """Return the outcome rate with half an outcome added to each class, so that it is never 0 or 1."""
    return float((positives + 0.5) / (total + 1))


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
    trials = []
    with step("Searching settings", len(grid)) as advance:
        for candidate in grid:
            if stops_early:
                rounds, models = _boost_folds_together(candidate, fold_sets, seed)
                candidate = {**candidate, "n_estimators": rounds}
            else:
                models = [_fit(settings.learner, candidate, train, None, seed) for train, _ in fold_sets]
            trials.append(_score_out_of_fold(candidate, models, sample, folds))
            advance(1)
    return trials


def _split(sample: Labelled, fold: Fold) -> tuple[Labelled, Labelled]:
    """Return a fold's training set, and its validation set, which takes the training set's bins."""
    (part, outcomes), (train_rows, validation_rows) = sample, fold
    train = part.take(train_rows)
    validation = replace(part.take(validation_rows), reference=train)
    return (train, outcomes[train_rows]), (validation, outcomes[validation_rows])


def _score_out_of_fold(
    candidate: Hyperparameters, models: list[LabelModel], sample: Labelled, folds: list[Fold]
) -> _Trial:
    """Score each fold's validation rows with that fold's model, and average the AUROC over the folds.

    The folds' base rates differ in just the way that would count against an AUROC of the pooled scores.
    """
    part, outcomes = sample
    scores = np.empty(len(outcomes), np.float32)
    aurocs = []
    for model, (_, rows) in zip(models, folds, strict=True):
        scores[rows] = model.predict(part.matrix[rows])
        if len(np.unique(outcomes[rows])) > 1:
            aurocs.append(roc_auc_score(outcomes[rows], scores[rows]))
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
    if learner == "logistic":
        known = slice(None) if (outcomes >= 0).all() else outcomes >= 0  # a slice does not copy the matrix
        return Linear.fit(part.matrix[known], outcomes[known], chosen, part.weights[known])

    parameters = _xgboost_parameters(learner, chosen, train, seed)
    if "n_estimators" in parameters:
        rounds, early_stopping_set = parameters.pop("n_estimators"), None
    else:
        rounds = _MAX_ROUNDS if early_stopping_set else _ROUNDS_WITHOUT_EARLY_STOPPING
    if current_client() and part.matrix.size >= _MIN_CELLS_FOR_CLUSTER:
        early_stopping_rows = _as_arrays(early_stopping_set) if early_stopping_set else None
        booster = boost_on_cluster(parameters, rounds, _as_arrays(train), early_stopping_rows)
    else:
        booster = _boost_locally(parameters, rounds, train, early_stopping_set)
    booster.set_attr(averages_outcomes=None if learner == "xgboost" else "yes")  # read by `Trees.contributions`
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
    rate = _smoothed_rate(float(part.weights @ (outcomes == 1)), float(part.weights @ (outcomes >= 0)))
    return tree_parameters(learner, chosen, part.matrix.shape[1], rate, seed)


def _as_arrays(labelled: Labelled) -> Rows:
    """Return features, outcomes and weights, with a weight of 0 where the outcome is unknown."""
    part, outcomes = labelled
    return part.matrix, outcomes.clip(0), (outcomes >= 0) * part.weights
