"""A cohort: moments with their outcomes and splits, and an account of who was left out."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse

from forechart.typed_tables import COUNT, NUMBER, TEXT, Tables, table

UNKNOWN = -1
OPEN_STAY = "open_stay"  # the `cutoff` of a training moment that was drawn at random while its stay was open
# The weight in training of a moment that the task added to the study's own, whose weights add up to 1 per stay.
ADDED_MOMENT_WEIGHT = 0.1
_UNSEEN = {"subject_id": TEXT, "stay_id": TEXT, "label": TEXT}


@dataclass(frozen=True)
class FlowStep:
    """One box of the participant flow: what a rule excluded, and what remained."""

    cohort: str
    step: str
    unit: str
    excluded: int
    remaining: int


@dataclass(frozen=True)
class CohortTables(Tables):
    """What a task reports about its cohort."""

    balance: pl.DataFrame = table(
        cohort=TEXT,
        characteristic=TEXT,
        value=TEXT,
        cases_mean=NUMBER,
        cases_count=COUNT,
        candidates_count=COUNT,
        controls_mean=NUMBER,
        controls_count=COUNT,
        difference_before=NUMBER,
        difference_after=NUMBER,
    )
    age_bands: pl.DataFrame = table(cohort=TEXT, from_age=COUNT, cases=COUNT, wanted=COUNT, controls=COUNT)
    cutoffs: pl.DataFrame = table(split=TEXT, cutoff=TEXT, stays=COUNT, ended=COUNT, median_hours=NUMBER)


@dataclass(frozen=True)
class Cohort:
    """Moments to predict at, with their outcomes."""

    # subject_id, split; in a cross-validation also fold; for screening also is_case, matched_set, index_date
    subjects: pl.DataFrame
    moments: pl.DataFrame  # the moment columns, with split, group (kept whole by folds) and onset_time
    outcomes: sparse.csr_array  # moments by labels: 1, 0 or UNKNOWN
    labels: tuple[str, ...]
    cutoffs: tuple[str, ...]
    flow: tuple[FlowStep, ...] = ()
    tables: CohortTables = field(default_factory=CohortTables)
    warnings: tuple[str, ...] = ()  # for the report, so they name no file and hold no count
    descriptions: Mapping[str, str] = field(default_factory=dict)  # of the labels that are not codes of the data
    # In a study of every code, the stays' codes that are no label, since training never saw them.
    unseen: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=_UNSEEN))

    def take(self, rows: NDArray[np.integer]) -> Self:
        return replace(self, moments=self.moments[rows], outcomes=self.outcomes[rows])

    def split(self, *names: str) -> Self:
        """Return the subjects and moments of these splits, without the counts that were made over everyone."""
        part = self.take(np.flatnonzero(self.moments["split"].is_in(names).to_numpy()))
        subjects = self.subjects.filter(pl.col("split").is_in(names))
        unseen = self.unseen.join(subjects, on="subject_id", how="semi", maintain_order="left")
        return replace(part, subjects=subjects, unseen=unseen, flow=(), tables=CohortTables())

    def renamed(self, splits: Mapping[str, str]) -> Self:
        """Return the cohort with other names for some of its splits."""
        split = pl.col("split").replace(splits)
        return replace(
            self,
            subjects=self.subjects.with_columns(split),
            moments=self.moments.with_columns(split),
            tables=replace(self.tables, cutoffs=self.tables.cutoffs.with_columns(split)),
        )

    def only(self, subjects: pl.Series) -> Self:
        """Return these subjects and their moments."""
        is_kept = pl.col("subject_id").is_in(subjects.implode())
        part = self.take(np.flatnonzero(self.moments.select(is_kept).to_series().to_numpy()))
        return replace(part, subjects=self.subjects.filter(is_kept), unseen=self.unseen.filter(is_kept))

    def sample(self, moments: int, seed: int) -> Self:
        """Draw at most so many moments, uniformly, so that the outcome rate stays what it was."""
        if self.moments.height <= moments:
            return self
        return self.take(np.sort(np.random.default_rng(seed).choice(self.moments.height, moments, replace=False)))

    def outcome(self, label: int = 0) -> NDArray[np.int8]:
        column: NDArray[np.int8] = self.outcomes[:, [label]].toarray().ravel()
        return column

    def has_any_outcome(self) -> NDArray[np.bool_]:
        """Return whether each moment is positive for any label."""
        return np.asarray((self.outcomes > 0).sum(axis=1)) > 0

    def count_stays(self) -> int:
        """Count the stays that the moments name. A subject whose moments name none counts as one."""
        return self.moments.n_unique(["subject_id", "stay_id"]) if self.moments.height else 0

    def class_counts(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Count the positive and the negative moments of each label."""
        positives = np.asarray((self.outcomes > 0).sum(axis=0), dtype=np.int64)
        unknown = np.asarray((self.outcomes < 0).sum(axis=0), dtype=np.int64)
        return positives, self.moments.height - positives - unknown
