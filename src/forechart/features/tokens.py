"""Finding the terms of a text: its words, its pairs of adjacent words, and the five-letter pieces of its words.

Pieces stand in for a stemmer in any language, and let rare words that share a root count together.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse

PIECE_MARK = "…"  # starts a piece, which tells it from a word with the same letters
PASSAGE = r"[^.!?;\n\r]+[.!?;]*"  # no term spans two passages

_PIECE_LETTERS = 5
_MAX_WORD_LETTERS = 40
_BREAKS = ".!?;:,|()\n\r"  # a pair of words has none of these between them
_TOKEN = rf"\p{{L}}[\p{{L}}\p{{M}}]*|\p{{N}}+|[{_BREAKS}]"
_BYTES_PER_BATCH = 8_000_000


def find_terms(texts: pl.Series) -> tuple[sparse.csr_array, pl.Series]:
    """Return a boolean matrix of which text has which term, and the term of each column."""
    tokens = (
        pl.DataFrame({"word": texts.str.normalize("NFKC").str.to_lowercase().str.extract_all(_TOKEN)})
        .with_row_index("text")
        .explode("word")
        .with_columns(pl.col("word").str.head(_MAX_WORD_LETTERS))
    )
    is_word = ~tokens["word"].is_in(list(_BREAKS)).fill_null(True).to_numpy()
    text_of_token = tokens["text"].to_numpy()
    starts_pair = np.append(is_word[:-1] & is_word[1:] & (text_of_token[:-1] == text_of_token[1:]), False)
    text_of_token, starts_pair = text_of_token[is_word], np.flatnonzero(starts_pair[: len(is_word)][is_word])
    words, word_of_token = _numbered(tokens["word"].filter(is_word))
    has_word = incidence(text_of_token, word_of_token, (len(texts), len(words)))

    pair_keys = word_of_token[starts_pair].astype(np.int64) * len(words) + word_of_token[starts_pair + 1]
    distinct_keys, pair_of_token = np.unique(pair_keys, return_inverse=True)
    left, right = np.divmod(distinct_keys, max(1, len(words)))
    has_pair = incidence(text_of_token[starts_pair], pair_of_token, (len(texts), len(distinct_keys)))

    word_has_piece, pieces = _pieces(words)
    found = sparse.hstack([has_word, has_pair, has_word @ word_has_piece], format="csr")
    return found, pl.concat([words, words[left] + " " + words[right], pieces])


def batches(lengths: NDArray[np.integer]) -> Iterator[slice]:
    """Divide texts with these lengths in bytes into runs that are small enough for `find_terms`."""
    starts = np.flatnonzero(np.diff(np.cumsum(lengths, dtype=np.int64) // _BYTES_PER_BATCH, prepend=-1)).tolist()
    return map(slice, starts, [*starts[1:], len(lengths)])


def incidence(rows: NDArray[np.integer], columns: NDArray[np.integer], shape: tuple[int, int]) -> sparse.csr_array:
    """Return a boolean matrix that is true at these rows and columns."""
    return sparse.csr_array((np.ones(len(rows), bool), (rows.astype(np.int32), columns.astype(np.int32))), shape)


def _numbered(values: pl.Series) -> tuple[pl.Series, NDArray[np.uint32]]:
    """Return the distinct values, and each value's index among them."""
    distinct = values.unique(maintain_order=True)
    indices = values.replace_strict(distinct, pl.int_range(len(distinct), eager=True), return_dtype=pl.UInt32)
    return distinct, indices.to_numpy() if len(values) else np.zeros(0, np.uint32)


def _pieces(words: pl.Series) -> tuple[sparse.csr_array, pl.Series]:
    """Return a boolean matrix of which word has which piece, and the piece of each column. Numbers have none."""
    word = pl.col("word")
    starts = (
        words.to_frame("word")
        .with_row_index("row")
        .filter(word.str.len_chars() >= _PIECE_LETTERS, ~word.str.contains(r"\p{N}"))
        .with_columns(start=pl.int_ranges(word.str.len_chars() - _PIECE_LETTERS + 1))
        .explode("start")
    )
    pieces, columns = _numbered(starts.select(word.str.slice("start", _PIECE_LETTERS)).to_series())
    return incidence(starts["row"].to_numpy(), columns, (len(words), len(pieces))), PIECE_MARK + pieces
