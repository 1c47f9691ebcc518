"""Who is still at risk of an outcome. Every task leaves the other moments out, since their outcome is no secret."""

from datetime import timedelta

import polars as pl

from forechart.tasks.flow import Flow
from forechart.timeline import Timeline
from forechart.timeline.schema import INSTANT, NEVER, STAY_KEY, end_of_day

AFTER_DEATH = "the patient has died"
AFTER_STAY = "the stay has ended"
AFTER_ONSET = "the outcome has already begun"
SCORES_THOSE_NOT_AT_RISK = (
    "at_risk_only = false, so moments at which the patient is no longer at risk are scored too. A model may be "
    "recognising the outcome and not predicting it, so these figures can overstate early warning."
)

_NOW = pl.col("prediction_time")
_IS_DATED = pl.col("latest") - pl.col("earliest") <= timedelta(days=1)


def with_deaths(rows: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    """Add each subject's `died_at`, and `may_have_died_at`, which is earlier if the death has no full date.

    A death that has only a date lies at the start of that day, unless a stay ended later on it. One in a stay lies no
    later than that stay's end, whatever their clocks say, and at the last record if neither has a date.
    """
    stays = timeline.stays.filter(pl.col("stay_type") != "outpatient").select(*STAY_KEY, "end")
    end = pl.col("end")
    that_day = (
        timeline.deaths.join(stays, on="subject_id")
        .filter(_IS_DATED, end.is_between("earliest", "latest"), end < end_of_day(end))
        .group_by("subject_id")
        .agg(last_discharge=end.max())
    )
    deaths = timeline.deaths.join(that_day, on="subject_id", how="left").join(stays, on=STAY_KEY, how="left")
    ends_the_chart = pl.col("stay_id").is_not_null() & end.is_null() & (pl.col("latest") == NEVER)
    stated = pl.coalesce("last_discharge", pl.when(_IS_DATED | ends_the_chart).then("earliest"), "latest")
    died_at = pl.min_horizontal(stated, end)
    may_have_died_at = pl.when(_IS_DATED).then(died_at).otherwise(pl.min_horizontal("earliest", end))
    deaths = deaths.select("subject_id", died_at=died_at, may_have_died_at=may_have_died_at)
    return rows.join(deaths, on="subject_id", how="left", maintain_order="left")


def keep_at_risk(
    moments: pl.DataFrame,
    timeline: Timeline,
    flow: Flow,
    *,
    has_left: pl.Expr | None = None,
    onset: pl.Expr | None = None,
) -> pl.DataFrame:
    """Leave out and count the moments that are at or after death, after their stay, or at or after the `onset`."""
    rows = with_deaths(moments.drop("died_at", "may_have_died_at", strict=False), timeline)
    rows = flow.exclude(rows, pl.col("died_at") <= _NOW, AFTER_DEATH)
    if has_left is not None:
        rows = flow.exclude(rows, has_left, AFTER_STAY)
    if onset is not None:
        rows = flow.exclude(rows, onset <= _NOW, AFTER_ONSET)
    return rows.select(moments.columns)


def is_known_dead(moments: pl.DataFrame, timeline: Timeline, time: pl.Expr = _NOW) -> pl.Series:
    """Return whether each moment surely follows its subject's death.

    This is the rule for new data. Withholding a score any earlier would foretell the death.
    """
    deaths = timeline.deaths.join(timeline.stays, on=STAY_KEY, how="left").select(
        "subject_id", latest=pl.min_horizontal("latest", "end")
    )
    joined = moments.join(deaths, on="subject_id", how="left", maintain_order="left")
    return joined.select((time >= pl.col("latest")).fill_null(False)).to_series()


def begins_after_death(stays: pl.DataFrame, timeline: Timeline) -> pl.Expr:
    """Return whether each stay surely began after its subject's death, as an organ donor's does."""
    return pl.lit(is_known_dead(stays, timeline, pl.col("start") - INSTANT))


def first_reason(rows: pl.DataFrame, reasons: dict[str, pl.Expr]) -> pl.Series:
    """Return the first of the reasons that applies to each row, or null."""
    chosen = pl.coalesce(pl.when(applies).then(pl.lit(reason)) for reason, applies in reasons.items())
    return rows.with_columns(reason=chosen)["reason"]
