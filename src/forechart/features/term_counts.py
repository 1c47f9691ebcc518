"""Counting the subjects who have each term, in bounded memory."""

import numpy as np
import polars as pl
from scipy import sparse

_MAX_TERMS_COUNTED = 2_000_000

# A subject's notes become one text, which counts once.
JOINED_NOTES = pl.col("text_value").unique(maintain_order=True).str.join("\n")


class TermCounts:
    """Running counts that forget the rarest terms when there are too many. A count can be too low, never too high."""

    def __init__(self) -> None:
        self._parts = [pl.DataFrame(schema={"term": pl.String, "subjects": pl.Int64})]

    def add(self, has_term: sparse.csr_array, terms: pl.Series) -> None:
        """Count a result of `find_terms`, in which each text is that of a new subject."""
        subjects = np.bincount(has_term.indices, minlength=len(terms)).astype(np.int64)
        self._parts.append(pl.DataFrame({"term": terms, "subjects": subjects}))
        if sum(part.height for part in self._parts) > _MAX_TERMS_COUNTED:
            self._parts = [_without_rarest(self.table(), _MAX_TERMS_COUNTED // 2)]

    def table(self) -> pl.DataFrame:
        """Return each `term` with its number of `subjects`."""
        return pl.concat(self._parts).group_by("term").sum()


def _without_rarest(counts: pl.DataFrame, most: int) -> pl.DataFrame:
    """Keep at most so many terms. Those with equal counts stay or go together, which needs no sorting of text."""
    if counts.height <= most:
        return counts
    return counts.filter(pl.col("subjects") > counts["subjects"].top_k(most + 1).min())


def commonest(counts: pl.DataFrame, most: int) -> pl.DataFrame:
    return counts.sort("subjects", "term", descending=[True, False]).head(most)
