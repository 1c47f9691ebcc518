"""When stays close, and when their billing codes are released."""

from datetime import timedelta

import polars as pl

from forechart.timeline.intervals import last_at_or_before, last_to_end
from forechart.timeline.schema import INSTANT, NEVER, STAY_KEY, SUMMARY, UNCLASSIFIED, end_of_day

# Every emergency visit's codes wait this long, or their absence would foretell an admission.
ADMISSION_WAIT = timedelta(hours=6)

# A stay whose end was never entered is presumed to last this long, or it would claim every later event.
_MAX_OPEN_ADMISSION = timedelta(days=180)
_MAX_OPEN_VISIT = timedelta(days=3)
_MAX_SUMMARY_DELAY = timedelta(days=30)  # after discharge
# A code whose stay is not in the data waits this long. In the MIMIC-IV demo, 99 admissions in 100 are over by then.
_UNLISTED_STAY_WAIT = timedelta(days=30)

_IS_INPATIENT = pl.col("stay_type") == "inpatient"
_MAY_BE_INPATIENT = pl.col("stay_type").is_in(["inpatient", UNCLASSIFIED])
_IS_SUMMARY = pl.col("code") == SUMMARY
_MAX_OPEN_LENGTH = pl.when(_MAY_BE_INPATIENT).then(_MAX_OPEN_ADMISSION).otherwise(_MAX_OPEN_VISIT)
PRESUMED_END = pl.col("end").fill_null(pl.col("start") + _MAX_OPEN_LENGTH)

BILLING_RULE = (
    "A stay's diagnoses and coded procedures are known just after its `end` cutoff, whatever their timestamp "
    "or code system. An emergency visit's codes wait 6 hours, and then for any admission that has begun."
)


def link_visits_to_admissions(stays: pl.DataFrame) -> pl.DataFrame:
    """Fill in `admission_id` for each visit that led to an inpatient stay, or lay within one.

    The last admission to begin is taken or, if that was over, the last to end. A link from the source is kept.
    """
    visits = stays.filter(~_IS_INPATIENT)
    if visits.height in (0, stays.height):
        return stays
    admissions = stays.filter(_IS_INPATIENT).select(
        "subject_id", led_to="stay_id", admitted="start", discharged=PRESUMED_END
    )
    admissions, admitted_by = admissions.sort("led_to"), pl.col("end") + _wait_for_admission()
    candidates = [
        last_at_or_before(visits, admitted_by, admissions, pl.col("admitted")),
        last_to_end(visits, admitted_by, admissions, pl.col("admitted"), pl.col("discharged")),
    ]
    links = (
        pl.concat(candidates)
        .filter(pl.col("start") < pl.col("discharged"))
        .group_by(STAY_KEY)
        .agg(pl.col("led_to").sort_by("admitted", "led_to").last())
    )
    linked = stays.join(links, on=STAY_KEY, how="left")
    return linked.with_columns(admission_id=pl.coalesce("admission_id", "led_to")).drop("led_to")


