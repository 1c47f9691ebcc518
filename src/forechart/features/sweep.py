"""Computing the history statistics of every moment in one compiled pass over each chart.

A series is one signal's events in one chart, in the order in which they happened. A moment sees only those
that were known by then. So each series keeps a running accumulator over its longest prefix of known events,
and any known result that overtook a slower one is added to a copy of that accumulator.

The compiled code makes no array and assigns no slice, as numba would then take three times as long to compile it.
"""

from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from forechart.features.spans import HOUR

STATISTICS = (
    *("count", "sum", "minimum", "maximum", "mean", "variance", "mean change", "mean absolute change"),
    *("largest change", "total absolute change", "last minus first", "peaks", "slope per hour"),
    *("first", "latest", "hours since latest"),
)
LONG_AGO = -(2**62)  # the time of a static fact
_MAX_MAGNITUDE = 1e30  # a variance can pass float32's range, and XGBoost refuses infinity
_ALL_HISTORY = 0  # the index of the window that has no start

# An accumulator is an array of floats with these slots. An M2 is a sum of squared deviations from the mean.
_COUNT, _SUM, _MIN, _MAX, _MEAN, _M2, _FIRST, _LAST = range(8)
_IS_RISING, _TOTAL_CHANGE, _LARGEST_CHANGE, _PEAKS = range(8, 12)
_HOURS_MEAN, _HOURS_M2, _CO_MOMENT, _FIRST_TIME, _LAST_TIME = range(12, 17)
_SLOTS = 17

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]


class Scratch(NamedTuple):
    """The working memory of one `sweep`."""

    # For each series of the current chart:
    prefix_state: Floats  # the accumulator over the longest prefix of known events
    prefix_stop: Integers  # the first event after that prefix
    past_stop: Integers  # the first event that has not yet happened
    latest_time: Floats  # of the latest known event
    # For the current window and moment:
    state: Floats
    statistics: Floats
    features: NDArray[np.float32]


def new_scratch(signals: int, columns: int) -> Scratch:
    return Scratch(
        prefix_state=np.zeros((signals, _SLOTS)),
        prefix_stop=np.zeros(signals, np.int64),
        past_stop=np.zeros(signals, np.int64),
        latest_time=np.zeros(signals),
        state=np.zeros(_SLOTS),
        statistics=np.zeros(len(STATISTICS)),
        features=np.zeros(columns, np.float32),
    )


@numba.njit(cache=True, error_model="numpy")
def _accumulate(state: Floats, time: float, value: float) -> None:
    """Add one event to an accumulator. Events must come in time order."""
    if state[_COUNT] == 0:
        state[_MIN] = state[_MAX] = state[_FIRST] = state[_LAST] = value
        state[_FIRST_TIME] = time
    change = value - state[_LAST]
    if change != 0:
        state[_PEAKS] += state[_IS_RISING] * (change < 0)  # a peak is a fall that follows a rise
        state[_IS_RISING] = change > 0
    state[_TOTAL_CHANGE] += abs(change)
    state[_LARGEST_CHANGE] = max(state[_LARGEST_CHANGE], abs(change))
    state[_COUNT] += 1
    state[_SUM] += value
    state[_MIN], state[_MAX] = min(state[_MIN], value), max(state[_MAX], value)
    state[_LAST], state[_LAST_TIME] = value, time
    # Welford's updates, which stay exact where sums of squares would cancel.
    hours = (time - state[_FIRST_TIME]) / HOUR
    value_delta, hours_delta = value - state[_MEAN], hours - state[_HOURS_MEAN]
    state[_MEAN] += value_delta / state[_COUNT]
    state[_HOURS_MEAN] += hours_delta / state[_COUNT]
    state[_M2] += value_delta * (value - state[_MEAN])
    state[_HOURS_M2] += hours_delta * (hours - state[_HOURS_MEAN])
    state[_CO_MOMENT] += hours_delta * (value - state[_MEAN])


@numba.njit(cache=True, error_model="numpy")
def _summarise(state: Floats, statistics: Floats) -> None:
    """Write an accumulator's statistics in the order of STATISTICS, except the last, which depends on the moment."""
    count, changes = state[_COUNT], state[_COUNT] - 1
    nan_if_single = 1.0 if changes else np.nan  # one value has no variance and no change
    statistics[0] = count
    statistics[1] = state[_SUM]
    statistics[2] = state[_MIN]
    statistics[3] = state[_MAX]
    statistics[4] = state[_MEAN]
    statistics[5] = state[_M2] / count * nan_if_single  # variance
    statistics[6] = (state[_LAST] - state[_FIRST]) / changes  # mean change
    statistics[7] = state[_TOTAL_CHANGE] / changes  # mean absolute change
    statistics[8] = state[_LARGEST_CHANGE] * nan_if_single
    statistics[9] = state[_TOTAL_CHANGE] * nan_if_single
    statistics[10] = (state[_LAST] - state[_FIRST]) * nan_if_single
    statistics[11] = state[_PEAKS]
    statistics[12] = state[_CO_MOMENT] / state[_HOURS_M2]  # the least-squares slope
    statistics[13] = state[_FIRST]
    statistics[14] = state[_LAST]


