"""The sample that the leak checks look at: one moment per subject, and what that moment's chart shows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from forechart.results.leaks.finding import Classes, Flags
from forechart.results.leaks.phrases import Phrases
from forechart.tasks.moments import name_current_stays
from forechart.tasks.splits import persons_of
from forechart.timeline import Cohort, Timeline
from forechart.timeline.schema import IS_NOTE, STAY_KEY

DERIVED_KINDS = ("group", "site")  # made from other events by a task, so they follow the illness
_MAX_SUBJECTS_PER_CLASS = 4000
_MAX_STRAY_RETURNS = 0.05  # as a fraction of the subjects with the outcome


@dataclass(frozen=True)
class Sample:
    """A cohort with one moment per subject, so that its rows are independent."""

    timeline: Timeline  # as models may read it
    cohort: Cohort

    @classmethod
    def of_last_moments(cls, timeline: Timeline, cohort: Cohort, seed: int) -> Self:
        """Take each person's last moment with an outcome, or else their last. It shows the most of the chart."""
        moments = cohort.moments.with_row_index("row").with_columns(has_outcome=cohort.has_any_outcome())
        moments = moments.with_columns(person=persons_of(moments, timeline.subjects))
        last = moments.sort("has_outcome", "prediction_time", "row").unique("person", keep="last")
        return cls(timeline, cohort.take(_capped(last, seed)))

    @property
    def size(self) -> int:
        return self.cohort.moments.height

    def classes(self, label: int, names: tuple[str, str]) -> Classes:
        outcome = self.cohort.outcome(label)
        return Classes(outcome == 1, outcome == 0, names)

    def flags(self, rows: pl.Series) -> Flags:
        """Return whether each row of the sample is among these."""
        flags = np.zeros(self.size, bool)
        flags[rows.to_numpy()] = True
        return flags

    def events(self, *conditions: pl.Expr, rows: Flags | None = None) -> Iterator[pl.DataFrame]:
        """Yield the events that the moments may see, one shard at a time, each with its moment's `row`."""
        numbers = np.arange(self.size) if rows is None else np.flatnonzero(rows)
        for charts in self.timeline.charts(self.cohort.moments[numbers], *conditions):
            ranges = charts.moments.select("row", event=pl.int_ranges("first", "stop")).explode("event").drop_nulls()
            yield charts.events[ranges["event"]].with_columns(row=numbers[ranges["row"].to_numpy()])

    @cached_property
    def codes(self) -> pl.DataFrame:
        """Each row's codes by table and unit, with the `first` and `last` time of each, and whether any `has_clock`."""
        time = pl.col("time")
        return pl.concat(
            events.group_by("row", "table", "kind", "code", "unit").agg(
                first=time.min(),
                last=time.max(),
                has_clock=(time.dt.time() != pl.time(0)).any(),
                results=pl.col("text_value").filter(~IS_NOTE).drop_nulls().unique(),
            )
            for events in self.events()
        )

    @cached_property
    def phrases(self) -> Phrases:
        return Phrases.of(self.events(IS_NOTE), self.size)


def first_moments(cohort: Cohort, label: int, seed: int) -> pl.DataFrame:
    """Return the first moment of one stay per subject, with whether the stay ever `has_outcome`.

    Later moments are left out, since in a table with one every hour their times follow the outcome by design.
    """
    moments = cohort.moments.with_columns(outcome=cohort.outcome(label)).filter(pl.col("outcome") >= 0)
    stays = moments.group_by(STAY_KEY).agg(pl.col("prediction_time").min(), has_outcome=pl.col("outcome").max() == 1)
    shuffled = stays.sort(STAY_KEY).sample(fraction=1, shuffle=True, seed=seed)
    return shuffled.unique("subject_id", keep="first", maintain_order=True)


def first_stays(cohort: Cohort, stays: pl.DataFrame) -> Cohort:
    """Keep each subject's first stay, and leave out those whose outcome comes only in a later one.

    A later stay follows earlier outcomes and a longer history, so it differs by class in a sound extract too.
    """
    stay, has_outcome = pl.col("stay_id"), pl.col("has_outcome")
    is_first = stay.eq_missing(stay.sort_by("prediction_time", "stay_id").first())
    is_kept = is_first & ((has_outcome & is_first).any() | ~has_outcome.any())
    kept = _with_stays_and_outcomes(cohort, stays).select(is_kept.over("subject_id")).to_series()
    return cohort.take(np.flatnonzero(kept.to_numpy()))


def outcomes_vary_by_stay(cohort: Cohort, stays: pl.DataFrame) -> bool:
    """Return whether subjects with the outcome often go on to a stay without it, unlike after a death or a diagnosis.

    Those who come often are then more likely to have had it at some time, whatever it is.
    """
    has_outcome = pl.col("has_outcome")
    moments = _with_stays_and_outcomes(cohort, stays)
    by_stay = moments.group_by(STAY_KEY).agg(pl.col("prediction_time").min(), has_outcome.any()).sort("prediction_time")
    subjects = by_stay.group_by("subject_id").agg(
        has_outcome.any(), returns=(has_outcome.cum_max() & ~has_outcome).any()
    )
    return bool(subjects.select(pl.col("returns").sum() > _MAX_STRAY_RETURNS * has_outcome.sum()).item())


def _with_stays_and_outcomes(cohort: Cohort, stays: pl.DataFrame) -> pl.DataFrame:
    """Return the moments with whether each `has_outcome`. A moment that names no stay gets the latest one."""
    moments = name_current_stays(cohort.moments, stays, even_if_closed=True)
    return moments.with_columns(has_outcome=cohort.has_any_outcome())


def _capped(moments: pl.DataFrame, seed: int) -> np.ndarray:
    """Return the rows of a random sample of bounded size from each class."""
    shuffled = moments.sort("row").sample(fraction=1, shuffle=True, seed=seed)
    return shuffled.group_by("has_outcome").head(_MAX_SUBJECTS_PER_CLASS)["row"].sort().to_numpy()
