"""Fitting one label: a grid search over folds that keep subjects and matched sets whole, then a last fit."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xgboost
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold

from forechart.cluster import current_client
from forechart.errors import StudyError
from forechart.features.tabular import Matrix
from forechart.models.haim.distributed import Rows, boost_on_cluster
from forechart.models.haim.learners import BINS, Learned, Linear, Outcomes, Settings, Trees, tree_parameters
from forechart.progress import step
from forechart.study.models import HaimSettings
from forechart.study.section import suggestion

_GRIDS: dict[str, dict[str, tuple[float, ...]]] = {
    "xgboost": {"max_depth": (2, 5)},
    "forest": {"max_depth": (6, 12)},
    "tree": {"max_depth": (3, 5, 8)},
    "logistic": {"C": (0.001, 0.01, 0.1)},
    "haim": {"max_depth": (5, 6, 7, 8), "n_estimators": (200, 300), "learning_rate": (0.3, 0.1, 0.05)},
}
_XGBOOST_DEFAULTS = {"subsample": (1.0,), "colsample_bytree": (1.0,), "reg_lambda": (1.0,)}
_TREE_SETTINGS = {
    **dict.fromkeys(["max_depth", "n_estimators"], (1, 100_000)),
    **dict.fromkeys(["learning_rate", "subsample", "colsample_bytree", "colsample_bynode"], (1e-6, 1)),
    **dict.fromkeys(["min_child_weight", "reg_lambda", "reg_alpha", "gamma"], (0, 1e9)),
}
MIN_GROUPS_PER_CLASS = 10  # subjects or matched sets of each class, below which a comparison is noise
_ROUNDS_WITHOUT_EARLY_STOPPING = 100
_MOST_ROUNDS = 2000
_PATIENCE = 40
_MIN_LOSS_IMPROVEMENT = 1e-5
_CELLS_WORTH_SPREADING = 20_000_000


@dataclass
class Part:
    """Features, with each moment's group and weight. One set of bins serves every label.

    Weights add up to the number of stays or subjects, so a setting means the same however often each is scored.
    """

    matrix: Matrix
    groups: NDArray[np.integer]
    weights: NDArray[np.float64]
    reference: "Part | None" = None

    @cached_property
    def _binned(self) -> xgboost.QuantileDMatrix:
        return xgboost.QuantileDMatrix(
            self.matrix, max_bin=BINS, ref=self.reference._binned if self.reference else None
        )

    def labelled(self, outcomes: Outcomes) -> xgboost.QuantileDMatrix:
        self._binned.set_info(label=outcomes.clip(0), weight=(outcomes >= 0) * self.weights)
        return self._binned

    def take(
        self,
        rows: NDArray[np.integer],
        stand_for: NDArray[np.float64] | float = 1,
        reference: "Part | None" = None,
    ) -> "Part":
        return Part(self.matrix[rows], self.groups[rows], self.weights[rows] * stand_for, reference)

    def has_enough_per_class(self, outcomes: Outcomes, fewest: int = MIN_GROUPS_PER_CLASS) -> bool:
        return all(len(np.unique(self.groups[outcomes == outcome])) >= fewest for outcome in (0, 1))


Labelled = tuple[Part, Outcomes]


@dataclass(frozen=True)
class Outcome:
    learned: Learned
    trials: list[dict[str, Any]]
    out_of_fold: tuple[NDArray[np.integer], NDArray[np.float32]] | None = (
        None  # rows and their scores, if the rows are an even sample
    )


def candidates(settings: HaimSettings, labels: int) -> list[Settings]:
    """With several labels the default is no search, which would multiply the cost by the folds and the grid."""
    grid = settings.search
    if grid == "none" or (grid == "default" and labels > 1):
        return []
    if grid == "haim" and settings.learner != "xgboost":
        raise StudyError('search = "haim" is a grid for XGBoost.', "Remove it, or the learner.")
    if isinstance(grid, str):
        grid = _GRIDS[settings.learner] if grid == "default" else _GRIDS["haim"] | _XGBOOST_DEFAULTS
    allowed = {"C": (1e-9, 1e9)} if settings.learner == "logistic" else _TREE_SETTINGS
    for name, values in grid.items():
        if name not in allowed:
            raise StudyError(f"search: '{name}' is no setting of {settings.learner}.", suggestion(name, [*allowed]))
        low, high = allowed[name]
        if not values or not all(low <= value <= high and (low != 1 or value == int(value)) for value in values):
            raise StudyError(f"search: {name} needs {'whole ' * (low == 1)}values from {low:g} to {high:g}.")
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def grouped_folds(
    outcomes: Outcomes, groups: NDArray[np.integer], folds: int, seed: int
) -> list[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    return list(StratifiedGroupKFold(folds, shuffle=True, random_state=seed).split(groups, outcomes, groups))


def thin(positive: NDArray[np.bool_], most: int, seed: int) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """At most so many rows, and how many each stands for. Rare positives are kept, up to a quarter of the rows."""
    if len(positive) <= most:
        return np.arange(len(positive)), np.ones(len(positive))
    random = np.random.default_rng(seed)
    positives = min(int(positive.sum()), max(most // 4, round(most * positive.mean())))
    drawn = [
        random.permutation(np.flatnonzero(own))[:count]
        for own, count in ((positive, positives), (~positive, most - positives))
    ]
    rows = np.sort(np.concatenate(drawn))
    return rows, np.where(
        positive[rows], positive.sum() / max(1, positives), (~positive).sum() / max(1, most - positives)
    )


def fit_label(settings: HaimSettings, grid: list[Settings], train: Labelled, tuning: Labelled, seed: int) -> Outcome:
    part, outcomes = train
    known = np.flatnonzero(outcomes >= 0)
    if len(np.unique(outcomes[known])) < 2 or not part.matrix.shape[1]:
        rate = (np.sum(outcomes == 1) + 0.5) / (len(known) + 1)
        return Outcome(Linear.constant(part.matrix.shape[1], float(rate)), [])
    early_stopping_set = tuning if tuning[0].has_enough_per_class(tuning[1]) else None
    drawn, stand_for = thin(outcomes[known] == 1, settings.search_moments, seed)
    rows = known[drawn]
    sample = part.take(rows, stand_for) if grid else part
    if not grid or not sample.has_enough_per_class(outcomes[rows], max(MIN_GROUPS_PER_CLASS, 2 * settings.folds)):
        chosen = (
            grid[0]
            if len(grid) == 1
            else {}
            if grid
            else {"learning_rate": 0.1}
            if settings.learner == "xgboost"
            else {}
        )
        return Outcome(_fit(settings.learner, chosen, train, early_stopping_set, seed), [])

    trials, scores, chosen = _search(settings, grid, (sample, outcomes[rows]), seed)
    if settings.search == "default" and settings.learner == "xgboost":
        # Smaller steps do a little better, and are affordable once. A fit on more moments than the
        # search saw needs its own number of rounds.
        chosen = {**chosen, "learning_rate": 0.025, "n_estimators": round(chosen["n_estimators"] * 2 * 1.15)}
        if len(rows) < len(known) / 2 and early_stopping_set:
            del chosen["n_estimators"]
    return Outcome(
        _fit(settings.learner, chosen, train, early_stopping_set, seed),
        trials,
        (rows, scores) if np.ptp(sample.weights) < 0.05 * sample.weights.max() else None,
    )


def _search(
    settings: HaimSettings, grid: list[Settings], sample: Labelled, seed: int
) -> tuple[list[dict[str, Any]], NDArray[np.float32], Settings]:
    part, outcomes = sample
    folds = grouped_folds(outcomes, part.groups, settings.folds, seed)
    stops_early = settings.learner == "xgboost" and "n_estimators" not in grid[0]
    # Built once, so that all candidates use the same bins. `xgboost.cv` makes its own.
    training_folds = [] if stops_early else [(part.take(inner), outcomes[inner]) for inner, _ in folds]
    results = []
    with step("Searching settings", len(grid)) as advance:
        for candidate in grid:
            if stops_early:
                candidate, learned = _boost_with_cv(candidate, sample, folds, seed)
            else:
                learned = [_fit(settings.learner, candidate, fold, None, seed) for fold in training_folds]
            scores = np.empty(len(outcomes), np.float32)
            for (_, outer), one in zip(folds, learned, strict=True):
                scores[outer] = one.predict(part.matrix[outer])
            # By fold, as the folds' base rates differ in just the way that would count against a pooled figure.
            aurocs = [roc_auc_score(outcomes[outer], scores[outer]) for _, outer in folds if np.ptp(outcomes[outer])]
            results.append((float(np.mean(aurocs)), scores, candidate))
            advance(1)
    _, scores, chosen = max(results, key=lambda result: result[0])
    trials = [
        {
            "settings": ", ".join(f"{k} = {v:g}" for k, v in tried.items()),
            "auroc": auroc,
            "chosen": tried is chosen,
        }
        for auroc, _, tried in results
    ]
    return trials, scores, chosen


def _parameters(learner: str, chosen: Settings, train: Labelled, seed: int) -> dict[str, Any]:
    part, outcomes = train
    rate = (part.weights @ (outcomes == 1) + 0.5) / (part.weights @ (outcomes >= 0) + 1)
    return tree_parameters(learner, chosen, part.matrix.shape[1], float(rate), seed)


class _KeepFoldBoosters(xgboost.callback.TrainingCallback):
    """Keeps the booster of each fold, which `xgboost.cv` would discard."""

    boosters: list[xgboost.Booster]

    def after_training(self, model: Any) -> Any:
        self.boosters = [fold.bst for fold in model.cvfolds]
        return model


def _boost_with_cv(
    candidate: Settings, sample: Labelled, folds: list[tuple[NDArray[np.intp], NDArray[np.intp]]], seed: int
) -> tuple[Settings, list[Learned]]:
    """Boost on all folds in step, until their mean loss stops falling. No fold picks its own stop."""
    part, outcomes = sample
    kept = _KeepFoldBoosters()
    xgboost.cv(
        _parameters("xgboost", candidate, sample, seed),
        xgboost.DMatrix(part.matrix, outcomes, weight=part.weights),
        _MOST_ROUNDS,
        folds=folds,
        callbacks=[xgboost.callback.EarlyStopping(rounds=_PATIENCE, min_delta=_MIN_LOSS_IMPROVEMENT), kept],
        as_pandas=False,
    )
    rounds = kept.boosters[0].best_iteration + 1
    return {**candidate, "n_estimators": rounds}, [Trees(booster[:rounds]) for booster in kept.boosters]


def _rows_of(labelled: Labelled) -> Rows:
    part, outcomes = labelled
    return part.matrix, outcomes.clip(0), (outcomes >= 0) * part.weights


def _fit(learner: str, chosen: Settings, train: Labelled, early_stopping_set: Labelled | None, seed: int) -> Learned:
    part, outcomes = train
    if learner == "logistic":
        known = slice(None) if (outcomes >= 0).all() else outcomes >= 0
        return Linear.fit(part.matrix[known], outcomes[known], chosen, part.weights[known])
    parameters = _parameters(learner, chosen, train, seed)
    rounds = parameters.pop("n_estimators", None)
    if current_client() and part.matrix.size >= _CELLS_WORTH_SPREADING:
        booster = boost_on_cluster(
            parameters,
            rounds or (_MOST_ROUNDS if early_stopping_set else _ROUNDS_WITHOUT_EARLY_STOPPING),
            _rows_of(train),
            None if rounds or not early_stopping_set else _rows_of(early_stopping_set),
        )
    elif rounds or early_stopping_set is None:
        booster = xgboost.train(parameters, part.labelled(outcomes), rounds or _ROUNDS_WITHOUT_EARLY_STOPPING)
    else:
        booster = xgboost.train(
            parameters,
            part.labelled(outcomes),
            _MOST_ROUNDS,
            evals=[(early_stopping_set[0].labelled(early_stopping_set[1]), "tuning")],
            early_stopping_rounds=round(2 / parameters["learning_rate"]),
            verbose_eval=False,
        )
        booster = booster[: booster.best_iteration + 1]
    booster.set_attr(averages_outcomes=None if learner == "xgboost" else "yes")
    return Trees(booster)
