import numpy as np
import pytest
from scipy.special import expit, logit

from forechart.models.calibration import Calibration, rescale_odds
from forechart.study.tasks import Evaluation

RANDOM = np.random.default_rng(0)
RISKS = RANDOM.beta(1, 5, 20_000)
OUTCOMES = (RANDOM.random(len(RISKS)) < RISKS).astype(np.int8)
SCORES = np.sqrt(RISKS).astype(np.float32)


def fitted(count=None, **settings):
    subjects = np.arange(len(SCORES))[:count]
    hours = np.full(len(subjects), 48.0)
    return Calibration.fit(SCORES[:count, None], OUTCOMES[:count, None], subjects, hours, Evaluation(**settings))


def applied(calibration):
    return calibration(SCORES[:, None], np.full(len(SCORES), 48.0))[:, 0]


def test_calibration_recovers_the_risk_and_keeps_the_order():
    probabilities = applied(fitted())
    assert np.abs(probabilities - RISKS).mean() < 0.015 < np.abs(SCORES - RISKS).mean()
    assert (np.diff(probabilities[np.argsort(SCORES)]) >= 0).all()
    assert 0 < probabilities.min() < probabilities.max() < 1


def test_threshold_rules():
    def flagged(**settings):
        calibration = fitted(**settings)
        return applied(calibration) >= calibration.threshold

    assert flagged()[OUTCOMES == 1].mean() == pytest.approx(1 - flagged()[OUTCOMES == 0].mean(), abs=0.002)
    assert 0.9 <= flagged(sensitivity=0.9)[OUTCOMES == 1].mean() < 0.902
    assert 0.049 < flagged(alerts_per_1000=50).mean() <= 0.05


def test_prevalence_rescales_the_odds():
    assert rescale_odds(np.array(0.5), 0.02 / 0.98 * 6) == pytest.approx(0.11, abs=0.005)
    assert fitted(prevalence=0.02).odds_factor == pytest.approx(0.02 / 0.98 * (1 / OUTCOMES.mean() - 1))


def test_too_few_subjects_skip_calibration_and_say_so():
    calibration = fitted(60)
    assert (calibration.threshold, applied(calibration).tolist()) == (None, SCORES.tolist())
    assert "fewer than 25" in calibration.skipped


def test_constant_scores_get_no_curve_and_no_threshold():
    outcomes = np.tile([0, 1], 100).astype(np.int8)[:, None]
    calibration = Calibration.fit(np.full((200, 1), 0.3), outcomes, np.arange(200), np.zeros(200), Evaluation())
    assert (calibration.knots, calibration.threshold) == ([], None)
    assert calibration.skipped == "every moment has the same score"


def test_a_study_can_set_the_threshold_even_where_no_curve_is_fitted():
    assert fitted(threshold=0.3).threshold == fitted(60, threshold=0.3).threshold == 0.3
    with pytest.raises(ValueError, match="only one"):
        Evaluation(threshold=0.3, sensitivity=0.9)


def miscalibrated(subjects):
    """The first of three labels is scored too low, and all are scored too high early in the stay."""
    random = np.random.default_rng(0)
    risks, hours = random.beta(1, 4, (subjects, 3)), random.choice([1, 100, np.inf], subjects)
    scores = expit(logit(risks) + [-1, 0, 0] + (hours == 1)[:, None])
    outcomes = (random.random(risks.shape) < risks).astype(np.int8)
    return risks, scores, hours, Calibration.fit(scores, outcomes, np.arange(subjects), hours, Evaluation())


def test_calibration_suits_each_label_and_time():
    risks, scores, hours, calibration = miscalibrated(8000)
    shared = calibration.model_copy(update={"adjustment": None})

    def worst_bias(probabilities):
        return max(np.abs((probabilities - risks)[hours == at].mean(0)).max() for at in (1, 100, np.inf))

    assert worst_bias(calibration(scores, hours)) < 0.025 < 0.08 < worst_bias(shared(scores, hours))
    rising = np.linspace(0.01, 0.99, 99)[:, None].repeat(3, 1)
    for at in (0, 1, 7, 1e5, np.inf, np.nan):
        assert (np.diff(calibration(rising, np.full(99, at)), axis=0) >= 0).all()


def test_thin_data_keeps_near_the_shared_curve():
    thin, plenty = (miscalibrated(subjects)[-1].adjustment.label_shifts[0] for subjects in (70, 8000))
    assert 0 < thin < 0.6 * plenty
