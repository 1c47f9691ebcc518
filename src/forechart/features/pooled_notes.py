"""Features from notes: one vector a note type, a weighted mean of chunks in which later notes weigh more."""

from dataclasses import dataclass
from typing import Self

import numba
import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.features.history import Feature, stay_window
from forechart.features.signals import Signal, numbered, seen_events
from forechart.features.sweep import LONG_AGO
from forechart.notes.vectors import NoteVectors
from forechart.timeline import Charts, Timeline
from forechart.timeline.schema import IS_NOTE

OTHER_NOTES = "Other notes"
_MOST_TYPES = 8
_NOTES_AT_ONCE = 2000
_NOTES_FOR_PROJECTION = 5000


@dataclass(frozen=True)
class Notes:
    """A shard's notes, in the chart's order."""

    rows: NDArray[np.int64]
    types: NDArray[np.int64]
    times: NDArray[np.int64]
    chunks: NDArray[np.int64]
    sums: NDArray[np.float64]  # of each note's chunk vectors, projected


@dataclass(frozen=True)
class PooledNotes:
    types: list[Signal]  # any other type is pooled in one more vector
    projection: NDArray[np.float32]  # text width, dimensions
    centre: NDArray[np.float32]  # the average training note, projected
    lookback: str
    vectors: NoteVectors

    @classmethod
    def fit(
        cls,
        timeline: Timeline,
        moments: pl.DataFrame,
        types: list[Signal],
        dimensions: int | None,
        lookback: str,
        vectors: NoteVectors,
    ) -> Self:
        """Trees split on one column at a time, so a few principal components serve as well, at less cost."""
        width = vectors.encoder.width
        sample = pl.DataFrame(schema={"text_value": pl.String})
        for charts in timeline.charts(moments, IS_NOTE):
            texts = pl.concat([sample, seen_events(charts).select("text_value")]).unique()
            sample = texts.sort(pl.col("text_value").hash(0)).head(_NOTES_FOR_PROJECTION)
        notes = [note.vectors for note in vectors(sample["text_value"].to_list()) if len(note.vectors)]
        means = np.array([chunks.mean(0, dtype=float) for chunks in notes] or [np.zeros(width)])
        centre, projection = means.mean(0), np.eye(width)
        if dimensions is not None and dimensions < width:
            projection = np.linalg.eigh((means - centre).T @ (means - centre)).eigenvectors[:, ::-1][:, :dimensions]
        stored = np.ascontiguousarray(projection, np.float32)
        return cls(types[:_MOST_TYPES], stored, (centre @ stored).astype(np.float32), lookback, vectors)

    @property
    def names(self) -> list[str]:
        own = [
            signal.name if signal.name.lower().endswith(("note", "notes")) else f"{signal.name} notes"
            for signal in self.types
        ]
        return [*own, OTHER_NOTES]

    @property
    def features(self) -> list[Feature]:
        dimensions = range(1, self.projection.shape[1] + 1)
        return [
            Feature(f"{name}: text pattern {number}", "notes", name) for name in self.names for number in dimensions
        ]

    def encode(self, charts: Charts) -> Notes:
        notes = seen_events(charts).filter(IS_NOTE)
        projection = self.projection.astype(np.float64)
        sums, chunks = np.empty((notes.height, projection.shape[1])), np.empty(notes.height, np.int64)
        for first in range(0, notes.height, _NOTES_AT_ONCE):
            for at, note in enumerate(
                self.vectors(notes["text_value"][first : first + _NOTES_AT_ONCE].to_list()), first
            ):
                sums[at], chunks[at] = note.vectors.sum(0, dtype=np.float64) @ projection, len(note.vectors)
        types = numbered(notes, self.types).astype(np.int64)
        return Notes(
            notes["event"].to_numpy().astype(np.int64),
            np.where(types < 0, len(self.types), types),
            notes["time"].to_physical().to_numpy(writable=True),
            chunks,
            sums,
        )

    def reach(self, notes: Notes, moments: pl.DataFrame) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each moment's first and stop among the notes, and the time after which they count."""
        since = moments.select(stay_window(self.lookback).to_physical().fill_null(LONG_AGO)).to_series()
        return np.searchsorted(
            notes.rows, np.array(moments.select("first", "stop").to_numpy(), order="C")
        ), since.to_numpy(writable=True)

    def fill(
        self, notes: Notes, moments: pl.DataFrame, out: NDArray[np.float32], rows: NDArray[np.int64], first_column: int
    ) -> None:
        _pool(
            notes.types,
            notes.times,
            notes.chunks,
            notes.sums,
            *self.reach(notes, moments),
            len(self.names),
            out,
            rows,
            first_column,
        )


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _pool(
    types: NDArray[np.int64],
    times: NDArray[np.int64],
    chunks: NDArray[np.int64],
    sums: NDArray[np.float64],
    reach: NDArray[np.int64],
    since: NDArray[np.int64],
    type_count: int,
    out: NDArray[np.float32],
    rows: NDArray[np.int64],
    first_column: int,
) -> None:
    """The nth note of a type weighs n. A type with no note yet gives 0 / 0, which trees take as missing."""
    dimensions = sums.shape[1]
    totals, weights, ranks = np.zeros((type_count, dimensions)), np.zeros(type_count), np.zeros(type_count)
    note = 0
    for moment in range(len(since)):
        goes_on = moment > 0 and reach[moment, 0] == reach[moment - 1, 0] and since[moment] == since[moment - 1]
        if not goes_on or reach[moment, 1] < note:
            totals[:], weights[:], ranks[:], note = 0, 0, 0, reach[moment, 0]
        while note < reach[moment, 1]:
            if times[note] > since[moment]:
                own = types[note]
                ranks[own] += 1
                weights[own] += ranks[own] * chunks[note]
                for dimension in range(dimensions):
                    totals[own, dimension] += ranks[own] * sums[note, dimension]
            note += 1
        for own in range(type_count):
            for dimension in range(dimensions):
                out[rows[moment], first_column + own * dimensions + dimension] = totals[own, dimension] / weights[own]
