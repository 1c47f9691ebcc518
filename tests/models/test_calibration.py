import numpy as np
import pytest

from forechart.models.calibration import Calibration, rescale_odds
from forechart.study.tasks import Evaluation

RANDOM = np.random.default_rng(0)
RISKS = RANDOM.beta(1, 5, 20_000)
OUTCOMES = (RANDOM.random(len(RISKS)) < RISKS).astype(np.int8)
SCORES = np.sqrt(RISKS).astype(np.float32)


def fitted(count=None, **settings):
    return Calibration.fit(
        SCORES[:count, None], OUTCOMES[:count, None], np.arange(len(SCORES))[:count], Evaluation(**settings)
    )


def test_calibration_recovers_the_risk_and_keeps_the_order():
    probabilities = fitted()(SCORES)
    assert np.abs(probabilities - RISKS).mean() < 0.015 < np.abs(SCORES - RISKS).mean()
    assert (np.diff(probabilities[np.argsort(SCORES)]) >= 0).all()
    assert 0 < probabilities.min() < probabilities.max() < 1


def test_threshold_rules():
    def flagged(**settings):
        calibration = fitted(**settings)
        return calibration(SCORES) >= calibration.threshold

    assert flagged()[OUTCOMES == 1].mean() == pytest.approx(1 - flagged()[OUTCOMES == 0].mean(), abs=0.002)
    assert 0.9 <= flagged(sensitivity=0.9)[OUTCOMES == 1].mean() < 0.902
    assert 0.049 < flagged(alerts_per_1000=50).mean() <= 0.05


def test_prevalence_rescales_the_odds():
    assert rescale_odds(np.array(0.5), 0.02 / 0.98 * 6) == pytest.approx(0.11, abs=0.005)
    assert fitted(prevalence=0.02).odds_factor == pytest.approx(0.02 / 0.98 * (1 / OUTCOMES.mean() - 1))


def test_too_few_subjects_skip_calibration_and_say_so():
    calibration = fitted(60)
    assert (calibration.threshold, calibration(SCORES).tolist()) == (None, SCORES.tolist())
    assert "fewer than 25" in calibration.skipped


def test_constant_scores_get_no_curve_and_no_threshold():
    outcomes = np.tile([0, 1], 100).astype(np.int8)[:, None]
    calibration = Calibration.fit(np.full((200, 1), 0.3), outcomes, np.arange(200), Evaluation())
    assert (calibration.knots, calibration.threshold) == ([], None)
    assert calibration.skipped == "every moment has the same score"
