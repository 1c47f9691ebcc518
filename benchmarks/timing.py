"""Measuring: the best of a few runs in this process, or one run in a process of its own."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import TypeVar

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


def in_a_process(code: str) -> tuple[float, float]:
    """Seconds, and peak memory in GB. Needs Linux."""
    peak = "\nprint(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1])"
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", code + peak], stdout=subprocess.PIPE, check=True, env=os.environ)
    return time.perf_counter() - started, int(done.stdout.split()[-1]) / 1e6


def compare(work: str, baseline: float, ours: float, target: str) -> None:
    print(
        f"{work}: baseline {baseline:.4g} s, forechart {ours:.4g} s, {baseline / ours:.3g} times (target: {target})",
        flush=True,
    )
