"""The patient bootstrap. A resample is a weight for each subject, so scores are sorted only once.

Every estimate is an array: the value on the data itself, and then its value in each resample.
"""

from dataclasses import dataclass
from functools import cached_property

import numba
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

Floats = NDArray[np.float64]
Integers = NDArray[np.integer]


@dataclass(frozen=True)
class Undefined:
    reason: str


Estimate = Floats | Undefined


def ratio(numerator: NDArray[np.number], denominator: NDArray[np.number]) -> Floats:
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.where(denominator > 0, numerator / denominator, np.nan)


def interval(estimate: Floats) -> tuple[float | None, float | None]:
    """The 95% percentile interval, if most resamples give a value."""
    defined = estimate[1:][~np.isnan(estimate[1:])]
    if 2 * len(defined) <= len(estimate):
        return None, None
    low, high = np.quantile(defined, [0.025, 0.975])
    return float(low), float(high)


class Resamples:
    def __init__(self, subjects: int, count: int, seed: int) -> None:
        random = np.random.default_rng(seed)
        weights = np.ones((1 + (count if subjects > 1 else 0), subjects), np.uint8)
        for row in weights[1:]:
            row[:] = np.bincount(random.integers(subjects, size=subjects), minlength=subjects)
        self.weights = np.ascontiguousarray(weights.T)  # subjects, estimates

    @cached_property
    def _as_floats(self) -> Floats:
        return self.weights.astype(np.float64)

    def total(self, subjects: Integers, values: NDArray[np.number | np.bool_] | None = None) -> Floats:
        """The sum of the values, or the count of rows."""
        return np.bincount(subjects, values, len(self.weights)).astype(np.float64) @ self._as_floats

    def counts_by(self, groups: Integers, size: int, subjects: Integers) -> Floats:
        """The count of rows in each group."""
        counts: Floats = (
            sparse.csr_array((np.ones(len(groups)), (groups, subjects)), (size, len(self.weights))) @ self._as_floats
        )
        return counts

    def median(self, subjects: Integers, values: Floats) -> Floats:
        order = np.argsort(values)
        running = np.cumsum(self.weights[subjects[order]], axis=0, dtype=np.int32)
        lower, upper = (2 * running >= running[-1]).argmax(0), (2 * running > running[-1]).argmax(0)
        return np.where(running[-1] > 0, (values[order][lower] + values[order][upper]) / 2, np.nan)

    def areas(self, subjects: Integers, scores: Floats, positive: NDArray[np.bool_]) -> tuple[Floats, Floats]:
        """AUROC and average precision."""
        order = np.argsort(-scores)
        pairs, precisions, hits, misses = _sweep(
            subjects[order].astype(np.int64), scores[order], positive[order], self.weights
        )
        return ratio(pairs, hits * misses), np.where(misses > 0, ratio(precisions, hits), np.nan)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _sweep(
    subjects: NDArray[np.int64], scores: Floats, positive: NDArray[np.bool_], weights: NDArray[np.uint8]
) -> tuple[Floats, Floats, Floats, Floats]:
    """Walk down the scores once, for all resamples side by side."""
    size = weights.shape[1]
    hits, inverted, precisions = np.zeros(size), np.zeros(size), np.zeros(size)
    misses, tied_hits, tied_misses = (
        np.zeros(size, np.int64),
        np.zeros(size, np.int64),
        np.zeros(size, np.int64),
    )
    first = 0
    while first < len(scores):
        stop, has_hit = first, False
        while stop < len(scores) and scores[stop] == scores[first]:
            has_hit |= positive[stop]
            stop += 1
        for row in range(first, stop):
            counts = misses if not has_hit else tied_hits if positive[row] else tied_misses
            own = weights[subjects[row]]
            for draw in range(size):
                counts[draw] += own[draw]
        if has_hit:
            for draw in range(size):
                inverted[draw] += tied_hits[draw] * (misses[draw] + tied_misses[draw] / 2)
                hits[draw] += tied_hits[draw]
                misses[draw] += tied_misses[draw]
                precisions[draw] += tied_hits[draw] * hits[draw] / max(hits[draw] + misses[draw], 1.0)
                tied_hits[draw] = tied_misses[draw] = 0
        first = stop
    return hits * misses - inverted, precisions, hits, misses.astype(np.float64)
