"""Whole runs, from starting Python to the report, beside the first release."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from open_data import data_folder
from timing import command, compare, cpu_seconds, released_source

_STUDY = """
[data]
format = "mimic4"
path = "data"

[task]
kind = "labels"
path = "labels.csv"

[models.trees]
family = "haim"
inputs = ["events"]
"""
_POSITIVE_FRACTION = 0.2
_REPEATS = 2


def write_study(folder: Path, copies: int) -> Path:
    """Write MIMIC-IV's demo with each patient so many times, and a random label at the last minute of each stay."""
    demo, hospital = data_folder() / "mimic-iv-demo/hosp", folder / "data/hosp"
    hospital.mkdir(parents=True)
    for name in ("patients", "admissions", "diagnoses_icd", "procedures_icd", "labevents", "d_labitems"):
        table = pl.read_csv(demo / f"{name}.csv.gz", infer_schema=False)
        ids = pl.selectors.by_name("subject_id", "hadm_id", "labevent_id", require_all=False).cast(pl.Int64)
        repeats = range(copies if "subject_id" in table.columns else 1)
        pl.concat(table.with_columns(ids + copy * 10**8) for copy in repeats).write_csv(hospital / f"{name}.csv")
    stays = pl.read_csv(hospital / "admissions.csv", try_parse_dates=True, infer_schema_length=None)
    stays.select(
        "subject_id",
        prediction_time=pl.col("dischtime").dt.offset_by("-1m"),
        boolean_value=np.random.default_rng(0).random(stays.height) < _POSITIVE_FRACTION,
    ).write_csv(folder / "labels.csv")
    (folder / "study.toml").write_text(_STUDY)
    return folder / "study.toml"


def _run(study: Path, source: Path | None = None, **environment: str) -> float:
    return cpu_seconds(command("run", study, "--out", tempfile.mkdtemp(dir=study.parent)), source, **environment)


def end_to_end() -> None:
    with tempfile.TemporaryDirectory() as scratch, released_source() as released:
        small, large = write_study(Path(scratch) / "small", 1), write_study(Path(scratch) / "large", 30)
        for source in (released, None):
            _run(small, source)  # compiles
        pairs = [(_run(large, released), _run(large)) for _ in range(_REPEATS)]
    compare("From 3.2 million labs in CSV to the report, beside the first release", *np.min(pairs, axis=0), "2.5 times")


def first_run() -> None:
    """Time a small run with nothing of numba's in its cache. Python's own bytecode is there, as pip writes it."""
    with tempfile.TemporaryDirectory() as scratch, released_source() as released:
        study = write_study(Path(scratch), 1)
        rounds = []
        for _ in range(1 + _REPEATS):
            caches = [(source, tempfile.mkdtemp(dir=scratch)) for source in (released, None)]
            rounds.append([_run(study, source, NUMBA_CACHE_DIR=cache) for source, cache in caches * 2])
    first_before, first, later_before, later = np.min(rounds[1:], axis=0)
    compare("The first run on MIMIC-IV's demo, beside the first release", first_before, first, "7 s")
    compare("A later one", later_before, later, "none")
