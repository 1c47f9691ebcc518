"""One split's features, with what fitting needs beside them: groups, weights and XGBoost's bins."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xgboost
from numpy.typing import NDArray

from forechart.features.rows import FeatureRows
from forechart.models.haim.learners import BINS
from forechart.models.linear import Outcomes

MIN_GROUPS_PER_CLASS = 10  # subjects or matched sets of each class, below which a comparison is noise


@dataclass
class FeatureSet:
    """The features of one split, with each moment's group and sample weight.

    Weights add up to about one per stay or subject, so a setting means the same however often each is scored.
    """

    rows: FeatureRows
    groups: NDArray[np.integer]  # the subject or matched set
    weights: NDArray[np.float64]
    reference: "FeatureSet | None" = None  # the training part, whose bin edges this one uses
    vector_columns: int = 0  # how many of the last dense columns are note vectors
    column_weights: NDArray[np.float64] | None = None  # how often each is tried, where columns were selected

    @cached_property
    def _binned(self) -> xgboost.QuantileDMatrix:
        reference = self.reference._binned if self.reference else None
        return xgboost.QuantileDMatrix(
            self.rows.dense, max_bin=BINS, ref=reference, feature_weights=self.column_weights
        )

    def to_dmatrix(self, outcomes: Outcomes) -> xgboost.QuantileDMatrix:
        """Return the binned matrix with these outcomes as its labels, and a weight of 0 where they are unknown.

        Without terms, features are binned once for all labels, so each call relabels the same object.
        """
        self._binned.set_info(label=outcomes.clip(0), weight=(outcomes >= 0) * self.weights)
        return self._binned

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
