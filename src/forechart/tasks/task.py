"""The interface of a task. Nothing outside this package asks which kind a task is."""

import math
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, Self

import polars as pl
from pydantic import BaseModel

from forechart.errors import StudyError
from forechart.reading import Conventions
from forechart.registry import TASKS
from forechart.study.tasks import TaskSettings
from forechart.tasks.at_risk import AFTER_DEATH, first_reason, is_known_dead
from forechart.tasks.context import CohortContext
from forechart.tasks.moments import event_moments, hours_in_stay, latest_moments, name_current_stays, one_moment
from forechart.tasks.redaction.rules import Redaction
from forechart.tasks.schedule import Schedule
from forechart.timeline import Cohort, Timeline

# The hours of the stay at which a model was trained are stated without their extremes, which few subjects have.
_TIMING_QUANTILE = 0.01
TIMING_SLACK = 0.25  # a moment this much earlier or later still counts as like those of training


@dataclass(frozen=True)
class TaskDescription:
    """The words that pages use for a task."""

    title: str
    question: str
    outcome: str
    timing: str  # ends the sentence "The model was trained to score ..."
    unit: str = "predictions"  # what a clinic would call its moments, as in "per 1,000 visits"
    population: str = ""  # who is eligible, in sentences
    cutoffs: str = ""  # what the names of its cutoffs mean, in sentences
    is_sensitive: bool = False  # whether a score could endanger the patient if the wrong person saw it
    caution: str = ""  # what pages then say beside a score
    controls_per_case: int | None = None  # set where cases and controls were sampled, so that rates are not real
    warnings: tuple[str, ...] = ()


