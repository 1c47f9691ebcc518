"""Counting who was studied: the flow, the size of each split, and its demographics."""

from collections.abc import Sequence
from dataclasses import asdict

import polars as pl

from forechart.progress import step
from forechart.results.subgroups import NOT_RECORDED, banded, reading_order, subgroup_column
from forechart.results.tables import DataTables
from forechart.tasks.task import Task
from forechart.timeline import Cohort, Timeline
from forechart.timeline.attributes import attribute_name
from forechart.timeline.schema import DEMOGRAPHICS, NOMINAL_START, years_between

_USUAL = ("age", *DEMOGRAPHICS)
_OLDEST_IN_BAND = {"under 18": 17, "18-29": 29, "30-44": 44, "45-59": 59, "60-74": 74, "75 and over": 1000}
_SPLIT_ORDER = {"train": 0, "recalibration": 0, "tuning": 1, "held_out": 2}


def describe_data(task: Task, timeline: Timeline, cohort: Cohort, subgroups: Sequence[str] = ()) -> DataTables:
    """Tabulate the cohort, and what reading and redaction did. `timeline` is the one that was read."""
    preparation = pl.DataFrame()
    if task.rules:
        with step("Counting redactions"):
            preparation = task.rules.count_changes(timeline, cohort.subjects["subject_id"])
    return DataTables(
        flow=pl.DataFrame([asdict(flow_step) for flow_step in cohort.flow]),
        sizes=_sizes(cohort),
        characteristics=_characteristics(cohort, timeline, subgroups),
        coverage=_coverage(cohort, timeline),
        ledger=timeline.ledger.details(),
        preparation=preparation,
    )


def subgroup_names(columns: Sequence[str]) -> list[str]:
    """Name the characteristics that define subgroups: the usual four, and then these columns of the subjects."""
    return [*_USUAL, *{attribute_name(name): name for name in columns if attribute_name(name) not in _USUAL}.values()]


def with_subgroups(moments: pl.DataFrame, timeline: Timeline, columns: Sequence[str]) -> pl.DataFrame:
    """Add each moment's group for each of the `subgroup_names`. Bands are quartiles among these moments' subjects."""
    further = subgroup_names(columns)[len(_USUAL) :]
    people = timeline.subject_columns(further).join(moments, on="subject_id", how="semi")
    people = people.select("subject_id", *(banded(people[name]).alias(subgroup_column(name)) for name in further))
    usual = timeline.subjects.select("subject_id", "birth_date", pl.col(DEMOGRAPHICS).name.map(subgroup_column))
    age = years_between(pl.col("birth_date"), pl.col("prediction_time"))
    band = pl.coalesce(pl.when(age <= oldest).then(pl.lit(name)) for name, oldest in _OLDEST_IN_BAND.items())
    moments = moments.join(usual, on="subject_id", how="left").join(people, on="subject_id", how="left")
    return moments.with_columns(band.alias(subgroup_column("age"))).drop("birth_date")


def _sizes(cohort: Cohort) -> pl.DataFrame:
    moments = cohort.moments.with_columns(positive=cohort.has_any_outcome())
    sizes = moments.group_by("split").agg(
        subjects=pl.col("subject_id").n_unique(),
        moments=pl.len(),
        positive_subjects=pl.col("subject_id").filter("positive").n_unique(),
    )
    return sizes.sort(pl.col("split").replace_strict(_SPLIT_ORDER, default=len(_SPLIT_ORDER)), "split")


def _coverage(cohort: Cohort, timeline: Timeline) -> pl.DataFrame:
    """Count each split's subjects by age, years and site. Data without a calendar has no years."""
    time = pl.col("prediction_time")
    people = cohort.moments.group_by("subject_id", "split").agg(first=time.min(), last=time.max())
    people = people.join(timeline.subjects.select("subject_id", "birth_date", "site"), on="subject_id", how="left")
    has_calendar = pl.lit(timeline.stays.is_empty() or (timeline.stays["start"] != NOMINAL_START).any())
    return people.group_by(
        "split",
        "site",
        age=years_between(pl.col("birth_date"), pl.col("first")),
        first_year=pl.when(has_calendar).then(pl.col("first").dt.year()),
        last_year=pl.when(has_calendar).then(pl.col("last").dt.year()),
    ).len("subjects")


def _characteristics(cohort: Cohort, timeline: Timeline, columns: Sequence[str]) -> pl.DataFrame:
    """Count each split's subjects by subgroup, as they were at their first moment."""
    first_moments = cohort.moments.group_by("subject_id", "split").agg(pl.col("prediction_time").min())
    people = with_subgroups(first_moments, timeline, columns)
    counts = []
    for name in subgroup_names(columns):
        values = people[subgroup_column(name)].cast(pl.String)
        if values.is_not_null().any():
            values = values.fill_null(NOT_RECORDED)
            order = pl.Enum(sorted(values.unique(), key=reading_order))
            by_value = people.with_columns(value=values).group_by("split", "value").len("subjects")
            counts.append(by_value.sort(pl.col("value").cast(order), "split").with_columns(characteristic=pl.lit(name)))
    return pl.concat(counts) if counts else pl.DataFrame()
