"""What the leak checks share: the form of a finding, and the test of whether a trait is confined to one class."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray
from scipy.stats import hypergeom, mannwhitneyu

Severity = Literal["stop", "warn"]
Flags = NDArray[np.bool_]

SIGNIFICANCE = 1e-5  # a run makes some hundreds of comparisons, and a stop by chance must be rare
# Findings reach the report, so they give fractions in words, from which no count follows.
_FRACTIONS = (
    (0.9, "nearly all"),
    (0.6, "most"),
    (0.4, "about half of the"),
    (0.1, "some"),
    (0.03, "a few"),
    (0, "hardly any"),
)


class Bar(NamedTuple):
    """The least that counts as a difference between two classes, whatever less a check itself asks for."""

    significance: float = SIGNIFICANCE
    fraction: float = 0
    ratio: float = 0
    auroc: float = 0.5

    @classmethod
    def overwhelming(cls, labels: int) -> "Bar":
        """Return the bar for one of many labels: near-perfect separation, with a Bonferroni correction."""
        return cls(SIGNIFICANCE / labels, fraction=0.5, ratio=100, auroc=0.99)


USUAL_BAR = Bar()


class Finding(NamedTuple):
    """One row of `leaks.csv`. Only `source` may name a file."""

    severity: Severity
    test: str
    source: str
    finding: str


LEAKS = pl.Schema(dict.fromkeys(Finding._fields, pl.String()))


@dataclass(frozen=True)
class Classes:
    """Which rows of a sample have one label's outcome and which lack it, with the words for each class."""

    positive: Flags
    negative: Flags
    names: tuple[str, str]  # such as "cases" and "controls"
    bar: Bar = USUAL_BAR

    def among(self, rows: Flags) -> "Classes":
        return replace(self, positive=self.positive & rows, negative=self.negative & rows)

    def both_ways(self) -> tuple["Classes", "Classes"]:
        """Return the classes, and the same with their roles exchanged."""
        return self, Classes(self.negative, self.positive, (self.names[1], self.names[0]), self.bar)

    def confines(self, has: Flags, *, at_least: float, ratio: float) -> bool:
        """Return whether `at_least` this fraction of positives has a trait, and `ratio` times that of negatives."""
        sizes = self.positive.sum(), self.negative.sum()
        counts = has[self.positive].sum(), has[self.negative].sum()
        if not all(sizes):
            return False
        fraction, other_fraction = counts[0] / sizes[0], counts[1] / sizes[1]
        at_least, ratio = max(at_least, self.bar.fraction), max(ratio, self.bar.ratio)
        is_large = fraction >= at_least and fraction >= ratio * other_fraction
        return bool(is_large and excess_p_values(*counts, *sizes) < self.bar.significance)

    def auroc(self, values: NDArray[np.float64]) -> float:
        """Return how well these values rank the classes, in either direction. It is 0.5 if that could be chance."""
        known = self.among(~np.isnan(values))
        positives, negatives = values[known.positive], values[known.negative]
        if not len(positives) or not len(negatives):
            return 0.5
        test = mannwhitneyu(positives, negatives, method="asymptotic")
        auroc = float(0.5 + abs(test.statistic / (len(positives) * len(negatives)) - 0.5))
        return auroc if test.pvalue < self.bar.significance and auroc >= self.bar.auroc else 0.5

    def contrast(self, has: Flags) -> str:
        """Say who has a trait, as in "most cases and hardly any controls"."""
        return contrast(has[self.positive].mean(), has[self.negative].mean(), self.names)


def contrast(fraction: float, other_fraction: float, names: tuple[str, str]) -> str:
    amounts = [next(word for floor, word in _FRACTIONS if one >= floor) for one in (fraction, other_fraction)]
    return f"{amounts[0]} {names[0]} and {amounts[1]} {names[1]}"


def excess_p_values(count: ArrayLike, other_count: ArrayLike, size: int, other_size: int) -> NDArray[np.float64]:
    """Return the one-sided p-value of Fisher's test that a trait is commoner in the first class."""
    count, other_count = np.asarray(count, np.int64), np.asarray(other_count, np.int64)
    p_values: NDArray[np.float64] = hypergeom.sf(count - 1, size + other_size, count + other_count, size)
    return p_values


def as_table(findings: Iterable[Finding]) -> pl.DataFrame:
    return pl.DataFrame(list(findings), LEAKS, orient="row")
