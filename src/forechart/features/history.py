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

from forechart.features.signals import Signal, SignalStats, signal_indices
from forechart.features.sweep import LONG_AGO, STATISTICS, new_scratch, sweep
from forechart.study.models import TabularSettings
from forechart.study.section import duration
from forechart.timeline import Charts
from forechart.timeline.schema import INSTANT

THIS_STAY = "stay"
PLAIN_FACT = "present"  # the statistic of a signal that a chart either has or lacks
_WINDOW_CHOICES = ("1h", "3h", "6h", "12h", "1d", "3d", "7d", "30d", "90d", "1y", "3y")
_KINDS_ALWAYS_KEPT = ("visit", "group", "site", "area", "demographic")
_MAX_NUMERIC_SIGNALS_PER_KIND = 100
_MAX_CODES_PER_KIND = 500
_WHOLE_HISTORY_STATISTICS = ("first", "latest", "hours since latest")  # these are not computed per window
_NON_NUMERIC_STATISTICS = ("count", "hours since latest")
_WHOLE_HISTORY = 0  # the index of the window that has no start
# The end of a short visit says no more than its start.
_REDUNDANT_CODES = ("VISIT_END/emergency", "VISIT_END/outpatient")

# For choosing windows. A record has prior history if it began this long before the moment's stay.
_PRIOR_HISTORY_HOURS = 48
_MIN_FRACTION_WITH_PRIOR_HISTORY = 0.05
_TYPICAL_LENGTH_QUANTILE = 0.75


@dataclass(frozen=True)
class Feature:
    """One column of the feature matrix."""

    name: str
    modality: str
    source: str  # the signal or note type that it describes
    statistic: str = ""  # or the name of a clock
    window: str | None = None
    kind: str = ""  # of the signal
    signal: str = ""  # its key, since two signals may share a name


class History(BaseModel, frozen=True):
    """The signals, windows and statistics that summarise a chart's events, one column per combination."""

    signals: list[Signal]
    windows: list[str]
    lookback: str
    statistics: tuple[str, ...] = tuple(name for name in STATISTICS if name != "sum")

    @classmethod
    def fit(cls, settings: TabularSettings, stats: SignalStats) -> Self:
        """Choose the commonest signals of each kind, and the windows unless the settings give them."""
        windows = _suitable_windows(stats) if settings.windows is None else list(settings.windows)
        return cls(signals=_commonest_signals(settings, stats), windows=windows, lookback=settings.lookback)

    @cached_property
    def _column_plan(self) -> list[tuple[int, int, str]]:
        """The signal's index, the window's index and the statistic of each column."""
        plan = []
        for index, signal in enumerate(self.signals):
            if _has_one_column(signal):
                plan.append((index, _WHOLE_HISTORY, "latest" if signal.numeric else "count"))
                continue
            statistics = [name for name in self.statistics if signal.numeric or name in _NON_NUMERIC_STATISTICS]
            plan += [(index, _WHOLE_HISTORY, name) for name in statistics]
            for window in range(1, 1 + len(self.windows)):
                plan += [(index, window, name) for name in statistics if name not in _WHOLE_HISTORY_STATISTICS]
        return plan

    @cached_property
    def features(self) -> list[Feature]:
        """The columns, with names such as "Sodium: mean, last 3d"."""
        suffixes = ["", *(", this stay" if window == THIS_STAY else f", last {window}" for window in self.windows)]
        features = []
        for index, window, statistic in self._column_plan:
            signal = self.signals[index]
            name = signal.name if _has_one_column(signal) else f"{signal.name}: {statistic}{suffixes[window]}"
            modality = "demographics" if signal.kind == "demographic" else "events"
            shown = PLAIN_FACT if _has_one_column(signal) and not signal.numeric else statistic
            window_name = [None, *self.windows][window]
            features.append(Feature(name, modality, signal.name, shown, window_name, signal.kind, signal.key))
        return features

    @cached_property
    def _layout(self) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float32], NDArray[np.int64]]:
        """The column plan as arrays for `sweep`.

        They hold the first column of each signal and window, the statistic of each column, the value that each
        column has when its window is empty, and each signal's column for the hours since its latest event.
        """
        edges_per_signal = len(self.windows) + 2  # the whole history, each window, and the end of the last
        column_keys = [signal * edges_per_signal + window for signal, window, _ in self._column_plan]
        first_columns = np.searchsorted(column_keys, np.arange(len(self.signals) * edges_per_signal))
        statistics = np.array([STATISTICS.index(statistic) for *_, statistic in self._column_plan], np.int64)
        empty_values = np.where(statistics == STATISTICS.index("count"), 0, np.nan).astype(np.float32)
        since_latest = np.full(len(self.signals), -1)
        for column, (signal, _, statistic) in enumerate(self._column_plan):
            if statistic == "hours since latest":
                since_latest[signal] = column
        return first_columns.reshape(-1, edges_per_signal), statistics, empty_values, since_latest

    def series(self, charts: Charts) -> "Series":
        """Group the events of the chosen signals by chart and signal, each group in time order."""
        signals = signal_indices(charts.events, self.signals)
        rows = np.flatnonzero(signals >= 0)
        signal_count = max(1, len(self.signals))
        keys = charts.events["chart"].to_numpy()[rows].astype(np.int64) * signal_count + signals[rows]
        times = charts.events["time"].to_physical().fill_null(LONG_AGO).to_numpy()[rows]

        # Events come in the order in which they became known. That is their time order, unless one overtook another.
        order = _stable_argsort(keys)
        is_out_of_order = (np.diff(times[order]) < 0) & (np.diff(keys[order]) == 0)
        if is_out_of_order.any():
            order = np.lexsort((times, keys))

        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        chart, signal = np.divmod(keys[order][starts], signal_count)
        values = charts.events["numeric_value"].fill_null(0).to_numpy()[rows[order]].astype(np.float64)
        return Series(np.append(starts, len(order)), chart, signal, times[order], values, rows[order])

    def fill(self, series: "Series", moments: pl.DataFrame, out: NDArray[np.float32], rows: NDArray[np.int64]) -> None:
        """Write the features of consecutive moments of a shard into the first columns of these `rows` of `out`."""
        charts = moments["chart"].to_numpy().astype(np.int64)
        series_ranges = np.searchsorted(series.chart, np.stack([charts, charts + 1], axis=1))
        sweep(
            series_ranges,
            series.starts,
            series.signal,
            series.times,
            series.values,
            series.rows,
            moments["stop"].to_numpy().astype(np.int64),
            self._window_times(moments),
            *self._layout,
            out,
            rows,
            new_scratch(len(self.signals), len(self._column_plan)),
        )

    def _window_times(self, moments: pl.DataFrame) -> NDArray[np.int64]:
        """Return one row per moment, in microseconds: its own time, then the time after which each window starts."""
        now = pl.col("prediction_time")
        times = [now]
        for window in self.windows:
            times.append(stay_window(self.lookback) if window == THIS_STAY else now - duration(window))
        columns = [time.to_physical().fill_null(LONG_AGO).alias(str(index)) for index, time in enumerate(times)]
        return np.array(moments.select(columns).to_numpy(), order="C")


