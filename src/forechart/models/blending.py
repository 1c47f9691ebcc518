"""Choosing the weights with which several models' logits are averaged."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit, logit

from forechart.models.sampling import MIN_SUBJECTS_PER_CLASS, minority_subjects

# The priors' standard deviations.
_WEIGHT_STD = 0.18  # around the mean of the weights
_TOTAL_STD, _INTERCEPT_STD = 0.3, 1.0  # around 1 and 0
_SCORE_MARGIN = 1e-7  # from 0 and 1, which keeps a logit finite
_MAX_SCORES = 2_000_000  # per model


class Blend(NamedTuple):
    weights: NDArray[np.float64]
    intercept: float

    @property
    def shares(self) -> NDArray[np.float64]:
        """The weights of a plain weighted mean, which ranks moments just as the blend does."""
        total = self.weights.sum()
        return self.weights / total if total else np.full(len(self.weights), 1 / len(self.weights))


def logits_of(scores: NDArray[np.floating]) -> NDArray[np.float64]:
    logits: NDArray[np.float64] = logit(scores.astype(np.float64).clip(np.finfo(np.float32).tiny, 1 - _SCORE_MARGIN))
    return logits


def moments_to_blend(labels: int) -> int:
    """Return how many moments are enough to choose weights on."""
    return max(1, _MAX_SCORES // labels)


def fit_blend(logits: NDArray[np.float64], outcomes: NDArray[np.int8], subjects: NDArray[np.integer]) -> Blend:
    """Return a weight for each model, and an intercept. It is a plain mean if too few subjects have each outcome.

    `logits` has shape [models, moments, labels], and no model may have been fitted on these subjects. The weights are
    those of a logistic regression with no negative coefficient, whose prior pulls them towards each other.
    """
    equal = np.full(len(logits), 1 / len(logits))
    if len(logits) == 1 or minority_subjects(outcomes, subjects) < MIN_SUBJECTS_PER_CLASS:
        return Blend(equal, 0)
    design = np.column_stack([*logits[:, outcomes >= 0], np.ones(np.sum(outcomes >= 0))])
    positive = outcomes[outcomes >= 0] == 1
    moment_weight = len(np.unique(subjects)) / len(subjects)  # a subject's moments are much alike, so count as one

    def loss_and_gradient(coefficients: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        blended = design @ coefficients
        weights, intercept = coefficients[:-1], coefficients[-1]
        spread, excess = (weights - weights.mean()) / _WEIGHT_STD, (weights.sum() - 1) / _TOTAL_STD
        penalty = (spread @ spread + excess**2 + (intercept / _INTERCEPT_STD) ** 2) / 2
        penalty_gradient = np.append(spread / _WEIGHT_STD + excess / _TOTAL_STD, intercept / _INTERCEPT_STD**2)
        loss = moment_weight * np.sum(np.logaddexp(0, blended) - blended * positive)
        return loss + penalty, moment_weight * (expit(blended) - positive) @ design + penalty_gradient

    bounds = [(0, None)] * len(logits) + [(None, None)]
    fitted = minimize(loss_and_gradient, np.append(equal, 0), jac=True, bounds=bounds).x
    return Blend(fitted[:-1], float(fitted[-1]))
