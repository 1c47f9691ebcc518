"""Building a timeline from batches of rows, which are partitioned into shards by subject."""

from functools import partial
from pathlib import Path

import polars as pl

from forechart.cluster import map_shards, worker_count
from forechart.errors import InputError
from forechart.progress import step
from forechart.timeline import billing
from forechart.timeline.ages import AGES
from forechart.timeline.attributes import STAGED_ATTRIBUTES, finalize_attributes
from forechart.timeline.coverage import Coverage
from forechart.timeline.death_events import deaths_among, is_about_death
from forechart.timeline.deaths import DEATH_RECORDS, SURVIVED, are_all_in_hospital, finalize_deaths
from forechart.timeline.demographics import with_one_race
from forechart.timeline.event_buffer import EventBuffer
from forechart.timeline.finalize import IS_BEFORE_BIRTH, FinalizedShard, RawShard, finalize_shard
from forechart.timeline.icu_stays import STAGED_ICU_STAYS, clean_icu_stays, finalize_icu_stays
from forechart.timeline.ledger import Ledger
from forechart.timeline.observation import finalize_observation
from forechart.timeline.records import Timeline
from forechart.timeline.schema import ERASED, OBSERVED, STAY_KEY, SUBJECTS, TIME, conform
from forechart.timeline.staging import STAGED_EVENTS, STAGED_STAYS, clean_events, clean_stays

_DESCRIPTIONS = pl.Schema(dict.fromkeys(["code", "description"], pl.String()))
_SITES = pl.Schema({"subject_id": pl.String(), "time": TIME, "site": pl.String()})


