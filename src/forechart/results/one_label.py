"""Metrics for one outcome: discrimination, calibration, and what a threshold does."""

import numpy as np

from forechart.results.bootstrap import Estimate, Floats, Resamples, Undefined, ratio
from forechart.results.scored import Scored

_AT_PER_THRESHOLD = ("sensitivity", "specificity", "accuracy", "ppv", "npv", "alerts_per_1000")
CALIBRATION_BINS = 10


def ranking_metrics(scored: Scored, resamples: Resamples) -> dict[str, Estimate]:
    if reason := scored.lacks_a_class:
        return dict.fromkeys(["auroc", "auprc"], Undefined(reason))
    auroc, auprc = resamples.areas(scored.subject, scored.score, scored.positive)
    return {"auroc": auroc, "auprc": auprc}


def subject_metrics(scored: Scored, resamples: Resamples) -> dict[str, Estimate]:
    """Each subject once, by their mean score. Their highest would reward mere attendance."""
    subjects, of_subject, moments = np.unique(scored.subject, return_inverse=True, return_counts=True)
    if len(subjects) == len(scored.subject):
        return {}
    positive = np.bincount(of_subject, scored.positive) > 0
    if positive.all() or not positive.any():
        return {"auroc_by_patient": Undefined("all subjects have the same outcome")}
    means = (np.bincount(of_subject, scored.score) / moments).round(12)
    return {"auroc_by_patient": resamples.areas(subjects, means, positive)[0]}


def calibration_metrics(scored: Scored, resamples: Resamples, prevalence: float | None) -> dict[str, Estimate]:
    if scored.probability.min() < 0 or scored.probability.max() > 1:
        return dict.fromkeys(
            ["brier", "calibration_error", "observed_over_expected"],
            Undefined("scores are not probabilities"),
        )
    weights = scored.row_weights(prevalence)
    errors = scored.positive - scored.probability
    total = resamples.total(scored.subject, weights)
    bins = equal_bins(scored.probability)
    gaps = [np.abs(resamples.total(scored.subject, weights * errors * (bins == own))) for own in np.unique(bins)]
    expected = resamples.total(scored.subject, weights * scored.probability)
    return {
        "brier": ratio(resamples.total(scored.subject, weights * errors**2), total),
        "calibration_error": ratio(np.sum(gaps, axis=0), total),
        "observed_over_expected": ratio(resamples.total(scored.subject, weights * scored.positive), expected),
    }


def equal_bins(probabilities: Floats, bins: int = CALIBRATION_BINS) -> np.typing.NDArray[np.intp]:
    return np.searchsorted(np.quantile(probabilities, np.linspace(0, 1, bins + 1)[1:-1]), probabilities, "right")


def threshold_metrics(
    scored: Scored, resamples: Resamples, threshold: Estimate | float, prevalence: float | None
) -> dict[str, Estimate]:
    if not isinstance(threshold, float):
        return dict.fromkeys(_AT_PER_THRESHOLD, threshold)
    flagged, positive = scored.probability >= threshold, scored.positive
    hits, false_alarms, missed, cleared = (
        resamples.total(scored.subject[rows])
        for rows in (flagged & positive, flagged & ~positive, ~flagged & positive, ~flagged & ~positive)
    )
    moments = hits + false_alarms + missed + cleared
    sensitivity, specificity = ratio(hits, hits + missed), ratio(cleared, cleared + false_alarms)
    metrics: dict[str, Estimate] = {
        "sensitivity": sensitivity if positive.any() else Undefined("no positive outcome"),
        "specificity": specificity if not positive.all() else Undefined("no negative outcome"),
        "accuracy": ratio(hits + cleared, moments),
        "ppv": ratio(hits, hits + false_alarms) if flagged.any() else Undefined("nothing is flagged"),
        "npv": ratio(cleared, cleared + missed) if not flagged.all() else Undefined("everything is flagged"),
        "alerts_per_1000": 1000 * ratio(hits + false_alarms, moments),
    }
    if prevalence:
        alerts = prevalence * sensitivity + (1 - prevalence) * (1 - specificity)
        metrics["ppv_at_prevalence"] = ratio(prevalence * sensitivity, alerts)
        metrics["npv_at_prevalence"] = ratio((1 - prevalence) * specificity, 1 - alerts)
        metrics["alerts_per_1000_at_prevalence"] = 1000 * alerts
    return metrics
