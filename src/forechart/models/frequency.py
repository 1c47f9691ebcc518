"""The baseline that reads no chart: each label's frequency in training."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
from scipy.special import logit

from forechart.features.signals import Signal
from forechart.models.estimator import EVIDENCE, Scores, TrainingData
from forechart.models.evidence_rows import baseline_row
from forechart.storage import read_json, write_json
from forechart.timeline import Charts


@dataclass
class FrequencyEstimator:
    method = "Baseline: reads no chart"
    inputs = ()

    rates: list[float] = field(default_factory=list)

    def fit(self, data: TrainingData) -> None:
        # At the cutoffs every stay counts equally, however long it lasts.
        positives, negatives = data.train_at_cutoffs.class_counts()
        self.rates = (positives / np.maximum(positives + negatives, 1)).tolist()

    def predict(self, charts: Charts) -> Scores:
        return np.tile(np.array(self.rates, np.float32), (len(charts), 1))

    def vocabulary(self) -> list[Signal]:
        return []

    def reads(self) -> pl.Expr:
        return pl.lit(False)

    def explain(self, charts: Charts, labels: list[int]) -> pl.DataFrame:
        rows: list[tuple[object, ...]] = [
            (row, label, *baseline_row(float(logit(self.rates[label]))))
            for row in charts.moments["row"]
            for label in labels
        ]
        return pl.DataFrame(rows, EVIDENCE, orient="row")

    def save(self, folder: Path) -> None:
        write_json(folder / "rates.json", self.rates)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(read_json(folder / "rates.json"))
