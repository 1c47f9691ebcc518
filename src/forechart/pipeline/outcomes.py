"""Giving predictions their outcomes, from a table that came later.

A prediction gets an outcome only if that came after it, and only if enough time has passed to know. Any other is
given the reason in `unknown_because`.
"""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import polars as pl

from forechart.errors import InputError
from forechart.progress import say, warn
from forechart.results.left_out import AWAITS_FOLLOW_UP
from forechart.timeline.ids import look_alikes

_BOOLEAN_LABELS = {"0": False, "1": True, "false": False, "true": True, "no": False, "yes": True}
_MAX_FRACTION_BEFORE_THE_LIST = 0.2
_MIN_GAPS = 3  # between the days of the outcomes, to tell what is usual
_USUAL_GAP_QUANTILE = 0.75
_ISOLATING_RATIO, _MIN_ISOLATING_DAYS = 8, 30  # a gap sets dates apart if it exceeds so many usual ones, and these days
_STRAY_FRACTION, _MIN_STRAYS = 0.02, 3  # so many rows may be mistyped
_NOT_LISTED = "the table of outcomes has no row for it"
_ALREADY_HAPPENED = "the outcome came before the prediction, or on its day with no time"
_UNDATED = "the outcome has no date, so it may have come before the prediction"
_TIME, _DATE = pl.col("prediction_time"), pl.col("outcome_time")


@dataclass(frozen=True)
class FollowUp:
    within: timedelta | None  # how soon after a prediction an outcome must come
    until: datetime | None  # the time up to which the outcomes are complete
    recurring: bool  # whether a subject who has had the outcome can have it again


@dataclass(frozen=True)
class Matched:
    predictions: pl.DataFrame  # with `outcome` and `unknown_because`
    unmatched: pl.DataFrame  # the rows of the table of outcomes that no prediction is about
    until: datetime | None
    notices: list[str]  # they go into the report, so they hold no count


def match_outcomes(predictions: pl.DataFrame, outcomes: pl.DataFrame, follow_up: FollowUp) -> Matched:
    """Give each prediction its outcome, or the reason that it has none."""
    outcomes = _with_labels_of(predictions, outcomes)
    _require_same_ids(predictions, outcomes)
    predictions = predictions.drop("outcome")
    if "outcome_time" not in outcomes.columns and "outcome" not in outcomes.columns:
        outcomes = _every_label_of_listed_stays(predictions, outcomes)
    follow_up = _completed(follow_up, predictions, outcomes)
    if follow_up.until:
        say(f"The outcomes are taken as complete up to {follow_up.until:%Y-%m-%d}. --until sets that day.")
    if _is_a_list(outcomes):
        return _from_list(predictions, outcomes, follow_up)
    return _from_answers(predictions, outcomes, follow_up)


def _require_same_ids(predictions: pl.DataFrame, outcomes: pl.DataFrame) -> None:
    """Refuse outcomes that would match no prediction only because of how their ids are written."""
    scored = predictions.drop_nulls("score")
    for name in ("subject_id", "stay_id"):
        if name in outcomes.columns and (count := len(look_alikes(outcomes[name].unique(), scored[name].unique()))):
            raise InputError(
                f"{count:,} values of {name} in the table of outcomes match a prediction's only if leading zeros and "
                "case are ignored, so those outcomes would be missed.",
                "Export the ids of both as text. Excel drops leading zeros unless the column is text.",
            )
    if outcomes.join(predictions, on="subject_id", how="semi").is_empty():
        raise InputError(
            "No subject of the table of outcomes has a prediction.",
            "Check that both write ids alike, leading zeros too.",
        )


