"""The [task] and [split] sections: what is predicted, when, and for whom."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from forechart.study.data import Mapped, StayType
from forechart.study.section import Name, OneOrMore, Section, StudyPath, duration

SPLITS = ("train", "tuning", "held_out")
NAMED_CUTOFFS = ("before_summary", "end")

Share = Annotated[float, Field(gt=0, lt=1)]


def _years(given: Any) -> Any:
    """Accept 2020, [2017, 2018] and "2017-2022"."""
    years: list[Any] = []
    for item in given if isinstance(given, list | tuple) else [given]:
        first, dash, last = str(item).partition("-")
        years += range(int(first), int(last) + 1) if dash and len(first) == len(last) == 4 else [item]
    return years


Years = Annotated[tuple[int, ...], BeforeValidator(_years)]


class StayCodesSettings(Section):
    kind: Literal["stay_codes"]
    top_codes: int = Field(50, ge=1)
    codes: Literal["caml-50", "mihst-50"] | tuple[str, ...] | None = None
    icd_version: Literal[9, 10] | None = None
    cutoffs: tuple[str, ...] = Field(("2d", "5d", "13d", "before_summary", "end"), min_length=1)
    clock: Literal["admission", "first_note"] = "admission"
    stay_types: Annotated[tuple[StayType, ...], OneOrMore] = ("inpatient",)

    @field_validator("cutoffs")
    @classmethod
    def _in_time_order(cls, cutoffs: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(cutoffs)) < len(cutoffs):
            raise ValueError("a cutoff is listed twice.")
        try:
            timed = sorted((cutoff for cutoff in cutoffs if cutoff not in NAMED_CUTOFFS), key=duration)
        except ValueError as error:
            raise ValueError(f"{error} The named cutoffs are 'before_summary' and 'end'.") from None
        return (*timed, *(cutoff for cutoff in NAMED_CUTOFFS if cutoff in cutoffs))


class Labels(Mapped):
    COLUMNS = ("subject_id", "prediction_time", "boolean_value", "label", "cutoff", "stay_id", "onset_time")

    kind: Literal["labels"]
    path: StudyPath


class CaseSource(Mapped):
    """Who counts as a case: the subjects of an enrolment table or, with no table, those with a case code."""

    COLUMNS = ("subject_id", "report_date")

    cases: StudyPath | None = None
    years: Years = ()
    exclude_years: Years = ()
    sites: Annotated[tuple[str, ...], OneOrMore] = ()


class AreaTable(Section):
    path: StudyPath
    zip_column: str
    value_column: str


class Screening(CaseSource):
    kind: Literal["screening"]
    condition: str = "ipv"
    controls_per_case: int = Field(6, ge=1, le=50)
    candidates_per_case: int | None = Field(None, ge=1)
    moment: Literal["day_end", "arrival"] = "day_end"
    follow_up: Literal["before_report", "all"] = "before_report"
    min_age: int | None = Field(None, ge=0)
    max_age: int | None = Field(None, ge=0)
    sexes: Annotated[tuple[Literal["female", "male", "other"], ...], OneOrMore] | None = None
    leave_out_notes: tuple[str, ...] | None = None
    holidays: str = "US"
    areas: dict[str, AreaTable] = {}
    use_undated_zip: bool = False
    validation: dict[Name, CaseSource] = {}

    @field_validator("condition")
    @classmethod
    def _beside_the_study(cls, condition: str, info: ValidationInfo) -> str:
        folder = (info.context or {}).get("folder", Path())
        return str((folder / condition).resolve()) if condition.endswith(".toml") else condition

    @model_validator(mode="after")
    def _distinct_cohort_names(self) -> Self:
        if taken := set(self.validation) & {*SPLITS, "development", "validation"}:
            raise ValueError(f"'{taken.pop()}' names a split. Give the validation cohort another name.")
        return self


Task = Annotated[StayCodesSettings | Labels | Screening, Field(discriminator="kind")]


class Split(Mapped):
    COLUMNS = ("subject_id", "stay_id", "split")

    path: StudyPath | None = None
    held_out: Share = 0.2
    tuning: Share = 0.15


class Evaluation(Section):
    resamples: int = Field(1000, ge=0, le=10_000)
    sensitivity: Share | None = None
    alerts_per_1000: float | None = Field(None, gt=0, lt=1000)
    prevalence: Share | None = None

    @model_validator(mode="after")
    def _one_threshold_rule(self) -> Self:
        if self.sensitivity and self.alerts_per_1000:
            raise ValueError("set sensitivity or alerts_per_1000, not both.")
        return self


class Report(Section):
    title: str | None = None
    suppress_up_to: int = Field(10, ge=0)
