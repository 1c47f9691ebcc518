"""The settings of `kind = "screening"`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from forechart.study.mapping import ColumnMapping
from forechart.study.section import Name, OneOrMore, Section, StudyPath
from forechart.study.sql import Place, Sql
from forechart.study.tasks import SPLITS, ConditionName, TaskSettings
from forechart.tasks.redaction.condition import Condition, load_condition

Moment = Literal["day_end", "arrival", "day_start"]


def _years(given: Any) -> Any:
    """Accept 2020, [2017, 2018] and "2017-2022"."""
    years: list[Any] = []
    for item in given if isinstance(given, list | tuple) else [given]:
        first, dash, last = str(item).partition("-")
        years += range(int(first), int(last) + 1) if dash and len(first) == len(last) == 4 else [item]
    return years


Years = Annotated[tuple[int, ...], BeforeValidator(_years)]


class CaseSource(ColumnMapping):
    """Who counts as a case: the subjects of an enrolment table or, with no table, those with a case code."""

    COLUMNS = ("subject_id", "report_date")

    cases: Place | None = None
    years: Years = ()
    exclude_years: Years = ()
    sites: Annotated[tuple[str, ...], OneOrMore] = ()


class AreaTable(Section):
    path: StudyPath
    zip_column: str
    value_column: str


class ScreeningSettings(CaseSource, TaskSettings):
    kind: Literal["screening"]
    condition: ConditionName = "ipv"
    controls_per_case: int = Field(6, ge=1, le=50)
    candidates_per_case: int | None = Field(None, ge=1)
    match_on: Annotated[tuple[str, ...], OneOrMore] = ()
    moment: Moment = "day_end"
    follow_up: Literal["before_report", "all"] = "before_report"
    min_age: int | None = Field(None, ge=0)
    max_age: int | None = Field(None, ge=0)
    sexes: Annotated[tuple[Literal["female", "male", "other"], ...], OneOrMore] | None = None
    leave_out_notes: tuple[str, ...] | None = None
    holidays: str = "US"
    areas: dict[str, AreaTable] = {}
    use_undated_zip: bool = False
    validation: dict[Name, CaseSource] = {}

    @model_validator(mode="after")
    def _distinct_cohort_names(self) -> Self:
        if taken := set(self.validation) & {*SPLITS, "development", "validation"}:
            raise ValueError(f"'{taken.pop()}' names a split. Give the validation cohort another name.")
        return self

    @classmethod
    def task_class(cls) -> type[Any]:
        from forechart.tasks.screening.task import ScreeningTask  # its solvers are slow to import

        return ScreeningTask

    def input_files(self) -> list[Path]:
        enrolments = [source.cases for source in (self, *self.validation.values()) if isinstance(source.cases, Path)]
        return [*enrolments, *(area.path for area in self.areas.values()), Path(self.condition)]

    def sql_tables(self) -> list[Sql]:
        return [source.cases for source in (self, *self.validation.values()) if isinstance(source.cases, Sql)]

    def subject_columns(self) -> tuple[str, ...]:
        return self.match_on

    @property
    def redacts(self) -> bool:
        return True

    def load_condition(self) -> Condition:
        """Load the condition, with this study's own eligibility and note types in place of the file's."""
        condition = load_condition(self.condition)
        overrides = self.model_dump(include={"min_age", "max_age", "sexes"}, exclude_none=True)
        if self.leave_out_notes is not None:
            overrides["notes"] = condition.notes.model_copy(update={"leave_out": self.leave_out_notes})
        return condition.model_copy(update=overrides)
