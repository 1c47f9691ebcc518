"""Compute the curves and the table of thresholds from operating points that no small count separates.

All of them use the same points, so that subtracting one from another gives no small count either.
"""

from bisect import bisect

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.results.bootstrap import Floats, ratio
from forechart.results.operating_points import MIN_BIN_SIZE, decision_thresholds
from forechart.results.suppression import Suppression

_SIGNIFICANT_FIGURES = 4
_FLAGGED = pl.col("true_positives") + pl.col("false_positives")

_Curve = tuple[Floats, Floats]  # x and y


def separated_points(
    points: pl.DataFrame, suppression: Suppression, shown_elsewhere: tuple[int, int] | None = None
) -> pl.DataFrame:
    """Drop each operating point that a small number of either class separates from one of higher priority.

    The first and last points stay. The nearest point that is kept takes over as a bin's edge or the table's row.
    Points also keep clear of the true and false positives that are `shown_elsewhere` for the same ranking.
    """
    counts = points.select("true_positives", "false_positives").to_numpy()
    kept = [0, points.height - 1]
    for row in points["priority"].arg_sort():
        if row in kept:
            continue
        place = bisect(kept, row)
        before, after = counts[row] - counts[kept[place - 1]], counts[kept[place]] - counts[row]
        apart = np.abs(counts[row] - shown_elsewhere) if shown_elsewhere else ()
        if not suppression.is_small(*before, *after, *apart):
            kept.insert(place, row)
    flagged, priority = counts.sum(axis=1), points["priority"].to_numpy()

    def passed_on(role: str, candidates: list[int]) -> NDArray[np.bool_]:
        distances = np.abs(flagged[points[role].to_numpy(), None] - flagged[candidates])
        return np.isin(kept, np.array(candidates)[distances.argmin(axis=1)])

    # Finer points survive where a class happens to be absent. As edges, they would make bins with a rate of 0 or 1.
    last_edge = priority[points["is_bin_edge"].to_numpy()].max(initial=1)
    coarse = [row for row in kept if priority[row] <= last_edge]
    return points[kept].with_columns(in_table=passed_on("in_table", kept), is_bin_edge=passed_on("is_bin_edge", coarse))


def curves(by_score: pl.DataFrame, by_probability: pl.DataFrame, prevalence: float | None) -> pl.DataFrame:
    """Return `curve`, `x` and `y` for the ROC, precision-recall, calibration and decision curves."""
    by_name = {
        "roc": _roc(by_score),
        "precision_recall": _precision_recall(by_score),
        "calibration_before": _calibration(by_score, prevalence),
        "calibration_after": _calibration(by_probability, prevalence),
    }
    by_name["decision"], by_name["decision_flag_all"] = _decision_curves(by_probability, prevalence)
    lines = [pl.DataFrame({"x": x, "y": y}).with_columns(curve=pl.lit(name)) for name, (x, y) in by_name.items()]
    return pl.concat(lines).with_columns(pl.col("x", "y").round_sig_figs(_SIGNIFICANT_FIGURES))


def threshold_table(points: pl.DataFrame, chosen: float | None, prevalence: float | None) -> pl.DataFrame:
    """Tabulate the chosen threshold beside those that flag about fixed fractions of the moments.

    Only the chosen one was fixed beforehand.
    """
    false_positive_rate, sensitivity = _roc(points)
    true_alerts, false_alerts = _fractions_of_all(points, prevalence)
    table = points.with_columns(
        threshold=pl.when("chosen").then(chosen).otherwise("lowest_flagged"),
        sensitivity=sensitivity,
        specificity=1 - false_positive_rate,
        ppv=pl.Series(ratio(true_alerts, true_alerts + false_alerts), nan_to_null=True),
        alerts_per_1000=1000 * (true_alerts + false_alerts),
    )
    return table.filter(pl.col("chosen") | (pl.col("in_table") & (_FLAGGED > 0))).sort("threshold")


def _column(points: pl.DataFrame, name: str) -> Floats:
    return points[name].to_numpy().astype(np.float64)


def _class_weights(points: pl.DataFrame, prevalence: float | None) -> tuple[float, float]:
    """Return the weight of one positive and of one negative, such that all add up to 1 and have this prevalence."""
    positives, negatives = points["true_positives"][-1], points["false_positives"][-1]
    prevalence = prevalence or positives / (positives + negatives)
    return prevalence / positives, (1 - prevalence) / negatives


def _fractions_of_all(points: pl.DataFrame, prevalence: float | None) -> tuple[Floats, Floats]:
    """Return the true and the false positives as fractions of all moments, at this prevalence."""
    positive_weight, negative_weight = _class_weights(points, prevalence)
    return positive_weight * _column(points, "true_positives"), negative_weight * _column(points, "false_positives")


def _roc(points: pl.DataFrame) -> _Curve:
    true_positives, false_positives = _column(points, "true_positives"), _column(points, "false_positives")
    return false_positives / false_positives[-1], true_positives / true_positives[-1]


def _precision_recall(points: pl.DataFrame) -> _Curve:
    """Return, for each recall, the precision at the highest threshold that reaches it. The line starts level."""
    points = points.filter(pl.col("true_positives") > 0).unique("true_positives", keep="first", maintain_order=True)
    true_positives = _column(points, "true_positives")
    precision = true_positives / (true_positives + _column(points, "false_positives"))
    return np.append(0, true_positives / true_positives[-1]), np.append(precision[0], precision)


def _calibration(points: pl.DataFrame, prevalence: float | None) -> _Curve:
    """Return the mean prediction and the observed rate in each bin that has enough rows."""
    positive_weight, negative_weight = _class_weights(points, prevalence)
    edges = points.filter(pl.col("is_bin_edge") | (_FLAGGED == 0) | (_FLAGGED.max() == _FLAGGED))
    positives, negatives, positive_sums, negative_sums = (
        np.diff(_column(edges, name))[::-1]
        for name in ("true_positives", "false_positives", "positive_sum", "negative_sum")
    )
    weights = positive_weight * positives + negative_weight * negatives
    mean_predicted = (positive_weight * positive_sums + negative_weight * negative_sums) / weights
    has_enough_rows = positives + negatives >= MIN_BIN_SIZE
    return mean_predicted[has_enough_rows], (positive_weight * positives / weights)[has_enough_rows]


def _decision_curves(points: pl.DataFrame, prevalence: float | None) -> tuple[_Curve, _Curve]:
    """Return the net benefit of flagging by the model, at the thresholds that have a point, and of flagging all."""
    true_alerts, false_alerts = _fractions_of_all(points, prevalence)
    grid = decision_thresholds(true_alerts[-1])
    lowest_flagged, highest_unflagged = _column(points, "lowest_flagged"), _column(points, "highest_unflagged")
    thresholds = np.union1d(grid, lowest_flagged[(lowest_flagged > 0) & (lowest_flagged < grid[-1])])
    is_point_of = (highest_unflagged < thresholds[:, None]) & (thresholds[:, None] <= lowest_flagged)
    with_point, rows = np.nonzero(is_point_of)

    def net_benefit(at: Floats, true: Floats, false: Floats) -> _Curve:
        return at, true - false * at / (1 - at)

    by_model = net_benefit(thresholds[with_point], true_alerts[rows], false_alerts[rows])
    return by_model, net_benefit(grid, true_alerts[-1], false_alerts[-1])
