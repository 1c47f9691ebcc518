"""predict, validate, export and follow."""

import shutil
from datetime import timedelta

import meds
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from pyarrow import parquet

import forechart
from forechart.tasks.screening.settings import CaseSource
from support import command, event, hour, moments_at, note, read, stay, timeline_of


def test_predict_scores_each_subjects_latest_moment_or_every_event(forecast_run, hospital, tmp_path):
    model = forecast_run.path / "models/mihst"
    latest = forechart.predict(model, hospital)
    assert latest.height == 260 * 8
    assert latest.filter(label="ICD9CM/401.9")["description"][0] == "Unspecified essential hypertension"
    at_end = forecast_run.predictions.filter(model="mihst", cutoff="end").join(latest, on=["stay_id", "label"])
    np.testing.assert_allclose(at_end["score"], at_end["score_right"], atol=1e-7)

    assert command("predict", model, "--data", hospital, "--every-event", "--out", tmp_path / "all.csv")[0] == 0
    trajectory = pl.read_csv(tmp_path / "all.csv", try_parse_dates=True).filter(stay_id=100_001, label="ICD9CM/401.9")
    own = read(hospital, "mimic3").select(pl.col("stay_id") == "100001", pl.col("billed_with").is_null())
    assert trajectory["prediction_time"].to_list() == own["known_at"].unique().sort().to_list()


def test_data_that_the_model_does_not_recognise_is_refused(forecast_run, hospital, tmp_path):
    other = shutil.copytree(hospital, tmp_path / "other", ignore=shutil.ignore_patterns("PRESC*"))
    labs = pl.read_csv(other / "LABEVENTS.csv")
    labs.with_columns(pl.col("ITEMID") + 7000).write_csv(other / "LABEVENTS.csv")
    with pytest.raises(forechart.InputError, match="recognises 0 of"):
        forechart.predict(forecast_run.path / "models/haim", other)


def test_validate_leaves_out_those_whom_the_model_was_developed_on(screening_study, screening_run, tmp_path):
    anyone = screening_study.task.model_copy(
        update={**dict(CaseSource(cases=screening_study.task.cases)), "validation": {}}
    )
    study = screening_study.model_copy(update={"task": anyone})
    validation = forechart.validate(screening_run.path / "models/tabular", study, tmp_path / "validation")
    developed_on = screening_run.cohort.filter(pl.col("split").is_in(["train", "tuning"]))
    assert validation.cohort["is_case"].sum() > 20
    assert validation.cohort.join(developed_on, on="subject_id").is_empty()
    assert set(validation.metrics["model"]) == {"tabular", "visit_pattern", "label_frequency"}

    copy = shutil.copytree(screening_run.path / "models/tabular", tmp_path / "elsewhere/copy")
    with pytest.raises(forechart.InputError, match="--new-subjects"):
        forechart.validate(copy, study, tmp_path / "refused")


def test_an_export_hides_what_was_not_yet_known_and_reads_back_alike(forecast_study, forecast_run, hospital, tmp_path):
    forechart.export(forecast_study, tmp_path)
    meds.SubjectSplitSchema.validate(parquet.read_table(tmp_path / "metadata/subject_splits.parquet"))
    index = pl.read_parquet(tmp_path / "metadata/labels.parquet").filter(label="ICD9CM/401.9", cutoff="end")
    meds.LabelSchema.validate(parquet.read_table(tmp_path / index["file"].item()))
    first_labels = pl.read_parquet(tmp_path / index["file"].item()).unique("subject_id", keep="first")
    events = pl.read_parquet(tmp_path / "data/0.parquet")
    visible = events.join(first_labels, on="subject_id").filter(pl.col("time") <= pl.col("prediction_time"))
    assert not visible["code"].str.starts_with("ICD").any()
    labs = visible.filter(kind="lab")
    assert (labs["time"] - labs["occurred_at"]).unique().to_list() == [timedelta(hours=3)]
    assert set(events["code"]) == set(pl.read_parquet(tmp_path / "metadata/codes.parquet")["code"])

    model = forecast_run.path / "models/haim"
    assert_frame_equal(forechart.predict(model, tmp_path, format="meds"), forechart.predict(model, hospital))


