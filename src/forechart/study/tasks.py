"""What the [task] sections share, and the [split], [leaks], [evaluation] and [report] sections."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from forechart.study.mapping import ColumnMapping
from forechart.study.section import Day, OneOrMore, Section, StudyPath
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

    kind: str = Field(description="The kind of task, which decides the section's other keys.")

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

    redact: ConditionName | None = Field(
        None,
        description='A condition whose codes and disclosures are hidden from the models: `"ipv"`, or the path of your '
        "own condition file.",
    )

    def input_files(self) -> list[Path]:
        return [Path(self.redact)] if self.redact else []

    @property
    def redacts(self) -> bool:
        return self.redact is not None


class Split(ColumnMapping):
    """The [split] section: who is held out."""

    COLUMNS = ("subject_id", "stay_id", "split")

    path: StudyPath | None = Field(
        None,
        description="A table with the columns `subject_id` (or `stay_id`) and `split`, whose values are `train`, "
        "`tuning` and `held_out`. CAML's folder of three files, and a Feather file with `_id` and `split`, are also "
        "accepted. A file that puts a subject in two splits is refused.",
    )
    folds: int | None = Field(None, ge=2, le=20, description="The number of folds with which to cross-validate.")
    held_out_after: Day | None = Field(
        None, description="The patients who enter the cohort on or after this date are held out."
    )
    held_out_sites: Annotated[tuple[SiteName, ...], OneOrMore] | None = Field(
        None, min_length=1, description="The subjects of these sites are held out."
    )
    held_out: Fraction = Field(
        _HELD_OUT_FRACTION,
        description="The fraction of subjects that is held out at random. It has no effect where a split file or a "
        "MEDS dataset gives the splits.",
    )
    tuning: Fraction = Field(
        0.15,
        description="The fraction of the remaining subjects that form the tuning split. If a split file has no tuning "
        "split, this fraction is taken from its training split.",
    )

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
    accept: Annotated[tuple[str, ...], OneOrMore] = Field(
        (),
        description="The findings that a person has reviewed, each named by its `source` in `leaks.csv`. An accepted "
        "finding no longer stops the run.",
    )


class Evaluation(Section):
    resamples: int = Field(
        1000,
        ge=0,
        le=10_000,
        description="The number of bootstrap resamples of patients from which the 95% intervals are computed.",
    )
    sensitivity: Fraction | None = Field(
        None, description="The sensitivity that the threshold is chosen to reach on the tuning split."
    )
    alerts_per_1000: float | None = Field(
        None, gt=0, lt=1000, description="The most alerts per 1,000 moments that the threshold may give."
    )
    threshold: Fraction | None = Field(None, description="The probability from which a moment is flagged.")
    prevalence: Fraction | None = Field(
        None,
        description="The rate of the outcome where the model will be used. Probabilities are rescaled to this rate, "
        "which matters for a model that was trained on matched cases and controls.",
    )
    subgroups: Annotated[tuple[str, ...], OneOrMore] = Field(
        (), description='Further columns of the subjects table by which results are reported, such as `["insurance"]`.'
    )

    @model_validator(mode="after")
    def _one_threshold_rule(self) -> Self:
        if sum(map(bool, (self.sensitivity, self.alerts_per_1000, self.threshold))) > 1:
            raise ValueError("set only one of sensitivity, alerts_per_1000 and threshold.")
        return self


class Report(Section):
    title: str | None = Field(None, description="The report's title. By default, the title describes the task.")
    suppress_up_to: int = Field(
        10,
        ge=0,
        description="Counts from 1 up to this number are suppressed in the report. A model also keeps only the terms, "
        "codes and worded results that more than this number of training subjects share.",
    )
