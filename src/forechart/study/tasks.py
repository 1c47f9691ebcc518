"""What the [task] sections share, and the [split], [leaks], [evaluation] and [report] sections."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from forechart.study.mapping import ColumnMapping
from forechart.study.section import OneOrMore, Section, StudyPath
from forechart.study.sql import Sql

SPLITS = ("train", "tuning", "held_out")

Fraction = Annotated[float, Field(gt=0, lt=1)]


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
    COLUMNS = ("subject_id", "stay_id", "split")

    path: StudyPath | None = None
    held_out: Fraction = 0.2
    tuning: Fraction = 0.15


class Leaks(Section):
    accept: Annotated[tuple[str, ...], OneOrMore] = ()


class Evaluation(Section):
    resamples: int = Field(1000, ge=0, le=10_000)
    sensitivity: Fraction | None = None
    alerts_per_1000: float | None = Field(None, gt=0, lt=1000)
    threshold: Fraction | None = None
    prevalence: Fraction | None = None

    @model_validator(mode="after")
    def _one_threshold_rule(self) -> Self:
        if sum(map(bool, (self.sensitivity, self.alerts_per_1000, self.threshold))) > 1:
            raise ValueError("set only one of sensitivity, alerts_per_1000 and threshold.")
        return self


class Report(Section):
    title: str | None = None
    suppress_up_to: int = Field(10, ge=0)
