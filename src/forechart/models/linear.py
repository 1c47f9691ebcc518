"""Logistic regression on standardised features and on terms."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file
from scipy import sparse
from scipy.special import expit, logit
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from forechart.features.rows import FeatureRows, Matrix

Hyperparameters = dict[str, float]
Outcomes = NDArray[np.int8]  # 1, 0, or -1 for unknown

_MAX_DEFAULT_C = 0.01
_DEFAULT_C_TIMES_COLUMNS = 2.0  # many columns share the variance that the prior gives a logit
_DEFAULT_TERM_C = 2.0
_SELECTED_TERM_SCALE = 0.15  # times its naive Bayes log-ratio
_MAX_ITERATIONS = 300
_MIN_STD = 1e-6
_MAX_Z_SCORE = 3


class Attributions(NamedTuple):
    """The parts of some moments' logits."""

    dense: NDArray[np.float64]  # [moments, columns]
    terms: sparse.csr_array  # [moments, terms]
    base: NDArray[np.float64]  # [moments]


@dataclass(frozen=True)
class Linear:
    """A fitted logistic regression. A saved model stores these fields by name.

    Every term counts as in TF-IDF, where a long chart dilutes it. The terms that best tell the classes apart also
    count undiluted, as in NB-SVM, since one mention of those may settle the matter.
    """

    means: NDArray[np.float64]
    spreads: NDArray[np.float64]  # standard deviations
    weights: NDArray[np.float64]  # of the dense features, with the intercept last
    # One row for the terms at unit length, and one for the terms as they are.
    term_weights: NDArray[np.float32] = field(default_factory=lambda: np.zeros((2, 0), np.float32))
    z_limit: NDArray[np.float32] = field(default_factory=lambda: np.array([5], np.float32))  # as in format 1

    @classmethod
    def fit(
        cls, rows: FeatureRows, outcomes: Outcomes, settings: Hyperparameters, row_weights: NDArray[np.float64]
    ) -> "Linear":
        """Fit with an L2 penalty, whose inverse strength is the setting `C`, or `term_C` for terms."""
        return cls.fit_each(rows, outcomes, [settings], row_weights)[0]

    @classmethod
    def fit_each(
        cls, rows: FeatureRows, outcomes: Outcomes, grid: Sequence[Hyperparameters], row_weights: NDArray[np.float64]
    ) -> list["Linear"]:
        """Fit a model for each of these settings. They share a design matrix, which costs as much as a fit."""
        row_weights = row_weights * (outcomes >= 0)
        if not (outcomes == 0).any() or not (outcomes == 1).any() or not rows.dense.shape[1] + rows.terms.shape[1]:
            return [cls.constant(outcomes)] * len(grid)
        means, stds = rows.means_and_stds
        selected, _, log_ratios = rows.select_terms(outcomes, row_weights, distinct=False)
        inverse_frequencies = _inverse_frequencies(rows, row_weights)
        design = standardise(rows.dense, means, stds, _MAX_Z_SCORE)
        if rows.terms.shape[1]:
            design = sparse.hstack([sparse.csr_array(design), rows.unit_terms, rows.terms[:, selected]], format="csr")
            design.sort_indices()

        @cache
        def fit(dense_c: float, term_c: float) -> "Linear":
            # Scaling a column by the root of C gives it that penalty.
            dense_scale, term_scale = dense_c**0.5, term_c**0.5
            unit_scales = (term_scale * inverse_frequencies).astype(np.float32)
            selected_scales = (term_scale * _SELECTED_TERM_SCALE * log_ratios).astype(np.float32)
            scales = np.concatenate([np.full(len(means), dense_scale, np.float32), unit_scales, selected_scales])
            regression = LogisticRegression(max_iter=_MAX_ITERATIONS)
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                regression.fit(_scale_columns(design, scales), outcomes == 1, row_weights)
            of_dense, of_unit, of_selected = np.split(regression.coef_[0], np.cumsum([len(means), len(unit_scales)]))
            term_weights = np.stack([of_unit * unit_scales, np.zeros_like(of_unit)]).astype(np.float32)
            term_weights[1, selected] = of_selected * selected_scales
            weights = np.append(of_dense * dense_scale, regression.intercept_).astype(np.float64)
            return cls(means, stds, weights, term_weights, np.array([_MAX_Z_SCORE], np.float32))

        default_c = min(_MAX_DEFAULT_C, _DEFAULT_C_TIMES_COLUMNS / max(1, len(means)))
        # With no dense columns, settings that differ only in C are one model.
        return [
            fit(float(one.get("C", default_c)) if len(means) else default_c, one.get("term_C", _DEFAULT_TERM_C))
            for one in grid
        ]

    @classmethod
    def constant(cls, outcomes: Outcomes) -> Self:
        """Return a model that predicts the outcome's rate. It has only an intercept, as most rare labels get one."""
        rate = smoothed_rate(int(np.sum(outcomes == 1)), int(np.sum(outcomes >= 0)))
        return cls(np.zeros(0), np.zeros(0), np.array([logit(rate)]))

    @property
    def _is_constant(self) -> bool:
        return not self.means.size and not self.term_weights.size

    def logits(self, rows: FeatureRows) -> NDArray[np.float64]:
        if self._is_constant:
            return np.full(len(rows), self.weights[-1])
        logits: NDArray[np.float64] = self._z_scores(rows) @ self.weights[:-1]
        of_unit, of_plain = self.term_weights
        logits += rows.unit_terms @ of_unit + rows.terms @ of_plain + self.weights[-1]
        return logits

    def predict(self, rows: FeatureRows) -> NDArray[np.float32]:
        """Return each row's score, from 0 to 1."""
        scores: NDArray[np.float32] = expit(self.logits(rows)).astype(np.float32)
        return scores

    def attributions(self, rows: FeatureRows) -> Attributions:
        if self._is_constant:
            return Attributions(np.zeros(rows.dense.shape), sparse.csr_array(rows.terms.shape), self.logits(rows))
        of_unit, of_plain = self.term_weights.astype(np.float64)
        return Attributions(
            self._z_scores(rows) * self.weights[:-1],
            sparse.csr_array(rows.unit_terms.multiply(of_unit) + rows.terms.multiply(of_plain)),
            np.full(len(rows), self.weights[-1]),
        )

    @property
    def selected_terms(self) -> NDArray[np.intp]:
        return np.flatnonzero(self.term_weights[1])

    def _z_scores(self, rows: FeatureRows) -> Matrix:
        return standardise(rows.dense, self.means, self.spreads, self.z_limit.item())

    def save(self, stem: Path) -> None:
        save_file(dict(vars(self)), stem.with_suffix(".safetensors"))

    @classmethod
    def load(cls, stem: Path) -> Self:
        return cls(**load_file(stem.with_suffix(".safetensors")))


