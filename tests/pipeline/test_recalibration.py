"""`validate --recalibrate`, and what a study's [evaluation] means without it."""

import json
import shutil
from dataclasses import replace
from datetime import date

import polars as pl
import pytest
import tomli_w

import forechart
from forechart.cli.printing import print_run
from forechart.models.calibration import Calibration
from forechart.pipeline.folder import _files_of
from forechart.pipeline.unseen_scores import UnseenScores
from forechart.service.app import create_app
from forechart.service.config import load_config
from forechart.study.tasks import Evaluation
from support import hour, shown_table
from toy_ehr import ISSUER, Signer
from ward import moments_of, study_of, ward_of

pytestmark = pytest.mark.usefixtures("without_figures")

LINEAR = {"linear": {"family": "haim", "learner": "logistic", "inputs": ["events"], "search": "none"}}
SITE = ward_of(900, seed=7)


def site_study(**evaluation):
    """Half of the ill have the outcome here, so the ward's models give twice the true risk."""
    labels = moments_of(SITE).with_columns(boolean_value=pl.int_range(pl.len()) % 6 == 0)
    return study_of(SITE, task={"kind": "labels", "path": labels}, evaluation={"resamples": 0, **evaluation})


def value(run, model, metric):
    return run.metrics.filter(model=model, metric=metric, subgroup="all")["value"][0]


@pytest.fixture(scope="module")
def recalibrated(ward_run, tmp_path_factory, without_figures):
    old = ward_run.path / "models/events"
    files = _files_of(old)
    run = forechart.validate(old, site_study(sensitivity=0.8), tmp_path_factory.mktemp("site"), recalibrate=True)
    assert _files_of(old) == files
    return run


def test_the_new_model_is_right_for_subjects_that_it_was_not_fitted_on(recalibrated):
    assert value(recalibrated, "events-before", "observed_over_expected") == pytest.approx(0.5, abs=0.07)
    assert value(recalibrated, "events", "observed_over_expected") == pytest.approx(1, abs=0.12)
    assert value(recalibrated, "events", "sensitivity") == pytest.approx(0.8, abs=0.12)
    assert value(recalibrated, "events", "auroc") == value(recalibrated, "events-before", "auroc")
    held_out = recalibrated.cohort.filter(split="held_out")["subject_id"]
    assert len(held_out) == 450
    assert set(recalibrated.predictions["subject_id"]) == set(held_out)
    assert "Before and after" in recalibrated.report.read_text()
    assert not any("did not lower" in warning for warning in recalibrated.warnings)


def test_the_folder_scores_as_reported_and_names_nobody(recalibrated, tmp_path):
    copy = shutil.copytree(recalibrated.path / "models/events", tmp_path / "copy")
    scored = forechart.predict(copy, SITE, at=moments_of(SITE))
    both = recalibrated.predictions.filter(model="events").join(scored, on="subject_id")
    assert both["probability"].to_list() == pytest.approx(both["probability_right"].to_list())
    text = b"".join(path.read_bytes() for path in copy.rglob("*") if path.is_file())
    assert b'"7-1' not in text and str(tmp_path.parent).encode() not in text
    with pytest.raises(forechart.InputError, match="--new-subjects"):
        forechart.validate(copy, site_study(), tmp_path / "refused")


def test_held_out_outcomes_teach_nothing(ward_run, recalibrated, tmp_path):
    splits = recalibrated.cohort.with_columns(pl.col("split").replace("recalibration", "train"))
    study = site_study(sensitivity=0.8) | {"split": {"path": splits}}
    is_held_out = pl.col("subject_id").is_in(splits.filter(split="held_out")["subject_id"].implode())
    study["task"]["path"] = study["task"]["path"].with_columns(boolean_value=pl.col("boolean_value") ^ is_held_out)
    other = forechart.validate(ward_run.path / "models/events", study, tmp_path, recalibrate=True)
    assert other.model("events").card.calibration == recalibrated.model("events").card.calibration


