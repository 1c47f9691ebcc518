"""Drawing the moments to fit on, weighing them, and dividing them into folds."""

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse

from forechart.timeline import Cohort
from forechart.timeline.cohort import ADDED_MOMENT_WEIGHT

MIN_SUBJECTS_PER_CLASS = 25  # with fewer, no curve, threshold or blend is fitted
_MAX_POSITIVE_FRACTION = 0.25  # of a subsample, unless positives are more common than that

Fold = tuple[NDArray[np.intp], NDArray[np.intp]]  # training rows and validation rows


def subject_numbers(moments: pl.DataFrame) -> NDArray[np.uint32]:
    return moments["subject_id"].rank("dense").to_numpy()


def minority_subjects(outcomes: NDArray[np.int8] | sparse.csr_array, subjects: NDArray[np.integer]) -> int:
    """Count the subjects who have a positive outcome and those who have a negative one, and return the lower count."""
    has_a_positive = np.asarray((outcomes > 0).sum(axis=1)) > 0
    has_a_negative = np.asarray((outcomes != 0).sum(axis=1)) < outcomes.shape[1]
    return min(len(np.unique(subjects[has_a_positive])), len(np.unique(subjects[has_a_negative])))


def weighted_sample(cohort: Cohort, at_cutoffs: Cohort, most: int, seed: int) -> tuple[Cohort, NDArray[np.float64]]:
    """Subsample a cohort to at most `most` moments, with weights that add up to about one per stay or subject."""
    rows, sampling_weights = subsample(cohort.has_any_outcome(), most, seed)
    sample = cohort.take(rows)
    is_at_a_cutoff = sample.moments["cutoff"].is_in(at_cutoffs.cutoffs).to_numpy()
    cutoff_weight = at_cutoffs.count_stays() / max(1, at_cutoffs.moments.height)
    return sample, sampling_weights * np.where(is_at_a_cutoff, cutoff_weight, ADDED_MOMENT_WEIGHT)


def subsample(positive: NDArray[np.bool_], most: int, seed: int) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Subsample to at most `most` rows, and return them with their inverse-probability weights.

    Rare positives are all kept, up to a quarter of the rows.
    """
    if len(positive) <= most:
        return np.arange(len(positive)), np.ones(len(positive))
    positive_rows, negative_rows = np.flatnonzero(positive), np.flatnonzero(~positive)
    room_for_positives = max(int(most * _MAX_POSITIVE_FRACTION), round(most * positive.mean()))
    kept_positives = min(len(positive_rows), room_for_positives)
    kept_negatives = most - kept_positives

    random = np.random.default_rng(seed)
    drawn = [random.permutation(positive_rows)[:kept_positives], random.permutation(negative_rows)[:kept_negatives]]
    rows = np.sort(np.concatenate(drawn))
    positive_weight = len(positive_rows) / max(1, kept_positives)
    negative_weight = len(negative_rows) / max(1, kept_negatives)
    return rows, np.where(positive[rows], positive_weight, negative_weight)


def grouped_folds(outcomes: NDArray[np.int8], groups: NDArray[np.integer], folds: int, seed: int) -> list[Fold]:
    """Split rows into stratified folds that keep each group whole.

    Groups are dealt out in order of their positives and their size. scikit-learn's `StratifiedGroupKFold` balances
    hardly better, and takes a second for every few thousand groups.
    """
    _, group_of_row, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    positives = np.bincount(group_of_row, outcomes == 1)
    tie_breaks = np.random.default_rng(seed).random(len(sizes))
    places = np.argsort(np.lexsort((tie_breaks, -sizes, -positives)))
    lap, seat = np.divmod(places, folds)
    fold_of_row = np.where(lap % 2, folds - 1 - seat, seat)[group_of_row]  # back and forth, so that no fold leads
    return [(np.flatnonzero(fold_of_row != fold), np.flatnonzero(fold_of_row == fold)) for fold in range(folds)]
