"""Features from notes: one vector per note type, a weighted mean of chunks in which later notes weigh more."""

from dataclasses import dataclass
from typing import Self

import numba
import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.features.history import Feature, stay_window
from forechart.features.signals import Signal, seen_events, signal_indices
from forechart.features.sweep import LONG_AGO
from forechart.notes.vectors import NoteVectors
from forechart.timeline import Charts, Timeline
from forechart.timeline.schema import IS_NOTE

OTHER_NOTES = "Other notes"
_MAX_NOTE_TYPES = 8
_NOTES_PER_BATCH = 2000
_MAX_NOTES_FOR_PCA = 5000


@dataclass(frozen=True)
class Notes:
    """A shard's encoded notes, in the chart's order. Each array has one entry per note."""

    rows: NDArray[np.int64]  # in `Charts.events`
    types: NDArray[np.int64]  # an index into `PooledNotes.names`
    times: NDArray[np.int64]
    chunk_counts: NDArray[np.int64]
    sums: NDArray[np.float64]  # the sum of the note's chunk vectors, projected


@dataclass(frozen=True)
class PooledNotes:
    """Turns the notes that a moment may see into one vector per note type."""

    types: list[Signal]  # any other type is pooled in one more vector
    projection: NDArray[np.float32]  # [encoder width, dimensions]: the PCA components, or the identity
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
        """Fit PCA to a sample of the training notes. With `dimensions` None, vectors are kept whole.

        Trees split on one column at a time, so a few principal components serve as well, at less cost.
        """
        width = vectors.encoder.width
        notes = [note for note in vectors(_sample_texts(timeline, moments)) if len(note.vectors)]
        note_means = np.array([note.vectors.mean(0, dtype=float) for note in notes] or [np.zeros(width)])
        centre = note_means.mean(0)
        if dimensions is not None and dimensions < width:
            components = _principal_components(note_means, centre, dimensions)
        else:
            components = np.eye(width)
        projection = np.ascontiguousarray(components, np.float32)
        return cls(types[:_MAX_NOTE_TYPES], projection, (centre @ projection).astype(np.float32), lookback, vectors)

    @property
    def names(self) -> list[str]:
        """The name of each pooled vector, such as "Nursing notes"."""
        names = [
            signal.name if signal.name.lower().endswith(("note", "notes")) else f"{signal.name} notes"
            for signal in self.types
        ]
        return [*names, OTHER_NOTES]

    @property
    def features(self) -> list[Feature]:
        dimensions = range(1, self.projection.shape[1] + 1)
        return [
            Feature(f"{name}: text pattern {number}", "notes", name) for name in self.names for number in dimensions
        ]

    def encode(self, charts: Charts) -> Notes:
        """Encode and project every note that some moment may see."""
        notes = seen_events(charts).filter(IS_NOTE)
        projection = self.projection.astype(np.float64)
        sums = np.empty((notes.height, projection.shape[1]))
        chunk_counts = np.empty(notes.height, np.int64)
        for first in range(0, notes.height, _NOTES_PER_BATCH):
            texts = notes["text_value"][first : first + _NOTES_PER_BATCH].to_list()
            for index, note in enumerate(self.vectors(texts), first):
                sums[index] = note.vectors.sum(0, dtype=np.float64) @ projection
                chunk_counts[index] = len(note.vectors)
        types = signal_indices(notes, self.types).astype(np.int64)
        return Notes(
            rows=notes["event"].to_numpy().astype(np.int64),
            types=np.where(types < 0, len(self.types), types),
            times=notes["time"].to_physical().to_numpy(writable=True),
            chunk_counts=chunk_counts,
            sums=sums,
        )

    def visible_ranges(self, notes: Notes, moments: pl.DataFrame) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the range of `notes` that each moment may see, and the time after which a note is pooled."""
        event_ranges = np.array(moments.select("first", "stop").to_numpy(), order="C")
        since = moments.select(stay_window(self.lookback).to_physical().fill_null(LONG_AGO)).to_series()
        return np.searchsorted(notes.rows, event_ranges), since.to_numpy(writable=True)

    def fill(
        self, notes: Notes, moments: pl.DataFrame, out: NDArray[np.float32], rows: NDArray[np.int64], first_column: int
    ) -> None:
        """Write the moments' pooled vectors into these `rows` of `out`, from `first_column` onward."""
        _pool(
            notes.types,
            notes.times,
            notes.chunk_counts,
            notes.sums,
            *self.visible_ranges(notes, moments),
            np.zeros((len(self.names), notes.sums.shape[1])),
            np.zeros(len(self.names)),
            np.zeros(len(self.names)),
            out,
            rows,
            first_column,
        )


def _sample_texts(timeline: Timeline, moments: pl.DataFrame) -> list[str]:
    """Return a sample of the distinct notes that the moments may see. A hash picks them, whatever the sharding."""
    sample = pl.DataFrame(schema={"text_value": pl.String})
    for charts in timeline.charts(moments, IS_NOTE):
        texts = pl.concat([sample, seen_events(charts).select("text_value")]).unique()
        sample = texts.sort(pl.col("text_value").hash(0)).head(_MAX_NOTES_FOR_PCA)
    return sample["text_value"].to_list()


def _principal_components(rows: NDArray[np.float64], centre: NDArray[np.float64], count: int) -> NDArray[np.float64]:
    """Return the leading principal components of the rows, one per column."""
    scatter = (rows - centre).T @ (rows - centre)
    ascending = np.linalg.eigh(scatter).eigenvectors
    return ascending[:, ::-1][:, :count]


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _pool(
    types: NDArray[np.int64],
    times: NDArray[np.int64],
    chunk_counts: NDArray[np.int64],
    sums: NDArray[np.float64],
    ranges: NDArray[np.int64],
    since: NDArray[np.int64],
    totals: NDArray[np.float64],  # this and the next two are working memory, with a row per note type
    weights: NDArray[np.float64],
    ranks: NDArray[np.float64],
    out: NDArray[np.float32],
    rows: NDArray[np.int64],
    first_column: int,
) -> None:
    """Write each moment's weighted mean of chunk vectors per note type. The nth note of a type has weight n.

    A type with no note yet gives 0 / 0, which trees take as missing.
    """
    type_count, dimensions = totals.shape
    note = 0
    for moment in range(len(since)):
        first, stop = ranges[moment, 0], ranges[moment, 1]
        # The running totals carry over if this moment sees all that the one before it saw.
        has_same_start = moment > 0 and first == ranges[moment - 1, 0] and since[moment] == since[moment - 1]
        if not has_same_start or stop < note:
            for note_type in range(type_count):  # slices would be slow to compile
                weights[note_type] = ranks[note_type] = 0
                for dimension in range(dimensions):
                    totals[note_type, dimension] = 0
            note = first
        while note < stop:
            if times[note] > since[moment]:
                note_type = types[note]
                ranks[note_type] += 1
                weights[note_type] += ranks[note_type] * chunk_counts[note]
                for dimension in range(dimensions):
                    totals[note_type, dimension] += ranks[note_type] * sums[note, dimension]
            note += 1
        for note_type in range(type_count):
            for dimension in range(dimensions):
                column = first_column + note_type * dimensions + dimension
                out[rows[moment], column] = totals[note_type, dimension] / weights[note_type]
