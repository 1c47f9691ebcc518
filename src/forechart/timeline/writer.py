"""Builds a timeline on disk from batches of rows, dealing them into shards by subject."""

import itertools
from collections import defaultdict
from functools import partial
from pathlib import Path

import polars as pl

from forechart.cluster import each
from forechart.errors import InputError
from forechart.progress import step
from forechart.timeline import billing
from forechart.timeline.finalize import RawShard, finalize_shard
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

_STAGED = pl.Schema({**EVENTS, "table": pl.String(), "billing": pl.Boolean()})
_DESCRIBED = pl.Schema(dict.fromkeys(["code", "description"], pl.String()))
_BUFFER_BYTES = 96 * 2**20


def clean_events(events: pl.DataFrame, account: TableAccount) -> pl.DataFrame:
    """Apply the rules for single events that every source shares, and mark the `billing` codes."""
    events = conform(events, _STAGED)
    events = account.drop(events, pl.col("subject_id").is_null(), "no subject")
    events = account.drop(events, pl.col("code").is_null(), "no code")
    account.remark("known before they happened: moved to their time", (events["known_at"] < events["time"]).sum())
    events = events.with_columns(
        time=pl.coalesce("time", "known_at"),
        known_at=pl.max_horizontal("time", "known_at"),
        billing=pl.col("billing").fill_null(False) | IS_BILLING,
    )
    account.cover(events["time"])
    return events


class TimelineWriter:
    """With no folder, the timeline is built in memory and nothing touches the disk."""

    def __init__(self, folder: Path | None, shards: int = 1) -> None:
        self.ledger = Ledger()
        self._folder = folder
        self._shards = shards
        self._buffer = [pl.DataFrame(schema=_STAGED)]
        self._staged: dict[int, list[Path]] = defaultdict(list)
        self._stays = [pl.DataFrame(schema={**STAYS, "table": pl.String()})]
        self._subjects = [pl.DataFrame(schema={**SUBJECTS, "table": pl.String()})]
        self._codes = [pl.DataFrame(schema=_DESCRIBED)]
        if folder:
            (folder / "events").mkdir(parents=True)

    def add_events(self, table: str, events: pl.DataFrame) -> None:
        """Add a batch of a table's events. A source may mark rows as `billing` that are not so by their code system."""
        events = clean_events(events.with_columns(table=pl.lit(table)), self.ledger.table(table))
        self._buffer.append(events)
        if self._folder and sum(frame.estimated_size() for frame in self._buffer) > _BUFFER_BYTES:
            self._flush(self._folder)

    def add_stays(self, table: str, stays: pl.DataFrame) -> None:
        account = self.ledger.table(table)
        stays = conform(stays, STAYS)
        stays = account.drop(stays, pl.any_horizontal(pl.col(STAY_KEY).is_null()), "no subject or stay id")
        stays = account.drop(stays, pl.col("start").is_null(), "no start")
        stays = account.drop(stays, pl.col("end") < pl.col("start"), "ends before it starts")
        account.cover(stays["start"])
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
        self._codes.append(conform(codes, _DESCRIBED).drop_nulls().unique())

    def finish(self) -> Timeline:
        self.ledger.assume(billing.BILLING_RULE)
        stays = self._distinct(self._stays, STAY_KEY, "stay")
        listed = self._distinct(self._subjects, ["subject_id"], "subject")
        if self._folder and self._shards > 1:
            self._flush(self._folder)
        owners = [self._shard_of_subject() == shard for shard in range(self._shards)]
        raw = [
            RawShard(
                shard,
                pl.concat(self._buffer).filter(own),
                self._staged[shard],
                stays.filter(own),
                listed.filter(own),
            )
            for shard, own in enumerate(owners)
        ]
        work = partial(
            finalize_shard,
            folder=self._folder and self._folder / "events",
            lists_subjects=bool(listed.height),
        )
        shards = []
        with step("Building the timeline", self._shards) as advance:
            for shard in each(work, raw):
                shards.append(shard)
                self.ledger.add_counts(shard.ledger)
                advance(1)
        for path in itertools.chain(*self._staged.values()):
            path.unlink()
        codes = pl.concat(self._codes).filter(
            pl.col("code").is_in(pl.concat([shard.codes for shard in shards]).implode())
        )
        members = pl.concat([shard.members for shard in shards]).join(listed, on="subject_id", how="left")
        timeline = Timeline(
            shards=tuple(shard.events for shard in shards),
            stays=pl.concat([shard.stays for shard in shards]).sort("subject_id", "start", "stay_id"),
            subjects=members.select(*SUBJECTS, "shard").sort("subject_id"),
            codes=codes.group_by("code").agg(pl.col("description").min()).sort("code"),
            undated=pl.concat([shard.undated for shard in shards]),
            ledger=self.ledger,
        )
        if self._folder:
            timeline.save_tables(self._folder)
        return timeline

    def _shard_of_subject(self) -> pl.Expr:
        return pl.col("subject_id").hash(0) % self._shards

    def _flush(self, folder: Path) -> None:
        rows = pl.concat(self._buffer).with_columns(shard=self._shard_of_subject())
        self._buffer = self._buffer[:1]
        for (shard,), part in rows.partition_by("shard", as_dict=True, include_key=False).items():
            self._staged[shard].append(folder / f"staged-{shard}-{len(self._staged[shard])}")
            part.write_parquet(self._staged[shard][-1], compression="lz4", statistics=False)

    def _distinct(self, frames: list[pl.DataFrame], key: list[str], noun: str) -> pl.DataFrame:
        """One row a key. Rows may fill each other's gaps, but may not disagree."""
        rows = pl.concat(frames)
        for (table,), part in rows.group_by("table"):
            self.ledger.table(table).count_dropped(f"repeats a {noun}", part.height - part.n_unique(key))
        facts = pl.exclude(*key, "table")
        variety = rows.group_by(key).agg(facts.drop_nulls().n_unique(), pl.col("table").max())
        for column in variety.select(facts).columns:
            if (clashes := variety.filter(pl.col(column) > 1)).height:
                raise InputError(
                    f"{clashes['table'][0]}: {clashes.height} {noun}s are listed with more than one '{column}'.",
                    f"Keep one row a {noun}.",
                )
        return rows.group_by(key).agg(facts.max())