class Task(BaseModel, ABC, frozen=True):
    """What is predicted, for whom and when.

    The fields are saved with each model, so they hold no path and nothing about any subject. A new task must give
    `build_cohort` and `describe`. The other methods' defaults suit one whose moments may fall at any time.
    """

    baselines: ClassVar[tuple[str, ...]] = ()  # beside the label frequency, which every task has
    labels_are_billing_codes: ClassVar[bool] = False
    moments_are_given: ClassVar[bool] = False  # by the user, whose choice of them may depend on the outcome
    abstains_in_stays: ClassVar[bool] = False  # whether something that happens during a stay can end its scoring

    rules: Redaction | None = None
    stay_types: list[str] = []  # of the stays that the training moments named, if they named theirs
    hours_in_stay: tuple[int, int] | None = None  # the range in which those moments lay
    schedule: Schedule = Schedule()  # that they followed, if any

    @classmethod
    def from_settings(cls, settings: Any, conventions: Conventions) -> Self:
        """Make the task from its section of the study, and freeze whatever its files say."""
        return cls(rules=cls.redaction_of(settings))

    @staticmethod
    def redaction_of(settings: Any) -> Redaction | None:
        redact = getattr(settings, "redact", None)
        return Redaction.of_condition(redact) if redact else None

    @abstractmethod
    def build_cohort(self, context: CohortContext) -> Cohort:
        """Choose the subjects, their splits, and the moments at which models are evaluated."""

    @abstractmethod
    def describe(self, labels: Sequence[str]) -> TaskDescription:
        """Put the task into words."""

    def name_label(self, label: str) -> str:
        """Return the words by which the patient page shows a label that has no description."""
        return label

    def with_names(self, descriptions: Mapping[str, str]) -> Self:
        """Return the task with the data's own names for the codes that `describe` mentions."""
        return self

    def prepare(self, timeline: Timeline, folder: Path | None = None, subjects: pl.Series | None = None) -> Timeline:
        """Return the timeline as models may read it. New shards go in `folder`, or else in memory."""
        return self.rules.apply(timeline, folder, subjects) if self.rules else timeline

    def training_moments(self, cohort: Cohort, timeline: Timeline, seed: int, *, at_events: bool) -> Cohort:
        """Return moments of the cohort's subjects to train and calibrate on, like those that are met in use.

        `at_events` is for a model whose score changes only when an event arrives, and not as time passes.
        """
        return cohort

    def course_moments(self, cohort: Cohort, timeline: Timeline, seed: int) -> Cohort | None:
        """Return moments for the figure of performance over the course of a stay, if the task has one."""
        return None

    def trained_on(self, train: Cohort, timeline: Timeline) -> Self:
        """Return the task with a record of the stays, and the times within them, that its training moments had."""
        task = self
        if self.moments_are_given:
            task = self.model_copy(update={"schedule": Schedule.of(train.moments, timeline.stays)})
        named = train.moments.join(timeline.stays, on=["subject_id", "stay_id"])
        if named.is_empty() or train.moments["stay_id"].has_nulls():
            return task
        hours = hours_in_stay(named, timeline.stays).to_frame("hours")
        earliest, latest = hours.select(
            earliest=pl.col("hours").quantile(_TIMING_QUANTILE), latest=pl.col("hours").quantile(1 - _TIMING_QUANTILE)
        ).row(0)
        stay_types = named["stay_type"].unique().sort().to_list()
        return task.model_copy(
            update={"stay_types": stay_types, "hours_in_stay": (math.floor(earliest), math.ceil(latest))}
        )

    def serving_moments(
        self, prepared: Timeline, *, latest_only: bool, subjects: pl.Series | None = None
    ) -> pl.DataFrame:
        """Return the moments to score when the user gives none: all of them, or each subject's latest."""
        choose = latest_moments if latest_only else event_moments
        return choose(prepared, self.stays_of(prepared), subjects, while_alive=not self.scores_after_death)

    def with_stays_named(self, moments: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
        """Give the user's moments their current stay, if the training moments named theirs."""
        stays = self.stays_of(timeline)
        if stays is None:
            return moments
        return name_current_stays(moments, stays, even_if_closed=self.labels_are_billing_codes)

    @property
    def scores_before_visits(self) -> bool:
        """Whether its moments precede a visit, so that a new patient's chart is empty."""
        return False

    @property
    def scores_after_death(self) -> bool:
        """Whether a patient who has died still gets a score. Their stay is coded like any other."""
        return self.labels_are_billing_codes

    @property
    def outcome_recurs(self) -> bool:
        """Whether a subject's outcome in one stay is on the chart in their next."""
        return False

    @property
    def scores_icu_stays(self) -> bool:
        """Whether its moments count from admission to the ICU."""
        return False

    def as_scored(self, moments: pl.DataFrame) -> pl.DataFrame:
        """Return the user's moments with the times at which they are scored. Those are never later."""
        return moments

    def live_moment(self, prepared: Timeline, subject: str, now: datetime, stay_id: str | None) -> pl.DataFrame | None:
        """Return the moment of a call to the service, or None if the subject has no current stay."""
        stays = self.stays_of(prepared)
        if stays is None:
            return one_moment(subject, None, now)
        current = stays.filter(pl.col("start_known_at") <= now, pl.col("end").is_null() | (pl.col("closed_at") >= now))
        named = current.filter(pl.col("stay_id").eq_missing(stay_id))
        candidates = named if named.height else current
        return one_moment(subject, candidates["stay_id"][-1], now) if candidates.height else None

    def usual_moment(self, hours: float, *, at_discharge: bool) -> tuple[float, bool]:
        """Return the hour of a stay, and whether it ends then, of a moment like those of training and near this one."""
        earliest, latest = self.hours_in_stay or (hours, hours)
        return min(max(hours, earliest), latest), self.labels_are_billing_codes

    def trained_moment(self, prepared: Timeline, live: pl.DataFrame) -> pl.DataFrame | None:
        """Return the moment to score for a `live` one: itself, or the latest before it that is like those of training.

        It is None if the stay has had no such moment, or none that still holds.
        """
        if self.schedule.hours:
            return self.schedule.latest_moment(live, prepared.stays)
        return None if self.hours_in_stay and self.is_mistimed(prepared, live).item() else live

    @property
    def scores_as_stays_begin(self) -> bool:
        """Whether the start of a stay is like the moments of training."""
        earliest = self.schedule.hours or self.hours_in_stay or (0,)
        return earliest[0] <= 0

    def require_readable(self, timeline: Timeline) -> None:
        """Raise a StudyError if the moments to score cannot be chosen from this data as it was read."""

    def require_live_use(self) -> None:
        """Raise a StudyError if a model of this task cannot be scored while the patient is there."""
        if self.schedule.is_discharge:
            raise StudyError(
                "the model was trained on labels at discharge, but the service scores during a stay.",
                'Train it with kind = "outcome" and at = "discharge", or on labels at earlier times.',
            )

    @property
    def excluding_codes(self) -> list[str]:
        """The codes of the events that `exclusion_reasons` looks for, whether or not the model reads them."""
        return []

    def exclusion_reasons(self, timeline: Timeline, moments: pl.DataFrame) -> pl.Series:
        """Return why each moment gets no score, or null where it gets one."""
        if self.scores_after_death or timeline.deaths.is_empty():
            return pl.repeat(None, moments.height, dtype=pl.String, eager=True)
        return first_reason(moments, {AFTER_DEATH: pl.lit(is_known_dead(moments, timeline))})

    def is_mistimed(self, prepared: Timeline, moments: pl.DataFrame) -> pl.Series:
        """Return whether each moment is of a kind that the model was not trained to score."""
        if self.hours_in_stay is None:
            return pl.repeat(False, moments.height, eager=True)
        earliest, latest = self.hours_in_stay
        slack = [max(1, abs(hours) * TIMING_SLACK) for hours in self.hours_in_stay]
        return ~hours_in_stay(moments, prepared.stays).is_between(earliest - slack[0], latest + slack[1]).fill_null(
            False
        )

    @classmethod
    def settings_to_validate(cls, settings: Any, trained: "Task", labels: Sequence[str]) -> TaskSettings:
        """Return these settings as they must be to validate a model of the task `trained`, or raise a StudyError."""
        if trained.describe(labels).controls_per_case:
            raise StudyError("The model screens matched cases and controls.", 'Validate it with kind = "screening".')
        unchanged: TaskSettings = settings
        return unchanged

    def for_validating(self, trained: "Task", labels: Sequence[str]) -> Self:
        """Return the task with what it must take over from that of a trained model, which has these labels."""
        return self.model_copy(update={"rules": trained.rules})

    def stays_of(self, timeline: Timeline) -> pl.DataFrame | None:
        """Return the stays that moments name, or None if the training moments named none."""
        return timeline.stays.filter(pl.col("stay_type").is_in(self.stay_types)) if self.stay_types else None


def task_class(kind: str) -> type[Task]:
    cls: type[Task] = pkgutil.resolve_name(TASKS[kind]).task_class()
    return cls
