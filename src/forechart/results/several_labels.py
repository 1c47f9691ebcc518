"""Compute the multi-label metrics of the ICD coding literature."""

from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.results.bootstrap import Estimate, Floats, Resamples, Undefined, interval, ratio, recentred
from forechart.results.scored import Scored

_TOP_K = 5
_DEFAULT_SCORE_THRESHOLD = 0.5


class _F1(NamedTuple):
    """The F1 score with the labels pooled, averaged over labels, and for each label."""

    micro: Estimate
    macro: Estimate
    per_label: Floats  # on the data itself, without resamples
    counts: dict[str, Floats]  # each label's true positives, false positives and false negatives


def micro_metrics(scored: Scored, resamples: Resamples) -> dict[str, Estimate]:
    """Compute the AUROC with all labels pooled."""
    if reason := scored.missing_class_reason:
        return {"micro_auroc": Undefined(reason)}
    auroc, _ = resamples.auroc_and_auprc(scored.subject, scored.score, scored.positive)
    return {"micro_auroc": auroc}


def coding_metrics(
    scored: Scored, resamples: Resamples, labels: list[str], threshold: float | Undefined
) -> tuple[dict[str, Estimate], pl.DataFrame]:
    """Compute the overall metrics, and a table with one row per label.

    F1 is taken at a score of 0.5, and the metrics that end in `_tuned` at the rows' own flags or else the `threshold`.
    """
    metrics = micro_metrics(scored, resamples)
    aurocs, positive_subjects = _auroc_per_label(scored, resamples, len(labels))
    if np.isnan(aurocs[:, 0]).all():
        metrics["macro_auroc"] = Undefined("no label has both outcomes")
    else:
        metrics["macro_auroc"] = _macro_average(aurocs)

    f1 = _f1(scored, scored.score >= _DEFAULT_SCORE_THRESHOLD, resamples, len(labels))
    metrics["micro_f1"], metrics["macro_f1"] = f1.micro, f1.macro
    if len(labels) >= _TOP_K:
        metrics["precision_at_5"] = _precision_at_k(scored, resamples)
    else:
        metrics["precision_at_5"] = Undefined("fewer than 5 labels")
    if isinstance(flagged := scored.flagged(threshold), Undefined):
        metrics["micro_f1_tuned"] = metrics["macro_f1_tuned"] = flagged
    else:
        tuned_f1 = _f1(scored, flagged, resamples, len(labels))
        metrics["micro_f1_tuned"], metrics["macro_f1_tuned"] = tuned_f1.micro, tuned_f1.macro

    lows, highs = zip(*map(interval, aurocs), strict=True)
    label_table = pl.DataFrame(
        {
            "label": labels,
            "positive_subjects": positive_subjects,
            "auroc": aurocs[:, 0],
            "low": lows,
            "high": highs,
            "f1": f1.per_label,
            **f1.counts,
        },
        schema_overrides={"low": pl.Float64, "high": pl.Float64},
    )
    return metrics, label_table.fill_nan(None)


def _auroc_per_label(scored: Scored, resamples: Resamples, label_count: int) -> tuple[Floats, NDArray[np.int64]]:
    """Return each label's AUROC estimate, which is NaN if it lacks a class, and its number of positive subjects."""
    order = np.argsort(scored.label, kind="stable")
    starts = np.searchsorted(scored.label[order], np.arange(label_count + 1))
    aurocs = np.full((label_count, resamples.weights.shape[1]), np.nan)
    positive_subjects = np.zeros(label_count, np.int64)
    for label in range(label_count):
        rows = scored.where(order[starts[label] : starts[label + 1]])
        positive_subjects[label] = len(np.unique(rows.subject[rows.positive]))
        if not rows.missing_class_reason:
            aurocs[label], _ = resamples.auroc_and_auprc(rows.subject, rows.score, rows.positive)
    return aurocs, positive_subjects


def _macro_average(per_label: Floats) -> Floats:
    """Average a metric over the labels for which it is defined.

    A resample loses a third of the labels that one subject has, and those are the hardest, so it would score too high.
    """
    return recentred(ratio(np.nansum(per_label, 0), (~np.isnan(per_label)).sum(0)))


def _f1(scored: Scored, flagged: NDArray[np.bool_], resamples: Resamples, label_count: int) -> _F1:
    """Compute the F1 scores of the `flagged` rows. A label with no positive outcome has none."""

    def count_per_label(rows: NDArray[np.bool_]) -> Floats:
        return resamples.counts_by(scored.label[rows], label_count, scored.subject[rows])

    true_positives = count_per_label(flagged & scored.positive)
    positives = count_per_label(scored.positive)
    predicted_positives = count_per_label(flagged)
    per_label = np.where(positives > 0, ratio(2 * true_positives, positives + predicted_positives), np.nan)
    counts = {
        "true_positives": true_positives[:, 0],
        "false_positives": (predicted_positives - true_positives)[:, 0],
        "false_negatives": (positives - true_positives)[:, 0],
    }
    if not scored.positive.any():
        undefined = Undefined("no positive outcome")
        return _F1(undefined, undefined, per_label[:, 0], counts)
    micro = ratio(2 * true_positives.sum(0), (positives + predicted_positives).sum(0))
    return _F1(micro, _macro_average(per_label), per_label[:, 0], counts)


def _precision_at_k(scored: Scored, resamples: Resamples) -> Floats:
    """Compute the fraction of each moment's top-scoring labels that are positive, averaged over moments.

    Labels that tie for the last places share them, so no order of rows can flatter a model.
    """
    score = pl.col("score")
    labels_above = score.rank("min", descending=True).over("moment").cast(pl.Int64) - 1
    labels_tied = score.rank("max", descending=True).over("moment") - labels_above
    rows = pl.DataFrame({"moment": scored.moment, "score": scored.score})
    fraction_in_top = rows.select(((_TOP_K - labels_above) / labels_tied).clip(0, 1)).to_series().to_numpy()
    _, first_row_of_moment = np.unique(scored.moment, return_index=True)
    moments = resamples.total(scored.subject[first_row_of_moment])
    return ratio(resamples.total(scored.subject, fraction_in_top * scored.positive), _TOP_K * moments)
