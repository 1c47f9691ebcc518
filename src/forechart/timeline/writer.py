"""Building a timeline from batches of rows, which are partitioned into shards by subject."""

import itertools
from collections import defaultdict
from functools import partial
from pathlib import Path

import polars as pl

from forechart.cluster import map_shards
from forechart.errors import InputError
from forechart.progress import step
from forechart.timeline import billing
from forechart.timeline.finalize import FinalizedShard, RawShard, finalize_shard
from forechart.timeline.ledger import Ledger, TableAccount
from forechart.timeline.records import Timeline
from forechart.timeline.schema import (
    EVENTS,
    IS_BILLING,
    STAY_KEY,
    STAYS,
    SUBJECTS,
    conform,
    end_of_day,
)

_STAGED_EVENTS = pl.Schema({**EVENTS, "table": pl.String(), "billing": pl.Boolean()})
_DESCRIPTIONS = pl.Schema(dict.fromkeys(["code", "description"], pl.String()))
_BUFFER_BYTES = 96 * 2**20


def clean_events(events: pl.DataFrame, account: TableAccount) -> pl.DataFrame:
    """Apply the rules for single events that every source shares, and mark the `billing` codes."""
    events = conform(events, _STAGED_EVENTS)
    events = account.drop(events, pl.col("subject_id").is_null(), "no subject")
    events = account.drop(events, pl.col("code").is_null(), "no code")
    account.remark("known before they happened: moved to their time", (events["known_at"] < events["time"]).sum())
    events = events.with_columns(
        time=pl.coalesce("time", "known_at"),
        known_at=pl.max_horizontal("time", "known_at"),
        billing=pl.col("billing").fill_null(False) | IS_BILLING,
    )
    account.extend_time_range(events["time"])
    return events


