"""Scoring a cohort with saved models, and computing the metrics of those predictions."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from forechart.errors import StudyError
from forechart.models.card import ModelCard
from forechart.models.model import Model
from forechart.pipeline.outputs import write_batches
from forechart.pipeline.preparation import PreparedStudy
from forechart.progress import step
from forechart.results.assess import AssessmentSettings, assess
from forechart.results.bootstrap import Undefined
from forechart.results.fairness import assess_fairness
from forechart.results.participants import subgroup_names, with_subgroups
from forechart.results.tables import MetricTables
from forechart.study import FREQUENCY_BASELINE, VISIT_BASELINE
from forechart.study.section import duration
from forechart.tasks.splits import persons_of
from forechart.timeline import Cohort, Timeline
from forechart.timeline.schema import MOMENTS, STAY_KEY

_MAX_COURSE_RESAMPLES = 200
_FOR_ONE_LABEL = ("sensitivity", "alerts_per_1000", "prevalence")


def require_applicable_evaluation(prepared: PreparedStudy) -> None:
    """Refuse a key of [evaluation] that could not be applied, before anything is trained or scored."""
    evaluation, labels = prepared.study.evaluation, len(prepared.cohort.labels)
    for key in _FOR_ONE_LABEL:
        if labels > 1 and getattr(evaluation, key):
            raise StudyError(
                f"`{key}` under [evaluation] is for one label, and the task has {labels:,}.",
                "Remove it. Several labels share the threshold with the best micro-F1, or your own `threshold`.",
            )
    with_subgroups(
        prepared.cohort.moments.clear(), prepared.timeline, evaluation.subgroups
    )  # refuses an unknown column


def write_predictions(model: Model, prepared: Timeline, cohort: Cohort, path: Path) -> None:
    """Write the model's predictions for the cohort, each with its split, its outcome and any shared `person_id`."""
    persons = persons_of(cohort.moments, prepared.subjects) if prepared.has_shared_persons else None

    def batches() -> Iterable[pl.DataFrame]:
        with step(f"Scoring with {model.card.name}", cohort.moments.height * len(model.card.labels)) as advance:
            for batch in model.batches(prepared, cohort.moments):
                rows, place_of_row = np.unique(batch["row"].to_numpy(), return_inverse=True)
                outcomes = cohort.outcomes[rows].toarray()[place_of_row, batch["column"].to_numpy()]
                batch = batch.with_columns(split=cohort.moments["split"][batch["row"]])
                if persons is not None:
                    batch = batch.with_columns(person_id=persons[batch["row"]])
                yield batch.with_columns(outcome=pl.when(pl.Series(outcomes >= 0)).then(pl.Series(outcomes == 1)))
                advance(batch.height)
                if cohort.unseen.height:
                    yield _unseen_codes(batch, cohort)

    columns = {"model": pl.String(), "split": pl.String(), **model.columns, "outcome": pl.Boolean()}
    if persons is not None:
        columns["person_id"] = pl.String()
    if "description" in columns:
        columns["description"] = columns.pop("description")  # it goes last
    write_batches(batches(), pl.Schema(columns), path)


def _unseen_codes(batch: pl.DataFrame, cohort: Cohort) -> pl.DataFrame:
    """Return a miss for each code of the batch's scored moments that is no label: a positive with a score of 0."""
    moments = batch.filter(pl.col("score").is_not_null(), column=0).drop("label")
    false_negatives = moments.join(cohort.unseen, on=STAY_KEY, maintain_order="left_right")
    return false_negatives.with_columns(score=0.0, probability=0.0, outcome=True, description=pl.lit(None, pl.String))


def evaluate_predictions(
    path: Path, prepared: PreparedStudy, cards: Sequence[ModelCard], exclusion_reasons: pl.Series
) -> MetricTables:
    """Compute a run's metrics. `exclusion_reasons` says why a moment of the cohort has no score."""
    study, cohort, evaluation = prepared.study, prepared.cohort, prepared.study.evaluation
    moments = cohort.moments.select(*MOMENTS, "onset_time", unscored_because=exclusion_reasons)
    predictions = pl.scan_parquet(path, glob=False).join(
        with_subgroups(moments, prepared.timeline, evaluation.subgroups).lazy(),
        on=list(MOMENTS),
        how="left",
        nulls_equal=True,
        maintain_order="left",
    )
    thresholds = {card.name: _threshold(card) for card in cards}
    if "fold" in predictions.collect_schema():  # only the rows' own flags apply
        thresholds = dict.fromkeys(thresholds, Undefined("no threshold: not every fold has one"))
    seed_of = {name: section for name, section, _ in study.repeats()}
    settings = AssessmentSettings(
        evaluation.resamples,
        study.seed,
        thresholds,
        evaluation.prevalence,
        subgroup_names(evaluation.subgroups),
        seed_of=seed_of,
    )

    splits = ["held_out", *sorted(set(cohort.subjects["split"]) - {"held_out", "tuning"}), "tuning"]
    orders = {"model": [card.name for card in cards], "split": splits, "cutoff": list(cohort.cutoffs)}
    ranks = [pl.col(name).cast(pl.Enum(order)) for name, order in orders.items()]
    results = assess(predictions, settings).map(lambda table: table.sort(ranks, maintain_order=True))
    tested = [split for split in splits[:-1] if split in results.sizes["split"]] or ["tuning"]
    left_out = {FREQUENCY_BASELINE, VISIT_BASELINE, *(name for name, section in seed_of.items() if name != section)}
    models = [card.name for card in cards if card.name not in left_out]
    return replace(results, fairness=assess_fairness(predictions, settings, models, tested, cohort.cutoffs[0]))


def _threshold(card: ModelCard) -> float | Undefined:
    threshold = card.calibration.threshold
    return Undefined(f"no threshold: {card.calibration.skipped}") if threshold is None else threshold


def evaluate_course(paths: list[Path], prepared: PreparedStudy) -> pl.DataFrame:
    """Return each model's AUROC at fixed `days` since admission."""
    study = prepared.study
    settings = AssessmentSettings(
        min(_MAX_COURSE_RESAMPLES, study.evaluation.resamples), study.seed, headline_only=True
    )
    metrics = assess(pl.scan_parquet(paths, glob=False), settings).metrics.filter(
        pl.col("metric").str.ends_with("auroc")
    )
    days = [duration(cutoff) / duration("1d") for cutoff in metrics["cutoff"]]
    return metrics.with_columns(days=pl.Series(days, dtype=pl.Float64)).sort("days", maintain_order=True)