def assign_to_stays(events: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    """Infer the stay of each billing code and discharge summary that does not name a known one.

    Such a code may have been entered long after the time that it bears, so it also gets the stay in which it was
    `entered`.
    """
    events = events.with_row_index("event")
    unassigned = events.join(stays, on=STAY_KEY, how="anti").select(
        "event", "subject_id", "time", "known_at", is_summary=_IS_SUMMARY
    )
    entered_later = unassigned.filter(~pl.col("is_summary"), pl.col("known_at") > end_of_day(pl.col("time")))
    entered = _infer_stays(entered_later.with_columns(time="known_at"), stays).select("event", entered="inferred_stay")
    events = events.join(_infer_stays(unassigned, stays), on="event", how="left").join(entered, on="event", how="left")

    # Until its day is over, an unassigned code could still belong to a stay that has yet to begin.
    is_unassigned_code = pl.col("billing") & pl.col("event").is_in(unassigned["event"].implode())
    lacks_its_stay = pl.col("stay_id").is_not_null() & ~pl.col("is_in_admission").fill_null(False)
    wait = pl.when(lacks_its_stay).then(_UNLISTED_STAY_WAIT).otherwise(timedelta(0))
    held_until = pl.when(is_unassigned_code).then(end_of_day(pl.col("time")) + wait)
    assigned = events.with_columns(
        stay_id=pl.coalesce("inferred_stay", "stay_id", "entered"), known_at=pl.max_horizontal("known_at", held_until)
    )
    return assigned.drop("event", "inferred_stay", "is_in_admission")


def _candidate_stays(unassigned: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    """Pair each event with the few stays that could rank first for it."""
    day, first_day = pl.col("time").dt.truncate("1d"), pl.col("start").dt.truncate("1d")
    stays = stays.select(*STAY_KEY, "start", "end", "stay_type").sort("stay_id")
    summaries = unassigned.filter("is_summary")
    pairs = [unassigned.clear().join(stays, on="subject_id")]
    for _, alike in stays.group_by(_IS_INPATIENT, pl.col("end").is_null(), maintain_order=True):
        pairs.append(last_to_end(unassigned, day, alike, first_day, PRESUMED_END))
        if summaries.height:
            pairs.append(last_to_end(summaries, pl.col("known_at"), alike, pl.col("start"), PRESUMED_END))
            pairs.append(last_at_or_before(summaries, end_of_day(day), alike, pl.col("end")))
    return pl.concat(pairs)


def _infer_stays(unassigned: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    """Return the most likely stay of each `event`, as `inferred_stay`. An event that fits no stay has no row."""
    if unassigned.is_empty():
        return unassigned.select("event", inferred_stay=pl.lit(None, pl.String), is_in_admission=False).clear()
    day = pl.col("time").dt.truncate("1d")
    is_during_stay = (day >= pl.col("start").dt.truncate("1d")) & (day <= PRESUMED_END)
    is_late_summary = (
        pl.col("is_summary")
        & _IS_INPATIENT
        & (pl.col("start") <= pl.col("known_at"))
        & (pl.col("time") <= pl.col("end") + _MAX_SUMMARY_DELAY)
    )
    candidates = _candidate_stays(unassigned, stays).filter(is_during_stay | is_late_summary)

    # Of several stays on one day, a code waits for the last to end; a summary is for one that is over.
    has_ended = pl.col("end").dt.truncate("1d") <= day
    is_preferred = pl.when("is_summary").then(has_ended).otherwise(is_during_stay).fill_null(False)
    # Each key breaks the ties of the one before it. The candidate that sorts last wins.
    ranking = {
        "is_during_stay": is_during_stay,
        "is_inpatient": _IS_INPATIENT,
        "is_preferred": is_preferred,
        "ends": pl.col("end").fill_null(NEVER),
    }
    best = pl.col("stay_id", "is_inpatient").sort_by(*ranking, "stay_id").last()
    chosen = candidates.with_columns(**ranking).group_by("event").agg(best)
    return chosen.rename({"stay_id": "inferred_stay", "is_inpatient": "is_in_admission"})


def hold_summaries_stamped_at_admission(events: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    """Delay each discharge summary that bears its stay's start or that date, or is of a death, until the stay ends."""
    admitted = stays.select(*STAY_KEY, "start_known_at", stay_end=pl.col("end").fill_null(NEVER))
    known_at, start = pl.col("known_at"), pl.col("start_known_at")
    is_stamped = _IS_SUMMARY & ((known_at <= start) | (known_at == end_of_day(start)) | pl.col("is_death_summary"))
    held = pl.when(is_stamped).then(pl.max_horizontal(known_at, "stay_end")).otherwise(known_at)
    return events.join(admitted, on=STAY_KEY, how="left").with_columns(known_at=held).select(events.columns)


def close_stays(stays: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
    """Fill in each stay's `first_summary` and `closed_at`.

    A stay that has ended closes at the later of its end and its first discharge summary.
    """
    # Only the first summary counts: an addendum must not take back codes that had been released.
    known_summaries = events.filter(_IS_SUMMARY, pl.col("known_at") < NEVER)
    summaries = known_summaries.group_by(STAY_KEY).agg(first_summary=pl.col("known_at").min())
    closed_at = pl.when(pl.col("end").is_not_null()).then(pl.max_horizontal("end", "first_summary"))
    closed = stays.drop("first_summary").join(summaries, on=STAY_KEY, how="left")
    return closed.with_columns(closed_at=closed_at).select(stays.columns)


def release_billing_codes(events: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    """Delay each billing code's `known_at` until its stay's codes are released, and fill in `billed_with`.

    A code with no time takes that of its stay. A code with no stay is left as it is.
    """
    is_billed = pl.col("billing") & pl.col("released_at").is_not_null()
    releases = _release_times(stays)
    releases_on_entry = releases.select("subject_id", entered="stay_id", entry_released_at="released_at")
    known_at = pl.max_horizontal("known_at", "released_at", "entry_released_at")
    return (
        events.join(releases, on=STAY_KEY, how="left")
        .join(releases_on_entry, on=["subject_id", "entered"], how="left")
        .with_columns(
            time=pl.when(is_billed).then(pl.coalesce("time", "stay_time")).otherwise("time"),
            known_at=pl.when("billing").then(known_at).otherwise("known_at"),
            billed_with=pl.when(is_billed).then("billing_stay"),
        )
        .select(events.columns)
        .drop("entered")
    )


def _release_times(stays: pl.DataFrame) -> pl.DataFrame:
    """Return when each stay's codes are released, and the stay that they are billed with.

    An open stay's codes are never released. A visit that is linked to an admission waits for that to close too.
    """
    after_closing = (pl.col("closed_at") + _wait_for_admission() + INSTANT).fill_null(NEVER)
    admissions = stays.select("subject_id", admission_id="stay_id", admission_released_at=after_closing)
    return stays.join(admissions, on=["subject_id", "admission_id"], how="left").select(
        *STAY_KEY,
        released_at=pl.max_horizontal(after_closing, "admission_released_at"),
        billing_stay=pl.coalesce("admission_id", "stay_id"),
        stay_time=pl.coalesce("end", "start"),
    )


def _wait_for_admission() -> pl.Expr:
    return pl.when(pl.col("stay_type").is_in(["emergency", UNCLASSIFIED])).then(ADMISSION_WAIT).otherwise(timedelta(0))
