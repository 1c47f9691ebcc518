"""Which subjects of a sample have which words and pairs of words."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse

from forechart.batching import text_batches
from forechart.features.term_counts import JOINED_NOTES, TermCounts
from forechart.features.tokens import find_terms, with_columns_of
from forechart.results.leaks.finding import Flags
from forechart.timeline.schema import MIN_SUBJECTS

_MAX_CHARACTERS_PER_SUBJECT = 200_000  # of their latest notes


@dataclass(frozen=True)
class Phrases:
    """A boolean matrix of rows by phrases. It stays in blocks, as joining or counting it whole would copy it."""

    names: pl.Series  # of the columns: the phrases that several rows have
    blocks: list[tuple[NDArray[np.integer], sparse.csr_array]]  # each with the numbers of its rows
    size: int

    @classmethod
    def of(cls, shards: Iterable[pl.DataFrame], size: int) -> Self:
        """Read notes that each have their `row`, of which there are `size`."""
        counts, found = TermCounts(), []
        for notes in shards:
            texts = notes.group_by("row", maintain_order=True).agg(JOINED_NOTES.str.tail(_MAX_CHARACTERS_PER_SUBJECT))
            for batch in text_batches(texts["text_value"]):
                has_phrase, phrases = find_terms(texts["text_value"][batch], pieces=False)
                counts.add(has_phrase, phrases)
                # Most phrases are rare, and their text would fill the memory.
                found.append((texts["row"][batch].to_numpy(), has_phrase, phrases.hash()))
        names = counts.table().filter(pl.col("subjects") >= MIN_SUBJECTS)["term"].sort()
        hashes, blocks = names.hash(), []
        while found:
            rows, has_phrase, of_columns = found.pop()
            blocks.append((rows, with_columns_of(hashes, has_phrase, of_columns)))
        return cls(names, blocks, size)

    def count(self, among: Flags) -> NDArray[np.int64]:
        """Count the rows that have each phrase, among some."""
        counts = np.zeros(len(self.names), np.int64)
        for rows, block in self.blocks:
            np.add.at(counts, block[among[rows]].indices, 1)
        return counts

    def columns(self, numbers: NDArray[np.integer]) -> Flags:
        """Return whether each row has each of a few phrases."""
        has_phrase = np.zeros((self.size, len(numbers)), bool)
        for rows, block in self.blocks:
            has_phrase[rows] = block[:, numbers].toarray()
        return has_phrase
