"""The rules that every source shares, applied to one shard once all of its rows have been read."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

import polars as pl

from forechart.timeline import billing
from forechart.timeline.ages import estimate_births
from forechart.timeline.event_buffer import StagedShard
from forechart.timeline.ledger import NO_TIME, Ledger
from forechart.timeline.records import store_shard
from forechart.timeline.schema import (
    ALWAYS,
    DEMOGRAPHICS,
    EVENTS,
    KEPT_IF_UNDATED,
    NEVER,
    STAY_KEY,
    STAYS,
    SUMMARY,
    UNDATED,
    conform,
)
from forechart.timeline.staging import ROWS

# Where only the year of birth is shared, a birth date can be months late.
_BIRTH_DATE_SLACK = timedelta(days=366)
IS_BEFORE_BIRTH = (pl.col("time") < pl.col("birth_date") - _BIRTH_DATE_SLACK).fill_null(False)

_UNIX_EPOCH = datetime(1970, 1, 1)
_MAX_UTC_OFFSET = timedelta(hours=14)
_BACKDATED_BY = timedelta(days=30)  # more than tests before an admission are
_NEVER_STATIC = ("diagnosis", "procedure", "medication", "imaging", "note")


@dataclass(frozen=True)
class RawShard:
    """One shard's rows as they were read, before the shared rules are applied."""

    number: int
    events: StagedShard
    stays: pl.DataFrame
    subjects: pl.DataFrame
    ages: pl.DataFrame


@dataclass(frozen=True)
class FinalizedShard:
    """One shard's part of the timeline."""

    events: pl.LazyFrame
    stays: pl.DataFrame
    members: pl.DataFrame  # subject_id, shard
    last_seen: pl.DataFrame  # subject_id, last_seen: the time of their latest event
    births: pl.DataFrame  # subject_id, birth_date, birth_known_at: those that are estimated from an age
    codes: pl.Series  # the distinct codes of its events
    undated: pl.DataFrame  # table, code, rows
    ledger: Ledger


def finalize_shard(raw: RawShard, *, folder: Path | None, lists_subjects: bool) -> FinalizedShard:
    """Apply the rules for billing codes and undated events, add visit and demographic events, and store the shard.

    `lists_subjects` says whether the source has a table of subjects.
    """
    ledger = Ledger()
    events = raw.events.read()
    groups = _groups(events)
    if (kinds := _kinds_in_several_files(groups)).len():
        events = _without_repeats(events, kinds, ledger)
        groups = _groups(events)
    if _may_have_placeholder_times(groups, raw.subjects):
        events = _without_placeholder_times(events, raw)
        groups = _groups(events)
    _count_unknown_ids(groups, raw, ledger, lists_subjects=lists_subjects)

    events, stays = _apply_billing_rules(events, groups, raw.stays)
    undated = _possibly_static(events.filter(pl.col("time").is_null()), ledger)
    recorded = pl.concat([events.drop_nulls("time"), undated]).select(list(EVENTS))
    events = pl.concat([recorded, _visit_events(stays), _demographic_events(raw.subjects)])

    last_seen = events.group_by("subject_id").agg(last_seen=pl.col("time").max())
    members = pl.concat([last_seen.select("subject_id"), raw.subjects.select("subject_id")]).unique()
    ages = raw.ages.join(raw.subjects.drop_nulls("birth_date"), on="subject_id", how="anti")
    undated_counts = undated.filter(~KEPT_IF_UNDATED).group_by("table", "code").agg(rows=ROWS)
    return FinalizedShard(
        events=store_shard(events, folder, raw.number),
        stays=stays.select(list(STAYS)),
        members=members.with_columns(shard=raw.number),
        last_seen=last_seen,
        births=estimate_births(ages, stays, events, ledger),
        codes=events["code"].unique(),
        undated=conform(undated_counts, UNDATED),
        ledger=ledger,
    )


