"""Hashed features of sentences, for the disclosure classifier.

A saved classifier depends on every detail here, so any change needs a new format of model folder.
"""

import zlib
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse

_HASH_BITS = 18
COLUMNS = 2**_HASH_BITS

# A token is a word, a number, a sign that gives a result, or a character of a script that is written without spaces.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"
_TOKEN = rf"{_UNSPACED}|[\p{{L}}--{_UNSPACED}]{{1,30}}|\d{{1,30}}|[+?]|\(-\)"
_IGNORED_CHARACTERS = r"[\p{M}\p{Cf}'\u2019]"  # accents, invisible marks and apostrophes

_STEM_LENGTH = 5
_CHARACTER_NGRAMS = (3, 4, 5)
_MAX_PAIR_DISTANCE = 5
_NGRAM_WEIGHT, _ADJACENT_WEIGHT, _NEARBY_WEIGHT, _ANSWER_WEIGHT = 1.5, 0.7, 0.35, 0.5
_LENGTH_EXPONENT = 0.5
_FIBONACCI_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

Positions = NDArray[np.int64]


def tokenise(texts: pl.Series) -> pl.Series:
    """Return each text's tokens, in lower case and without accents."""
    plain = texts.fill_null("").str.normalize("NFKD").str.to_lowercase().str.replace_all(_IGNORED_CHARACTERS, "")
    return plain.str.extract_all(_TOKEN)


class SentenceFeatures:
    """The features of some lists of tokens: their words, the words' character n-grams, and pairs of their stems.

    They are kept in factors, since scoring each distinct word once is much quicker than building the matrix.
    """

    def __init__(self, tokens: pl.Series) -> None:
        lengths = tokens.list.len().to_numpy().astype(np.int64)
        words = tokens.explode().drop_nulls()
        vocabulary = words.unique().sort()
        word_numbers = words.cast(pl.Enum(vocabulary)).to_physical().to_numpy()
        rows = np.repeat(np.arange(len(tokens)), lengths)
        self._scales = np.maximum(lengths, 1) ** -_LENGTH_EXPONENT
        self._has_word = sparse.csr_array(
            (np.ones(len(rows), bool), (rows, word_numbers)), (len(tokens), len(vocabulary))
        )
        self._of_word = _word_features(vocabulary.to_list())
        stems = np.array([_hash(word[:_STEM_LENGTH]) for word in vocabulary], np.uint64)[word_numbers]
        self._pairs = [
            sparse.coo_array(
                (np.full(len(first), weight), (rows[first], _hash_pairs(stems[first], stems[second], kind))),
                (len(tokens), COLUMNS),
            )
            for kind, (first, second, weight) in enumerate(_pairs(rows, lengths))
        ]

    def matrix(self) -> sparse.csr_array:
        """Return one row per list of tokens."""
        return sparse.csr_array(sparse.diags_array(self._scales) @ sum(self._pairs, self._has_word @ self._of_word))

    def dot(self, weights: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return `matrix() @ weights`."""
        of_words = self._has_word @ (self._of_word @ weights)
        products: NDArray[np.float64] = self._scales * sum((pairs @ weights for pairs in self._pairs), of_words)
        return products


def _pairs(rows: Positions, lengths: Positions) -> Iterator[tuple[Positions, Positions, float]]:
    """Yield each kind of pair: the positions of its first and second tokens, and its weight."""
    positions = np.arange(len(rows))
    firsts = {apart: positions[:-apart][rows[:-apart] == rows[apart:]] for apart in range(1, _MAX_PAIR_DISTANCE + 1)}
    yield firsts[1], firsts[1] + 1, _ADJACENT_WEIGHT
    seconds = [first + apart for apart, first in firsts.items()]
    yield np.concatenate([*firsts.values()]), np.concatenate(seconds), _NEARBY_WEIGHT
    # The last word is often an answer, whose meaning depends on the question: "Safe at home? No."
    yield positions, (np.cumsum(lengths) - 1)[rows], _ANSWER_WEIGHT


def _word_features(vocabulary: list[str]) -> sparse.csr_array:
    """Return one row per word, with the word itself and its character n-grams, which survive a misspelling."""
    columns = [_word_columns(word) for word in vocabulary]
    counts = np.array([len(one) for one in columns], np.int64)
    starts = np.concatenate([[0], np.cumsum(counts)])
    weights = np.repeat(_NGRAM_WEIGHT / np.sqrt(counts - 1), counts)
    weights[starts[:-1]] = 1
    return sparse.csr_array(
        (weights, np.concatenate([np.empty(0, np.int64), *columns]), starts), (len(counts), COLUMNS)
    )


@lru_cache(maxsize=100_000)
def _word_columns(word: str) -> NDArray[np.int64]:
    """Return the column of the word, and then those of its n-grams."""
    marked = f"<{word}>"
    ngrams = [marked[start : start + n] for n in _CHARACTER_NGRAMS for start in range(len(marked) - n + 1)]
    return np.array([_hash(feature) % COLUMNS for feature in (f"word {word}", *ngrams)])


def _hash(text: str) -> int:
    return zlib.crc32(text.encode())  # the same in every process and release, unlike the hashes of Python and Polars


def _hash_pairs(first: NDArray[np.uint64], second: NDArray[np.uint64], kind: int) -> NDArray[np.int64]:
    """Return a column for each pair of hashes, by Fibonacci hashing."""
    mixed = ((first * np.uint64(4) + np.uint64(kind)) * _FIBONACCI_MULTIPLIER + second) * _FIBONACCI_MULTIPLIER
    return (mixed >> np.uint64(64 - _HASH_BITS)).astype(np.int64)
