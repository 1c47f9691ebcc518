"""Episodes, which are the hospital or ICU stays that a study follows, and the moments at which each is scored."""

from datetime import timedelta

import polars as pl

from forechart.study.section import duration
from forechart.tasks.outcome.settings import DISCHARGE, Definition
from forechart.tasks.task import TIMING_SLACK
from forechart.timeline import Timeline
from forechart.timeline.billing import PRESUMED_END
from forechart.timeline.intervals import last_at_or_before
from forechart.timeline.schema import INSTANT, NEVER, STAY_KEY, TIME

EVERY = "all"  # the one cutoff of a study with `every`
AFTER_DISCHARGE = timedelta(days=1)  # for this long, a moment still counts as one at discharge
_NOW = pl.col("prediction_time")


def find_episodes(definition: Definition, timeline: Timeline, subjects: pl.Series | None = None) -> pl.DataFrame:
    """Return one row per `episode`, with the `stay_id` that its moments name.

    Beside its own `start`, `start_known_at` and `end`, each has the `arrival` at which the patient's whole visit began,
    in the emergency department or elsewhere, and the `hospital_end` at which they left.
    """
    stays = timeline.stays
    if subjects is not None:
        stays = stays.filter(pl.col("subject_id").is_in(subjects.implode()))
    visits = stays.drop_nulls("admission_id").filter(pl.col("stay_type") != "outpatient")
    arrivals = visits.group_by("subject_id", stay_id="admission_id").agg(arrival=pl.col("start").min())
    admissions = stays.select("subject_id", admission_id="stay_id", admission_end="end", is_admitted=True)
    stays = (
        stays.join(arrivals, on=STAY_KEY, how="left")
        .join(admissions, on=["subject_id", "admission_id"], how="left")
        .with_columns(
            arrival=pl.min_horizontal("arrival", "start"),
            hospital_end=pl.when("is_admitted").then("admission_end").otherwise("end"),
        )
    )
    if definition.in_icu:
        episodes = _icu_episodes(timeline.icu_stays, stays, subjects)
    else:
        episodes = stays.filter(pl.col("stay_type").is_in(definition.stay_types), ~timeline.is_held_icu_stay())
    columns = ("stay_type", "start", "start_known_at", "end", "arrival", "hospital_end")
    return episodes.select(*STAY_KEY, *columns).sort("subject_id", "start", "stay_id", "end").with_row_index("episode")


def _icu_episodes(icu_stays: pl.DataFrame, stays: pl.DataFrame, subjects: pl.Series | None) -> pl.DataFrame:
    """Return the ICU stays. One ends no later than its hospital stay, though a bed is often released hours after."""
    if subjects is not None:
        icu_stays = icu_stays.filter(pl.col("subject_id").is_in(subjects.implode()))
    holders = stays.select(*STAY_KEY, "arrival", "hospital_end")
    return icu_stays.join(holders, on=STAY_KEY, how="left").with_columns(
        stay_type=pl.lit("inpatient"),
        end=pl.when(pl.col("end").is_not_null()).then(pl.min_horizontal("end", "hospital_end")),
        arrival=pl.min_horizontal("arrival", "start"),
        hospital_end=pl.when(pl.col("stay_id").is_null()).then("end").otherwise("hospital_end"),
    )


