"""One model's predictions for one split and cutoff, as arrays."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.results.bootstrap import Floats, Integers


@dataclass(frozen=True)
class Scored:
    subject: Integers
    moment: Integers
    label: Integers
    score: Floats
    probability: Floats
    positive: NDArray[np.bool_]

    @classmethod
    def of(cls, rows: pl.DataFrame) -> Self:
        """`rows` has `subject`, `moment` and `label` as numbers."""
        return cls(
            *(
                rows[name].to_numpy()
                for name in ("subject", "moment", "label_number", "score", "probability", "outcome")
            )
        )

    def where(self, keep: NDArray[np.bool_] | Integers) -> Self:
        return type(self)(*(getattr(self, field.name)[keep] for field in fields(self)))

    @property
    def lacks_a_class(self) -> str | None:
        if not self.positive.any():
            return "no positive outcome"
        return "no negative outcome" if self.positive.all() else None

    def row_weights(self, prevalence: float | None) -> Floats:
        """Weights under which the outcome has the stated prevalence."""
        if prevalence is None or self.lacks_a_class:
            return np.ones(len(self.score))
        share = float(self.positive.mean())
        weights: Floats = np.where(self.positive, prevalence / share, (1 - prevalence) / (1 - share))
        return weights
