"""Kills, full disks, other runs and other people's files lose nothing, and a rerun finishes the work."""

import errno
import json
import os
import shutil
import stat
from pathlib import Path

import pytest
import tomli_w

import forechart
from forechart.pipeline import training
from forechart.pipeline.folder import claimed
from support import command, write_files


@pytest.fixture
def study(tmp_path):
    write_files(
        tmp_path / "data",
        events="subject_id,time,code,numeric_value\n"
        + "".join(f"{n},2020-01-01 10:00,sodium,{n % 2 * 5 + n % 7}\n" for n in range(240)),
        labels="subject_id,prediction_time,boolean_value\n"
        + "".join(f"{n},2020-01-02 10:00,{n % 2}\n" for n in range(240)),
    )
    settings = {
        "data": {"format": "tables", "path": "data"},
        "task": {"kind": "labels", "path": "data/labels.csv"},
        "models": {"trees": {"family": "haim", "inputs": ["events"], "search": {"n_estimators": 5}}},
        "evaluation": {"resamples": 10},
    }
    (tmp_path / "study.toml").write_text(tomli_w.dumps(settings))
    return tmp_path / "study.toml"


pytestmark = pytest.mark.usefixtures("without_figures")


class Killed(BaseException):
    pass


def test_a_kill_at_any_write_is_mended_by_a_rerun(study, tmp_path, monkeypatch):
    replace, budget = Path.replace, [10**6]

    def dying(self, target):
        budget[0] -= 1
        if budget[0] < 0:
            raise Killed
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", dying)
    expected = forechart.run(study, tmp_path / "whole")
    writes = 10**6 - budget[0]
    assert writes > 30
    for allowed in range(0, writes, 3):
        budget[0] = allowed
        with pytest.raises(Killed), monkeypatch.context() as patch:
            patch.setattr(shutil, "rmtree", lambda *_, **__: None)  # a killed process tidies nothing
            forechart.run(study, tmp_path / f"killed-{allowed}")
        budget[0] = 10**6
        resumed = forechart.run(study, tmp_path / f"killed-{allowed}")
        assert resumed.metrics.equals(expected.metrics)
        assert not list(resumed.path.rglob(".partial-*"))


def test_a_full_disk(study, tmp_path, monkeypatch):
    def full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    forechart.run(study, tmp_path / "run")
    (tmp_path / "scores.csv").write_text("earlier scores")
    monkeypatch.setattr(os, "fsync", full)
    for arguments in (
        ["run", study, "--out", tmp_path / "run"],
        [
            "predict",
            tmp_path / "run/models/trees",
            "--data",
            tmp_path / "data",
            "--out",
            tmp_path / "scores.csv",
        ],
    ):
        code, printed = command(*arguments)
        assert (code, "The disk is full" in printed) == (2, True)
    assert (tmp_path / "scores.csv").read_text() == "earlier scores"
    assert forechart.Run(tmp_path / "run").metrics.height


def test_finished_steps_are_kept_and_changed_inputs_are_not(study, tmp_path, monkeypatch):
    first = forechart.run(study, tmp_path / "run").predictions
    fits, fit = [], training._train_and_save
    monkeypatch.setattr(training, "_train_and_save", lambda job, *rest: fits.append(job.name) or fit(job, *rest))
    assert forechart.run(tmp_path / "run/study.toml", tmp_path / "run").predictions.equals(first)
    study.write_text(study.read_text().replace("resamples = 10", "resamples = 10\nprevalence = 0.01"))
    rescaled = forechart.run(study, tmp_path / "run").predictions
    assert (
        fits,
        rescaled["score"].equals(first["score"]),
        rescaled["probability"].equals(first["probability"]),
    ) == ([], True, False)

    events = tmp_path / "data/events.csv"
    times = events.stat()
    events.write_text(events.read_text().replace("sodium,5", "sodium,0"))
    os.utime(events, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert not forechart.run(study, tmp_path / "run").predictions["score"].equals(first["score"])
    assert fits == ["trees", "label_frequency"]


def test_two_runs_on_one_folder(study, tmp_path):
    with claimed(tmp_path / "run", "run"), pytest.raises(forechart.InputError, match="Another run"):
        forechart.run(study, tmp_path / "run")


@pytest.mark.parametrize("verb", [forechart.run, forechart.export])
def test_someone_elses_files(study, tmp_path, verb):
    (write_files(tmp_path / "theirs", metrics="theirs") / "manifest.json").write_text('{"name": "an app"}')
    with pytest.raises(forechart.InputError, match="new or empty folder"):
        verb(study, tmp_path / "theirs")
    assert sorted(path.name for path in (tmp_path / "theirs").iterdir()) == ["manifest.json", "metrics.csv"]


def test_a_newer_or_incomplete_model_folder(screening_run, tmp_path):
    copy = shutil.copytree(screening_run.path / "models/tabular", tmp_path / "copy")
    (copy / "task.json").unlink()
    with pytest.raises(forechart.InputError, match=r"task\.json is missing"):
        forechart.Model.load(copy)
    (copy / "model.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(forechart.InputError, match="Upgrade"):
        forechart.Model.load(copy)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no permission bits")
def test_the_run_folder_is_the_owners_alone(screening_run):
    paths = [
        screening_run.path,
        *screening_run.path.glob("*"),
        screening_run.path / "work/vectors/vectors.sqlite",
    ]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}
