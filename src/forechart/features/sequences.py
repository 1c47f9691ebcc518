"""A span as the network takes it: positions in time order, each pooled events or one chunk of a note."""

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

_CHARACTERS_AT_ONCE = 4_000_000
_SPANS_AT_ONCE = 2000
_FEW_EVENTS = 100
_HOURS_PER_YEAR = 365.25 * 24


@dataclass(frozen=True)
class Sequence:
    """Position 0 is the learned empty state, pooled with any static facts. Every moment sees it."""

    hours: NDArray[np.float32]  # by position: since admission, or since the first event
    signals: Integers  # by event
    values: NDArray[np.float32]
    bins: Integers
    event_position: Integers
    event_row: Integers  # in the chart; -1 for age
    chunks: NDArray[Any]  # by chunk
    chunk_type: Integers
    chunk_position: Integers
    chunk_row: Integers
    rows: Integers  # by moment
    moment_position: Integers

    def keeping(self, events: NDArray[np.bool_], chunks: NDArray[np.bool_]) -> Self:
        """The sequence that there would have been without the other events and chunks."""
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
        return self.keeping(events, chunks)


@dataclass(frozen=True)
class Sequencer:
    vocabulary: Vocabulary
    lookback: timedelta
    pooling: bool
    read_chunks: ReadChunks | None
    no_chunks: NDArray[Any]  # an empty array of the shape that `read_chunks` gives
    _met: dict[tuple[str, str | None], int] = field(default_factory=dict)

    def __call__(self, charts: Charts) -> Iterator[Sequence]:
        events = charts.events
        columns = self._columns(events)
        lengths = events["text_value"].str.len_bytes().fill_null(0).to_numpy() * columns.is_note

        group, characters = [], 0
        for span in spans(charts, self.lookback):
            group.append(span)
            characters += lengths[span.events].sum()
            if characters > _CHARACTERS_AT_ONCE or len(group) == _SPANS_AT_ONCE:
                yield from self._build(group, events, columns)
                group, characters = [], 0
        if group:
            yield from self._build(group, events, columns)

    def of_stay(self, events: pl.DataFrame, start: datetime) -> Sequence:
        """All of these events, with no moment."""
        origin = (start - datetime(1970, 1, 1)) // timedelta(microseconds=1)
        none = np.zeros(0, np.int64)
        return next(
            self._build([Span(none, none, np.arange(events.height), origin, None)], events, self._columns(events))
        )

    @cached_property
    def _numbers(self) -> dict[str, int]:
        vocabulary = self.vocabulary
        return {
            signal.key: at
            for signals in (vocabulary.signals, vocabulary.note_types)
            for at, signal in enumerate(signals)
        }

    def _many_numbers(self, events: pl.DataFrame) -> NDArray[np.int32]:
        return (
            events.select(SIGNAL.replace_strict(self._numbers, default=-1, return_dtype=pl.Int32))
            .to_series()
            .to_numpy()
        )

    def _few_numbers(self, events: pl.DataFrame) -> NDArray[np.int32]:
        """A query costs more to set up than a new result does to score, so each spelling's answer is kept."""
        keys = list(zip(events["code"].to_list(), events["unit"].to_list(), strict=True))
        is_plain = not events["numeric_value"].has_nulls() and not events["time"].has_nulls()
        if is_plain and all(key in self._met for key in keys):
            return np.array([self._met[key] for key in keys], np.int32)
        numbers = self._many_numbers(events)
        if is_plain:
            self._met.update((key, number) for key, number in zip(keys, numbers.tolist(), strict=True) if number >= 0)
        return numbers

    def _columns(self, events: pl.DataFrame) -> "_Columns":
        numbers = self._few_numbers(events) if events.height < _FEW_EVENTS else self._many_numbers(events)
        is_note = (events["kind"] == "note").to_numpy()
        signals = np.where(is_note, np.int32(-1), numbers)
        return _Columns(
            events["known_at"].to_physical().to_numpy(),
            events["time"].is_null().to_numpy(),
            is_note & (self.read_chunks is not None),
            signals,
            *self.vocabulary.scaled(signals, events["numeric_value"].to_numpy()),
            np.where(numbers < 0, len(self.vocabulary.note_types), numbers),
        )

    def _build(self, group: list[Span], events: pl.DataFrame, columns: "_Columns") -> Iterator[Sequence]:
        note_rows = [span.events[columns.is_note[span.events]] for span in group]
        rows = np.unique(np.concatenate(note_rows))
        chunks = self.read_chunks(events["text_value"][rows].to_list()) if self.read_chunks and len(rows) else []
        notes = dict(zip(rows.tolist(), chunks, strict=True))
        for span, own in zip(group, note_rows, strict=True):
            yield self._sequence(span, columns, own, notes)

    def _sequence(self, span: Span, chart: "_Columns", note_rows: Integers, notes: dict[int, NDArray[Any]]) -> Sequence:
        event_rows = span.events[chart.signals[span.events] >= 0]
        chunk_rows = np.repeat(note_rows, [len(notes[row]) for row in note_rows])
        known_at, static = chart.known_at[event_rows], chart.static[event_rows]

        opens_position = ~static
        if self.pooling:
            opens_position[1:] &= known_at[1:] != known_at[:-1]
        pooled_rows = event_rows[opens_position]
        # The rule for ties: at one instant, events come before notes, and notes keep the chart's order.
        position_rows = np.concatenate([pooled_rows, chunk_rows])
        order = np.argsort(chart.known_at[position_rows], kind="stable")
        position_of = np.empty(len(order), np.int32)
        position_of[order] = np.arange(1, len(order) + 1)
        times = chart.known_at[position_rows[order]]
        origin = span.start if span.start is not None else times[0] if len(times) else 0

        sequence = Sequence(
            hours=np.concatenate([[-1], (times - origin) / HOUR]).astype(np.float32),
            signals=chart.signals[event_rows],
            values=chart.values[event_rows],
            bins=chart.bins[event_rows],
            event_position=np.concatenate([[0], position_of])[np.cumsum(opens_position)].astype(np.int32),
            event_row=event_rows.astype(np.int32),
            chunks=np.concatenate([self.no_chunks, *(notes[row] for row in note_rows)]),
            chunk_type=chart.note_types[chunk_rows],
            chunk_position=position_of[len(pooled_rows) :],
            chunk_row=chunk_rows.astype(np.int32),
            rows=span.rows,
            moment_position=np.searchsorted(pooled_rows, span.stops) + np.searchsorted(chunk_rows, span.stops),
        )
        if AGE.key in self.vocabulary.scales and span.birth is not None and (span.start is not None or len(times)):
            # With no stay the age is that at the first event, so it must not show before that event does.
            return self._with_age(sequence, (origin - span.birth) / HOUR / _HOURS_PER_YEAR, int(span.start is None))
        return sequence

    def _with_age(self, sequence: Sequence, years: float, position: int) -> Sequence:
        value, magnitude = self.vocabulary.scales[AGE.key](np.array([min(years, OLDEST_AGE)]))
        at = int(np.searchsorted(sequence.event_position, position))
        return replace(
            sequence,
            signals=np.insert(sequence.signals, at, len(self.vocabulary.signals) - 1),
            values=np.insert(sequence.values, at, value),
            bins=np.insert(sequence.bins, at, magnitude),
            event_position=np.insert(sequence.event_position, at, position),
            event_row=np.insert(sequence.event_row, at, -1),
        )


@dataclass(frozen=True)
class _Columns:
    known_at: NDArray[np.int64]
    static: NDArray[np.bool_]
    is_note: NDArray[np.bool_]
    signals: NDArray[np.int32]
    values: NDArray[np.float32]
    bins: NDArray[np.int16]
    note_types: Integers
