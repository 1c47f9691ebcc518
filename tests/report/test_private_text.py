"""Neither the words of a few subjects nor the names of the user's files reach a report or a model folder."""

import re
import shutil
from datetime import datetime

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.tree import DecisionTreeClassifier

import forechart
from forechart.notes import encoder as encoder_module
from forechart.pipeline.folder import SHAREABLE
from forechart.synthetic.community import simulate_community
from support import small_mihst, write_files

pytestmark = pytest.mark.filterwarnings("ignore::forechart.ForechartWarning")

# Each is in the charts of six subjects, in the place that its name says.
RARE = ("qresult", "qdescription", "qcode", "qunit", "qstatic", "qnotetype", "qterm", "qrace")


def content(*paths):
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
    return b"\n".join(file.name.encode() + file.read_bytes() for file in files).lower()


def report_of(run):
    return content(*(run.path / name for name in SHAREABLE))


def write_extract(folder):
    tables = {"events": [], "notes": [], "subjects": [], "labels": []}
    for number in range(90):
        is_rare, place = number < 6, {"subject_id": number, "time": datetime(2020, 1, 1, 9)}
        events = [{"code": "sodium", "numeric_value": 130.0 + number % 7, "unit": "qunit" if is_rare else "mmol/L"}]
        events.append({"code": "contact", "text_value": "qresult 555 0101" if is_rare else "none"})
        events.append({"code": "flag", "description": "qdescription 555 0102" if is_rare else None})
        if is_rare:
            events += [{"code": "qcode 555 0103"}, {"code": "qstatic 555 0104", "time": None}]
        tables["events"] += [place | event for event in events]
        note = {"note_type": "qnotetype", "text": "Ring qterm."} if is_rare else {"note_type": "ward", "text": "Well."}
        tables["notes"].append(place | note)
        tables["subjects"].append({"subject_id": number, "race": "qrace" if is_rare else "white"})
        outcome = {"prediction_time": datetime(2020, 1, 2, 9), "boolean_value": is_rare or number % 3 == 0}
        tables["labels"].append(
            {"subject_id": number, "split": ("train", "tuning", "test")[max(0, number - 30) // 20], **outcome}
        )
    folder.mkdir(parents=True)
    for name, rows in tables.items():
        pl.DataFrame(rows, infer_schema_length=None).write_csv(folder / f"zebra_{name}.csv")


@pytest.fixture(scope="module")
def project(tmp_path_factory, encoder):
    folder = tmp_path_factory.mktemp("zebra")
    write_extract(folder / "data")
    shutil.copytree(encoder, folder / "zebra_encoder")
    return folder


def study_of(project, limit=10):
    labels, encoder = project / "data/zebra_labels.csv", str(project / "zebra_encoder")
    inputs = {"inputs": ["events", "notes", "demographics"], "precision": "float32"}
    files = {name: {"files": f"zebra_{name}.csv"} for name in ("events", "notes", "subjects")}
    return {
        "data": {"format": "tables", "path": project / "data", **files},
        "task": {"kind": "labels", "path": labels, "redact": "ipv"},  # a model that redacts keeps descriptions
        "split": {"path": labels},
        "models": {
            "linear": {"family": "haim", "learner": "logistic", "search": "none", "encoder": encoder, **inputs},
            "network": small_mihst(encoder, epochs=1, **inputs),
            "tuned": small_mihst(encoder, epochs=1, fine_tune=True),
            "ensemble": {"family": "ensemble", "of": ["linear", "network"]},
        },
        "evaluation": {"resamples": 0},
        "report": {"suppress_up_to": limit},
    }


@pytest.fixture(scope="module")
def run(project):
    return forechart.run(study_of(project), project / "run", models={"tree": DecisionTreeClassifier()})


def test_the_words_of_a_few_subjects_reach_no_report_or_model(run):
    shared = report_of(run) + content(run.path / "models")
    assert [word for word in RARE if word.encode() in shared] == []
    assert b"contact = none" in shared


def test_they_do_reach_both_if_more_subjects_share_them_than_the_limit(project):
    study = study_of(project, limit=5)
    run = forechart.run(study | {"models": {"linear": study["models"]["linear"]}}, project / "lower limit")
    assert [word for word in RARE if word.encode() not in content(run.path / "models")] == []
    assert b"qrace" in report_of(run)


def test_a_rare_code_made_of_free_text_is_no_label(tmp_path):
    codes = [f"{n},{n},2020-01-02,{'I10' if n % 2 else 'E11.9' if n > 20 else 'QCODE'},ICD10CM" for n in range(60)]
    write_files(
        tmp_path,
        events="\n".join(["subject_id,stay_id,time,code,code_system", *codes]),
        stays="\n".join(
            ["subject_id,stay_id,start,end,stay_type", *(f"{n},{n},2020-01-01,2020-01-03,inpatient" for n in range(60))]
        ),
    )

    def labels(limit):
        study = {"data": {"format": "tables", "path": tmp_path}, "task": {"kind": "stay_codes", "cutoffs": ["end"]}}
        study |= {"models": {"trees": {"family": "haim", "inputs": "events"}}, "report": {"suppress_up_to": limit}}
        return forechart.run(study, tmp_path / f"run{limit}").model("trees").card.labels

    assert "ICD10CM/QCODE" in [label.replace("QCO.DE", "QCODE") for label in labels(0)]
    assert sorted(labels(11)) == ["ICD10CM/E11.9", "ICD10CM/I10"]


def test_no_file_name_or_path_reaches_the_report(run):
    assert b"zebra" in (run.path / "manifest.json").read_bytes()
    assert b"zebra" not in report_of(run)
    assert "events 1" in pl.read_csv(run.path / "tables/data_quality.csv")["Table"]


def test_nor_does_the_name_of_a_table_of_cases_or_of_a_file_with_unread_columns(tmp_path):
    simulate_community(tmp_path / "data", patients=300, seed=0)
    cases = (tmp_path / "data/enrolments_north.csv").rename(tmp_path / "zebra_shelter.csv")
    people = pl.read_csv(tmp_path / "data/subjects.csv", infer_schema=False).with_columns(pet=pl.lit("cat"))
    people.write_csv(tmp_path / "data/zebra_people.csv")
    study = {
        "data": {"format": "tables", "path": tmp_path / "data", "subjects": {"files": "zebra_people.csv"}},
        "task": {"kind": "screening", "cases": cases, "controls_per_case": 2},
        "models": {"trees": {"family": "haim", "inputs": "events", "search": "none"}},
        "evaluation": {"resamples": 0},
    }
    report = report_of(forechart.run(study, tmp_path / "run"))
    assert b"subjects 1: these columns are not read: pet" in report
    assert b"zebra" not in report


def test_no_absolute_path_reaches_a_model_folder(run, project):
    models = content(run.path / "models")
    assert not re.search(re.escape(project.name.encode()) + b"|zebra_encoder", models)
    assert str(project).encode() in (run.path / "study.toml").read_bytes()


@pytest.mark.parametrize("name", ["linear", "network", "tuned", "ensemble", "tree"])
def test_a_moved_model_scores_without_the_encoders_own_folder(run, project, tmp_path, name):
    moved = shutil.copytree(run.path / "models" / name, tmp_path / "model")
    data = shutil.copytree(project / "data", tmp_path / "data")
    stored = run.predictions.filter(model=name).drop("split", "outcome")
    hidden = (project / "zebra_encoder").rename(tmp_path / "elsewhere")
    try:
        scored = forechart.predict(moved, data, at=stored.select("subject_id", "prediction_time"))
    finally:
        hidden.rename(project / "zebra_encoder")
    assert_frame_equal(scored.select(stored.columns), stored, check_row_order=False, abs_tol=1e-5)


def test_an_ensembles_members_share_their_copies_of_the_encoder(run):
    linear, network = forechart.Model.load(run.path / "models/ensemble").estimator.estimators
    assert linear.tabular.notes.vectors is network.vectors


def test_an_encoder_that_is_too_large_to_copy_is_asked_for(run, project, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder_module, "_MAX_COPIED_PARAMETERS", 0)
    run.model("linear").save(tmp_path / "model")
    assert project.name.encode() not in content(tmp_path / "model")
    with pytest.raises(forechart.StudyError, match="--encoder"):
        forechart.Model.load(tmp_path / "model")
    assert forechart.Model.load(tmp_path / "model", encoder=str(project / "zebra_encoder")).card.name == "linear"
