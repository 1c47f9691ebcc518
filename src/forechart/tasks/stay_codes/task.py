"""The `stay_codes` task as a model's folder holds it."""

from collections.abc import Sequence
from typing import Any, Self

import polars as pl
from pydantic import Field

from forechart.codes.gems import read_procedure_gem
from forechart.codes.groups import read_groups
from forechart.errors import StudyError
from forechart.reading import Conventions
from forechart.tasks.context import CohortContext
from forechart.tasks.moments import duration_in_words, require_classified
from forechart.tasks.stay_codes.cohort import CodedCohort, build_cohort
from forechart.tasks.stay_codes.moments import course_moments, training_moments
from forechart.tasks.stay_codes.scheme import LabelScheme
from forechart.tasks.stay_codes.settings import DEFAULT_TOP_CODES, StayCodesSettings
from forechart.tasks.task import Task, TaskDescription
from forechart.timeline import Cohort, Timeline
from forechart.timeline.schema import STAY_KEY

_NAMED_CUTOFFS = {
    "before_summary": "is just before the discharge summary",
    "end": "is when the stay's chart is complete",
}


def _cutoffs_in_words(cutoffs: Sequence[str]) -> str:
    """Say what the names of the cutoffs mean, by the first timed one and each named one."""
    timed = [cutoff for cutoff in cutoffs if cutoff not in _NAMED_CUTOFFS][:1]
    meanings = [f"{cutoff} is {duration_in_words(cutoff)} into the stay" for cutoff in timed]
    meanings += [f"{cutoff} {meaning}" for cutoff, meaning in _NAMED_CUTOFFS.items() if cutoff in cutoffs]
    return f"A cutoff is the time of a forecast: {'; '.join(meanings)}."


class StayCodesTask(Task, frozen=True):
    """Predicts a stay's ICD codes from what its chart shows at any time in the stay."""

    labels_are_billing_codes = True

    cutoffs: list[str] = []  # empty for a model of format 1, which was not trained on open stays
    scheme: LabelScheme = Field(LabelScheme(), repr=False)
    trained_labels: list[str] = []  # those of the model that is being validated

    @classmethod
    def from_settings(cls, settings: StayCodesSettings, conventions: Conventions) -> Self:
        scheme = LabelScheme(
            level=settings.level,
            groups=read_groups(settings.groups, settings.columns, conventions) if settings.groups else None,
            procedure_gem=list(
                dict.fromkeys(row for path in settings.procedure_gem for row in read_procedure_gem(path))
            ),
        )
        task = super().from_settings(settings, conventions)
        return task.model_copy(update={"cutoffs": list(settings.cutoffs), "scheme": scheme})

    def for_validating(self, trained: Task, labels: Sequence[str]) -> Self:
        """Return the task with the trained model's labels and scheme. The study may add a procedure GEM."""
        scheme = trained.scheme if isinstance(trained, StayCodesTask) else LabelScheme()
        scheme = scheme.model_copy(update={"procedure_gem": scheme.procedure_gem or self.scheme.procedure_gem})
        task = super().for_validating(trained, labels)
        return task.model_copy(update={"scheme": scheme, "trained_labels": list(labels)})

    def build_cohort(self, context: CohortContext) -> Cohort:
        return build_cohort(context, self.scheme, self.trained_labels)

    def describe(self, labels: Sequence[str]) -> TaskDescription:
        things, outcome = "diagnosis and procedure codes", "The ICD codes"
        if not all(label.startswith("ICD") for label in labels):
            things, outcome = "groups of ICD codes", "The groups of the ICD codes"
        elif self.scheme.level == "category":
            things, outcome = "categories of ICD codes", "The categories of the ICD codes"
        return TaskDescription(
            title="Forecast of stay codes",
            question=(
                f"Which of {len(labels):,} {things} will a stay be given, "
                "judging only by what the chart showed at each cutoff?"
            ),
            outcome=(
                f"{outcome} billed for each stay ({len(labels):,} labels), at the cutoffs {', '.join(self.cutoffs)}."
            ),
            unit="stays",
            cutoffs=_cutoffs_in_words(self.cutoffs),
            timing="at any time in a stay" if self.cutoffs else "at its study's cutoffs only",
        )

    def trained_on(self, train: Cohort, timeline: Timeline) -> Self:
        scheme = train.scheme if isinstance(train, CodedCohort) else self.scheme
        task = super().trained_on(train, timeline)
        return task.model_copy(update={"scheme": scheme, "hours_in_stay": None})  # any hour will do

    def training_moments(self, cohort: Cohort, timeline: Timeline, seed: int, *, at_events: bool) -> Cohort:
        return training_moments(cohort, timeline, seed, at_events=at_events)

    def course_moments(self, cohort: Cohort, timeline: Timeline, seed: int) -> Cohort:
        return course_moments(cohort, timeline, seed)

    def require_readable(self, timeline: Timeline) -> None:
        require_classified(timeline)

    def is_mistimed(self, prepared: Timeline, moments: pl.DataFrame) -> pl.Series:
        """Flag the moments that the model was not trained for. For a model of format 1, those are in open stays."""
        if self.cutoffs:
            return super().is_mistimed(prepared, moments)
        stays = moments.join(prepared.stays, on=STAY_KEY, how="left", maintain_order="left")
        return (stays["prediction_time"] < stays["end"]).fill_null(True)

    @classmethod
    def settings_to_validate(cls, settings: Any, trained: Task, labels: Sequence[str]) -> StayCodesSettings:
        """Return the settings with the trained model's labels as their codes."""
        super().settings_to_validate(settings, trained, labels)
        if not isinstance(trained, StayCodesTask) and not all(label.startswith("ICD") for label in labels):
            raise StudyError("The model does not predict ICD codes.", 'Validate it with kind = "labels".')
        of_the_model = {"codes": tuple(labels), "top_codes": DEFAULT_TOP_CODES, "groups": (), "columns": {}}
        adapted: StayCodesSettings = settings.model_copy(update=of_the_model)
        return adapted
