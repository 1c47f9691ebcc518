"""The bundled IPV redaction on sentences that it was not trained on, and its speed."""

import time
from functools import cache
from pathlib import Path

import polars as pl

import open_data
from forechart.tasks.redaction.classifier import bundled_examples
from forechart.tasks.redaction.detector import Detector
from forechart.tasks.redaction.hashing import tokenise
from forechart.tasks.redaction.notes import sentences
from forechart.tasks.redaction.rules import Redaction


@cache
def _detector() -> Detector:
    return Redaction.of_condition("ipv").detector


def _redacted(texts: pl.Series) -> pl.DataFrame:
    notes = texts.to_frame("text_value").with_columns(code=pl.lit("NOTE/progress"))
    return sentences(notes, _detector()).with_columns(is_removed=pl.col("rule").is_not_null())


def _labelled(name: str) -> None:
    """Print the fractions that are removed and that count as a sign. A disclosure must go whole."""
    schema = {"label": pl.String, "text": pl.String}
    rows = pl.read_csv(Path(__file__).parent / name, has_header=False, separator="\t", quote_char=None, schema=schema)
    trained_on = tokenise(bundled_examples("ipv")["text"]).list.join(" ")
    rows = rows.with_columns(is_new=~tokenise(rows["text"]).list.join(" ").is_in(trained_on.implode()))
    by_note = _redacted(rows["text"]).group_by("note")
    verdicts = by_note.agg(
        whole=pl.col("is_removed").all(), part=pl.col("is_removed").any(), sign=pl.col("affirms").any()
    )
    rows = rows.hstack(verdicts.sort("note")).with_columns(
        removed=pl.when(pl.col("label") == "harmless").then("part").otherwise("whole")
    )
    print(f"{name}: {(~rows['is_new']).sum()} sentences are also training examples, and are left out")
    for label, count, removed, signs in (
        rows.filter("is_new").group_by("label").agg(pl.len(), pl.col("removed", "sign").sum()).sort("label").rows()
    ):
        print(f"  {label}: {removed} of {count} removed ({removed / count:.1%}); {signs} count as a sign")


def disclosures(folder: Path) -> None:
    for name in ("disclosures_tuning.tsv", "disclosures_test.tsv"):
        _labelled(name)
    open_data.neiss(folder / "neiss")
    open_data.codiesp(folder / "codiesp")
    for name in ("neiss", "codiesp"):
        texts = pl.read_parquet(folder / name / "notes.parquet")["text"].drop_nulls()
        started = time.process_time()
        split = _redacted(texts)
        per_second = tokenise(texts).list.len().sum() / (time.process_time() - started)
        print(
            f"{name}: {split['is_removed'].mean():.2%} of {split.height:,} sentences removed, and "
            f"{split['affirms'].sum()} count as a sign; {per_second:,.0f} tokens a second of processor time"
        )
