"""A real Dask scheduler with two worker processes, and two training processes, all on 127.0.0.1."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import tomli_w
from distributed import LocalCluster
from polars.testing import assert_frame_equal

import forechart
from forechart.cluster import map_shards, on_cluster
from forechart.features.rows import FeatureRows
from forechart.models.haim import fitting, trials
from forechart.models.haim.feature_set import FeatureSet
from forechart.models.haim.settings import HaimSettings
from forechart.notes.config import EncoderConfig
from forechart.notes.vectors import NoteVectors
from support import read
from toy_ehr import free_port


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    ) as own:
        yield own


def test_a_run_on_a_cluster_equals_a_local_one(cluster, screening_study, screening_run, tmp_path):
    study = screening_study.model_copy(update={"models": {"fusion": screening_study.models["fusion"]}})
    spread = forechart.run(study, tmp_path, cluster=cluster.scheduler_address)
    assert len(list((tmp_path / "work/timeline/events").iterdir())) == 4
    assert_frame_equal(
        spread.predictions,
        screening_run.predictions.filter(pl.col("model") != "tabular"),
        check_row_order=False,
        check_exact=True,
    )


@pytest.mark.parametrize("column_weights", [None, np.array([1.0, 2.0, 3.0])])
def test_xgboost_trains_through_dask(cluster, monkeypatch, column_weights):
    matrix = np.random.default_rng(0).integers(20, size=(600, 3)).astype(np.float32)
    train = (
        FeatureSet(FeatureRows.of(matrix), np.arange(600), np.ones(600), column_weights=column_weights),
        (matrix[:, 0] + matrix[:, 1] > 22).astype(np.int8),
    )
    settings = {"n_estimators": 20, "subsample": 1, "colsample_bytree": 1}
    local = fitting.fit_model("xgboost", settings, train, train, 0)
    monkeypatch.setattr(fitting, "_MIN_CELLS_FOR_CLUSTER", 0)
    monkeypatch.setattr(fitting, "Boosting", lambda *_: pytest.fail("trained here"))
    with on_cluster(cluster.scheduler_address):
        spread = fitting.fit_model("xgboost", settings, train, train, 0)
    np.testing.assert_allclose(spread.predict(train[0].rows), local.predict(train[0].rows), atol=1e-5)


@pytest.mark.parametrize(
    ("learner", "grid"),
    [("xgboost", [{"max_depth": 2}, {"max_depth": 3}]), ("xgboost", [{"n_estimators": 9}]), ("logistic", [{"C": 1}])],
)
def test_the_search_runs_on_the_workers_with_the_same_result(cluster, monkeypatch, learner, grid):
    random = np.random.default_rng(0)
    matrix = random.normal(size=(200, 400)).astype(np.float32)
    sample = (
        FeatureSet(FeatureRows.of(matrix), np.arange(200), np.ones(200)),
        (random.random(200) < 0.4).astype(np.int8),
    )
    settings = HaimSettings(family="haim", learner=learner, folds=2)
    local = trials.cross_validate(settings, grid, sample, 0)
    monkeypatch.setattr(trials, "Boosting", lambda *_: pytest.fail("boosted here"))
    monkeypatch.setattr(trials.Linear, "fit_each", lambda *_: pytest.fail("fitted here"))
    with on_cluster(cluster.scheduler_address):
        spread = trials.cross_validate(settings, grid, sample, 0)
    for there, here in zip(spread, local, strict=True):
        assert there.settings == here.settings
        np.testing.assert_allclose(there.out_of_fold_scores, here.out_of_fold_scores, atol=1e-6)


def test_workers_find_an_encoder_that_was_named_by_a_relative_path(cluster, encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(encoder, "relative")
    vectors = NoteVectors.load(EncoderConfig(source="relative", precision="float32"), None)
    with on_cluster(cluster.scheduler_address):
        ((there,),) = map_shards(vectors, [["chest pain"]])
    np.testing.assert_array_equal(there.vectors, vectors(["chest pain"])[0].vectors)


def test_an_encoder_that_a_worker_lacks_is_an_error_and_kills_no_worker(cluster, encoder, tmp_path):
    folder = shutil.copytree(encoder, tmp_path / "gone")
    vectors = NoteVectors.load(EncoderConfig(source=str(folder), precision="float32"), None)
    shutil.rmtree(folder)
    workers = set(cluster.scheduler.workers)
    with on_cluster(cluster.scheduler_address), pytest.raises(forechart.StudyError, match="is not there"):
        list(map_shards(vectors, [["chest pain"]]))
    assert set(cluster.scheduler.workers) == workers


def test_a_cluster_with_no_workers_says_so():
    options = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", **options) as empty,
        pytest.warns(forechart.ForechartWarning, match="has no workers yet"),
        on_cluster(empty.scheduler_address),
    ):
        pass


@pytest.mark.slow
def test_scores_are_the_same_when_a_worker_is_killed_mid_run(cluster, forecast_run, hospital, tmp_path):
    model, mark, own_process = forecast_run.model("mihst"), tmp_path / "killed", os.getpid()
    timeline = read(hospital, "mimic3")
    moments = timeline.stays.select("subject_id", "stay_id", prediction_time="end")

    class Deadly:
        def __init__(self, estimator):
            self.estimator = estimator

        def predict(self, charts):
            if os.getpid() != own_process and not Path(mark).exists():
                Path(mark).touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return self.estimator.predict(charts)

    with on_cluster(cluster.scheduler_address):
        spread = replace(model, estimator=Deadly(model.estimator)).predict(read(hospital, "mimic3"), moments)
    assert mark.exists()
    assert_frame_equal(spread, model.predict(timeline, moments), abs_tol=1e-7)


@pytest.mark.slow
@pytest.mark.usefixtures("usual_refits")
def test_two_training_processes_match_one(hospital, tmp_path):
    study = {
        "data": {"format": "mimic3", "path": str(hospital)},
        "task": {"kind": "stay_codes", "top_codes": 5, "cutoffs": ["2d"]},
        "models": {"mihst": {"family": "mihst", "inputs": ["events"], "width": 32, "epochs": 2, "dropout": 0}},
        "evaluation": {"resamples": 0},
    }
    (tmp_path / "study.toml").write_text(tomli_w.dumps(study))
    launch = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes",
        "2",
        "--main_process_port",
        str(free_port()),
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [*launch, "-m", "forechart", "run", tmp_path / "study.toml", "--out", tmp_path / "two"],
        env=os.environ | loopback,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    two, one = forechart.Run(tmp_path / "two").predictions, forechart.run(study, tmp_path / "one").predictions
    assert_frame_equal(two, one, abs_tol=1e-4)
    assert not two.equals(one)  # sums in another order: the work really was divided
