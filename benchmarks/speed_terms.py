"""A study on terms alone, against one that encodes the same notes."""

import importlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import polars as pl

import forechart
import open_data
from forechart.features.tokens import PASSAGE
from timing import compare

_STAYS, _SENTENCES_PER_NOTE, _NOTES_PER_STAY = 1500, 10, 5


def write_study(folder: Path) -> tuple[dict[str, Any], int]:
    """Write notes of CodiEsp's sentences, drawn at random. Return a study of them with no models, and their words."""
    open_data.codiesp(folder / "codiesp")
    reports = pl.read_parquet(folder / "codiesp/notes.parquet").sort("subject_id")["text"]
    sentences = reports.str.extract_all(PASSAGE).explode().str.strip_chars()
    drawn = np.random.default_rng(0).integers(len(sentences), size=(_STAYS * _NOTES_PER_STAY, _SENTENCES_PER_NOTE))
    notes = pl.DataFrame({"text": [" ".join(sentences[row]) for row in drawn]}).with_columns(
        subject_id=(pl.int_range(pl.len()) % _STAYS).cast(pl.String),
        time=open_data.ADMISSION,
        note_type=pl.lit("report"),
    )
    labels = notes.group_by("subject_id").agg(
        prediction_time=pl.col("time").max(), boolean_value=pl.col("text").str.contains("pneumonia").any()
    )
    open_data.write(folder / "data", notes=notes, labels=labels)
    study = {
        "data": {"format": "tables", "path": f"{folder}/data"},
        "task": {"kind": "labels", "path": f"{folder}/data/labels.parquet"},
    }
    return study, int(notes["text"].str.count_matches(r"\S+").sum())


def _run(study: dict[str, Any], out: str) -> tuple[float, float, float]:
    """Return the seconds of training, its CPU seconds, and those of the whole process."""
    pipeline = importlib.import_module("forechart.pipeline.run")
    train, spent = pipeline.train, np.zeros(2)

    def timed_train(*arguments: Any) -> Any:
        spent[:] -= time.perf_counter(), time.process_time()
        trained = train(*arguments)
        spent[:] += time.perf_counter(), time.process_time()
        return trained

    with patch.object(pipeline, "train", timed_train):
        forechart.run(study, out)
    return spent[0], spent[1], time.process_time()


def terms() -> None:
    """Time training, from the cohort to the saved model, and the whole run, from starting Python to the report."""
    with tempfile.TemporaryDirectory() as scratch:
        study, words = write_study(Path(scratch))

        def seconds(text: str) -> dict[str, float]:
            models = {"notes": {"family": "haim", "learner": "logistic", "inputs": ["notes"], "text": [text]}}
            started = time.perf_counter()
            command = [sys.executable, __file__, json.dumps(study | {"models": models}), tempfile.mkdtemp(dir=scratch)]
            training, training_cpu, whole_cpu = map(float, subprocess.check_output(command).split())
            return {
                "Training": training,
                "Training, in CPU time": training_cpu,
                "The whole run": time.perf_counter() - started,
                "The whole run, in CPU time": whole_cpu,
            }

        seconds("terms")  # compiles and fills the file cache
        by_terms, by_vectors = seconds("terms"), seconds("vectors")
        for work, ours in by_terms.items():
            target = "20" if work.startswith("Training") else "none"
            compare(f"{work}, on {words:,} words", by_vectors[work], ours, target)


if __name__ == "__main__":  # one side, in a process that has imported nothing else
    print(*_run(json.loads(sys.argv[1]), sys.argv[2]))
