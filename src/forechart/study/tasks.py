"""What the [task] sections share, and the [split], [leaks], [evaluation] and [report] sections."""

from datetime import date
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from forechart.study.mapping import ColumnMapping
from forechart.study.section import OneOrMore, Section, StudyPath
from forechart.study.sql import Sql

SPLITS = ("train", "tuning", "held_out")

_HELD_OUT_FRACTION = 0.2

Fraction = Annotated[float, Field(gt=0, lt=1)]
SiteName = Annotated[str, Field(coerce_numbers_to_str=True)]


def _condition_beside_the_study(condition: str, info: ValidationInfo) -> str:
    folder = (info.context or {}).get("folder", Path())
    return str((folder / condition).resolve()) if condition.endswith(".toml") else condition


# The name of a bundled condition, or the path of the user's own file.
ConditionName = Annotated[str, AfterValidator(_condition_beside_the_study)]


class TaskSettings(Section):
    """The base of every kind of [task] section."""

    kind: str

    @classmethod
    def task_class(cls) -> type[Any]:
        """Return the `Task` that these settings describe."""
        raise TypeError(f"{cls.__name__} belongs to no task.")

    def input_files(self) -> list[Path]:
        """List the files that the task reads, so that a change to one builds the cohort again."""
        return []

    def sql_tables(self) -> list[Sql]:
        """List the tables that the task reads through SQL."""
        return []

    def subject_columns(self) -> tuple[str, ...]:
        """Name the columns of the subjects that the task uses."""
        return ()

    @property
    def redacts(self) -> bool:
        """Whether the task removes text from notes."""
        return False


class RedactableSettings(TaskSettings):
    """The settings of a task that may hide a condition's codes and disclosures from its models."""

    redact: ConditionName | None = None

    def input_files(self) -> list[Path]:
        return [Path(self.redact)] if self.redact else []

    @property
    def redacts(self) -> bool:
        return self.redact is not None


class Split(ColumnMapping):
    """The [split] section: who is held out."""

    COLUMNS = ("subject_id", "stay_id", "split")

    path: StudyPath | None = None
    folds: int | None = Field(None, ge=2, le=20)
    held_out_after: date | None = None
    held_out_sites: Annotated[tuple[SiteName, ...], OneOrMore] | None = Field(None, min_length=1)
    held_out: Fraction = _HELD_OUT_FRACTION
    tuning: Fraction = 0.15

    @field_validator("held_out_after", mode="before")
    @classmethod
    def _refuse_a_number(cls, given: Any) -> Any:
        if isinstance(given, int | float) or (isinstance(given, str) and given.isdigit()):
            raise ValueError("write a whole date, as in held_out_after = 2021-01-01.")
        return given

    @model_validator(mode="after")
    def _one_design(self) -> Self:
        keys = [key for key in ("path", "folds", "held_out_after", "held_out_sites") if getattr(self, key)]
        if self.held_out != _HELD_OUT_FRACTION:
            keys.append("held_out")
        if len(keys) > 1 and keys != ["path", "held_out"]:
            raise ValueError(f"`{keys[0]}` and `{keys[1]}` each say who is held out. Keep one.")
        return self

    @property
    def has_own_design(self) -> bool:
        """Whether it splits by fold, date or site, and so sets aside any splits that come with the data."""
        return bool(self.folds or self.held_out_after or self.held_out_sites)


class Leaks(Section):
    accept: Annotated[tuple[str, ...], OneOrMore] = ()


class Evaluation(Section):
    resamples: int = Field(1000, ge=0, le=10_000)
    sensitivity: Fraction | None = None
    alerts_per_1000: float | None = Field(None, gt=0, lt=1000)
    threshold: Fraction | None = None
    prevalence: Fraction | None = None
    subgroups: Annotated[tuple[str, ...], OneOrMore] = ()

    @model_validator(mode="after")
    def _one_threshold_rule(self) -> Self:
        if sum(map(bool, (self.sensitivity, self.alerts_per_1000, self.threshold))) > 1:
            raise ValueError("set only one of sensitivity, alerts_per_1000 and threshold.")
        return self


class Report(Section):
    title: str | None = None
    suppress_up_to: int = Field(10, ge=0)