def _groups(events: pl.DataFrame) -> pl.DataFrame:
    """Summarise the events in one pass. Most rules apply to few data sets, and this shows cheaply whether they do."""
    return events.group_by("table", "file", *STAY_KEY, "kind", "billing").agg(
        pl.col("time", "known_at").min(), len=ROWS
    )


def _count_dropped(events: pl.DataFrame, reason: str, ledger: Ledger) -> None:
    for table, rows in events.group_by("table").agg(ROWS).iter_rows():
        ledger.table(table).count_dropped(reason, rows)


def _kinds_in_several_files(groups: pl.DataFrame) -> pl.Series:
    file = pl.col("file")
    return groups.group_by("kind").agg(has_several_files=file.min() != file.max()).filter("has_several_files")["kind"]


def _without_repeats(events: pl.DataFrame, kinds: pl.Series, ledger: Ledger) -> pl.DataFrame:
    """Drop the rows of these kinds that another file repeats, as a backup or an overlapping export does.

    A file may hold the same row twice, as for two doses, so the file with the most copies of a row keeps its own.
    Of copies that differ in when they were known, the latest is kept.
    """
    numbered = events.with_row_index("event")
    facts = [name for name in EVENTS if name not in ("description", "known_at", "table")]
    candidates = numbered.filter(pl.col("kind").is_in(kinds.implode()), pl.col("file").is_not_null())
    candidates = candidates.filter(candidates.select(facts).hash_rows().is_duplicated())
    candidates = candidates.with_columns(copy=pl.int_range(pl.len()).over("file", "table", *facts))
    repeats = candidates.sort(
        pl.col("known_at") == NEVER, -pl.col("known_at").to_physical(), "table", "description"
    ).filter(~pl.struct("copy", *facts).is_first_distinct())
    _count_dropped(repeats, "repeats a row of another file", ledger)
    return numbered.join(repeats, on="event", how="anti").drop("event") if repeats.height else events


def _may_have_placeholder_times(groups: pl.DataFrame, subjects: pl.DataFrame) -> bool:
    first_times = groups.join(subjects.select("subject_id", "birth_date"), on="subject_id", how="left")
    return not first_times.filter(IS_BEFORE_BIRTH | (pl.col("time") <= _UNIX_EPOCH + _MAX_UTC_OFFSET)).is_empty()


def _without_placeholder_times(events: pl.DataFrame, raw: RawShard) -> pl.DataFrame:
    """Remove the times that lie before birth, or at the Unix epoch in any zone.

    An event that was entered much later takes that time.
    Data with no calendar may count its times from the epoch, and then has a stay that starts there.
    """
    births = raw.subjects.select("subject_id", "birth_date")
    at_epoch = raw.stays.filter((pl.col("start") - _UNIX_EPOCH).abs() <= timedelta(days=1))["subject_id"]
    is_epoch = ((pl.col("time") - _UNIX_EPOCH).abs() <= _MAX_UTC_OFFSET).fill_null(False) & ~pl.col("subject_id").is_in(
        at_epoch.implode()
    )
    is_placeholder = IS_BEFORE_BIRTH | is_epoch
    is_real = (pl.col("known_at") > pl.col("time") + _BIRTH_DATE_SLACK) & (pl.col("known_at") < NEVER)
    entered = pl.when(is_real & (pl.col("known_at") >= pl.col("birth_date")).fill_null(True)).then("known_at")
    dated = events.join(births, on="subject_id", how="left").with_columns(
        time=pl.when(is_placeholder).then(entered).otherwise("time"),
        known_at=pl.when(is_placeholder).then(entered).otherwise("known_at"),
        had_placeholder=pl.col("had_placeholder") | is_placeholder,
    )
    return dated.drop("birth_date")


