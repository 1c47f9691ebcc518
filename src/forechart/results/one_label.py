"""Compute the metrics for one label: discrimination, calibration, and performance at a threshold."""

import numpy as np
from numpy.typing import NDArray

from forechart.results.bootstrap import Estimate, Floats, Resamples, Undefined, off_the_boundary, ratio
from forechart.results.scored import Scored

CALIBRATION_BINS = 10
CALIBRATION_METRICS = ("brier", "calibration_error", "observed_over_expected")
NOT_PROBABILITIES = Undefined("scores are not probabilities")
NO_THRESHOLD = Undefined("no threshold was given")
_THRESHOLD_METRICS = ("sensitivity", "specificity", "accuracy", "ppv", "npv", "alerts_per_1000")
_STANDARD_ERRORS_SHRUNK = 1.5
_MEAN_SCORE_DECIMALS = 12  # so that rounding error cannot break a tie between equal means


def ranking_metrics(scored: Scored, resamples: Resamples) -> dict[str, Estimate]:
    """Compute the AUROC and AUPRC over all moments."""
    if reason := scored.missing_class_reason:
        return dict.fromkeys(["auroc", "auprc"], Undefined(reason))
    auroc, auprc = resamples.auroc_and_auprc(scored.subject, scored.score, scored.positive)
    return {"auroc": auroc, "auprc": auprc}


def subject_metrics(scored: Scored, resamples: Resamples) -> dict[str, Estimate]:
    """Compute the AUROC with each subject counted once, by their mean score, if any has several moments.

    Their highest score would reward mere attendance.
    """
    subjects, subject_index, moment_counts = np.unique(scored.subject, return_inverse=True, return_counts=True)
    if len(subjects) == len(scored.subject):
        return {}
    ever_positive = np.bincount(subject_index, scored.positive) > 0
    if ever_positive.all() or not ever_positive.any():
        return {"auroc_by_patient": Undefined("all subjects have the same outcome")}
    mean_scores = (np.bincount(subject_index, scored.score) / moment_counts).round(_MEAN_SCORE_DECIMALS)
    auroc, _ = resamples.auroc_and_auprc(subjects, mean_scores, ever_positive)
    return {"auroc_by_patient": auroc}


def calibration_metrics(scored: Scored, resamples: Resamples, prevalence: float | None) -> dict[str, Estimate]:
    """Compute the Brier score, the expected calibration error and the ratio of observed to expected outcomes.

    With a `prevalence`, the rows are reweighted to it.
    """
    if not scored.has_probabilities:
        return dict.fromkeys(CALIBRATION_METRICS, NOT_PROBABILITIES)
    weights = scored.row_weights(prevalence)
    total_weight = resamples.total(scored.subject, weights)
    errors = scored.positive - scored.probability
    _, bins = np.unique(_quantile_bins(scored.probability), return_inverse=True)
    bin_errors = [resamples.total(scored.subject, weights * errors * (bins == number)) for number in np.unique(bins)]
    variances = weights * scored.probability * (1 - scored.probability)
    errors_if_calibrated = np.sqrt(np.bincount(bins, variances)) / weights.sum()
    observed = resamples.total(scored.subject, weights * scored.positive)
    expected = resamples.total(scored.subject, weights * scored.probability)
    return {
        "brier": ratio(resamples.total(scored.subject, weights * errors**2), total_weight),
        "calibration_error": _sum_of_gaps(ratio(np.array(bin_errors), total_weight), errors_if_calibrated),
        "observed_over_expected": ratio(observed, expected),
    }


