"""Compute the paired differences between models, on the predictions that both made."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np
import polars as pl

from forechart.results.bootstrap import summarise
from forechart.results.repeats import Estimates, mean_over

COMPARED_METRICS = (
    *("auroc", "auprc", "auroc_by_patient", "brier", "micro_auroc", "macro_auroc", "micro_f1", "macro_f1"),
    *("precision_at_5", "precision_at_8", "precision_at_15", "mean_average_precision"),
)
_PREDICTION = pl.struct("moment", "label_number").hash(0)


@dataclass(frozen=True)
class Measured:
    """One model's overall estimates, and what they were computed on."""

    estimates: Estimates
    counts: dict[str, int]
    checksum: int  # equal for models that were evaluated on the same moments and labels

    @classmethod
    def of(cls, rows: pl.DataFrame, estimates: Estimates) -> "Measured":
        return cls(estimates, count_predictions(rows), rows.select(_PREDICTION.sum()).item())


def count_predictions(rows: pl.DataFrame) -> dict[str, int]:
    subject, outcome = pl.col("subject"), pl.col("outcome")
    counts = rows.select(
        predictions=pl.len(),
        positive_predictions=outcome.sum(),
        distinct_moments=pl.col("moment").n_unique(),
        subjects=subject.n_unique(),
        positive_subjects=subject.filter(outcome).n_unique(),
        negative_subjects=subject.filter(~outcome).n_unique(),
    )
    return counts.row(0, named=True)


def paired_differences(
    seeds: Mapping[str, Sequence[str]],
    measured: Mapping[str, Measured],
    load: Callable[[str], pl.DataFrame],
    measure: Callable[[pl.DataFrame], Estimates],
) -> Iterator[dict[str, Any]]:
    """Yield each model's metrics less each other model's, resample by resample. A model is the mean of its `seeds`.

    Models that were evaluated on different moments are loaded and measured again, on those that they share.
    """
    name_by_checksum = {one.checksum: name for name, one in measured.items()}

    @cache
    def on_shared(name: str, checksums: frozenset[int]) -> Measured | None:
        if len(checksums) == 1:
            return measured[name]
        rows = _shared(load(name), [load(name_by_checksum[other]) for other in checksums - {measured[name].checksum}])
        return Measured.of(rows, measure(rows)) if rows.height else None

    for pair in combinations(seeds, 2):
        checksums = frozenset(measured[name].checksum for model in pair for name in seeds[model])
        if (shared := on_shared(seeds[pair[0]][0], checksums)) is None:
            continue
        means = {
            model: mean_over([one.estimates for name in seeds[model] if (one := on_shared(name, checksums))])[0]
            for model in pair
        }
        for model, minus in (pair, pair[::-1]):
            for metric in COMPARED_METRICS:
                estimate, other = means[model].get(metric), means[minus].get(metric)
                if isinstance(estimate, np.ndarray) and isinstance(other, np.ndarray):
                    keys = {"model": model, "minus": minus, "metric": metric}
                    yield keys | summarise(estimate - other) | shared.counts


def _shared(rows: pl.DataFrame, others: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Keep the predictions that all the others have too.

    Without times, a subject may have several rows that nothing tells apart. They pair up only if they are as many.
    """
    key = pl.struct(_PREDICTION, pl.len().over(_PREDICTION)).hash(0)
    keys = rows.select(key).to_series()
    is_shared = [keys.is_in(other.select(key).to_series().implode()) for other in others]
    return rows.filter(*is_shared)
