"""From scores to probabilities, and the threshold at which a moment is flagged. Neither sees held-out data."""

from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy.optimize import isotonic_regression

from forechart.study.tasks import Evaluation

MIN_SUBJECTS = 25  # with each outcome; below this, calibration and threshold tuning are skipped
_SCORES_PER_BIN = 25
_MOST_BINS = 400

Floats = NDArray[np.floating]


def rescaled(probabilities: Floats, odds_factor: float) -> Floats:
    return probabilities * odds_factor / (probabilities * odds_factor + 1 - probabilities)


class Calibration(BaseModel, frozen=True):
    knots: list[float] = []
    levels: list[float] = []
    prevalence: float | None = None
    odds_factor: float = 1.0
    threshold: float | None = None  # a moment is flagged when its probability is at least this
    rule: str = ""
    skipped: str | None = None

    def __call__(self, scores: Floats) -> Floats:
        return rescaled(
            np.interp(scores, self.knots, self.levels) if self.knots else scores.astype(np.float64),
            self.odds_factor,
        )

    @classmethod
    def fit(
        cls, scores: Floats, outcomes: NDArray[np.int8], subjects: NDArray[np.integer], settings: Evaluation
    ) -> Self:
        """`scores` and `outcomes` are by moment and label. Labels share one curve and one threshold."""
        several = scores.shape[1] > 1
        fewest = min(len(np.unique(subjects[(outcomes == outcome).any(1)])) for outcome in (0, 1))
        scores, positive = scores[outcomes >= 0], outcomes[outcomes >= 0] == 1
        odds_factor = 1.0
        if settings.prevalence and not several and fewest:
            odds_factor = settings.prevalence / (1 - settings.prevalence) * (~positive).sum() / positive.sum()
        if fewest < MIN_SUBJECTS:
            reason = f"fewer than {MIN_SUBJECTS} subjects with each outcome were available to fit them"
            return cls(prevalence=settings.prevalence, odds_factor=odds_factor, skipped=reason)
        knots, levels = _isotonic(scores, positive)
        curve = cls(knots=knots, levels=levels, prevalence=settings.prevalence, odds_factor=odds_factor)
        threshold, rule = _threshold(curve(scores), positive, settings, several)
        return curve.model_copy(update={"threshold": threshold, "rule": rule})


def _isotonic(scores: Floats, positive: NDArray[np.bool_]) -> tuple[list[float], list[float]]:
    """Isotonic regression, joined through the centres of its steps, so that it keeps the order of scores."""
    bins = int(np.clip(len(scores) // _SCORES_PER_BIN, 1, _MOST_BINS))
    # Half of the edges follow the positives, which may all lie in the top percent of scores.
    edges = [np.quantile(scores, np.linspace(0, 1, bins + 1)[1:-1])]
    edges.append(
        np.quantile(scores[positive], np.linspace(0, 1, min(bins, positive.sum() // _SCORES_PER_BIN) + 1)[1:-1])
    )
    _, of_bin = np.unique(np.searchsorted(np.unique(np.concatenate(edges)), scores, "right"), return_inverse=True)
    counts, hits, totals = (np.bincount(of_bin, weights) for weights in (None, positive, scores))
    steps = isotonic_regression(hits / counts, weights=counts).blocks[:-1]
    counts, hits, totals = (np.add.reduceat(values, steps) for values in (counts, hits, totals))
    levels = hits / counts
    # No count of subjects shows that an outcome is impossible or certain.
    if len(levels) > 1:
        levels[0] = max(levels[0], min(0.5 / counts[0], levels[1] / 2))
        levels[-1] = min(levels[-1], max(1 - 0.5 / counts[-1], (1 + levels[-2]) / 2))
    knots = (totals / counts).clip(1e-9, 1 - 1e-9)
    return [0.0, *knots.tolist(), 1.0], [0.0, *levels.tolist(), float(1 + levels[-1]) / 2]


def _threshold(
    probabilities: Floats, positive: NDArray[np.bool_], settings: Evaluation, several: bool
) -> tuple[float, str]:
    order = np.argsort(-probabilities, kind="stable")
    ends = np.flatnonzero(np.diff(probabilities[order], append=-1))  # tied scores are flagged together
    cuts, hits = probabilities[order][ends], np.cumsum(positive[order])[ends]
    sensitivity, false_alarms = hits / positive.sum(), (ends + 1 - hits) / (~positive).sum()
    if several:
        best, rule = np.argmax(hits / (ends + 1 + positive.sum())), "the highest micro-F1"
    elif settings.sensitivity:
        best, rule = (
            np.argmax(sensitivity >= settings.sensitivity),
            f"a sensitivity of {settings.sensitivity:.0%}",
        )
    elif settings.alerts_per_1000:
        prevalence = settings.prevalence or positive.mean()
        alerts = 1000 * (prevalence * sensitivity + (1 - prevalence) * false_alarms)
        best = np.searchsorted(alerts, settings.alerts_per_1000, "right") - 1
        rule = f"at most {settings.alerts_per_1000:g} alerts per 1,000 moments"
    else:
        best, rule = np.argmin(np.abs(sensitivity - (1 - false_alarms))), "equal sensitivity and specificity"
    # Halfway to the next score, so that rounding cannot move a moment across.
    padded = np.concatenate([[1.0], cuts, [0.0]])
    return float(padded[best + 1] + padded[best + 2]) / 2, rule
