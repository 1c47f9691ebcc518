"""A run on a machine whose cores are all busy, against the same run alone."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from forechart.synthetic.hospital import simulate_hospital
from timing import in_a_process

_GNU_DEFAULT_SPINS = "300000"


def busy_machine() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        simulate_hospital(Path(scratch) / "data", patients=400, seed=0)
        models = {family: {"family": family, "inputs": ["events"]} for family in ("haim", "mihst")}
        study = {
            "data": {"format": "mimic3", "path": f"{scratch}/data"},
            "task": {"kind": "stay_codes", "top_codes": 12},
            "models": models,
        }

        def seconds(imports: str = "forechart", **settings: str) -> float:
            with mock.patch.dict(os.environ, settings):
                os.environ.pop("OMP_WAIT_POLICY", None)  # this process's own import of forechart set it
                return in_a_process(f"import {imports}; forechart.run({study!r}, {tempfile.mkdtemp(dir=scratch)!r})")[0]

        seconds()  # compiles and fills the file cache
        alone = seconds()
        with ExitStack() as stack:
            for _ in range(os.cpu_count() or 1):
                stack.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
            ratios = {
                "by default": seconds() / alone,
                "with torch and XGBoost imported first": seconds("torch, xgboost, forechart") / alone,
                "with OpenMP's threads left spinning": seconds(GOMP_SPINCOUNT=_GNU_DEFAULT_SPINS) / alone,
            }
    print(f"A run takes {alone:.0f} s alone. With a busy process on every core (a fair share is twice as long):")
    for case, ratio in ratios.items():
        print(f"  {ratio:.1f} times as long {case}")
