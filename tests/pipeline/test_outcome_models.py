"""A model of an outcome study on new data."""

import random

import polars as pl
import pytest

import forechart
from forechart.tasks.at_risk import AFTER_ONSET
from patients import in_hours
from support import hour, small_mihst

pytestmark = [pytest.mark.usefixtures("without_figures"), pytest.mark.filterwarnings("ignore:The probabilities")]
TASK = {"kind": "outcome", "outcome": {"code": "creatinine", "above": 1.5}, "every": "6h"}


def ward(first, count, until=99):
    """Every third patient's creatinine climbs, and passes 1.5 at hour 20. Stays end at hour 30."""
    draw, subjects = random.Random(first), range(first, first + count)
    labs = [
        (
            str(subject),
            hour(at),
            hour(at + 1),
            "lab",
            "creatinine",
            draw.gauss(0.8 + at * 0.045 * (subject % 3 == 0), 0.04),
        )
        for subject in subjects
        for at in (2, 8, 20)
        if at < until
    ]
    ids = [str(subject) for subject in subjects]
    stays = pl.DataFrame({"subject_id": ids, "stay_id": ids, "start": hour(1), "end": hour(30)})
    return {
        "events": pl.DataFrame(labs, ["subject_id", "time", "known_at", "kind", "code", "numeric_value"], orient="row"),
        "stays": stays.with_columns(end=pl.when(until > 30).then("end")),
    }


def trained(folder, model):
    study = {"data": ward(0, 60), "task": TASK, "models": {"one": model}, "evaluation": {"resamples": 0}}
    return forechart.run(study, folder).model("one")


def assert_following_stops_at_the_onset(model):
    stay = forechart.follow(model, "new", start=hour(1))
    stay.add("creatinine", hour(7), 1.1, known_at=hour(8), kind="lab")
    assert stay.predict()["score"].item() is not None
    stay.add("creatinine", hour(9), 2.0, known_at=hour(10), kind="lab")
    with pytest.warns(forechart.ForechartWarning, match=AFTER_ONSET):
        assert stay.predict()["score"].item() is None


def test_a_model_scores_new_patients_only_while_they_are_at_risk(tmp_path):
    linear = {"family": "haim", "learner": "logistic", "inputs": ["events"], "search": "none"}
    model = trained(tmp_path / "run", linear)
    assert model.description.timing == "every 6 hours of an inpatient stay"
    with pytest.warns(forechart.ForechartWarning, match=AFTER_ONSET):
        latest = forechart.predict(model, ward(99, 2)).sort("subject_id")
    assert (in_hours(latest), latest["unscored_reason"].to_list()) == ([25, 25], [None, AFTER_ONSET])
    still_open = forechart.predict(model, ward(99, 2, until=10)).sort("subject_id")
    assert in_hours(still_open) == [7, 7]
    explained = forechart.explain(model, ward(99, 2), subject="99").predictions
    assert in_hours(explained) == [7, 13, 19]
    assert explained["score"][0] == pytest.approx(still_open["score"][1])
    assert_following_stops_at_the_onset(model)


@pytest.mark.slow
def test_a_network_is_followed_and_validated(tmp_path, encoder):
    model = trained(tmp_path / "run", small_mihst(encoder, inputs=["events"], epochs=1))
    assert_following_stops_at_the_onset(model)
    study = {"data": ward(100, 30), "task": {key: TASK[key] for key in ("kind", "outcome")}}
    validation = forechart.validate(model, study | {"evaluation": {"resamples": 0}}, tmp_path / "validation")
    assert set(in_hours(validation.predictions)) == {7, 13, 19, 25}
