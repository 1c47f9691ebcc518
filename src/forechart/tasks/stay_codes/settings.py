"""The [task] section for `kind = "stay_codes"`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from forechart.codes import groups
from forechart.study.mapping import ColumnMapping
from forechart.study.section import OneOrMore, StudyPath, duration
from forechart.study.table_sections import StayType
from forechart.study.tasks import RedactableSettings

NAMED_CUTOFFS = ("before_summary", "end")
DEFAULT_TOP_CODES = 50


class StayCodesSettings(ColumnMapping, RedactableSettings):
    """Which stays are studied, when they are scored, and what their labels are."""

    COLUMNS = groups.COLUMNS

    kind: Literal["stay_codes"] = Field(
        description="Forecasts the ICD diagnoses and procedures with which each stay will be billed."
    )
    top_codes: int | Literal["all"] = Field(
        DEFAULT_TOP_CODES,
        description='How many of the training split\'s commonest labels to predict, or `"all"` for every label.',
    )
    codes: Literal["caml-50", "mihst-50"] | tuple[str, ...] | None = Field(
        None,
        description="The labels to predict, in place of the commonest. Give a list of codes, categories or groups, "
        'such as `["I50", "ICD9PCS/38.93"]`, or the name of a published list.',
    )
    level: Literal["code", "category"] = Field(
        "code", description="Whether a label is a whole code, such as I50.22, or its category, such as I50."
    )
    groups: Annotated[tuple[StudyPath, ...], OneOrMore] = Field(
        (),
        description="Tables that put codes into groups, such as CCSR or a phecode map. The groups then become the "
        "labels.",
    )
    columns: dict[str, str] = Field(
        {}, description='Your names for the columns of the `groups` tables, as in `{ code = "ICD" }`.'
    )
    icd_version: Literal[9, 10] | None = Field(
        None,
        description="The one version of ICD to study. Stays that are coded in the other version are left out and "
        "counted. A stay with both is kept if at least half of its other codes are translations. By default, both "
        "versions are studied through the General Equivalence Mappings (GEMs).",
    )
    procedure_gem: Annotated[tuple[StudyPath, ...], OneOrMore] = Field(
        (), description="The GEM files from CMS that translate procedures between ICD-9 and ICD-10."
    )
    cutoffs: tuple[str, ...] = Field(
        ("2d", "5d", "13d", "before_summary", "end"),
        min_length=1,
        description='When each stay is scored for evaluation. A cutoff is a duration, `"before_summary"` or `"end"`.',
    )
    clock: Literal["admission", "first_note"] = Field(
        "admission",
        description="Whether a cutoff that is a duration counts from the admission or from the stay's first note.",
    )
    stay_types: Annotated[tuple[StayType, ...], OneOrMore] = Field(
        ("inpatient",), description="The types of stay to study."
    )

    @field_validator("cutoffs")
    @classmethod
    def _in_time_order(cls, cutoffs: tuple[str, ...]) -> tuple[str, ...]:
        """Check the cutoffs and sort them: timed ones by their duration, then the named ones."""
        if len(set(cutoffs)) < len(cutoffs):
            raise ValueError("a cutoff is listed twice.")
        try:
            timed = sorted((cutoff for cutoff in cutoffs if cutoff not in NAMED_CUTOFFS), key=duration)
        except ValueError as error:
            raise ValueError(f"{error} The named cutoffs are 'before_summary' and 'end'.") from None
        return (*timed, *(cutoff for cutoff in NAMED_CUTOFFS if cutoff in cutoffs))

    @field_validator("top_codes", mode="before")
    @classmethod
    def _a_number_or_all(cls, given: Any) -> Any:
        if given != "all" and not (str(given).removesuffix(".0").isdigit() and float(given) >= 1):
            raise ValueError('give a whole number of at least 1, or "all".')
        return given

    @model_validator(mode="after")
    def _one_kind_of_label(self) -> Self:
        if self.codes == ():
            raise ValueError("`codes` is empty. List some, or remove it.")
        if self.codes and self.top_codes == "all":
            raise ValueError('set only one of `codes` and top_codes = "all".')
        if self.groups and self.level != "code":
            raise ValueError("set only one of `groups` and `level`.")
        if isinstance(self.codes, str) and (self.groups or self.level != "code"):
            raise ValueError(f"'{self.codes}' is a list of whole codes, so it takes no `groups` or `level`.")
        if self.columns and not self.groups:
            raise ValueError("`columns` names the columns of `groups`, which is not set.")
        if self.procedure_gem and self.icd_version:
            raise ValueError("`icd_version` keeps the stays of one version, so `procedure_gem` is not needed.")
        return self

    @classmethod
    def task_class(cls) -> type[Any]:
        from forechart.tasks.stay_codes.task import StayCodesTask

        return StayCodesTask

    def input_files(self) -> list[Path]:
        return [*super().input_files(), *self.groups, *self.procedure_gem]