def _with_labels_of(predictions: pl.DataFrame, outcomes: pl.DataFrame) -> pl.DataFrame:
    """Return the outcomes with a `label` that is written as in the predictions."""
    labels = predictions["label"].unique()
    if "label" in outcomes.columns and "outcome" not in outcomes.columns and len(labels) == 1:
        answers = outcomes["label"].str.to_lowercase().str.strip_suffix(".0")
        if answers.drop_nulls().is_in(list(_BOOLEAN_LABELS)).all():  # other tools call the outcome itself a label
            outcomes = outcomes.drop("label").with_columns(
                outcome=answers.replace_strict(_BOOLEAN_LABELS, default=None)
            )
    if "label" in outcomes.columns and outcomes["label"].is_in(labels.implode()).any():
        return outcomes
    if len(labels) > 1 or ("label" in outcomes.columns and outcomes["label"].n_unique() > 1):
        raise InputError(
            "There are several labels, and the table of outcomes names none that the predictions have.",
            "Give both a `label` column, and write the labels alike.",
        )
    return outcomes.with_columns(label=pl.lit(labels[0]))


def _every_label_of_listed_stays(predictions: pl.DataFrame, listed: pl.DataFrame) -> pl.DataFrame:
    """Read a list of each stay's labels, such as its billed codes. A stay that is listed lacks the other labels."""
    if "stay_id" not in listed.columns or predictions["label"].n_unique() == 1:
        raise InputError(
            "The table of outcomes has neither an `outcome` nor an `outcome_time` with any value.",
            "Give it one of them, or name yours, as in --column outcome_time=DIAGNOSED_ON.",
        )
    stays = listed.select("subject_id", "stay_id").unique()
    every = stays.join(predictions.select("label").unique(), how="cross")
    positive = listed.select(*every.columns, outcome=True).unique()
    # A listed label that no model predicts stays, to be counted as an outcome without a prediction.
    every = every.join(positive, on=every.columns, how="full", coalesce=True)
    return every.with_columns(pl.col("outcome").fill_null(False))


def _is_a_list(outcomes: pl.DataFrame) -> bool:
    """Return whether the table has only those who had the outcome, with its date."""
    if "outcome" not in outcomes.columns:
        return True
    is_dated = "outcome_time" in outcomes.columns and "prediction_time" not in outcomes.columns
    return is_dated and bool(outcomes["outcome"].all(ignore_nulls=False))


def _completed(follow_up: FollowUp, predictions: pl.DataFrame, outcomes: pl.DataFrame) -> FollowUp:
    """Refuse settings that cannot tell when follow-up is complete. By default it ends with the table's last date."""
    is_dated = "outcome_time" in outcomes.columns
    if follow_up.within is None and (_is_a_list(outcomes) or follow_up.until):
        raise InputError(
            "Nothing says how long a prediction must wait before it counts as having no outcome.",
            "Say how soon the outcome should follow, as in --within 30d or --within 1y.",
        )
    if (is_dated or follow_up.within) and predictions.filter(_TIME.is_null(), pl.col("score").is_not_null()).height:
        raise InputError(
            "Some predictions have no prediction_time, so it cannot be told whether their outcome came after them.",
            "Give them their times.",
        )
    if follow_up.within is None or follow_up.until:
        return follow_up
    # A date in the future is a slip, unless all dates were shifted there to hide them.
    is_possible = (datetime.now() >= _DATE) | pl.lit(bool((predictions["prediction_time"] > datetime.now()).all()))
    until = _last_ordinary(outcomes.filter(is_possible)["latest_time"]) if is_dated else None
    if until is None:
        raise InputError(
            "The table of outcomes has no date that tells up to when it is complete.",
            "Give that day, as in --until 2024-12-31.",
        )
    return replace(follow_up, until=until)


