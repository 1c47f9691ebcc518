"""Suppress small counts, and blur the neighbouring counts from which they could be worked out."""

from dataclasses import dataclass

import polars as pl


@dataclass(frozen=True)
class Suppression:
    """Formats counts for a report that may be shared, hiding those from 1 to `limit`. A limit of 0 hides none."""

    limit: int

    def is_small(self, count: int | None) -> bool:
        """Return whether a count must be hidden. Zero is not hidden."""
        return count is not None and 0 < count <= self.limit

    def count(self, count: int | None) -> str:
        """Format a count exactly, or as "≤limit" if it is small."""
        if count is None:
            return ""
        if self.is_small(count):
            return f"≤{self.limit}"
        return f"{count:,}"

    def rounded(self, count: int) -> str:
        """Format a count to the nearest multiple of twice the limit. Only zero is shown as zero.

        This is for a count whose exact value would give a suppressed one away by subtraction.
        """
        if count <= self.limit:
            return self.count(count)
        step = 2 * self.limit
        steps = max(1, round(count / step))
        return f"about {steps * step:,}"

    def part(self, part: int, whole: int) -> str:
        """Format a part of a total that is shown, hiding the remainder too if that is small."""
        remainder = whole - part
        if self.is_small(remainder) and part > self.limit:
            return f"all but ≤{self.limit}"
        return self.count(part)

    def counts_with_percentages(self, counts: list[int]) -> list[str]:
        """Format counts that add up to a total that is shown, each with its percentage.

        If any is suppressed, the smallest of the large ones is rounded, so that subtraction cannot recover it.
        """
        index_to_round = self._index_to_round(counts)
        total = max(1, sum(counts))
        cells = []
        for index, count in enumerate(counts):
            if self.is_small(count):
                cells.append(self.count(count))
            elif index == index_to_round:
                cells.append(self.rounded(count))
            else:
                cells.append(f"{count:,} ({count / total:.0%})")
        return cells

    def _index_to_round(self, counts: list[int]) -> int | None:
        """Return the index of the smallest count above the limit, if there is one and another count is small."""
        has_small_count = any(self.is_small(count) for count in counts)
        large_counts = [count for count in counts if count > self.limit]
        if not has_small_count or not large_counts:
            return None
        return counts.index(min(large_counts))

    def drop_small_subgroups(self, metrics: pl.DataFrame, *, one_label: bool) -> pl.DataFrame:
        """Drop the rows of subgroups with few subjects, few positive subjects or, for one label, few negative ones."""
        subjects, positives = pl.col("subjects"), pl.col("positive_subjects")
        counts = [subjects, positives]
        if one_label:
            counts.append(subjects - positives)
        has_small_count = pl.any_horizontal(count.is_between(1, self.limit) for count in counts)
        return metrics.filter(~has_small_count)
