"""The rules for showing counts, such that a small one can be neither read nor worked out from the others."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import polars as pl

from forechart.storage import fingerprint

WITHHELD = "withheld"
_MOMENTS_IN_NOISE_KEY = 1000
_GROUP_COUNT_STEP = 8


class Bounds(NamedTuple):
    """What a reader is told about a count. It is exact if both ends are the same."""

    low: int
    high: int


def is_exact(bounds: Bounds | None) -> bool:
    return bounds is not None and bounds.low == bounds.high


def noise_key(moments: pl.DataFrame) -> str:
    """Return a key that only someone with the data can work out, and that is the same whenever these moments are."""
    moments = moments.select("subject_id", "prediction_time")
    return fingerprint(moments.bottom_k(_MOMENTS_IN_NOISE_KEY, by=moments.columns).sort(moments.columns).rows())


@dataclass(frozen=True)
class Suppression:
    """Formats counts for a report that may be shared, hiding those from 1 to `limit`. A limit of 0 hides none."""

    limit: int
    noise_key: str = field(default="", repr=False)  # seeds `perturbed`, so readers must be unable to work it out
    blurs: bool = False  # whether the large counts are approximate too

    def blurred_if(self, condition: bool) -> Self:
        """Return a suppression that shows no exact count, for a table that would give a hidden one away."""
        return replace(self, blurs=self.blurs or (condition and self.limit > 0))

    def in_sets_of(self, set_size: int) -> Self:
        """Return a suppression for counts of subjects who come in sets of this size, such as a case and its controls.

        Dividing such a count by the size gives the number of sets, so it is small until it fills `limit + 1` of them.
        """
        return replace(self, limit=(self.limit + 1) * set_size - 1) if self.limit else self

    def is_small(self, *counts: int | None) -> bool:
        """Return whether any of the counts must be hidden. Zero is not hidden."""
        return any(count is not None and 0 < count <= self.limit for count in counts)

    def perturbed(self, count: int) -> int:
        """Add Gaussian noise to a count, and round it to a multiple of twice the limit.

        Rounding alone rules values out: if "about 100" less 108 is a hidden count, that count is 1. Equal counts get
        equal noise, as in cell-key perturbation, so a count that is shown twice cannot be averaged.
        """
        noise = random.Random(f"{self.noise_key}/{count}").gauss(0, self.limit / 2)
        step = 2 * self.limit
        return step * max(1, round((count + noise) / step))

    def count(self, count: int | None) -> str:
        """Format a count, as "≤limit" if it is small."""
        if count is None:
            return ""
        if self.is_small(count):
            return f"≤{self.limit}"
        if self.blurs and count:
            return f"about {self.perturbed(count):,}"
        return f"{count:,}"

    def bounds_of_parts(self, counts: Sequence[int]) -> Sequence[Bounds | None]:
        """Return what may be said of counts whose total is known. None means that a count is withheld.

        The small counts are pooled with the first large one, which is given as the range that the pool's total
        implies. If that total is so low that it would narrow them down, the next large count joins the pool. If the
        large counts run out, everything is withheld. Each choice thus depends only on what the reader is told.
        """
        small = [count for count in counts if self.is_small(count)]
        bounds = [Bounds(1, self.limit) if self.is_small(count) else Bounds(count, count) for count in counts]
        if not small:
            return bounds
        pool, least, most = sum(small), len(small), len(small) * self.limit
        for index, count in enumerate(counts):
            if count <= self.limit:
                continue
            pool += count
            if pool - most > self.limit:
                bounds[index] = Bounds(pool - most, pool - least)
                return bounds
            bounds[index] = Bounds(self.limit + 1, most + self.limit - least)
            least, most = least + self.limit + 1, most + self.limit
        return [None] * len(counts)

    def parts(self, counts: Sequence[int], *, percentages: bool = False) -> list[str]:
        """Format counts that add up to a total that is known. Only an exact one gets a percentage."""
        if self.blurs:
            return [self.count(count) for count in counts]
        total = max(1, sum(counts))
        cells = []
        for count, bounds in zip(counts, self.bounds_of_parts(counts), strict=True):
            if bounds is None:
                cells.append(WITHHELD)
            elif self.is_small(count):
                cells.append(self.count(count))
            elif is_exact(bounds):
                cells.append(f"{count:,} ({count / total:.0%})" if percentages else f"{count:,}")
            else:
                cells.append(f"{bounds.low:,} to {bounds.high:,}")
        return cells

    def part(self, part: int, whole: int) -> str:
        """Format a part of a total that is known, so that a small remainder is hidden too."""
        return self.parts([part, whole - part])[0]

    def group_count(self, members: int) -> int:
        """Return into how many equal groups to divide a figure's individual marks, so that no group is small.

        Marks can be counted. So the number moves in steps, which are too wide to tell how many members there are.
        """
        most = members // (self.limit + 1)
        if self.limit == 0 or most == 0:
            return most
        if most >= _GROUP_COUNT_STEP:
            return most - most % _GROUP_COUNT_STEP
        return 1 << (most.bit_length() - 1)  # the power of two below it
