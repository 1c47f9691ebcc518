"""HAIM as an estimator."""

from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from forechart.features.history import History
from forechart.features.rows import Columns, FeatureRows
from forechart.features.signals import collect_signal_stats
from forechart.features.tabular import TabularFeatures
from forechart.models.estimator import FitResult, Scores, TrainingData
from forechart.models.haim.evidence import evidence
from forechart.models.haim.fit import fit_learners
from forechart.models.haim.learners import LabelModel, load_label_model
from forechart.models.haim.search import candidates
from forechart.models.haim.settings import HaimSettings
from forechart.models.tabular import TabularEstimator
from forechart.timeline import Charts, Cohort

_LEARNER_NAMES = {
    "xgboost": "XGBoost",
    "logistic": "logistic regression",
    "tree": "a decision tree",
    "forest": "a random forest",
}


class HaimEstimator(TabularEstimator):
    settings: HaimSettings
    learners: list[LabelModel]  # by label, once it is trained or loaded

    def __init__(self, settings: HaimSettings | None = None) -> None:
        self.settings = settings or HaimSettings(family="haim")
        self.method = f"HAIM with {_LEARNER_NAMES[self.settings.learner]}"

    def check(self, cohort: Cohort) -> None:
        candidates(self.settings, len(cohort.labels), has_terms=False)
        self._check_encoder()

    def fit(self, data: TrainingData) -> FitResult:
        warnings = self._fit_features(data)
        self.learners, result = fit_learners(self.settings, data, self.tabular)
        result.warnings.extend(warnings)
        return result

    def explain(self, charts: Charts, labels: list[int]) -> pl.DataFrame:
        return evidence(self.tabular, {label: self.learners[label] for label in labels}, charts)

    def save(self, folder: Path) -> None:
        self.tabular.save(folder)
        (folder / "learners").mkdir()
        for label, learner in enumerate(self.learners):
            learner.save(folder / "learners" / str(label))

    @classmethod
    def load_with_encoder(cls, folder: Path, encoder: str | None, cache: Path | None) -> Self:
        loaded = cls()
        loaded.tabular = TabularFeatures.load(folder, encoder, cache)
        labels = sum(file.stem.isdigit() for file in (folder / "learners").iterdir())
        loaded.learners = [load_label_model(folder / "learners" / str(label)) for label in range(labels)]
        return loaded

    def _predict_rows(self, rows: FeatureRows) -> Scores:
        return np.stack([learner.predict(rows) for learner in self.learners], axis=1)

    def _selected_terms(self) -> list[Columns]:
        return [learner.selected_terms for learner in self.learners]


class VisitPatternEstimator(HaimEstimator):
    """The baseline that knows only the number of visits, the date and the length of the record."""

    inputs = ()

    def __init__(self) -> None:
        super().__init__()
        self.method = "Baseline: knows only visit count, date and record length"

    def check(self, cohort: Cohort) -> None:
        """Check nothing: its settings are fixed, and it reads no notes, so it needs no encoder."""

    def fit(self, data: TrainingData) -> FitResult:
        is_visit = pl.col("code").str.starts_with("VISIT/")
        visits = collect_signal_stats(
            data.timeline, data.train.moments, is_visit, data.suppress_up_to, sample_values=False
        )
        history = History(signals=visits.signals, windows=[], lookback="0h", statistics=("count",))
        self.tabular = TabularFeatures(history, ["in_record", "date"])
        self.learners, result = fit_learners(self.settings, data, self.tabular)
        return FitResult(out_of_fold=result.out_of_fold)
