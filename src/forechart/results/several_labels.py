"""Metrics of the ICD coding literature."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.results.bootstrap import Estimate, Floats, Resamples, Undefined, interval, ratio
from forechart.results.scored import Scored

_TOP = 5


def micro_metrics(scored: Scored, resamples: Resamples) -> dict[str, Estimate]:
    if reason := scored.lacks_a_class:
        return {"micro_auroc": Undefined(reason)}
    return {"micro_auroc": resamples.areas(scored.subject, scored.score, scored.positive)[0]}


def coding_metrics(
    scored: Scored, resamples: Resamples, labels: list[str], threshold: Estimate | float
) -> tuple[dict[str, Estimate], pl.DataFrame]:
    """The metrics, and a row for each label. F1 is at a score of 0.5, and `_tuned` at the threshold."""
    metrics = micro_metrics(scored, resamples)
    order = np.argsort(scored.label, kind="stable")
    bounds = np.searchsorted(scored.label[order], np.arange(len(labels) + 1))
    aurocs = np.full((len(labels), resamples.weights.shape[1]), np.nan)
    positives = np.zeros(len(labels), np.int64)
    for label in range(len(labels)):
        own = scored.where(order[bounds[label] : bounds[label + 1]])
        positives[label] = len(np.unique(own.subject[own.positive]))
        if not own.lacks_a_class:
            aurocs[label] = resamples.areas(own.subject, own.score, own.positive)[0]
    metrics["macro_auroc"] = (
        _mean_of_defined(aurocs) if (~np.isnan(aurocs[:, 0])).any() else Undefined("no label has both outcomes")
    )

    metrics["micro_f1"], metrics["macro_f1"], f1s = _f1(scored, scored.score >= 0.5, resamples, len(labels))
    metrics["precision_at_5"] = (
        _precision_at_top(scored, resamples) if len(labels) >= _TOP else Undefined("fewer than 5 labels")
    )
    if isinstance(threshold, float):
        metrics["micro_f1_tuned"], metrics["macro_f1_tuned"], _ = _f1(
            scored, scored.probability >= threshold, resamples, len(labels)
        )
    else:
        metrics["micro_f1_tuned"] = metrics["macro_f1_tuned"] = threshold
    lows, highs = zip(*map(interval, aurocs), strict=True)
    by_label = pl.DataFrame(
        {
            "label": labels,
            "positive_subjects": positives,
            "auroc": aurocs[:, 0],
            "low": lows,
            "high": highs,
            "f1": f1s,
        },
        schema_overrides={"low": pl.Float64, "high": pl.Float64},
    )
    return metrics, by_label.fill_nan(None)


def _mean_of_defined(by_label: Floats) -> Floats:
    return ratio(np.nansum(by_label, 0), (~np.isnan(by_label)).sum(0))


def _f1(
    scored: Scored, flagged: NDArray[np.bool_], resamples: Resamples, labels: int
) -> tuple[Estimate, Estimate, Floats]:
    hits, true, raised = (
        resamples.counts_by(scored.label[rows], labels, scored.subject[rows])
        for rows in (flagged & scored.positive, scored.positive, flagged)
    )
    by_label = np.where(true > 0, ratio(2 * hits, true + raised), np.nan)
    if not scored.positive.any():
        return Undefined("no positive outcome"), Undefined("no positive outcome"), by_label[:, 0]
    return ratio(2 * hits.sum(0), (true + raised).sum(0)), _mean_of_defined(by_label), by_label[:, 0]


def _precision_at_top(scored: Scored, resamples: Resamples) -> Floats:
    """Labels that tie for the last places share them, so no order of rows can flatter a model."""
    score = pl.col("score")
    above = score.rank("min", descending=True).over("moment").cast(pl.Int64) - 1
    tied = score.rank("max", descending=True).over("moment") - above
    rows = pl.DataFrame({"moment": scored.moment, "score": scored.score})
    share = rows.select(((_TOP - above) / tied).clip(0, 1)).to_series().to_numpy()
    moments = resamples.total(scored.subject[np.unique(scored.moment, return_index=True)[1]])
    return ratio(resamples.total(scored.subject, share * scored.positive), _TOP * moments)
