"""forechart runs with no network and a home that cannot be written."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from huggingface_hub.errors import EntryNotFoundError

import forechart
from forechart import caches
from forechart.notes.config import EncoderConfig
from forechart.notes.encoder import TextEncoder
from forechart.notes.hub import download_folder
from ward import moments_of, ward_of


@pytest.fixture
def locked_home(tmp_path, monkeypatch):
    """A home below a file, where not even root can write."""
    (tmp_path / "file").touch()
    (tmp_path / "tmp").mkdir()
    for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "NUMBA_CACHE_DIR", "MPLCONFIGDIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "file/home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "file/home/assets"))
    caches.spare_folder.cache_clear()
    yield tmp_path / "tmp" / f"forechart-cache-{os.getuid()}"
    caches.spare_folder.cache_clear()


@pytest.fixture
def connections(monkeypatch):
    """Refuse every look-up and connection, and list them, since a library may swallow the error."""
    tried = []

    def refuse(*arguments, **_):
        tried.append(arguments)
        raise RuntimeError("There is no network.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    return tried


def test_compiled_code_is_cached_apart_even_if_numba_was_imported_first(locked_home):
    code = (
        "import numba, os; from forechart.results.bootstrap import _sweep_thresholds as compiled; "
        "print(compiled.stats.cache_path); print(os.environ['MPLCONFIGDIR'])"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert [Path(line).is_relative_to(locked_home) for line in printed.splitlines()] == [True, True]


def test_onnx_runtime_keeps_no_telemetry(tmp_path):
    """With telemetry on, it leaves a device id and a queue of events in the home, and uploads from outside Python."""
    environment = {"HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", "import forechart, onnxruntime"], env=environment, check=True)
    assert not list(tmp_path.iterdir())


def test_a_spare_folder_that_others_can_write_to_is_not_used(locked_home):
    locked_home.mkdir()
    locked_home.chmod(0o777)
    assert caches.spare_folder() != locked_home


def test_a_moved_model_scores_with_its_own_encoder(ward_run, encoder, locked_home, connections, tmp_path):
    ward_run.model("vectors").save(tmp_path / "moved")
    ward = ward_of(30, seed=5)
    assert forechart.predict(tmp_path / "moved", ward, at=moments_of(ward))["score"].count() == 30
    TextEncoder.load(EncoderConfig(source=encoder, precision="int8")).encode([(0, 5, 2)])
    assert list(locked_home.glob("*.safetensors")) and not connections


def test_a_user_with_no_home_gets_the_spare_folder(locked_home, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "~no-such-user/hub")
    assert download_folder() == locked_home


def test_no_service_is_asked_to_convert_an_encoders_weights(encoder, monkeypatch):
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    TextEncoder.load(EncoderConfig(source=encoder, precision="float32"))
    assert os.environ["DISABLE_SAFETENSORS_CONVERSION"] == "1"


COMMIT = "0" * 40


@pytest.fixture
def snapshot(encoder, tmp_path, monkeypatch):
    """The encoder "ward/tiny" in the hub's cache, with only the files that Transformers downloads."""
    repository = tmp_path / "models--ward--tiny"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    return shutil.copytree(encoder, repository / "snapshots" / COMMIT)


def test_an_encoder_in_the_hubs_cache_is_not_asked_for(snapshot, connections):
    known_absent = snapshot.parents[1] / ".no_exist" / COMMIT
    known_absent.mkdir(parents=True)
    (known_absent / "modules.json").touch()
    loaded = TextEncoder.load(EncoderConfig(source="ward/tiny", precision="float32"))
    assert (loaded.config.revision, connections) == (COMMIT, [])


def test_the_hub_is_not_asked_about_a_pooling_and_a_prompt_that_are_settled(snapshot, connections):
    TextEncoder.load(EncoderConfig(source="ward/tiny", precision="float32", pooling="first", prompt=""))
    assert connections == []


def test_a_cached_encoder_that_lacks_its_pooling_files_gets_them(snapshot, connections, monkeypatch):
    on_hub = {
        "modules.json": [{"type": "sentence_transformers.models.Pooling", "path": "pooling"}],
        "pooling/config.json": {"pooling_mode_cls_token": True},
    }

    def download(source, name, cache_dir, revision):
        assert (source, revision, cache_dir) == ("ward/tiny", COMMIT, snapshot.parents[2])
        if name not in on_hub:
            raise EntryNotFoundError(name)
        (snapshot / name).parent.mkdir(exist_ok=True)
        (snapshot / name).write_text(json.dumps(on_hub[name]))
        return snapshot / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert TextEncoder.load(EncoderConfig(source="ward/tiny", precision="float32")).config.pooling == "first"


def test_mean_pooling_is_not_assumed_in_silence(snapshot, connections, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.warns(forechart.ForechartWarning, match="the mean of its tokens is used"):
        loaded = TextEncoder.load(EncoderConfig(source="ward/tiny", precision="float32"))
    assert (loaded.config.pooling, connections) == ("mean", [])