def _sum_of_gaps(gaps: Floats, least_errors: Floats) -> Floats:
    """Estimate the sum of the bins' absolute gaps. `gaps` has one estimate per bin.

    Noise adds to an absolute gap, and resampling adds it again, so this sum's own percentiles lie too high and never
    reach zero. Each resample gives instead the sum less the error that its noise would cause: the basic bootstrap.
    For the lower end, that noise is added to gaps that are shrunk towards zero, where it inflates them most. It has
    at least the standard errors `least_errors`, since resampling a bin that has no case finds hardly any noise.
    """
    gap, noise = gaps[:, :1], gaps[:, 1:] - gaps[:, :1]
    value = np.abs(gap).sum()
    noise = noise[:, ~np.isnan(noise).any(axis=0)]
    if 2 * noise.shape[1] <= gaps.shape[1]:
        return np.append(value, np.full(gaps.shape[1] - 1, np.nan))
    resampled_errors = noise.std(axis=1, keepdims=True)
    errors = np.maximum(resampled_errors, least_errors[:, None])
    widened = noise * np.nan_to_num(ratio(errors, resampled_errors))
    shrunk = np.sign(gap) * (np.abs(gap) - _STANDARD_ERRORS_SHRUNK * errors).clip(0)
    lower = np.sort(value - (np.abs(shrunk + widened) - np.abs(shrunk)).sum(axis=0)).clip(0, value)
    upper = np.sort(value - (np.sign(gap) * noise).sum(axis=0)).clip(value, 1)
    half = len(lower) // 2
    return np.concatenate([[value], lower[:half], upper[half:], np.full(gaps.shape[1] - 1 - len(lower), np.nan)])


def _quantile_bins(probabilities: Floats) -> NDArray[np.intp]:
    """Assign each probability to one of ten bins of about equal size."""
    inner_edges = np.quantile(probabilities, np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1])
    return np.searchsorted(inner_edges, probabilities, "right")


def threshold_metrics(
    scored: Scored, resamples: Resamples, threshold: float | Undefined, prevalence: float | None
) -> dict[str, Estimate]:
    """Compute the metrics of the predictions' own flags, or else of flagging from a threshold on the probability.

    If there is no flag and the threshold is undefined, so are the metrics, for the same reason.
    """
    flagged = scored.flagged(threshold)
    if isinstance(flagged, Undefined):
        return dict.fromkeys(_THRESHOLD_METRICS, flagged)
    positive = scored.positive
    true_positives = resamples.total(scored.subject[flagged & positive])
    false_positives = resamples.total(scored.subject[flagged & ~positive])
    false_negatives = resamples.total(scored.subject[~flagged & positive])
    true_negatives = resamples.total(scored.subject[~flagged & ~positive])
    fractions = confusion_metrics(true_positives, false_positives, false_negatives, true_negatives, prevalence)
    metrics: dict[str, Estimate] = {**fractions}
    for metric, denominator, reason in (
        ("sensitivity", positive, "no positive outcome"),
        ("specificity", ~positive, "no negative outcome"),
        ("ppv", flagged, "nothing is flagged"),
        ("npv", ~flagged, "everything is flagged"),
    ):
        if not denominator.any():
            metrics[metric] = Undefined(reason)
        elif metric in ("sensitivity", "specificity"):
            metrics[metric] = off_the_boundary(fractions[metric], resamples.count_persons(scored.subject[denominator]))
    return metrics


def confusion_metrics(
    true_positives: Floats,
    false_positives: Floats,
    false_negatives: Floats,
    true_negatives: Floats,
    prevalence: float | None,
) -> dict[str, Floats]:
    """Compute the metrics that follow from a confusion matrix."""
    moments = true_positives + false_positives + false_negatives + true_negatives
    sensitivity = ratio(true_positives, true_positives + false_negatives)
    specificity = ratio(true_negatives, true_negatives + false_positives)
    metrics = {
        "sensitivity": sensitivity,
        "specificity": specificity,
        "accuracy": ratio(true_positives + true_negatives, moments),
        "ppv": ratio(true_positives, true_positives + false_positives),
        "npv": ratio(true_negatives, true_negatives + false_negatives),
        "alerts_per_1000": 1000 * ratio(true_positives + false_positives, moments),
    }
    if prevalence:
        metrics |= _metrics_at_prevalence(sensitivity, specificity, prevalence)
    return metrics


def _metrics_at_prevalence(sensitivity: Floats, specificity: Floats, prevalence: float) -> dict[str, Floats]:
    """Compute, by Bayes' rule, the predictive values and the alert rate in a population with this prevalence."""
    alert_rate = prevalence * sensitivity + (1 - prevalence) * (1 - specificity)
    return {
        "ppv_at_prevalence": ratio(prevalence * sensitivity, alert_rate),
        "npv_at_prevalence": ratio((1 - prevalence) * specificity, 1 - alert_rate),
        "alerts_per_1000_at_prevalence": 1000 * alert_rate,
    }
