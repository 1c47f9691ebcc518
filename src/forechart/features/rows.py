"""The features of some moments: a dense matrix, and beside it the sparse one of their notes' terms."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

Matrix = NDArray[np.float32]
Columns = NDArray[np.integer]

SELECTED_TERMS = 200  # per label
NO_COLUMNS: Columns = np.zeros(0, np.int32)
_CELLS_PER_BLOCK = 2**24
_MIN_CHI_SQUARED = 3.84  # the 5% level
_PRIOR_MOMENTS = 2  # of each class, which have a term at its overall rate


class SelectedTerms(NamedTuple):
    columns: Columns
    chi_squared: NDArray[np.float64]
    log_ratios: NDArray[np.float64]  # as in naive Bayes


@dataclass(frozen=True)
class FeatureRows:
    dense: Matrix
    terms: sparse.csr_array  # has no columns if the model reads no terms

    @classmethod
    def of(cls, dense: Matrix) -> Self:
        return cls(dense, sparse.csr_array((len(dense), 0), dtype=np.float32))

    @classmethod
    def of_terms(cls, terms: sparse.csr_array) -> Self:
        return cls(np.empty((terms.shape[0], 0), np.float32), terms)

    def __len__(self) -> int:
        return len(self.dense)

    def take(self, rows: NDArray[np.integer]) -> "FeatureRows":
        return FeatureRows(self.dense[rows], self.terms[rows])

    def with_terms(self, columns: Columns | Sequence[int]) -> Matrix:
        """Return the dense matrix, with these terms as further columns."""
        return np.hstack([self.dense, self.terms[:, columns].toarray()]) if len(columns) else self.dense

    def column_blocks(self) -> list[slice]:
        """Divide the dense columns, so that working on them needs no large temporary array."""
        width = max(1, _CELLS_PER_BLOCK // max(1, len(self)))
        return [slice(first, first + width) for first in range(0, max(1, self.dense.shape[1]), width)]

    @cached_property
    def means_and_stds(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each dense column's mean and standard deviation. A constant or empty column has a deviation of 1."""
        blocks = [self.dense[:, columns] for columns in self.column_blocks()]
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            means = np.concatenate([np.nanmean(block, 0, dtype=np.float64) for block in blocks])
            stds = np.concatenate([np.nanstd(block, 0, dtype=np.float64) for block in blocks])
        return np.nan_to_num(means), np.where(stds > 0, stds, 1)

    @cached_property
    def unit_terms(self) -> sparse.csr_array:
        """The terms, with each row scaled to a length of 1."""
        lengths = np.sqrt(self.terms.power(2).sum(axis=1, dtype=np.float64)).astype(np.float32)
        return self._terms_with(self.terms.data / np.repeat(lengths, np.diff(self.terms.indptr)))

    def count_terms(self, weights: NDArray[np.floating]) -> NDArray[np.float64]:
        """Return the total weight of the rows that have each term."""
        totals: NDArray[np.float64] = (self._presence.T @ weights.astype(np.float32)).astype(np.float64)
        return totals

    def select_terms(
        self, outcomes: NDArray[np.int8], weights: NDArray[np.float64], *, distinct: bool
    ) -> SelectedTerms:
        """Return the terms with the highest chi-squared for an outcome.

        With `distinct`, terms that occur in the very same rows, as a word and its pieces do, count as one.
        """
        positive, negative = weights * (outcomes == 1), weights * (outcomes == 0)
        positives, negatives = positive.sum(), negative.sum()
        if not (self.terms.shape[1] and positives and negatives):
            return SelectedTerms(NO_COLUMNS, np.zeros(0), np.zeros(0))
        in_positives, in_negatives = self.count_terms(positive), self.count_terms(negative)
        rate = (in_positives + in_negatives) / (positives + negatives)
        variance = (rate * (1 - rate)).clip(1e-6) * (1 / positives + 1 / negatives)
        chi_squared = (in_positives / positives - in_negatives / negatives) ** 2 / variance
        if distinct:
            chi_squared *= self.first_twins == np.arange(len(chi_squared))
        best = np.argsort(-chi_squared, kind="stable")[:SELECTED_TERMS]
        best = best[chi_squared[best] > _MIN_CHI_SQUARED]
        prior = _PRIOR_MOMENTS * rate[best]
        positive_rate = (in_positives[best] + prior) / (positives + _PRIOR_MOMENTS)
        negative_rate = (in_negatives[best] + prior) / (negatives + _PRIOR_MOMENTS)
        return SelectedTerms(best.astype(np.int32), chi_squared[best], np.log(positive_rate / negative_rate))

    @cached_property
    def _presence(self) -> sparse.csr_array:
        return self._terms_with(np.ones_like(self.terms.data))

    @cached_property
    def first_twins(self) -> NDArray[np.intp]:
        """For each term, the first that occurs in the very same rows. Random weights give each set its own sum."""
        sums = self._presence.T @ np.random.default_rng(0).random(len(self))
        _, firsts, sum_of_term = np.unique(sums, return_index=True, return_inverse=True)
        twins: NDArray[np.intp] = firsts[sum_of_term]
        return twins

    def _terms_with(self, values: NDArray[np.float32]) -> sparse.csr_array:
        return sparse.csr_array((values, self.terms.indices, self.terms.indptr), self.terms.shape)


def stack_in_order(parts: list[tuple[NDArray[np.integer], sparse.csr_array]], columns: int) -> sparse.csr_array:
    """Stack blocks of terms, each of which comes with its rows' places in the whole."""
    if not parts:
        return sparse.csr_array((0, columns), dtype=np.float32)
    order = np.argsort(np.concatenate([places for places, _ in parts]))
    return sparse.vstack([block for _, block in parts], format="csr")[order]