class TimelineWriter:
    """Collects a source's events, stays and subjects, and builds a `Timeline` from them.

    With no folder, the timeline is built in memory and nothing touches the disk.
    With `shards=None`, their number follows from how many events there turn out to be.
    """

    def __init__(self, folder: Path | None, shards: int | None = 1) -> None:
        self.ledger = Ledger()
        self.coverage = Coverage()
        self.folder = folder
        self._events = EventBuffer(folder / "staged" if folder else None, shards)
        self._stays = [pl.DataFrame(schema=STAGED_STAYS)]
        self._subjects = [pl.DataFrame(schema={**SUBJECTS, "table": pl.String()})]
        self._ages = [pl.DataFrame(schema=AGES)]
        self._codes = [pl.DataFrame(schema=_DESCRIPTIONS)]
        self._erased = [pl.DataFrame(schema=ERASED)]
        self._deaths = [pl.DataFrame(schema=DEATH_RECORDS)]
        self._survived = [pl.DataFrame(schema=SURVIVED)]
        self._marks_fatal_stays = False
        self._sites = [pl.DataFrame(schema=_SITES)]
        self._icu_stays = [pl.DataFrame(schema=STAGED_ICU_STAYS)]
        self._observed = [pl.DataFrame(schema=OBSERVED)]
        self._attributes = [pl.DataFrame(schema=STAGED_ATTRIBUTES)]
        if folder:
            (folder / "events").mkdir(parents=True)

    def fork(self) -> "TimelineWriter":
        """Return an empty writer for another process, which `merge` takes back."""
        fork = TimelineWriter(None)
        fork._events = self._events.fork()
        return fork

    def flush(self) -> None:
        """Move the events to disk if there is a folder, so that they need not be sent to another process."""
        self._events.flush()

    def merge(self, fork: "TimelineWriter") -> None:
        """Add all that was added to a fork."""
        self.ledger.add(fork.ledger)
        self.coverage.add(fork.coverage)
        self._events.merge(fork._events)
        self._marks_fatal_stays |= fork._marks_fatal_stays
        for name, batches in vars(fork).items():
            if isinstance(batches, list):  # of one of the tables, which starts with its empty frame
                getattr(self, name).extend(batches[1:])

    def add_events(self, table: str, events: pl.DataFrame) -> None:
        """Add a batch of a table's events. `STAGED_EVENTS` has the columns that a source may give."""
        events = conform(events.with_columns(table=pl.lit(table)), STAGED_EVENTS)
        if (about_death := events.filter(is_about_death(events))).height:
            deaths = deaths_among(about_death)
            self.add_deaths(table, deaths, in_stays=deaths["stay_id"].null_count() == 0)
        self._events.add(clean_events(events, self.ledger.table(table)))

    def add_stays(self, table: str, stays: pl.DataFrame) -> None:
        """Add a batch of a table's stays. A source may say of each whether it `died`, and its `site`."""
        self._stays.append(clean_stays(stays.with_columns(table=pl.lit(table)), self.ledger.table(table)))
        if "site" in stays.columns:
            self.add_sites(stays.with_columns(time="start"))
        if "died" in stays.columns:
            self._survived.append(conform(stays.filter(~pl.col("died")), SURVIVED))
            if stays["died"].any():
                self.add_deaths(table, stays.filter("died").select(STAY_KEY), in_stays=True)

    def add_deaths(self, table: str, deaths: pl.DataFrame, *, in_stays: bool = False) -> None:
        """Add records of death, with any of the columns of `DEATHS`. Even none shows that the source records deaths.

        `in_stays` says that they come from the stays, and so include no death elsewhere.
        """
        self._marks_fatal_stays |= in_stays
        if self.coverage.deaths != "all":
            self.coverage.deaths = "in_hospital" if in_stays else "all"
        self._deaths.append(conform(deaths.with_columns(table=pl.lit(table)), DEATH_RECORDS).drop_nulls("subject_id"))

    def add_icu_stays(self, table: str, stays: pl.DataFrame) -> None:
        """Add a batch of ICU stays, with the columns of `ICU_STAYS`."""
        self.coverage.icu_stays |= not stays.is_empty()
        self._icu_stays.append(clean_icu_stays(stays.with_columns(table=pl.lit(table)), self.ledger.table(table)))

    def add_observation_periods(self, table: str, periods: pl.DataFrame) -> None:
        """Add periods in which a subject's care is recorded, such as their enrolment in a health plan."""
        is_unplaced = pl.col("subject_id").is_null() | pl.col("start").is_null()
        self._observed.append(
            self.ledger.table(table).drop(conform(periods, OBSERVED), is_unplaced, "no subject or start")
        )

    def add_sites(self, sites: pl.DataFrame) -> None:
        """Add where subjects were seen at each `time`. The first `site` stands in where a subject's row gives none."""
        self._sites.append(conform(sites, _SITES).drop_nulls("site"))

    def add_attributes(self, table: str, attributes: pl.DataFrame) -> None:
        """Add values of the subjects' further columns, with the columns of `ATTRIBUTES`."""
        self._attributes.append(conform(attributes.with_columns(table=pl.lit(table)), STAGED_ATTRIBUTES))

    def add_erased(self, erased: pl.DataFrame) -> None:
        """Record whose facts were withdrawn and are left out of every moment, as that can give an outcome away."""
        self._erased.append(conform(erased, ERASED))

    def add_subjects(self, table: str, subjects: pl.DataFrame) -> None:
        kept = self.ledger.table(table).drop(conform(subjects, SUBJECTS), pl.col("subject_id").is_null(), "no subject")
        self._subjects.append(kept.with_columns(table=pl.lit(table)))

    def add_ages(self, table: str, ages: pl.DataFrame) -> None:
        """Add ages, with the columns of `AGES`. They stand in for the birth dates that no table gives."""
        given = conform(ages.with_columns(table=pl.lit(table)), AGES).drop_nulls(["subject_id", "age"])
        self._ages.append(given.with_columns(pl.col("at_first_event").fill_null(False)))

    def describe(self, codes: pl.DataFrame) -> None:
        """Add entries of a dictionary table. A chart's own wordings go in each event's `description`."""
        self._codes.append(conform(codes, _DESCRIPTIONS).drop_nulls().unique())

    def finish(self) -> Timeline:
        """Finalize every shard and return the timeline, which is also saved if there is a folder."""
        self.ledger.assume(billing.BILLING_RULE)
        subjects = self._merge_duplicates(
            with_one_race(pl.concat(self._subjects), self.ledger), ["subject_id"], "subject"
        )
        stays = self._merge_duplicates(self._stays_since_birth(subjects), STAY_KEY, "stay")
        shards = self._finalize_shards(stays, subjects)

        used_codes = pl.concat([shard.codes for shard in shards])
        descriptions = pl.concat(self._codes).filter(pl.col("code").is_in(used_codes.implode()))
        members = pl.concat([shard.members for shard in shards]).join(subjects, on="subject_id", how="left")
        members = members.update(pl.concat([shard.births for shard in shards]), on="subject_id")
        sites = pl.concat(self._sites).sort("time", "site").unique("subject_id", keep="first").drop("time")
        members = members.update(sites.join(members.drop_nulls("site"), on="subject_id", how="anti"), on="subject_id")
        stays = pl.concat([shard.stays for shard in shards]).sort("subject_id", "start", "stay_id")
        last_seen = pl.concat([shard.last_seen for shard in shards])
        deaths = self._finalize_deaths(stays, last_seen)
        timeline = Timeline(
            shards=tuple(shard.events for shard in shards),
            stays=stays,
            subjects=members.select(*SUBJECTS, "shard").sort("subject_id"),
            codes=descriptions.group_by("code").agg(pl.col("description").min()).sort("code"),
            undated=pl.concat([shard.undated for shard in shards]),
            erased=pl.concat(self._erased),
            deaths=deaths,
            icu_stays=finalize_icu_stays(pl.concat(self._icu_stays), stays, self.ledger),
            observed=finalize_observation(pl.concat(self._observed), last_seen, deaths, self.ledger),
            attributes=finalize_attributes(pl.concat(self._attributes), self.ledger),
            coverage=self.coverage,
            ledger=self.ledger,
        )
        if self.folder:
            timeline.save_tables(self.folder)
        return timeline

    def _finalize_deaths(self, stays: pl.DataFrame, last_seen: pl.DataFrame) -> pl.DataFrame:
        # Dispositions that never name a death may be in words that are not understood, so they show no survival.
        survived = pl.concat(self._survived if self._marks_fatal_stays else self._survived[:1])
        deaths = finalize_deaths(pl.concat(self._deaths), survived, stays, last_seen, self.ledger)
        if self.coverage.deaths == "all" and are_all_in_hospital(deaths, stays):
            self.coverage.deaths = "in_hospital"
            self.ledger.assume("Every death lies in a stay, so the data is taken to record no deaths elsewhere.")
        if self.coverage.deaths != "all":
            self.coverage.death_follow_up = None
        return deaths

    def _stays_since_birth(self, subjects: pl.DataFrame) -> pl.DataFrame:
        """Return the stays without those whose start can only be a placeholder."""
        stays = pl.concat(self._stays).join(subjects.select("subject_id", "birth_date"), on="subject_id", how="left")
        stays = stays.with_columns(time="start")
        for table, rows in stays.filter(IS_BEFORE_BIRTH)["table"].value_counts().iter_rows():
            self.ledger.table(table).count_dropped("a placeholder date", rows)
        return stays.filter(~IS_BEFORE_BIRTH).drop("birth_date", "time")

    def _finalize_shards(self, stays: pl.DataFrame, subjects: pl.DataFrame) -> list[FinalizedShard]:
        """Apply the shared rules to each shard, add its counts to the ledger, and delete the staged files."""
        if worker_count():
            self.flush()
        staged, ages, shard_of_subject = self._events.shards(), pl.concat(self._ages), self._events.shard_of_subject()
        raw_shards = [
            RawShard(number, events, *(table.filter(shard_of_subject == number) for table in (stays, subjects, ages)))
            for number, events in enumerate(staged)
        ]
        events_folder = self.folder / "events" if self.folder else None
        finalize = partial(finalize_shard, folder=events_folder, lists_subjects=not subjects.is_empty())
        shards = []
        with step("Building the timeline", len(raw_shards)) as advance:
            for shard in map_shards(finalize, raw_shards):
                shards.append(shard)
                self.ledger.add(shard.ledger)
                advance(1)
        self._events.delete_files()
        return shards

    def _merge_duplicates(self, rows: pl.DataFrame, key: list[str], noun: str) -> pl.DataFrame:
        """Merge the rows into one per key. They may fill each other's gaps, but may not disagree."""
        if rows.n_unique(key) == rows.height:
            return rows.select(*key, pl.exclude(*key, "table"))
        for (table,), table_rows in rows.group_by("table"):
            self.ledger.table(table).count_dropped(f"repeats a {noun}", table_rows.height - table_rows.n_unique(key))
        value_columns = pl.exclude(*key, "table")
        distinct_counts = rows.group_by(key).agg(value_columns.drop_nulls().n_unique(), pl.col("table").max())
        for column in distinct_counts.select(value_columns).columns:
            if (conflicts := distinct_counts.filter(pl.col(column) > 1)).height:
                raise InputError(
                    f"{conflicts['table'][0]}: {conflicts.height} {noun}s are listed with more than one '{column}'.",
                    f"Keep one row a {noun}, or give each an id of its own.",
                )
        return rows.group_by(key).agg(value_columns.max())
