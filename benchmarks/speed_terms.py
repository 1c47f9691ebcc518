"""A study on terms alone, against one that encodes the same notes."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import open_data
from timing import compare, in_a_process

_STAYS, _SENTENCES_PER_NOTE, _NOTES_PER_STAY = 1500, 20, 5


def terms() -> None:
    """Time each whole run, from starting Python to the report. The notes are CodiEsp's sentences, drawn at random."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        open_data.codiesp(folder / "codiesp")
        sentences = pl.read_parquet(folder / "codiesp/notes.parquet")["text"].str.split(". ").explode()
        drawn = np.random.default_rng(0).integers(len(sentences), size=(_STAYS * _NOTES_PER_STAY, _SENTENCES_PER_NOTE))
        notes = pl.DataFrame({"text": [". ".join(sentences[row]) for row in drawn]}).with_columns(
            subject_id=(pl.int_range(pl.len()) % _STAYS).cast(pl.String),
            time=open_data.ADMISSION,
            note_type=pl.lit("report"),
        )
        labels = notes.group_by("subject_id").agg(
            prediction_time=pl.col("time").max(), boolean_value=pl.col("text").str.contains("pneumonia").any()
        )
        open_data.write(folder / "data", notes=notes, labels=labels)
        study = {
            "data": {"format": "tables", "path": f"{scratch}/data"},
            "task": {"kind": "labels", "path": f"{scratch}/data/labels.parquet"},
        }

        def seconds(learner: str, text: str) -> float:
            models = {"models": {"notes": {"family": "haim", "learner": learner, "inputs": ["notes"], "text": [text]}}}
            return in_a_process(
                f"import forechart; forechart.run({study | models!r}, {tempfile.mkdtemp(dir=scratch)!r})"
            )[0]

        seconds("tree", "terms")  # compiles and fills the file cache
        words = notes["text"].str.count_matches(r"\S+").sum()
        compare(
            f"A run on {words:,} words, by terms", seconds("logistic", "vectors"), seconds("logistic", "terms"), "20"
        )
