"""Seeded, stratified draws of subjects.

Each takes a table of subjects with their positive `labels`, and a `group` that is never divided.
"""

import hashlib

import polars as pl

_MAX_STRATIFYING_LABELS = 50


def move_from_train(subjects: pl.DataFrame, split: str, fraction: float, seed: int) -> pl.DataFrame:
    """Move a fraction of each stratum's training subjects to another split."""
    moved: list[str] = []
    seen = 0
    for stratum in _shuffled_strata(subjects.filter(split="train"), f"{seed}/{split}"):
        seen += len(stratum)
        moved += stratum[: round(fraction * seen) - len(moved)]  # what rounding leaves over goes to the next stratum
    return subjects.with_columns(split=pl.when(pl.col("group").is_in(moved)).then(pl.lit(split)).otherwise("split"))


def deal_folds(subjects: pl.DataFrame, folds: int, seed: int) -> pl.DataFrame:
    """Add `fold`, counted from 1. Groups are dealt out in turn, so the folds differ by one at most in each stratum."""
    groups = [group for stratum in _shuffled_strata(subjects, f"{seed}/fold") for group in stratum]
    dealt = pl.DataFrame({"group": groups}, {"group": pl.String}).with_columns(fold=pl.int_range(pl.len()) % folds + 1)
    return subjects.join(dealt, on="group", maintain_order="left")


def _shuffled_strata(subjects: pl.DataFrame, salt: str) -> list[list[str]]:
    """List each stratum's groups in the order of a salted hash of their ids, with the rarest stratum first.

    A group's stratum is its rarest of the commonest labels.
    """
    positives = subjects.select("group", "labels").explode("labels", empty_as_null=True)
    counts = positives.drop_nulls("labels").group_by("labels").len().sort("len", "labels", descending=[True, False])
    ranks = counts.head(_MAX_STRATIFYING_LABELS).with_row_index("stratum", 1)
    ranked = positives.join(ranks, on="labels", how="left").group_by("group").agg(pl.col("stratum").max().fill_null(0))
    return [
        sorted(stratum["group"], key=lambda group: hashlib.sha256(f"{salt}/{group}".encode()).digest())
        for stratum in ranked.sort("stratum", descending=True).partition_by("stratum")
    ]
