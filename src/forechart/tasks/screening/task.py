"""The screening task: who is scored, and at which moment of a day of care."""

from collections.abc import Sequence
from datetime import datetime, time
from typing import Any, Self

import polars as pl

from forechart.errors import StudyError
from forechart.reading import Conventions
from forechart.study import VISIT_BASELINE
from forechart.tasks.at_risk import AFTER_DEATH, first_reason, is_known_dead
from forechart.tasks.context import CohortContext
from forechart.tasks.moments import one_moment
from forechart.tasks.screening.cohort import build_matched_cohort
from forechart.tasks.screening.disclosure import visit_moments
from forechart.tasks.screening.rules import ScreeningRules
from forechart.tasks.screening.settings import Moment, ScreeningSettings
from forechart.tasks.screening.wording import population_in_words
from forechart.tasks.task import Task, TaskDescription
from forechart.timeline import Cohort, Timeline
from forechart.timeline.schema import MOMENTS, conform, years_between

_TIMINGS = {
    "day_end": "at the end of each day of care",
    "day_start": "at the start of each day of care, before the visit",
    "arrival": "on arrival, each day that a patient is seen",
    None: "on each day that a patient is seen",
}
_SCORES_AFTER_THE_REPORT = (
    'follow_up = "all" is the paper\'s design: days after the report are scored too, so a model may be reading '
    "the consequences of the report. These figures overstate what screening could do."
)
_LAST_MINUTE_OF_THE_DAY = time(23, 59)
_DAY_START = pl.col("prediction_time").dt.truncate("1d")


class ScreeningTask(Task, frozen=True):
    baselines = (VISIT_BASELINE,)

    rules: ScreeningRules
    moment: Moment | None  # None for a model of format 1 that lies apart from its study
    controls_per_case: int = 6
    cases_are_enrolled: bool = False
    stops_at_the_report: bool = True

    @classmethod
    def from_settings(cls, settings: ScreeningSettings, conventions: Conventions) -> Self:
        return cls(
            rules=ScreeningRules.from_settings(settings, conventions),
            moment=settings.moment,
            controls_per_case=settings.controls_per_case,
            cases_are_enrolled=settings.cases is not None,
            stops_at_the_report=settings.follow_up == "before_report",
        )

    def build_cohort(self, context: CohortContext) -> Cohort:
        return build_matched_cohort(context.settings(ScreeningSettings), context)

    def describe(self, labels: Sequence[str]) -> TaskDescription:
        condition, wording = self.rules.condition.name, self.rules.condition.wording
        when = "before it is first reported" if self.stops_at_the_report else "before and after it is reported"
        source = "enrolment" if self.cases_are_enrolled else "a diagnosis code"
        return TaskDescription(
            title="Risk screening",
            question=f"On the days that a patient is seen, can the chart tell who is at risk of {condition}, {when}?",
            outcome=f"A later report of {condition}, by {source}. {wording.controls}",
            timing=_TIMINGS[self.moment],
            unit="visits",
            population=population_in_words(self.rules.condition),
            is_sensitive=True,
            caution=f"{wording.use} {wording.danger} {wording.low_score}",
            controls_per_case=self.controls_per_case,
            warnings=() if self.stops_at_the_report else (_SCORES_AFTER_THE_REPORT,),
        )

    def serving_moments(
        self, prepared: Timeline, *, latest_only: bool, subjects: pl.Series | None = None
    ) -> pl.DataFrame:
        """Return a moment for each day of care, at the time of day that the model was trained for."""
        days = visit_moments(prepared, self.moment or "day_end", subjects).sort("subject_id", "prediction_time")
        if latest_only:
            days = days.unique("subject_id", keep="last", maintain_order=True)
        return conform(days.with_columns(cutoff=pl.lit("all")), MOMENTS)

    @property
    def scores_before_visits(self) -> bool:
        return self.moment == "day_start"

    def as_scored(self, moments: pl.DataFrame) -> pl.DataFrame:
        """Move each moment to the start of its day, if that is when the model scores."""
        return moments.with_columns(_DAY_START) if self.scores_before_visits else moments

    def live_moment(self, prepared: Timeline, subject: str, now: datetime, stay_id: str | None) -> pl.DataFrame:
        """Return today's start or arrival. If the chart shows no care yet today, the patient is arriving now."""
        if self.moment in (None, "day_start"):
            return self.as_scored(one_moment(subject, None, now))
        arrivals = visit_moments(prepared, "arrival")["prediction_time"]
        today = arrivals.filter((arrivals.dt.date() == now.date()) & (arrivals <= now))
        return one_moment(subject, None, today[0] if len(today) else now)

    def trained_moment(self, prepared: Timeline, live: pl.DataFrame) -> pl.DataFrame:
        return live

    def require_live_use(self) -> None:
        if self.moment is None:
            raise StudyError(
                "the model does not record the time of day at which it was trained to score.",
                'Serve it from inside the run folder that made it, or train it again with moment = "arrival".',
            )
        if self.moment == "day_end":
            raise StudyError(
                "the model was trained to score at the end of each day, but the service scores during a visit.",
                'Train it with moment = "arrival" under [task].',
            )

    def exclusion_reasons(self, timeline: Timeline, moments: pl.DataFrame) -> pl.Series:
        """Return why each moment is outside the population that the model was trained on, or null."""
        condition, now = self.rules.condition, pl.col("prediction_time")
        age = years_between(pl.col("birth_date"), now)
        sex = pl.when((pl.col("sex_known_at") <= now).fill_null(True)).then("sex")
        reasons = {
            AFTER_DEATH: pl.lit(is_known_dead(moments, timeline)),
            "age is unknown": age.is_null(),
            "age is outside the model's population": ~condition.is_eligible_age(age),
        }
        if condition.sexes:
            reasons["sex is unknown"] = sex.is_null()
            reasons["sex is outside the model's population"] = ~sex.is_in(condition.sexes)
        people = moments.join(timeline.subjects, on="subject_id", how="left", maintain_order="left")
        return first_reason(people, reasons)

    def is_mistimed(self, prepared: Timeline, moments: pl.DataFrame) -> pl.Series:
        if self.moment == "day_end":
            clock = moments["prediction_time"].dt.time()
            return (clock < _LAST_MINUTE_OF_THE_DAY) & (clock > time(0))  # midnight ends the day before
        if self.moment == "day_start":
            return moments.select(pl.col("prediction_time") > _DAY_START).to_series()
        if self.moment == "arrival":
            arrivals = visit_moments(prepared, "arrival", moments["subject_id"].unique()).with_columns(matches=True)
            joined = moments.join(arrivals, on=["subject_id", "prediction_time"], how="left", maintain_order="left")
            return joined["matches"].is_null()
        return super().is_mistimed(prepared, moments)

    @classmethod
    def settings_to_validate(cls, settings: Any, trained: Task, labels: Sequence[str]) -> ScreeningSettings:
        """Return the settings with the model's own moment, unless the study names one."""
        if not isinstance(trained, cls):
            raise StudyError("The study screens, and the model was trained for another task.", "Use the same kind.")
        keeps_its_own = "moment" in settings.model_fields_set or trained.moment is None
        adapted: ScreeningSettings = settings.model_copy(update={} if keeps_its_own else {"moment": trained.moment})
        return adapted
