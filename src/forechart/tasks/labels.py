"""The `labels` task: any outcome, from a table of moments."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import polars as pl
from pydantic import Field, model_validator
from scipy import sparse

from forechart.errors import InputError, StudyError
from forechart.reading import ColumnSpec, Conventions
from forechart.study.mapping import ColumnMapping
from forechart.study.section import duration_or
from forechart.study.sql import Place, Sql
from forechart.study.tasks import RedactableSettings
from forechart.tasks.at_risk import AFTER_STAY, SCORES_THOSE_NOT_AT_RISK, keep_at_risk
from forechart.tasks.context import CohortContext
from forechart.tasks.flow import Flow, among
from forechart.tasks.label_windows import STAY, with_windows
from forechart.tasks.moments import moment_columns, unknown_stay_warnings
from forechart.tasks.splits import assign_splits
from forechart.tasks.task import Task, TaskDescription
from forechart.timeline import Cohort, Timeline
from forechart.timeline.cohort import UNKNOWN
from forechart.timeline.schema import MOMENTS

DEFAULT_LABEL = "outcome"  # where the table has no `label` column
_MOMENT_KEY = list(MOMENTS)
_REQUIRED_COLUMNS = ("subject_id", "prediction_time", "boolean_value")
_OPTIONAL_COLUMNS = ("label", "cutoff", "stay_id", "onset_time")
_ALIASES = {"subject_id": ["patient_id"], "onset_time": ["onset", "onset_datetime", "onset_dttm", "onset_date"]}
_AFTER_THEIR_STAY = (
    "Some moments follow the end of their stay, and are left out. If the outcome can happen after "
    'discharge, give its window under [task], as in within = "30d".'
)


class LabelsSettings(ColumnMapping, RedactableSettings):
    """The [task] section for `kind = "labels"`."""

    COLUMNS = (*_REQUIRED_COLUMNS, *_OPTIONAL_COLUMNS)

    kind: Literal["labels"] = Field(description="Predicts any outcome for which you give a table of labelled moments.")
    path: Place = Field(
        description="The label table, as a CSV, Parquet or Excel file, a folder of Parquet shards, or a table or query."
    )
    within: Annotated[str, duration_or(STAY)] | None = Field(
        None,
        description="The window in which the outcome occurs. It decides whether moments after discharge are kept, and "
        "which moments a split by date may train on. A split by date requires it, unless every positive outcome has "
        "an `onset_time`.",
    )
    at_risk_only: bool = Field(
        True,
        description="Whether the moments after the outcome's onset, the end of the stay or death are left out. With "
        "`false`, they are scored too, and the report warns of it.",
    )

    @model_validator(mode="before")
    @classmethod
    def _sql_in_place_of_a_path(cls, given: Any) -> Any:
        """Accept `table` or `query` as keys of the section itself, as the sections of [data] do."""
        if not isinstance(given, Mapping) or "path" in given or not (sql := set(given) & set(Sql.model_fields)):
            return given
        return {key: given[key] for key in given if key not in sql} | {"path": {key: given[key] for key in sql}}

    @classmethod
    def task_class(cls) -> type[Task]:
        return LabelsTask

    def input_files(self) -> list[Path]:
        return [*super().input_files(), *self.label_files()]

    def sql_tables(self) -> list[Sql]:
        return [self.path] if isinstance(self.path, Sql) else []

    def label_files(self) -> list[Path]:
        """Return the Parquet files under `path` if it is a folder that has some, or else `path` itself."""
        if isinstance(self.path, Sql):
            return []
        shards = sorted(self.path.rglob("*.parquet")) if self.path.is_dir() else []
        return shards or [self.path]


class LabelsTask(Task, frozen=True):
    """Predicts the outcomes that the user's table gives for its moments."""

    moments_are_given = True

    at_risk_only: bool = True

    @classmethod
    def from_settings(cls, settings: LabelsSettings, conventions: Conventions) -> Self:
        return cls(rules=cls.redaction_of(settings), at_risk_only=settings.at_risk_only)

    @property
    def scores_after_death(self) -> bool:
        return not self.at_risk_only

    def build_cohort(self, context: CohortContext) -> Cohort:
        return _build_cohort(context.settings(LabelsSettings), context)

    def describe(self, labels: Sequence[str]) -> TaskDescription:
        if len(labels) > 1:
            outcome = f"each of {len(labels):,} labels"
        elif labels[0] == DEFAULT_LABEL:
            outcome = "the outcome"
        else:
            outcome = f"'{labels[0]}'"
        return TaskDescription(
            title="Prediction from the chart",
            question=f"How well does the chart, as it stood at each moment, predict {outcome}?",
            outcome="As given in the study's label table.",
            timing=self._timing(),
            warnings=() if self.at_risk_only else (SCORES_THOSE_NOT_AT_RISK,),
        )

    def name_label(self, label: str) -> str:
        return "The study's outcome" if label == DEFAULT_LABEL else label

    def _timing(self) -> str:
        """Say in words when the model is meant to be used."""
        if self.hours_in_stay is None:
            return "at the moments of its label table"
        earliest, latest = self.hours_in_stay
        hours = f"{earliest:,}" if earliest == latest else f"{earliest:,} to {latest:,}"
        return f"{hours} hours into a stay"


