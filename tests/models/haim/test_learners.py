import numpy as np
import pytest
from scipy import sparse
from scipy.special import logit
from sklearn.metrics import roc_auc_score

from forechart import StudyError
from forechart.features.rows import FeatureRows
from forechart.models.haim.feature_set import FeatureSet
from forechart.models.haim.learners import load_label_model
from forechart.models.haim.search import candidates, fit_label
from forechart.models.haim.settings import HaimSettings
from forechart.models.linear import Linear
from forechart.models.sampling import grouped_folds, subsample


def labelled(seed, rows=500):
    random = np.random.default_rng(seed)
    matrix = random.normal(size=(rows, 4)).astype(np.float32)
    outcomes = (matrix[:, 0] + 0.3 * random.normal(size=rows) > 0.5).astype(np.int8)
    matrix[random.random(matrix.shape) < 0.05] = np.nan
    return FeatureSet(FeatureRows.of(matrix), np.arange(rows), np.ones(rows)), outcomes


@pytest.mark.parametrize("learner", ["xgboost", "logistic", "tree", "forest"])
def test_each_learner_learns_is_stored_and_explains_its_logit(learner, tmp_path):
    settings = HaimSettings(family="haim", learner=learner, folds=2)
    train, (unseen, outcomes) = labelled(0), labelled(1)
    result = fit_label(
        settings, candidates(settings, 1, has_terms=False), train, (train[0].take(np.arange(0)), train[1][:0]), seed=0
    )
    result.model.save(tmp_path / "0")
    loaded = load_label_model(tmp_path / "0")
    scores = loaded.predict(unseen.rows)
    np.testing.assert_array_equal(scores, result.model.predict(unseen.rows))
    assert roc_auc_score(outcomes, scores) > 0.9
    assert sum(trial["chosen"] for trial in result.trials) == 1
    inside = (scores > 0.01) & (scores < 0.99)
    dense, _, base = loaded.attributions(unseen.rows)
    np.testing.assert_allclose((dense.sum(1) + base)[inside], logit(scores[inside]), atol=1e-3)
    assert np.abs(dense).mean(0).argmax() == 0


def test_trees_split_where_many_moments_of_few_stays_weigh_little():
    (train, outcomes), (unseen, unseen_outcomes) = labelled(0), labelled(1)
    light = FeatureSet(train.rows, train.groups, train.weights / 70)
    settings = HaimSettings(family="haim", search="none")
    fit = fit_label(settings, [], (light, outcomes), (light.take(np.arange(0)), outcomes[:0]), seed=0)
    assert roc_auc_score(unseen_outcomes, fit.model.predict(unseen.rows)) > 0.9


def with_terms(seed, informative):
    """Noise in 150 dense columns and 3,000 terms. If `informative`, term 7 and column 140 decide the outcome."""
    random = np.random.default_rng(seed)
    dense, terms = random.normal(size=(400, 150)).astype(np.float32), random.random((400, 3000)) < 0.05
    terms[:, 7] = random.random(400) < 0.2
    outcomes = terms[:, 7] | (dense[:, 140] > 1) if informative else random.random(400) < 0.3
    rows = FeatureRows(dense, sparse.csr_array(terms.astype(np.float32)))
    return FeatureSet(rows, np.arange(400), np.ones(400)), outcomes.astype(np.int8)


@pytest.mark.parametrize("learner", ["xgboost", "logistic", "tree", "forest"])
def test_each_learner_reads_terms(learner, tmp_path):
    settings = HaimSettings(family="haim", learner=learner)
    train, (unseen, outcomes) = with_terms(0, informative=True), with_terms(1, informative=True)
    fit_label(settings, [], train, (train[0].take(np.arange(0)), train[1][:0]), seed=0).model.save(tmp_path / "0")
    loaded = load_label_model(tmp_path / "0")
    scores = loaded.predict(unseen.rows)
    assert roc_auc_score(outcomes, scores) > 0.85
    dense, terms, base = loaded.attributions(unseen.rows)
    inside = (scores > 0.01) & (scores < 0.99) | (learner == "xgboost")
    np.testing.assert_allclose((dense.sum(1) + terms.sum(1) + base)[inside], logit(scores[inside]), atol=1e-3)
    assert (np.abs(dense).mean(0).argmax(), abs(terms).sum(0).argmax()) == (140, 7)


