"""Put into words what a model takes from note vectors, whose dimensions mean nothing to a reader.

The words are those that are most correlated, over a sample of moments, with a score or with a part of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import logit

from forechart.features.rows import stack_in_order
from forechart.features.signals import Signal, signal_indices
from forechart.features.terms import NoteTerms, Terms
from forechart.features.tokens import PIECE_MARK
from forechart.models.estimator import Scores, TrainingData
from forechart.models.sampling import minority_subjects, subject_numbers
from forechart.timeline.schema import IS_NOTE, MOMENTS

_TERMS_PER_DIRECTION = 15
_TERMS_RANKED = 300
_MAX_MOMENTS = 1000
_MIN_STANDARD_ERRORS = 2  # a weaker correlation could be chance
_SCORE_MARGIN = 1e-6
_MEANINGFUL = {"no", "not", "never", "without", "alone", "back", "side", "found", "fire"}  # stop words elsewhere


@cache
def _fillers() -> frozenset[str]:
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS  # slow to import

    return frozenset(ENGLISH_STOP_WORDS - _MEANINGFUL)


def is_filler(term: str) -> bool:
    """Return whether a term such as "on the" says nothing by itself."""
    return _fillers().issuperset(term.split())


class Correlated(NamedTuple):
    term: str
    correlation: float
    is_present: NDArray[np.bool_]  # at each moment


@dataclass(frozen=True)
class NoteWording:
    """Which words and pairs of words the notes of some moments have. All are shared by many subjects."""

    terms: list[str]
    by_type: list[sparse.csc_array]  # moments by terms, for each note type and then for all other notes

    @classmethod
    def of(cls, data: TrainingData, moments: pl.DataFrame, lookback: str, types: Sequence[Signal] = ()) -> Self | None:
        moments = moments.select(*MOMENTS)
        shared = Terms.fit(data.timeline, moments, data.suppress_up_to, lookback, recency=False)
        if shared is None:
            return None
        words = [term for term in shared.terms if PIECE_MARK not in term and not term.isdigit()]
        words = [term for term in words if _fillers().isdisjoint(term.split())]
        if not words:
            return None
        terms = Terms(terms=words, per_subject=shared.per_subject, lookback=lookback, recency=False)
        parts: list[list[tuple[NDArray[np.integer], sparse.csr_array]]] = [[] for _ in range(len(types) + 1)]
        for charts in data.timeline.charts(moments, IS_NOTE):
            notes = terms.read(charts)
            type_of = signal_indices(charts.events[notes.rows], types) % len(parts)  # -1 becomes the last
            for number, part in enumerate(parts):
                own = np.flatnonzero(type_of == number)
                of_type = NoteTerms(notes.rows[own], notes.times[own], notes.mentions[own])
                part.append((charts.moments["row"].to_numpy(), terms.matrix(of_type, charts.moments)))
        return cls(words, [stack_in_order(part, len(words)).tocsc() for part in parts])

    @cached_property
    def _lengths(self) -> NDArray[np.int64]:
        return np.array([len(term) for term in self.terms])

    @cached_property
    def _in_any_note(self) -> sparse.csc_array:
        return sparse.csc_array(sum(self.by_type[1:], self.by_type[0]) > 0, dtype=np.float32)

    def correlated(self, values: NDArray[np.floating], most: int, note_type: int | None = None) -> list[Correlated]:
        """Return the terms that go most with high values, less any that repeats a stronger one's word or moments."""
        presence = self._in_any_note if note_type is None else self.by_type[note_type]
        rates = np.diff(presence.indptr) / len(values)
        spread = np.sqrt(rates * (1 - rates)) * values.std()
        covariances = presence.T @ (values - values.mean()) / len(values)
        correlations = np.divide(covariances, spread, out=np.zeros(len(spread)), where=spread > 0)
        chosen: list[Correlated] = []
        # Of terms that always come together, the longest says most.
        for column in np.lexsort((-self._lengths, -correlations))[:_TERMS_RANKED].tolist():
            if len(chosen) == most or correlations[column] < _MIN_STANDARD_ERRORS / np.sqrt(len(values)):
                break
            term, is_present = self.terms[column], np.zeros(len(values), bool)
            is_present[presence.indices[presence.indptr[column] : presence.indptr[column + 1]]] = True
            words = set(term.split())
            if not any(words & set(other.term.split()) or (is_present == other.is_present).all() for other in chosen):
                chosen.append(Correlated(term, float(correlations[column]), is_present))
        return chosen


def correlated_terms(data: TrainingData, moments: pl.DataFrame, scores: Scores, lookback: str) -> pl.DataFrame:
    """Return a table like that of `driving_terms`, for a model that reads no terms. `effect` is a correlation."""
    sample = np.random.default_rng(data.seed).permutation(moments.height)[:_MAX_MOMENTS]
    wording = NoteWording.of(data, moments[sample], lookback) if len(sample) else None
    subjects, rows = subject_numbers(data.train.moments), []
    for column, label in enumerate(data.labels):
        if wording and minority_subjects(data.train.outcomes[:, [column]], subjects) > data.suppress_up_to:
            logits = logit(scores[sample, column].astype(np.float64).clip(_SCORE_MARGIN, 1 - _SCORE_MARGIN))
            for sign in (1, -1):
                found = wording.correlated(sign * logits, _TERMS_PER_DIRECTION)
                rows += [(label, one.term, sign * one.correlation) for one in found]
    return pl.DataFrame(rows, {"label": pl.String, "term": pl.String, "effect": pl.Float64}, orient="row")
