"""What a label table says of its outcomes' windows: when each began, and whether it ends with the stay."""

from datetime import timedelta

import polars as pl

from forechart.study.section import duration
from forechart.timeline import Timeline
from forechart.timeline.billing import PRESUMED_END
from forechart.timeline.intervals import last_to_end
from forechart.timeline.schema import TIME

STAY = "stay"
_NOW, _END, _ONSET = pl.col("prediction_time"), pl.col("stay_end"), pl.col("onset_time")
_NEARLY_ALL = 0.9
_MAX_SPREAD_RATIO = 0.25  # for moments to count from discharge, and not from admission
_MIN_EXPECTED_POSITIVES = 3  # for finding none to be more than chance


def with_windows(rows: pl.DataFrame, timeline: Timeline, within: str | None) -> pl.DataFrame:
    """Add to each row of a label table whether it `has_left` its outcome's stay, its `onset` and `outcome_known_at`."""
    rows = _with_stay_times(rows, timeline)
    if within is None:
        rows = rows.with_columns(is_in_stay=_seems_in_stay() | _is_positive_only_in_stays())
        has_left = _NOW > _END
    else:
        rows = rows.with_columns(is_in_stay=within == STAY)
        has_left = _NOW >= _END
    return rows.with_columns(
        has_left=(pl.col("is_in_stay") & has_left).fill_null(False),
        onset=_onset(),
        outcome_known_at=_outcome_known_at(within),
    )


def _with_stay_times(rows: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    """Add the `stay`, `stay_start` and `stay_end` of each row, and whether it `names_stay`.

    That is the ICU stay or the stay that the row names. Failing that, it is the last to end of those that have begun.
    """
    rows = rows.with_row_index("row")
    times = {"stay_start": pl.col("start"), "stay_end": pl.col("end")}
    stays = timeline.stays.select("subject_id", stay="stay_id", presumed_end=PRESUMED_END, **times)
    icu_stays = timeline.icu_stays.select("subject_id", stay="icu_stay_id", **times)
    either = pl.concat([stays.drop("presumed_end"), icu_stays]).unique(["subject_id", "stay"], keep="first")
    named = rows.select("row", "subject_id", stay="given_stay").join(either, on=["subject_id", "stay"])
    others = rows.join(named, on="row", how="anti").select("row", "subject_id", "prediction_time")
    found = last_to_end(others, _NOW, stays.sort("stay"), pl.col("stay_start"), pl.col("presumed_end"))
    columns = ("row", "stay", *times)
    both = pl.concat([named.select(*columns, names_stay=True), found.select(*columns, names_stay=False)])
    joined = rows.join(both, on="row", how="left", maintain_order="left")
    return joined.drop("row").with_columns(pl.col("names_stay").fill_null(False))


def _seems_in_stay() -> pl.Expr:
    """Return whether a row's outcome belongs to the stay that it names, where the study does not say.

    It does unless the label is scored after discharge by design, as readmission is, or mostly begins after it.
    """

    def spread(time: str) -> pl.Expr:
        lag = (_NOW - pl.col(time)).dt.total_seconds().filter("names_stay", _END.is_not_null())
        return (lag.quantile(_NEARLY_ALL) - lag.quantile(1 - _NEARLY_ALL)).over("label", "cutoff")

    follows_stays = (_NOW >= _END).filter("names_stay").mean().over("label") >= _NEARLY_ALL
    counts_from_discharge = spread("stay_end") < _MAX_SPREAD_RATIO * spread("stay_start")
    begins_later = (_END + timedelta(days=1) < _ONSET).filter("names_stay").mean().over("label") > 1 - _NEARLY_ALL
    return pl.col("names_stay") & ~pl.any_horizontal(follows_stays, counts_from_discharge, begins_later).fill_null(
        False
    )


def _is_positive_only_in_stays() -> pl.Expr:
    """Return whether a row that names no stay has an outcome that evidently ends with the patient's latest one.

    That is so if most of the label's moments lie in a stay, and none of those that follow one is positive.
    """
    is_unnamed, outcome = ~pl.col("names_stay") & pl.col("stay").is_not_null(), pl.col("outcome")
    is_after = is_unnamed & (_NOW > _END).fill_null(False)
    is_inside = is_unnamed & ~is_after
    expected = outcome.filter(is_inside).mean() * is_after.sum()
    is_evident = (
        (is_inside.sum() > is_after.sum())
        & (expected >= _MIN_EXPECTED_POSITIVES)
        & (outcome.filter(is_after).sum() == 0)
    )
    return is_unnamed & is_evident.over("label").fill_null(False)


def _onset() -> pl.Expr:
    """Return each row's onset. Any row of a stay gives it for all, unless the table shows that the outcome recurs."""
    is_in_stay = pl.col("names_stay") | (_NOW <= _END).fill_null(pl.col("stay").is_not_null())
    first = pl.when(is_in_stay).then(_ONSET.filter(is_in_stay).min().over("label", "subject_id", "stay"))
    recurs = ((first <= _NOW) & (_NOW < _ONSET)).any().over("label")
    return pl.when(recurs).then(_ONSET).otherwise(pl.min_horizontal(first, _ONSET))


def _outcome_known_at(within: str | None) -> pl.Expr:
    """Return when each outcome is settled, by a rule that is the same whether or not it came about."""
    if within == STAY:
        return pl.when(_END.is_not_null()).then(pl.max_horizontal(_END, _ONSET, _NOW))
    if within:
        return pl.max_horizontal(_NOW + duration(within), _ONSET)
    end = pl.when("is_in_stay").then(_END)
    begins_in_stay = (end >= _ONSET).fill_null(False)
    longest_wait = (_ONSET - _NOW).filter(~begins_in_stay).max().over("label")
    return pl.max_horizontal(_NOW, _ONSET, end, _NOW + longest_wait).cast(TIME)
