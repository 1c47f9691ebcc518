"""Count the true and false positives at some hundreds of thresholds. Every curve is drawn from these counts."""

from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.results.bootstrap import Floats, Undefined
from forechart.results.one_label import CALIBRATION_BINS
from forechart.results.scored import Scored

MIN_BIN_SIZE = 30
_FLAGGED_FRACTIONS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5)  # of the table of thresholds
_GRID_STEPS = 128
_DECISION_STEPS = 50
# The decision curve covers risk thresholds up to this multiple of the prevalence, and never above the maximum.
_DECISION_PREVALENCE_MULTIPLE = 4
_MAX_DECISION_THRESHOLD = 0.95

Counts = NDArray[np.int64]


class _Ranking(NamedTuple):
    """Predictions from the highest down."""

    values: Floats
    positive: NDArray[np.bool_]

    @classmethod
    def of(cls, values: Floats, positive: NDArray[np.bool_]) -> "_Ranking":
        order = np.argsort(-values)
        return cls(values[order], positive[order])

    def flagged_at(self, thresholds: Floats | list[float]) -> Counts:
        """Count the predictions that reach each threshold."""
        return len(self.values) - np.searchsorted(self.values[::-1], thresholds, "left")

    def with_ties(self, flagged: Counts) -> Counts:
        """Raise each number of flagged predictions to include those that tie with the last."""
        return np.where(flagged > 0, self.flagged_at(self.values[flagged - 1]), 0)


def confusion_matrix(scored: Scored, threshold: float | Undefined) -> pl.DataFrame:
    """Return the row of `MetricTables.confusion`, if the predictions have flags or a threshold."""
    flagged, positive = scored.flagged(threshold), scored.positive
    if isinstance(flagged, Undefined):
        return pl.DataFrame()
    cells = {
        "true_positives": flagged & positive,
        "false_positives": flagged & ~positive,
        "false_negatives": ~flagged & positive,
        "true_negatives": ~flagged & ~positive,
    }
    return pl.DataFrame(cells).sum()


def operating_points(
    scored: Scored, threshold: float | Undefined, prevalence: float | None, *, one_label: bool
) -> pl.DataFrame:
    """Return the rows of `MetricTables.operating_points`, from flagging nothing to flagging everything.

    Scores and probabilities are cut at the same ranks. So if they are in the same order, they have the same points.
    No point is `chosen` if the flags do not follow one threshold, as when each fold has its own.
    """
    if scored.missing_class_reason:
        return pl.DataFrame()
    rankings = {by: _Ranking.of(getattr(scored, by), scored.positive) for by in ("probability", "score")}
    probabilities, rows = rankings["probability"], len(scored.score)
    chosen = [] if isinstance(threshold, Undefined) else [threshold]
    if chosen and scored.flag is not None and (scored.flag != (scored.probability >= chosen[0])).any():
        chosen = []
    at_chosen = probabilities.flagged_at(chosen)
    in_table = _of_fractions(np.array(_FLAGGED_FRACTIONS), rows)
    bin_edges = {by: _bin_edges(ranking, len(np.unique(scored.subject)), one_label) for by, ranking in rankings.items()}
    decisions = decision_thresholds(prevalence or float(scored.positive.mean())) if one_label else np.empty(0)
    by_priority = np.concatenate(
        [[0, rows], at_chosen, in_table, *bin_edges.values(), _grid(probabilities), probabilities.flagged_at(decisions)]
    )
    tables = []
    for by, ranking in rankings.items():
        flagged, priority = np.unique(ranking.with_ties(by_priority), return_index=True)
        tables.append(
            _count(ranking, flagged).with_columns(
                by=pl.lit(by),
                priority=priority,
                chosen=np.isin(flagged, at_chosen) & (by == "probability"),
                in_table=np.isin(flagged, ranking.with_ties(in_table)),
                is_bin_edge=np.isin(flagged, ranking.with_ties(bin_edges[by])),
            )
        )
    return pl.concat(tables)


def decision_thresholds(prevalence: float) -> Floats:
    """Return the risk thresholds of the decision curve."""
    highest = min(_MAX_DECISION_THRESHOLD, _DECISION_PREVALENCE_MULTIPLE * prevalence)
    return np.linspace(0, highest, _DECISION_STEPS)[1:]


def _of_fractions(fractions: Floats, rows: int) -> Counts:
    return np.ceil(fractions * rows).astype(np.int64)


def _bin_edges(ranking: _Ranking, subjects: int, one_label: bool) -> Counts:
    """Return the ranks between calibration bins: as many of equal size as the subjects fill, or of equal width.

    With many labels nearly all scores are low, and bins of equal size would hide the upper range.
    """
    if not one_label:
        return ranking.flagged_at(np.arange(1, CALIBRATION_BINS) / CALIBRATION_BINS)
    bins = int(np.clip(subjects // MIN_BIN_SIZE, 1, CALIBRATION_BINS))
    return _of_fractions(np.arange(1, bins) / bins, len(ranking.values))


def _grid(ranking: _Ranking) -> Counts:
    """Return ranks for the ROC and precision-recall curves: the halves first, then the quarters, and so on.

    One grid is finest at the highest scores, and the other is even in recall.
    """
    steps = np.arange(1, _GRID_STEPS)
    power_of_two_in_step = steps & -steps
    fractions = steps[np.argsort(-power_of_two_in_step, kind="stable")] / _GRID_STEPS
    positive_ranks = np.flatnonzero(ranking.positive) + 1
    by_recall = positive_ranks[_of_fractions(fractions, len(positive_ranks)) - 1]
    return np.column_stack([_of_fractions(fractions**2, len(ranking.values)), by_recall]).ravel()


def _count(ranking: _Ranking, flagged: Counts) -> pl.DataFrame:
    """Count and sum the flagged predictions of each class. `flagged` rises from none to all."""

    def running_total(per_row: NDArray[np.number | np.bool_]) -> Floats:
        return np.append(0, np.add.reduceat(per_row, flagged[:-1], dtype=np.float64).cumsum())

    true_positives = running_total(ranking.positive).astype(np.int64)
    positive_sum = running_total(ranking.values * ranking.positive)
    return pl.DataFrame(
        {
            "lowest_flagged": np.append(np.inf, ranking.values[flagged[1:] - 1]),
            "highest_unflagged": np.append(ranking.values[flagged[:-1]], -np.inf),
            "true_positives": true_positives,
            "false_positives": flagged - true_positives,
            "positive_sum": positive_sum,
            "negative_sum": running_total(ranking.values) - positive_sum,
        }
    )
