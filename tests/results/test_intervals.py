"""Intervals of the statistics that resampling biases."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from scipy.stats import binomtest

import forechart
from forechart.results import bootstrap
from forechart.results.bootstrap import Resamples, interval
from forechart.results.one_label import calibration_metrics, threshold_metrics
from forechart.results.scored import Scored
from forechart.results.several_labels import coding_metrics


@pytest.mark.parametrize(("mean_logit", "shift"), [(-1, 0), (-3, 0), (-1, 1)], ids=["calibrated", "rare", "too low"])
def test_the_calibration_errors_interval_holds_its_estimate_and_covers_the_truth(mean_logit, shift):
    random, subjects, resamples = np.random.default_rng(0), np.arange(400), Resamples(400, 200, seed=0)
    population = random.normal(mean_logit, 1, 100_000)
    truth, intervals = np.mean(expit(population + shift) - expit(population)), []
    for _ in range(100):
        logits = random.choice(population, len(subjects))
        outcomes = random.random(len(subjects)) < expit(logits + shift)
        scored = Scored(subjects, subjects, 0 * subjects, expit(logits), expit(logits), outcomes)
        estimate = calibration_metrics(scored, resamples, None)["calibration_error"]
        intervals.append((estimate[0], *interval(estimate)))
    value, low, high = np.transpose(intervals)
    assert ((low <= value) & (value <= high)).all()
    assert ((low <= truth) & (truth <= high)).mean() >= 0.92
    assert np.median(low) >= truth / 2  # an interval from 0 to 1 would pass the lines above


def test_rare_labels_do_not_lift_the_interval_of_macro_f1_above_its_value():
    subject, label = np.divmod(np.arange(60 * 80), 80)
    is_common = label < 20
    outcomes = np.where(is_common, (subject + label) % 2 == 0, subject == label - 20)
    scores = (outcomes & is_common).astype(float)  # no rare label is ever found
    scored = Scored(subject, subject, label, scores, scores, outcomes)
    estimate = coding_metrics(scored, Resamples(60, 100, seed=0), [*map(str, range(80))], 0.5)[0]["macro_f1"]
    low, high = interval(estimate)
    assert low < estimate[0] == 0.25 < high


def test_finding_every_one_of_a_few_cases_is_no_certainty():
    subjects = np.arange(50)
    scored = Scored(subjects, subjects, 0 * subjects, np.ones(50), np.ones(50), subjects < 12)
    metrics = threshold_metrics(scored, Resamples(50, 1000, seed=0), 0.5, None)
    assert interval(metrics["sensitivity"]) == pytest.approx(binomtest(12, 12).proportion_ci(), abs=1e-3)
    assert interval(metrics["specificity"]) == pytest.approx(binomtest(0, 38).proportion_ci(), abs=1e-3)


@pytest.mark.parametrize("stored_weights", [2**25, 1], ids=["all resamples stored", "in blocks"])
def test_copies_of_one_person_do_not_narrow_an_interval(stored_weights, monkeypatch):
    monkeypatch.setattr(bootstrap, "_MAX_STORED_WEIGHTS", stored_weights)
    random = np.random.default_rng(0)
    people = pl.DataFrame({"subject_id": range(100, 160), "score": random.random(60), "outcome": np.arange(60) < 20})
    people = people.with_columns(flag=pl.col("outcome") | (pl.col("score") > 0.5), ward=pl.lit("a"))
    copies = pl.concat([people] * 9).with_columns(person_id="subject_id", subject_id=pl.int_range(pl.len()))

    def intervals(table):
        metrics = forechart.evaluate(table, by="ward", resamples=200)
        return metrics.filter(pl.col("metric").is_in(["auroc", "sensitivity"])).select("low", "high").to_numpy()

    assert intervals(copies) == pytest.approx(intervals(people))
    assert (np.diff(intervals(copies.drop("person_id"))) < np.diff(intervals(people)) / 2).all()
