"""Fine-tuning under DistributedDataParallel, with two processes on 127.0.0.1."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tomli_w
from polars.testing import assert_frame_equal

import forechart
from forechart.synthetic.hospital import simulate_hospital
from support import small_mihst
from toy_ehr import free_port

MODELS = {
    # The first process has four micro-batches per update, and the second has three.
    "uneven": {"stays_per_update": 7},
    "checkpointed": {"stays_per_update": 7, "gradient_checkpointing": True},
    # The second process never has a stay.
    "idle": {"stays_per_update": 1},
}
# The command line, with each stay in a separate micro-batch.
SCRIPT = """
import runpy
from forechart.models.mihst import training

assert training._POSITIONS_PER_PASS > 1
training._POSITIONS_PER_PASS = 1
runpy.run_module("forechart", run_name="__main__")
"""


def without_dropout(encoder, folder):
    """Copy an encoder and turn off its dropout, which each process would draw differently."""
    config = Path(shutil.copytree(encoder, folder)) / "config.json"
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config.write_text(json.dumps(json.loads(config.read_text()) | no_dropout))
    return str(folder)


def run_in_two_processes(study, out):
    script = study.with_name("small_micro_batches.py")
    script.write_text(SCRIPT)
    launch = ["accelerate.commands.launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-m", *launch, script, "run", study, "--out", out],
        env=os.environ | loopback,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return forechart.Run(out)


@pytest.fixture(scope="module")
def runs(encoder, tmp_path_factory):
    """The same study, run by one process and by two."""
    folder = tmp_path_factory.mktemp("data_parallel")
    simulate_hospital(folder / "hospital", patients=60, seed=1)
    shared = small_mihst(without_dropout(encoder, folder / "encoder"), fine_tune=True, chunk_tokens=128, dropout=0)
    study = {
        "data": {"format": "mimic3", "path": str(folder / "hospital")},
        "task": {"kind": "stay_codes", "top_codes": 5, "cutoffs": ["2d", "end"]},
        "models": {name: shared | settings for name, settings in MODELS.items()},
        "evaluation": {"resamples": 0},
    }
    (folder / "study.toml").write_text(tomli_w.dumps(study))
    return forechart.run(study, folder / "one"), run_in_two_processes(folder / "study.toml", folder / "two")


@pytest.mark.slow  # test_many_processes.py trains in two processes too
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.usefixtures("usual_refits")
def test_fine_tuning_in_two_processes_matches_one(runs, model):
    one, two = (run.predictions.filter(model=model) for run in runs)
    assert one.height
    assert_frame_equal(two, one, abs_tol=1e-4)
