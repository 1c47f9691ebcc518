"""A study on terms alone, against one that encodes the same notes."""

import importlib
import json
import os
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

_STAYS, _SENTENCES_PER_NOTE, _NOTES_PER_STAY = 600, 10, 5
_WARM_UP_STAYS = 40


def write_study(folder: Path, stays: int) -> tuple[dict[str, Any], int]:
    """Write notes of CodiEsp's sentences, drawn at random. Return a study of them with no models, and their words."""
    open_data.codiesp(folder / "codiesp")
    reports = pl.read_parquet(folder / "codiesp/notes.parquet").sort("subject_id")["text"]
    sentences = reports.str.extract_all(PASSAGE).explode().str.strip_chars()
    drawn = np.random.default_rng(0).integers(len(sentences), size=(stays * _NOTES_PER_STAY, _SENTENCES_PER_NOTE))
    notes = pl.DataFrame({"text": [" ".join(sentences[row]) for row in drawn]}).with_columns(
        subject_id=(pl.int_range(pl.len()) % stays).cast(pl.String),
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


def _run(study: dict[str, Any], out: str) -> tuple[float, float]:
    """Return the CPU seconds of training, and those of the whole process."""
    pipeline = importlib.import_module("forechart.pipeline.run")
    train, spent = pipeline.train, []

    def timed_train(*arguments: Any) -> Any:
        started = time.process_time()
        trained = train(*arguments)
        spent.append(time.process_time() - started)
        return trained

    with patch.object(pipeline, "train", timed_train):
        forechart.run(study, out)
    return sum(spent), time.process_time()


def terms() -> None:
    """Time training, from the cohort to the saved model, and the whole run, from starting Python to the report."""
    with tempfile.TemporaryDirectory() as scratch:

        def seconds(study: dict[str, Any], text: str) -> list[float]:
            models = {"notes": {"family": "haim", "learner": "logistic", "inputs": ["notes"], "text": [text]}}
            command = [sys.executable, __file__, json.dumps(study | {"models": models}), tempfile.mkdtemp(dir=scratch)]
            one_thread = os.environ | {"OMP_NUM_THREADS": "1", "POLARS_MAX_THREADS": "1"}
            return [float(number) for number in subprocess.check_output(command, env=one_thread).split()]

        tiny, _ = write_study(Path(tempfile.mkdtemp(dir=scratch)), _WARM_UP_STAYS)
        for text in ("terms", "vectors"):  # so that neither side pays for compiling, or for converting the encoder
            seconds(tiny, text)
        study, words = write_study(Path(scratch), _STAYS)
        measured = zip(seconds(study, "vectors"), seconds(study, "terms"), strict=True)
        for (work, target), sides in zip({"Training": "20", "The whole run": "none"}.items(), measured, strict=True):
            compare(f"{work}, on {words:,} words", *sides, target)


if __name__ == "__main__":  # one side, in a process that has imported nothing else
    print(*_run(json.loads(sys.argv[1]), sys.argv[2]))
