"""The rules for single events and stays that every source shares, applied to each batch as it is read."""

from datetime import timedelta

import polars as pl

from forechart.timeline.death_events import NEVER_AN_INPUT, is_about_death, is_note_of_death
from forechart.timeline.ledger import NO_START, TableAccount
from forechart.timeline.schema import EVENTS, IS_BILLING, NEVER, STAY_KEY, STAYS, conform, end_of_day

STAGED_EVENTS = pl.Schema(
    {
        **EVENTS,
        "file": pl.UInt32(),  # tells the files apart, so that rows that two of them hold count once
        "billing": pl.Boolean(),  # where a source leaves it null, the code's system decides
        "had_placeholder": pl.Boolean(),  # in place of its time, so it is no static fact
        "is_death_summary": pl.Boolean(),  # so it is known no earlier than its stay's end
        "is_extra": pl.Boolean(),  # a further event from the same row, which is not counted again
    }
)
STAGED_STAYS = pl.Schema({**STAYS, "table": pl.String(), "has_no_class": pl.Boolean()})
ROWS = (~pl.col("is_extra").fill_null(False)).sum()  # counts events by the rows that they came from
IGNORED = "ignore"

_STAY_FLAGS = {"is_open": pl.Boolean(), "began_in_emergency": pl.Boolean()}
# In the MIMIC-IV demo, nine in ten emergency patients who are admitted have been by then.
_UNTIMED_ADMISSION_WAIT = timedelta(hours=10)
_LONG_VISIT = timedelta(days=4)


def drop_events(events: pl.DataFrame, unwanted: pl.Expr, reason: str, account: TableAccount) -> pl.DataFrame:
    """Return the events without the `unwanted` ones, whose rows are counted under `reason`."""
    dropped = events.filter(unwanted)
    if dropped.is_empty():
        return events
    account.count_dropped(reason, dropped.select(ROWS).item())
    return events.filter(~unwanted.fill_null(False))


def clean_events(events: pl.DataFrame, account: TableAccount) -> pl.DataFrame:
    """Drop the events that lack a subject or a code or tell of a death, order their times, and mark `billing`."""
    events = conform(events, STAGED_EVENTS)
    events = drop_events(events, pl.col("subject_id").is_null(), "no subject", account)
    events = drop_events(events, pl.col("code").is_null(), "no code", account)
    events = drop_events(events, is_about_death(events), NEVER_AN_INPUT, account)
    is_death_note = is_note_of_death(events)
    account.remark("are notes of a death: never known to a model", events.filter(is_death_note).height)
    account.remark("known before they happened: moved to their time", (events["known_at"] < events["time"]).sum())
    events = events.with_columns(
        time=pl.coalesce("time", pl.when(pl.col("known_at") < NEVER).then("known_at")),
        known_at=pl.max_horizontal("time", "known_at", pl.when(is_death_note).then(NEVER)),
        billing=pl.coalesce("billing", IS_BILLING),
    )
    account.extend_time_range(events["time"])
    return events


def clean_stays(stays: pl.DataFrame, account: TableAccount) -> pl.DataFrame:
    """Drop the stays that cannot be placed, and settle each one's end.

    A source marks a stay as `is_open` if it says that the patient is still there, and as `began_in_emergency` if it
    starts with an emergency visit whose end is not given.
    """
    stays = conform(stays, pl.Schema({**STAGED_STAYS, **_STAY_FLAGS}))
    stays = stays.with_columns(
        pl.col(*_STAY_FLAGS).fill_null(False), start_known_at=pl.coalesce("start_known_at", "start")
    )
    stays = account.drop(stays, pl.col("stay_type") == IGNORED, "no visit, or a class that the study ignores")
    stays = account.drop(stays, pl.any_horizontal(pl.col(STAY_KEY).is_null()), "no subject or stay id")
    stays = account.drop(stays, pl.col("start").is_null(), NO_START)
    account.extend_time_range(stays["start"])
    stays = _with_final_ends(stays, account)
    is_day_case = (pl.col("stay_type") == "inpatient") & (pl.col("end") == end_of_day(pl.col("start")))
    account.remark(
        "admissions end on the date of their start: read as over that night", stays.filter(is_day_case).height
    )
    is_long_visit = pl.col("stay_type").is_in(["outpatient", "emergency"]) & (
        pl.col("end") - pl.col("start") > _LONG_VISIT
    )
    account.warn(
        f"outpatient or emergency visits last over {_LONG_VISIT.days} days",
        stays.filter(is_long_visit).height,
        "If they are admissions, map their class with encounter_types under [data].",
    )
    return _with_emergency_visits(stays, account).select(list(STAGED_STAYS))


def _with_final_ends(stays: pl.DataFrame, account: TableAccount) -> pl.DataFrame:
    """Replace the ends that are missing or are fillers. Any stay that could be an admission stays open."""
    stay_type, start = pl.col("stay_type"), pl.col("start")
    is_filler = (pl.col("end") <= start).fill_null(False) & ~pl.col("is_open")
    account.remark("stays end as they start, or before: read as having no known end", stays.filter(is_filler).height)
    end = (
        pl.when("is_open")
        .then(None)
        .when(pl.col("end") > start)
        .then("end")
        .when(stay_type == "outpatient")
        .then(end_of_day(start))
        .when(is_filler & (stay_type == "emergency"))
        .then(end_of_day(start) + timedelta(days=1))
    )
    return stays.with_columns(end=end)


def _with_emergency_visits(stays: pl.DataFrame, account: TableAccount) -> pl.DataFrame:
    """Add the emergency visit that some admissions began with. On arrival, nobody knew that they were admissions."""
    admissions = stays.filter("began_in_emergency")
    if admissions.is_empty():
        return stays
    hours = _UNTIMED_ADMISSION_WAIT // timedelta(hours=1)
    account.remark(f"admissions began as emergency visits: known as admissions {hours} hours later", admissions.height)
    admitted = pl.min_horizontal(pl.col("start_known_at") + _UNTIMED_ADMISSION_WAIT, "end")
    visits = admissions.with_columns(
        stay_id=pl.col("stay_id") + "/emergency", stay_type=pl.lit("emergency"), end=admitted, admission_id="stay_id"
    )
    return pl.concat(
        [stays.filter(~pl.col("began_in_emergency")), visits, admissions.with_columns(start_known_at=admitted)]
    )
