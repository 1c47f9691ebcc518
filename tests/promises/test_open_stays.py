"""An early hour does not mean that the patient is about to leave."""

import random

import polars as pl
import pytest

import forechart
from support import hour

pytestmark = pytest.mark.usefixtures("without_figures")
SHORT_STAY_CODE = "ICD10CM/R07.9"


@pytest.fixture(scope="module")
def ward(tmp_path_factory):
    """Three stays in ten end after four hours, and only they get the code. The labs say nothing."""
    folder, draw, stays, events = tmp_path_factory.mktemp("ward"), random.Random(0), [], []
    for subject in range(700):
        is_short = draw.random() < 0.3
        hours = draw.uniform(3.5, 4.5) if is_short else draw.uniform(60, 120)
        stays.append((subject, subject, hour(1), hour(1 + hours)))
        events.append((subject, subject, hour(1), SHORT_STAY_CODE if is_short else "ICD10CM/I10", None))
        events += [
            (subject, subject, hour(1.1 + at), "sodium", draw.gauss(140, 3))
            for at in (0, 1, 2, 6, 20, 40)
            if at < hours
        ]
    pl.DataFrame(stays, ["subject_id", "stay_id", "start", "end"], orient="row").write_parquet(folder / "stays.parquet")
    columns = {
        "subject_id": pl.Int64,
        "stay_id": pl.Int64,
        "time": pl.Datetime,
        "code": pl.String,
        "numeric_value": pl.Float64,
    }
    pl.DataFrame(events, columns, orient="row").write_parquet(folder / "events.parquet")
    return folder


@pytest.mark.parametrize(
    ("settings", "cutoffs"),
    [
        pytest.param({"family": "haim"}, ["2d", "5d", "before_summary", "end"], marks=pytest.mark.quick),
        ({"family": "haim", "event_kinds": ["lab"]}, ["end"]),
        ({"family": "haim"}, ["2d"]),
        ({"family": "mihst", "event_kinds": ["lab"], "epochs": 6}, ["2d", "5d", "before_summary", "end"]),
    ],
    ids=["haim", "haim at the end, on labs alone", "haim at one cutoff", "mihst on labs alone"],
)
def test_at_hour_three_a_short_stay_is_as_likely_as_it_really_is(ward, settings, cutoffs, tmp_path):
    study = {
        "data": {"format": "tables", "path": ward, "midnight": "time"},
        "task": {"kind": "stay_codes", "top_codes": 2, "cutoffs": cutoffs},
        "models": {"model": {"inputs": ["events"], **settings}},
        "evaluation": {"resamples": 0},
    }
    run = forechart.run(study, tmp_path)
    at = run.cohort.filter(split="held_out").select("subject_id", prediction_time=hour(4))
    early = forechart.predict(run.model("model"), ward, at=at).filter(label=SHORT_STAY_CODE)
    assert early["probability"].mean() == pytest.approx(0.3, abs=0.13)
    ended = forechart.predict(run.model("model"), ward).filter(label=SHORT_STAY_CODE)  # by then, the length is known
    assert (ended["score"] > 0.5).equals(ended["prediction_time"] < hour(10))
