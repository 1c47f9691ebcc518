"""The baseline that reads no chart: each label's frequency in training."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
from scipy.special import logit

from forechart.features.signals import Signal
from forechart.models.estimator import EVIDENCE, Block, FitResult, TrainingData
from forechart.storage import read_json, write_json
from forechart.timeline import Charts


@dataclass(frozen=True)
class FrequencyEstimator:
    rates: list[float]

    @property
    def reads(self) -> pl.Expr:
        return pl.lit(False)

    @property
    def signals(self) -> list[Signal]:
        return []

    def score(self, charts: Charts) -> Iterator[Block]:
        for moments in charts.moments.iter_slices(max(1, 2**22 // len(self.rates))):
            yield moments["row"].to_numpy(), np.tile(np.array(self.rates, np.float32), (moments.height, 1))

    def explain(self, charts: Charts, labels: list[int]) -> pl.DataFrame:
        shares: list[tuple[object, ...]] = [
            (row, label, "baseline", "Starting point", "", float(logit(self.rates[label])), [])
            for row in charts.moments["row"]
            for label in labels
        ]
        return pl.DataFrame(shares, EVIDENCE, orient="row")

    def save(self, folder: Path) -> None:
        write_json(folder / "rates.json", self.rates)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(read_json(folder / "rates.json"))


def fit(data: TrainingData) -> FitResult:
    positives, negatives = data.train.class_counts()
    return FitResult(FrequencyEstimator((positives / np.maximum(positives + negatives, 1)).tolist()))
