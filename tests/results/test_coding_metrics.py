"""Ranking metrics of several labels, and codes that training never saw."""

import itertools

import numpy as np
import polars as pl
import pytest
from sklearn import metrics as sk

import forechart
from support import hour

MOMENTS, LABELS = 12, 20


def table_of(scores, outcomes):
    cells = itertools.product(range(scores.shape[0]), range(scores.shape[1]))
    rows = [(moment, f"c{label}", scores[moment, label], outcomes[moment, label]) for moment, label in cells]
    return pl.DataFrame(rows, ["subject_id", "label", "score", "outcome"], orient="row")


def values(table):
    return dict(forechart.evaluate(table, resamples=0).select("metric", "value").iter_rows())


@pytest.fixture
def drawn():
    random = np.random.default_rng(0)
    outcomes = random.random((MOMENTS, LABELS)) < 0.3
    outcomes[0] = False
    return random.random((MOMENTS, LABELS)) * 0.7 + 0.25 * outcomes, outcomes


def test_ranking_metrics_equal_scikit_learns(drawn):
    scores, outcomes = drawn
    found = values(table_of(scores, outcomes))
    in_order = np.take_along_axis(outcomes, np.argsort(-scores), axis=1)
    assert [found[f"precision_at_{k}"] for k in (5, 8, 15)] == pytest.approx(
        [in_order[:, :k].mean() for k in (5, 8, 15)]
    )
    assert found["micro_precision"] == pytest.approx(sk.precision_score(outcomes, scores >= 0.5, average="micro"))
    tied = scores.round(1)
    expected = sk.average_precision_score(outcomes[1:], tied[1:], average="samples")
    assert values(table_of(tied, outcomes))["mean_average_precision"] == pytest.approx(expected)


def test_an_unseen_code_is_a_miss(drawn):
    scores, outcomes = drawn
    seen = table_of(scores, outcomes)
    misses = pl.DataFrame({"subject_id": range(MOMENTS), "label": "new", "score": 0.0, "outcome": True})
    before, after = values(seen), values(pl.concat([seen, misses], how="vertical_relaxed"))
    assert "unseen_positives" not in before
    assert (after["unseen_codes"], after["unseen_positives"]) == (1, MOMENTS)
    assert after["micro_recall"] == pytest.approx((outcomes & (scores >= 0.5)).sum() / (outcomes.sum() + MOMENTS))
    assert after["macro_auroc"] == pytest.approx((LABELS * before["macro_auroc"] + 0.5) / (LABELS + 1))
    assert after["precision_at_15"] == pytest.approx(before["precision_at_15"])
    found = [
        sk.average_precision_score(y, s) * y.sum() / (y.sum() + 1)
        for y, s in zip(outcomes[1:], scores[1:], strict=True)
    ]
    assert after["mean_average_precision"] == pytest.approx(sum(found) / MOMENTS)


def test_a_run_of_every_code_counts_unseen_ones_and_names_none(tmp_path):
    subjects = pl.DataFrame({"subject_id": range(90), "stay_id": range(90)})
    is_held_out = pl.col("subject_id") >= 60
    codes = [
        subjects.filter(has_it).with_columns(code=pl.lit(code))
        for code, has_it in {
            "I10": pl.lit(True),
            "E11.9": pl.col("subject_id") % 2 == 0,
            "J18.9": pl.col("subject_id") % 3 == 0,
            "B20": pl.col("subject_id").is_in([70, 71, 72]),
            "G10": pl.col("subject_id") < 9,
        }.items()
    ]
    study = {
        "data": {
            "stays": subjects.with_columns(start=hour(1), end=hour(9), stay_type=pl.lit("inpatient")),
            "events": pl.concat(codes).with_columns(time=hour(2), code_system=pl.lit("ICD10CM")),
        },
        "task": {"kind": "stay_codes", "top_codes": "all", "cutoffs": ["end"]},
        "split": {
            "path": subjects.with_columns(split=pl.when(is_held_out).then(pl.lit("test")).otherwise(pl.lit("train")))
        },
        "models": {"linear": {"family": "haim", "learner": "logistic", "inputs": ["events"]}},
        "evaluation": {"resamples": 20},
    }
    run = forechart.run(study, tmp_path / "run")
    own = run.metrics.filter(model="linear", split="held_out", subgroup="all").select("metric", "value", "low", "high")
    assert own.filter(metric="unseen_positives")["value"].item() == 3
    again = forechart.evaluate(run.path, resamples=20).filter(model="linear", split="held_out", subgroup="all")
    assert own.join(again, on=own.columns, how="anti", nulls_equal=True).is_empty()
    shared = [path for path in run.path.rglob("*") if path.suffix in (".html", ".svg", ".json", ".csv", ".tex")]
    assert not [path for path in shared if "ICD10CM/B20" in path.read_text() and "work" not in path.parts]
    page = (run.path / "report.html").read_text()
    assert "Some positive outcomes in the held-out split" in page
    # Nor is a code named that few subjects have, although it is a label.
    assert "ICD10CM/G10" in run.model("linear").card.labels and "ICD10CM/E11.9" in page
    assert not any("ICD10CM/G10" in path.read_text() for path in [run.report, *run.path.glob("tables/*")])