def smoothed_rate(positives: float, total: float) -> float:
    """Return the outcome rate with half an outcome added to each class, so that it is never 0 or 1."""
    return float((positives + 0.5) / (total + 1))


def _scale_columns(design: Matrix | sparse.csr_array, scales: NDArray[np.float32]) -> Matrix | sparse.csr_array:
    if isinstance(design, np.ndarray):
        return design * scales
    return sparse.csr_array((design.data * scales[design.indices], design.indices, design.indptr), design.shape)


def _inverse_frequencies(rows: FeatureRows, weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each term's inverse document frequency, scaled so that a typical row keeps its length."""
    counts = rows.count_terms(weights) + 1
    inverse: NDArray[np.float64] = 1 + np.log((weights.sum() + 1) / counts)
    return inverse / np.sqrt(np.average(inverse**2, weights=counts)) if len(counts) else inverse


def standardise(matrix: Matrix, means: NDArray[np.float64], stds: NDArray[np.float64], limit: float) -> Matrix:
    """Return clipped z-scores, in which a missing value takes its column's mean."""
    z_scores = (matrix - means.astype(np.float32)) / stds.astype(np.float32).clip(_MIN_STD)
    np.copyto(z_scores, 0, where=np.isnan(z_scores))
    clipped: Matrix = z_scores.clip(-limit, limit, out=z_scores)
    return clipped
