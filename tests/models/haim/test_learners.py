import numpy as np
import pytest
from scipy.special import logit
from sklearn.metrics import roc_auc_score

from forechart import StudyError
from forechart.models.haim.learners import load_label_model
from forechart.models.haim.search import FeatureSet, candidates, fit_label, grouped_folds, subsample
from forechart.models.haim.settings import HaimSettings


def labelled(seed, rows=500):
    random = np.random.default_rng(seed)
    matrix = random.normal(size=(rows, 4)).astype(np.float32)
    outcomes = (matrix[:, 0] + 0.3 * random.normal(size=rows) > 0.5).astype(np.int8)
    matrix[random.random(matrix.shape) < 0.05] = np.nan
    return FeatureSet(matrix, np.arange(rows), np.ones(rows)), outcomes


@pytest.mark.parametrize("learner", ["xgboost", "logistic", "tree", "forest"])
def test_each_learner_learns_is_stored_and_explains_its_logit(learner, tmp_path):
    settings = HaimSettings(family="haim", learner=learner, folds=2)
    train, (unseen, outcomes) = labelled(0), labelled(1)
    result = fit_label(settings, candidates(settings, 1), train, (train[0].take(np.arange(0)), train[1][:0]), seed=0)
    result.model.save(tmp_path / "0")
    loaded = load_label_model(tmp_path / "0")
    scores = loaded.predict(unseen.matrix)
    np.testing.assert_array_equal(scores, result.model.predict(unseen.matrix))
    assert roc_auc_score(outcomes, scores) > 0.9
    assert sum(trial["chosen"] for trial in result.trials) == 1
    inside = (scores > 0.01) & (scores < 0.99)
    attributions = loaded.contributions(unseen.matrix)
    np.testing.assert_allclose(attributions.sum(1)[inside], logit(scores[inside]), atol=1e-3)
    assert np.abs(attributions[:, :-1]).mean(0).argmax() == 0


def test_the_search_is_not_fooled_by_recognising_subjects():
    random = np.random.default_rng(0)
    groups = np.repeat(np.arange(150), 8)
    matrix, outcomes = (
        random.normal(size=(150, 6)).astype(np.float32)[groups],
        (random.random(150) < 0.4).astype(np.int8)[groups],
    )
    for training, validation in grouped_folds(outcomes, groups, 5, 0):
        assert not set(groups[training]) & set(groups[validation])
    settings = HaimSettings(family="haim", search={"max_depth": 8, "n_estimators": 40, "min_child_weight": 0})
    part = FeatureSet(matrix, groups, np.ones(len(groups)))
    result = fit_label(
        settings, candidates(settings, 1), (part, outcomes), (part.take(np.arange(0)), outcomes[:0]), seed=0
    )
    assert roc_auc_score(outcomes, result.model.predict(matrix)) > 0.95
    assert result.trials[0]["auroc"] < 0.65


def test_subsampling_keeps_rare_positives_and_the_outcome_rate():
    positive = np.arange(10_000) % 100 == 0
    rows, sampling_weights = subsample(positive, 1000, seed=0)
    assert (len(rows), positive[rows].sum()) == (1000, 100)
    assert np.average(positive[rows], weights=sampling_weights) == pytest.approx(0.01)


def test_grids():
    assert len(candidates(HaimSettings(family="haim", search="haim"), 1)) == 24
    with pytest.raises(StudyError, match="Did you mean 'max_depth'"):
        candidates(HaimSettings(family="haim", search={"depth": [3]}), 1)


def test_cross_validated_early_stopping_boosts_longer_on_signal_than_on_noise():
    settings = HaimSettings(family="haim", search={"max_depth": 2}, folds=3)
    part, outcomes = labelled(0)
    no_tuning = part.take(np.arange(0)), outcomes[:0]

    def rounds_and_out_of_fold_auroc(outcomes):
        result = fit_label(settings, candidates(settings, 1), (part, outcomes), no_tuning, seed=0)
        rows, scores = result.out_of_fold
        return result.model.booster.num_boosted_rounds(), roc_auc_score(outcomes[rows], scores)

    signal_rounds, signal_auroc = rounds_and_out_of_fold_auroc(outcomes)
    noise_rounds, noise_auroc = rounds_and_out_of_fold_auroc(np.random.default_rng(0).permutation(outcomes))
    assert noise_rounds < 40 < signal_rounds < 1000
    assert noise_auroc < 0.6 and signal_auroc > 0.9
