"""Moments that get no score are counted, and a model scores at the kind of moment that it was trained for."""

import warnings
from datetime import datetime, time

import polars as pl
import pytest
import tomli_w

import forechart
from extracts import hospital_of
from forechart.notes.vectors import NoteVectors
from forechart.service.app import create_app
from forechart.service.config import load_config
from support import INSTANT, command, hour
from toy_ehr import ISSUER, Signer
from ward import ward_of

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("without_figures")]


def screening_study(folder, patients=450, **task):
    hospital = hospital_of(patients)
    pl.DataFrame({"subject_id": hospital.subjects[::3], "report_date": hour(900)}).write_csv(folder / "cases.csv")
    return {
        "data": hospital.write(folder / "data", "tables"),
        "task": {"kind": "screening", "cases": folder / "cases.csv", "controls_per_case": 2, **task},
        "models": {"linear": {"family": "haim", "learner": "logistic", "inputs": ["events"]}},
        "evaluation": {"resamples": 0},
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory, without_figures):
    folders = {moment: tmp_path_factory.mktemp(moment) for moment in ("day_end", "arrival")}
    return {moment: forechart.run(screening_study(own, moment=moment), own / "run") for moment, own in folders.items()}


def test_validate_counts_the_moments_that_the_model_does_not_score(runs, tmp_path):
    study = screening_study(tmp_path, 120, sexes=["female", "male"])
    subjects = pl.read_csv(tmp_path / "data/subjects.csv")
    is_man = pl.col("subject_id") >= 1060
    subjects.with_columns(sex=pl.when(is_man).then(pl.lit("M")).otherwise("sex")).write_csv(
        tmp_path / "data/subjects.csv"
    )
    validation = forechart.validate(runs["day_end"].path / "models/linear", study, tmp_path / "out", new_subjects=True)

    predictions = validation.predictions.filter(model="linear")
    unscored = predictions["score"].null_count()
    assert 0 < unscored < predictions.height
    counted = validation.metrics.filter(model="linear", metric="unscored_moments")
    assert counted.select("value", "reason").rows() == [(unscored, "sex is outside the model's population")]
    sentence = f"{unscored} of the {predictions.height} moments in the validation cohort got no score"
    assert any(warning.startswith(sentence) for warning in validation.warnings)
    assert sentence in validation.report.read_text()
    with pytest.warns(UserWarning, match="60 of 120 moments get no score: sex"):
        forechart.predict(runs["day_end"].model("linear"), tmp_path / "data")


def test_evaluate_counts_rows_with_no_score_or_no_outcome():
    table = pl.DataFrame(
        {
            "model": ["a"] * 6 + ["b"],
            "subject_id": [1, 2, 3, 4, 5, 6, 1],
            "score": [0.1, 0.9, None, None, 0.5, 0.2, None],
            "outcome": [False, True, True, False, None, False, False],
        }
    )
    with pytest.warns(UserWarning) as caught:
        metrics = forechart.evaluate(table)
    assert [str(warning.message)[:37] for warning in caught] == [
        "3 of 7 predictions have no score, and",
        "1 of 7 predictions have no outcome, a",
    ]
    counts = metrics.filter(pl.col("metric").is_in(["unscored_moments", "predictions_without_outcome"]))
    assert counts.select("model", "metric", "value").rows() == [
        ("a", "unscored_moments", 2),
        ("b", "unscored_moments", 1),
        ("a", "predictions_without_outcome", 1),
    ]


@pytest.mark.parametrize("moment", ["day_end", "arrival"])
def test_by_default_a_model_scores_when_it_was_trained_to(runs, moment):
    run = runs[moment]
    model, data = run.path / "models/linear", run.path.parent / "data"
    evaluated = run.predictions.filter(model="linear").select("subject_id", "prediction_time", "score")
    every_day = forechart.predict(model, data, every_event=True).join(evaluated, on="subject_id", how="semi")
    assert sorted(every_day.select(evaluated.columns).rows()) == sorted(evaluated.rows())

    subject = evaluated["subject_id"][0]
    own = evaluated.filter(subject_id=subject)
    latest = forechart.predict(model, data).filter(subject_id=subject)
    assert latest["prediction_time"].item() == own["prediction_time"].max()
    assert forechart.follow(model, subject, data=data).predict()["score"].item() == pytest.approx(
        latest["score"].item()
    )
    assert forechart.explain(model, data, subject).predictions["prediction_time"].equals(own["prediction_time"])


