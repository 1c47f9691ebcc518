"""What a model family is given, and what it gives back."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.cluster import streamed
from forechart.features.signals import Signal
from forechart.notes.config import EncoderConfig
from forechart.study.models import ModelSettings
from forechart.timeline import Charts, Cohort, Timeline

Scores = NDArray[np.float32]
Block = tuple[NDArray[np.integer], Scores]  # some moments' rows in the caller's table, and their scores by label

EVIDENCE = pl.Schema(
    {
        "row": pl.UInt32(),
        "label": pl.UInt32(),
        "modality": pl.String(),
        "source": pl.String(),  # a signal or note type, in readable words
        "detail": pl.String(),
        "share": pl.Float64(),  # of the score's logit
        "events": pl.List(pl.UInt32()),  # rows of the chart
    }
)


class Scorer(Protocol):
    @property
    def reads(self) -> pl.Expr:
        """The events that it can use, so that others need not be loaded."""

    @property
    def signals(self) -> list[Signal]:
        """The events that it met in training."""

    def score(self, charts: Charts) -> Iterable[Block]: ...

    def explain(self, charts: Charts, labels: list[int]) -> pl.DataFrame:
        """EVIDENCE whose shares add up to each moment's logit."""

    def save(self, folder: Path) -> None: ...


@dataclass(frozen=True)
class TrainingData:
    """All that a model may learn from. Held-out subjects are not in it."""

    timeline: Timeline
    train: Cohort
    tuning: Cohort
    seed: int
    work: Path  # for checkpoints and scratch files
    cache: Path | None = None  # for note vectors


@dataclass(frozen=True)
class FitResult:
    scorer: Scorer
    tables: dict[str, pl.DataFrame] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # Training moments, with scores from the folds that did not see them.
    out_of_fold: tuple[Cohort, Scores] | None = None


def scored(scorer: Scorer, timeline: Timeline, moments: pl.DataFrame) -> Iterator[Block]:
    return streamed(lambda piece: scorer.score(piece.charts(scorer.reads)), timeline.shard_tasks(moments))


def score_all(scorer: Scorer, timeline: Timeline, moments: pl.DataFrame, labels: int) -> Scores:
    scores = np.empty((moments.height, labels), np.float32)
    for rows, block in scored(scorer, timeline, moments):
        scores[rows] = block
    return scores


def encoder_config(settings: ModelSettings) -> EncoderConfig:
    return EncoderConfig(
        source=settings.encoder,
        revision=settings.encoder_revision,
        chunk_tokens=settings.chunk_tokens,
        pooling=settings.text_pooling,
        precision=settings.precision,
    )
