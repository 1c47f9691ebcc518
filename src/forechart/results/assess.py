"""Compute every table of results from a table of predictions. All models are scored on the same resamples."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from forechart.progress import step
from forechart.results import one_label, several_labels
from forechart.results.bootstrap import Estimate, Resamples, Undefined, interval
from forechart.results.lead_time import lead_times
from forechart.results.left_out import count_left_out
from forechart.results.operating_points import operating_points
from forechart.results.scored import Scored
from forechart.results.tables import METRICS, MetricTables
from forechart.typed_tables import NUMBER, TEXT

_COMPARED_METRICS = ("auroc", "auprc", "auroc_by_patient", "micro_auroc", "micro_f1", "precision_at_5")
_MAX_SUBGROUPS_PER_COLUMN = 12
_METRIC_ROW_SCHEMA = {name: dtype for name, dtype in METRICS.items() if name not in ("model", "split", "cutoff")}
_DIFFERENCE_ROW_SCHEMA = {"model": TEXT, "minus": TEXT, "metric": TEXT, "value": NUMBER, "low": NUMBER, "high": NUMBER}

_Estimates = dict[str, Estimate]  # by metric


@dataclass(frozen=True)
class AssessmentSettings:
    """The settings of an evaluation."""

    resamples: int = 1000
    seed: int = 0
    thresholds: Mapping[str, float | Undefined] = field(default_factory=dict)  # by model, on probability
    prevalence: float | None = None
    subgroups: Sequence[str] = ()  # the columns whose values define subgroups
    headline_only: bool = False  # only the headline metric


def assess(predictions: pl.LazyFrame, settings: AssessmentSettings) -> MetricTables:
    """Compute every table of results, reading one model, split and cutoff at a time."""
    labels = predictions.select(pl.col("label").unique()).collect()["label"].sort().to_list()
    parts = [MetricTables(left_out=count_left_out(predictions, len(labels)))]
    predictions = predictions.drop_nulls(["score", "outcome"])
    keys = predictions.select("split", "cutoff", "model").unique(maintain_order=True).collect()
    with step("Evaluating", keys.height) as advance:
        for (split, cutoff), models in keys.group_by("split", "cutoff", maintain_order=True):
            rows = predictions.filter(pl.col("split") == split, pl.col("cutoff") == cutoff)
            subjects = rows.select(pl.col("subject_id").unique()).collect()["subject_id"].sort()
            resamples = Resamples(len(subjects), settings.resamples, settings.seed)
            estimates_by_model = {}
            for model in models["model"]:
                encoded = _encode_rows(rows.filter(pl.col("model") == model), subjects, labels, settings)
                estimates_by_model[model], tables = _assess_model(encoded, resamples, labels, settings, model)
                parts.append(_with_keys(tables, model=model, split=split, cutoff=cutoff))
                advance(1)
            differences = _paired_differences(estimates_by_model)
            parts.append(_with_keys({"differences": differences}, split=split, cutoff=cutoff))
    return MetricTables.concat(parts)


def _with_keys(tables: dict[str, pl.DataFrame], **keys: str) -> MetricTables:
    """Add a constant column for each key, such as the split, to each table that has rows."""
    columns = {name: pl.lit(value) for name, value in keys.items()}
    return MetricTables(**{name: table.with_columns(**columns) for name, table in tables.items() if table.height})


def _encode_rows(
    rows: pl.LazyFrame, subjects: pl.Series, labels: list[str], settings: AssessmentSettings
) -> pl.DataFrame:
    """Load the columns that metrics need, with subjects, labels and moments as integers."""
    has_onsets = len(labels) == 1 and "onset_time" in rows.collect_schema()
    time_columns = ["prediction_time", "onset_time"] if has_onsets else []
    return rows.select(
        "score",
        "probability",
        "outcome",
        *time_columns,
        *(["flag"] if rows.collect_schema().get("flag") == pl.Boolean else []),
        *(pl.col(name).cast(pl.String).cast(pl.Categorical).alias(f"by {name}") for name in settings.subgroups),
        subject=pl.col("subject_id").cast(pl.Enum(subjects)).to_physical().cast(pl.UInt32),
        label_number=pl.col("label").cast(pl.Enum(labels)).to_physical().cast(pl.UInt32),
        moment=pl.struct("subject_id", "stay_id", "prediction_time").hash(0),
    ).collect()


def _assess_model(
    rows: pl.DataFrame, resamples: Resamples, labels: list[str], settings: AssessmentSettings, model: str
) -> tuple[_Estimates, dict[str, pl.DataFrame]]:
    """Evaluate one model in one split and cutoff. Return its overall estimates, and its `MetricTables` by name."""
    scored = Scored.of(rows)
    has_several_labels = len(labels) > 1
    threshold = settings.thresholds.get(model, one_label.NO_THRESHOLD)
    headline_metrics = several_labels.micro_metrics if has_several_labels else one_label.ranking_metrics
    tables: dict[str, pl.DataFrame] = {}
    if settings.headline_only:
        estimates = headline_metrics(scored, resamples)
    elif has_several_labels:
        estimates, tables["labels"] = several_labels.coding_metrics(scored, resamples, labels, threshold)
        estimates |= one_label.calibration_metrics(scored, resamples, None)
    else:
        estimates, tables = _assess_one_label(rows, scored, resamples, threshold, settings.prevalence)
    if not settings.headline_only:
        chosen = threshold if isinstance(threshold, float) else None
        tables["operating_points"] = operating_points(scored, chosen, settings.prevalence, one_label=len(labels) == 1)

    metrics = [metric_rows("all", scored, estimates)]
    for name, subgroup in _subgroups(rows, scored, settings.subgroups):
        subgroup_estimates = headline_metrics(subgroup, resamples)
        if not has_several_labels:
            at_threshold = one_label.threshold_metrics(subgroup, resamples, threshold, None)
            subgroup_estimates |= {metric: at_threshold[metric] for metric in ("sensitivity", "specificity")}
        metrics.append(metric_rows(name, subgroup, subgroup_estimates))
    return estimates, {"metrics": pl.concat(metrics), **tables}


def _assess_one_label(
    rows: pl.DataFrame, scored: Scored, resamples: Resamples, threshold: float | Undefined, prevalence: float | None
) -> tuple[_Estimates, dict[str, pl.DataFrame]]:
    """Compute the metrics of a single label, and its lead times if onsets are known."""
    estimates = one_label.ranking_metrics(scored, resamples) | one_label.subject_metrics(scored, resamples)
    estimates |= one_label.threshold_metrics(scored, resamples, threshold, prevalence)
    estimates |= one_label.calibration_metrics(scored, resamples, prevalence)
    tables = {}
    if "onset_time" in rows.columns and rows["onset_time"].is_not_null().any():
        lead_time_estimates, tables["lead_times"] = lead_times(rows, resamples, threshold)
        estimates |= lead_time_estimates
    return estimates, tables


def _subgroups(rows: pl.DataFrame, scored: Scored, columns: Sequence[str]) -> Iterator[tuple[str, Scored]]:
    """Yield the name and predictions of the largest subgroups of each column that has more than one value."""
    for column in columns:
        values = rows[f"by {column}"].cast(pl.String).rename("value")
        counts = values.drop_nulls().value_counts().sort("count", "value", descending=[True, False])
        if counts.height <= 1:
            continue
        for value in counts["value"].head(_MAX_SUBGROUPS_PER_COLUMN).sort():
            is_member = (values == value).fill_null(False).to_numpy()
            yield f"{column}: {value}", scored.where(is_member)


def _summarise(estimate: Estimate) -> tuple[float | None, float | None, float | None, str | None]:
    """Return an estimate's value, the two ends of its interval, and the reason if it has no value."""
    if isinstance(estimate, Undefined):
        return None, None, None, estimate.reason
    if np.isnan(estimate[0]):
        return None, None, None, "nothing to compute it from"
    return float(estimate[0]), *interval(estimate), None


def metric_rows(subgroup: str, scored: Scored, estimates: _Estimates) -> pl.DataFrame:
    """Return one row per metric, with the numbers of subjects behind it."""
    subjects = len(np.unique(scored.subject))
    positive_subjects = len(np.unique(scored.subject[scored.positive]))
    rows = [
        (subgroup, metric, *_summarise(estimate), subjects, positive_subjects) for metric, estimate in estimates.items()
    ]
    return pl.DataFrame(rows, _METRIC_ROW_SCHEMA, orient="row")


def _paired_differences(estimates_by_model: dict[str, _Estimates]) -> pl.DataFrame:
    """Subtract each model's metrics from each other model's, resample by resample."""
    rows = []
    for model, other in itertools.permutations(estimates_by_model, 2):
        for metric in _COMPARED_METRICS:
            estimate = estimates_by_model[model].get(metric)
            other_estimate = estimates_by_model[other].get(metric)
            if isinstance(estimate, np.ndarray) and isinstance(other_estimate, np.ndarray):
                value, low, high, _ = _summarise(estimate - other_estimate)
                rows.append((model, other, metric, value, low, high))
    return pl.DataFrame(rows, _DIFFERENCE_ROW_SCHEMA, orient="row")
