"""Compute statistics under the patient bootstrap. A resample is a weight per subject, so scores are sorted only once.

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

_INTERVAL_QUANTILES = (0.025, 0.975)


@dataclass(frozen=True)
class Undefined:
    """Stands in for a metric that cannot be computed, and says why."""

    reason: str


Estimate = Floats | Undefined


def ratio(numerator: NDArray[np.number], denominator: NDArray[np.number]) -> Floats:
    """Divide elementwise, with NaN wherever the denominator is not positive."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.where(denominator > 0, numerator / denominator, np.nan)


def interval(estimate: Floats) -> tuple[float | None, float | None]:
    """Return the 95% percentile interval, or None for both ends unless most resamples give a value."""
    resampled = estimate[1:]
    defined = resampled[~np.isnan(resampled)]
    if 2 * len(defined) <= len(estimate):
        return None, None
    low, high = np.quantile(defined, _INTERVAL_QUANTILES)
    return float(low), float(high)


def recentred(estimate: Floats) -> Floats:
    """Shift the resamples of a fraction so that their median is its value, for a statistic that resampling biases."""
    resampled = estimate[1:]
    if np.isnan(resampled).all():
        return estimate
    return np.append(estimate[0], (resampled + estimate[0] - np.nanmedian(resampled)).clip(0, 1))


def off_the_boundary(fraction: Floats, subjects: int) -> Floats:
    """Give a fraction of 0 or 1 the Clopper-Pearson interval of so many subjects. All its resamples equal it."""
    if fraction[0] not in (0, 1) or len(fraction) == 1:
        return fraction
    quantiles = np.linspace(0, 1, len(fraction) - 1)
    near_one = np.where(quantiles < 0.5, quantiles ** (1 / subjects), 1)
    return np.append(fraction[0], near_one if fraction[0] else 1 - near_one)


def summarise(estimate: Estimate) -> dict[str, float | str | None]:
    """Return an estimate's `value` with the `low` and `high` ends of its interval, or the `reason` that it has none."""
    if isinstance(estimate, Undefined):
        return {"reason": estimate.reason}
    if np.isnan(estimate[0]):
        return {"reason": "nothing to compute it from"}
    low, high = interval(estimate)
    return {"value": float(estimate[0]), "low": low, "high": high}


class Resamples:
    """Bootstrap resamples of subjects, held as the number of times that each subject is drawn in each.

    Each method takes `subjects`, which gives the subject number of each row, and computes its statistic on the data
    and on all resamples at once.
    """

    def __init__(self, subjects: int, count: int, seed: int) -> None:
        random = np.random.default_rng(seed)
        resample_count = count if subjects > 1 else 0
        weights = np.ones((1 + resample_count, subjects), np.uint8)  # the first row is the data itself
        for resample in weights[1:]:
            resample[:] = np.bincount(random.integers(subjects, size=subjects), minlength=subjects)
        self.weights = np.ascontiguousarray(weights.T)  # subjects, 1 + resamples

    @cached_property
    def _float_weights(self) -> Floats:
        return self.weights.astype(np.float64)

    def total(self, subjects: Integers, values: NDArray[np.number | np.bool_] | None = None) -> Floats:
        """Sum the values, or count the rows if there are none."""
        per_subject = np.bincount(subjects, values, minlength=len(self.weights)).astype(np.float64)
        return per_subject @ self._float_weights

    def counts_by(self, groups: Integers, size: int, subjects: Integers) -> Floats:
        """Count the rows in each of `size` groups, giving one estimate per group."""
        per_group_and_subject = sparse.csr_array((np.ones(len(groups)), (groups, subjects)), (size, len(self.weights)))
        counts: Floats = per_group_and_subject @ self._float_weights
        return counts

    def median(self, subjects: Integers, values: Floats) -> Floats:
        """Compute the median of the values, which is the mean of the middle two for an even number of rows."""
        order = np.argsort(values)
        sorted_values = values[order]
        cumulative_weight = np.cumsum(self.weights[subjects[order]], axis=0, dtype=np.int32)
        total_weight = cumulative_weight[-1]
        lower_middle = (2 * cumulative_weight >= total_weight).argmax(0)
        upper_middle = (2 * cumulative_weight > total_weight).argmax(0)
        return np.where(total_weight > 0, (sorted_values[lower_middle] + sorted_values[upper_middle]) / 2, np.nan)

    def auroc_and_auprc(self, subjects: Integers, scores: Floats, positive: NDArray[np.bool_]) -> tuple[Floats, Floats]:
        """Compute the AUROC and the average precision."""
        order = np.argsort(-scores)
        concordant_pairs, precision_sums, positives, negatives = _sweep_thresholds(
            subjects[order].astype(np.int64), scores[order], positive[order], self.weights
        )
        auroc = ratio(concordant_pairs, positives * negatives)
        average_precision = np.where(negatives > 0, ratio(precision_sums, positives), np.nan)
        return auroc, average_precision


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _sweep_thresholds(
    subjects: NDArray[np.int64], scores: Floats, positive: NDArray[np.bool_], weights: NDArray[np.uint8]
) -> tuple[Floats, Floats, Floats, Floats]:
    """Lower a threshold through the scores, which are sorted from the highest, in all resamples side by side.

    Returns the number of positive-negative pairs that are ranked correctly (a tie counts as half), the sum of the
    precision at each positive, and the numbers of positives and of negatives.
    """
    resamples = weights.shape[1]
    true_positives = np.zeros(resamples)
    false_positives = np.zeros(resamples, np.int64)
    discordant_pairs = np.zeros(resamples)
    precision_sums = np.zeros(resamples)
    tied_positives = np.zeros(resamples, np.int64)
    tied_negatives = np.zeros(resamples, np.int64)
    start = 0
    while start < len(scores):
        # The rows from `start` to `stop` have the same score, and cross the threshold together.
        stop, has_positive = start, False
        while stop < len(scores) and scores[stop] == scores[start]:
            has_positive |= positive[stop]
            stop += 1
        for row in range(start, stop):
            if not has_positive:
                counts = false_positives  # the common case, which needs no update below
            elif positive[row]:
                counts = tied_positives
            else:
                counts = tied_negatives
            subject_weights = weights[subjects[row]]
            for resample in range(resamples):
                counts[resample] += subject_weights[resample]
        if has_positive:
            for resample in range(resamples):
                negatives_ranked_higher = false_positives[resample] + tied_negatives[resample] / 2
                discordant_pairs[resample] += tied_positives[resample] * negatives_ranked_higher
                true_positives[resample] += tied_positives[resample]
                false_positives[resample] += tied_negatives[resample]
                flagged = max(true_positives[resample] + false_positives[resample], 1.0)
                precision_sums[resample] += tied_positives[resample] * true_positives[resample] / flagged
                tied_positives[resample] = tied_negatives[resample] = 0
        start = stop
    # Every row is now flagged, so these two count all positives and all negatives.
    concordant_pairs = true_positives * false_positives - discordant_pairs
    return concordant_pairs, precision_sums, true_positives, false_positives.astype(np.float64)
