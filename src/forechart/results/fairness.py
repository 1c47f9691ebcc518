"""Measure how well each model serves each subgroup. The test splits are pooled, so that more groups can be judged."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from forechart.results import one_label
from forechart.results.assess import AssessmentSettings, Predictions
from forechart.results.bootstrap import Estimate, Undefined, interval, summarise
from forechart.results.differences import count_predictions
from forechart.results.operating_points import confusion_matrix
from forechart.results.repeats import Estimates
from forechart.results.scored import Scored
from forechart.results.subgroups import subgroup_column, subgroups
from forechart.results.tables import MetricTables
from forechart.typed_tables import first_row

POOLED = "pooled"
FALSE_ALARM_RATE = "false_alarm_rate"


def assess_fairness(
    predictions: pl.LazyFrame, settings: AssessmentSettings, models: Sequence[str], splits: Sequence[str], cutoff: str
) -> pl.DataFrame:
    """Return `MetricTables.fairness`. A person who is in several of the `splits` counts only in the first."""
    rows = predictions.drop_nulls(["score", "outcome"]).filter(
        pl.col("model").is_in(models), pl.col("split").is_in(splits), cutoff=cutoff
    )
    person = pl.coalesce(pl.col("^person_id$"), "subject_id")
    rows = rows.with_columns(person=person)
    split_number = pl.col("split").cast(pl.Enum(splits), strict=False).to_physical()
    first_splits = rows.select("person", "split").unique().sort(split_number).unique("person", keep="first")
    rows = rows.join(first_splits.collect().lazy(), on=["person", "split"], how="semi", maintain_order="left")
    labels = predictions.select(pl.col("label").unique()).collect()["label"].sort().to_list()
    pooled = Predictions(rows, {"split": POOLED, "cutoff": cutoff}, labels, settings)
    return MetricTables.from_rows(fairness=(row for model in models for row in _of_model(pooled, model))).fairness


def _of_model(pooled: Predictions, model: str) -> Iterator[dict[str, Any]]:
    rows = pooled.load(model)
    if rows.is_empty():
        return
    scored, threshold = Scored.of(rows), pooled.settings.thresholds.get(model, one_label.NO_THRESHOLD)
    members = {"all": np.ones(rows.height, bool)}
    for name in pooled.settings.subgroups:
        members |= {f"{name}: {value}": has for value, has in subgroups(rows[subgroup_column(name)], scored.subject)}
    overall: Estimates = {}
    for subgroup, is_member in members.items():
        group = scored.where(is_member)
        estimates = _estimates(pooled, group, threshold)
        overall = overall or estimates
        counts = count_predictions(rows.filter(is_member)) | (first_row(confusion_matrix(group, threshold)) or {})
        for metric, estimate in estimates.items():
            is_worse = _is_worse(estimate, overall[metric], lower_is_better=metric == FALSE_ALARM_RATE)
            keys = {"model": model, **pooled.place, "subgroup": subgroup, "metric": metric}
            yield keys | summarise(estimate) | counts | {"is_worse": is_worse}


def _estimates(pooled: Predictions, scored: Scored, threshold: float | Undefined) -> Estimates:
    """Compute the AUROC, the sensitivity and the false-alarm rate. With several labels, they are micro-averages."""
    auroc = "auroc" if pooled.has_one_label else "micro_auroc"
    at_threshold = one_label.threshold_metrics(scored, pooled.resamples, threshold, None)
    specificity = at_threshold["specificity"]
    return {
        auroc: pooled.headline(scored)[auroc],
        "sensitivity": at_threshold["sensitivity"],
        FALSE_ALARM_RATE: specificity if isinstance(specificity, Undefined) else 1 - specificity,
    }


def _is_worse(group: Estimate, everyone: Estimate, *, lower_is_better: bool) -> bool:
    """Return whether the 95% interval of the paired difference from everyone lies wholly on the bad side of zero."""
    if isinstance(group, Undefined) or isinstance(everyone, Undefined):
        return False
    low, _ = interval(group - everyone if lower_is_better else everyone - group)
    return low is not None and low > 0
