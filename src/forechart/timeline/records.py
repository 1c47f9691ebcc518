"""The timeline: every fact about every subject, with the time at which the chart showed it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import polars as pl

from forechart.cluster import map_shards
from forechart.storage import atomic_write
from forechart.timeline.attributes import subject_columns
from forechart.timeline.coverage import Coverage
from forechart.timeline.ledger import Ledger
from forechart.timeline.schema import EVENT_ORDER, EVENTS, MOMENTS, conform
from forechart.timeline.visibility import Charts, open_charts

Transform = Callable[[pl.DataFrame], pl.DataFrame]
SearchingTransform = Callable[[pl.DataFrame], tuple[pl.DataFrame, pl.DataFrame]]
_TABLES = ("stays", "subjects", "codes", "undated", "erased", "deaths", "icu_stays", "observed", "attributes")


def store_shard(events: pl.DataFrame, folder: Path | None, number: int) -> pl.LazyFrame:
    """Sort a shard's events and write them under `folder`, or keep them in memory if there is none."""
    # One combined key sorts in half the time that its columns take.
    ordered = events.rechunk()
    ordered = ordered[ordered.select(pl.struct("subject_id", *EVENT_ORDER).arg_sort()).to_series()]
    if folder is None:
        return ordered.lazy()
    path = folder / f"{number:05}.parquet"
    with atomic_write(path) as draft:
        ordered.write_parquet(draft, compression="lz4")
    return pl.scan_parquet(path, glob=False)


def _shards_in(folder: Path) -> tuple[pl.LazyFrame, ...]:
    return tuple(pl.scan_parquet(path, glob=False) for path in sorted(folder.glob("*.parquet")))


