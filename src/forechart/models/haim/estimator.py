"""A trained HAIM model: scoring, explaining, saving and loading."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
from pydantic import BaseModel
from safetensors.numpy import load_file, save_file

from forechart.features.history import History
from forechart.features.pooled_notes import PooledNotes
from forechart.features.signals import Signal
from forechart.features.tabular import Clock, TabularFeatures
from forechart.models.estimator import Block
from forechart.models.haim.attributions import evidence
from forechart.models.haim.learners import Learned, load_learned
from forechart.notes.config import EncoderConfig
from forechart.notes.vectors import NoteVectors
from forechart.timeline import Charts


class HaimConfig(BaseModel, frozen=True):
    labels: int
    history: History
    clocks: list[Clock]
    note_types: list[Signal]
    encoder: EncoderConfig | None


@dataclass(frozen=True)
class HaimEstimator:
    features: TabularFeatures
    learned: list[Learned]  # by label

    @property
    def reads(self) -> pl.Expr:
        return self.features.reads

    @property
    def signals(self) -> list[Signal]:
        return self.features.history.signals

    def score(self, charts: Charts) -> Iterator[Block]:
        for moments, matrix in self.features.blocks(charts):
            yield moments["row"].to_numpy(), np.stack([one.predict(matrix) for one in self.learned], axis=1)

    def explain(self, charts: Charts, labels: list[int]) -> pl.DataFrame:
        return evidence(self.features, {label: self.learned[label] for label in labels}, charts)

    def save(self, folder: Path) -> None:
        notes = self.features.notes
        config = HaimConfig(
            labels=len(self.learned),
            history=self.features.history,
            clocks=self.features.clocks,
            note_types=notes.types if notes else [],
            encoder=notes.vectors.encoder.config if notes else None,
        )
        (folder / "haim.json").write_text(config.model_dump_json(), encoding="utf-8")
        if notes:
            save_file({"projection": notes.projection, "centre": notes.centre}, folder / "notes.safetensors")
        (folder / "learners").mkdir()
        for label, one in enumerate(self.learned):
            one.save(folder / "learners" / str(label))

    @classmethod
    def load(cls, folder: Path, encoder: str | None, cache: Path | None) -> Self:
        config = HaimConfig.model_validate_json((folder / "haim.json").read_bytes())
        notes = None
        if config.encoder:
            vectors = NoteVectors.load(config.encoder.moved_to(encoder), cache)
            saved = load_file(folder / "notes.safetensors")
            notes = PooledNotes(
                config.note_types,
                saved["projection"],
                saved["centre"],
                config.history.lookback,
                vectors,
            )
        learned = [load_learned(folder / "learners" / str(label)) for label in range(config.labels)]
        return cls(TabularFeatures(config.history, config.clocks, notes), learned)
