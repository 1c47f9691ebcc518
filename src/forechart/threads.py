"""Set up OpenMP's threads, which torch, XGBoost and scikit-learn use, before those libraries start any."""

import ctypes
import os
import sys
import threading
from pathlib import Path

from threadpoolctl import ThreadpoolController

_WAIT_SETTINGS = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME")


def avoid_rival_runtimes() -> None:
    """On macOS, keep OpenMP to one thread unless all libraries share one runtime, or the user has chosen a number.

    torch's wheel brings its own libomp, and XGBoost's loads Homebrew's. With both in a process, their extra threads
    crash. That has been reported for either order of import, so ordering the imports would not do.
    """
    if sys.platform != "darwin" or "OMP_NUM_THREADS" in os.environ or _has_shared_runtime():
        return
    os.environ["OMP_NUM_THREADS"] = "1"
    ThreadpoolController().limit(limits=1, user_api="openmp")  # a runtime that is loaded has read the variable already


def _has_shared_runtime() -> bool:
    """Check for a libomp that every library loads: a conda environment's, or one that the user has put first."""
    folders = [f"{sys.prefix}/lib", *filter(None, os.environ.get("DYLD_LIBRARY_PATH", "").split(":"))]
    return any(Path(folder, "libomp.dylib").exists() for folder in folders)


def wait_passively() -> None:
    """Make OpenMP's threads sleep while they wait, unless the user has chosen how they should wait.

    By default they spin. On a machine whose cores are busy, a spinning thread uses up the time that the thread it
    waits for needs, and a run takes many times its fair share.
    """
    if any(name in os.environ for name in _WAIT_SETTINGS):
        return
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    # A runtime reads that variable once, when it is loaded. The caller may have imported torch or XGBoost already.
    for runtime in ThreadpoolController().select(user_api="openmp").lib_controllers:
        if hasattr(runtime.dynlib, "kmp_set_defaults"):
            runtime.dynlib.kmp_set_defaults(b"KMP_BLOCKTIME=0")
        elif hasattr(runtime.dynlib, "GOMP_parallel"):
            _stop_gnu_spinning(runtime.dynlib)


def _stop_gnu_spinning(runtime: ctypes.CDLL) -> None:
    """Park a team of idle threads in GNU's runtime.

    It has no call that changes its wait policy. But it all but stops spinning once it manages more threads than
    there are processors (see GOMP_SPINCOUNT in its manual), and sleeping threads count.
    """
    parked = threading.Event()

    def park_team() -> None:
        do_nothing = ctypes.cast(runtime.omp_get_thread_num, ctypes.c_void_p)
        runtime.GOMP_parallel(do_nothing, None, runtime.omp_get_num_procs() + 1, 0)
        parked.set()
        threading.Event().wait()  # the team lives as long as the thread that started it

    threading.Thread(target=park_team, name="forechart-idle-openmp", daemon=True).start()
    parked.wait()
