"""From a table of predictions to every table of results. All models share the same resamples."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from forechart.progress import step
from forechart.results import one_label, several_labels
from forechart.results.bootstrap import Estimate, Resamples, Undefined, interval
from forechart.results.curves import curves, threshold_table
from forechart.results.lead_time import lead_times
from forechart.results.left_out import count_left_out
from forechart.results.scored import Scored
from forechart.results.tables import METRICS, MetricTables

_COMPARED = ("auroc", "auprc", "auroc_by_patient", "micro_auroc", "micro_f1", "precision_at_5")
_MOST_SUBGROUPS = 12


@dataclass(frozen=True)
class Plan:
    resamples: int = 1000
    seed: int = 0
    thresholds: Mapping[str, float | Undefined] = field(default_factory=dict)  # by model, on probability
    prevalence: float | None = None
    subgroups: Sequence[str] = ()  # columns
    brief: bool = False  # only the headline metric


def assess(predictions: pl.LazyFrame, plan: Plan) -> MetricTables:
    """Compute every table of results, reading one model, split and cutoff at a time."""
    labels = predictions.select(pl.col("label").unique()).collect()["label"].sort().to_list()
    parts = [MetricTables(left_out=count_left_out(predictions, len(labels)))]
    predictions = predictions.drop_nulls(["score", "outcome"])
    keys = predictions.select("split", "cutoff", "model").unique(maintain_order=True).collect()
    with step("Evaluating", keys.height) as advance:
        for (split, cutoff), models in keys.group_by("split", "cutoff", maintain_order=True):
            here = predictions.filter(pl.col("split") == split, pl.col("cutoff") == cutoff)
            subjects = here.select(pl.col("subject_id").unique()).collect()["subject_id"].sort()
            resamples = Resamples(len(subjects), plan.resamples, plan.seed)
            place = {"split": pl.lit(split), "cutoff": pl.lit(cutoff)}
            estimates = {}
            for model in models["model"]:
                rows = _numbered(here.filter(pl.col("model") == model), subjects, labels, plan)
                estimates[model], tables = _assess_model(rows, resamples, labels, plan, model)
                placed = {
                    name: table.with_columns(model=pl.lit(model), **place)
                    for name, table in tables.items()
                    if table.height
                }
                parts.append(MetricTables(**placed))
                advance(1)
            parts.append(MetricTables(differences=_differences(estimates).with_columns(**place)))
    return MetricTables.concat(parts)


def _numbered(rows: pl.LazyFrame, subjects: pl.Series, labels: list[str], plan: Plan) -> pl.DataFrame:
    timing = ["prediction_time", "onset_time"] if len(labels) == 1 and "onset_time" in rows.collect_schema() else []
    return rows.select(
        "score",
        "probability",
        "outcome",
        *timing,
        *(pl.col(name).cast(pl.String).cast(pl.Categorical).alias(f"by {name}") for name in plan.subgroups),
        subject=pl.col("subject_id").cast(pl.Enum(subjects)).to_physical().cast(pl.UInt32),
        label_number=pl.col("label").cast(pl.Enum(labels)).to_physical().cast(pl.UInt32),
        moment=pl.struct("subject_id", "stay_id", "prediction_time").hash(0),
    ).collect()


def _assess_model(
    rows: pl.DataFrame, resamples: Resamples, labels: list[str], plan: Plan, model: str
) -> tuple[dict[str, Estimate], dict[str, pl.DataFrame]]:
    scored, several = Scored.of(rows), len(labels) > 1
    threshold = plan.thresholds.get(model, Undefined("no threshold was given"))
    headline = several_labels.micro_metrics if several else one_label.ranking_metrics
    tables = {}
    if plan.brief:
        metrics = headline(scored, resamples)
    elif several:
        metrics, tables["labels"] = several_labels.coding_metrics(scored, resamples, labels, threshold)
    else:
        metrics = headline(scored, resamples) | one_label.subject_metrics(scored, resamples)
        metrics |= one_label.threshold_metrics(scored, resamples, threshold, plan.prevalence)
        metrics |= one_label.calibration_metrics(scored, resamples, plan.prevalence)
        tables["thresholds"] = threshold_table(
            scored, threshold if isinstance(threshold, float) else None, plan.prevalence
        )
        if "onset_time" in rows.columns and rows["onset_time"].is_not_null().any():
            leads, tables["lead_times"] = lead_times(rows, resamples, threshold)
            metrics |= leads
    if not plan.brief:
        tables["curves"] = curves(scored, None if several else plan.prevalence, decisions=not several)

    parts = [_metric_rows("all", scored, metrics)]
    for name in plan.subgroups:
        values = rows[f"by {name}"].cast(pl.String).rename("value")
        counts = values.drop_nulls().value_counts().sort("count", "value", descending=[True, False])
        for value in counts["value"].head(_MOST_SUBGROUPS).sort() if counts.height > 1 else ():
            own = scored.where((values == value).fill_null(False).to_numpy())
            within = headline(own, resamples)
            if not several:
                at_threshold = one_label.threshold_metrics(own, resamples, threshold, None)
                within |= {metric: at_threshold[metric] for metric in ("sensitivity", "specificity")}
            parts.append(_metric_rows(f"{name}: {value}", own, within))
    return metrics, {"metrics": pl.concat(parts), **tables}


def _summary(estimate: Estimate) -> tuple[float | None, float | None, float | None, str | None]:
    if isinstance(estimate, Undefined):
        return None, None, None, estimate.reason
    if np.isnan(estimate[0]):
        return None, None, None, "nothing to compute it from"
    return float(estimate[0]), *interval(estimate), None


def _metric_rows(subgroup: str, scored: Scored, metrics: dict[str, Estimate]) -> pl.DataFrame:
    sizes = len(np.unique(scored.subject)), len(np.unique(scored.subject[scored.positive]))
    rows = [(subgroup, name, *_summary(estimate), *sizes) for name, estimate in metrics.items()]
    return pl.DataFrame(rows, list(METRICS.items())[3:], orient="row")


def _differences(estimates: dict[str, dict[str, Estimate]]) -> pl.DataFrame:
    rows = []
    for (model, ours), (other, theirs) in itertools.permutations(estimates.items(), 2):
        for metric in _COMPARED:
            first, second = ours.get(metric), theirs.get(metric)
            if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
                rows.append((model, other, metric, *_summary(first - second)[:3]))
    schema = dict.fromkeys(["model", "minus", "metric"], pl.String) | dict.fromkeys(
        ["value", "low", "high"], pl.Float64
    )
    return pl.DataFrame(rows, schema, orient="row")
