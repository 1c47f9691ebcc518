"""Features from the wording of notes: which terms a moment's notes have, and how lately each was mentioned."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy import sparse

from forechart.batching import text_batches
from forechart.features.history import stay_window
from forechart.features.signals import seen_events
from forechart.features.spans import HOUR
from forechart.features.sweep import LONG_AGO
from forechart.features.term_counts import JOINED_NOTES, TermCounts, commonest
from forechart.features.tokens import PIECE_MARK, find_terms, with_columns_of
from forechart.progress import step
from forechart.timeline import Charts, Timeline
from forechart.timeline.schema import IS_NOTE
from forechart.timeline.wording import is_widely_shared

MAX_TERMS = 50_000
_NEW_FOR = 12 * HOUR
_OCTAVES_TO_HALVE = 5  # a mention counts 1 for 12 hours, 0.83 until 36 hours, 0.5 at 3 weeks and 0.36 at a year


@dataclass(frozen=True)
class NoteTerms:
    """The notes of some charts, in the charts' order, with the terms that each has."""

    rows: NDArray[np.int64]  # in `Charts.events`
    times: NDArray[np.int64]
    mentions: sparse.csr_array  # notes by terms

    def terms_of(self, note: int) -> NDArray[np.int32]:
        columns: NDArray[np.int32] = self.mentions.indices[self.mentions.indptr[note] : self.mentions.indptr[note + 1]]
        return columns


class Terms(BaseModel, frozen=True):
    """A vocabulary of terms, which turns the notes that a moment may see into one sparse row."""

    terms: list[str]  # the commonest first
    per_subject: int  # how many of them a training subject has on average, which decides the size of batches
    lookback: str
    recency: bool  # if not, a term that has been mentioned counts 1 for good

    @classmethod
    def fit(
        cls, timeline: Timeline, moments: pl.DataFrame, suppress_up_to: int, lookback: str, *, recency: bool
    ) -> Self | None:
        """Keep the commonest terms of those that more than `suppress_up_to` subjects share, if there are any."""
        with step("Counting terms"):
            counts = _count_subjects(timeline, moments)
        shared = counts.filter(is_widely_shared(pl.col("subjects"), suppress_up_to))
        if shared.is_empty():
            return None
        kept = commonest(shared, MAX_TERMS)
        per_subject = int(kept["subjects"].sum()) // moments["subject_id"].n_unique()
        return cls(terms=kept["term"].to_list(), per_subject=per_subject, lookback=lookback, recency=recency)

    @cached_property
    def _vocabulary(self) -> pl.Series:
        return pl.Series(self.terms, dtype=pl.String)

    @cached_property
    def _words(self) -> pl.Series:
        return self._vocabulary.filter(~self._vocabulary.str.contains(f"[ {PIECE_MARK}]"))

    def word(self, column: int) -> str:
        """Return a term for people to read. A piece is shown as the commonest word of the vocabulary that has it."""
        term = self.terms[column]
        if not term.startswith(PIECE_MARK):
            return term
        words = self._words.filter(self._words.str.contains(term.removeprefix(PIECE_MARK), literal=True))
        return str(words[0]) if len(words) else term + PIECE_MARK

    def mentions(self, texts: pl.Series) -> sparse.csr_array:
        """Return a boolean matrix of which text has which term."""
        parts = [sparse.csr_array((0, len(self.terms)), dtype=bool)]
        parts += [with_columns_of(self._vocabulary, *find_terms(texts[batch])) for batch in text_batches(texts)]
        return sparse.vstack(parts, format="csr")

    def read(self, charts: Charts) -> NoteTerms:
        """Find the terms of every note that some moment may see."""
        notes = seen_events(charts).filter(IS_NOTE)
        rows = notes["event"].to_numpy().astype(np.int64)
        return NoteTerms(rows, notes["time"].to_physical().to_numpy(), self.mentions(notes["text_value"]))

    def visible(self, notes: NoteTerms, moments: pl.DataFrame) -> list[tuple[int, int, int]]:
        """Return the range of `notes` that each moment may see, and the time after which a note counts for it."""
        first, stop = (np.searchsorted(notes.rows, moments[name].to_numpy()).tolist() for name in ("first", "stop"))
        since = moments.select(stay_window(self.lookback).to_physical().fill_null(LONG_AGO)).to_series()
        return list(zip(first, stop, since, strict=True))

    def matrix(self, notes: NoteTerms, moments: pl.DataFrame) -> sparse.csr_array:
        """Return a row per moment, in which a term is 0 until it is mentioned, and then fades from 1."""
        last_mention = np.full(len(self.terms), LONG_AGO)
        present = np.zeros(0, np.int32)
        columns, values = [present], [np.zeros(0, np.float32)]
        window, next_note = None, 0
        times = moments["prediction_time"].to_physical()
        for (first, stop, since), now in zip(self.visible(notes, moments), times, strict=True):
            # The mentions carry over if this moment sees all that the one before it saw.
            if window != (first, since) or stop < next_note:
                last_mention[present] = LONG_AGO
                present, window, next_note = present[:0], (first, since), first
            for note in range(next_note, stop):
                if notes.times[note] > since:
                    mentioned = notes.terms_of(note)
                    last_mention[mentioned] = last_mention[mentioned].clip(notes.times[note])
            if stop > next_note:
                present, next_note = np.flatnonzero(last_mention != LONG_AGO).astype(np.int32), stop
            columns.append(present)
            values.append(self._faded(now - last_mention[present]))
        row_starts = np.cumsum([len(row) for row in columns], dtype=np.int32)
        return sparse.csr_array(
            (np.concatenate(values), np.concatenate(columns), row_starts), (moments.height, len(self.terms))
        )

    def _faded(self, ages: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return the value of mentions that are so many microseconds old.

        It falls in steps, since trees would find patterns in the noise of a smooth decline.
        """
        if not self.recency:
            return np.ones(len(ages), np.float32)
        octaves = np.floor(np.log2(1 + np.maximum(ages, 0) // _NEW_FOR))
        faded: NDArray[np.float32] = (1 / (1 + octaves / _OCTAVES_TO_HALVE)).astype(np.float32)
        return faded


def no_terms_warning(suppress_up_to: int) -> str:
    return f"No term is shared by more than {suppress_up_to} training subjects, so the model reads none."


def _count_subjects(timeline: Timeline, moments: pl.DataFrame) -> pl.DataFrame:
    """Count the subjects who have each term, in the notes that the moments may see."""
    counts = TermCounts()
    for charts in timeline.charts(moments, IS_NOTE):
        texts = seen_events(charts).group_by("subject_id", maintain_order=True).agg(JOINED_NOTES)["text_value"]
        for batch in text_batches(texts):
            counts.add(*find_terms(texts[batch]))
    return counts.table()
