"""The part of an estimator that HAIM's learners and scikit-learn classifiers share: their features."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from forechart.features.reach import Reach
from forechart.features.rows import Columns, FeatureRows
from forechart.features.signals import Signal
from forechart.features.tabular import TabularFeatures
from forechart.models.estimator import Scores, TrainingData
from forechart.notes.vectors import NoteVectors
from forechart.study.models import TabularSettings
from forechart.timeline import Charts


class TabularEstimator(ABC):
    """An estimator that gives each moment one row of features, and has one learner per label."""

    settings: TabularSettings
    tabular: TabularFeatures  # once it is trained or loaded

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.settings.inputs

    def predict(self, charts: Charts) -> Scores:
        return np.concatenate([self._predict_rows(rows) for _, rows in self.tabular.blocks(charts)])

    def features(self, charts: Charts) -> pl.DataFrame:
        return self.tabular.frame(charts, np.unique(np.concatenate(self._selected_terms())).tolist())

    def vocabulary(self) -> list[Signal]:
        return self.tabular.history.signals

    def reads(self) -> pl.Expr:
        return self.tabular.reads

    def reaches(self) -> list[Reach]:
        return [Reach(self.reads(), self.tabular.history.lookback, as_sequence=False)]

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls.load_with_encoder(folder, None, None)

    @classmethod
    @abstractmethod
    def load_with_encoder(cls, folder: Path, encoder: str | None, cache: Path | None) -> Self: ...

    @abstractmethod
    def _predict_rows(self, rows: FeatureRows) -> Scores: ...

    @abstractmethod
    def _selected_terms(self) -> list[Columns]:
        """Return the terms that were selected for each label."""

    def _fit_features(self, data: TrainingData) -> list[str]:
        """Choose the features, and return any warnings."""
        study_size = data.train_at_cutoffs.moments.height
        self.tabular, warnings = TabularFeatures.fit(
            self.settings, data.timeline, data.train, study_size, data.cache, data.suppress_up_to
        )
        return warnings

    def _check_encoder(self) -> None:
        if self.settings.reads_notes_as("vectors"):
            NoteVectors.for_settings(self.settings, None)
