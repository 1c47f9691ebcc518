"""Calibrating scores into probabilities, and choosing the threshold at which a moment is flagged.

Neither step sees held-out data.
"""

import re
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy.optimize import isotonic_regression

from forechart.models.adjustment import Adjustment, Floats
from forechart.models.sampling import MIN_SUBJECTS_PER_CLASS, minority_subjects
from forechart.study.tasks import Evaluation

_SCORES_PER_BIN = 25
_MAX_BINS = 400
_PSEUDOCOUNT = 0.5
_KNOT_MARGIN = 1e-9  # keeps the inner knots apart from those at 0 and 1
_RULE_KEYS = ("sensitivity", "alerts_per_1000", "threshold")
GIVEN_RULE = "the study's own choice"


def rescale_odds(probabilities: Floats, odds_factor: float) -> Floats:
    """Return the probabilities whose odds are `odds_factor` times as high."""
    return probabilities * odds_factor / (probabilities * odds_factor + 1 - probabilities)


def rule_keys_of(settings: Evaluation) -> dict[str, float]:
    """Return the key of [evaluation] that decides the threshold, with its value, if one is set."""
    return settings.model_dump(include=set(_RULE_KEYS), exclude_none=True)


class Calibration(BaseModel, frozen=True):
    """A piecewise linear map from scores to probabilities, adjusted to each label and time, and a threshold."""

    knots: list[float] = []  # scores; with none, the map is the identity
    levels: list[float] = []  # the probability at each knot
    adjustment: Adjustment | None = None
    prevalence: float | None = None
    odds_factor: float = 1.0  # corrects the outcome rate of the data to `prevalence`
    threshold: float | None = None  # a moment is flagged when its probability is at least this
    rule: str = ""  # how the threshold was chosen, in words
    rule_keys: dict[str, float] | None = None  # the same, as keys of [evaluation]; older folders have only the words
    skipped: str | None = None  # why no curve was fitted, and no threshold chosen

    def threshold_keys(self) -> dict[str, float]:
        """Return the key of [evaluation] that the threshold was chosen for. It is empty for the default rule."""
        if self.rule_keys is not None:
            return self.rule_keys
        # These are the words of stored folders, whatever a rule is called today.
        if percent := re.fullmatch(r"a sensitivity of (\d\d?)%", self.rule):
            return {"sensitivity": int(percent[1]) / 100}
        if alerts := re.fullmatch(r"at most (\S+) alerts per 1,000 moments", self.rule):
            return {"alerts_per_1000": float(alerts[1])}
        return {"threshold": self.threshold} if self.threshold and self.rule == "the study's own choice" else {}

    def __call__(self, scores: Floats, hours: Floats) -> Floats:
        """Return the probabilities of scores with shape [moments, labels]. `hours` are those of `hours_into_stay`."""
        probabilities: Floats = np.interp(scores, self.knots, self.levels) if self.knots else scores.astype(np.float64)
        if self.adjustment:
            probabilities = self.adjustment(probabilities, hours)
        return rescale_odds(probabilities, self.odds_factor)

    @classmethod
    def fit(
        cls,
        scores: Floats,
        outcomes: NDArray[np.int8],
        subjects: NDArray[np.integer],
        hours: Floats,
        settings: Evaluation,
    ) -> Self:
        """Fit one curve for all labels and times, then its adjustment to each, and then one threshold.

        `scores` and `outcomes` have shape [moments, labels], and an outcome of -1 is unknown.
        """
        is_multilabel, minority = scores.shape[1] > 1, minority_subjects(outcomes, subjects)
        known = outcomes >= 0
        positive = outcomes[known] == 1

        odds_factor = 1.0
        if settings.prevalence and not is_multilabel and minority:
            target_odds = settings.prevalence / (1 - settings.prevalence)
            odds_factor = target_odds * (~positive).sum() / positive.sum()
        given = cls(
            prevalence=settings.prevalence,
            odds_factor=odds_factor,
            threshold=settings.threshold,
            rule=GIVEN_RULE if settings.threshold else "",
            rule_keys=rule_keys_of(settings),
        )
        if minority < MIN_SUBJECTS_PER_CLASS:
            reason = f"fewer than {MIN_SUBJECTS_PER_CLASS} subjects with each outcome were available to fit them"
            return given.model_copy(update={"skipped": reason})
        if np.ptp(scores) == 0:
            return given.model_copy(update={"skipped": "every moment has the same score"})

        knots, levels = _fit_isotonic(scores[known], positive)
        adjustment = Adjustment.fit(np.interp(scores, knots, levels), outcomes, hours, len(np.unique(subjects)))
        curve = given.model_copy(update={"knots": knots, "levels": levels, "adjustment": adjustment})
        if settings.threshold:
            return curve
        threshold, rule = _choose_threshold(curve(scores, hours)[known], positive, settings, is_multilabel)
        return curve.model_copy(update={"threshold": threshold, "rule": rule})


