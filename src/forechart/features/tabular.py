"""HAIM's fusion: every modality's features, side by side."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.cluster import current_client, streamed
from forechart.features.history import Feature, History
from forechart.features.pooled_notes import PooledNotes
from forechart.features.signals import IS_NOTE, OLDEST_AGE, elapsed_hours
from forechart.timeline import Charts, Timeline
from forechart.timeline.schema import years_between

Matrix = NDArray[np.float32]
Clock = Literal["in_stay", "in_record", "age", "date"]

_CLOCKS = {
    "in_stay": Feature("Hours since the stay began", "events", "Time in care"),
    "in_record": Feature("Hours since the record began", "events", "Time in care"),
    "age": Feature("Age", "demographics", "Age"),
    "date": Feature("Date", "events", "Date"),
}
_CELLS_PER_BLOCK = 2**24
_MOMENTS_PER_THREAD = 1000


@dataclass(frozen=True)
class TabularFeatures:
    history: History
    clocks: list[Clock]
    notes: PooledNotes | None

    @cached_property
    def columns(self) -> list[Feature]:
        return [
            *self.history.features,
            *(_CLOCKS[clock] for clock in self.clocks),
            *(self.notes.features if self.notes else ()),
        ]

    @property
    def reads(self) -> pl.Expr:
        codes = pl.col("code").is_in([signal.code for signal in self.history.signals])
        return codes | IS_NOTE if self.notes else codes

    def blocks(self, charts: Charts) -> Iterator[tuple[pl.DataFrame, Matrix]]:
        """Runs of a shard's moments, each with its features."""
        fill, size = self._filler(charts), max(1, _CELLS_PER_BLOCK // max(1, len(self.columns)))
        for first in range(0, charts.moments.height, size):
            moments = charts.moments[first : first + size]
            matrix = np.empty((moments.height, len(self.columns)), np.float32)
            fill(first, matrix, np.arange(moments.height))
            yield moments, matrix

    def matrix(self, timeline: Timeline, moments: pl.DataFrame) -> Matrix:
        whole = np.empty((moments.height, len(self.columns)), np.float32)
        if current_client():
            for some, block in streamed(
                lambda piece: self.blocks(piece.charts(self.reads)), timeline.shard_tasks(moments)
            ):
                whole[some["row"].to_numpy()] = block
        else:
            for charts in timeline.charts(moments, self.reads):
                self._filler(charts)(0, whole, charts.moments["row"].to_numpy().astype(np.int64))
        return whole

    def _filler(self, charts: Charts) -> Callable[[int, Matrix, NDArray[np.int64]], None]:
        """A function that writes the moments from a first one onward into some rows of a matrix."""
        series = self.history.series(charts)
        notes = self.notes.encode(charts) if self.notes else None
        clocks = self._clocks(charts) if self.clocks else np.empty((charts.moments.height, 0))
        after_history = len(self.history.features)
        after_clocks = after_history + len(self.clocks)

        def fill(first: int, out: Matrix, rows: NDArray[np.int64]) -> None:
            def fill_part(part: NDArray[np.int64]) -> None:
                moments = charts.moments.slice(first + int(part[0]), len(part))
                self.history.fill(series, moments, out, rows[part])
                if self.notes and notes:
                    self.notes.fill(notes, moments, out, rows[part], after_clocks)

            parts = np.array_split(
                np.arange(len(rows)), min(pl.thread_pool_size(), 1 + len(rows) // _MOMENTS_PER_THREAD)
            )
            with ThreadPoolExecutor(len(parts)) as threads:
                list(threads.map(fill_part, parts))
            out[rows, after_history:after_clocks] = clocks[first : first + len(rows)]

        return fill

    def _clocks(self, charts: Charts) -> NDArray[np.float64]:
        now = pl.col("prediction_time")
        own = charts.moments.select(
            age=years_between(pl.col("birth_date"), now).clip(0, OLDEST_AGE), date=now.dt.epoch("d")
        )
        return own.hstack(elapsed_hours(charts)).select(pl.col(self.clocks).cast(pl.Float64)).to_numpy()
