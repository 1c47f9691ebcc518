"""Finding the terms of a text: its words, its pairs of adjacent words, and the five-letter pieces of its words.

Pieces stand in for a stemmer in any language, and let rare words that share a root count together.
"""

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
_COLUMN_BITS = 32
_BREAK = -1


def find_terms(texts: pl.Series, *, pieces: bool = True) -> tuple[sparse.csr_array, pl.Series]:
    """Return a boolean matrix of which text has which term, and the term of each column."""
    words, text_of_token, word_of_token = _tokenise(texts)
    is_word = word_of_token != _BREAK
    starts_pair = np.append(is_word[:-1] & is_word[1:] & (text_of_token[:-1] == text_of_token[1:]), False)
    text_of_token, starts_pair = text_of_token[is_word], np.flatnonzero(starts_pair[: len(is_word)][is_word])
    word_of_token = word_of_token[is_word]
    has_word = incidence(text_of_token, word_of_token, (len(texts), len(words)))

    pair_keys = word_of_token[starts_pair].astype(np.int64) * len(words) + word_of_token[starts_pair + 1]
    distinct_keys, pair_of_token = np.unique(pair_keys, return_inverse=True)
    left, right = np.divmod(distinct_keys, max(1, len(words)))
    has_pair = incidence(text_of_token[starts_pair], pair_of_token, (len(texts), len(distinct_keys)))

    found, terms = [has_word, has_pair], [words, words[left] + " " + words[right]]
    if pieces:
        word_has_piece, piece_terms = _pieces(words)
        found.append(has_word @ word_has_piece)
        terms.append(piece_terms)
    return sparse.hstack(found, format="csr"), pl.concat(terms)


def with_columns_of(vocabulary: pl.Series, has_term: sparse.csr_array, terms: pl.Series) -> sparse.csr_array:
    """Return a matrix of texts by `terms` as one of texts by `vocabulary`. Both may be words, or their hashes."""
    columns = vocabulary.to_frame("term").with_row_index("column")
    known = terms.to_frame("term").with_row_index("found").join(columns, on="term")
    return has_term @ incidence(known["found"].to_numpy(), known["column"].to_numpy(), (len(terms), len(vocabulary)))


def incidence(rows: NDArray[np.integer], columns: NDArray[np.integer], shape: tuple[int, int]) -> sparse.csr_array:
    """Return a boolean matrix that is true at these rows and columns."""
    # One sort of all cells is several times faster than scipy's, which sorts each row to find the repeats.
    cells = np.sort(rows.astype(np.int64) << _COLUMN_BITS | columns.astype(np.int64))
    cells = cells[np.diff(cells, prepend=-1) != 0]
    row_starts = np.searchsorted(cells, np.arange(shape[0] + 1, dtype=np.int64) << _COLUMN_BITS)
    distinct_columns = cells.astype(np.int32)  # drops the rows' bits
    return sparse.csr_array((np.ones(len(cells), bool), distinct_columns, row_starts.astype(np.int32)), shape)


def _tokenise(texts: pl.Series) -> tuple[pl.Series, NDArray[np.integer], NDArray[np.integer]]:
    """Return the distinct words and, for each token in order, its text and its index among the words, or `_BREAK`.

    Normalising and matching are slow, and neither reaches across a space. So each distinct run of characters between
    spaces is read once.
    """
    runs = pl.DataFrame({"run": texts.str.split(" ")}).with_row_index("text").explode("run").drop_nulls()
    distinct_runs, run_numbers = _numbered(runs["run"])
    tokens_by_run = distinct_runs.str.normalize("NFKC").str.to_lowercase().str.extract_all(_TOKEN)
    tokens = tokens_by_run.explode().drop_nulls().str.head(_MAX_WORD_LETTERS)
    is_word = ~tokens.is_in(list(_BREAKS)).to_numpy()
    word_numbers = np.full(len(tokens), _BREAK, np.int32)
    words, word_numbers[is_word] = _numbered(tokens.filter(is_word))

    sizes = tokens_by_run.list.len().to_numpy().astype(np.int64)
    firsts, sizes = (np.cumsum(sizes) - sizes)[run_numbers], sizes[run_numbers]
    return words, np.repeat(runs["text"].to_numpy(), sizes), word_numbers[_concatenated_ranges(firsts, sizes)]


def _concatenated_ranges(starts: NDArray[np.int64], sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    ranges: NDArray[np.int64] = np.arange(sizes.sum()) + np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)
    return ranges


def _numbered(values: pl.Series) -> tuple[pl.Series, NDArray[np.integer]]:
    """Return the distinct values, and each value's index among them."""
    distinct = values.unique(maintain_order=True)
    return distinct, values.cast(pl.Enum(distinct)).to_physical().to_numpy()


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