def test_a_second_recalibration_keeps_the_rule_and_leaves_out_everyone_seen(ward_run, recalibrated, tmp_path):
    both = {name: pl.concat([table, SITE[name]]) for name, table in ward_of(450).items()}
    model = recalibrated.path / "models/events"
    again = forechart.validate(model, study_of(both), tmp_path, recalibrate=True)
    unseen = [run.cohort.filter(split="held_out")["subject_id"] for run in (ward_run, recalibrated)]
    assert set(again.cohort["subject_id"]) == set(pl.concat(unseen))
    assert again.model("events").card.calibration.threshold_keys() == {"sensitivity": 0.8}
    assert "label_frequency" in again.metrics["model"]
    with pytest.raises(forechart.InputError, match="holds the model itself"):
        forechart.validate(model, site_study(), recalibrated.path, recalibrate=True)


def test_new_subjects_still_leaves_out_those_who_were_recalibrated_on(recalibrated, tmp_path, monkeypatch):
    said = []
    monkeypatch.setitem(forechart.validate.__globals__, "say", said.append)
    run = forechart.validate(recalibrated.path / "models/events", site_study(), tmp_path, new_subjects=True)
    assert set(run.cohort["subject_id"]) == set(recalibrated.cohort.filter(split="held_out")["subject_id"])
    assert said[0].startswith("450 of the data's 900 subjects are left out")


