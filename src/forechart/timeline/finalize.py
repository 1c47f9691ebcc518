"""The rules that every source shares, applied to one shard once all of its rows have been read."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from forechart.timeline import billing
from forechart.timeline.ledger import NO_TIME, Ledger
from forechart.timeline.records import store_shard
from forechart.timeline.schema import ALWAYS, DEMOGRAPHICS, EVENTS, KEPT_IF_UNDATED, STAY_KEY, SUMMARY, UNDATED, conform

_NEVER_STATIC = ("diagnosis", "procedure", "medication", "imaging", "note")


@dataclass(frozen=True)
class RawShard:
    """One shard's rows as they were read, before the shared rules are applied."""

    number: int
    events: pl.DataFrame  # with each row's `table`, and whether it is `billing`
    staged: list[Path]  # files of further events, which did not fit in the writer's buffer
    stays: pl.DataFrame
    subjects: pl.DataFrame


@dataclass(frozen=True)
class FinalizedShard:
    """One shard's part of the timeline."""

    events: pl.LazyFrame
    stays: pl.DataFrame
    members: pl.DataFrame  # subject_id, shard
    codes: pl.Series  # the distinct codes of its events
    undated: pl.DataFrame  # table, code, rows
    ledger: Ledger


def finalize_shard(raw: RawShard, *, folder: Path | None, lists_subjects: bool) -> FinalizedShard:
    """Apply the rules for billing codes and undated events, add visit and demographic events, and store the shard.

    `lists_subjects` says whether the source has a table of subjects.
    """
    ledger = Ledger()
    events = pl.concat([raw.events, *(pl.read_parquet(path.read_bytes()) for path in raw.staged)])
    _count_unknown_ids(events, raw, ledger, lists_subjects=lists_subjects)

    events, stays = _apply_billing_rules(events, raw.stays)
    undated = _possibly_static(events.filter(pl.col("time").is_null()), ledger)
    recorded = pl.concat([events.drop_nulls("time"), undated]).drop("table", "billing")
    events = pl.concat([recorded, _visit_events(stays), _demographic_events(raw.subjects)])

    members = pl.concat([events.select("subject_id"), raw.subjects.select("subject_id")]).unique()
    undated_counts = undated.filter(~KEPT_IF_UNDATED).group_by("table", "code").len("rows")
    return FinalizedShard(
        events=store_shard(events, folder, raw.number),
        stays=stays,
        members=members.with_columns(shard=raw.number),
        codes=events["code"].unique(),
        undated=conform(undated_counts, UNDATED),
        ledger=ledger,
    )


def _count_unknown_ids(events: pl.DataFrame, raw: RawShard, ledger: Ledger, *, lists_subjects: bool) -> None:
    """Record in the ledger how many events name a stay or a subject that is not listed. They are kept."""
    counts = events.group_by("table", *STAY_KEY).len()

    def record(remark: str, unknown: pl.DataFrame) -> None:
        for table, total in unknown.group_by("table").agg(pl.col("len").sum()).iter_rows():
            ledger.table(table).remark(remark, total)

    record("name a stay that is not among the stays", counts.drop_nulls().join(raw.stays, on=STAY_KEY, how="anti"))
    if lists_subjects:
        record("name a subject who is not among the subjects", counts.join(raw.subjects, on="subject_id", how="anti"))


def _apply_billing_rules(events: pl.DataFrame, stays: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the events with billing codes delayed until their release, and the stays with their closing times."""
    is_code_or_summary = pl.col("billing") | (pl.col("code") == SUMMARY)
    stays = billing.link_visits_to_admissions(stays)
    codes_and_summaries = billing.assign_to_stays(events.filter(is_code_or_summary), stays)
    stays = billing.close_stays(stays, codes_and_summaries)
    released = billing.release_billing_codes(codes_and_summaries, stays)
    return pl.concat([events.filter(~is_code_or_summary), released]), stays


def _possibly_static(undated: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
    """Return the undated events that could be static facts; drop and count the rest.

    Each row is judged alone. Which of their codes really are static is learnt later, by the `Codebook`.
    """
    could_be_static = pl.col("stay_id").is_null() & ~pl.col("billing") & ~pl.col("kind").is_in(_NEVER_STATIC)
    for table, rows in undated.filter(~could_be_static)["table"].value_counts().iter_rows():
        ledger.table(table).count_dropped(NO_TIME, rows)
    return undated.filter(could_be_static).with_columns(known_at=pl.lit(ALWAYS))


def _visit_events(stays: pl.DataFrame) -> pl.DataFrame:
    """Return each stay's start and end as separate events, so that the end is hidden until it happens."""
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
