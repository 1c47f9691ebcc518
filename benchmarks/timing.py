"""Measuring: the best of a few runs in this process, or one run in a process of its own."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

RELEASED_COMMIT = "656a650"
_ROOT = Path(__file__).parents[1]
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "POLARS_MAX_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"], "1")

T = TypeVar("T")
U = TypeVar("U")


def timed(work: Callable[[], T], runs: int = 3) -> tuple[float, T]:
    """The least time is the one least disturbed by compilation and by other work."""
    seconds = []
    for _ in range(runs):
        started = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - started)
    return min(seconds), result


def side_by_side(baseline: Callable[[], T], ours: Callable[[], U], runs: int = 3) -> tuple[float, float, T, U]:
    """Run two sides in turn, equally often. Return the least CPU seconds of each, and then the output of each."""
    theirs, own = [], []
    for _ in range(runs):
        started = time.process_time()
        expected = baseline()
        between = time.process_time()
        result = ours()
        theirs.append(between - started)
        own.append(time.process_time() - between)
    return min(theirs), min(own), expected, result


def in_a_process(code: str, **environment: str) -> tuple[float, float]:
    """Seconds, and peak memory in GB. Needs Linux."""
    peak = "\nprint(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1])"
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", code + peak], stdout=subprocess.PIPE, check=True, env=os.environ | environment
    )
    return time.perf_counter() - started, int(done.stdout.split()[-1]) / 1e6


def command(*arguments: object) -> str:
    """Return the code that runs a `forechart` command, and goes on if it succeeds."""
    return (
        f"import sys\nsys.argv = {['forechart', *map(str, arguments)]!r}\nfrom forechart.cli import main\n"
        "try:\n    main()\nexcept SystemExit as end:\n    assert not end.code"
    )


def cpu_and_memory(code: str, source: Path | None = None, **environment: str) -> tuple[float, float]:
    """Run code in its own process, on one thread, with forechart from `source`. Return CPU seconds and peak GB."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    _, memory = in_a_process(code, **{**_ONE_THREAD, "PYTHONPATH": str(source or _ROOT / "src"), **environment})
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, memory


def cpu_seconds(code: str, source: Path | None = None, **environment: str) -> float:
    return cpu_and_memory(code, source, **environment)[0]


@contextmanager
def released_source() -> Iterator[Path]:
    """Yield a copy of the first release's source, from this repository's history."""
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.run(["git", "archive", RELEASED_COMMIT, "src"], cwd=_ROOT, capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", scratch], input=archive.stdout, check=True)
        yield Path(scratch) / "src"


def compare(work: str, baseline: float, ours: float, target: str) -> None:
    print(
        f"{work}: baseline {baseline:.4g} s, forechart {ours:.4g} s, {baseline / ours:.3g} times (target: {target})",
        flush=True,
    )
