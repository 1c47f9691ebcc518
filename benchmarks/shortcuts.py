"""What each default that saves time costs in accuracy, measured within training data."""

from pathlib import Path
from typing import Any

import polars as pl

import forechart
import open_data

_FOLDS = 4


def cross_validated(model: dict[str, Any], variants: dict[str, dict[str, Any]], folder: Path) -> None:
    """Compare variants of a model, by cross-validation within CodiEsp's training set."""
    open_data.codiesp(folder / "data")
    train = pl.read_parquet(folder / "data/splits.parquet").filter(split="train").sort("subject_id")
    models = {name: model | variant for name, variant in variants.items()}
    folds = []
    for fold in range(_FOLDS):
        is_held_out = pl.int_range(pl.len()) % _FOLDS == fold
        splits = train.with_columns(split=pl.when(is_held_out).then(pl.lit("held_out")).otherwise("split"))
        study = open_data.study_of(folder / "data") | {"split": {"path": splits}, "models": models}
        folds.append(forechart.run(study, folder / "run").metrics)
    _show("CodiEsp, cross-validated", pl.concat(folds))


def thinning(folder: Path) -> None:
    """Compare eight moments a stay with all, in hospital A's training patients: a quarter train, and a quarter test."""
    open_data.physionet_2019(folder)
    train = pl.read_parquet(folder / "a/splits.parquet").filter(split="train").sort("subject_id")
    halves = [train.gather_every(4), train.gather_every(4, 1).with_columns(split=pl.lit("held_out"))]
    haim = {"family": "haim", "inputs": ["events"], "search": {"n_estimators": 150}, "search_moments": 100}
    models = {"thinned": haim | {"max_moments": 8 * halves[0].height}, "whole": haim | {"max_moments": 10**6}}
    study = open_data.study_of(folder / "a") | {"split": {"path": pl.concat(halves)}, "models": models}
    _show("PhysioNet 2019", forechart.run(study, folder / "run").metrics)


def _show(title: str, metrics: pl.DataFrame) -> None:
    aurocs = metrics.filter(pl.col("metric").is_in(["auroc", "micro_auroc"]), split="held_out", subgroup="all")
    for name, value in aurocs.group_by("model", maintain_order=True).agg(pl.col("value").mean()).iter_rows():
        print(f"{title}, {name}: {value:.4f}")
