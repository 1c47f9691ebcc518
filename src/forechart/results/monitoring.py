"""Compute whether scores came true, in each month or other group of predictions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from forechart.results import one_label
from forechart.results.assess import AssessmentSettings, Subset
from forechart.results.bootstrap import Estimate, Resamples, ratio
from forechart.results.scored import Scored
from forechart.results.tables import PLACE, MetricTables

EVALUATED = pl.col("score").is_not_null() & pl.col("outcome").is_not_null()


def monitoring_metrics(rows: pl.DataFrame, subgroup: pl.Expr, settings: AssessmentSettings) -> pl.DataFrame:
    """Return rows of METRICS for each model and `subgroup`. With several labels, all of them are pooled."""
    headline = "micro_auroc" if rows["label"].n_unique() > 1 else "auroc"
    rows = rows.filter(EVALUATED).with_columns(subgroup=subgroup)
    return MetricTables.from_rows(metrics=_of_each_group(rows, headline, settings)).metrics


def _of_each_group(rows: pl.DataFrame, headline: str, settings: AssessmentSettings) -> Iterator[dict[str, Any]]:
    for (*place, name), group in rows.sort("subgroup", maintain_order=True).group_by(
        *PLACE, "subgroup", maintain_order=True
    ):
        scored = Scored.of(group.with_columns(subject=pl.col("subject_id").rank("dense") - 1, moment=0, label_number=0))
        resamples = Resamples.of(group.lazy(), settings.resamples, settings.seed)
        estimates = {
            **_observed_and_expected(scored, resamples),
            headline: one_label.ranking_metrics(scored, resamples)["auroc"],
            **_at_the_flag(scored, resamples),
        }
        yield from Subset.of(scored, estimates).rows(**dict(zip(PLACE, place, strict=True)), subgroup=name)


def _observed_and_expected(scored: Scored, resamples: Resamples) -> dict[str, Estimate]:
    """Count the outcomes, and those that the probabilities foretold. A count has no interval."""
    predictions, observed = resamples.total(scored.subject), resamples.total(scored.subject, scored.positive)
    expected = resamples.total(scored.subject, scored.probability)
    of_probabilities: dict[str, Estimate] = {
        "expected": expected[:1],
        "expected_rate": ratio(expected, predictions),
        "observed_over_expected": ratio(observed, expected),
    }
    if not scored.has_probabilities:
        of_probabilities = dict.fromkeys(of_probabilities, one_label.NOT_PROBABILITIES)
    counts = {"predictions": predictions[:1], "observed": observed[:1], "observed_rate": ratio(observed, predictions)}
    return {**counts, **of_probabilities}


def _at_the_flag(scored: Scored, resamples: Resamples) -> dict[str, Estimate]:
    if scored.flag is None:
        return dict.fromkeys(["flagged", "flag_rate", "ppv", "sensitivity"], one_label.NO_THRESHOLD)
    metrics = one_label.threshold_metrics(scored, resamples, one_label.NO_THRESHOLD, None)
    return {
        "flagged": np.array([scored.flag.sum()], np.float64),
        "flag_rate": ratio(resamples.total(scored.subject, scored.flag), resamples.total(scored.subject)),
        "ppv": metrics["ppv"],
        "sensitivity": metrics["sensitivity"],
    }
