import numpy as np
import pytest
import xgboost
from scipy.special import logit

from forechart.features.rows import FeatureRows
from forechart.models.haim.boosting import Boosting, stop_early
from forechart.models.haim.feature_set import FeatureSet
from forechart.models.haim.learners import tree_parameters
from forechart.models.haim.settings import HaimSettings
from forechart.models.haim.trials import cross_validate
from forechart.models.sampling import grouped_folds


def labelled(seed, columns):
    random = np.random.default_rng(seed)
    matrix = random.integers(8, size=(300, columns)).astype(np.float32)
    outcomes = (matrix[:, ::50].mean(axis=1) + random.normal(size=300) / 2 > 3.5).astype(np.int8)
    matrix[random.random(matrix.shape) < 0.2] = np.nan
    outcomes[:20] = -1
    return FeatureSet(FeatureRows.of(matrix), np.arange(300), random.uniform(0.5, 2, 300)), outcomes


@pytest.mark.parametrize(
    ("learner", "columns", "blocks", "rounds"), [("xgboost", 60, 1, 8), ("xgboost", 800, 4, 9), ("tree", 800, 1, 1)]
)
def test_boosting_is_xgboosts_own_on_each_block_in_turn(learner, columns, blocks, rounds):
    (part, outcomes), (unseen, _) = labelled(0, columns), labelled(1, columns)
    settings = {"subsample": 1, "colsample_bytree": 1 / blocks, "max_depth": 2}
    parameters = tree_parameters(learner, settings, columns, 0.3, 0, selected=False)
    parameters.pop("n_estimators", None)
    boosting = Boosting(parameters, (part, outcomes))
    watched = boosting.watch(unseen.rows.dense)
    boosting.grow_to(rounds)
    grown = boosting.margins, watched()
    boosting.grow_to(rounds + 2)  # these are left out of the model

    expected = [np.full(300, logit(0.3) if learner == "xgboost" else 0.3)] * 2
    for index in range(rounds):
        block = part.blocks(blocks, 0)[index % blocks].columns
        matrices = [
            xgboost.DMatrix(each.rows.dense[:, block], base_margin=margins)
            for each, margins in zip((part, unseen), expected, strict=True)
        ]
        matrices[0].set_info(label=outcomes.clip(0), weight=part.weights * (outcomes >= 0))
        tree = xgboost.train(parameters | {"colsample_bytree": 1}, matrices[0], 1)
        expected = [tree.predict(matrix, output_margin=True) for matrix in matrices]

    model = boosting.booster(rounds)
    assert (model.num_boosted_rounds(), model.num_features()) == (rounds, columns)
    assert np.ptp(expected[1]) > 0.1
    for each, margins, reference in zip((part, unseen), grown, expected, strict=True):
        np.testing.assert_allclose(margins, reference, atol=1e-5)
        np.testing.assert_allclose(model.inplace_predict(each.rows.dense, predict_type="margin"), reference, atol=1e-5)


def test_every_column_is_in_one_block():
    part, _ = labelled(0, 50)
    assert sorted(np.concatenate([block.columns for block in part.blocks(3, 0)])) == list(range(50))


def test_early_stopping_returns_the_best_round_and_ignores_unknown_outcomes():
    asked = []

    def margins_after(rounds):
        asked.append(rounds)
        return np.array([5 - abs(rounds - 30) / 10, rounds], np.float32)

    rounds, margins = stop_early(margins_after, np.array([1, -1], np.int8), np.ones(2), patience=20)
    assert (rounds, margins[0], asked[-1]) == (30, 5, 54)


@pytest.mark.parametrize("learner", ["xgboost", "forest"])
def test_a_folds_own_outcomes_do_not_move_its_scores(learner, monkeypatch):
    part, outcomes = labelled(0, 400)
    outcomes = outcomes.clip(0)
    folds = grouped_folds(outcomes, part.groups, 2, 0)
    monkeypatch.setattr("forechart.models.haim.trials.grouped_folds", lambda *_: folds)
    seen, unseen = folds[0]
    flipped = outcomes.copy()
    flipped[unseen] = 1 - outcomes[unseen]
    settings = HaimSettings(family="haim", learner=learner)
    before, after = (
        cross_validate(settings, [{"n_estimators": 6}], (part, each), 0)[0].out_of_fold_scores
        for each in (outcomes, flipped)
    )
    np.testing.assert_array_equal(before[unseen], after[unseen])
    assert np.abs(before[seen] - after[seen]).max() > 0.01


def test_the_seed_decides_which_columns_can_share_a_tree():
    train = labelled(0, 400)

    def columns_of_the_first_tree(seed):
        settings = {"subsample": 1, "colsample_bytree": 0.5}
        boosting = Boosting(tree_parameters("xgboost", settings, 400, 0.3, seed, selected=False), train)
        boosting.grow_to(1)
        return set(boosting.booster(1).get_score())

    assert columns_of_the_first_tree(0) == columns_of_the_first_tree(0) != columns_of_the_first_tree(1)
