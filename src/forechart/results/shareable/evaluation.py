"""Suppress the results of `evaluate`: the tables of monitoring, and those that compare the models."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import polars as pl

from forechart.results.assess import AssessmentSettings
from forechart.results.monitoring import EVALUATED
from forechart.results.shareable import estimates
from forechart.results.shareable.alarms import at_prevalence
from forechart.results.shareable.comparison import ComparisonTables, compare
from forechart.results.shareable.estimates import Row
from forechart.results.shareable.monitoring import ALL, MonitoringTables, has_small_cell, shareable_monitoring
from forechart.results.suppression import Suppression
from forechart.results.tables import PLACE, MetricTables
from forechart.typed_tables import where


def shareable_evaluation(
    rows: pl.DataFrame,
    metrics: pl.DataFrame,
    results: MetricTables,
    by: str | None,
    settings: AssessmentSettings,
    suppression: Suppression,
) -> tuple[MonitoringTables, ComparisonTables]:
    """Suppress an evaluation of the predictions `rows`. `metrics` are the `results` with those of monitoring."""
    # One model's exact counts could otherwise be subtracted from another's.
    suppression = suppression.blurred_if(_differ_by_few(rows, suppression))
    monitoring = shareable_monitoring(rows, metrics, by, settings, suppression)
    sizes = where(monitoring.groups, group=ALL)
    if has_one_label := rows["label"].n_unique() == 1:
        sizes = sizes.rename({"predictions": "moments", "observed": "positives"})
    shown = ComparisonTables.from_rows(
        metrics=_metrics(results.metrics, where(monitoring.metrics, group=ALL), suppression, has_one_label),
        sizes=sizes.iter_rows(named=True),
    )
    # A value that few subjects have is not named.
    named = results.metrics.filter(pl.col("subgroup") != ALL, pl.col("subjects") > suppression.limit)
    too_few = named.join(shown.metrics, on=["split", "cutoff", "subgroup"], how="anti", maintain_order="left")
    compared = compare(shown, results, settings.seed_of, suppression)
    alarms = ComparisonTables.from_rows(alarms=_alarms(shown.metrics) if has_one_label else []).alarms
    return monitoring, replace(compared, alarms=alarms, too_few=too_few)


def _alarms(shown: pl.DataFrame) -> Iterator[Row]:
    """Yield each model's true and false alarms at the rate of the outcome that is shown."""
    for place, own in where(shown, subgroup=ALL).group_by(*PLACE, maintain_order=True):
        for rate in where(own, metric="observed_rate")["value"].drop_nulls().round_sig_figs(3):
            yield from (dict(zip(PLACE, place, strict=True)) | row for row in at_prevalence(own, rate))


def _metrics(
    exact: pl.DataFrame, overall: pl.DataFrame, suppression: Suppression, has_one_label: bool
) -> Iterator[Row]:
    """Yield each model's `overall` metrics, and its AUROC in each subgroup that is large enough."""
    aurocs = where(exact, metric="auroc" if has_one_label else "micro_auroc")
    for place, own in aurocs.group_by(*PLACE, maintain_order=True):
        shown = where(overall, **dict(zip(PLACE, place, strict=True))).with_columns(subgroup=pl.lit(ALL))
        if shown.is_empty():
            yield estimates.withheld(own.row(0, named=True))
            continue
        yield from shown.iter_rows(named=True)
        yield from estimates.of_subgroups(own, suppression, has_one_label=has_one_label)


def _differ_by_few(rows: pl.DataFrame, suppression: Suppression) -> bool:
    """Return whether, in some group and outcome, few subjects set two models apart, or are all that they share.

    One may have moments that the other lacks. Or both have the same scores, and few lie between their thresholds.
    """
    cell = ["split", "cutoff", "group", "outcome"]
    moments = [*cell, "subject_id", "stay_id", "prediction_time", "label"]
    for pair in combinations(
        rows.filter(EVALUATED).select("model", "score", "flag", *moments).partition_by("model"), 2
    ):
        same_scores = pair[0].join(pair[1], on=[*moments, "score"], nulls_equal=True)
        if has_small_cell(same_scores.filter(pl.col("flag") != pl.col("flag_right")), cell, suppression):
            return True
        for one, other in (pair, pair[::-1]):
            lacking = one.join(other, on=moments, how="anti", nulls_equal=True)
            if 0 < lacking.height < one.height:
                shared = one.join(other, on=moments, how="semi", nulls_equal=True)
                if has_small_cell(lacking, cell, suppression) or has_small_cell(shared, cell, suppression):
                    return True
    return False
