"""Evidence for one subject's predictions, and a check of it: deleting the strongest and scoring again."""

import numpy as np
import polars as pl

from forechart.models.estimator import Explains
from forechart.models.model import Model
from forechart.models.scoring import checked_scores, events_read_by
from forechart.timeline import Charts, Timeline

_MAX_DELETED = 3  # pieces of evidence, per moment and label
MOMENT = ["stay_id", "prediction_time"]
COLUMNS = [*MOMENT, "label", "modality", "source", "detail", "time", "known_at", "share"]


def evidence_table(model: Model, prepared: Timeline, moments: pl.DataFrame, labels: list[str]) -> pl.DataFrame:
    """Return the evidence for each moment and label, the strongest first.

    Besides `COLUMNS`, the table has the moment's `row`, and in `events` the chart's rows that the evidence came from.
    """
    (charts,) = prepared.charts(moments, events_read_by(model.estimator))
    assert isinstance(model.estimator, Explains)
    evidence = model.estimator.explain(charts, [model.card.labels.index(label) for label in labels])
    evidence = ranked_and_dated(evidence, charts)
    return evidence.hstack(moments[evidence["row"]].select(MOMENT)).with_columns(
        label=pl.Series(model.card.labels)[evidence["label"]]
    )


def ranked_and_dated(evidence: pl.DataFrame, charts: Charts) -> pl.DataFrame:
    """Put each moment and label's strongest evidence first, and add its first `event` with its code and times."""
    event_times = charts.events.select("code", "time", "known_at").with_row_index("event")
    return (
        evidence.sort("row", "label", "share", descending=[False, False, True], maintain_order=True)
        .with_columns(event=pl.col("events").list.first())
        .join(event_times, on="event", how="left", maintain_order="left")
    )


def deletion_checks(model: Model, prepared: Timeline, moments: pl.DataFrame, evidence: pl.DataFrame) -> pl.DataFrame:
    """Score each moment and label again without its strongest evidence.

    The result, `score_without_top`, is null where no evidence that raised the score can be traced to events.
    """
    (charts,) = prepared.charts(moments, events_read_by(model.estimator))
    is_deletable = (pl.col("share") > 0) & (pl.col("modality") != "baseline") & (pl.col("events").list.len() > 0)
    strongest = pl.col("events").filter(is_deletable).head(_MAX_DELETED)
    deletions = evidence.group_by("row", *MOMENT, "label").agg(strongest)
    scores = []
    for row, label, event_lists in deletions.select("row", "label", "events").iter_rows():
        deleted = [event for events in event_lists for event in events]
        scores.append(_score_without(model, charts, row, label, deleted) if deleted else None)
    return deletions.select(*MOMENT, "label", score_without_top=pl.Series(scores, dtype=pl.Float64))


def _score_without(model: Model, charts: Charts, row: int, label: str, deleted: list[int]) -> float:
    """Score one moment for one label, with the `deleted` rows taken out of its chart."""
    moment = charts.moments.filter(row=row)
    kept = np.setdiff1d(np.arange(moment["first"][0], moment["stop"][0]), deleted)
    chart = Charts(charts.events[kept], moment.with_columns(first=0, stop=len(kept)))
    scores = checked_scores(model.estimator, chart, len(model.card.labels))
    return float(scores[0, model.card.labels.index(label)])
