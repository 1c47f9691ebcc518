"""`make accuracy`: default settings on the open datasets, each beside the plain baseline on the same rows."""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import disclosures
import forechart
import open_data
import plain_baseline
import shortcuts
from forechart.pipeline.folder import claimed
from forechart.pipeline.preparation import prepare_study
from forechart.report.blocks import with_interval
from forechart.results.assess import AssessmentSettings, assess
from forechart.study.models import DEFAULT_MODELS
from forechart.timeline import Cohort
from open_data import study_of

_SHOWN = ["auroc", "auprc", "micro_auroc", "micro_f1"]
_LEAD_TIME = ["found_before_onset", "random_found_before_onset", "controls_ever_flagged", "median_lead_days"]
_BASELINE = "plain baseline"
_MAX_BASELINE_MOMENTS = 150_000


def and_models(**models: dict[str, Any]) -> dict[str, Any]:
    """Return the default models and these, which the ensemble does not blend."""
    ensemble = DEFAULT_MODELS["ensemble"] | {"of": [name for name in DEFAULT_MODELS if name != "ensemble"]}
    return {"models": DEFAULT_MODELS | {"ensemble": ensemble} | models}


def cohort_of(study: dict[str, Any]) -> Cohort:
    with tempfile.TemporaryDirectory() as scratch, claimed(Path(scratch), "run") as folder:
        return prepare_study(forechart.load_study(study).with_frames_saved(folder.inputs), folder).cohort


def baseline(study: dict[str, Any], external: dict[str, Any] | None = None) -> pl.DataFrame:
    """Return the baseline's predictions for the held-out split, or for all of an external study.

    It needs no tuning split, so it trains on those subjects too.
    """
    cohort = cohort_of(study)
    train = cohort.split("train", "tuning").sample(_MAX_BASELINE_MOMENTS, 0)
    test = cohort_of(external) if external else cohort.split("held_out")
    fitted_on = plain_baseline.features(study["data"]["path"], train.moments)
    scored = plain_baseline.features((external or study)["data"]["path"], test.moments)
    rows = test.moments.select("subject_id", "stay_id", "prediction_time", "cutoff").join(
        pl.DataFrame({"label": test.labels}), how="cross"
    )
    rows = rows.with_columns(outcome=test.outcomes.toarray().ravel() == 1)
    return pl.concat(
        rows.with_columns(model=pl.lit(name), score=np.ravel(scores), probability=np.ravel(scores))
        for name, scores in plain_baseline.scores(fitted_on, train.outcomes.toarray(), scored).items()
    )


def beside(run: forechart.Run, of_baseline: pl.DataFrame) -> pl.DataFrame:
    ours = run.predictions.filter(pl.col("model") != "label_frequency", pl.col("split") != "tuning")
    return pl.concat([ours.select(of_baseline.columns), of_baseline])


def held_out(study: dict[str, Any], folder: Path) -> pl.DataFrame:
    return beside(forechart.run(study, folder / "run"), baseline(study))


def cross_validated(study: dict[str, Any], folder: Path) -> pl.DataFrame:
    """Hold out each fold in turn, and pool the predictions. One run folder lets the folds share their note vectors."""
    folds = pl.read_parquet(folder / "data/folds/folds.parquet")
    parts = []
    for fold in range(open_data.FOLDS):
        split = pl.when(pl.col("fold") == fold).then(pl.lit("held_out")).otherwise(pl.lit("train"))
        parts.append(held_out(study | {"split": {"path": folds.select("subject_id", split=split)}}, folder))
    return pl.concat(parts)


def show(title: str, predictions: pl.DataFrame) -> None:
    """Print each model's figures, and its paired difference in AUROC from the baseline."""
    results = assess(predictions.with_columns(split=pl.lit("test")).lazy(), AssessmentSettings())
    gains = results.differences.filter(pl.col("metric").is_in(["auroc", "micro_auroc"]), minus=_BASELINE)
    metrics = results.metrics.filter(pl.col("metric").is_in(_SHOWN), subgroup="all")
    print(title)
    for (cutoff, model), rows in metrics.group_by("cutoff", "model", maintain_order=True):
        cells = [f"{row['metric']} {with_interval(row)}" for row in rows.iter_rows(named=True)]
        own_gain = gains.filter(cutoff=cutoff, model=model).iter_rows(named=True)
        cells += [f"against the baseline {with_interval(row, '+')}" for row in own_gain]
        print(f"  {cutoff}, {model}: {'; '.join(cells)}", flush=True)


def codiesp(folder: Path) -> None:
    open_data.codiesp(folder / "data")
    models = and_models(mihst_no_descriptions={"family": "mihst", "describe_labels": False})
    show("CodiEsp, dev", held_out(study_of(folder / "data") | models, folder))


def eicu(folder: Path) -> None:
    task = {"kind": "stay_codes", "codes": open_data.eicu(folder / "data"), "cutoffs": ["2h", "6h", "24h"]}
    models = and_models(
        trees_on_text={"family": "haim", "inputs": ["notes"]}, trees_on_labs={"family": "haim", "inputs": ["events"]}
    )
    show("eICU, five folds", cross_validated(study_of(folder / "data") | {"task": task} | models, folder))


def neiss(folder: Path) -> None:
    open_data.neiss(folder / "data")
    show("NEISS, five folds", cross_validated(study_of(folder / "data"), folder))


def physionet_2012(folder: Path) -> None:
    open_data.physionet_2012(folder / "data")
    show("PhysioNet 2012, set B", held_out(study_of(folder / "data"), folder))


def physionet_2019(folder: Path) -> None:
    open_data.physionet_2019(folder)
    trees = {"models": {"trees": {"family": "haim", "inputs": ["events"]}}}
    first, second = (study_of(folder / hospital) | trees for hospital in "ab")
    internal = forechart.run(first, folder / "run")
    external = forechart.validate(folder / "run/models/trees", second, folder / "validation")
    for hospital, run, of_baseline in [("A", internal, baseline(first)), ("B", external, baseline(first, second))]:
        show(f"PhysioNet 2019, hospital {hospital}", beside(run, of_baseline))
        lead_time = run.metrics.filter(pl.col("split") != "tuning", pl.col("metric").is_in(_LEAD_TIME))
        for metric, value in lead_time.filter(model="trees", subgroup="all").select("metric", "value").iter_rows():
            print(f"  trees, {metric}: {value:.2f}")


_NETWORK = {"family": "mihst", "inputs": ["notes"], "text": ["vectors"], "fine_tune": False}
BENCHMARKS: dict[str, Callable[[Path], None]] = {
    "codiesp": codiesp,
    "eicu": eicu,
    "neiss": neiss,
    "2012": physionet_2012,
    "2019": physionet_2019,
    "disclosures": disclosures.disclosures,
    "int8": partial(shortcuts.cross_validated, _NETWORK, {"int8": {}, "float32": {"precision": "float32"}}),
    "projection": partial(
        shortcuts.cross_validated,
        {"family": "haim", "inputs": ["notes"], "text": ["vectors"], "search": {"max_depth": 2, "n_estimators": 100}},
        {"projected": {"note_dimensions": 64}, "whole": {"note_dimensions": "all"}},
    ),
    "thinning": shortcuts.thinning,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(f"No benchmark is named {unknown.pop()}. They are: {', '.join(BENCHMARKS)}.")
    for name in sys.argv[1:] or BENCHMARKS:
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as scratch, forechart.showing_progress():
            BENCHMARKS[name](Path(scratch))
        print(f"{name} took {(time.monotonic() - started) / 60:.1f} minutes", flush=True)
