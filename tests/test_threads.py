"""OpenMP's threads sleep while they wait, so a run on a busy machine takes only its share."""

import importlib
import os
import subprocess
import sys

import pytest
from threadpoolctl import ThreadpoolController

from forechart.threads import avoid_rival_runtimes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads GNU OpenMP's settings")


def run_python(code, **settings):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_", "KMP_"))}
    done = subprocess.run([sys.executable, "-c", code], env=inherited | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("settings", "spins"),
    [({}, "0"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "30000000000"), ({"GOMP_SPINCOUNT": "77"}, "77")],
)
def test_threads_do_not_spin_unless_the_user_says_so(settings, spins):
    printed = run_python("import forechart, sklearn", OMP_DISPLAY_ENV="VERBOSE", **settings)
    assert f"GOMP_SPINCOUNT = '{spins}'" in printed


@pytest.mark.parametrize(
    ("platform", "settings", "libomp_in", "threads"),
    [
        ("darwin", {}, None, 1),
        ("darwin", {"DYLD_LIBRARY_PATH": "first"}, None, 1),
        ("darwin", {"DYLD_LIBRARY_PATH": "other:first"}, "first", 3),
        ("darwin", {}, "lib", 3),
        ("darwin", {"OMP_NUM_THREADS": "3"}, None, 3),
        ("linux", {}, None, 3),
    ],
)
def test_a_mac_with_two_runtimes_gets_one_thread(tmp_path, monkeypatch, platform, settings, libomp_in, threads):
    importlib.import_module("sklearn")  # loads a runtime
    runtimes, environment = ThreadpoolController().select(user_api="openmp"), dict(settings)
    if libomp_in:
        (tmp_path / libomp_in).mkdir()
        (tmp_path / libomp_in / "libomp.dylib").touch()
    with runtimes.limit(limits=3), monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        patch.setattr(os, "environ", environment)
        patch.setattr(sys, "prefix", str(tmp_path))
        patch.setattr(sys, "platform", platform)
        patch.setattr("forechart.threads.ThreadpoolController", lambda: runtimes)
        avoid_rival_runtimes()
        assert {runtime["num_threads"] for runtime in runtimes.info()} == {threads}
    assert environment == settings | ({"OMP_NUM_THREADS": "1"} if threads == 1 else {})


def test_a_runtime_that_was_loaded_first_gets_more_idle_threads_than_processors():
    code = """
import os, sklearn
before = len(os.listdir("/proc/self/task"))
import forechart
print(len(os.listdir("/proc/self/task")) - before > len(os.sched_getaffinity(0)))
"""
    assert run_python(code).strip() == "True"
    assert run_python(code, OMP_WAIT_POLICY="ACTIVE").strip() == "False"