def test_one_persons_subjects_lie_on_one_side(ward_run, tmp_path):
    ward = ward_of(240, seed=3)
    subjects = ward["stays"].select("subject_id", person_id=pl.int_range(pl.len()) // 2)
    study = study_of(ward | {"subjects": subjects})
    run = forechart.validate(ward_run.model("events"), study, tmp_path, recalibrate=True)
    sides = run.cohort.select("subject_id", "split").join(subjects, on="subject_id").unique(["person_id", "split"])
    assert sides["split"].value_counts()["count"].to_list() == [60, 60]
    written = pl.read_parquet(run.path / "predictions.parquet").join(subjects, on="subject_id")
    assert written["person_id"].equals(written["person_id_right"].cast(pl.String))  # by which intervals resample


def test_too_few_cases_are_refused(ward_run, tmp_path):
    with pytest.raises(forechart.InputError, match=r"too few cases .* 15 have the rarer one"):
        forechart.validate(ward_run.model("events"), study_of(ward_of(90, seed=3)), tmp_path, recalibrate=True)
    assert not (tmp_path / "models").exists()


def test_a_validation_applies_or_refuses_each_key(ward_run, tmp_path):
    model = ward_run.path / "models/events"
    with pytest.raises(forechart.StudyError, match=r"`sensitivity`.*--recalibrate"):
        forechart.validate(model, site_study(sensitivity=0.8), tmp_path)
    run = forechart.validate(model, site_study(threshold=0.9, prevalence=0.01), tmp_path)
    probability = run.predictions.filter(model="events")["probability"]
    assert value(run, "events", "alerts_per_1000") == pytest.approx(1000 * (probability >= 0.9).mean())
    assert value(run, "events", "ppv_at_prevalence") < 0.1 < value(run, "events", "ppv")


@pytest.mark.parametrize("keys", [{}, {"sensitivity": 0.8}, {"alerts_per_1000": 12.5}, {"threshold": 0.3}])
def test_the_rule_of_an_older_folder_is_read_from_its_words(keys, ward_run):
    card = UnseenScores.load(ward_run.path / "training/events").calibrate(
        ward_run.model("events").card, Evaluation(**keys)
    )
    stored = json.loads(card.calibration.model_dump_json(exclude={"rule_keys"}))
    assert Calibration(**stored).threshold_keys() == card.calibration.threshold_keys() == keys


def test_a_matched_cohort_needs_the_sites_prevalence(tmp_path):
    ward = ward_of(360)
    ids = ward["stays"].select("subject_id")
    events = pl.concat([ward["events"], ward["events"].filter(code="saline").with_columns(time=hour(100))])
    study = {
        "data": {"events": events, "subjects": ids.with_columns(sex=pl.lit("F"), birth_date=date(1990, 1, 1))},
        "task": {"kind": "screening", "cases": ids[::3].with_columns(report_date=hour(900)), "controls_per_case": 2},
        "models": LINEAR,
        "evaluation": {"resamples": 0},
    }
    study["task"]["moment"] = "arrival"  # so only the second day of care shows anything
    model = forechart.run(study, tmp_path / "run").model("linear")
    with pytest.raises(forechart.StudyError, match="Set `prevalence`"):
        forechart.validate(model, study, tmp_path / "site", recalibrate=True)

    study["evaluation"]["prevalence"] = 0.02
    run = forechart.validate(model, study, tmp_path / "site", recalibrate=True, new_subjects=True)
    assert run.cohort.group_by("matched_set").agg(pl.col("split").n_unique())["split"].max() == 1
    assert value(run, "linear-before", "observed_over_expected") < 0.25
    assert 0.5 < value(run, "linear", "observed_over_expected") < 2
    assert model.calibration_warning and not run.model("linear").calibration_warning

    Signer().write_public_keys(tmp_path / "keys.json")
    service = {"model": "site/models/linear", "clinicians": ["Practitioner/1"]}
    config = {"timezone": "UTC", "clients": [{"issuer": ISSUER, "keys": "keys.json"}], "services": {"support": service}}
    (tmp_path / "service.toml").write_text(tomli_w.dumps(config))
    create_app(load_config(tmp_path / "service.toml"))  # it refuses a model that it cannot serve


@pytest.mark.parametrize(("limit", "is_shown"), [pytest.param(0, True, marks=pytest.mark.slow), (10, False)])
def test_two_close_thresholds_do_not_tell_how_many_lie_between(limit, is_shown, recalibrated, tmp_path, capsys):
    earlier = recalibrated.model("events").card.calibration.threshold
    rows = recalibrated.predictions.filter(pl.col("probability") < earlier, model="events", outcome=True)
    study = site_study(threshold=rows["probability"].top_k(3).min()) | {"report": {"suppress_up_to": limit}}
    model = replace(recalibrated.model("events"), folder=None)  # so that the same subjects are used again
    run = forechart.validate(model, study, tmp_path, recalibrate=True, new_subjects=True)
    assert 0 < 75 * (value(run, "events", "sensitivity") - value(run, "events-before", "sensitivity")) <= 10
    table = shown_table(tmp_path / "tables/recalibration.csv")
    assert (table.filter(Metric="Sensitivity")["Before"].item() != "withheld") == is_shown
    print_run(run)
    assert ("metrics.csv has the exact figures" in capsys.readouterr().out) != is_shown


def test_several_labels_are_each_brought_to_their_rate(tmp_path):
    def study(ward, every):
        row = pl.int_range(pl.len())
        labels = [moments_of(ward).with_columns(label=pl.lit(name), boolean_value=row % n == 0) for name, n in every]
        return study_of(ward, task={"kind": "labels", "path": pl.concat(labels)}, models=LINEAR)

    model = forechart.run(study(ward_of(300), [("a", 3), ("b", 6)]), tmp_path / "run").model("linear")
    site = study(SITE, [("a", 6), ("b", 12)])
    with pytest.raises(forechart.StudyError, match="for one label"):
        forechart.validate(model, site | {"evaluation": {"prevalence": 0.1}}, tmp_path / "site", recalibrate=True)
    run = forechart.validate(model, site, tmp_path / "site", recalibrate=True)
    assert value(run, "linear-before", "observed_over_expected") < 0.6
    means = run.predictions.filter(model="linear").group_by("label").agg(pl.col("probability").mean()).sort("label")
    assert means["probability"].to_list() == pytest.approx([1 / 6, 1 / 12], rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ensemble", "mihst"])
def test_a_network_and_an_ensemble_keep_their_weights(name, forecast_study, forecast_run, tmp_path):
    model = forecast_run.path / "models" / name
    study = forecast_study | {"evaluation": {"resamples": 0}}
    run = forechart.validate(model, study, tmp_path, recalibrate=True, new_subjects=True)
    old, new = forecast_run.model(name).card, run.model(name).card
    assert new.files == old.files and new.calibration != old.calibration
    assert value(run, name, "observed_over_expected") == pytest.approx(1, abs=0.2)
