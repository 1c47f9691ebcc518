"""Compute statistics under the patient bootstrap. A resample is a weight per subject, so scores are sorted only once.

Every estimate is an array: the value on the data itself, and then its value in each resample.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numba
import numpy as np
import polars as pl
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.integer]
Weights = NDArray[np.uint8]  # subjects, 1 + resamples

_INTERVAL_QUANTILES = (0.025, 0.975)
_DRAWS_PER_CALL = 2**13
_MAX_STORED_WEIGHTS = 2**25
_MIN_STORED_RESAMPLES = 63  # with the data itself, a subject's weights then fill a cache line
# How a row is counted. A negative is "tied" if a positive has the same score.
_NEGATIVE, _TIED_NEGATIVE, _POSITIVE = range(3)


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
    and on all resamples at once. `persons` numbers each subject's person from 0, and one person's subjects are drawn
    together.

    With tens of thousands of subjects, only a block of resamples is stored. Each further block deals the same weights
    to the subjects in a new random order, which again gives draws with replacement.
    """

    def __init__(self, subjects: int, count: int, seed: int, persons: Integers | None = None) -> None:
        random = np.random.default_rng(seed)
        self._persons = (np.arange(subjects) if persons is None else persons).astype(np.int32)
        drawn = self.count_persons(np.arange(subjects))
        self.count = count if drawn > 1 else 0
        stored = min(self.count, max(_MIN_STORED_RESAMPLES, _MAX_STORED_WEIGHTS // max(drawn, 1)))
        self._weights = _draw_weights(drawn, stored, random)
        further_blocks = (self.count - 1) // stored if stored else 0
        self._shuffles = [random.permutation(drawn).astype(np.int32)[self._persons] for _ in range(further_blocks)]

    @classmethod
    def of(cls, predictions: pl.LazyFrame, count: int, seed: int) -> Self:
        """Resample a table's subjects, numbered in the order of their ids, by `person_id` where they have one."""
        person = pl.col("person_id") if "person_id" in predictions.collect_schema() else pl.lit(None, pl.String)
        subjects = predictions.select("subject_id", person_id=person).unique().group_by("subject_id").min().collect()
        persons = subjects.sort("subject_id").select(pl.coalesce("person_id", "subject_id").rank("dense") - 1)
        return cls(subjects.height, count, seed, persons.to_series().to_numpy())

    def count_persons(self, subjects: Integers) -> int:
        """Count the distinct persons behind some rows."""
        return int(np.count_nonzero(np.bincount(self._persons[subjects])))

    def total(self, subjects: Integers, values: NDArray[np.number | np.bool_] | None = None) -> Floats:
        """Sum the values, or count the rows if there are none."""
        per_subject = np.bincount(subjects, values).astype(np.float64)
        counted = np.flatnonzero(per_subject)
        total: Floats = self._sums(np.zeros_like(counted), 1, counted, per_subject[counted])[0]
        return total

    def counts_by(self, groups: Integers, size: int, subjects: Integers) -> Floats:
        """Count the rows in each of `size` groups, giving one estimate per group."""
        pairs, rows = np.unique(groups.astype(np.int64) * len(self._persons) + subjects, return_counts=True)
        group_of_pair, subject_of_pair = np.divmod(pairs, len(self._persons))
        return self._sums(group_of_pair, size, subject_of_pair, rows.astype(np.float64))

    def median(self, subjects: Integers, values: Floats) -> Floats:
        """Compute the median of the values, which is the mean of the middle two for an even number of rows."""
        order = np.argsort(values)
        sorted_values = values[order]

        def medians(rows: NDArray[np.int32], weights: Weights) -> Floats:
            cumulative_weight = np.cumsum(weights[rows], axis=0, dtype=np.int32)
            total_weight = cumulative_weight[-1]
            lower_middle = (cumulative_weight >= (total_weight + 1) // 2).argmax(0)
            upper_middle = (cumulative_weight > total_weight // 2).argmax(0)
            return np.where(total_weight > 0, (sorted_values[lower_middle] + sorted_values[upper_middle]) / 2, np.nan)

        return self._in_each_block(subjects[order], medians)

    def auroc_and_auprc(self, subjects: Integers, scores: Floats, positive: NDArray[np.bool_]) -> tuple[Floats, Floats]:
        """Compute the AUROC and the average precision."""
        order = np.argsort(scores)[::-1]
        kinds, ends_step = _steps_of_recall(scores[order], positive[order])

        def areas(rows: NDArray[np.int32], weights: Weights) -> Floats:
            counts, sums = np.zeros((3, weights.shape[1]), np.int32), np.zeros((3, weights.shape[1]))
            _sweep_thresholds(rows, kinds, ends_step, weights, counts, sums)
            negatives, (positives, discordant_pairs, precision_sums) = counts[_NEGATIVE], sums
            pairs = positives * negatives
            average_precision = np.where(negatives > 0, ratio(precision_sums, positives), np.nan)
            return np.stack([ratio(pairs - discordant_pairs, pairs), average_precision])

        auroc, average_precision = self._in_each_block(subjects[order], areas)
        return auroc, average_precision

    def _sums(self, groups: Integers, size: int, subjects: Integers, values: Floats) -> Floats:
        def sums(rows: NDArray[np.int32], weights: Weights) -> Floats:
            of_groups = np.zeros((size, weights.shape[1]))
            _add_weighted(rows, groups, values, weights, of_groups)
            return of_groups

        return self._in_each_block(subjects, sums)

    def _in_each_block(self, subjects: Integers, statistic: Callable[[NDArray[np.int32], Weights], Floats]) -> Floats:
        """Join a statistic's values in all blocks. It is given each subject's row of the weights, and the weights."""
        first = statistic(self._persons[subjects], self._weights)
        further = [statistic(shuffle[subjects], self._weights)[..., 1:] for shuffle in self._shuffles]
        return np.concatenate([first, *further], axis=-1)[..., : 1 + self.count]


def _draw_weights(subjects: int, count: int, random: np.random.Generator) -> Weights:
    """Count how often each subject is drawn in each resample. The first column is the data itself."""
    weights = np.ones((1 + count, subjects), np.uint8)
    per_call = 1 + _DRAWS_PER_CALL // max(subjects, 1)
    for start in range(1, 1 + count, per_call):
        block = weights[start : start + per_call]
        cells = random.integers(subjects, size=block.shape) + subjects * np.arange(len(block))[:, None]
        block[:] = np.bincount(cells.ravel(), minlength=block.size).reshape(block.shape)
    return np.ascontiguousarray(weights.T)


def _steps_of_recall(scores: Floats, positive: NDArray[np.bool_]) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """Return how each of the sorted rows is counted, and whether it is the last with the score of some positive."""
    starts_tie = np.ones(len(scores) + 1, bool)
    starts_tie[1:-1] = scores[1:] != scores[:-1]
    edges = np.flatnonzero(starts_tie)
    ties_with_positive = np.repeat(np.logical_or.reduceat(positive, edges[:-1]), np.diff(edges))
    kinds = np.full(len(scores), _NEGATIVE, np.uint8)
    kinds[ties_with_positive] = _TIED_NEGATIVE
    kinds[positive] = _POSITIVE
    return kinds, starts_tie[1:] & ties_with_positive


# These two are compiled in a first run. They allocate and slice nothing, as that is what makes numba slow to compile.


@numba.njit(cache=True, nogil=True)
def _add_weighted(rows: NDArray[np.int32], groups: Integers, values: Floats, weights: Weights, sums: Floats) -> None:
    """Add each value to its group's sum in every resample, as often as its subject is drawn there."""
    for at in range(len(rows)):
        row, group, value = rows[at], groups[at], values[at]
        for resample in range(weights.shape[1]):
            sums[group, resample] += value * weights[row, resample]


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _sweep_thresholds(
    rows: NDArray[np.int32],
    kinds: NDArray[np.uint8],
    ends_step: NDArray[np.bool_],
    weights: Weights,
    counts: NDArray[np.int32],
    sums: Floats,
) -> None:
    """Lower a threshold through the rows, which are sorted from the highest score, in all resamples side by side.

    `counts` has the rows of each kind, and ends with all negatives under _NEGATIVE. `sums` gets the positives, the
    positive-negative pairs that are ranked wrongly (a tie counts as half), and the precision at each positive.
    """
    for at in range(len(rows)):
        row, kind = rows[at], kinds[at]
        for resample in range(weights.shape[1]):
            counts[kind, resample] += weights[row, resample]
        if ends_step[at]:
            for resample in range(weights.shape[1]):
                found, tied = counts[_POSITIVE, resample], counts[_TIED_NEGATIVE, resample]
                true_positives, false_positives = sums[0, resample] + found, counts[_NEGATIVE, resample] + tied
                sums[0, resample] = true_positives
                sums[1, resample] += found * (false_positives - tied / 2)
                sums[2, resample] += found * true_positives / max(true_positives + false_positives, 1.0)
                counts[_NEGATIVE, resample] = false_positives
                counts[_POSITIVE, resample] = counts[_TIED_NEGATIVE, resample] = 0
