"""Scoring a cohort with saved models, and turning the predictions into tables."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import polars as pl

from forechart.models.model import Card, Model
from forechart.pipeline.outputs import write_batches
from forechart.pipeline.preparation import PreparedStudy
from forechart.progress import step
from forechart.results.assess import Plan, assess
from forechart.results.bootstrap import Undefined
from forechart.storage import replacing
from forechart.tasks.moments import cutoff_moments
from forechart.timeline import Cohort
from forechart.timeline.schema import MOMENTS, STAY_KEY, years_between

SUBGROUPS = ("age", "sex", "race", "ethnicity")
_AGE_BREAKS = [17, 29, 44, 59, 74]
_AGE_BANDS = ["under 18", "18-29", "30-44", "45-59", "60-74", "75 and over"]
_COURSE = ("3h", "12h", "1d", "2d", "3d", "5d", "8d", "13d")
_COURSE_CELLS = 2_000_000


def write_predictions(model: Model, setting: PreparedStudy, cohort: Cohort, path: Path) -> None:
    """Beside each prediction, its split and outcome."""

    def batches() -> Iterable[pl.DataFrame]:
        with step(f"Scoring with {model.card.name}", cohort.moments.height * len(model.card.labels)) as advance:
            for batch in model.batches(setting.prepared, cohort.moments):
                rows, of_row = np.unique(batch["row"].to_numpy(), return_inverse=True)
                outcomes = cohort.outcomes[rows].toarray()[of_row, batch["column"].to_numpy()]
                yield batch.with_columns(
                    split=cohort.moments["split"][batch["row"]],
                    outcome=pl.when(pl.Series(outcomes >= 0)).then(pl.Series(outcomes == 1)),
                )
                advance(batch.height)

    columns = {"model": pl.String(), "split": pl.String(), **model.columns, "outcome": pl.Boolean()}
    if "description" in columns:
        columns["description"] = columns.pop("description")
    write_batches(batches(), pl.Schema(columns), path)


def join_predictions(parts: list[Path], path: Path) -> None:
    with replacing(path) as draft:
        pl.scan_parquet(parts, glob=False).sink_parquet(draft)


def with_subgroups(moments: pl.DataFrame, subjects: pl.DataFrame) -> pl.DataFrame:
    age = years_between(pl.col("birth_date"), pl.col("prediction_time"))
    band = pl.coalesce(
        *(pl.when(age <= last).then(pl.lit(name)) for last, name in zip([*_AGE_BREAKS, 1000], _AGE_BANDS, strict=True))
    )
    people = subjects.select("subject_id", "birth_date", *SUBGROUPS[1:])
    return moments.join(people, on="subject_id", how="left").with_columns(age=band).drop("birth_date")


def evaluate_run(path: Path, setting: PreparedStudy, cards: list[Card]) -> dict[str, pl.DataFrame]:
    study, cohort = setting.study, setting.cohort
    context = with_subgroups(cohort.moments.select(*MOMENTS, "onset_time"), setting.timeline.subjects)
    predictions = pl.scan_parquet(path, glob=False).join(
        context.lazy(), on=list(MOMENTS), how="left", nulls_equal=True, maintain_order="left"
    )
    thresholds: dict[str, float | Undefined] = {
        card.name: Undefined(f"no threshold: {card.calibration.skipped}")
        if card.calibration.threshold is None
        else card.calibration.threshold
        for card in cards
    }
    tables = assess(
        predictions,
        Plan(study.evaluation.resamples, study.seed, thresholds, study.evaluation.prevalence, SUBGROUPS),
    )
    splits = ["held_out", *sorted(set(cohort.subjects["split"]) - {"held_out", "tuning"}), "tuning"]
    order = {"model": [card.name for card in cards], "split": splits, "cutoff": list(cohort.cutoffs)}
    ranks = [pl.col(name).cast(pl.Enum(values)) for name, values in order.items()]
    return {name: table.sort(ranks, maintain_order=True) for name, table in tables.items()}


def course_cohort(setting: PreparedStudy, split: str) -> Cohort:
    """The split's stays at fixed times since admission, for the figure of performance over time."""
    cohort = setting.cohort.split(split)
    firsts = np.flatnonzero((cohort.moments["cutoff"] == cohort.cutoffs[0]).to_numpy())
    cohort = cohort.take(firsts).sample(max(1, _COURSE_CELLS // len(cohort.labels)), setting.study.seed)
    stays = cohort.moments.select(*STAY_KEY, "split").with_row_index("origin").join(setting.timeline.stays, on=STAY_KEY)
    moments = cutoff_moments(stays.with_columns(clock="start"), _COURSE)
    return Cohort(cohort.subjects, moments, cohort.outcomes[moments["origin"].to_numpy()], cohort.labels, _COURSE, ())


def evaluate_course(parts: list[Path], setting: PreparedStudy) -> pl.DataFrame:
    plan = Plan(min(200, setting.study.evaluation.resamples), setting.study.seed, brief=True)
    metrics = assess(pl.scan_parquet(parts, glob=False), plan)["metrics"]
    days = pl.col("cutoff").str.head(-1).cast(pl.Float64) / pl.when(pl.col("cutoff").str.ends_with("h")).then(
        24
    ).otherwise(1)
    return (
        metrics.filter(pl.col("metric").str.ends_with("auroc"))
        .with_columns(days=days)
        .sort("days", maintain_order=True)
    )
