"""`make accuracy`: default settings on the open datasets' fixed splits."""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

import forechart
import open_data
from forechart.report.blocks import with_interval

_SHOWN = [
    "auroc",
    "auprc",
    "micro_auroc",
    "found_before_onset",
    "random_found_before_onset",
    "controls_ever_flagged",
    "median_lead_days",
]


def study_of(data: Path, **model: Any) -> dict[str, Any]:
    labels = data / "labels.parquet"
    return {
        "data": {"format": "tables", "path": data, "midnight": "time", "lab_delay": "0h"},
        "task": {"kind": "labels", "path": labels}
        if labels.exists()
        else {"kind": "stay_codes", "top_codes": 50, "cutoffs": ["end"]},
        "split": {"path": data / "splits.parquet"},
        "models": {model["family"]: model},
    }


def show(name: str, work: Callable[[], forechart.Run]) -> None:
    started = time.monotonic()
    metrics = (
        work()
        .metrics.filter(pl.col("split") != "tuning", pl.col("metric").is_in(_SHOWN), subgroup="all")
        .drop_nulls("value")
    )
    print(f"{name}, in {(time.monotonic() - started) / 60:.1f} minutes")
    for row in metrics.iter_rows(named=True):
        print(f"  {row['model']} {row['metric']}: {with_interval(row)}", flush=True)


def physionet_2012(family: str, folder: Path) -> None:
    open_data.physionet_2012(folder / "data")
    show(
        "PhysioNet 2012, set B",
        lambda: forechart.run(study_of(folder / "data", family=family, inputs=["events"]), folder / "run"),
    )


def physionet_2019(folder: Path) -> None:
    open_data.physionet_2019(folder)
    first, second = (study_of(folder / hospital, family="haim", inputs=["events"]) for hospital in "ab")
    show("PhysioNet 2019, hospital A", lambda: forechart.run(first, folder / "run"))
    show(
        "PhysioNet 2019, hospital B",
        lambda: forechart.validate(folder / "run/models/haim", second, folder / "validation"),
    )


def codiesp(folder: Path) -> None:
    open_data.codiesp(folder / "data")
    show(
        "CodiEsp, dev",
        lambda: forechart.run(
            study_of(folder / "data", family="mihst", inputs=["notes"], fine_tune=False), folder / "run"
        ),
    )


def cross_validated(model: dict[str, Any], variants: dict[str, dict[str, Any]], folder: Path) -> None:
    """What a shortcut costs, by four-fold cross-validation within CodiEsp's training set."""
    open_data.codiesp(folder / "data")
    train = pl.read_parquet(folder / "data/splits.parquet").filter(split="train").sort("subject_id")
    models = {name: model | variant for name, variant in variants.items()}
    folds = []
    for fold in range(4):
        is_held_out = pl.int_range(pl.len()) % 4 == fold
        train.with_columns(split=pl.when(is_held_out).then(pl.lit("held_out")).otherwise("split")).write_parquet(
            folder / "data/splits.parquet"
        )
        study = study_of(folder / "data", **model) | {"models": models, "evaluation": {"resamples": 0}}
        folds.append(
            forechart.run(study, folder / "run").metrics.filter(split="held_out", metric="micro_auroc", subgroup="all")
        )
    for name, value in pl.concat(folds).group_by("model", maintain_order=True).agg(pl.col("value").mean()).iter_rows():
        print(f"CodiEsp, cross-validated, {name}: {value:.4f}")


def thinning(folder: Path) -> None:
    """What eight moments a stay cost, within hospital A's training patients: a quarter train, and a quarter test."""
    open_data.physionet_2019(folder)
    train = pl.read_parquet(folder / "a/splits.parquet").filter(split="train").sort("subject_id")
    halves = [train.gather_every(4), train.gather_every(4, 1).with_columns(split=pl.lit("held_out"))]
    pl.concat(halves).write_parquet(folder / "a/splits.parquet")
    haim = {"family": "haim", "inputs": ["events"], "search": {"n_estimators": 150}, "search_moments": 100}
    models = {"thinned": haim | {"max_moments": 8 * halves[0].height}, "whole": haim | {"max_moments": 10**6}}
    show(
        "PhysioNet 2019, thinning",
        lambda: forechart.run(study_of(folder / "a", **haim) | {"models": models}, folder / "run"),
    )


BENCHMARKS: dict[str, Callable[[Path], None]] = {
    "2012-mihst": partial(physionet_2012, "mihst"),
    "2012-haim": partial(physionet_2012, "haim"),
    "2019": physionet_2019,
    "codiesp": codiesp,
    "int8": partial(
        cross_validated,
        {"family": "mihst", "inputs": ["notes"], "fine_tune": False},
        {"int8": {}, "float32": {"precision": "float32"}},
    ),
    "projection": partial(
        cross_validated,
        {"family": "haim", "inputs": ["notes"], "search": {"max_depth": 2, "n_estimators": 100}},
        {"projected": {"note_dimensions": 64}, "whole": {"note_dimensions": "all"}},
    ),
    "thinning": thinning,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(f"No benchmark is named {unknown.pop()}. They are: {', '.join(BENCHMARKS)}.")
    for name in sys.argv[1:] or BENCHMARKS:
        with tempfile.TemporaryDirectory() as scratch, forechart.showing_progress():
            BENCHMARKS[name](Path(scratch))