def test_a_screening_export_is_redacted_and_predictions_take_the_meds_schema(screening_study, screening_run, tmp_path):
    forechart.export(screening_study, tmp_path / "meds")
    events = pl.read_parquet(tmp_path / "meds/data/0.parquet")
    assert not events["code"].str.contains("T74|Y07|social work").any()
    assert pl.read_parquet(tmp_path / "meds/metadata/subject_ids.parquet").row(0) == (1, "000001")

    model, labels = screening_run.path / "models/tabular", tmp_path / "meds/labels/labels.parquet"
    arguments = [
        "--data",
        tmp_path / "meds",
        "--format",
        "meds",
        "--at",
        labels,
        "--schema",
        "meds",
        "--out",
        tmp_path / "scores.parquet",
    ]
    assert command("predict", model, *arguments)[0] == 0
    scores = pl.read_parquet(tmp_path / "scores.parquet")
    assert scores.columns == [
        "subject_id",
        "prediction_time",
        "boolean_value",
        "predicted_boolean_value",
        "predicted_boolean_probability",
    ]
    evaluated = screening_run.predictions.filter(model="tabular").with_columns(pl.col("subject_id").cast(pl.Int64))
    both = evaluated.join(scores, on=["subject_id", "prediction_time"])
    assert both.height == evaluated.height
    np.testing.assert_allclose(both["probability"], both["predicted_boolean_probability"], atol=1e-6)


arrivals = st.tuples(
    st.sampled_from([1, 1, 1, 0, -3]),
    st.sampled_from([0.8, 2.5, "Stable.", "Acute kidney injury. " * 15]),
    st.booleans(),
)


@pytest.fixture(scope="module")
def models(forecast_run):
    return {name: forecast_run.model(name) for name in ("mihst", "haim", "ensemble")}


@given(st.sampled_from(["mihst", "mihst", "haim", "ensemble"]), st.lists(arrivals, min_size=1, max_size=8))
@pytest.mark.slow
def test_following_a_stay_equals_a_batch_run_with_tied_and_late_events(models, name, arrived):
    live, events, at = (
        forechart.follow(models[name], "p", start=hour(0), birth_date=hour(-400_000), sex="F"),
        [],
        9,
    )
    subjects = [{"subject_id": "p", "birth_date": hour(-400_000), "sex": "female"}]
    for step, content, asks in [*arrived, (1, 1.0, True)]:
        at = max(at + step, 1)  # all within the stay
        if isinstance(content, str):
            live.add_note("Nursing", hour(at), content)
            events.append(note(content.strip(), at, "nursing", stay="live"))
        else:
            live.add("LAB/50912", hour(at - 1), content, unit="mg/dL", known_at=hour(at))
            events.append(event("LAB/50912", at - 1, content, known=at, unit="mg/dL", stay="live"))
        if asks:
            batch = models[name].predict(
                timeline_of(events, [stay("live", 0, None)], subjects), moments_at(99, stay="live")
            )
            assert_frame_equal(live.predict(hour(99)), batch, abs_tol=1e-7)


def test_a_result_from_long_before_the_stay_is_not_taken_for_part_of_it(models):
    live = forechart.follow(models["mihst"], "p", start=hour(0))
    before = live.predict(hour(9))
    live.add("LAB/50912", hour(-300), 4.0, unit="mg/dL", known_at=hour(1))
    assert_frame_equal(live.predict(hour(9)), before, abs_tol=1e-7)


def test_a_stay_from_data_takes_a_new_event_without_being_scored_afresh(models, hospital, monkeypatch):
    live = forechart.follow(models["mihst"], "1", data=hospital)
    before = live.predict()
    assert_frame_equal(
        before,
        forechart.predict(models["mihst"], hospital)
        .filter(subject_id="1")
        .select(before.columns)
        .with_columns(before["prediction_time"]),
        abs_tol=1e-7,
    )
    monkeypatch.setattr(forechart.Model, "predict", lambda *_: pytest.fail("scored afresh"))
    live.add("LAB/50912", before["prediction_time"][0] + timedelta(hours=1), 4.0, unit="mg/dL")
    assert not live.predict()["score"].equals(before["score"])
