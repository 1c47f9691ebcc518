"""The rows with which a model explains one moment and label."""

from typing import NamedTuple

import polars as pl

_MAX_PASSAGE_CHARACTERS = 240


class EvidenceRow(NamedTuple):
    """A row of `EVIDENCE`, less its moment and label."""

    modality: str
    source: str
    detail: str
    share: float
    events: list[int]
    start: int | None = None
    stop: int | None = None


def baseline_row(logit: float) -> EvidenceRow:
    return EvidenceRow("baseline", "Starting point", "", logit, [])


def with_one_baseline(evidence: pl.DataFrame) -> pl.DataFrame:
    """Add up the starting points of several models' evidence into the first, for each moment and label."""
    is_baseline, group = pl.col("modality") == "baseline", ["row", "label", "modality"]
    summed = evidence.with_columns(
        share=pl.when(is_baseline).then(pl.col("share").sum().over(group)).otherwise("share")
    )
    return summed.filter(~is_baseline | (pl.int_range(pl.len()).over(group) == 0))


def shorten(text: str, start: int = 0) -> str:
    """Return a short text whole, or a long one from about `start`, with an ellipsis where it was cut."""
    start = max(0, min(start, len(text) - _MAX_PASSAGE_CHARACTERS))
    stop = start + _MAX_PASSAGE_CHARACTERS
    return f"{'…' if start else ''}{text[start:stop]}{'…' if stop < len(text) else ''}"