def _fit_isotonic(scores: Floats, positive: NDArray[np.bool_]) -> tuple[list[float], list[float]]:
    """Fit centred isotonic regression to binned scores, and return its knots and levels.

    The curve joins the centres of the isotonic steps. Unlike the steps, it keeps the order of the scores.
    """
    bin_of_score = _assign_bins(scores, positive)
    counts, positives, score_sums = (np.bincount(bin_of_score, weights) for weights in (None, positive, scores))
    step_starts = isotonic_regression(positives / counts, weights=counts).blocks[:-1]
    counts, positives, score_sums = (np.add.reduceat(sums, step_starts) for sums in (counts, positives, score_sums))

    levels = positives / counts
    # No count of subjects shows that an outcome is impossible or certain. So the outer levels are kept half
    # an outcome away from 0 and 1, but are moved no further than halfway to their neighbours.
    if len(levels) > 1:
        floor = min(_PSEUDOCOUNT / counts[0], levels[1] / 2)
        levels[0] = max(levels[0], floor)
        ceiling = max(1 - _PSEUDOCOUNT / counts[-1], (1 + levels[-2]) / 2)
        levels[-1] = min(levels[-1], ceiling)
    knots = (score_sums / counts).clip(_KNOT_MARGIN, 1 - _KNOT_MARGIN)
    return [0.0, *knots.tolist(), 1.0], [0.0, *levels.tolist(), float(1 + levels[-1]) / 2]


def _assign_bins(scores: Floats, positive: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return the index of each score's quantile bin. No bin is empty.

    A second set of edges follows the positives, which may all lie in the top percent of scores.
    """
    bins = int(np.clip(len(scores) // _SCORES_PER_BIN, 1, _MAX_BINS))
    positive_bins = min(bins, int(positive.sum()) // _SCORES_PER_BIN)
    edges = np.union1d(_quantile_edges(scores, bins), _quantile_edges(scores[positive], positive_bins))
    _, bin_of_score = np.unique(np.searchsorted(edges, scores, "right"), return_inverse=True)
    return bin_of_score


def _quantile_edges(scores: Floats, bins: int) -> Floats:
    """Return the inner edges of bins that hold equal numbers of scores."""
    return np.quantile(scores, np.linspace(0, 1, bins + 1)[1:-1])


def _choose_threshold(
    probabilities: Floats, positive: NDArray[np.bool_], settings: Evaluation, is_multilabel: bool
) -> tuple[float, str]:
    """Return the threshold that the settings ask for, and a description of the rule that chose it."""
    # Each distinct probability is a candidate, from the highest down. Tied moments are flagged together.
    order = np.argsort(-probabilities, kind="stable")
    last_of_tie = np.flatnonzero(np.diff(probabilities[order], append=-1))
    candidates = probabilities[order][last_of_tie]
    flagged = last_of_tie + 1
    true_positives = np.cumsum(positive[order])[last_of_tie]
    false_positives = flagged - true_positives
    sensitivity = true_positives / positive.sum()
    false_positive_rate = false_positives / (~positive).sum()

    if is_multilabel:
        best = np.argmax(2 * true_positives / (flagged + positive.sum()))
        rule = "the highest micro-F1"
    elif settings.sensitivity:
        best = np.argmax(sensitivity >= settings.sensitivity)  # the first candidate that reaches it
        rule = f"a sensitivity of {settings.sensitivity:.0%}"
    elif settings.alerts_per_1000:
        prevalence = settings.prevalence or positive.mean()
        alerts_per_1000 = 1000 * (prevalence * sensitivity + (1 - prevalence) * false_positive_rate)
        best = np.searchsorted(alerts_per_1000, settings.alerts_per_1000, "right") - 1  # -1 if none is within it
        rule = f"at most {settings.alerts_per_1000:g} alerts per 1,000 moments"
        if best < 0:
            rule += ", which only a threshold above every score met"
    else:
        specificity = 1 - false_positive_rate
        best = np.argmin(np.abs(sensitivity - specificity))
        rule = "equal sensitivity and specificity"

    # Go halfway to the next lower probability, so that rounding cannot move a moment across the threshold.
    padded = np.concatenate([[1.0], candidates, [0.0]])
    lowest_flagged, highest_unflagged = padded[best + 1], padded[best + 2]
    return float(lowest_flagged + highest_unflagged) / 2, rule