@numba.njit(cache=True, error_model="numpy")
def _clip_magnitude(value: float) -> float:
    """Limit a value's magnitude, and leave NaN as it is."""
    if value > _MAX_MAGNITUDE:
        return _MAX_MAGNITUDE
    return -_MAX_MAGNITUDE if value < -_MAX_MAGNITUDE else value


@numba.njit(cache=True, nogil=True, error_model="numpy")
def sweep(
    chart_series: Integers,  # [moments, 2] the start and stop of the series of the moment's chart
    series_starts: Integers,  # [series + 1] each series' first event
    series_signal: Integers,  # [series]
    times: Integers,  # [events] in time order within a series
    values: Floats,  # [events]
    rows: Integers,  # [events] the event's row in the chart, whose order is that in which events became known
    moment_stops: Integers,  # [moments] a moment knows the rows before this one
    since: Integers,  # [moments, windows] a window holds what happened after this; column 0 is the moment's time
    column_starts: Integers,  # [signals, windows + 1] each window's first column; its columns are consecutive
    column_statistics: Integers,  # [columns] an index into STATISTICS
    when_empty: NDArray[np.float32],  # [columns] the value for a window with no events
    since_latest_column: Integers,  # [signals] the column for "hours since latest", or -1
    out: NDArray[np.float32],
    out_rows: Integers,  # [moments]
    scratch: Scratch,
) -> None:
    """Write each moment's statistics into its row of `out`.

    Moments must be ordered by chart and then by time. A moment's features start as those of the moment
    before it, and only the windows that have changed are computed again.
    """
    prefix_state, prefix_stop, past_stop, latest_time, state, statistics, features = scratch
    for moment in range(len(moment_stops)):
        first_series, stop_series = chart_series[moment, 0], chart_series[moment, 1]
        now, known_rows = since[moment, 0], moment_stops[moment]
        is_new_chart = (
            moment == 0 or first_series != chart_series[moment - 1, 0] or stop_series != chart_series[moment - 1, 1]
        )
        if is_new_chart:
            for column in range(len(features)):
                features[column] = when_empty[column]

        for series in range(first_series, stop_series):
            in_chart, signal = series - first_series, series_signal[series]
            first_event, stop_event = series_starts[series], series_starts[series + 1]
            if is_new_chart:
                prefix_stop[in_chart] = past_stop[in_chart] = first_event
                latest_time[in_chart] = np.nan
                for slot in range(_SLOTS):
                    prefix_state[in_chart, slot] = 0

            # Move past the events that have happened by now. Every window ends there.
            window_stop = past_stop[in_chart]
            while window_stop < stop_event and times[window_stop] <= now:
                window_stop += 1
            past_stop[in_chart] = window_stop
            if window_stop == first_event:
                continue
            has_pending_events = prefix_stop[in_chart] < window_stop

            for window in range(since.shape[1]):
                # Set up `state`, and find the event from which the rest of the window is to be added.
                if window == _ALL_HISTORY:
                    if not has_pending_events:
                        continue
                    start = prefix_stop[in_chart]
                    while start < window_stop and rows[start] < known_rows:
                        _accumulate(prefix_state[in_chart], times[start], values[start])
                        start += 1
                    prefix_stop[in_chart] = start
                    for slot in range(_SLOTS):
                        state[slot] = prefix_state[in_chart, slot]
                else:
                    opens_at, previously_opened_at = since[moment, window], since[max(moment - 1, 0), window]
                    start = window_stop
                    while start > first_event and times[start - 1] > opens_at:
                        start -= 1
                    # A window that has neither gained nor lost an event keeps its statistics.
                    has_lost = start > first_event and times[start - 1] > previously_opened_at
                    has_regained = start < window_stop and times[start] <= previously_opened_at
                    if not (has_pending_events or has_lost or has_regained):
                        continue
                    for slot in range(_SLOTS):
                        state[slot] = 0

                for event in range(start, window_stop):
                    if rows[event] < known_rows:
                        _accumulate(state, times[event], values[event])

                # Write the window's columns.
                first_column, stop_column = column_starts[signal, window], column_starts[signal, window + 1]
                if state[_COUNT] == 0:
                    for column in range(first_column, stop_column):
                        features[column] = when_empty[column]
                    continue
                if window == _ALL_HISTORY:
                    latest_time[in_chart] = state[_LAST_TIME]
                _summarise(state, statistics)
                for column in range(first_column, stop_column):
                    features[column] = _clip_magnitude(statistics[column_statistics[column]])

            if since_latest_column[signal] >= 0:
                features[since_latest_column[signal]] = (now - latest_time[in_chart]) / HOUR

        out_row = out[out_rows[moment]]
        for column in range(len(features)):
            out_row[column] = features[column]
