"""The rules of suppression, against a reader who knows them."""

from collections import defaultdict
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from forechart.results.operating_points import operating_points
from forechart.results.scored import Scored
from forechart.results.shareable.curves import curves, separated_points
from forechart.results.shareable.plan import Group, Plan
from forechart.results.suppression import Suppression


def test_the_parts_of_a_total():
    assert Suppression(10).parts([3, 47, 150], percentages=True) == ["≤10", "40 to 49", "150 (75%)"]
    assert Suppression(10).part(97, whole=100) == "90 to 99"
    assert Suppression(10).parts([11, 1]) == ["withheld", "withheld"]  # "over 10" and "≤10" of 12 would say it all
    assert Suppression(0).parts([3, 1], percentages=True) == ["3 (75%)", "1 (25%)"]


def test_many_values_of_a_hidden_part_give_the_very_same_table():
    suppression, tables = Suppression(5), defaultdict(list)
    for counts in product(range(31), repeat=3):
        if sum(counts) <= 30:
            tables[sum(counts), *suppression.parts(counts)].append(counts)
    hidden = [
        {counts[index] for counts in alike}
        for (_, *cells), alike in tables.items()
        for index, cell in enumerate(cells)
        if cell == "≤5"
    ]
    assert hidden
    assert min(map(len, hidden)) >= 4


@pytest.mark.parametrize("set_size", [2, 3, 7])
def test_many_numbers_of_matched_sets_give_the_very_same_table(set_size):
    suppression, tables = Suppression(5).in_sets_of(set_size), defaultdict(list)
    for sets in product(range(31), repeat=3):
        if sum(sets) <= 30:
            tables[sum(sets), *suppression.parts([set_size * count for count in sets])].append(sets)
    for (total, *cells), alike in tables.items():
        for index, cell in enumerate(cells):
            possible = {sets[index] for sets in alike}
            if cell != "withheld" and possible & {1, 2, 3, 4, 5}:
                assert len(possible) >= 4, (total, cells)


def test_sets_hide_nothing_if_suppression_is_off():
    assert Suppression(0).in_sets_of(7).parts([7, 14]) == ["7", "14"]
    assert Suppression(10).in_sets_of(1) == Suppression(10)


def test_a_figures_marks_do_not_count_the_cases_of_a_hidden_matched_split():
    suppression = Suppression(10)
    pooled = Group("development", ("train", "tuning"), 700, 700, 100, False)
    apart = Group("development", ("held_out",), 140, 140, 20, False)
    plan = Plan(suppression, suppression, suppression, [pooled, apart], set_size=7)

    def numbers_of_marks(split):
        return {plan.for_size_of(split).group_count(7 * cases) for cases in range(1, 11)}

    assert numbers_of_marks("tuning") == {0}
    assert numbers_of_marks("held_out") == {0, 1, 2, 4}


@given(counts=st.lists(st.integers(0, 60), min_size=1, max_size=8))
def test_a_range_holds_its_count(counts):
    for count, bounds in zip(counts, Suppression(10).bounds_of_parts(counts), strict=True):
        assert bounds is None or bounds.low <= count <= bounds.high


def test_a_blurred_count_is_close_and_rules_no_neighbour_out():
    shown = [Suppression(10, f"key {number}").perturbed(109) for number in range(400)]
    assert {100, 120} <= set(shown) <= {80, 100, 120, 140}
    assert Suppression(10, "key").perturbed(109) == Suppression(10, "key").perturbed(109)


def points_of(rows, rate, seed, limit):
    random = np.random.default_rng(seed)
    positive = np.arange(rows) < rate * rows
    score = (1 / (1 + np.exp(1 - 2 * positive - random.normal(size=rows)))).round(3)
    scored = Scored(np.arange(rows), np.arange(rows), np.zeros(rows, int), score, score**2, positive)
    points = operating_points(scored, 0.3, None, one_label=True)
    return scored, [separated_points(points.filter(by=by), Suppression(limit)) for by in ("score", "probability")]


@given(rows=st.integers(120, 2000), rate=st.floats(0.1, 0.9), seed=st.integers(0, 99))
def test_no_small_count_lies_between_any_two_points_of_any_curves(rows, rate, seed):
    scored, (by_score, by_probability) = points_of(rows, rate, seed, limit=10)
    counts = by_score.select("true_positives", "false_positives")
    assert counts.equals(by_probability.select(counts.columns))
    steps = np.diff(counts.to_numpy(), axis=0)
    assert ((steps == 0) | (steps > 10)).all()
    for point in by_score.iter_rows(named=True):
        flagged = scored.score >= point["lowest_flagged"]
        assert point["true_positives"] == (flagged & scored.positive).sum()
        assert point["false_positives"] == (flagged & ~scored.positive).sum()
        assert point["positive_sum"] == pytest.approx(scored.score[flagged & scored.positive].sum())


def test_a_large_splits_curves_keep_their_detail():
    scored, points = points_of(20_000, 0.1, 0, limit=10)
    lines = curves(*points, None)
    roc = lines.filter(curve="roc")
    assert roc.height > 80
    assert np.trapezoid(roc["y"], roc["x"]) == pytest.approx(roc_auc_score(scored.positive, scored.score), abs=1e-3)
    assert lines.filter(curve="calibration_after").height >= 7
    for threshold, benefit in lines.filter(curve="decision").select("x", "y").iter_rows():
        flagged = scored.probability >= threshold
        expected = np.where(scored.positive, 1, -threshold / (1 - threshold))[flagged].sum() / len(flagged)
        assert benefit == pytest.approx(expected, abs=1e-3)
