"""The tabular learners. Single trees and forests are XGBoost's too, so all are stored without pickle."""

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

Settings = dict[str, float]
Outcomes = NDArray[np.int8]

BINS = 64
_COLUMNS_PER_TREE = 40
_EDGE = 1e-6


@dataclass(frozen=True)
class Trees:
    booster: xgboost.Booster

    def predict(self, matrix: Matrix) -> NDArray[np.float32]:
        scores: NDArray[np.float32] = self.booster.inplace_predict(matrix).clip(0, 1)
        return scores

    def contributions(self, matrix: Matrix) -> NDArray[np.float64]:
        """Exact TreeSHAP values in logits, with the constant last."""
        shares = self.booster.predict(xgboost.DMatrix(matrix), pred_contribs=True).astype(np.float64)
        if self.booster.attr("averages_outcomes"):
            # Trees and forests add up to a probability, so their shares are stretched to add up to its logit.
            base, total = shares[:, -1:].clip(_EDGE, 1 - _EDGE), shares.sum(1, keepdims=True)
            moved = logit(total.clip(_EDGE, 1 - _EDGE)) - logit(base)
            stretch = np.divide(moved, total - base, out=np.zeros_like(moved), where=np.abs(total - base) > 1e-9)
            shares = np.hstack([shares[:, :-1] * stretch, logit(base)])
        return shares

    def save(self, stem: Path) -> None:
        stem.with_suffix(".ubj").write_bytes(self.booster.save_raw("ubj"))


@dataclass(frozen=True)
class Linear:
    means: NDArray[np.float64]
    spreads: NDArray[np.float64]
    weights: NDArray[np.float64]  # with the intercept last

    @classmethod
    def fit(cls, matrix: Matrix, outcomes: Outcomes, settings: Settings, row_weights: NDArray[np.float64]) -> Self:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # columns with no value
            means = np.nan_to_num(np.nanmean(matrix, 0, dtype=np.float64))
            spreads = np.nan_to_num(np.nanstd(matrix, 0, dtype=np.float64))
        blank = cls(means, np.where(spreads > 0, spreads, 1), np.zeros(0))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            # Scaling the weights is the same as setting C, which scikit-learn is renaming.
            fitted = LogisticRegression(max_iter=300)
            fitted.fit(blank._standardised(matrix), outcomes, row_weights * settings.get("C", 0.01))
        return cls(blank.means, blank.spreads, np.append(fitted.coef_[0], fitted.intercept_).astype(np.float64))

    @classmethod
    def constant(cls, columns: int, rate: float) -> Self:
        return cls(np.zeros(columns), np.ones(columns), np.append(np.zeros(columns), logit(rate)))

    def _standardised(self, matrix: Matrix) -> Matrix:
        scores = (matrix - self.means.astype(np.float32)) / self.spreads.astype(np.float32).clip(1e-6)
        bounded: Matrix = np.nan_to_num(scores, copy=False).clip(-5, 5)
        return bounded

    def contributions(self, matrix: Matrix) -> NDArray[np.float64]:
        shares: NDArray[np.float64] = np.hstack([self._standardised(matrix), np.ones((len(matrix), 1))]) * self.weights
        return shares

    def predict(self, matrix: Matrix) -> NDArray[np.float32]:
        scores: NDArray[np.float32] = expit(self._standardised(matrix) @ self.weights[:-1] + self.weights[-1]).astype(
            np.float32
        )
        return scores

    def save(self, stem: Path) -> None:
        save_file(dict(vars(self)), stem.with_suffix(".safetensors"))


Learned = Trees | Linear


def load_learned(stem: Path) -> Learned:
    if stem.with_suffix(".ubj").exists():
        return Trees(xgboost.Booster(model_file=bytearray(stem.with_suffix(".ubj").read_bytes())))
    return Linear(**load_file(stem.with_suffix(".safetensors")))


def tree_parameters(learner: str, settings: Settings, columns: int, rate: float, seed: int) -> dict[str, Any]:
    """XGBoost's parameters, with the number of rounds in `n_estimators`."""
    shared = {"tree_method": "hist", "max_bin": BINS, "seed": seed, "base_score": rate, "verbosity": 0}
    if learner == "xgboost":
        own = {
            "objective": "binary:logistic",
            "learning_rate": 0.05,
            "max_depth": 4,
            "subsample": 0.7,
            "colsample_bytree": min(1, max(0.15, _COLUMNS_PER_TREE / columns)),
            "min_child_weight": 1,
            "reg_lambda": 5,
        }
    else:
        # One full-size step on squared error is a classical tree: each leaf holds its mean outcome.
        own = {
            "objective": "reg:squarederror",
            "learning_rate": 1,
            "reg_lambda": 0,
            "min_child_weight": 5,
            "max_depth": 5,
        }
        if learner == "forest":
            own |= {"max_depth": 10, "subsample": 0.632, "colsample_bynode": 1 / math.sqrt(columns)}
    parameters: dict[str, Any] = shared | own | {name: int(v) if v == int(v) else v for name, v in settings.items()}
    if learner != "xgboost":
        parameters["num_parallel_tree"] = parameters.get("n_estimators", 200) if learner == "forest" else 1
        parameters["n_estimators"] = 1
    return parameters
