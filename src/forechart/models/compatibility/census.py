"""Count the signals in some subjects' charts, in the same way for training data and for new data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import polars as pl
from numpy.typing import NDArray

from forechart.features.signals import SIGNAL
from forechart.models.compatibility.profile import InputProfile
from forechart.timeline import Timeline
from forechart.timeline.schema import IS_NOTE

MAX_SUBJECTS = 5000
_WAIT_SLACK = 2  # an input is only due well after its usual time, at which many subjects still lack it


class SignalCount(NamedTuple):
    """One signal of the data. Its words are the data's own, and may be about one patient."""

    key: str
    kind: str
    code: str
    unit: str | None
    result: str | None
    description: str | None
    events: int
    subjects: int
    median: float | None  # of the subjects' medians; None unless the signal is numeric


@dataclass(frozen=True)
class Census:
    """What was known of each subject by their last moment."""

    rows: pl.DataFrame  # one per subject and signal, with the `days` on which it appeared
    records: pl.DataFrame  # per subject: `hours` since the first dated event, `has_ended_stay` and `has_open_stay`
    is_sample: bool

    @classmethod
    def take(cls, timeline: Timeline, moments: pl.DataFrame) -> Self:
        """Count the charts of the moments' subjects or, if they are many, of a sample."""
        last_moments = moments.group_by("subject_id").agg(now=pl.col("prediction_time").max())
        sample = sample_of_subjects(last_moments, MAX_SUBJECTS)
        shards = timeline.subjects.join(sample, on="subject_id", how="semi")["shard"].unique().sort().to_list()
        rows = pl.concat(_count_shard(timeline.shards[shard], sample) for shard in shards or [0])

        starts = rows.group_by("subject_id").agg(start=pl.col("first_known").min())
        records = _stay_states(timeline.stays, sample).join(starts, on="subject_id", how="left")
        records = records.with_columns(hours=_hours_since_start("now").fill_null(math.inf))
        rows = rows.join(starts, on="subject_id").join(timeline.codes, on="code", how="left", suffix="_in_dictionary")
        rows = rows.with_columns(
            wait_hours=_hours_since_start("first_known").fill_null(0),
            description=pl.coalesce("description_in_dictionary", "description"),
        )
        return cls(rows, records, sample.height < last_moments.height)

    @classmethod
    def pooled(cls, parts: Sequence["Census"]) -> Self:
        """Join the censuses of different subjects."""
        rows = pl.concat([part.rows for part in parts], how="vertical_relaxed", rechunk=True)
        return cls(rows, pl.concat([part.records for part in parts], rechunk=True), is_sample=True)

    @property
    def subjects(self) -> int:
        return self.records.height

    @property
    def with_history(self) -> pl.DataFrame:
        """The records of the subjects who have some dated event."""
        return self.records.filter(pl.col("hours").is_finite())

    @cached_property
    def signals(self) -> dict[str, SignalCount]:
        """Each signal by its key, the commonest first."""
        counts = self.rows.group_by("signal").agg(
            pl.col("kind", "code", "unit", "result", "description").min(),
            pl.col("events").sum(),
            subjects=pl.col("subject_id").n_unique(),
            median=pl.col("numeric_value").median(),
        )
        ordered = counts.sort("subjects", "signal", descending=[True, False])
        return {row[0]: SignalCount(*row) for row in ordered.iter_rows()}

    def subjects_due(self, one: InputProfile) -> int:
        """Count the subjects whose record is far enough on to have an input. One who has just arrived lacks nothing."""
        hours, has_ended_stay, has_open_stay = self._record_arrays
        is_due = hours >= _WAIT_SLACK * one.wait_hours
        if one.awaits:
            is_due &= has_ended_stay
        if one.awaits == "discharge":
            is_due &= ~has_open_stay
        return int(is_due.sum())

    @cached_property
    def _record_arrays(self) -> list[NDArray[Any]]:
        """The columns that `subjects_due` needs. For one chart, polars' fixed cost would be most of its time."""
        return [self.records[name].to_numpy() for name in ("hours", "has_ended_stay", "has_open_stay")]


def sample_of_subjects(rows: pl.DataFrame, count: int) -> pl.DataFrame:
    """Return at most `count` of the rows, which are one per subject. A hash picks them, whatever their order."""
    return rows.sort(pl.col("subject_id").hash(0), "subject_id").head(count)


def _stay_states(stays: pl.DataFrame, last_moments: pl.DataFrame) -> pl.DataFrame:
    """Add whether each subject had a stay that had ended by `now`, and one that was still going on."""
    has_begun, has_ended = pl.col("start_known_at") <= pl.col("now"), (pl.col("end") <= pl.col("now")).fill_null(False)
    return (
        last_moments.join(stays, on="subject_id", how="left")
        .group_by("subject_id", "now")
        .agg(has_ended_stay=has_ended.any(), has_open_stay=(has_begun & ~has_ended).any())
    )


def _count_shard(shard: pl.LazyFrame, last_moments: pl.DataFrame) -> pl.DataFrame:
    """Return a row per subject and signal. Events are grouped first, as building each one's key would be slow."""
    is_dated, is_numeric = pl.col("time").is_not_null(), pl.col("numeric_value").is_not_null()
    result = pl.when(~IS_NOTE & ~is_numeric).then("text_value")
    # A visit that has only just begun lacks nothing, so by itself it does not make its day a day of care.
    is_arrival = (pl.col("kind") == "visit") & (pl.col("time").dt.date() == pl.col("now").dt.date())
    known = (
        shard.filter(pl.col("subject_id").is_in(last_moments["subject_id"].implode()), pl.col("kind") != "address")
        .join(last_moments.lazy(), on="subject_id")
        .filter(pl.col("known_at") <= pl.col("now"))
    )
    groups = known.group_by(
        "subject_id", "kind", "code", "unit", text_value=result, is_dated=is_dated, is_numeric=is_numeric
    ).agg(
        pl.col("time", "known_at", "description", "billed_with").min(),
        pl.col("numeric_value").median(),
        events=pl.len(),
        days=pl.col("time").filter(pl.col("kind") != "demographic", ~is_arrival).dt.date().unique(),
    )
    has_result = pl.col("signal").str.starts_with(pl.col("code") + " = ")
    return (
        groups.with_columns(SIGNAL)
        .group_by("subject_id", "signal")
        .agg(
            pl.col("kind", "code", "unit", "text_value", "description", "billed_with").min(),
            pl.col("numeric_value").median(),
            pl.col("events").sum(),
            pl.col("days").explode().drop_nulls(),
            first_known=pl.when(is_dated & (pl.col("kind") != "demographic")).then("known_at").min(),
        )
        .with_columns(result=pl.when(has_result).then("text_value"))
        .drop("text_value")
        .collect()
    )


def _hours_since_start(column: str) -> pl.Expr:
    return (pl.col(column) - pl.col("start")).dt.total_seconds() / 3600
