"""When each episode's outcome began, and when the chart first showed that."""

from datetime import timedelta

import polars as pl

from forechart.study.section import duration
from forechart.tasks.at_risk import with_deaths
from forechart.tasks.outcome.events import find_events
from forechart.tasks.outcome.settings import Definition
from forechart.timeline import Timeline
from forechart.timeline.schema import TIME, end_of_day

# A stay that begins this soon after a discharge continues it, as after a move to a psychiatric unit.
_TRANSFER_TIME = timedelta(hours=1)
_DAY = timedelta(days=1)
_NOT_WITHDRAWN = pl.lit(None, TIME).alias("withdrawn_at")


def find_onsets(definition: Definition, episodes: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    """Return each `onset` that bears on an `episode`, with its `known_at`, `withdrawn_at`, and whether it `is_billed`.

    These are all the onsets since the patient's arrival, however long after the episode.
    """
    if definition.outcome == "death":
        onsets = with_deaths(episodes, timeline).with_columns(_NOT_WITHDRAWN, onset="died_at", known_at="died_at")
    elif definition.outcome == "long_stay":
        onset = pl.col("start") + duration(definition.long)
        long = episodes.filter((onset < pl.col("end")).fill_null(True))
        onsets = long.with_columns(_NOT_WITHDRAWN, onset=onset, known_at=onset)
    elif definition.outcome == "icu_transfer":
        onsets = _icu_admissions(episodes, timeline)
    elif definition.outcome == "readmission":
        onsets = _readmissions(definition, episodes, timeline)
    else:
        return _events(definition, episodes, timeline)
    return onsets.select("episode", "onset", "known_at", "withdrawn_at", is_billed=False).drop_nulls("onset")


def is_transfer() -> pl.Expr:
    """Return whether a readmission's `onset` only continues the episode. Going by dates, the next day's does not."""
    onset, end = pl.col("onset"), pl.col("end")
    has_times = (end < end_of_day(end)) & (onset > onset.dt.truncate("1d"))
    return (onset <= end) | (has_times & (onset <= end + _TRANSFER_TIME))


def _icu_admissions(episodes: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    icu_stays = timeline.icu_stays.select(
        "subject_id", _NOT_WITHDRAWN, onset="start", known_at="start_known_at", holder="stay_id"
    )
    is_since_arrival = (pl.col("known_at") >= pl.col("arrival")) | (pl.col("holder") == pl.col("stay_id"))
    return episodes.join(icu_stays, on="subject_id").filter(is_since_arrival)


def _readmissions(definition: Definition, episodes: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    """Pair each ended episode with the stays that outlast it. One that has begun by its end is a transfer."""
    if definition.in_icu:
        stays = timeline.icu_stays
    else:
        stays = timeline.stays.filter(pl.col("stay_type").is_in(["inpatient", *definition.stay_types]))
    others = stays.select("subject_id", _NOT_WITHDRAWN, onset="start", known_at="start_known_at", other_end="end")
    # An earlier stay whose end was never entered is long over.
    outlasts = (pl.col("other_end") > pl.col("end")).fill_null(pl.col("onset") > pl.col("start"))
    pairs = episodes.drop_nulls("end").join(others, on="subject_id").filter(outlasts)
    if definition.in_icu:  # a unit may release the bed after the hospital's discharge, which ended the episode
        pairs = pairs.filter(pl.col("onset") > pl.col("start"))
    return pairs.with_columns(known_at=pl.max_horizontal("known_at", "end"))


def _events(definition: Definition, episodes: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    """Pair each episode with the outcome's events since the patient's arrival, or since the washout began.

    A billing code has no time of onset. It takes the end of its stay where the window ends there too, and otherwise
    the start, since the condition may be why the patient came.
    """
    events = find_events(definition.events, timeline, episodes["subject_id"].unique())
    billed = timeline.stays.select("subject_id", billed_with="stay_id", billed_start="start", billed_end="end")
    events = events.join(billed, on=["subject_id", "billed_with"], how="left")
    stay_time = "billed_end" if definition.length is None else "billed_start"
    events = events.with_columns(onset=pl.coalesce(stay_time, "time"), is_billed=pl.col("billed_with").is_not_null())

    onset, since = pl.col("onset"), pl.col("arrival") - duration(definition.washout or "0h")
    # What has only a date lies at that day's start, and is known at its end.
    may_be_since = (onset > since - _DAY) & (pl.col("known_at") >= since) & ~pl.col("is_billed")
    is_of_the_stay = (pl.col("event_stay") == pl.col("stay_id")).fill_null(False)
    pairs = episodes.join(events.rename({"stay_id": "event_stay"}), on="subject_id")
    pairs = pairs.filter((onset >= since) | may_be_since | is_of_the_stay)
    return pairs.select("episode", "onset", "known_at", "withdrawn_at", "is_billed")
