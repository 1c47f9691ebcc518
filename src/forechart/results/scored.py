"""Hold one model's predictions for one split and cutoff, as arrays."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.results.bootstrap import Floats, Integers, Undefined


@dataclass(frozen=True)
class Scored:
    """Parallel arrays with one element per moment and label. Subjects, moments and labels are numbered."""

    subject: Integers
    moment: Integers
    label: Integers
    score: Floats
    probability: Floats
    positive: NDArray[np.bool_]
    flag: NDArray[np.bool_] | None = None  # if the predictions came with theirs, which no threshold then replaces

    @classmethod
    def of(cls, rows: pl.DataFrame) -> Self:
        """Take the arrays from a table in which `subject`, `moment` and `label_number` are integers."""
        return cls(
            subject=rows["subject"].to_numpy(),
            moment=rows["moment"].to_numpy(),
            label=rows["label_number"].to_numpy(),
            score=rows["score"].to_numpy(),
            probability=rows["probability"].to_numpy(),
            positive=rows["outcome"].to_numpy(),
            flag=rows["flag"].to_numpy() if "flag" in rows.columns and not rows["flag"].has_nulls() else None,
        )

    def where(self, keep: NDArray[np.bool_] | Integers) -> Self:
        """Select rows by a mask or by their indices."""
        arrays = {name: array[keep] for name, array in vars(self).items() if array is not None}
        return type(self)(**arrays)

    def flagged(self, threshold: float | Undefined) -> NDArray[np.bool_] | Undefined:
        """Return the predictions' own flags, or else those of a threshold on the probability."""
        if self.flag is not None:
            return self.flag
        return threshold if isinstance(threshold, Undefined) else self.probability >= threshold

    @property
    def has_probabilities(self) -> bool:
        return bool(self.probability.min() >= 0 and self.probability.max() <= 1)

    @property
    def missing_class_reason(self) -> str | None:
        """The reason that the outcomes cannot be ranked, or None if both classes are present."""
        if not self.positive.any():
            return "no positive outcome"
        if self.positive.all():
            return "no negative outcome"
        return None

    def row_weights(self, prevalence: float | None) -> Floats:
        """Return row weights under which the outcome has the given prevalence, or ones if none is given."""
        if prevalence is None or self.missing_class_reason:
            return np.ones(len(self.score))
        observed = float(self.positive.mean())
        weights: Floats = np.where(self.positive, prevalence / observed, (1 - prevalence) / (1 - observed))
        return weights
