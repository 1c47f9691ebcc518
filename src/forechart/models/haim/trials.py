"""Cross-validating a grid's candidates on the same folds, which keep each subject and each matched set whole.

On a cluster each fold is a task, except that the folds of a candidate that stops early are one task together.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from forechart.cluster import map_shards
from forechart.models.haim.boosting import Boosting, Margins, stop_early
from forechart.models.haim.feature_set import Labelled
from forechart.models.haim.fitting import xgboost_parameters
from forechart.models.haim.learners import early_stopping_rounds
from forechart.models.haim.selection import with_selected_columns
from forechart.models.haim.settings import HaimSettings
from forechart.models.linear import Hyperparameters, Linear
from forechart.models.sampling import Fold, grouped_folds
from forechart.progress import step

Item = TypeVar("Item")
Result = TypeVar("Result")
Scores = NDArray[np.float32]


@dataclass(frozen=True)
class Trial:
    """The cross-validated result of one candidate."""

    settings: Hyperparameters
    auroc: float
    out_of_fold_scores: Scores

    def row(self, is_chosen: bool) -> dict[str, Any]:
        description = ", ".join(f"{name} = {value:g}" for name, value in self.settings.items())
        return {"settings": description, "auroc": self.auroc, "chosen": is_chosen}


def cross_validate(settings: HaimSettings, grid: list[Hyperparameters], sample: Labelled, seed: int) -> list[Trial]:
    """Return a trial for each candidate. Where boosting stops early, the trial's settings gain the number of rounds."""
    part, outcomes = sample
    folds = grouped_folds(outcomes, part.groups, settings.folds, seed)
    if settings.learner == "logistic":  # which selects its own terms
        by_fold = _run(partial(_linear_scores, grid, sample), folds)
    else:
        trains = [with_selected_columns(_without_outcomes(sample, unseen))[1] for _, unseen in folds]
        if not all(train.rows.dense.shape[1] for train, _ in trains):  # XGBoost needs a column
            by_fold = [
                [Linear.constant(outcomes[seen]).predict(part.rows.take(unseen))] * len(grid) for seen, unseen in folds
            ]
        elif settings.learner == "xgboost" and "n_estimators" not in grid[0]:
            return _run(partial(_boost_folds_together, sample, trains, folds, seed), grid)
        else:
            by_fold = _run(partial(_tree_scores, settings.learner, grid, seed), list(zip(trains, folds, strict=True)))
    return [
        _trial(candidate, _out_of_fold(scores, folds), sample, folds)
        for candidate, scores in zip(grid, zip(*by_fold, strict=True), strict=True)
    ]


def _run(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    results = []
    with step("Searching settings", len(items)) as advance:
        for result in map_shards(work, items):
            results.append(result)
            advance(1)
    return results


def _without_outcomes(sample: Labelled, rows: NDArray[np.intp]) -> Labelled:
    """Hide these rows' outcomes. The rows stay, so that all folds share one binned matrix, and boosting scores them."""
    part, outcomes = sample
    hidden = outcomes.copy()
    hidden[rows] = -1
    return part, hidden


def _linear_scores(grid: list[Hyperparameters], sample: Labelled, fold: Fold) -> list[Scores]:
    """Return each logistic regression's scores for a fold's validation rows. All share one design matrix."""
    (part, outcomes), (seen, unseen) = sample, fold
    validation = part.rows.take(unseen)
    models = Linear.fit_each(part.rows.take(seen), outcomes[seen], grid, part.weights[seen])
    return [model.predict(validation) for model in models]


def _tree_scores(learner: str, grid: list[Hyperparameters], seed: int, job: tuple[Labelled, Fold]) -> list[Scores]:
    """Return each candidate's scores for a fold's validation rows, where the number of rounds is fixed."""
    train, (_, unseen) = job
    scores = []
    for candidate in grid:
        parameters = xgboost_parameters(learner, candidate, train, seed)
        rounds = parameters.pop("n_estimators")
        boosting = Boosting(parameters, train)
        boosting.grow_to(rounds)
        margins = boosting.margins[unseen]
        scores.append(expit(margins) if learner == "xgboost" else margins.clip(0, 1))
    return scores


def _boost_folds_together(
    sample: Labelled, trains: list[Labelled], folds: list[Fold], seed: int, candidate: Hyperparameters
) -> Trial:
    """Boost on all folds until their joint validation loss stops falling.

    The folds stop together, so that none is scored on rows that alone chose its number of rounds.
    """
    parameters = [xgboost_parameters("xgboost", candidate, train, seed) for train in trains]
    boostings = [Boosting(own, train) for own, train in zip(parameters, trains, strict=True)]

    def margins_after(rounds: int) -> Margins:
        for boosting in boostings:
            boosting.grow_to(rounds)
        return _out_of_fold([each.margins[unseen] for each, (_, unseen) in zip(boostings, folds, strict=True)], folds)

    part, outcomes = sample
    rounds, margins = stop_early(margins_after, outcomes, part.weights, early_stopping_rounds(parameters[0]))
    return _trial({**candidate, "n_estimators": rounds}, expit(margins), sample, folds)


def _out_of_fold(by_fold: Sequence[Scores], folds: list[Fold]) -> Scores:
    """Put the scores of each fold's validation rows in the sample's order."""
    return np.concatenate(by_fold)[np.argsort(np.concatenate([unseen for _, unseen in folds]))]


def _trial(candidate: Hyperparameters, scores: Scores, sample: Labelled, folds: list[Fold]) -> Trial:
    """Average the AUROC over the folds.

    The folds' base rates differ in just the way that would count against an AUROC of the pooled scores.
    """
    _, outcomes = sample
    aurocs = [roc_auc_score(outcomes[rows], scores[rows]) for _, rows in folds if len(np.unique(outcomes[rows])) > 1]
    return Trial(candidate, float(np.mean(aurocs)), scores)
