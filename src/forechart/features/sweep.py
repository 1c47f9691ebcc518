"""History statistics for every moment, from one sweep of each chart.

A series is in the order in which things happened, but a moment sees only what was known. So the state
over all history advances along the known prefix, and results that overtook a slower one are added to a copy.
"""

import numba
import numpy as np
from numpy.typing import NDArray

STATISTICS = (
    *("count", "sum", "minimum", "maximum", "mean", "variance", "mean change", "mean absolute change"),
    *("largest change", "total absolute change", "last minus first", "peaks", "slope per hour"),
    *("first", "latest", "hours since latest"),
)
HOUR = 3_600_000_000  # in microseconds
LONG_AGO = -(2**62)  # the time of a static fact
_SINCE_LATEST = STATISTICS.index("hours since latest")
_LARGEST = 1e30  # a variance can pass float32's range, and XGBoost refuses infinity

_N, _SUM, _MIN, _MAX, _MEAN, _SQUARES, _FIRST, _LAST, _RISING, _MOVED, _JUMP, _PEAKS = range(12)
_HOURS_MEAN, _HOURS_SQUARES, _COVARIANCE, _FIRST_TIME, _LAST_TIME, _STATE = range(12, 18)

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]


@numba.njit(cache=True, inline="always", error_model="numpy")
def _add(state: Floats, time: float, value: float) -> None:
    if state[_N] == 0:
        state[_MIN] = state[_MAX] = state[_FIRST] = state[_LAST] = value
        state[_FIRST_TIME] = time
    change = value - state[_LAST]
    if change != 0:
        state[_PEAKS] += state[_RISING] * (change < 0)
        state[_RISING] = change > 0
    state[_MOVED] += abs(change)
    state[_JUMP] = max(state[_JUMP], abs(change))
    state[_N] += 1
    state[_SUM] += value
    state[_MIN], state[_MAX] = min(state[_MIN], value), max(state[_MAX], value)
    state[_LAST], state[_LAST_TIME] = value, time
    # Welford's updates, which stay exact where sums of squares would cancel.
    hours = (time - state[_FIRST_TIME]) / HOUR
    value_gap, hours_gap = value - state[_MEAN], hours - state[_HOURS_MEAN]
    state[_MEAN] += value_gap / state[_N]
    state[_HOURS_MEAN] += hours_gap / state[_N]
    state[_SQUARES] += value_gap * (value - state[_MEAN])
    state[_HOURS_SQUARES] += hours_gap * (hours - state[_HOURS_MEAN])
    state[_COVARIANCE] += hours_gap * (value - state[_MEAN])


@numba.njit(cache=True, inline="always", error_model="numpy")
def _summarise(state: Floats, statistics: Floats) -> None:
    """In the order of STATISTICS, less the last, which changes with every moment."""
    count, steps = state[_N], state[_N] - 1
    paired = 1.0 if steps else np.nan
    statistics[0], statistics[1], statistics[2], statistics[3] = count, state[_SUM], state[_MIN], state[_MAX]
    statistics[4] = state[_MEAN]
    statistics[5] = state[_SQUARES] / count * paired
    statistics[6] = (state[_LAST] - state[_FIRST]) / steps
    statistics[7] = state[_MOVED] / steps
    statistics[8] = state[_JUMP] * paired
    statistics[9] = state[_MOVED] * paired
    statistics[10] = (state[_LAST] - state[_FIRST]) * paired
    statistics[11] = state[_PEAKS]
    statistics[12] = state[_COVARIANCE] / state[_HOURS_SQUARES]
    statistics[13], statistics[14] = state[_FIRST], state[_LAST]


@numba.njit(cache=True, nogil=True, error_model="numpy")
def sweep(
    chart_series: Integers,  # moments, 2: the series of its chart, first and stop
    series_starts: Integers,  # one more than there are series
    series_signal: Integers,
    times: Integers,  # by event, in time order within a series
    values: Floats,
    rows: Integers,  # in the chart
    moment_stops: Integers,
    since: Integers,  # moments, windows: a window holds what happened after this. Column 0 is the moment itself.
    column_starts: Integers,  # signals, windows + 1: each window's columns are consecutive
    column_statistics: Integers,
    when_empty: NDArray[np.float32],  # by column
    out: NDArray[np.float32],
    out_rows: Integers,
) -> None:
    """Moments come by chart and then by time. Each gets a row, which carries on from the one before it."""
    most = max(1, (chart_series[:, 1] - chart_series[:, 0]).max())
    settled, unsettled, due = np.zeros((most, _STATE)), np.zeros(most, np.int64), np.zeros(most, np.int64)
    latest, state, statistics = np.zeros(most), np.zeros(_STATE), np.zeros(len(STATISTICS))
    row = when_empty.copy()
    clock_columns = np.full(len(column_starts), -1)
    for signal in range(len(column_starts)):
        for column in range(column_starts[signal, 0], column_starts[signal, 1]):
            if column_statistics[column] == _SINCE_LATEST:
                clock_columns[signal] = column

    for moment in range(len(moment_stops)):
        first_series, stop_series = chart_series[moment]
        now, known = since[moment, 0], moment_stops[moment]
        is_new_chart = (
            moment == 0 or first_series != chart_series[moment - 1, 0] or stop_series != chart_series[moment - 1, 1]
        )
        if is_new_chart:
            row[:], settled[: stop_series - first_series] = when_empty, 0
        for series in range(first_series, stop_series):
            own, first, stop, signal = (
                series - first_series,
                series_starts[series],
                series_starts[series + 1],
                series_signal[series],
            )
            if is_new_chart:
                unsettled[own], due[own], latest[own] = first, first, np.nan
            happened = due[own]
            while happened < stop and times[happened] <= now:
                happened += 1
            is_changed = unsettled[own] < happened
            due[own] = happened
            if happened == first:
                continue

            for window in range(since.shape[1]):
                low, high = column_starts[signal, window], column_starts[signal, window + 1]
                if window == 0:
                    if not is_changed:
                        continue
                    while unsettled[own] < happened and rows[unsettled[own]] < known:
                        _add(settled[own], times[unsettled[own]], values[unsettled[own]])
                        unsettled[own] += 1
                    earliest = unsettled[own]
                    for slot in range(_STATE):
                        state[slot] = settled[own, slot]
                else:
                    after, before = since[moment, window], since[max(moment - 1, 0), window]
                    earliest = happened
                    while earliest > first and times[earliest - 1] > after:
                        earliest -= 1
                    # A window that has neither gained nor lost an event keeps its statistics.
                    has_lost = earliest > first and times[earliest - 1] > before
                    has_regained = earliest < happened and times[earliest] <= before
                    if not (is_changed or has_lost or has_regained):
                        continue
                    for slot in range(_STATE):
                        state[slot] = 0
                for event in range(earliest, happened):
                    if rows[event] < known:
                        _add(state, times[event], values[event])
                if state[_N] == 0:
                    for column in range(low, high):
                        row[column] = when_empty[column]
                    continue
                if window == 0:
                    latest[own] = state[_LAST_TIME]
                _summarise(state, statistics)
                for column in range(low, high):
                    value = statistics[column_statistics[column]]
                    row[column] = np.sign(value) * _LARGEST if abs(value) > _LARGEST else value
            if clock_columns[signal] >= 0:
                row[clock_columns[signal]] = (now - latest[own]) / HOUR
        target = out[out_rows[moment]]
        for column in range(len(row)):
            target[column] = row[column]