@dataclass(frozen=True)
class Timeline:
    """A data set's events, stays and subjects.

    Events are stored in shards, each with all the events of its subjects, and are read one shard at a time.
    """

    shards: tuple[pl.LazyFrame, ...]
    stays: pl.DataFrame
    subjects: pl.DataFrame  # with each subject's `shard`
    codes: pl.DataFrame  # code, description
    undated: pl.DataFrame  # table, code, rows: counts of the events that have no time
    erased: pl.DataFrame  # subject_id, table: facts that were withdrawn, and are missing from every moment
    # These four are for outcomes and subgroups. They are no events, and `only` clears them, so no model sees them.
    deaths: pl.DataFrame  # one row per dead subject, with the columns of DEATHS
    icu_stays: pl.DataFrame  # with the columns of ICU_STAYS
    observed: pl.DataFrame  # the periods in which a subject's care is recorded, if the source gives them
    attributes: pl.DataFrame  # subject_id, name, value: the subjects' further columns that the study names
    coverage: Coverage  # whether the source records deaths and ICU stays at all
    ledger: Ledger

    @classmethod
    def open(cls, folder: Path) -> Self:
        return cls(
            shards=_shards_in(folder / "events"),
            **{name: pl.read_parquet(folder / f"{name}.parquet", glob=False) for name in _TABLES},
            coverage=Coverage.model_validate_json((folder / "coverage.json").read_bytes()),
            ledger=Ledger.model_validate_json((folder / "ledger.json").read_bytes()),
        )

    def save_tables(self, folder: Path) -> None:
        """Write everything that `open` reads, except the shards."""
        for name in _TABLES:
            getattr(self, name).write_parquet(folder / f"{name}.parquet")
        (folder / "coverage.json").write_text(self.coverage.model_dump_json(), encoding="utf-8")
        (folder / "ledger.json").write_text(self.ledger.model_dump_json(), encoding="utf-8")

    def events(self, *conditions: pl.Expr, subjects: pl.Series | None = None) -> Iterator[pl.DataFrame]:
        """Yield each shard's events, however late they became known.

        This is for building cohorts and for counting. Models must use `charts`, which hides the future.
        """
        wanted = self.subjects
        if subjects is not None:
            wanted = wanted.filter(pl.col("subject_id").is_in(subjects.implode()))
        for (shard,), members in wanted.sort("shard").group_by("shard", maintain_order=True):
            yield _read(self.shards[shard], members["subject_id"], *conditions)

    def select(self, *conditions: pl.Expr, subjects: pl.Series | None = None) -> pl.DataFrame:
        """Return the events that meet the conditions in one frame. They must be few enough to fit in memory."""
        return pl.concat([pl.DataFrame(schema=EVENTS), *self.events(*conditions, subjects=subjects)])

    def is_held_icu_stay(self) -> pl.Expr:
        """Mark those of the stays that are ICU stays within another, where a source lists both as stays."""
        held = self.icu_stays.filter(pl.col("stay_id") != pl.col("icu_stay_id"))
        parts = held.select("subject_id", "start", stay_id="icu_stay_id")
        return pl.struct(parts.columns).is_in(parts.to_struct().implode())

    def subject_columns(self, names: Sequence[str]) -> pl.DataFrame:
        """Return one row per subject, with `subject_id` and each named column as text, null where it is empty.

        Beside sex, race, ethnicity, zip and site, a column must be among the study's `subject_columns` to have been
        read. Raise a StudyError, which suggests the nearest name, for one that the data lacks.
        """
        return subject_columns(names, self.subjects, self.attributes, self.coverage.subject_columns)

    def shard_tasks(self, moments: pl.DataFrame) -> list["ShardTask"]:
        """Group the moments by shard, and number them in `row`."""
        subjects = self.subjects.select("subject_id", "birth_date", "birth_known_at", "shard")
        is_not_yet_known = pl.col("birth_known_at") > pl.col("prediction_time")
        moments = (
            conform(moments, MOMENTS)
            .drop("cutoff")
            .with_row_index("row")
            .join(subjects, on="subject_id", how="left")
            .with_columns(birth_date=pl.when(is_not_yet_known).then(None).otherwise("birth_date"))
            .drop("birth_known_at")
            .with_columns(pl.col("shard").fill_null(0))  # an unknown subject has no events in any shard
        )
        tasks = []
        for (shard,), shard_moments in moments.sort("shard").group_by("shard", maintain_order=True):
            stays = self.stays.join(shard_moments, on="subject_id", how="semi")
            tasks.append(ShardTask(self.shards[shard], stays, shard_moments.drop("shard")))
        return tasks

    def charts(self, moments: pl.DataFrame, *conditions: pl.Expr) -> Iterator[Charts]:
        """Yield what each moment may see, one shard at a time. `conditions` leave out events that are not needed."""
        return (task.charts(*conditions) for task in self.shard_tasks(moments))

    def transformed(self, transform: Transform, folder: Path | None, subjects: pl.Series | None = None) -> Self:
        """Pass these subjects' events through `transform`, into new shards under `folder` or in memory."""
        return self.transformed_and_searched(lambda events: (transform(events), pl.DataFrame()), folder, subjects)[0]

    def transformed_and_searched(
        self, transform: SearchingTransform, folder: Path | None, subjects: pl.Series | None = None
    ) -> tuple[Self, pl.DataFrame]:
        """Do as `transformed` with the first frame that `transform` returns, and collect the second from each shard."""
        wanted = self.subjects["subject_id"] if subjects is None else subjects
        members = self.subjects.filter(pl.col("subject_id").is_in(wanted.implode()))
        jobs = [(number, shard, members.filter(shard=number)["subject_id"]) for number, shard in enumerate(self.shards)]

        def transform_shard(job: tuple[int, pl.LazyFrame, pl.Series]) -> tuple[pl.LazyFrame, pl.DataFrame]:
            number, shard, subject_ids = job
            events, found = transform(_read(shard, subject_ids))
            return store_shard(events, folder, number), found

        shards, found = zip(*(map_shards if folder else map)(transform_shard, jobs), strict=True)
        return replace(self, shards=shards), pl.concat(found)

    def with_shards_in(self, folder: Path) -> Self:
        return replace(self, shards=_shards_in(folder))

    @property
    def has_shared_persons(self) -> bool:
        """Whether some subjects share a `person_id`."""
        return self.subjects["person_id"].drop_nulls().is_duplicated().any()

    def only(self, subjects: pl.Series) -> Self:
        """Return the timeline of these subjects alone, without outcomes or the counts that were made over everyone."""
        is_included = pl.col("subject_id").is_in(subjects.implode())
        return replace(
            self,
            shards=tuple(shard.filter(is_included) for shard in self.shards),
            stays=self.stays.filter(is_included),
            subjects=self.subjects.filter(is_included),
            undated=self.undated.clear(),
            erased=self.erased.clear(),
            deaths=self.deaths.clear(),
            icu_stays=self.icu_stays.clear(),
            observed=self.observed.clear(),
            attributes=self.attributes.clear(),
            coverage=Coverage(),
            ledger=Ledger(),
        )

    def in_memory(self, subjects: pl.Series) -> Self:
        """Return a few subjects' timeline as one shard, which no longer needs the files of the whole one.

        It keeps their deaths and ICU stays, by which a task chooses the moments to score.
        """
        few, is_included = self.only(subjects), pl.col("subject_id").is_in(subjects.implode())
        return replace(
            few,
            shards=(store_shard(few.select(), None, 0),),
            subjects=few.subjects.with_columns(shard=0),
            deaths=self.deaths.filter(is_included),
            icu_stays=self.icu_stays.filter(is_included),
        )

    def descriptions(self) -> dict[str, str]:
        """Return each code's description, from the data's dictionaries and from any `Codebook` that was applied."""
        return dict(self.codes.iter_rows())


@dataclass(frozen=True)
class ShardTask:
    """One shard's moments, with all that another process needs to work on them."""

    events: pl.LazyFrame
    stays: pl.DataFrame
    moments: pl.DataFrame

    def charts(self, *conditions: pl.Expr) -> Charts:
        """Read the events that meet the conditions, and work out which of them each moment may see."""
        events = _read(self.events, self.moments["subject_id"].unique(), *conditions)
        return open_charts(events, self.stays, self.moments)


def _read(shard: pl.LazyFrame, subjects: pl.Series, *conditions: pl.Expr) -> pl.DataFrame:
    return shard.filter(pl.col("subject_id").is_in(subjects.implode()), *conditions).collect()