@dataclass(frozen=True)
class Series:
    """A shard's events, grouped into one series per chart and signal."""

    # Per series:
    starts: NDArray[np.int64]  # the index of its first event; one more entry closes the last series
    chart: NDArray[np.int64]
    signal: NDArray[np.int64]
    # Per event:
    times: NDArray[np.int64]
    values: NDArray[np.float64]
    rows: NDArray[np.int64]  # in `Charts.events`


def stay_window(lookback: str) -> pl.Expr:
    """Return the last instant before the window that covers a moment's stay and its lookback."""
    return pl.col("stay_start") - duration(lookback) - INSTANT


def _has_one_column(signal: Signal) -> bool:
    """Return whether a signal is a plain fact, which needs no statistics over windows."""
    return signal.static or signal.kind in ("area", "demographic")


def _stable_argsort(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the indices that sort non-negative keys, with ties in their original order.

    Each index is packed into the low bits of its key, as one sort of distinct integers is far quicker than a stable
    sort, or one by two columns.
    """
    index_bits = len(keys).bit_length()
    packed = (keys << index_bits) | np.arange(len(keys))
    return np.sort(packed) & ((1 << index_bits) - 1)


def _commonest_signals(settings: TabularSettings, stats: SignalStats) -> list[Signal]:
    """Return the commonest signals of each kind but notes. Numeric and other signals have separate limits."""
    chosen = []
    ranks = Counter[tuple[str, bool]]()
    for signal in stats.signals:
        if signal.kind == "note" or signal.code in _REDUNDANT_CODES:
            continue
        if signal.numeric:
            limit = _MAX_NUMERIC_SIGNALS_PER_KIND
        else:
            top_count = math.ceil(settings.top_share * stats.distinct[signal.kind])
            limit = max(settings.min_codes, min(top_count, _MAX_CODES_PER_KIND))
        ranks[signal.kind, signal.numeric] += 1
        if signal.kind in _KINDS_ALWAYS_KEPT or ranks[signal.kind, signal.numeric] <= limit:
            chosen.append(signal)
    return chosen


def _suitable_windows(stats: SignalStats) -> list[str]:
    """Choose windows of about a half and an eighth of a typical stay, or of a typical record where there is no stay.

    Where records have history from before the stay, choose the stay itself and a quarter of its typical length.
    """
    if stats.records.is_empty():
        return []
    has_prior_history = pl.col("in_record") > pl.col("in_stay") + _PRIOR_HISTORY_HOURS
    typical_hours, fraction_with_prior_history = stats.records.select(
        hours=pl.coalesce("in_stay", "in_record").quantile(_TYPICAL_LENGTH_QUANTILE).fill_null(0),
        fraction=has_prior_history.mean().fill_null(0),
    ).row(0)
    if fraction_with_prior_history > _MIN_FRACTION_WITH_PRIOR_HISTORY:
        return [THIS_STAY, _nearest_window(typical_hours / 4)]
    longer, shorter = _nearest_window(typical_hours / 2), _nearest_window(typical_hours / 8)
    return [longer] if longer == shorter else [longer, shorter]


def _nearest_window(hours: float) -> str:
    """Return the window whose length is nearest on a log scale."""
    target = timedelta(hours=max(hours, 1))
    return min(_WINDOW_CHOICES, key=lambda window: abs(math.log(duration(window) / target)))