def _count_unknown_ids(groups: pl.DataFrame, raw: RawShard, ledger: Ledger, *, lists_subjects: bool) -> None:
    """Record in the ledger how many events name a stay or a subject that is not listed. They are kept."""
    counts = groups.select("table", *STAY_KEY, "len")

    def record(remark: str, unknown: pl.DataFrame) -> None:
        for table, total in unknown.group_by("table").agg(pl.col("len").sum()).iter_rows():
            ledger.table(table).remark(remark, total)

    record("name a stay that is not among the stays", counts.drop_nulls().join(raw.stays, on=STAY_KEY, how="anti"))
    if lists_subjects:
        record("name a subject who is not among the subjects", counts.join(raw.subjects, on="subject_id", how="anti"))


def _apply_billing_rules(
    events: pl.DataFrame, groups: pl.DataFrame, stays: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the events with billing codes delayed until their release, and the stays with their closing times."""
    is_code_or_summary = pl.col("billing") | (pl.col("code") == SUMMARY)
    stays = billing.link_visits_to_admissions(stays)
    codes_and_summaries = billing.assign_to_stays(events.filter(is_code_or_summary), stays)
    codes_and_summaries = billing.hold_summaries_stamped_at_admission(codes_and_summaries, stays)
    stays = billing.close_stays(stays, codes_and_summaries)
    released = billing.release_billing_codes(codes_and_summaries, stays)
    return pl.concat([_hold_backdated(events.filter(~is_code_or_summary), groups, stays), released]), stays


def _hold_backdated(events: pl.DataFrame, groups: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    """Hold a problem, or any fact from long before the stay that it names, until that stay has begun."""
    slack = pl.when(pl.col("kind") == "diagnosis").then(timedelta(0)).otherwise(_BACKDATED_BY)
    is_backdated = (pl.col("known_at") + slack < pl.col("start")).fill_null(False)
    starts = stays.select(*STAY_KEY, "start")
    if groups.filter(~pl.col("billing")).join(starts, on=STAY_KEY).filter(is_backdated).is_empty():
        return events
    joined = events.join(starts, on=STAY_KEY, how="left")
    return joined.with_columns(known_at=pl.when(is_backdated).then("start").otherwise("known_at")).drop("start")


def _possibly_static(undated: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
    """Return the undated events that could be static facts; drop and count the rest.

    Each row is judged alone. Which of their codes really are static is learnt later, by the `Codebook`.
    """
    had_placeholder = pl.col("had_placeholder").fill_null(False)
    could_be_static = pl.col("stay_id").is_null() & ~pl.col("billing") & ~pl.col("kind").is_in(_NEVER_STATIC)
    could_be_static &= ~had_placeholder & pl.col("known_at").is_null()
    _count_dropped(undated.filter(had_placeholder), "a placeholder date", ledger)
    _count_dropped(undated.filter(~could_be_static, ~had_placeholder), NO_TIME, ledger)
    return undated.filter(could_be_static).with_columns(known_at=pl.lit(ALWAYS))


def _visit_events(stays: pl.DataFrame) -> pl.DataFrame:
    """Return each stay's start and end as separate events, so that the end is hidden until it happens."""
    stays = stays.filter(~pl.col("has_no_class").fill_null(False))  # it may be a call, or a cancelled booking
    starts = stays.with_columns(time="start", known_at="start_known_at", code="VISIT/" + pl.col("stay_type"))
    ends = stays.drop_nulls("end").with_columns(
        time="end",
        known_at=pl.max_horizontal("end", "start_known_at"),
        code="VISIT_END/" + pl.col("stay_type"),
    )
    return conform(pl.concat([starts, ends]).with_columns(kind=pl.lit("visit")), EVENTS)


def _demographic_events(subjects: pl.DataFrame) -> pl.DataFrame:
    """Return sex, race and ethnicity as events, each known from its own time."""
    events = [
        subjects.drop_nulls(name).select(
            "subject_id",
            time=f"{name}_known_at",
            known_at=pl.col(f"{name}_known_at").fill_null(ALWAYS),
            kind=pl.lit("demographic"),
            code=f"{name.upper()}/" + pl.col(name),
        )
        for name in DEMOGRAPHICS
    ]
    return conform(pl.concat(events), EVENTS)
