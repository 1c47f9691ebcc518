"""Running an estimator over a timeline, in batches of bounded size."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.cluster import flat_map_shards
from forechart.errors import TrainingError
from forechart.models.estimator import Estimator, HasVocabulary, Scores
from forechart.timeline import Charts, ShardTask, Timeline

T = TypeVar("T")
Rows = NDArray[np.uint32]  # some moments' places in the caller's table

_SCORES_PER_BATCH = 2_000_000


def events_read_by(estimator: Estimator) -> pl.Expr:
    return estimator.reads() if isinstance(estimator, HasVocabulary) else pl.lit(True)


def map_charts(
    work: Callable[[Charts], T], estimator: Estimator, timeline: Timeline, moments: pl.DataFrame, batch_size: int
) -> Iterator[tuple[Rows, T]]:
    """Apply `work` to the moments' charts, a batch at a time, here or on a cluster."""
    reads = events_read_by(estimator)

    def on_shard(shard: ShardTask) -> Iterator[tuple[Rows, T]]:
        for charts in shard.charts(reads).batches(batch_size):
            yield charts.moments["row"].to_numpy(), work(charts)

    return flat_map_shards(on_shard, timeline.shard_tasks(moments))


def score_batches(
    estimator: Estimator, timeline: Timeline, moments: pl.DataFrame, labels: int
) -> Iterator[tuple[Rows, Scores]]:
    batch_size = max(1, _SCORES_PER_BATCH // labels)
    return map_charts(
        lambda charts: checked_scores(estimator, charts, labels), estimator, timeline, moments, batch_size
    )


def score_all(estimator: Estimator, timeline: Timeline, moments: pl.DataFrame, labels: int) -> Scores:
    scores = np.empty((moments.height, labels), np.float32)
    for rows, batch in score_batches(estimator, timeline, moments, labels):
        scores[rows] = batch
    return scores


def checked_scores(estimator: Estimator, charts: Charts, labels: int) -> Scores:
    """Return the estimator's scores, and refuse any that are misshapen, missing or not between 0 and 1."""
    name = type(estimator).__name__
    scores = np.asarray(estimator.predict(charts)).astype(np.float32, copy=False)
    if labels == 1 and scores.ndim == 1:
        scores = scores[:, None]
    if scores.shape != (len(charts), labels):
        raise TrainingError(
            f"{name}.predict gave scores of shape {scores.shape}, where {(len(charts), labels)} was needed.",
            "Return a row for each moment and a column for each label.",
        )
    if not ((scores >= 0) & (scores <= 1)).all():
        raise TrainingError(
            f"{name}.predict gave scores that are missing, or not between 0 and 1.",
            "Fill in missing values, and pass logits through a sigmoid.",
        )
    return scores
