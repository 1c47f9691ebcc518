"""Counting the predictions that are in no metric, since they have no score or no outcome."""

import polars as pl

from forechart.results.tables import METRICS, PLACE
from forechart.timeline.schema import conform

UNSCORED, WITHOUT_OUTCOME = "unscored_moments", "predictions_without_outcome"
UNMATCHED = "outcomes_without_prediction"
NOT_SHARED = "predictions_not_shared"
AWAITS_FOLLOW_UP = "its follow-up is not complete"
# Whether a model was fitted on a row, going by forechart's names for splits and by those of other tools.
IS_DEVELOPMENT = (
    pl.col("split").str.to_lowercase().is_in(["train", "training", "tuning", "recalibration", "val", "valid", "dev"])
)
_EVERYONE = pl.lit("all")


def count_left_out(predictions: pl.LazyFrame, labels: int, subgroup: pl.Expr = _EVERYONE) -> pl.DataFrame:
    """Return the counts as rows of METRICS.

    The columns `unscored_because` and `unknown_because` may give the reasons for a missing score and outcome.
    """

    def reason(column: str, default: str) -> pl.Expr:
        return pl.coalesce(column if column in predictions.collect_schema() else None, pl.lit(default))

    predictions = predictions.with_columns(subgroup=subgroup)
    # With one label a row is a moment, even in a table that does not say when its moments were.
    moments = pl.struct("subject_id", "stay_id", "prediction_time").n_unique() if labels > 1 else pl.len()
    unscored = _count(
        predictions.filter(pl.col("score").is_null()),
        UNSCORED,
        reason("unscored_because", "no score was given"),
        moments,
    )
    unknown = predictions.filter(pl.col("score").is_not_null(), pl.col("outcome").is_null())
    without_outcome = _count(unknown, WITHOUT_OUTCOME, reason("unknown_because", "the outcome is unknown"), pl.len())
    return pl.concat([unscored, without_outcome])


def count_not_shared(rows: pl.DataFrame) -> pl.DataFrame:
    """Count each model's held-out predictions that some other model lacks, and that are not in all its differences."""
    tested = rows.drop_nulls(["score", "outcome"]).filter(~IS_DEVELOPMENT).with_columns(subgroup=_EVERYONE)
    moment = ("split", "cutoff", "label", "subject_id", "stay_id", "prediction_time")
    has_all_models = pl.col("model").n_unique().over(moment) == pl.col("model").n_unique()
    is_paired = has_all_models & (pl.col("rows").n_unique().over(moment) == 1)
    unpaired = tested.lazy().with_columns(rows=pl.len().over(*moment, "model")).filter(~is_paired)
    return _count(unpaired, NOT_SHARED, pl.lit("another model did not score it, or was fitted on it"), pl.len())


def count_unmatched(outcomes: pl.DataFrame) -> pl.DataFrame:
    """Count the rows of a table of outcomes that no prediction is about, as a row of METRICS if there are any."""
    if outcomes.is_empty():
        return pl.DataFrame(schema=METRICS)
    rows = outcomes.lazy().with_columns(_EVERYONE.alias(name) for name in (*PLACE, "subgroup"))
    return _count(rows, UNMATCHED, pl.lit("there is no prediction for it"), pl.len())


def _count(rows: pl.LazyFrame, metric: str, reason: pl.Expr, count: pl.Expr) -> pl.DataFrame:
    counts = (
        rows.with_columns(reason=reason)
        .group_by(*PLACE, "subgroup", "reason")
        .agg(
            value=count,
            subjects=pl.col("subject_id").n_unique(),
            positive_subjects=pl.col("subject_id").filter("outcome").n_unique(),
        )
        .with_columns(metric=pl.lit(metric))
    )
    return conform(counts.sort(*PLACE, "subgroup", "reason").collect(), METRICS)
