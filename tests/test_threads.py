"""OpenMP's threads sleep while they wait, so a run on a busy machine takes only its share."""

import os
import subprocess
import sys

import pytest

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


def test_a_runtime_that_was_loaded_first_gets_more_idle_threads_than_processors():
    code = """
import os, sklearn
before = len(os.listdir("/proc/self/task"))
import forechart
print(len(os.listdir("/proc/self/task")) - before > len(os.sched_getaffinity(0)))
"""
    assert run_python(code).strip() == "True"
    assert run_python(code, OMP_WAIT_POLICY="ACTIVE").strip() == "False"
