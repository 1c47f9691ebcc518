"""Curves and the threshold table, thinned to what a figure can show."""

import numpy as np
import polars as pl
from sklearn.metrics import precision_recall_curve, roc_curve

from forechart.results.bootstrap import ratio
from forechart.results.one_label import CALIBRATION_BINS, equal_bins
from forechart.results.scored import Scored

_POINTS = 101
_MOST_ROWS = 2_000_000
_SUBJECTS_PER_BIN = 30
_FLAGGED_SHARES = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5)


def curves(scored: Scored, prevalence: float | None, *, decisions: bool) -> pl.DataFrame:
    """`curve, x, y`, for roc, precision_recall, calibration_before, calibration_after and decision curves."""
    if len(scored.score) > _MOST_ROWS:
        scored = scored.where(np.random.default_rng(0).choice(len(scored.score), _MOST_ROWS, replace=False))
    if scored.lacks_a_class:
        return pl.DataFrame()
    grid = np.linspace(0, 1, _POINTS)
    false_alarms, hits, _ = roc_curve(scored.positive, scored.score)
    precision, recall, _ = precision_recall_curve(scored.positive, scored.score)
    lines = {
        "roc": (np.append(0, grid**2), np.append(0, np.interp(grid**2, false_alarms, hits))),
        "precision_recall": (grid[1:], precision[::-1][np.searchsorted(recall[::-1], grid[1:] - 1e-12)]),
    }
    weights = scored.row_weights(prevalence)
    count = int(np.clip(len(np.unique(scored.subject)) // _SUBJECTS_PER_BIN, 1, CALIBRATION_BINS))
    for name, values in (("calibration_before", scored.score), ("calibration_after", scored.probability)):
        # With many labels nearly all scores are low, and bins of equal size would hide the upper range.
        bins = (
            equal_bins(values, count)
            if decisions
            else (values * CALIBRATION_BINS).astype(np.intp).clip(0, CALIBRATION_BINS - 1)
        )
        totals, filled = np.bincount(bins, weights), np.bincount(bins) >= _SUBJECTS_PER_BIN
        lines[name] = (
            ratio(np.bincount(bins, weights * values), totals)[filled],
            ratio(np.bincount(bins, weights * scored.positive), totals)[filled],
        )
    if decisions:
        rate = np.average(scored.positive, weights=weights)
        risks = np.linspace(0, min(0.95, 4 * rate), _POINTS // 2)[1:]
        gains = [
            np.where(scored.positive, 1, -risk / (1 - risk))[scored.probability >= risk]
            @ weights[scored.probability >= risk]
            for risk in risks
        ]
        lines["decision"] = risks, np.array(gains) / weights.sum()
        lines["decision_flag_all"] = risks, rate - (1 - rate) * risks / (1 - risks)
    return pl.concat(
        [pl.DataFrame({"x": x, "y": y}).with_columns(curve=pl.lit(name)) for name, (x, y) in lines.items()]
    )


def threshold_table(scored: Scored, chosen: float | None, prevalence: float | None) -> pl.DataFrame:
    """What other thresholds would have done. Only the chosen one was fixed beforehand."""
    if scored.lacks_a_class:
        return pl.DataFrame()
    weights = scored.row_weights(prevalence)
    others = np.quantile(scored.probability, 1 - np.array(_FLAGGED_SHARES), method="higher").tolist()
    rows = []
    for threshold in sorted({*others, *([] if chosen is None else [chosen])}):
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
