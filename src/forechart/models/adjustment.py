"""Adjusting a shared calibration curve to each label and each time in the stay.

Each has a shift and a change of slope in logits. Their priors are centred on 0, so where data is thin the curve stays.
"""

from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy.optimize import minimize
from scipy.special import expit, logit

Floats = NDArray[np.floating]

_KNOT_HOURS = (0, 3, 12, 36, 120, 480)  # between them, an adjustment is linear in the logarithm of the time
_SHIFT_STD, _SLOPE_STD = 0.25, 0.12  # of the priors
_SLOPE_RANGE = (-0.45, 2)  # a label's and a time's together cannot reverse the order of scores
_PROBABILITY_MARGIN = 1e-12
_MAX_SCORES = 2_000_000
_MAX_ITERATIONS = 200


class Adjustment(BaseModel, frozen=True):
    """The shifts and changes of slope. Those by time are for each knot, and then for a stay that has ended."""

    centre: float  # the logit around which a slope turns
    label_shifts: list[float]
    label_slopes: list[float]
    time_shifts: list[float]
    time_slopes: list[float]

    def __call__(self, probabilities: Floats, hours: Floats) -> Floats:
        """Adjust probabilities with shape [moments, labels]. `hours` are those of `hours_into_stay`."""
        parts = (self.label_shifts, self.label_slopes, self.time_shifts, self.time_slopes)
        centred = _logits(probabilities) - self.centre
        adjusted: Floats = expit(self.centre + _adjusted(centred, _time_basis(hours), [*map(np.array, parts)]))
        return adjusted

    @classmethod
    def fit(cls, probabilities: Floats, outcomes: NDArray[np.int8], hours: Floats, subjects: int) -> Self | None:
        """Fit by penalised logistic regression. Return None if there is one label, at one time."""
        labels, basis = outcomes.shape[1], _time_basis(hours)
        times_differ = bool(np.ptp(basis, axis=0).any())
        if labels == 1 and not times_differ:
            return None
        rows = slice(None, None, 1 + outcomes.size // _MAX_SCORES)
        logits, outcomes, basis = _logits(probabilities[rows]), outcomes[rows], basis[rows]
        weights = (outcomes >= 0) * min(1, subjects / len(outcomes))  # a subject's moments count as one
        centre = float(np.average(logits, weights=weights * expit(logits) * expit(-logits)))
        centred, positive = logits - centre, outcomes == 1

        # The parameters are in units of their priors' standard deviations. One that has no use stays at 0.
        sizes = [labels, labels, basis.shape[1], basis.shape[1]]
        has_use = np.repeat([labels > 1, labels > 1, times_differ, times_differ], sizes)
        stds = np.repeat([_SHIFT_STD, _SLOPE_STD] * 2, sizes) * has_use

        def unpack(parameters: Floats) -> list[Floats]:
            return np.split(parameters * stds, np.cumsum(sizes[:-1]))

        def loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
            adjusted = centre + _adjusted(centred, basis, unpack(parameters))
            loss = np.sum(weights * (np.logaddexp(0, adjusted) - adjusted * positive))
            by_shift = weights * (expit(adjusted) - positive)
            by_slope = by_shift * centred
            gradients = [by_shift.sum(0), by_slope.sum(0), by_shift.sum(1) @ basis, by_slope.sum(1) @ basis]
            return loss + parameters @ parameters / 2, np.concatenate(gradients) * stds + parameters

        bounds = np.repeat([(-np.inf, np.inf), np.divide(_SLOPE_RANGE, _SLOPE_STD)] * 2, sizes, axis=0)
        options = {"maxiter": _MAX_ITERATIONS}
        fitted = minimize(loss_and_gradient, np.zeros(len(stds)), jac=True, bounds=bounds, options=options).x
        label_shifts, label_slopes, time_shifts, time_slopes = (part.tolist() for part in unpack(fitted))
        return cls(
            centre=centre,
            label_shifts=label_shifts,
            label_slopes=label_slopes,
            time_shifts=time_shifts,
            time_slopes=time_slopes,
        )


def _adjusted(centred: Floats, basis: Floats, parts: list[Floats]) -> Floats:
    label_shifts, label_slopes, time_shifts, time_slopes = parts
    slopes = 1 + label_slopes + (basis @ time_slopes)[:, None]
    adjusted: Floats = centred * slopes + label_shifts + (basis @ time_shifts)[:, None]
    return adjusted


def _time_basis(hours: Floats) -> Floats:
    """Return each moment's weight on each knot, and on the stay's having ended. A moment in no stay has none."""
    knots = np.arange(len(_KNOT_HOURS))
    place = np.interp(np.log1p(hours.clip(0)), np.log1p(_KNOT_HOURS), knots)
    is_open = np.isfinite(hours)[:, None]
    return np.column_stack([np.where(is_open, (1 - np.abs(place[:, None] - knots)).clip(0), 0), hours == np.inf])


def _logits(probabilities: Floats) -> Floats:
    logits: Floats = logit(probabilities.clip(_PROBABILITY_MARGIN, 1 - _PROBABILITY_MARGIN))
    return logits
