"""HAIM's tabular models: tree ensembles and logistic regression.

Single trees and random forests are also fitted by XGBoost, so that every model is stored without pickle.
"""

import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import xgboost
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file
from scipy.special import expit, logit
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from forechart.features.tabular import Matrix

Hyperparameters = dict[str, float]  # hyperparameters
Outcomes = NDArray[np.int8]  # 1, 0, or -1 for unknown

BINS = 64  # per feature, in XGBoost's histograms
_MIN_COLUMNS_PER_TREE = 40
_MIN_COLUMN_FRACTION = 0.15
_BOOTSTRAP_FRACTION = 0.632  # of the rows, that a bootstrap sample would contain
_TREES_PER_FOREST = 200
_PATIENCE_TIMES_LEARNING_RATE = 2
_PROBABILITY_MARGIN = 1e-6  # from 0 and 1, which keeps a logit finite

_DEFAULT_C = 0.01
_MAX_ITERATIONS = 300
_MIN_STD = 1e-6
_MAX_Z_SCORE = 5


@dataclass(frozen=True)
class Trees:
    """A fitted XGBoost model: boosted trees, a random forest or a single tree."""

    booster: xgboost.Booster

    def predict(self, matrix: Matrix) -> NDArray[np.float32]:
        """Return each row's score, from 0 to 1."""
        scores: NDArray[np.float32] = self.booster.inplace_predict(matrix).clip(0, 1)
        return scores

    def contributions(self, matrix: Matrix) -> NDArray[np.float64]:
        """Return exact TreeSHAP attributions in logits, with shape [rows, columns + 1] and the base value last."""
        attributions = self.booster.predict(xgboost.DMatrix(matrix), pred_contribs=True).astype(np.float64)
        if self.booster.attr("averages_outcomes"):  # a single tree or a forest, whose output is a probability
            return _rescale_to_logits(attributions)
        return attributions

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


@dataclass(frozen=True)
class Linear:
    """A fitted logistic regression on standardised features. A saved model stores these fields by name."""

    means: NDArray[np.float64]
    spreads: NDArray[np.float64]  # standard deviations
    weights: NDArray[np.float64]  # coefficients, with the intercept last

    @classmethod
    def fit(
        cls, matrix: Matrix, outcomes: Outcomes, settings: Hyperparameters, row_weights: NDArray[np.float64]
    ) -> Self:
        """Fit with an L2 penalty, whose inverse strength is the setting `C`."""
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # columns with no value
            means = np.nan_to_num(np.nanmean(matrix, 0, dtype=np.float64))
            stds = np.nan_to_num(np.nanstd(matrix, 0, dtype=np.float64))
        stds = np.where(stds > 0, stds, 1)
        # Scaling the weights is the same as setting C, which scikit-learn is renaming.
        scaled_weights = row_weights * settings.get("C", _DEFAULT_C)
        regression = LogisticRegression(max_iter=_MAX_ITERATIONS)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            regression.fit(_standardise(matrix, means, stds), outcomes, scaled_weights)
        return cls(means, stds, np.append(regression.coef_[0], regression.intercept_).astype(np.float64))

    @classmethod
    def constant(cls, columns: int, rate: float) -> Self:
        """Return a model that predicts `rate` whatever the features."""
        return cls(np.zeros(columns), np.ones(columns), np.append(np.zeros(columns), logit(rate)))

    def predict(self, matrix: Matrix) -> NDArray[np.float32]:
        """Return each row's score, from 0 to 1."""
        logits = _standardise(matrix, self.means, self.spreads) @ self.weights[:-1] + self.weights[-1]
        scores: NDArray[np.float32] = expit(logits).astype(np.float32)
        return scores

    def contributions(self, matrix: Matrix) -> NDArray[np.float64]:
        """Return each feature's term of the logit, with shape [rows, columns + 1] and the intercept last."""
        with_intercept = np.hstack([_standardise(matrix, self.means, self.spreads), np.ones((len(matrix), 1))])
        attributions: NDArray[np.float64] = with_intercept * self.weights
        return attributions

    def save(self, stem: Path) -> None:
        save_file(dict(vars(self)), stem.with_suffix(".safetensors"))


def _standardise(matrix: Matrix, means: NDArray[np.float64], stds: NDArray[np.float64]) -> Matrix:
    """Return clipped z-scores, in which a missing value takes its column's mean."""
    z_scores = (matrix - means.astype(np.float32)) / stds.astype(np.float32).clip(_MIN_STD)
    clipped: Matrix = np.nan_to_num(z_scores, copy=False).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
    return clipped


LabelModel = Trees | Linear


def load_label_model(stem: Path) -> LabelModel:
    """Load the model that was saved at this path, which is given without its suffix."""
    if stem.with_suffix(".ubj").exists():
        return Trees(xgboost.Booster(model_file=bytearray(stem.with_suffix(".ubj").read_bytes())))
    return Linear(**load_file(stem.with_suffix(".safetensors")))


def tree_parameters(learner: str, settings: Hyperparameters, columns: int, rate: float, seed: int) -> dict[str, Any]:
    """Return XGBoost's parameters for a learner: our defaults, overridden by `settings`.

    `rate` is the outcome rate from which the model starts. If the number of rounds is fixed, the result
    has it as `n_estimators`.
    """
    parameters = {"tree_method": "hist", "max_bin": BINS, "seed": seed, "base_score": rate, "verbosity": 0}
    parameters |= _default_parameters(learner, columns)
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
