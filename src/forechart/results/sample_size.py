"""Count a cohort's positives, and foretell from them how wide the AUROC's 95% interval will be.

The variance is that of a U-statistic over clusters (Obuchowski, Biometrics, 1997), which the bootstrap of subjects
estimates too. Before training there are no scores, so they are taken to be normal, with one variance in both classes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import ndtri, owens_t

from forechart.results.bootstrap import ratio
from forechart.study.tasks import SPLITS
from forechart.timeline import Cohort

ASSUMED_AUROC = 0.75
ASSUMED_CORRELATION = 0.8  # of one subject's scores, which are made from much the same chart
FEW_POSITIVES = 10  # subjects
POOLED = "pooled"
_Z_95 = float(ndtri(0.975))

Floats = NDArray[np.float64]


def _covariance(correlation: float) -> float:
    """Return the covariance of two moments' ranks among the other class, from the correlation of their scores."""
    both_below = ASSUMED_AUROC - 2 * owens_t(ndtri(ASSUMED_AUROC), np.sqrt((2 - correlation) / (2 + correlation)))
    return float(both_below - ASSUMED_AUROC**2)


@dataclass(frozen=True)
class _ClassSums:
    """For each label, sums over the subjects of their numbers of positive and of negative moments."""

    positive_subjects: Floats
    positives: Floats
    negatives: Floats
    squared_positives: Floats
    squared_negatives: Floats
    products: Floats

    @classmethod
    def of(cls, cohort: Cohort) -> Self:
        """Sum without ever making a dense matrix of subjects by labels."""
        subjects = cohort.moments["subject_id"].rank("dense").to_numpy().astype(np.int64) - 1
        moments = np.bincount(subjects).astype(np.float64)
        by_subject = sparse.csr_array((np.ones(len(subjects)), (subjects, np.arange(len(subjects)))))
        positive, not_negative = by_subject @ (cohort.outcomes > 0), by_subject @ (cohort.outcomes != 0)
        return cls(
            positive_subjects=(positive > 0).sum(axis=0).astype(np.float64),
            positives=positive.sum(axis=0),
            negatives=moments.sum() - not_negative.sum(axis=0),
            squared_positives=positive.power(2).sum(axis=0),
            squared_negatives=moments @ moments - 2 * moments @ not_negative + not_negative.power(2).sum(axis=0),
            products=moments @ positive - positive.multiply(not_negative).sum(axis=0),
        )

    def pooled(self) -> "_ClassSums":
        """Return the sums of the micro-average, in which different labels' scores count as independent."""
        return _ClassSums(**{name: sums.sum(keepdims=True) for name, sums in vars(self).items()})

    def widths(self) -> Floats:
        """Return the whole width of each label's interval, or NaN if the label lacks a class."""
        own, alike, unlike = map(_covariance, (1, ASSUMED_CORRELATION, -ASSUMED_CORRELATION))
        variance = (
            ratio(own * self.positives + alike * (self.squared_positives - self.positives), self.positives**2)
            + ratio(own * self.negatives + alike * (self.squared_negatives - self.negatives), self.negatives**2)
            + ratio(2 * unlike * self.products, self.positives * self.negatives)
        )
        widths: Floats = np.minimum(2 * _Z_95 * np.sqrt(variance), 1)
        return widths


def count_positives(cohort: Cohort) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the positives and the expected widths by split and cutoff: of all labels together, and of each label."""
    together, by_label = [], []
    for split, is_evaluated, part in _parts(cohort):
        for cutoff in cohort.cutoffs:
            at_cutoff = part.take(np.flatnonzero((part.moments["cutoff"] == cutoff).to_numpy()))
            if at_cutoff.moments.height:
                sums, place = _ClassSums.of(at_cutoff), pl.DataFrame({"split": split, "cutoff": cutoff})
                labels = _by_label(cohort.labels, sums, is_evaluated)
                by_label.append(place.join(labels, how="cross"))
                together.append(place.hstack(_together(at_cutoff, sums, labels, is_evaluated)))
    return (pl.concat(together), pl.concat(by_label)) if together else (pl.DataFrame(), pl.DataFrame())


def _parts(cohort: Cohort) -> Iterator[tuple[str, bool, Cohort]]:
    """Yield each split or fold, with its name and whether a run gives an interval for it."""
    splits = set(cohort.subjects["split"])
    if "fold" in cohort.subjects.columns:
        for (fold,), subjects in cohort.subjects.drop_nulls("fold").sort("fold").group_by("fold", maintain_order=True):
            yield f"fold {fold}", False, cohort.only(subjects["subject_id"])
        yield POOLED, True, cohort.split(*SPLITS)
    else:
        yield from ((split, split != "train", cohort.split(split)) for split in SPLITS)
    yield from ((split, True, cohort.split(split)) for split in sorted(splits - set(SPLITS)))


def _width_column(sums: _ClassSums, is_evaluated: bool) -> pl.Series:
    return pl.Series(np.where(is_evaluated, sums.widths(), np.nan), nan_to_null=True)


def _by_label(labels: tuple[str, ...], sums: _ClassSums, is_evaluated: bool) -> pl.DataFrame:
    counts = {
        "positive_moments": sums.positives,
        "negative_moments": sums.negatives,
        "positive_subjects": sums.positive_subjects,
    }
    table = pl.DataFrame({"label": labels, **{name: column.astype(np.int64) for name, column in counts.items()}})
    return table.with_columns(auroc_width=_width_column(sums, is_evaluated))


def _together(cohort: Cohort, sums: _ClassSums, by_label: pl.DataFrame, is_evaluated: bool) -> pl.DataFrame:
    """Summarise one split and cutoff in one row. With several labels, a positive is one that has any of them."""
    subjects = cohort.moments["subject_id"]
    is_positive = cohort.has_any_outcome()
    counts = {
        "moments": len(subjects),
        "positive_moments": int(is_positive.sum()),
        "subjects": subjects.n_unique(),
        "positive_subjects": subjects.filter(is_positive).n_unique(),
    }
    if by_label.height == 1:
        return pl.DataFrame(counts).hstack(by_label.select("auroc_width"))
    positives = pl.col("positive_subjects")
    of_labels = by_label.select(
        fewest_per_label=positives.min(),
        median_per_label=positives.quantile(0.5, "lower").cast(pl.Int64),
        rare_labels=(positives < FEW_POSITIVES).sum().cast(pl.Int64),
        micro_auroc_width=_width_column(sums.pooled(), is_evaluated),
        median_auroc_width=pl.col("auroc_width").median(),
    )
    return pl.DataFrame(counts).hstack(of_labels)