def _build_cohort(task: LabelsSettings, context: CohortContext) -> Cohort:
    """Build the cohort from the label table's moments whose subjects are in the data, at risk and in a split."""
    timeline = context.timeline
    label_rows = with_windows(_read_labels(task, context), timeline, task.within)
    labels = label_rows["label"].unique().sort()
    warnings = unknown_stay_warnings(label_rows, timeline)

    flow = Flow("all", "moments")
    moments = flow.start("moments in the label table", _as_moments(label_rows))
    flow.exclude(moments, ~among("subject_id", timeline.subjects["subject_id"]), "subject is not in the data")
    label_rows = label_rows.join(timeline.subjects, on="subject_id", how="semi")
    by_label = Flow("all", "outcomes")
    if task.at_risk_only:
        label_rows = _rows_at_risk(label_rows, timeline, flow, by_label)
    if not task.within and any(step.step == AFTER_STAY for step in (*flow.steps, *by_label.steps)):
        warnings.append(_AFTER_THEIR_STAY)
    if context.study.split.held_out_after and not context.single_split and not task.within:
        _require_onsets(label_rows)
    moments = assign_splits(_as_moments(label_rows), context, flow, label_rows.filter(pl.col("outcome") == 1))
    if moments.is_empty():
        raise InputError(
            f"No moment of {task.path} is left ({flow}).",
            "Check that all files write ids alike, leading zeros too. To score moments at which the patient is no "
            "longer at risk, set at_risk_only = false under [task].",
        )
    moments = moments.sort("subject_id", "prediction_time", "stay_id", "cutoff")
    return Cohort(
        subjects=moments.select("subject_id", "split").unique().sort("subject_id"),
        moments=moments.select(*MOMENTS, "split", pl.col("subject_id").alias("group"), "onset_time"),
        outcomes=_outcome_matrix(label_rows, moments, labels),
        labels=tuple(labels),
        cutoffs=_cutoffs_in_time_order(moments),
        flow=(*flow.steps, *(by_label.steps if len(by_label.steps) > 1 else ())),
        warnings=tuple(warnings),
    )


def _require_onsets(label_rows: pl.DataFrame) -> None:
    """Raise a StudyError if a positive outcome has no onset, since it may then lie after the date of the split."""
    if label_rows.filter(outcome=1)["onset"].has_nulls():
        raise StudyError(
            "The label table does not say when each positive outcome began, so a split by date could train on "
            "outcomes from after `held_out_after`.",
            'Give the window of the outcome under [task], as in within = "30d" or within = "stay".',
        )


