"""Compute the curves and the threshold table, with no more points than a figure can show."""

import numpy as np
import polars as pl
from sklearn.metrics import precision_recall_curve, roc_curve

from forechart.results.bootstrap import Floats, ratio
from forechart.results.one_label import CALIBRATION_BINS, quantile_bins
from forechart.results.scored import Scored

_POINTS_PER_CURVE = 101
_MAX_ROWS = 2_000_000
_MIN_BIN_SIZE = 30
_RECALL_TOLERANCE = 1e-12  # so that rounding cannot skip a recall that equals a grid point
# The decision curve covers risk thresholds up to this multiple of the prevalence, and never above the maximum.
_DECISION_PREVALENCE_MULTIPLE = 4
_MAX_DECISION_THRESHOLD = 0.95
_FLAGGED_FRACTIONS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5)

_Curve = tuple[Floats, Floats]  # x and y


def curves(scored: Scored, prevalence: float | None, *, decisions: bool) -> pl.DataFrame:
    """Return `curve`, `x` and `y` for the ROC, precision-recall and calibration curves.

    `decisions` is for a single label. It adds the decision curves, and calibrates in bins of equal size.
    """
    if len(scored.score) > _MAX_ROWS:
        scored = scored.where(np.random.default_rng(0).choice(len(scored.score), _MAX_ROWS, replace=False))
    if scored.missing_class_reason:
        return pl.DataFrame()
    weights = scored.row_weights(prevalence)
    # With many labels nearly all scores are low, and bins of equal size would hide the upper range.
    quantile_bin_count = _quantile_bin_count(scored) if decisions else None
    curve_by_name = {
        "roc": _roc(scored),
        "precision_recall": _precision_recall(scored),
        "calibration_before": _calibration(scored, scored.score, weights, quantile_bin_count),
        "calibration_after": _calibration(scored, scored.probability, weights, quantile_bin_count),
    }
    if decisions:
        curve_by_name["decision"], curve_by_name["decision_flag_all"] = _decision_curves(scored, weights)
    return pl.concat(
        [pl.DataFrame({"x": x, "y": y}).with_columns(curve=pl.lit(name)) for name, (x, y) in curve_by_name.items()]
    )


def _roc(scored: Scored) -> _Curve:
    """Interpolate the ROC curve from the origin, on a grid that is finest at low false positive rates."""
    false_positive_rates, true_positive_rates, _ = roc_curve(scored.positive, scored.score)
    grid = np.linspace(0, 1, _POINTS_PER_CURVE) ** 2
    return np.append(0, grid), np.append(0, np.interp(grid, false_positive_rates, true_positive_rates))


def _precision_recall(scored: Scored) -> _Curve:
    """Return, for each recall on a grid, the precision at the highest threshold that reaches it."""
    precision, recall, _ = precision_recall_curve(scored.positive, scored.score)
    precision, recall = precision[::-1], recall[::-1]  # by rising recall
    grid = np.linspace(0, 1, _POINTS_PER_CURVE)[1:]
    return grid, precision[np.searchsorted(recall, grid - _RECALL_TOLERANCE)]


def _quantile_bin_count(scored: Scored) -> int:
    """Choose as many calibration bins as the subjects can fill."""
    return int(np.clip(len(np.unique(scored.subject)) // _MIN_BIN_SIZE, 1, CALIBRATION_BINS))


def _calibration(scored: Scored, predicted: Floats, weights: Floats, quantile_bin_count: int | None) -> _Curve:
    """Return the mean prediction and the observed rate in each bin that has enough rows.

    Without a `quantile_bin_count`, the bins have equal widths.
    """
    if quantile_bin_count is None:
        bins = (predicted * CALIBRATION_BINS).astype(np.intp).clip(0, CALIBRATION_BINS - 1)
    else:
        bins = quantile_bins(predicted, quantile_bin_count)
    bin_weights = np.bincount(bins, weights)
    mean_predicted = ratio(np.bincount(bins, weights * predicted), bin_weights)
    observed_rate = ratio(np.bincount(bins, weights * scored.positive), bin_weights)
    has_enough_rows = np.bincount(bins) >= _MIN_BIN_SIZE
    return mean_predicted[has_enough_rows], observed_rate[has_enough_rows]


def _decision_curves(scored: Scored, weights: Floats) -> tuple[_Curve, _Curve]:
    """Return the net benefit at each risk threshold: of flagging by the model, and of flagging everyone."""
    prevalence = np.average(scored.positive, weights=weights)
    max_threshold = min(_MAX_DECISION_THRESHOLD, _DECISION_PREVALENCE_MULTIPLE * prevalence)
    thresholds = np.linspace(0, max_threshold, _POINTS_PER_CURVE // 2)[1:]
    total_benefits = []
    for threshold in thresholds:
        flagged = scored.probability >= threshold
        false_positive_cost = threshold / (1 - threshold)
        total_benefits.append(np.where(scored.positive, 1, -false_positive_cost)[flagged] @ weights[flagged])
    by_model = np.array(total_benefits) / weights.sum()
    flagging_all = prevalence - (1 - prevalence) * thresholds / (1 - thresholds)
    return (thresholds, by_model), (thresholds, flagging_all)


def threshold_table(scored: Scored, chosen: float | None, prevalence: float | None) -> pl.DataFrame:
    """Tabulate the chosen threshold beside those that flag fixed fractions of the moments.

    Only the chosen one was fixed beforehand.
    """
    if scored.missing_class_reason:
        return pl.DataFrame()
    weights = scored.row_weights(prevalence)
    thresholds = set(np.quantile(scored.probability, 1 - np.array(_FLAGGED_FRACTIONS), method="higher").tolist())
    if chosen is not None:
        thresholds.add(chosen)
    rows = []
    for threshold in sorted(thresholds):
        flagged = scored.probability >= threshold
        rows.append(
            {
                "threshold": threshold,
                "chosen": threshold == chosen,
                "sensitivity": flagged[scored.positive].mean(),
                "specificity": 1 - flagged[~scored.positive].mean(),
                "ppv": np.average(scored.positive[flagged], weights=weights[flagged]) if flagged.any() else None,
                "alerts_per_1000": 1000 * np.average(flagged, weights=weights),
            }
        )
    return pl.DataFrame(rows)
