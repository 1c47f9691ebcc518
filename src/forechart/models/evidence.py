"""Evidence for one subject's predictions, and a check of it: deleting the strongest and scoring again."""

import numpy as np
import polars as pl

from forechart.models.estimator import Explains
from forechart.models.model import Model
from forechart.models.scoring import checked_scores, events_read_by
from forechart.timeline import Charts, Timeline

DELETED = 3
MOMENT = ["stay_id", "prediction_time"]
COLUMNS = [*MOMENT, "label", "modality", "source", "detail", "time", "known_at", "share"]


def evidence_table(model: Model, prepared: Timeline, moments: pl.DataFrame, labels: list[str]) -> pl.DataFrame:
    """For each moment and label, the strongest first. Beside COLUMNS it has `row` and the chart's `events`."""
    (charts,) = prepared.charts(moments, events_read_by(model.estimator))
    assert isinstance(model.estimator, Explains)
    evidence = model.estimator.explain(charts, [model.card.labels.index(label) for label in labels])
    evidence = evidence.sort("row", "label", "share", descending=[False, False, True], maintain_order=True)
    times = charts.events.select("time", "known_at").with_row_index("event")
    return (
        evidence.hstack(moments[evidence["row"]].select(MOMENT))
        .with_columns(label=pl.Series(model.card.labels)[evidence["label"]], event=pl.col("events").list.first())
        .join(times, on="event", how="left", maintain_order="left")
    )


def deletion_checks(model: Model, prepared: Timeline, moments: pl.DataFrame, evidence: pl.DataFrame) -> pl.DataFrame:
    """For each moment and label the `score_without_top`, where there are events to delete."""
    (charts,) = prepared.charts(moments, events_read_by(model.estimator))
    is_deletable = (pl.col("share") > 0) & (pl.col("modality") != "baseline") & (pl.col("events").list.len() > 0)
    deletions = evidence.group_by("row", *MOMENT, "label").agg(pl.col("events").filter(is_deletable).head(DELETED))
    without = [
        _score_without(model, charts, row, label, [event for events in top for event in events]) if top else None
        for row, label, top in deletions.select("row", "label", "events").iter_rows()
    ]
    return deletions.select(*MOMENT, "label", score_without_top=pl.Series(without, dtype=pl.Float64))


def _score_without(model: Model, charts: Charts, row: int, label: str, deleted: list[int]) -> float:
    moment = charts.moments.filter(row=row)
    kept = np.setdiff1d(np.arange(moment["first"][0], moment["stop"][0]), deleted)
    chart = Charts(charts.events[kept], moment.with_columns(first=0, stop=len(kept)))
    scores = checked_scores(model.estimator, chart, len(model.card.labels))
    return float(scores[0, model.card.labels.index(label)])
