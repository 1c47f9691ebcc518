"""Counting the predictions that are in no metric, since they have no score or no outcome."""

import polars as pl

from forechart.results.tables import METRICS
from forechart.timeline.schema import conform

UNSCORED, WITHOUT_OUTCOME = "unscored_moments", "predictions_without_outcome"
_PLACE = ("model", "split", "cutoff")


def count_left_out(predictions: pl.LazyFrame, labels: int) -> pl.DataFrame:
    """Return the counts as rows of METRICS. A column `unscored_because` may give the reason for a missing score."""
    has_reasons = "unscored_because" in predictions.collect_schema()
    reason = pl.coalesce("unscored_because" if has_reasons else None, pl.lit("no score was given"))
    # With one label a row is a moment, even in a table that does not say when its moments were.
    moments = pl.struct("subject_id", "stay_id", "prediction_time").n_unique() if labels > 1 else pl.len()
    unscored = _count(predictions.filter(pl.col("score").is_null()), UNSCORED, reason, moments)
    unknown = predictions.filter(pl.col("score").is_not_null(), pl.col("outcome").is_null())
    without_outcome = _count(unknown, WITHOUT_OUTCOME, pl.lit("the outcome is unknown"), pl.len())
    return pl.concat([unscored, without_outcome])


def _count(rows: pl.LazyFrame, metric: str, reason: pl.Expr, count: pl.Expr) -> pl.DataFrame:
    counts = (
        rows.with_columns(reason=reason)
        .group_by(*_PLACE, "reason")
        .agg(
            value=count,
            subjects=pl.col("subject_id").n_unique(),
            positive_subjects=pl.col("subject_id").filter("outcome").n_unique(),
        )
        .with_columns(subgroup=pl.lit("all"), metric=pl.lit(metric))
    )
    return conform(counts.sort(*_PLACE, "reason").collect(), METRICS)
