"""Suppressing small counts, and the neighbours from which they could be worked out."""

from dataclasses import dataclass

import polars as pl


@dataclass(frozen=True)
class Suppression:
    limit: int

    def is_small(self, count: int | None) -> bool:
        return count is not None and 0 < count <= self.limit

    def count(self, count: int | None) -> str:
        if count is None:
            return ""
        return f"≤{self.limit}" if self.is_small(count) else f"{count:,}"

    def roughly(self, count: int) -> str:
        """A total that would give a suppressed part away."""
        step = 2 * self.limit
        return self.count(count) if self.is_small(count) else f"about {max(1, round(count / step)) * step:,}"

    def part(self, part: int, whole: int) -> str:
        """A count whose remainder may be the small one."""
        return f"all but ≤{self.limit}" if self.is_small(whole - part) and part > self.limit else self.count(part)

    def shares(self, counts: list[int]) -> list[str]:
        """Counts that add up to a total that is shown, with their percentages."""
        hidden = {place for place, count in enumerate(counts) if self.is_small(count)}
        others = [place for place, count in enumerate(counts) if count > self.limit]
        blurred = min(others, key=counts.__getitem__) if hidden and others else None
        return [
            self.count(count)
            if place in hidden
            else self.roughly(count)
            if place == blurred
            else f"{count:,} ({count / max(1, sum(counts)):.0%})"
            for place, count in enumerate(counts)
        ]

    def large_enough(self, metrics: pl.DataFrame, *, one_label: bool) -> pl.DataFrame:
        """Without the subgroups that have few subjects, or few with either outcome."""
        subjects, positives = pl.col("subjects"), pl.col("positive_subjects")
        sizes = [subjects, positives, *([subjects - positives] if one_label else [])]
        return metrics.filter(~pl.any_horizontal(size.is_between(1, self.limit) for size in sizes))
