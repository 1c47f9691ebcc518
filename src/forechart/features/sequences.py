"""The network's input: a span of a chart as a sequence, in which a position holds events or one chunk of a note."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.features.signals import OLDEST_AGE, SIGNAL
from forechart.features.spans import HOUR, Span, spans
from forechart.features.vocabulary import AGE, Vocabulary
from forechart.timeline import Charts

Integers = NDArray[np.integer]
ReadChunks = Callable[[list[str]], list[NDArray[Any]]]  # for each note, its chunks' vectors or tokens

_CHARACTERS_PER_BATCH = 4_000_000
_SPANS_PER_BATCH = 2000
_MIN_EVENTS_FOR_QUERY = 100
_HOURS_PER_YEAR = 365.25 * 24
_EMPTY_STATE_HOURS = -1  # the time given to position 0
_EPOCH = datetime(1970, 1, 1)


@dataclass(frozen=True)
class Sequence:
    """One span's events and note chunks, placed at positions in the order in which they became known.

    Position 0 is the learned empty state, pooled with any static facts. Every moment sees it.
    """

    # Per position:
    hours: NDArray[np.float32]  # since admission, or since the first event
    # Per event:
    signals: Integers
    values: NDArray[np.float32]
    bins: Integers
    event_position: Integers
    event_row: Integers  # in the chart; -1 for age
    # Per chunk:
    chunks: NDArray[Any]
    chunk_type: Integers
    chunk_position: Integers
    chunk_row: Integers  # of its note, in the chart
    # Per moment:
    rows: Integers  # in the caller's table
    moment_position: Integers  # the last position that it sees

    def subset(self, events: NDArray[np.bool_], chunks: NDArray[np.bool_]) -> Self:
        """Return the sequence with only these events and chunks, and without the positions that are left empty."""
        used = np.zeros(len(self.hours), bool)
        used[0] = used[self.event_position[events]] = used[self.chunk_position[chunks]] = True
        renumbered = np.cumsum(used) - 1
        return replace(
            self,
            hours=self.hours[used],
            signals=self.signals[events],
            values=self.values[events],
            bins=self.bins[events],
            event_position=renumbered[self.event_position[events]],
            event_row=self.event_row[events],
            chunks=self.chunks[chunks],
            chunk_type=self.chunk_type[chunks],
            chunk_position=renumbered[self.chunk_position[chunks]],
            chunk_row=self.chunk_row[chunks],
            moment_position=renumbered[self.moment_position],
        )

    def subsample(self, random: np.random.Generator, max_chunks: int, event_dropout: float, kept: Integers) -> Self:
        """Return a uniform sample of the events, and of the chunks as in the Extended Context Algorithm.

        Events of the signals `kept` are never dropped.
        """
        chunks = random.permutation(len(self.chunks)) < max_chunks
        events = (random.random(len(self.signals)) >= event_dropout) | np.isin(self.signals, kept)
        return self.subset(events, chunks)


@dataclass(frozen=True)
class Sequencer:
    """Turns charts into sequences, one per span."""

    vocabulary: Vocabulary
    lookback: timedelta
    pooling: bool  # whether events that became known at the same instant share a position
    read_chunks: ReadChunks | None
    no_chunks: NDArray[Any]  # an empty array of the shape that `read_chunks` gives
    _index_cache: dict[tuple[str, str | None], int] = field(default_factory=dict)  # by code and unit

    def __call__(self, charts: Charts) -> Iterator[Sequence]:
        """Yield each span's sequence. The notes of many spans are read in one batch."""
        events = charts.events
        arrays = self._event_arrays(events)
        note_lengths = events["text_value"].str.len_bytes().fill_null(0).to_numpy() * arrays.is_note

        batch, characters = [], 0
        for span in spans(charts, self.lookback):
            batch.append(span)
            characters += note_lengths[span.events].sum()
            if characters > _CHARACTERS_PER_BATCH or len(batch) == _SPANS_PER_BATCH:
                yield from self._build(batch, events, arrays)
                batch, characters = [], 0
        if batch:
            yield from self._build(batch, events, arrays)

    def of_stay(self, events: pl.DataFrame, start: datetime) -> Sequence:
        """Return a sequence of all of these events, with no moments, for a stay that began at `start`."""
        no_moments = np.zeros(0, np.int64)
        start_microseconds = (start - _EPOCH) // timedelta(microseconds=1)
        span = Span(
            rows=no_moments, stops=no_moments, events=np.arange(events.height), start=start_microseconds, birth=None
        )
        return next(self._build([span], events, self._event_arrays(events)))

    @cached_property
    def _index_of_key(self) -> dict[str, int]:
        """Each signal's index in the vocabulary. Note types are numbered separately."""
        vocabulary = self.vocabulary
        return {
            signal.key: index
            for signals in (vocabulary.signals, vocabulary.note_types)
            for index, signal in enumerate(signals)
        }

    def _query_indices(self, events: pl.DataFrame) -> NDArray[np.int32]:
        """Return each event's index in the vocabulary, or -1."""
        index = SIGNAL.replace_strict(self._index_of_key, default=-1, return_dtype=pl.Int32)
        return events.select(index).to_series().to_numpy()

    def _cached_indices(self, events: pl.DataFrame) -> NDArray[np.int32]:
        """Return the same as `_query_indices`, from a cache where possible.

        A Polars query costs more to set up than a new result does to score.
        """
        keys = list(zip(events["code"].to_list(), events["unit"].to_list(), strict=True))
        # The code and the unit decide the signal only for a numeric result that has a time.
        is_cacheable = not events["numeric_value"].has_nulls() and not events["time"].has_nulls()
        if is_cacheable and all(key in self._index_cache for key in keys):
            return np.array([self._index_cache[key] for key in keys], np.int32)
        indices = self._query_indices(events)
        if is_cacheable:
            self._index_cache.update(
                (key, index) for key, index in zip(keys, indices.tolist(), strict=True) if index >= 0
            )
        return indices

    def _event_arrays(self, events: pl.DataFrame) -> "_EventArrays":
        """Look up every event's signal or note type, and scale its value."""
        is_small = events.height < _MIN_EVENTS_FOR_QUERY
        indices = self._cached_indices(events) if is_small else self._query_indices(events)
        is_note = (events["kind"] == "note").to_numpy()
        signals = np.where(is_note, np.int32(-1), indices)
        values, bins = self.vocabulary.scaled(signals, events["numeric_value"].to_numpy())
        return _EventArrays(
            known_at=events["known_at"].to_physical().to_numpy(),
            static=events["time"].is_null().to_numpy(),
            is_note=is_note & (self.read_chunks is not None),
            signals=signals,
            values=values,
            bins=bins,
            note_types=np.where(indices < 0, len(self.vocabulary.note_types), indices),
        )

    def _build(self, batch: list[Span], events: pl.DataFrame, arrays: "_EventArrays") -> Iterator[Sequence]:
        """Read all the notes of a batch of spans at once, then yield each span's sequence."""
        note_rows = [span.events[arrays.is_note[span.events]] for span in batch]
        rows = np.unique(np.concatenate(note_rows))
        chunks = self.read_chunks(events["text_value"][rows].to_list()) if self.read_chunks and len(rows) else []
        chunks_by_row = dict(zip(rows.tolist(), chunks, strict=True))
        for span, span_note_rows in zip(batch, note_rows, strict=True):
            yield self._sequence(span, arrays, span_note_rows, chunks_by_row)

    def _sequence(
        self, span: Span, arrays: "_EventArrays", note_rows: Integers, chunks_by_row: dict[int, NDArray[Any]]
    ) -> Sequence:
        """Give a position to each of a span's events and chunks."""
        event_rows = span.events[arrays.signals[span.events] >= 0]
        chunk_rows = np.repeat(note_rows, [len(chunks_by_row[row]) for row in note_rows])

        # An event that opens no position joins that of the event before it. Static facts come first, and so join 0.
        opens_position = ~arrays.static[event_rows]
        if self.pooling:
            known_at = arrays.known_at[event_rows]
            opens_position[1:] &= known_at[1:] != known_at[:-1]
        opening_rows = event_rows[opens_position]

        # The rule for ties: at one instant, events come before notes, and notes keep the chart's order.
        position_rows = np.concatenate([opening_rows, chunk_rows])
        order = np.argsort(arrays.known_at[position_rows], kind="stable")
        positions = np.empty(len(order), np.int32)
        positions[order] = np.arange(1, len(order) + 1)
        times = arrays.known_at[position_rows[order]]

        origin = span.start
        if origin is None and len(times):
            origin = times[0]
        sequence = Sequence(
            hours=np.concatenate([[_EMPTY_STATE_HOURS], (times - (origin or 0)) / HOUR]).astype(np.float32),
            signals=arrays.signals[event_rows],
            values=arrays.values[event_rows],
            bins=arrays.bins[event_rows],
            event_position=np.concatenate([[0], positions])[np.cumsum(opens_position)].astype(np.int32),
            event_row=event_rows.astype(np.int32),
            chunks=np.concatenate([self.no_chunks, *(chunks_by_row[row] for row in note_rows)]),
            chunk_type=arrays.note_types[chunk_rows],
            chunk_position=positions[len(opening_rows) :],
            chunk_row=chunk_rows.astype(np.int32),
            rows=span.rows,
            moment_position=np.searchsorted(opening_rows, span.stops) + np.searchsorted(chunk_rows, span.stops),
        )
        if AGE.key not in self.vocabulary.scales or span.birth is None or origin is None:
            return sequence
        # With no stay the age is that at the first event, so it must not show before that event does.
        age_position = 1 if span.start is None else 0
        return self._with_age(sequence, (origin - span.birth) / HOUR / _HOURS_PER_YEAR, age_position)

    def _with_age(self, sequence: Sequence, years: float, position: int) -> Sequence:
        """Insert the subject's age as an event at `position`. Age is the vocabulary's last signal."""
        value, magnitude_bin = self.vocabulary.scales[AGE.key](np.array([min(years, OLDEST_AGE)]))
        index = int(np.searchsorted(sequence.event_position, position))
        return replace(
            sequence,
            signals=np.insert(sequence.signals, index, len(self.vocabulary.signals) - 1),
            values=np.insert(sequence.values, index, value),
            bins=np.insert(sequence.bins, index, magnitude_bin),
            event_position=np.insert(sequence.event_position, index, position),
            event_row=np.insert(sequence.event_row, index, -1),
        )


@dataclass(frozen=True)
class _EventArrays:
    """The columns that sequences are built from, with one entry per event of the charts."""

    known_at: NDArray[np.int64]
    static: NDArray[np.bool_]
    is_note: NDArray[np.bool_]
    signals: NDArray[np.int32]  # -1 for a note, or for a signal that is not in the vocabulary
    values: NDArray[np.float32]
    bins: NDArray[np.int16]
    note_types: Integers
