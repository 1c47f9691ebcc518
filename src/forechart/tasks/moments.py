"""Choosing moments: a stay's cutoffs, a subject's latest moment, every event, or the user's own table."""

from collections.abc import Sequence
from datetime import datetime

import polars as pl

from forechart.errors import StudyError
from forechart.reading import Rows
from forechart.study.section import duration
from forechart.tasks.at_risk import is_known_dead
from forechart.timeline import Timeline
from forechart.timeline.schema import ALWAYS, INSTANT, MOMENTS, NEVER, STAY_KEY, UNCLASSIFIED, conform

_HAS_KNOWN_TIME = (pl.col("known_at") > ALWAYS) & (pl.col("known_at") < NEVER)  # neither static nor held back
_SECONDS_PER_HOUR = 3600
_MAX_UNKNOWN_STAY_FRACTION = 0.02
GIVEN_TIME = "given_time"  # the column that keeps the user's time, as a task may score an earlier one

# The last instant before discharge or the discharge summary. No timed cutoff is later.
BEFORE_SUMMARY = pl.min_horizontal("end", "first_summary") - INSTANT


def require_classified(timeline: Timeline) -> None:
    """Raise a StudyError if some stays have no type, as any of them could be among those that a task selects."""
    if unclassified := (timeline.stays["stay_type"] == UNCLASSIFIED).sum():
        raise StudyError(
            f"The task selects stays by type, and {unclassified:,} have a class that is blank or not recognised.",
            timeline.ledger.visit_classes_to_map(),
        )


def cutoff_moments(stays: pl.DataFrame, cutoffs: Sequence[str]) -> pl.DataFrame:
    """Return one moment per closed stay and cutoff. Timed cutoffs count from the stay's `clock`."""
    moments = [stays.with_columns(prediction_time=_cutoff_time(cutoff), cutoff=pl.lit(cutoff)) for cutoff in cutoffs]
    return pl.concat(moments).sort("subject_id", "start", "stay_id", maintain_order=True)


def _cutoff_time(cutoff: str) -> pl.Expr:
    """Return a cutoff's time in each stay. A timed one is kept between the stay's start and `BEFORE_SUMMARY`."""
    if cutoff == "before_summary":
        return BEFORE_SUMMARY
    if cutoff == "end":
        return pl.col("closed_at")
    not_before_start = pl.max_horizontal(pl.col("clock") + duration(cutoff), "start")
    return pl.min_horizontal(not_before_start, BEFORE_SUMMARY)


def moment_columns(rows: Rows, timeline: Timeline, *, may_have_gaps: bool = False) -> pl.DataFrame:
    """Parse a batch of rows as moments, and count those that name an unknown stay.

    A date with no time is read as the start of that day, which cannot leak. The id of an ICU stay names the hospital
    stay that holds it.
    """
    subjects, times = rows.ids("subject_id"), rows.exact_times("prediction_time").earliest
    moments = pl.DataFrame(
        {
            "subject_id": subjects if may_have_gaps else rows.require("subject_id", subjects),
            "stay_id": rows.ids("stay_id"),
            "prediction_time": times if may_have_gaps else rows.require("prediction_time", times),
            "cutoff": rows.text("cutoff").fill_null("all"),
        }
    )
    holders = timeline.icu_stays.select("subject_id", stay_id="icu_stay_id", holder="stay_id")
    holders = holders.join(timeline.stays, on=STAY_KEY, how="anti")
    moments = moments.join(holders, on=STAY_KEY, how="left", maintain_order="left")
    rows.account.remark("name an ICU stay: read as naming the hospital stay that holds it", moments["holder"].count())
    moments = moments.with_columns(stay_id=pl.coalesce("holder", "stay_id")).drop("holder")
    unknown = _naming_unknown_stays(moments, timeline).height
    rows.account.remark("name a stay that is not among the stays: read as naming none", unknown)
    return moments


