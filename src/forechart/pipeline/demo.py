"""The bundled demos: their simulated data, and the patient page that each ends with."""

import warnings
from pathlib import Path

import polars as pl

from forechart.errors import ForechartWarning, InputError
from forechart.pipeline.explain import explain
from forechart.pipeline.finished import Run
from forechart.pipeline.folder import claimed
from forechart.pipeline.templates import bundled
from forechart.storage import atomic_write, write_text
from forechart.synthetic.community import simulate_community
from forechart.synthetic.hospital import simulate_hospital

_PATIENTS = {"forecast": 800, "screen": 6000}
_SEED = 7


def simulate_demo(name: str, out: Path, patients: int | None = None) -> Path:
    """Write a demo's data and study into the folder that will hold its run, and return the study's path."""
    with claimed(out, "run") as folder:
        is_in_use = folder.manifest["steps"] or (out / "data").exists()
        if is_in_use and not folder.manifest.get("demo"):
            raise InputError(f"{out} holds a run that is no demo.", "Give --out a new or empty folder.")
        folder.record(demo=name)
        with atomic_write(out / "data") as draft:
            simulate = simulate_hospital if name == "forecast" else simulate_community
            simulate(draft, patients or _PATIENTS[name], _SEED)
        write_text(out / "study.toml", bundled(f"demo-{name}"))
    return out / "study.toml"


def write_patient_page(run: Run) -> Path:
    """Explain one held-out patient of a demo with its ensemble, and return the page's path.

    The patient is the one whose scores change most over time, so that the page has something to show.
    """
    changes = (
        run.predictions.filter(model="ensemble", split="held_out")
        .group_by("subject_id", "stay_id", "label")
        .agg(change=pl.col("probability").max() - pl.col("probability").min())
        .group_by("subject_id")
        .agg(pl.col("change").sum())
    )
    subject = changes.sort("change", "subject_id")["subject_id"][-1]
    page = run.path / "patient.html"
    # The page itself says that a screen's score is no probability, and the run has said how the data was read.
    with warnings.catch_warnings(action="ignore", category=ForechartWarning):
        explain(run.model("ensemble"), run.path / "data", subject, out=page)
    return page
