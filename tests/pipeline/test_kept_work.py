"""Finished work is kept, stale work is not used, and patient data is not left where it should not be."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tomli_w

import forechart
from extracts import hospital_of
from support import command

pytestmark = pytest.mark.usefixtures("without_figures")


@pytest.fixture
def project(tmp_path, encoder):
    folder = tmp_path / "project"
    hospital_of(60).write(folder / "data", "tables")
    shutil.copytree(encoder, folder / "encoder")
    study = {
        "data": {"format": "tables", "path": "data"},
        "task": {"kind": "stay_codes", "top_codes": 2, "cutoffs": ["end"]},
        "models": {"linear": {"family": "haim", "learner": "logistic", "encoder": "encoder", "precision": "float32"}},
        "evaluation": {"resamples": 0},
    }
    (folder / "study.toml").write_text(tomli_w.dumps(study))
    forechart.run(folder / "study.toml", folder / "run")
    return folder


def state_of(folder):
    """Each file's content and the time at which it was written."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path.relative_to(folder): (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def python(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=os.environ | environment, stdout=subprocess.PIPE, text=True
    )


@pytest.mark.quick
@pytest.mark.parametrize("change", ["rename the project", "delete work"])
def test_models_are_not_trained_again(project, change):
    before = state_of(project / "run/models")
    if change == "delete work":
        shutil.rmtree(project / "run/work")
    else:
        project = project.rename(project.with_name("renamed"))
    study = project / "study.toml"
    study.write_text(study.read_text().replace("resamples = 0", "resamples = 5"))  # so that it has to score again
    run = forechart.run(study, project / "run")
    assert state_of(project / "run/models") == before
    assert forechart.predict(run.model("linear"), project / "data").height == 120


@pytest.mark.quick
def test_a_model_that_is_trained_again_is_kept(project):
    first = forechart.predict(project / "run/models/linear", project / "data")
    study = project / "study.toml"
    study.write_text(study.read_text().replace('"logistic"', '"tree"'))
    forechart.run(study, project / "run")
    assert not forechart.predict(project / "run/models/linear", project / "data").equals(first)
    assert forechart.predict(project / "run/superseded/linear/1", project / "data").equals(first)
    assert [path.name for path in (project / "run/superseded").iterdir()] == ["linear"]


@pytest.mark.slow
def test_changed_code_does_not_use_the_steps_of_the_old(project, tmp_path):
    before = forechart.Run(project / "run").predictions
    copy = shutil.copytree(Path(forechart.__file__).parent, tmp_path / "code/forechart")
    with (copy / "sources/table_rows.py").open("a") as source:
        source.write("\nsplit_pressures = lambda events: events.with_columns(pl.col('numeric_value') ** 3)\n")
    rerun = python(
        "-m", "forechart", "run", project / "study.toml", "--out", project / "run", PYTHONPATH=str(copy.parent)
    )
    rerun.communicate(timeout=300)
    assert rerun.returncode == 0
    assert not forechart.Run(project / "run").predictions["score"].equals(before["score"])


@pytest.mark.quick
def test_patient_data_cannot_take_the_place_of_a_runs_files(project):
    run, before = project / "run", state_of(project / "run")
    shutil.copy(run / "report.html", project / "for the board.html")
    (project / "link").symlink_to(run)
    model = [run / "models/linear", "--data", project / "data"]
    for page in (
        "run/report.html",
        "run/figures/p.html",
        "run/models/linear/p.html",
        "link/report.html",
        "for the board.html",
    ):
        assert command("explain", *model, "--subject", "1000", "--out", project / page)[0] == 2
    for table in ("run/predictions.parquet", "run/metrics.csv", "run/tables/scores.csv", "data/events.csv"):
        assert command("predict", *model, "--out", project / table)[0] == 2
    assert command("export", project / "study.toml", "--out", run / "tables/meds")[0] == 2
    assert state_of(run) == before
    for _ in range(2):
        assert command("explain", *model, "--subject", "1000", "--out", run / "patient.html")[0] == 0


STALLED_PREDICT = """
import sys, time, forechart
forechart.Model.batches = lambda *_: print("scoring", flush=True) or time.sleep(300)
forechart.predict(*sys.argv[1:])
"""


@pytest.mark.skipif(os.name == "nt", reason="Windows has no signals to catch")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_stopped_predict_leaves_no_notes_behind(project, tmp_path, monkeypatch, name):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    arguments = project / "run/models/label_frequency", project / "data"
    with python("-c", STALLED_PREDICT, *arguments, TMPDIR=str(temporary)) as stalled:
        assert stalled.stdout.readline() == "scoring\n"
        forechart.predict(*arguments)
        assert list(temporary.rglob("*.parquet"))  # those of a live process are left alone
        stalled.send_signal(getattr(signal, name))
        assert stalled.wait(60) == -getattr(signal, name)
    if name == "SIGKILL":  # nothing can catch it, so the next command tidies up
        forechart.predict(*arguments)
    assert not list(temporary.iterdir())


def test_a_failed_export_leaves_no_unredacted_notes(project, monkeypatch):
    monkeypatch.setattr("forechart.pipeline.export._write_data", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        forechart.export(project / "study.toml", project / "meds")
    assert not list((project / "meds").rglob("*.parquet"))