def test_a_moment_of_another_kind_is_pointed_out(runs):
    at = pl.DataFrame({"subject_id": ["1000", "1001"], "prediction_time": [hour(11), hour(24) - INSTANT]})
    with pytest.warns(UserWarning, match="at the end of each day of care. 1 of 2 moments differ"):
        forechart.predict(runs["day_end"].model("linear"), runs["day_end"].path.parent / "data", at=at)


@pytest.mark.filterwarnings("ignore::forechart.ForechartWarning")
def test_an_appointment_has_the_score_of_its_days_start_before_and_after_the_visit(tmp_path, monkeypatch):
    monkeypatch.setattr(NoteVectors, "load", None)  # neither the model nor the baselines need an encoder
    ward = ward_of(150)
    ids, lactates = ward["stays"].select("subject_id"), ward["events"].filter(code="lac", time=hour(8))
    subjects = ids.with_columns(sex=pl.lit("F"), birth_date=datetime(1990, 1, 1))
    visit = pl.concat(lactates.with_columns(time=hour(at)) for at in (96, 100))  # the first at midnight
    eve = {"events": ward["events"], "subjects": subjects}
    later = eve | {"events": pl.concat([ward["events"], visit])}
    task = {"kind": "screening", "cases": ids[::3].with_columns(report_date=hour(900)), "moment": "day_start"}
    linear = {"family": "haim", "learner": "logistic", "inputs": ["events"], "search": "none"}
    study = {"data": later | {"midnight": "time"}, "task": task, "models": {"linear": linear}}
    run = forechart.run(study | {"evaluation": {"resamples": 0}}, tmp_path)
    model, evaluated = run.model("linear"), run.predictions.filter(model="linear")
    first_visits, second_visits = (evaluated.filter(prediction_time=hour(at)) for at in (0, 96))
    assert first_visits.height == second_visits.height == evaluated.height / 2
    assert first_visits["score"].n_unique() == 1 < second_visits["score"].n_unique()

    at = evaluated.select("subject_id", pl.col("prediction_time").dt.offset_by("10h"))
    for data in (eve, later):
        with warnings.catch_warnings(record=True, action="always") as caught:
            listed = forechart.predict(model, data, at=at)
        assert not any("moments differ" in str(one.message) for one in caught)
        assert listed["score"].to_list() == pytest.approx(evaluated["score"].to_list(), abs=1e-6)
        assert listed.select(at.columns).equals(at)
    new_patients = ids.with_columns(prediction_time=hour(10))
    assert forechart.predict(model, later, at=new_patients, top=1)["score"].item() == first_visits["score"][0]
    with pytest.raises(forechart.InputError, match="absent from all"):
        forechart.predict(model, eve | {"events": ward["events"].clear()}, at=new_patients)
    assert forechart.features(model, later, at=at).select(at.columns).equals(at)
    subject, score = second_visits.select("subject_id", "score").row(0)
    assert forechart.explain(model, later, subject, at=hour(106)).predictions["score"].item() == pytest.approx(score)
    assert model.task.live_moment(None, subject, hour(106), None)["prediction_time"].item() == hour(96)


def test_validate_scores_at_the_models_moment(runs, tmp_path):
    study = screening_study(tmp_path, 60)
    validation = forechart.validate(runs["arrival"].path / "models/linear", study, tmp_path / "out", new_subjects=True)
    assert validation.predictions["prediction_time"].dt.time().max() < time(23, 59)


def test_the_service_refuses_a_model_that_was_trained_at_the_days_end(runs, tmp_path):
    Signer().write_public_keys(tmp_path / "keys.json")
    service = {"model": str(runs["day_end"].path / "models/linear"), "clinicians": ["Practitioner/1"]}
    config = {"timezone": "UTC", "clients": [{"issuer": ISSUER, "keys": "keys.json"}], "services": {"support": service}}
    (tmp_path / "service.toml").write_text(tomli_w.dumps(config))
    with pytest.raises(forechart.StudyError, match='moment = "arrival"'):
        create_app(load_config(tmp_path / "service.toml"))
    assert command("serve", tmp_path / "service.toml")[0] == 2


@pytest.mark.parametrize(
    ("now", "expected"), [(datetime(2020, 1, 1, 15), hour(9)), (datetime(2020, 3, 1, 15), datetime(2020, 3, 1, 15))]
)
def test_the_service_scores_a_later_view_as_at_the_days_arrival(runs, now, expected, tmp_path):
    from support import read

    model = runs["arrival"].model("linear")
    prepared = model.prepare(read(hospital_of(1).write(tmp_path / "data", "tables")["path"]))
    assert model.task.live_moment(prepared, "1000", now, None)["prediction_time"].item() == expected