def with_last_seen(episodes: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    """Add `last_seen` to the episodes that have no end: when their chart last showed something new.

    Such an episode is over by `open_until`, when the next one begins or its hospital stay ends.
    """
    next_start = pl.col("start").shift(-1).over("subject_id")
    bound = pl.min_horizontal(pl.min_horizontal(next_start, "hospital_end") - INSTANT, PRESUMED_END)
    episodes = episodes.with_columns(open_until=pl.when(pl.col("end").is_null()).then(bound))
    still_open = episodes.drop_nulls("open_until").select("episode", "subject_id", "open_until")
    parts = [pl.DataFrame(schema={"episode": pl.UInt32, "last_seen": TIME})]
    for events in timeline.events(pl.col("known_at") < NEVER, subjects=still_open["subject_id"].unique()):
        times = events.select("subject_id", last_seen="known_at").unique()
        found = last_at_or_before(still_open, pl.col("open_until"), times, pl.col("last_seen"))
        parts.append(found.select("episode", "last_seen"))
    seen = episodes.join(pl.concat(parts), on="episode", how="left", maintain_order="left")
    return seen.with_columns(
        last_seen=pl.when(pl.col("end").is_null()).then(pl.max_horizontal("last_seen", "start_known_at"))
    )


def scheduled_moments(definition: Definition, episodes: pl.DataFrame) -> pl.DataFrame:
    """Return each episode's row once for each of its moments.

    A fixed time is given even if the episode does not reach it, so that the caller can count those.
    """
    if definition.every:
        step = duration(definition.every)
        steps = (pl.coalesce("end", "last_seen") - pl.col("start")).dt.total_microseconds() // (step // INSTANT)
        moments = episodes.with_columns(step=pl.int_ranges(1, steps + 1)).explode("step", empty_as_null=False)
        moments = moments.with_columns(
            prediction_time=pl.col("start") + pl.col("step") * pl.lit(step), cutoff=pl.lit(EVERY)
        )
        return moments.filter(pl.col("start_known_at") <= _NOW, ~has_left()).drop("step")
    return pl.concat(
        episodes.with_columns(prediction_time=_time_of(time), cutoff=pl.lit(time)) for time in definition.times
    )


def _time_of(time: str) -> pl.Expr:
    """Return a fixed time in each episode. It waits for the end of a start's day where that has only a date."""
    scheduled = pl.col("end") if time == DISCHARGE else pl.col("start") + duration(time)
    return pl.when(scheduled < pl.col("start_known_at")).then("start_known_at").otherwise(scheduled).cast(TIME)


def has_left() -> pl.Expr:
    """Return whether a timed moment's episode has ended. A visit with no length can still be scored at its start."""
    has_ended = (pl.col("end") <= _NOW) & (pl.col("start_known_at") < _NOW)
    return has_ended.fill_null(False) & (pl.col("cutoff") != DISCHARGE)


def is_not_reached() -> pl.Expr:
    """Return whether a moment lies beyond what the data shows of an episode that has no end."""
    return _NOW.is_null() | (pl.col("last_seen") < _NOW).fill_null(False)


def with_episodes(moments: pl.DataFrame, episodes: pl.DataFrame) -> pl.DataFrame:
    """Give each moment the last episode of its stay that was known to have begun, or nulls if there is none."""
    stay = pl.col("stay_id").fill_null("")
    begun = episodes.with_columns(stay=stay).drop("stay_id").sort("start_known_at", "episode")
    timed = moments.select("subject_id", "prediction_time", stay=stay).with_row_index("row").drop_nulls()
    found = timed.sort("prediction_time").join_asof(
        begun, left_on="prediction_time", right_on="start_known_at", by=["subject_id", "stay"], check_sortedness=False
    )
    rows = moments.select(*STAY_KEY, "prediction_time").with_row_index("row")
    return rows.join(found.drop("subject_id", "stay", "prediction_time"), on="row", how="left", maintain_order="left")


def is_near_schedule(definition: Definition) -> pl.Expr:
    """Return whether a moment, joined to its episode, is like those that the study scores."""
    elapsed = _NOW - pl.col("start")
    is_open = (pl.col("end") > _NOW).fill_null(True) | (pl.col("start_known_at") == _NOW)
    if definition.every:
        first = duration(definition.every)
        return is_open & (elapsed >= first - _slack(first))
    near = []
    for time in definition.times:
        if time == DISCHARGE:
            near.append((_NOW - pl.col("end")).is_between(timedelta(0), AFTER_DISCHARGE))
        else:
            near.append(is_open & ((_NOW - _time_of(time)).abs() <= _slack(duration(time))))
    return pl.any_horizontal(near)


def _slack(time: timedelta) -> timedelta:
    return max(timedelta(hours=1), time * TIMING_SLACK)