def _rows_at_risk(label_rows: pl.DataFrame, timeline: Timeline, flow: Flow, by_label: Flow) -> pl.DataFrame:
    """Return the rows whose patient is at risk. With several labels, `by_label` counts each label's own."""
    rules = {"has_left": pl.col("has_left"), "onset": pl.col("onset")}
    if label_rows["label"].n_unique() <= 1:
        return keep_at_risk(label_rows, timeline, flow, **rules)
    kept = keep_at_risk(by_label.start("outcomes of those moments", label_rows), timeline, by_label, **rules)
    at_risk = kept.select(*_MOMENT_KEY, is_at_risk=True).unique()
    moments = label_rows.select(_MOMENT_KEY).unique().join(at_risk, on=_MOMENT_KEY, how="left", nulls_equal=True)
    flow.exclude(moments, pl.col("is_at_risk").is_null(), "at risk of none of the labels")
    return kept


def _as_moments(label_rows: pl.DataFrame) -> pl.DataFrame:
    """Return each moment once, with its first onset and the time by which all its outcomes are settled."""
    known_at = pl.col("outcome_known_at")
    return label_rows.group_by(_MOMENT_KEY).agg(
        pl.col("onset_time").min(), outcome_known_at=pl.when(~known_at.has_nulls()).then(known_at.max())
    )


def _outcome_matrix(label_rows: pl.DataFrame, moments: pl.DataFrame, labels: pl.Series) -> sparse.csr_array:
    """Return one row per moment and one column per label, with `UNKNOWN` where the table gives no outcome."""
    cells = label_rows.join(moments.select(_MOMENT_KEY).with_row_index("row"), on=_MOMENT_KEY, nulls_equal=True)
    cells = cells.join(labels.to_frame().with_row_index("column"), on="label")
    outcomes = np.full((moments.height, len(labels)), UNKNOWN, np.int8)
    outcomes[cells["row"].to_numpy(), cells["column"].to_numpy()] = cells["outcome"].to_numpy()
    return sparse.csr_array(outcomes)


def _cutoffs_in_time_order(moments: pl.DataFrame) -> tuple[str, ...]:
    """Order the cutoffs by their mean time since the first moment of the same subject and stay."""
    time = pl.col("prediction_time")
    lags = moments.select("cutoff", lag=time - time.min().over("subject_id", "stay_id"))
    return tuple(lags.group_by("cutoff").mean().sort("lag", "cutoff")["cutoff"])


def _read_labels(task: LabelsSettings, context: CohortContext) -> pl.DataFrame:
    """Read the label table into one row per moment and label. Repeats are merged, and contradictions refused."""
    spec = ColumnSpec(_REQUIRED_COLUMNS, _OPTIONAL_COLUMNS, task.columns, _ALIASES)
    account = context.conventions.ledger.table("labels")
    parts = []
    for place in task.sql_tables() or task.label_files():
        for rows in context.rows(place, spec, "labels"):
            rows = rows.drop(rows.booleans("boolean_value").is_null(), "no outcome")
            label = rows.require("label", rows.codes("label")) if rows.has("label") else pl.lit(DEFAULT_LABEL)
            parts.append(
                moment_columns(rows, context.timeline).with_columns(
                    given_stay=rows.ids("stay_id"),
                    label=label,
                    outcome=rows.booleans("boolean_value"),
                    onset_time=rows.exact_times("onset_time").earliest,
                )
            )
    if not parts:
        raise InputError(f"{task.path} has no rows.", "Give a table of subject_id, prediction_time and boolean_value.")
    label_rows = pl.concat(parts)
    account.extend_time_range(label_rows["prediction_time"])
    distinct = label_rows.group_by(*_MOMENT_KEY, "label", "outcome").agg(pl.col("onset_time", "given_stay").min())
    account.count_dropped("repeats a row", label_rows.height - distinct.height)
    if conflicts := distinct.height - distinct.n_unique([*_MOMENT_KEY, "label"]):
        raise InputError(
            f"{task.path} gives {conflicts} moments both outcomes.",
            "Keep one, or tell them apart in a `label` column.",
        )
    return distinct
