"""The form in which the report is given a metric: as it is, roughly, as a range, or not at all."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import polars as pl

from forechart.results.suppression import WITHHELD, Suppression
from forechart.typed_tables import COUNT, NUMBER, TEXT

EXACT, ROUGH, RANGE = "exact", "rough", "range"  # the `form`, which may also be WITHHELD
ESTIMATE = {"form": TEXT, "value": NUMBER, "low": NUMBER, "high": NUMBER, "sd": NUMBER, "decimals": COUNT}
_MAX_DECIMALS = 3
_MIN_POSITIVES_FOR_TWO_DECIMALS = 200

Row = dict[str, Any]


def exact(row: Row) -> Row:
    return row | {"form": EXACT}


def rounded(row: Row, decimals: int) -> Row:
    """Round a value and its interval."""
    numbers = {name: round(row[name], decimals) for name in ("value", "low", "high", "sd") if row.get(name) is not None}
    return exact(row) | numbers | {"decimals": decimals}


def rough(row: Row, step: float) -> Row:
    """Round a value to a multiple of `step`, and drop its interval, whose width would tell the size of the sample."""
    decimals = math.ceil(-math.log10(step))
    return withheld(row) | {
        "form": ROUGH,
        "value": round(step * round(row["value"] / step), decimals),
        "decimals": decimals,
    }


def in_range(row: Row, possible: Iterable[float]) -> Row:
    """Replace a value by the range of those that are possible, given what is shown of the counts behind it."""
    values = list(possible)
    return withheld(row) | {"form": RANGE, "low": min(values), "high": max(values)}


def withheld(row: Row) -> Row:
    return row | {"form": WITHHELD, "value": None, "low": None, "high": None, "sd": None, "reason": None}


def auroc_of_hidden_counts(row: Row, positives: int, negatives: int, suppression: Suppression) -> Row:
    """Round an AUROC until it cannot tell the sizes of its classes. It is a multiple of 1 / (positives x negatives)."""
    if not suppression.limit:
        return rounded(row, _MAX_DECIMALS)
    return rounded(row, min(_MAX_DECIMALS, int(math.log10(max(10, positives * negatives)))))


def of_subgroups(
    aurocs: pl.DataFrame, suppression: Suppression, *, has_one_label: bool, is_matched: bool = False
) -> Iterator[Row]:
    """Yield one model's AUROC in each subgroup that is large enough to show."""
    rows = aurocs.filter(pl.col("subgroup") != "all")
    hides_one = suppression.is_small(*rows["positive_subjects"])
    for row in rows.drop_nulls("value").iter_rows(named=True):
        positives = row["positive_subjects"]
        negatives = row["subjects"] - positives if has_one_label else row["subjects"]
        # A subgroup's exact size, taken from the split's, would give that of a subgroup that is left out.
        if suppression.is_small(positives, negatives, row["subjects"]):
            continue
        if is_matched and hides_one:
            # Controls are a multiple of cases, so the number of decimals would narrow the cases down.
            positives = negatives = suppression.limit + 1
        yield auroc_of_hidden_counts(row, positives, negatives, suppression)


def f1(row: Row, counts: tuple[int, ...], suppression: Suppression) -> Row:
    """Return an F1 score, made rough if a count behind it is small: the true or false positives, or the misses."""
    true_positives, _, false_negatives = counts
    if row["value"] is None or not suppression.is_small(*counts):
        return exact(row)
    return rough(row, 0.01 if true_positives + false_negatives >= _MIN_POSITIVES_FOR_TWO_DECIMALS else 0.1)
