"""Counting who was studied: the flow, the size of each split, and its demographics."""

from dataclasses import asdict

import numpy as np
import polars as pl

from forechart.progress import step
from forechart.results.tables import DataTables
from forechart.tasks.task import Task
from forechart.timeline import Cohort, Timeline
from forechart.timeline.schema import DEMOGRAPHICS, years_between

SUBGROUPS = ("age", *DEMOGRAPHICS)
_OLDEST_IN_BAND = {"under 18": 17, "18-29": 29, "30-44": 44, "45-59": 59, "60-74": 74, "75 and over": 1000}
_SPLIT_ORDER = {"train": 0, "recalibration": 0, "tuning": 1, "held_out": 2}


def describe_data(task: Task, timeline: Timeline, cohort: Cohort) -> DataTables:
    """Tabulate the cohort, and what reading and redaction did. `timeline` is the one that was read."""
    preparation = pl.DataFrame()
    if task.rules:
        with step("Counting redactions"):
            preparation = task.rules.count_changes(timeline, cohort.subjects["subject_id"])
    return DataTables(
        flow=pl.DataFrame([asdict(flow_step) for flow_step in cohort.flow]),
        sizes=_sizes(cohort),
        characteristics=_characteristics(cohort, timeline.subjects),
        ledger=timeline.ledger.details(),
        preparation=preparation,
    )


def with_subgroups(moments: pl.DataFrame, subjects: pl.DataFrame) -> pl.DataFrame:
    """Add each moment's age band, sex, race and ethnicity."""
    age = years_between(pl.col("birth_date"), pl.col("prediction_time"))
    band = pl.coalesce(pl.when(age <= oldest).then(pl.lit(name)) for name, oldest in _OLDEST_IN_BAND.items())
    people = subjects.select("subject_id", "birth_date", *DEMOGRAPHICS)
    return moments.join(people, on="subject_id", how="left").with_columns(age=band).drop("birth_date")


def _sizes(cohort: Cohort) -> pl.DataFrame:
    moments = cohort.moments.with_columns(positive=np.asarray((cohort.outcomes > 0).sum(axis=1)) > 0)
    sizes = moments.group_by("split").agg(
        subjects=pl.col("subject_id").n_unique(),
        moments=pl.len(),
        positive_subjects=pl.col("subject_id").filter("positive").n_unique(),
    )
    return sizes.sort(pl.col("split").replace_strict(_SPLIT_ORDER, default=len(_SPLIT_ORDER)), "split")


def _characteristics(cohort: Cohort, subjects: pl.DataFrame) -> pl.DataFrame:
    """Count each split's subjects by subgroup, as they were at their first moment."""
    first_moments = cohort.moments.group_by("subject_id", "split").agg(pl.col("prediction_time").min())
    people = with_subgroups(first_moments, subjects)
    counts = [
        people.group_by("split", value=pl.col(name).cast(pl.String).fill_null("not recorded"))
        .len("subjects")
        .with_columns(characteristic=pl.lit(name))
        .sort(pl.col("value") != "under 18", "value", "split")
        for name in SUBGROUPS
        if people[name].is_not_null().any()
    ]
    return pl.concat(counts) if counts else pl.DataFrame()
