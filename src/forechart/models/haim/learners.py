"""HAIM's tree ensembles, which with `Linear` are its learners.

Single trees and random forests are also fitted by XGBoost, so that every model is stored without pickle.
"""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xgboost
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import logit

from forechart.features.rows import NO_COLUMNS, Columns, FeatureRows, Matrix
from forechart.models.linear import Attributions, Hyperparameters, Linear

BINS = 64  # per feature, in XGBoost's histograms
_MIN_COLUMNS_PER_TREE = 40
_MIN_COLUMN_FRACTION = 0.15
# Each split picks among a few columns, drawn by their strength, so that many weak terms and results get a say.
_FOR_SELECTED_COLUMNS = {
    "max_depth": 6,
    "subsample": 0.5,
    "colsample_bytree": 1,
    "min_child_weight": 0.2,
    "reg_lambda": 10,
}
_NODE_FRACTION, _COLUMNS_PER_NODE = 0.02, 6
_BOOTSTRAP_FRACTION = 0.632  # of the rows, that a bootstrap sample would contain
_TREES_PER_FOREST = 200
_PATIENCE_TIMES_LEARNING_RATE = 2
_PROBABILITY_MARGIN = 1e-6  # from 0 and 1, which keeps a logit finite


class Selection(NamedTuple):
    """The columns that one label's trees read: some of the dense features, and then some terms."""

    dense: Columns
    terms: Columns

    def __call__(self, rows: FeatureRows) -> Matrix:
        return np.hstack([rows.dense[:, self.dense], rows.terms[:, self.terms].toarray()])


@dataclass(frozen=True)
class Trees:
    """A fitted XGBoost model: boosted trees, a random forest or a single tree."""

    booster: xgboost.Booster

    @cached_property
    def _selection(self) -> Selection | None:
        saved = self.booster.attr("selection")
        return Selection(*(np.array(columns, np.int32) for columns in json.loads(saved))) if saved else None

    @property
    def selected_terms(self) -> Columns:
        return self._selection.terms if self._selection else NO_COLUMNS

    def reading(self, selection: Selection) -> "Trees":
        """Return the model with a record of the columns that it was fitted on."""
        self.booster.set_attr(selection=json.dumps([columns.tolist() for columns in selection]))
        return Trees(self.booster)

    def _matrix(self, rows: FeatureRows) -> Matrix:
        return self._selection(rows) if self._selection else rows.dense

    def predict(self, rows: FeatureRows) -> NDArray[np.float32]:
        """Return each row's score, from 0 to 1."""
        scores: NDArray[np.float32] = self.booster.inplace_predict(self._matrix(rows)).clip(0, 1)
        return scores

    def attributions(self, rows: FeatureRows) -> Attributions:
        """Return exact TreeSHAP values in logits."""
        matrix = xgboost.DMatrix(self._matrix(rows))
        values = self.booster.predict(matrix, pred_contribs=True).astype(np.float64)
        if self.booster.attr("averages_outcomes"):  # a single tree or a forest, whose output is a probability
            values = _rescale_to_logits(values)
        read = self._selection.dense if self._selection else np.arange(rows.dense.shape[1])
        dense = np.zeros(rows.dense.shape)
        dense[:, read] = values[:, : len(read)]
        selected = sparse.coo_array(values[:, len(read) : -1])
        terms = sparse.csr_array((selected.data, (selected.row, self.selected_terms[selected.col])), rows.terms.shape)
        return Attributions(dense, terms, values[:, -1])

    def save(self, stem: Path) -> None:
        stem.with_suffix(".ubj").write_bytes(self.booster.save_raw("ubj"))


def _rescale_to_logits(attributions: NDArray[np.float64]) -> NDArray[np.float64]:
    """Rescale attributions that add up to a probability, so that they add up to its logit."""
    low, high = _PROBABILITY_MARGIN, 1 - _PROBABILITY_MARGIN
    base = attributions[:, -1:].clip(low, high)
    probability = attributions.sum(1, keepdims=True)
    change = probability - base
    logit_change = logit(probability.clip(low, high)) - logit(base)
    scale = np.divide(logit_change, change, out=np.zeros_like(logit_change), where=np.abs(change) > 1e-9)
    return np.hstack([attributions[:, :-1] * scale, logit(base)])


LabelModel = Trees | Linear


def load_label_model(stem: Path) -> LabelModel:
    """Load the model that was saved at this path, which is given without its suffix."""
    if stem.with_suffix(".ubj").exists():
        return Trees(xgboost.Booster(model_file=bytearray(stem.with_suffix(".ubj").read_bytes())))
    return Linear.load(stem)


def tree_parameters(
    learner: str, settings: Hyperparameters, columns: int, rate: float, seed: int, *, selected: bool
) -> dict[str, Any]:
    """Return XGBoost's parameters for a learner: our defaults, overridden by `settings`.

    `rate` is the outcome rate from which the model starts. If the number of rounds is fixed, the result
    has it as `n_estimators`. `selected` says that the columns were selected for the label.
    """
    parameters = {"tree_method": "hist", "max_bin": BINS, "seed": seed, "base_score": rate, "verbosity": 0}
    parameters |= _default_parameters(learner, columns)
    if selected and learner == "xgboost":
        parameters |= _FOR_SELECTED_COLUMNS | {
            "colsample_bynode": min(1, max(_NODE_FRACTION, _COLUMNS_PER_NODE / columns))
        }
    for name, value in settings.items():
        parameters[name] = int(value) if value == int(value) else value  # XGBoost refuses a depth of 5.0
    if learner != "xgboost":  # all trees are grown side by side, in one round
        trees = parameters.get("n_estimators", _TREES_PER_FOREST) if learner == "forest" else 1
        parameters |= {"num_parallel_tree": trees, "n_estimators": 1}
    return parameters


def _default_parameters(learner: str, columns: int) -> dict[str, Any]:
    """Return our defaults for boosted trees, a random forest or a single tree."""
    if learner == "xgboost":
        return {
            "objective": "binary:logistic",
            "learning_rate": 0.05,
            "max_depth": 4,
            "subsample": 0.7,
            "colsample_bytree": min(1, max(_MIN_COLUMN_FRACTION, _MIN_COLUMNS_PER_TREE / columns)),
            "min_child_weight": 1,
            "reg_lambda": 5,
        }
    # One full-size step on squared error is a classical tree: each leaf holds its mean outcome.
    tree = {"objective": "reg:squarederror", "learning_rate": 1, "reg_lambda": 0, "min_child_weight": 5, "max_depth": 5}
    if learner == "forest":
        return tree | {"max_depth": 10, "subsample": _BOOTSTRAP_FRACTION, "colsample_bynode": 1 / math.sqrt(columns)}
    return tree


def early_stopping_rounds(parameters: dict[str, Any]) -> int:
    """Return the patience of early stopping, which is longer for a lower learning rate."""
    return round(_PATIENCE_TIMES_LEARNING_RATE / float(parameters["learning_rate"]))