def _naming_unknown_stays(moments: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    return moments.drop_nulls("stay_id").join(timeline.stays, on=STAY_KEY, how="anti")


def unknown_stay_warnings(moments: pl.DataFrame, timeline: Timeline) -> list[str]:
    """Return a warning if many moments of the data's subjects name a stay that it lacks."""
    moments = moments.join(timeline.subjects, on="subject_id", how="semi")
    unknown = _naming_unknown_stays(moments, timeline).height
    if unknown <= _MAX_UNKNOWN_STAY_FRACTION * moments.height:
        return []
    return [
        f"{'All' if unknown == moments.height else 'Some'} of the moments have a stay_id that names no stay or ICU "
        "stay of their subject in the data, so they are read as naming none. Check that both use the same kind of id."
    ]


def as_given(moments: pl.DataFrame) -> pl.DataFrame:
    """Return moments with the times that the user gave for them, where those were kept."""
    if GIVEN_TIME not in moments.columns:
        return moments
    return moments.with_columns(prediction_time=GIVEN_TIME).drop(GIVEN_TIME)


def one_moment(subject: str, stay_id: str | None, time: datetime) -> pl.DataFrame:
    return pl.DataFrame([(subject, stay_id, time, "all")], MOMENTS, orient="row")


def hours_in_stay(moments: pl.DataFrame, stays: pl.DataFrame) -> pl.Series:
    """Return the hours from the start of each moment's stay, or null where it names none."""
    starts = moments.select(*STAY_KEY, "prediction_time").join(stays, on=STAY_KEY, how="left", maintain_order="left")
    return (starts["prediction_time"] - starts["start"]).dt.total_seconds() / _SECONDS_PER_HOUR


def name_current_stays(moments: pl.DataFrame, stays: pl.DataFrame, *, even_if_closed: bool) -> pl.DataFrame:
    """Give each moment that names no stay the last of `stays` to have begun by then.

    Unless `even_if_closed`, that stay must still be open, or be closing at that very instant.
    """
    now = pl.col("prediction_time")
    # Between discharge and the summary, nobody knows yet that a summary will come.
    is_current = ((now <= pl.col("end")) | (now == pl.col("closed_at"))).fill_null(True) | even_if_closed
    candidates = stays.select("subject_id", "start_known_at", "end", "closed_at", latest_stay="stay_id")
    return (
        moments.with_row_index("row")
        .sort("prediction_time")
        .join_asof(
            candidates.sort("start_known_at", "latest_stay"),
            left_on="prediction_time",
            right_on="start_known_at",
            by="subject_id",
            check_sortedness=False,
        )
        .sort("row")
        .with_columns(stay_id=pl.coalesce("stay_id", pl.when(is_current).then("latest_stay")))
        .select(moments.columns)
    )


def event_moments(
    timeline: Timeline, stays: pl.DataFrame | None, subjects: pl.Series | None = None, *, while_alive: bool = False
) -> pl.DataFrame:
    """Return a moment for each time at which an event became known or was withdrawn.

    With `stays`, keep only the times from a stay's start to its close, and name that stay.
    """
    parts = [pl.DataFrame(schema=MOMENTS)]
    for events in timeline.events(_HAS_KNOWN_TIME, subjects=subjects):
        withdrawals = events.select("subject_id", prediction_time="withdrawn_at").drop_nulls()
        moments = pl.concat([events.select("subject_id", prediction_time="known_at"), withdrawals]).unique()
        if while_alive:
            moments = moments.filter(~is_known_dead(moments, timeline))
        if stays is not None:
            moments = _within_stays(moments, stays)
        parts.append(conform(moments.with_columns(cutoff=pl.lit("all")), MOMENTS))
    return pl.concat(parts).sort("subject_id", "prediction_time", "stay_id")


def _within_stays(moments: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    """Return each moment once for every stay that it lies in, with that stay's id."""
    moments = moments.sort("subject_id", "prediction_time")
    numbered = moments.with_row_index("moment")
    # A stay whose end was never entered is over once the next has begun, or it would claim every later moment.
    next_start = pl.col("start_known_at").shift(-1).over("subject_id") - INSTANT
    last_time = pl.max_horizontal(pl.coalesce("closed_at", next_start, pl.lit(NEVER)), "start_known_at")
    spans = stays.sort("start_known_at", "stay_id").select(
        *STAY_KEY, before=pl.col("start_known_at") - INSTANT, last_time=last_time
    )
    numbers = numbered.group_by("subject_id").agg(first=pl.col("moment").min())
    spans = spans.join(numbers, on="subject_id")
    for time, name in (("before", "last_before"), ("last_time", "last")):
        spans = spans.sort(time).join_asof(
            numbered.rename({"moment": name, "prediction_time": time}), on=time, by="subject_id", check_sortedness=False
        )
    spans = spans.with_columns(first=pl.coalesce(pl.col("last_before") + 1, "first")).filter(
        pl.col("last") >= pl.col("first")
    )
    pairs = spans.select("stay_id", moment=pl.int_ranges("first", pl.col("last") + 1)).explode("moment")
    return moments[pairs["moment"]].with_columns(pairs["stay_id"])


def at_next_event(moments: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    """Move each moment on to when the subject's next event became known. Drop those that no event follows."""
    parts = [moments.clear()]
    moments = moments.sort("prediction_time")
    for events in timeline.events(_HAS_KNOWN_TIME, subjects=moments["subject_id"].unique()):
        times = events.select("subject_id", next_event="known_at")
        moved = moments.join_asof(
            times,
            left_on="prediction_time",
            right_on="next_event",
            by="subject_id",
            strategy="forward",
            check_sortedness=False,
        )
        parts.append(moved.drop_nulls("next_event").with_columns(prediction_time="next_event").drop("next_event"))
    return pl.concat(parts)


def latest_moments(
    timeline: Timeline, stays: pl.DataFrame | None, subjects: pl.Series | None = None, *, while_alive: bool = False
) -> pl.DataFrame:
    """Return each subject's last moment: in the last of their `stays`, or at any time."""
    if stays is not None:
        stays = stays.sort("start", "stay_id").unique("subject_id", keep="last")
    wanted = timeline.subjects if subjects is None else timeline.only(subjects).subjects
    parts = [pl.DataFrame(schema=MOMENTS)]
    for _, members in wanted.group_by("shard"):
        moments = event_moments(timeline, stays, members["subject_id"], while_alive=while_alive)
        parts.append(moments.unique("subject_id", keep="last"))
    return pl.concat(parts).sort("subject_id")


def duration_in_words(text: str) -> str:
    """Return "2 days" for "2d"."""
    text = text.strip().lower()
    amount, unit = float(text[:-1]), {"h": "hour", "d": "day", "w": "week", "y": "year"}[text[-1]]
    return f"{amount:g} {unit}{'' if amount == 1 else 's'}"
