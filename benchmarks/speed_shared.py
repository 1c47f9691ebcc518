"""`forechart demo` on a machine whose cores are all busy, against the same command alone."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack

from timing import command, in_a_process

_THREAD_SETTINGS = ("OMP_WAIT_POLICY", "OMP_NUM_THREADS", "POLARS_MAX_THREADS")


def busy_machine() -> None:
    with tempfile.TemporaryDirectory() as scratch:

        def seconds(*arguments: str) -> float:
            # A user has set none of these, but importing forechart into this process set the first.
            unset = f"import os; [os.environ.pop(name, None) for name in {_THREAD_SETTINGS}]\n"
            return in_a_process(unset + command("demo", *arguments, "--out", tempfile.mkdtemp(dir=scratch)))[0]

        seconds("screen", "--patients", "600")  # compiles, and fetches the encoder
        alone = seconds()
        with ExitStack() as stack:
            for _ in range(os.cpu_count() or 1):
                stack.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
            shared = seconds()
    print(
        f"forechart demo: {alone:.0f} s alone, and {shared:.0f} s with a busy process on every core, "
        f"{shared / alone:.1f} times (target: at most 3)"
    )