@pytest.mark.parametrize("learner", ["xgboost", "logistic"])
def test_out_of_fold_scores_gain_nothing_from_the_selection_of_terms(learner):
    settings = HaimSettings(family="haim", learner=learner, folds=3)
    part, outcomes = with_terms(0, informative=False)
    grid = [{"n_estimators": 50} if learner == "xgboost" else {"C": 0.01}]
    result = fit_label(settings, grid, (part, outcomes), (part.take(np.arange(0)), outcomes[:0]), seed=0)
    rows, scores = result.out_of_fold
    assert roc_auc_score(outcomes[rows], scores) < 0.6 < 0.8 < roc_auc_score(outcomes, result.model.predict(part.rows))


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
    part = FeatureSet(FeatureRows.of(matrix), groups, np.ones(len(groups)))
    result = fit_label(
        settings,
        candidates(settings, 1, has_terms=False),
        (part, outcomes),
        (part.take(np.arange(0)), outcomes[:0]),
        seed=0,
    )
    assert roc_auc_score(outcomes, result.model.predict(part.rows)) > 0.95
    assert result.trials[0]["auroc"] < 0.65


def test_folds_share_out_the_rows_and_the_positives_evenly():
    random = np.random.default_rng(0)
    groups = random.permutation(np.repeat(np.arange(300), random.integers(1, 12, 300)))
    outcomes = ((groups % 7 == 0) & (random.random(len(groups)) < 0.7)).astype(np.int8)
    validations = [validation for _, validation in grouped_folds(outcomes, groups, 5, 0)]
    assert sorted(np.concatenate(validations)) == list(range(len(groups)))
    assert (
        np.ptp([len(rows) for rows in validations]) < 20 and np.ptp([outcomes[rows].sum() for rows in validations]) < 5
    )
    assert not np.array_equal(validations[0], grouped_folds(outcomes, groups, 5, 1)[0][1])


def test_subsampling_keeps_rare_positives_and_the_outcome_rate():
    positive = np.arange(10_000) % 100 == 0
    rows, sampling_weights = subsample(positive, 1000, seed=0)
    assert (len(rows), positive[rows].sum()) == (1000, 100)
    assert np.average(positive[rows], weights=sampling_weights) == pytest.approx(0.01)


def test_grids():
    assert len(candidates(HaimSettings(family="haim", search="haim"), 1, has_terms=False)) == 24
    with pytest.raises(StudyError, match="Did you mean 'max_depth'"):
        candidates(HaimSettings(family="haim", search={"depth": [3]}), 1, has_terms=False)


def test_cross_validated_early_stopping_boosts_longer_on_signal_than_on_noise():
    settings = HaimSettings(family="haim", search={"max_depth": 2}, folds=3)
    part, outcomes = labelled(0)
    no_tuning = part.take(np.arange(0)), outcomes[:0]

    def rounds_and_out_of_fold_auroc(outcomes):
        result = fit_label(settings, candidates(settings, 1, has_terms=False), (part, outcomes), no_tuning, seed=0)
        rows, scores = result.out_of_fold
        return result.model.booster.num_boosted_rounds(), roc_auc_score(outcomes[rows], scores)

    signal_rounds, signal_auroc = rounds_and_out_of_fold_auroc(outcomes)
    noise_rounds, noise_auroc = rounds_and_out_of_fold_auroc(np.random.default_rng(0).permutation(outcomes))
    assert noise_rounds < 40 < signal_rounds < 1000
    assert noise_auroc < 0.6 and signal_auroc > 0.9


@pytest.mark.parametrize(("has_dense", "distinct"), [(True, 4), (False, 2)])
def test_logistic_regressions_that_share_a_design_matrix_are_those_fitted_alone(has_dense, distinct):
    part, outcomes = with_terms(0, informative=True)
    rows = part.rows if has_dense else FeatureRows.of_terms(part.rows.terms)
    grid = [{"C": c, "term_C": term_c} for c in (0.001, 0.1) for term_c in (0.05, 3)]
    together = [model.predict(rows).tolist() for model in Linear.fit_each(rows, outcomes, grid, part.weights)]
    assert together == [Linear.fit(rows, outcomes, one, part.weights).predict(rows).tolist() for one in grid]
    assert len(set(map(tuple, together))) == distinct
