import os
import tarfile
import zipfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

import forechart
from databases import execute, postgresql, postgresql_programs
from forechart.pipeline import unseen_scores
from forechart.pipeline.demo import simulate_demo
from forechart.report import page
from forechart.study.section import read_toml
from forechart.synthetic.hospital import simulate_hospital
from support import small_mihst, tiny_encoder
from ward import train_on_the_ward

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

_SECTIONS = {name: getattr(page, name) for name in ("one_label_sections", "several_label_sections")}
_USUAL_REFITS = unseen_scores._FOLDS
_QUICK_FOLDERS = {"reading", "results", "sources", "tasks", "timeline"}
_SHARED_RUNS = {"forecast_run", "screening_run"}
_SLOW_FIXTURES = {*_SHARED_RUNS, "open_data"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Beside the tests that are marked, those of the lower layers are quick, unless they need a whole run.

    A file's tests go to one worker, and so do all the files that need those runs, which are then trained once.
    """
    with_runs = {item.path for item in items if _SHARED_RUNS & set(item.fixturenames)}
    for item in items:
        item.add_marker(pytest.mark.xdist_group("runs" if item.path in with_runs else item.path.stem))
        if item.path.parent.name in _QUICK_FOLDERS and not _SLOW_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.quick)


@pytest.fixture(scope="session", autouse=True)
def fewer_refits():
    """Most cohorts here are so small that their models are trained again on folds. Two show that as well as four."""
    with mock.patch.object(unseen_scores, "_FOLDS", 2):
        yield


@pytest.fixture(scope="module")
def usual_refits():
    """For a test that compares this process with another, which has the usual number."""
    with mock.patch.object(unseen_scores, "_FOLDS", _USUAL_REFITS):
        yield


@pytest.fixture(scope="module")
def without_figures():
    """Drawing takes most of a small run's time."""
    with pytest.MonkeyPatch.context() as patch:
        for name in _SECTIONS:
            patch.setattr(page, name, lambda *_: [])
        yield


def run_with_figures(study, folder):
    """A run that many modules share is whole, even if the first to ask for it does without figures."""
    with mock.patch.multiple(page, **_SECTIONS):
        return forechart.run(study, folder)


@pytest.fixture(scope="session")
def open_data():
    if "FORECHART_DATA" not in os.environ:
        pytest.skip("FORECHART_DATA does not name the folder of open clinical data")
    return Path(os.environ["FORECHART_DATA"]).resolve()


@pytest.fixture(scope="session")
def synthea(open_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("synthea")
    with tarfile.open(open_data / "synthea-fhir-bulk.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def eunomia(open_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("eunomia")
    zipfile.ZipFile(open_data / "eunomia-omop.zip").extractall(folder)
    return folder


@pytest.fixture(scope="session")
def postgres_server():
    if not postgresql_programs() and not os.environ.get("FORECHART_NEEDS_POSTGRESQL"):
        pytest.skip("PostgreSQL is not installed")
    with postgresql() as url:
        yield url


@pytest.fixture
def postgres(postgres_server, monkeypatch):
    """The URL of an empty PostgreSQL database, which is also in WAREHOUSE_URL."""
    execute(postgres_server, "DROP SCHEMA public CASCADE", "CREATE SCHEMA public")
    monkeypatch.setenv("WAREHOUSE_URL", postgres_server.replace("+psycopg", ""))
    return postgres_server


@pytest.fixture
def sqlite(tmp_path, monkeypatch):
    (tmp_path / "warehouse.db").touch()
    monkeypatch.setenv("WAREHOUSE_URL", f"sqlite:///{tmp_path}/warehouse.db")
    return os.environ["WAREHOUSE_URL"]


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return str(tiny_encoder(tmp_path_factory.mktemp("encoder"), "bert"))


@pytest.fixture(scope="session")
def ward_run(encoder, tmp_path_factory):
    return train_on_the_ward(tmp_path_factory.mktemp("ward"), encoder)


@pytest.fixture(scope="session")
def hospital(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hospital")
    simulate_hospital(folder, patients=260, seed=1)
    return folder


@pytest.fixture(scope="session")
def forecast_study(hospital, encoder):
    inputs = ["events", "notes", "demographics"]
    return {
        "data": {"format": "mimic3", "path": str(hospital), "synthetic": True},
        "task": {"kind": "stay_codes", "top_codes": 8},
        "evaluation": {"resamples": 50},
        "models": {
            # With fewer epochs on so few stays, whether it learns to read a lab depends on the seed.
            "mihst": small_mihst(encoder, inputs=inputs, epochs=16, patience=16, stays_per_update=4, max_chunks=4),
            "notes_only": {"like": "mihst", "inputs": ["notes"]},
            "haim": {"family": "haim", "inputs": inputs, "encoder": encoder, "note_dimensions": 4},
            "ensemble": {"family": "ensemble", "of": ["mihst", "haim"]},
        },
    }


@pytest.fixture(scope="session")
def forecast_run(forecast_study, tmp_path_factory):
    return run_with_figures(forecast_study, tmp_path_factory.mktemp("forecast"))


@pytest.fixture(scope="session")
def screening_study(encoder, tmp_path_factory):
    """The screening demo, with fewer patients and a tiny encoder."""
    path = simulate_demo("screen", tmp_path_factory.mktemp("community"), patients=2200)
    study = read_toml(path)
    study["task"] |= {"controls_per_case": 3, "moment": "arrival"}
    study["evaluation"] = {"resamples": 50}
    del study["models"]["notes"], study["models"]["ensemble"]
    study["models"]["fusion"] |= {"encoder": encoder, "note_dimensions": 4}
    for model in study["models"].values():
        model["search"] = {"max_depth": 2, "n_estimators": 60}
    return forechart.study.section.validated(forechart.Study, study, folder=path.parent, source="")


@pytest.fixture(scope="session")
def screening_run(screening_study, tmp_path_factory):
    return run_with_figures(screening_study, tmp_path_factory.mktemp("screening"))