def _last_ordinary(times: pl.Series) -> datetime | None:
    """Return the last of some times, overlooking a few that lie far beyond the rest, as a mistyped year does."""
    times = times.drop_nulls().sort()
    gaps = times.dt.date().unique().sort().diff().drop_nulls().dt.total_days()
    if len(gaps) >= _MIN_GAPS:
        usual_gap = gaps.sort()[int(_USUAL_GAP_QUANTILE * (len(gaps) - 1))]
        longest = timedelta(days=max(_MIN_ISOLATING_DAYS, _ISOLATING_RATIO * usual_gap))
        strays = min(max(_MIN_STRAYS, round(_STRAY_FRACTION * len(times))), (len(times) - 1) // 2)
        last_few = times.tail(strays + 1)
        if len(before_a_gap := last_few.filter(last_few.shift(-1) - last_few > longest)):
            warn("The last dates of the table of outcomes lie far beyond the rest, so follow-up ends before them.")
            times = before_a_gap.head(1)
    last: datetime | None = times[-1] if len(times) else None
    return last


def _from_list(predictions: pl.DataFrame, listed: pl.DataFrame, follow_up: FollowUp) -> Matched:
    """Match a list of dated outcomes, in which anyone who is absent had none."""
    key, notices = ["subject_id", "label"], ["Subjects who are not in the list of outcomes count as having had none."]
    if "outcome" not in listed.columns:
        if listed["outcome_time"].has_nulls():
            notices.append("Rows of that list with no date count as subjects who have not had the outcome.")
        listed = listed.drop_nulls("outcome_time").with_columns(outcome=True)
    ends_before_it = _TIME + follow_up.within < listed["outcome_time"].min()
    if predictions.select(ends_before_it.mean()).item() > _MAX_FRACTION_BEFORE_THE_LIST:
        notices.append(
            "For over a fifth of the predictions, follow-up ended before the list's first date. "
            "If the list does not reach back that far, their outcomes were missed."
        )
    rows = _with_dates(predictions.with_columns(is_listed=True), listed, key, key)
    rows = rows.with_columns(outcome=pl.col("is_undated").is_not_null(), followed_to=pl.lit(None, pl.Datetime("us")))
    return Matched(_judged(rows, follow_up), listed.join(predictions, on=key, how="anti"), follow_up.until, notices)


def _from_answers(predictions: pl.DataFrame, outcomes: pl.DataFrame, follow_up: FollowUp) -> Matched:
    """Match a table that says yes or no for each subject, stay or moment. Anyone who is absent is unknown."""
    if outcomes["outcome"].has_nulls() and outcomes["outcome"].all():
        raise InputError(
            "Every outcome is either yes or empty, so an empty one could mean no or not known.",
            "Write 0 or no for those who did not have it.",
        )
    key = ["subject_id", "label"]
    key += [name for name in ("stay_id", "prediction_time") if name in outcomes.columns and predictions[name].count()]
    predictions = predictions.with_columns(moment=_as_precise_as(outcomes, predictions))
    own_key = ["moment" if name == "prediction_time" else name for name in key]
    is_dated, notices = "outcome_time" in outcomes.columns, []
    if not is_dated:
        outcomes = outcomes.with_columns(outcome_time=pl.lit(None, pl.Datetime("us")), latest_time=None)
        if "prediction_time" not in key:
            notices.append(
                "The outcomes have no dates, so an outcome from before a prediction still counts. "
                "Give them an `outcome_time`."
            )
    if follow_up.within is None:
        notices.append(
            "Each outcome is taken as final. If recent ones may still change, say how long they take with --within."
        )
    answers = outcomes.group_by(key).agg(
        pl.col("outcome").max(),
        is_listed=True,
        has_both=pl.col("outcome").drop_nulls().n_unique() > 1,
        followed_to=pl.col("latest_time").cast(pl.Datetime("us")).filter(~pl.col("outcome")).max(),
    )
    if both := answers["has_both"].sum():
        raise InputError(
            f"The table of outcomes says both yes and no for the same {', '.join(key[:1] + key[2:])}, {both:,} times.",
            "Tell its rows apart by a stay_id or prediction_time that the predictions have too, or list only the "
            "outcomes that happened, with their dates.",
        )
    rows = predictions.join(answers, left_on=own_key, right_on=key, how="left", nulls_equal=True, maintain_order="left")
    if not rows["is_listed"].count():
        raise InputError(
            f"No prediction has the {' and '.join(key[2:] or ['label'])} of a row of the table of outcomes.",
            "Check that both write them alike, and in one time zone.",
        )
    rows = _with_dates(rows, outcomes.filter(pl.col("outcome") & is_dated), own_key, key)
    unmatched = outcomes.join(predictions, left_on=key, right_on=own_key, how="anti", nulls_equal=True)
    return Matched(_judged(rows, follow_up), unmatched, follow_up.until, notices)


def _as_precise_as(outcomes: pl.DataFrame, predictions: pl.DataFrame) -> pl.Expr:
    """Return the predictions' times as the outcomes write them, which may be to the day, the minute or the second."""
    if "prediction_time" not in outcomes.columns:
        return _TIME
    for unit in ("1d", "1m", "1s"):
        is_whole = outcomes.select((_TIME.dt.truncate(unit) == _TIME).all()).item()
        if is_whole and not (unit == "1d" and _means_midnight(outcomes, predictions)):
            return _TIME.dt.truncate(unit)
    return _TIME


def _means_midnight(outcomes: pl.DataFrame, predictions: pl.DataFrame) -> bool:
    """Return whether times of 00:00 name that instant, as they do if reading them as days would match no more rows."""
    if "is_for_a_day" in outcomes.columns:
        return False
    key = ["subject_id", "prediction_time"]
    days = predictions.select("subject_id", _TIME.dt.truncate("1d"))
    return outcomes.join(predictions, on=key, how="semi").height == outcomes.join(days, on=key, how="semi").height


def _with_dates(rows: pl.DataFrame, positives: pl.DataFrame, own_key: list[str], key: list[str]) -> pl.DataFrame:
    """Add the time of the `first` outcome and of the `next`, whether one `is_undated`, and whether one `is_now`."""
    dated = positives.drop_nulls("outcome_time").rename(dict(zip(key, own_key, strict=True)))
    overall = positives.group_by(key).agg(first=_DATE.min(), is_undated=_DATE.has_nulls())
    rows = rows.join(overall, left_on=own_key, right_on=key, how="left", nulls_equal=True, maintain_order="left")
    # A hash stands for the key, since an as-of join never matches a key that has a null.
    owner = pl.struct(own_key).hash(0)
    dated = dated.select("outcome_time", "latest_time", owner=owner).sort("outcome_time")
    timed = rows.with_row_index("(row)").drop_nulls("prediction_time").select("(row)", _TIME, owner=owner).sort(_TIME)
    on = {"left_on": "prediction_time", "right_on": "outcome_time", "by": "owner", "check_sortedness": False}
    later = timed.join_asof(dated, strategy="forward", allow_exact_matches=False, **on)  # type: ignore[arg-type]
    earlier = timed.join_asof(dated, strategy="backward", **on)  # type: ignore[arg-type]
    around = later.select("(row)", next=_DATE, is_now=earlier.select(pl.col("latest_time") >= _TIME).to_series())
    return rows.with_row_index("(row)").join(around, on="(row)", how="left", maintain_order="left")


def _judged(rows: pl.DataFrame, follow_up: FollowUp) -> pl.DataFrame:
    """Decide each row's outcome. Recent rows wait even if theirs has come, or their rate would be too high."""
    end = _TIME + (follow_up.within or timedelta(0))
    is_due = pl.col("next").is_not_null() & (pl.col("next") <= end if follow_up.within else pl.lit(True))
    reasons = {
        _NOT_LISTED: pl.col("is_listed").is_null(),
        "the table of outcomes leaves it empty": pl.col("outcome").is_null(),
        _ALREADY_HAPPENED: pl.col("is_now") if follow_up.recurring else pl.col("first") <= _TIME,
        AWAITS_FOLLOW_UP: end > pl.lit(follow_up.until, pl.Datetime("us")),
        "the subject was not followed for long enough": pl.col("followed_to") < end,
        _UNDATED: pl.col("is_undated") & ~is_due,
    }
    reason = pl.coalesce(pl.when(applies).then(pl.lit(words)) for words, applies in reasons.items())
    outcome = pl.when(pl.col("first").is_not_null()).then(is_due).otherwise("outcome")
    working = ["(row)", "moment", "is_listed", "has_both", "followed_to", "first", "is_undated", "next", "is_now"]
    rows = rows.with_columns(unknown_because=reason, outcome=pl.when(reason.is_null()).then(outcome))
    return rows.drop(working, strict=False)
