"""Compute the multi-label metrics of the ICD coding literature."""

from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.results.bootstrap import Estimate, Floats, Resamples, Undefined, interval, ratio, recentred
from forechart.results.scored import Scored

UNSEEN_COUNTS = ("unseen_codes", "unseen_positives", "subjects_with_unseen_codes")
_TOP_K = (5, 8, 15)
_DEFAULT_SCORE_THRESHOLD = 0.5
_OF_FLAGS = ("micro_f1", "macro_f1", "micro_precision", "micro_recall")


class _F1(NamedTuple):
    """The F1 score, precision and recall of some flags."""

    overall: dict[str, Estimate]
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

    F1, precision and recall are taken at a score of 0.5, and those that end in `_tuned` at the rows' own flags or else
    the `threshold`.
    """
    metrics = micro_metrics(scored, resamples)
    aurocs, positive_subjects = _auroc_per_label(scored, resamples, len(labels))
    if np.isnan(aurocs[:, 0]).all():
        metrics["macro_auroc"] = Undefined("no label has both outcomes")
    else:
        metrics["macro_auroc"] = _macro_average(aurocs)

    f1 = _f1(scored, scored.score >= _DEFAULT_SCORE_THRESHOLD, resamples, len(labels))
    metrics |= f1.overall | _ranking_metrics(scored, resamples, len(labels))
    if isinstance(flagged := scored.flagged(threshold), Undefined):
        tuned: dict[str, Estimate] = dict.fromkeys(_OF_FLAGS, flagged)
    else:
        tuned = _f1(scored, flagged, resamples, len(labels)).overall
    metrics |= {f"{name}_tuned": estimate for name, estimate in tuned.items()} | _unseen_counts(scored, len(labels))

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
    aurocs = np.full((label_count, 1 + resamples.count), np.nan)
    positive_subjects = np.zeros(label_count, np.int64)
    for label in range(label_count):
        rows = scored.where(order[starts[label] : starts[label + 1]])
        positive_subjects[label] = len(np.unique(rows.subject[rows.positive]))
        if not rows.missing_class_reason:
            aurocs[label], _ = resamples.auroc_and_auprc(rows.subject, rows.score, rows.positive)
        elif rows.positive.any() and not rows.score.any():  # an unseen code, whose negatives would all score 0 too
            aurocs[label] = np.where(resamples.total(rows.subject) > 0, 0.5, np.nan)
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
        return _F1(dict.fromkeys(_OF_FLAGS, Undefined("no positive outcome")), per_label[:, 0], counts)
    correct, actual, predicted = true_positives.sum(0), positives.sum(0), predicted_positives.sum(0)
    overall: dict[str, Estimate] = {
        "micro_f1": ratio(2 * correct, actual + predicted),
        "macro_f1": _macro_average(per_label),
        "micro_precision": ratio(correct, predicted) if flagged.any() else Undefined("nothing is flagged"),
        "micro_recall": ratio(correct, actual),
    }
    return _F1(overall, per_label[:, 0], counts)


def _never_scored(scored: Scored, label_count: int) -> NDArray[np.bool_]:
    """Return whether each row is a positive of a label that has a score of 0 throughout, as an unseen code does."""
    is_scored = np.bincount(scored.label[scored.score != 0], minlength=label_count) > 0
    never_scored: NDArray[np.bool_] = scored.positive & ~is_scored[scored.label]
    return never_scored


def _unseen_counts(scored: Scored, label_count: int) -> dict[str, Estimate]:
    """Count the unseen codes, their positive outcomes and their subjects, if there are any. Counts have no interval."""
    unseen = scored.where(_never_scored(scored, label_count))
    counts = (len(np.unique(unseen.label)), len(unseen.label), len(np.unique(unseen.subject)))
    return {name: np.array([count], np.float64) for name, count in zip(UNSEEN_COUNTS, counts, strict=True) if count}


def _ranking_metrics(scored: Scored, resamples: Resamples, label_count: int) -> dict[str, Estimate]:
    """Rank each moment's labels, and average over moments the precision at k and the average precision.

    Labels that tie share their places, so no order of rows can flatter a model. An unseen code, which has rows only
    where it is positive, has no place at all.
    """
    has_negatives = np.bincount(scored.label[~scored.positive], minlength=label_count) > 0
    is_unranked = _never_scored(scored, label_count) & ~has_negatives[scored.label]
    score = pl.when(~pl.col("is_unranked")).then("score")
    last_place = score.rank("max", descending=True).over("moment").cast(pl.Int64)
    positives = (
        pl.DataFrame({name: getattr(scored, name) for name in ("subject", "moment", "score", "positive")})
        .with_columns(is_unranked=is_unranked)
        .with_columns(above=score.rank("min", descending=True).over("moment").cast(pl.Int64) - 1, last_place=last_place)
        .filter("positive")
        .with_columns(precision=last_place / pl.col("last_place"))  # the same rank, now among positives
    )
    _, first_row_of_moment = np.unique(scored.moment, return_index=True)
    moments = resamples.total(scored.subject[first_row_of_moment])
    ranked_labels = len(np.unique(scored.label[~is_unranked]))

    metrics: dict[str, Estimate] = {}
    for k in _TOP_K:
        fraction_in_top = ((k - pl.col("above")) / (pl.col("last_place") - pl.col("above"))).clip(0, 1).fill_null(0)
        true_positives = resamples.total(
            positives["subject"].to_numpy(), positives.select(fraction_in_top).to_series().to_numpy()
        )
        is_defined = ranked_labels >= k
        metrics[f"precision_at_{k}"] = (
            ratio(true_positives, k * moments) if is_defined else Undefined(f"fewer than {k} labels")
        )
    per_moment = positives.group_by("subject", "moment", maintain_order=True).agg(
        pl.col("precision").fill_null(0).mean()
    )
    subjects = per_moment["subject"].to_numpy()
    mean = ratio(resamples.total(subjects, per_moment["precision"].to_numpy()), resamples.total(subjects))
    return metrics | {"mean_average_precision": mean if per_moment.height else Undefined("no positive outcome")}
