"""Which of a chart's events a model reads, and whether each moment has any of them."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.features.signals import kinds_read
from forechart.features.spans import spans
from forechart.study.models import ModelSettings
from forechart.study.section import duration
from forechart.timeline import Charts
from forechart.timeline.schema import IS_NOTE

_IS_DEMOGRAPHIC = pl.col("kind") == "demographic"
_IS_OF_INPUT = {"events": ~IS_NOTE & ~_IS_DEMOGRAPHIC, "notes": IS_NOTE, "demographics": _IS_DEMOGRAPHIC}
_WHOLE_HISTORY = timedelta(days=365 * 10_000)


@dataclass(frozen=True)
class Reach:
    """The events that a model reads, and how far before a stay it looks for them."""

    reads: pl.Expr
    lookback: str
    as_sequence: bool  # if so it reads a stay's span; if not, all earlier events, and the notes within the lookback

    @classmethod
    def of(cls, settings: ModelSettings) -> Self:
        return cls(kinds_read(settings), settings.lookback, settings.reads_sequences)

    def finds(self, charts: Charts, name: str) -> NDArray[np.uint32]:
        """Return the `row` of each moment that has any of the input `name`.

        A stay's own start and end do not count as events, since every moment of a stay has those.
        """
        events, lookback = charts.events, duration(self.lookback)
        is_read = events.with_columns(is_read=self.reads & _IS_OF_INPUT[name])["is_read"].fill_null(False).to_numpy()
        is_visit = (events["kind"] == "visit").to_numpy()
        times = events["time"].to_physical().fill_null(0).to_numpy()
        found = [np.zeros(0, np.uint32)]
        for span in spans(charts, lookback if self.as_sequence else _WHOLE_HISTORY):
            rows = span.events[is_read[span.events]]
            if span.start is not None:
                rows = rows[~is_visit[rows] | (times[rows] < span.start)]
                if name == "notes" and not self.as_sequence:
                    rows = rows[times[rows] >= span.start - lookback // timedelta(microseconds=1)]
            if len(rows):
                found.append(span.rows[span.stops > rows[0]])
        if name == "demographics":
            found.append(charts.moments.drop_nulls("birth_date")["row"].to_numpy())
        return np.unique(np.concatenate(found)).astype(np.uint32)
