import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import forechart
from forechart.models.evidence import deletion_checks
from forechart.models.reasons import readable_evidence
from forechart.synthetic.illnesses import ILLNESSES
from support import read


@pytest.mark.parametrize("name", ["mihst", "haim"])
def test_shares_add_up_to_the_score_and_come_from_the_past(forecast_run, hospital, name):
    explained = forechart.explain(forecast_run.path / "models" / name, hospital, "3", labels=["5849", "401.9"])
    totals = (
        explained.evidence.group_by("prediction_time", "label")
        .agg(pl.col("share").sum())
        .join(explained.predictions, on=["prediction_time", "label"])
    )
    assert totals.height == explained.predictions.height > 10
    np.testing.assert_allclose(expit(totals["share"].to_numpy()), totals["score"], atol=1e-5)
    assert (explained.evidence["known_at"] <= explained.evidence["prediction_time"]).all()
    assert set(explained.evidence.drop_nulls("known_at")["modality"]) >= {"notes"}


def test_one_time_can_be_explained(forecast_run, hospital):
    at = forecast_run.predictions.filter(model="haim", cutoff="2d").row(0, named=True)
    explained = forechart.explain(forecast_run.model("haim"), hospital, at["subject_id"], at=at["prediction_time"])
    assert explained.predictions.filter(label=at["label"])["score"].to_list() == [pytest.approx(at["score"])]


def test_the_top_evidence_is_the_planted_cause_and_deleting_it_lowers_the_score(forecast_run, hospital):
    model, timeline = forecast_run.model("mihst"), read(hospital, "mimic3")
    causes = {f"ICD9CM/{illness.code}": illness for illness in ILLNESSES if illness.labs}
    found, by_chance, fell = [], [], []
    true = forecast_run.predictions.filter(model="mihst", cutoff="before_summary", outcome=True)
    for (label,), moments in true.group_by("label"):
        if illness := causes.get(label.replace(".", "")):
            (charts,) = timeline.charts(moments, model.estimator.reads())
            wanted = charts.moments.select("row", label=model.card.labels.index(label))
            evidence = readable_evidence(model.estimator, model.vocabulary, len(model.card.labels), {}, charts, wanted)
            evidence = evidence.filter(pl.col("modality") != "baseline")
            signs = [*(f"^{lab}" for lab in illness.labs), *(phrase[:18] for phrase in illness.phrases)]
            evidence = evidence.with_columns(
                planted=pl.col("detail").str.contains("|".join(signs).replace("(", r"\(").replace(")", r"\)"))
            )
            found += evidence.group_by("row").agg(pl.col("planted").first())["planted"].to_list()
            by_chance += evidence.group_by("row").agg(pl.col("planted").mean())["planted"].to_list()
            checks = deletion_checks(model, charts, evidence).join(moments.with_row_index("row"), on="row")
            fell += (checks["score_without_top"] < checks["score"]).drop_nulls().to_list()
    assert len(found) > 40
    assert np.mean(found) > 2 * np.mean(by_chance)
    assert np.mean(fell) > 0.85
