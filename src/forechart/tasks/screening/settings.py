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

    cases: Place | None = Field(
        None,
        description="The enrolment table, with the columns `subject_id` and `report_date`. By default, the cases are "
        "the subjects who have one of the condition's case codes and are in no enrolment table.",
    )
    columns: dict[str, str] = Field(
        {}, description='Your names for the columns of `cases`, as in `{ subject_id = "MRN" }`.'
    )
    years: Years = Field(
        (),
        description='The years in which a case\'s report must fall, such as `[2023]` or `"2017-2022"`. By default, '
        "every year counts.",
    )
    exclude_years: Years = Field((), description="The years whose reports are left out, written as for `years`.")
    sites: Annotated[tuple[str, ...], OneOrMore] = Field(
        (),
        description="The sites to study, as values of the subjects' `site` column. By default, every site is studied.",
    )


class AreaTable(Section):
    path: StudyPath = Field(description="The file that gives a value for each ZIP code.")
    zip_column: str = Field(description="The name of the column that holds the ZIP codes.")
    value_column: str = Field(description="The name of the column that holds the values.")


class ScreeningSettings(CaseSource, TaskSettings):
    kind: Literal["screening"] = Field(
        description="Screens for a condition, by comparing its cases with matched controls on each day that they are "
        "seen."
    )
    condition: ConditionName = Field(
        "ipv", description='The condition to screen for: `"ipv"`, or the path of your own condition file.'
    )
    controls_per_case: int = Field(6, ge=1, le=50, description="The number of controls that are matched to each case.")
    candidates_per_case: int | None = Field(
        None,
        ge=1,
        description="Controls are matched from a random pool of this many candidates per case. By default, they are "
        "matched from all candidates, which gives the best balance.",
    )
    match_on: Annotated[tuple[str, ...], OneOrMore] = Field(
        (),
        description="Further columns of the subjects table to match on, in addition to age, race, ethnicity and sex.",
    )
    moment: Moment = Field(
        "day_end",
        description='When each day of care is scored. Choose `"day_start"` for a nightly list, `"arrival"` for the '
        'service, or `"day_end"` for the paper\'s design. The model records its moment, and scores new data at the '
        "same moment.",
    )
    follow_up: Literal["before_report", "all"] = Field(
        "before_report",
        description='Which days of a case are scored. With `"before_report"`, only the days before the first sign of '
        'the condition are scored. With `"all"`, every day is scored, as in the paper; a model can then learn from '
        "the care that follows a disclosure, and the report warns of it.",
    )
    min_age: int | None = Field(
        None, ge=0, description="The youngest eligible age, in years. By default, the condition file decides."
    )
    max_age: int | None = Field(
        None, ge=0, description="The oldest eligible age, in years. By default, the condition file decides."
    )
    sexes: Annotated[tuple[Literal["female", "male", "other"], ...], OneOrMore] | None = Field(
        None, description="The eligible sexes. By default, the condition file decides."
    )
    leave_out_notes: tuple[str, ...] | None = Field(
        None,
        description="The note types that are hidden from the models. This list replaces `leave_out` in the condition "
        "file.",
    )
    holidays: str = Field(
        "US",
        description="The calendar by which imaging on holidays is counted. Give a country, or a country and a region "
        'such as `"US-MA"`.',
    )
    areas: dict[str, AreaTable] = Field(
        {},
        description="Features that are looked up by ZIP code, such as a deprivation index, each in a "
        "`[task.areas.NAME]` section.",
    )
    use_undated_zip: bool = Field(
        False,
        description="Whether a ZIP code with no date is used for those features. An undated ZIP code may be a later "
        "address, such as a shelter, and so may give the outcome away.",
    )
    validation: dict[Name, CaseSource] = Field(
        {}, description="Further cohorts on which the models are evaluated, each in a `[task.validation.NAME]` section."
    )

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
