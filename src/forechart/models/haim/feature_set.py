"""One split's features, with what fitting needs beside them: groups, weights and XGBoost's bins."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xgboost
from numpy.typing import NDArray

from forechart.features.rows import Columns, FeatureRows
from forechart.models.haim.learners import BINS
from forechart.models.linear import Outcomes

MIN_GROUPS_PER_CLASS = 10  # subjects or matched sets of each class, below which a comparison is noise
_MAX_CELLS_COPIED = 50_000_000


class Block(NamedTuple):
    """Some of the dense columns, binned for XGBoost."""

    columns: Columns
    binned: xgboost.DMatrix


@dataclass
class FeatureSet:
    """The features of one split, with each moment's group and sample weight.

    Weights add up to about one per stay or subject, so a setting means the same however often each is scored.
    """

    rows: FeatureRows
    groups: NDArray[np.integer]  # the subject or matched set
    weights: NDArray[np.float64]
    vector_columns: int = 0  # how many of the last dense columns are note vectors
    column_weights: NDArray[np.float64] | None = None  # how often each is tried, where columns were selected
    _blocks: dict[tuple[int, int], list[Block]] = field(default_factory=dict, init=False, repr=False)

    def blocks(self, count: int, seed: int) -> list[Block]:
        """Deal the dense columns into blocks at random, and bin each. All labels, folds and candidates share them."""
        key = count, seed
        if key not in self._blocks:
            shuffled = np.random.default_rng(seed).permutation(self.rows.dense.shape[1])
            self._blocks[key] = [self._block(np.sort(columns)) for columns in np.array_split(shuffled, count)]
        return self._blocks[key]

    def _block(self, columns: Columns) -> Block:
        dense = self.rows.dense
        values = dense if len(columns) == dense.shape[1] else dense.take(columns, axis=1)
        weights = None if self.column_weights is None else self.column_weights[columns]
        if dense.size <= _MAX_CELLS_COPIED:  # a plain matrix is binned in half the time, but keeps a copy of the values
            return Block(columns, xgboost.DMatrix(values, feature_weights=weights))
        return Block(columns, xgboost.QuantileDMatrix(values, max_bin=BINS, feature_weights=weights))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_blocks": {}}  # XGBoost's matrices cannot be sent to a worker

    def take(
        self,
        rows: NDArray[np.integer],
        sampling_weights: NDArray[np.float64] | float = 1,
    ) -> "FeatureSet":
        """Return these rows, with their weights multiplied by the number of rows that each stands for."""
        weights = self.weights[rows] * sampling_weights
        return FeatureSet(self.rows.take(rows), self.groups[rows], weights, vector_columns=self.vector_columns)

    def has_enough_per_class(self, outcomes: Outcomes, fewest: int = MIN_GROUPS_PER_CLASS) -> bool:
        """Return whether the positives and the negatives each come from at least `fewest` groups."""
        return all(len(np.unique(self.groups[outcomes == outcome])) >= fewest for outcome in (0, 1))


Labelled = tuple[FeatureSet, Outcomes]