class TimelineWriter:
    """Collects a source's events, stays and subjects, and builds a `Timeline` from them.

    With no folder, the timeline is built in memory and nothing touches the disk.
    """

    def __init__(self, folder: Path | None, shards: int = 1) -> None:
        self.ledger = Ledger()
        self._folder = folder
        self._shard_count = shards
        self._buffer = [pl.DataFrame(schema=_STAGED_EVENTS)]
        self._staged_files: dict[int, list[Path]] = defaultdict(list)
        self._stays = [pl.DataFrame(schema={**STAYS, "table": pl.String()})]
        self._subjects = [pl.DataFrame(schema={**SUBJECTS, "table": pl.String()})]
        self._codes = [pl.DataFrame(schema=_DESCRIPTIONS)]
        if folder:
            (folder / "events").mkdir(parents=True)

    def add_events(self, table: str, events: pl.DataFrame) -> None:
        """Add a batch of a table's events. A source may mark rows as `billing` that are not so by their code system."""
        events = clean_events(events.with_columns(table=pl.lit(table)), self.ledger.table(table))
        self._buffer.append(events)
        if self._folder and sum(frame.estimated_size() for frame in self._buffer) > _BUFFER_BYTES:
            self._flush(self._folder)

    def add_stays(self, table: str, stays: pl.DataFrame) -> None:
        """Add a batch of a table's stays. An outpatient visit with no end lasts until the end of its day."""
        account = self.ledger.table(table)
        stays = conform(stays, STAYS)
        stays = account.drop(stays, pl.any_horizontal(pl.col(STAY_KEY).is_null()), "no subject or stay id")
        stays = account.drop(stays, pl.col("start").is_null(), "no start")
        stays = account.drop(stays, pl.col("end") < pl.col("start"), "ends before it starts")
        account.extend_time_range(stays["start"])
        outpatient_end = pl.when(pl.col("stay_type") == "outpatient").then(end_of_day(pl.col("start")))
        self._stays.append(
            stays.with_columns(
                end=pl.coalesce("end", outpatient_end),
                start_known_at=pl.coalesce("start_known_at", "start"),
                table=pl.lit(table),
            )
        )

    def add_subjects(self, table: str, subjects: pl.DataFrame) -> None:
        kept = self.ledger.table(table).drop(conform(subjects, SUBJECTS), pl.col("subject_id").is_null(), "no subject")
        self._subjects.append(kept.with_columns(table=pl.lit(table)))

    def describe(self, codes: pl.DataFrame) -> None:
        """Add entries of a dictionary table. A chart's own wordings go in each event's `description`."""
        self._codes.append(conform(codes, _DESCRIPTIONS).drop_nulls().unique())

    def finish(self) -> Timeline:
        """Finalize every shard and return the timeline, which is also saved if there is a folder."""
        self.ledger.assume(billing.BILLING_RULE)
        stays = self._merge_duplicates(self._stays, STAY_KEY, "stay")
        subjects = self._merge_duplicates(self._subjects, ["subject_id"], "subject")
        shards = self._finalize_shards(stays, subjects)

        used_codes = pl.concat([shard.codes for shard in shards])
        descriptions = pl.concat(self._codes).filter(pl.col("code").is_in(used_codes.implode()))
        members = pl.concat([shard.members for shard in shards]).join(subjects, on="subject_id", how="left")
        timeline = Timeline(
            shards=tuple(shard.events for shard in shards),
            stays=pl.concat([shard.stays for shard in shards]).sort("subject_id", "start", "stay_id"),
            subjects=members.select(*SUBJECTS, "shard").sort("subject_id"),
            codes=descriptions.group_by("code").agg(pl.col("description").min()).sort("code"),
            undated=pl.concat([shard.undated for shard in shards]),
            ledger=self.ledger,
        )
        if self._folder:
            timeline.save_tables(self._folder)
        return timeline

    def _finalize_shards(self, stays: pl.DataFrame, subjects: pl.DataFrame) -> list[FinalizedShard]:
        """Apply the shared rules to each shard, add its counts to the ledger, and delete the staged files."""
        if self._folder and self._shard_count > 1:
            self._flush(self._folder)
        raw_shards = [self._raw_shard(number, stays, subjects) for number in range(self._shard_count)]
        events_folder = self._folder / "events" if self._folder else None
        finalize = partial(finalize_shard, folder=events_folder, lists_subjects=not subjects.is_empty())
        shards = []
        with step("Building the timeline", self._shard_count) as advance:
            for shard in map_shards(finalize, raw_shards):
                shards.append(shard)
                self.ledger.add_counts(shard.ledger)
                advance(1)
        for path in itertools.chain(*self._staged_files.values()):
            path.unlink()
        return shards

    def _raw_shard(self, number: int, stays: pl.DataFrame, subjects: pl.DataFrame) -> RawShard:
        is_in_shard = self._shard_of_subject() == number
        return RawShard(
            number=number,
            events=pl.concat(self._buffer).filter(is_in_shard),
            staged=self._staged_files[number],
            stays=stays.filter(is_in_shard),
            subjects=subjects.filter(is_in_shard),
        )

    def _shard_of_subject(self) -> pl.Expr:
        return pl.col("subject_id").hash(0) % self._shard_count

    def _flush(self, folder: Path) -> None:
        """Move the buffered events to disk, in one staged file per shard."""
        events = pl.concat(self._buffer).with_columns(shard=self._shard_of_subject())
        self._buffer = [pl.DataFrame(schema=_STAGED_EVENTS)]
        for (shard,), shard_events in events.partition_by("shard", as_dict=True, include_key=False).items():
            path = folder / f"staged-{shard}-{len(self._staged_files[shard])}"
            self._staged_files[shard].append(path)
            shard_events.write_parquet(path, compression="lz4", statistics=False)

    def _merge_duplicates(self, frames: list[pl.DataFrame], key: list[str], noun: str) -> pl.DataFrame:
        """Merge the rows into one per key. They may fill each other's gaps, but may not disagree."""
        rows = pl.concat(frames)
        for (table,), table_rows in rows.group_by("table"):
            self.ledger.table(table).count_dropped(f"repeats a {noun}", table_rows.height - table_rows.n_unique(key))
        value_columns = pl.exclude(*key, "table")
        distinct_counts = rows.group_by(key).agg(value_columns.drop_nulls().n_unique(), pl.col("table").max())
        for column in distinct_counts.select(value_columns).columns:
            if (conflicts := distinct_counts.filter(pl.col(column) > 1)).height:
                raise InputError(
                    f"{conflicts['table'][0]}: {conflicts.height} {noun}s are listed with more than one '{column}'.",
                    f"Keep one row a {noun}.",
                )
        return rows.group_by(key).agg(value_columns.max())
