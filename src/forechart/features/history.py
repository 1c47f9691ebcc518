"""Features from events: which statistics of which signals, over which windows."""

import math
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import BaseModel

from forechart.features.signals import Signal, SignalStats, numbered
from forechart.features.sweep import LONG_AGO, STATISTICS, sweep
from forechart.study.models import TabularSettings
from forechart.study.section import duration
from forechart.timeline import Charts

THIS_STAY = "stay"
_LADDER = ("1h", "3h", "6h", "12h", "1d", "3d", "7d", "30d", "90d", "1y", "3y")
_ALWAYS_KEPT = ("visit", "group", "site", "area", "demographic")
_MOST_MEASURED = 100
_MOST_CODES_PER_KIND = 500
_ONLY_OVERALL = ("first", "latest", "hours since latest")


@dataclass(frozen=True)
class Feature:
    name: str
    modality: str
    source: str  # the signal or note type that it describes


class History(BaseModel, frozen=True):
    signals: list[Signal]
    windows: list[str]
    lookback: str
    statistics: tuple[str, ...] = tuple(name for name in STATISTICS if name != "sum")

    @classmethod
    def fit(cls, settings: TabularSettings, survey: SignalStats) -> Self:
        signals, taken = [], Counter[tuple[str, bool]]()
        # The end of a short visit says no more than its start.
        for signal in (s for s in survey.signals if s.code not in ("VISIT_END/emergency", "VISIT_END/outpatient")):
            share = math.ceil(settings.top_share * survey.distinct[signal.kind])
            limit = _MOST_MEASURED if signal.numeric else max(settings.min_codes, min(share, _MOST_CODES_PER_KIND))
            taken[signal.kind, signal.numeric] += 1
            if signal.kind in _ALWAYS_KEPT or (signal.kind != "note" and taken[signal.kind, signal.numeric] <= limit):
                signals.append(signal)
        windows = _suitable_windows(survey) if settings.windows is None else list(settings.windows)
        return cls(signals=signals, windows=windows, lookback=settings.lookback)

    @cached_property
    def _plan(self) -> list[tuple[int, int, str]]:
        """The signal, window and statistic of each column."""
        plan = []
        for number, signal in enumerate(self.signals):
            if signal.static or signal.kind in ("area", "demographic"):
                plan.append((number, 0, "latest" if signal.numeric else "count"))
                continue
            wanted = [s for s in self.statistics if signal.numeric or s in ("count", "hours since latest")]
            for window in range(1 + len(self.windows)):
                plan += [(number, window, s) for s in wanted if window == 0 or s not in _ONLY_OVERALL]
        return plan

    @cached_property
    def features(self) -> list[Feature]:
        spans = [
            "",
            *(", this stay" if window == THIS_STAY else f", last {window}" for window in self.windows),
        ]
        features = []
        for number, window, statistic in self._plan:
            signal = self.signals[number]
            is_fact = signal.static or signal.kind in ("area", "demographic")
            name = signal.name if is_fact else f"{signal.name}: {statistic}{spans[window]}"
            features.append(Feature(name, "demographics" if signal.kind == "demographic" else "events", signal.name))
        return features

    @cached_property
    def _layout(self) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float32]]:
        """Where each signal's windows start; and each column's statistic, and its value for an empty window."""
        edges = len(self.windows) + 2
        places = [signal * edges + window for signal, window, _ in self._plan]
        statistics = np.array([STATISTICS.index(statistic) for *_, statistic in self._plan], np.int64)
        starts = np.searchsorted(places, np.arange(len(self.signals) * edges)).reshape(-1, edges)
        return starts, statistics, np.where(statistics == STATISTICS.index("count"), 0, np.nan).astype(np.float32)

    def series(self, charts: Charts) -> "Series":
        signals = numbered(charts.events, self.signals)
        rows = np.flatnonzero(signals >= 0)
        keys = charts.events["chart"].to_numpy()[rows].astype(np.int64) * max(1, len(self.signals)) + signals[rows]
        times = charts.events["time"].to_physical().fill_null(LONG_AGO).to_numpy()[rows]
        # One sort of distinct integers is far quicker than a stable sort, or one by two columns.
        bits = len(keys).bit_length()
        order = np.sort(keys << bits | np.arange(len(keys))) & (1 << bits) - 1
        if ((np.diff(times[order]) < 0) & (np.diff(keys[order]) == 0)).any():  # some result overtook another
            order = np.lexsort((times, keys))
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        chart, signal = np.divmod(keys[order][starts], max(1, len(self.signals)))
        values = charts.events["numeric_value"].fill_null(0).to_numpy()[rows[order]].astype(np.float64)
        return Series(np.append(starts, len(order)), chart, signal, times[order], values, rows[order])

    def fill(self, series: "Series", moments: pl.DataFrame, out: NDArray[np.float32], rows: NDArray[np.int64]) -> None:
        """Write the features of a run of a shard's moments into the first columns of those rows of `out`."""
        now, charts = pl.col("prediction_time"), moments["chart"].to_numpy().astype(np.int64)
        starts = [stay_window(self.lookback) if w == THIS_STAY else now - duration(w) for w in self.windows]
        since = moments.select(
            start.to_physical().fill_null(LONG_AGO).alias(str(n)) for n, start in enumerate([now, *starts])
        )
        sweep(
            np.searchsorted(series.chart, np.stack([charts, charts + 1], axis=1)),
            series.starts,
            series.signal,
            series.times,
            series.values,
            series.rows,
            moments["stop"].to_numpy().astype(np.int64),
            np.array(since.to_numpy(), order="C"),
            *self._layout,
            out,
            rows,
        )


@dataclass(frozen=True)
class Series:
    """A shard's events, regrouped by chart and signal."""

    starts: NDArray[np.int64]
    chart: NDArray[np.int64]
    signal: NDArray[np.int64]
    times: NDArray[np.int64]
    values: NDArray[np.float64]
    rows: NDArray[np.int64]


def stay_window(lookback: str) -> pl.Expr:
    """The last instant before a moment's stay and its lookback."""
    return pl.col("stay_start") - duration(lookback) - timedelta(microseconds=1)


def _suitable_windows(survey: SignalStats) -> list[str]:
    """A half and an eighth of a typical record; or, where records reach back before stays, the stay and a quarter."""
    if not survey.records.height:
        return []
    typical = survey.records.select(
        pl.coalesce("in_stay", "in_record").quantile(0.75).alias("hours"),
        (pl.col("in_record") > pl.col("in_stay") + 48).mean().fill_null(0).alias("reach_back"),
    ).row(0, named=True)

    def nearest(share: float) -> str:
        hours = max((typical["hours"] or 0) * share, 1)
        return min(_LADDER, key=lambda window: abs(math.log(duration(window) / timedelta(hours=hours))))

    return list(
        dict.fromkeys([THIS_STAY, nearest(1 / 4)] if typical["reach_back"] > 0.05 else [nearest(1 / 2), nearest(1 / 8)])
    )
