"""Fitting one label's model with given settings, in this process or on a cluster."""

from typing import Any

import xgboost

from forechart.cluster import current_client
from forechart.features.rows import FeatureRows
from forechart.models.haim.boosting import MAX_ROUNDS, Boosting, Margins, stop_early
from forechart.models.haim.distributed import Rows, boost_on_cluster
from forechart.models.haim.feature_set import MIN_GROUPS_PER_CLASS, FeatureSet, Labelled
from forechart.models.haim.learners import LabelModel, Trees, early_stopping_rounds, tree_parameters
from forechart.models.haim.selection import with_selected_columns
from forechart.models.linear import Hyperparameters, Linear, smoothed_rate

_MIN_CELLS_FOR_CLUSTER = 20_000_000  # a smaller feature matrix is not sent to a cluster
_ROUNDS_WITHOUT_EARLY_STOPPING = 100
_ROUNDS_FOR_SELECTED = 200
_GROUPS_TO_STOP_SELECTED = 100  # of each class
_MAX_LEAF_FLOOR = 0.1  # as a fraction of the root's Hessian


def fit_model(learner: str, chosen: Hyperparameters, train: Labelled, tuning: Labelled, seed: int) -> LabelModel:
    """Fit the model that is kept.

    Boosting stops early if the settings leave the number of rounds open, and the tuning split has enough of each class.
    """
    part, outcomes = train
    if learner == "logistic":
        return Linear.fit(part.rows, outcomes, chosen, part.weights)
    selection, selected = with_selected_columns(train)
    if not selected[0].rows.dense.shape[1]:  # XGBoost needs a column
        return Linear.constant(outcomes)

    parameters = xgboost_parameters(learner, chosen, selected, seed)
    early_stopping_set = None
    if "n_estimators" in parameters:
        rounds = parameters.pop("n_estimators")
    elif can_stop_early(tuning):
        unseen, unseen_outcomes = tuning
        rows = FeatureRows.of(selection(unseen.rows)) if selection else unseen.rows
        rounds, early_stopping_set = MAX_ROUNDS, (FeatureSet(rows, unseen.groups, unseen.weights), unseen_outcomes)
    else:
        rounds = _ROUNDS_FOR_SELECTED if selection else _ROUNDS_WITHOUT_EARLY_STOPPING
    booster = _boost(parameters, rounds, selected, early_stopping_set)
    booster.set_attr(averages_outcomes=None if learner == "xgboost" else "yes")  # read by `Trees.attributions`
    return Trees(booster).reading(selection) if selection else Trees(booster)


def can_stop_early(tuning: Labelled) -> bool:
    """Return whether the tuning split is large enough. Trees on selected columns overfit slowly, and so need more."""
    part, outcomes = tuning
    fewest = _GROUPS_TO_STOP_SELECTED if part.rows.terms.shape[1] else MIN_GROUPS_PER_CLASS
    return part.has_enough_per_class(outcomes, fewest)


def _boost(
    parameters: dict[str, Any], rounds: int, train: Labelled, early_stopping_set: Labelled | None
) -> xgboost.Booster:
    """Boost for so many rounds. With early stopping, keep only the trees up to the best round."""
    part, _ = train
    if current_client() and part.rows.dense.size >= _MIN_CELLS_FOR_CLUSTER:
        early_stopping_rows = _as_arrays(early_stopping_set) if early_stopping_set else None
        return boost_on_cluster(parameters, rounds, _as_arrays(train), early_stopping_rows, part.column_weights)

    boosting = Boosting(parameters, train)
    if early_stopping_set:
        unseen, unseen_outcomes = early_stopping_set
        unseen_margins = boosting.watch(unseen.rows.dense)

        def margins_after(rounds: int) -> Margins:
            boosting.grow_to(rounds)
            return unseen_margins()

        rounds, _ = stop_early(margins_after, unseen_outcomes, unseen.weights, early_stopping_rounds(parameters))
    boosting.grow_to(rounds)
    return boosting.booster(rounds)


def xgboost_parameters(learner: str, chosen: Hyperparameters, train: Labelled, seed: int) -> dict[str, Any]:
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
