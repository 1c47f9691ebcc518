import tracemalloc
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

import forechart
from forechart.results import bootstrap
from forechart.results.bootstrap import Resamples
from oracles import assert_metrics_match_scikit_learn
from support import hour

rows = st.tuples(st.integers(0, 7), st.sampled_from([0.1, 0.5, 0.50001, 0.9]), st.booleans())


def in_blocks(subjects, count, stored):
    with patch.multiple(bootstrap, _MAX_STORED_WEIGHTS=0, _MIN_STORED_RESAMPLES=stored):
        return Resamples(subjects, count, seed=0)


@given(st.lists(rows, min_size=1, max_size=40), st.integers(1, 4))
def test_each_resample_equals_scikit_learn_on_the_repeated_subjects(drawn, stored):
    subjects, scores, outcomes = map(np.array, zip(*drawn, strict=True))
    resamples = in_blocks(8, 4, stored)
    times_drawn = resamples.counts_by(np.arange(8), 8, np.arange(8)).astype(int)
    assert times_drawn.shape == (8, 5) and (times_drawn[:, 0] == 1).all()
    np.testing.assert_allclose(resamples.total(subjects, scores), scores @ times_drawn[subjects])
    (aurocs, auprcs), medians = (
        resamples.auroc_and_auprc(subjects, scores, outcomes),
        resamples.median(subjects, scores),
    )
    for draw, weights in enumerate(times_drawn.T):
        assert weights.sum() == 8
        y, s = np.repeat(outcomes, weights[subjects]), np.repeat(scores, weights[subjects])
        expected = (sk.roc_auc_score(y, s), sk.average_precision_score(y, s)) if len(set(y)) == 2 else (np.nan, np.nan)
        np.testing.assert_allclose(
            [aurocs[draw], auprcs[draw], medians[draw]], [*expected, np.median(s) if len(s) else np.nan]
        )


def test_resamples_in_blocks_are_independent_and_spread_as_a_mean_does():
    values = np.sort(np.random.default_rng(0).exponential(size=2000))
    means = in_blocks(2000, 2000, stored=10).total(np.arange(2000), values)[1:] / 2000
    assert means.std() == pytest.approx(values.std() / np.sqrt(2000), rel=0.05)
    assert abs(np.corrcoef(means[:-10], means[10:])[0, 1]) < 0.07


def test_many_subjects_take_far_less_than_a_byte_per_resample():
    subjects = np.arange(150_000)
    Resamples(2, 1, seed=0).total(subjects[:2])  # compiling is not measured
    tracemalloc.start()
    totals = Resamples(len(subjects), 1000, seed=0).total(subjects)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert totals.tolist() == [len(subjects)] * 1001
    assert peak < 500 * len(subjects)


def test_a_runs_metrics_equal_scikit_learns(forecast_run, screening_run):
    for run in (forecast_run, screening_run):
        assert_metrics_match_scikit_learn(run.predictions, run.metrics)


def test_evaluate_gives_a_runs_own_figures(forecast_run):
    def headline(metrics):
        return (
            metrics.filter(metric="macro_auroc", subgroup="all")
            .select("model", "split", "cutoff", "value", "low", "high")
            .sort(pl.all())
        )

    assert headline(forechart.evaluate(forecast_run.path / "predictions.parquet", resamples=50)).equals(
        headline(forecast_run.metrics)
    )


def values(table, **options):
    return {row["metric"]: row for row in forechart.evaluate(table, **options).iter_rows(named=True)}


def test_repeating_a_subjects_moments_does_not_narrow_the_interval():
    random = np.random.default_rng(0)
    table = pl.DataFrame({"subject_id": range(60), "score": random.random(60), "outcome": random.random(60) < 0.4})
    once, often = values(table)["auroc"], values(pl.concat([table] * 20))["auroc"]
    assert (often["low"], often["high"]) == pytest.approx((once["low"], once["high"]))
    assert once["high"] - once["low"] > 0.2


def test_a_label_column_that_restates_the_outcome_is_no_second_label():
    table = pl.DataFrame({"subject_id": range(4), "score": [0.1, 0.6, 0.4, 0.9], "outcome": [0, 0, 1, 1], "sex": "F"})
    assert values(table.lazy().with_columns(label="outcome"), subgroups="sex")["auroc"]["value"] == 0.75


def test_an_undefined_metric_is_missing_with_its_reason():
    auroc = values(pl.DataFrame({"subject_id": [1, 2], "score": [0.1, 0.2], "outcome": [0, 0]}))["auroc"]
    assert (auroc["value"], auroc["reason"]) == (None, "no positive outcome")


def test_tied_labels_share_the_top_five():
    table = pl.DataFrame(
        {"subject_id": 1, "label": list("abcdefghij"), "score": 0.5, "outcome": [True] * 2 + [False] * 8}
    )
    assert values(table)["precision_at_5"]["value"] == pytest.approx(0.2)


def test_threshold_metrics_and_lead_time_by_hand():
    flags = {
        "early": [1, 0, 0],
        "late": [0, 0, 1],
        "missed": [0, 0, 0],
        "alarmed": [0, 1, 0],
        "quiet": [0, 0, 0],
    }
    is_case = {"early", "late", "missed"}
    table = pl.DataFrame(
        {
            "subject_id": name,
            "prediction_time": hour(24 * day),
            "score": float(flag),
            "outcome": name in is_case,
            "onset_time": hour(240) if name in is_case else None,
        }
        for name, own in flags.items()
        for day, flag in enumerate(own)
    )
    found = {name: row["value"] for name, row in values(table, threshold=0.5).items()}
    by_chance = np.array([0.2, 0.8 * 0.2, 0.64 * 0.2])
    expected = {
        "sensitivity": 2 / 9,
        "specificity": 5 / 6,
        "ppv": 2 / 3,
        "npv": 5 / 12,
        "accuracy": 7 / 15,
        "alerts_per_1000": 200,
        "found_before_onset": 2 / 3,
        "found_at_first_moment": 1 / 3,
        "missed_before_onset": 1 / 3,
        "controls_ever_flagged": 1 / 2,
        "mean_lead_days": 9,
        "median_lead_days": 9,
        "auroc_by_patient": 3.5 / 6,
        "random_found_before_onset": by_chance.sum(),
        "random_mean_lead_days": by_chance @ [10, 9, 8] / by_chance.sum(),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_a_flag_after_the_onset_finds_nothing():
    table = pl.DataFrame(
        {
            "subject_id": 1,
            "prediction_time": [hour(0), hour(9)],
            "score": [0.0, 1.0],
            "outcome": [False, True],
            "onset_time": hour(5),
        }
    )
    assert values(table, threshold=0.5)["found_before_onset"]["value"] == 0
