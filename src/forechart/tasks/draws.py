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
    """Add `fold`, counted from 1, so that the folds differ by at most one group in each stratum.

    In each round of the deal, the group with the most `moments` goes to the fold that has the fewest so far.
    """
    sizes = dict(subjects.group_by("group").agg(pl.col("moments").sum().clip(lower_bound=1)).iter_rows())
    totals = dict.fromkeys(range(1, folds + 1), 0)
    fold_of: dict[str, int] = {}
    for stratum in _shuffled_strata(subjects, f"{seed}/fold"):
        for start in range(0, len(stratum), folds):
            largest_first = sorted(stratum[start : start + folds], key=sizes.__getitem__, reverse=True)
            for group, fold in zip(largest_first, sorted(totals, key=totals.__getitem__), strict=False):
                fold_of[group] = fold
                totals[fold] += sizes[group]
    return subjects.with_columns(fold=pl.col("group").replace_strict(fold_of, return_dtype=pl.Int64))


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
