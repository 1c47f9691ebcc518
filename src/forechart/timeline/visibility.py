"""What a moment may see. Every model gets its events from here, and from nowhere else.

A moment sees the events with `known_at <= prediction_time` that have not been withdrawn by then. If it names a stay,
it sees neither that stay's billing codes nor anything of a later stay.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.timeline.schema import INSTANT, STAY_KEY


@dataclass(frozen=True)
class Chart:
    """The part of a subject's record that was known at one moment.

    Attributes
    ----------
    events : polars.DataFrame
        The events that were known at the moment, in the order in which they became known. The columns are ``time``,
        ``known_at``, ``kind``, ``code``, ``numeric_value``, ``text_value`` and ``unit``. A note is an event whose
        ``kind`` is "note", with its text in ``text_value``.
    prediction_time : datetime
        The time of the moment.
    stay_start : datetime or None
        The start of the moment's stay, if the moment has a stay that has begun.
    stay_end : datetime or None
        The end of that stay, if it had ended by the moment.
    birth_date : datetime or None
        The subject's date of birth, if it is known.

    Examples
    --------
    >>> def hours_in_hospital(chart: forechart.Chart) -> float:
    ...     return (chart.prediction_time - chart.stay_start).total_seconds() / 3600
    >>> hours_in_hospital(forechart.Chart(pl.DataFrame(), datetime(2020, 1, 2), stay_start=datetime(2020, 1, 1)))
    24.0
    """

    events: pl.DataFrame
    prediction_time: datetime
    stay_start: datetime | None = None
    stay_end: datetime | None = None
    birth_date: datetime | None = None


@dataclass(frozen=True)
class Charts:
    """A batch of moments with their events, as `Estimator.predict` receives them.

    Iterating over the batch gives each moment's `Chart`, which holds nothing from that moment's future. A fast model
    may instead work on the two tables, and pass over each subject's events once for all of their moments. Such a model
    could look ahead by mistake, so test it with `check_estimator`.

    Attributes
    ----------
    events : polars.DataFrame
        The events of all the moments. They are sorted by the column ``chart``, and then by when they became known.
    moments : polars.DataFrame
        The moments, sorted by ``chart`` and then by time. A moment may see ``events[first:stop]``, and all moments of
        one ``chart`` have the same ``first``. The column ``row`` gives each moment's row in the table of moments from
        which the batch was made.

    Examples
    --------
    >>> def count_events(charts: forechart.Charts) -> list[int]:
    ...     return [chart.events.height for chart in charts]
    """

    events: pl.DataFrame
    moments: pl.DataFrame

    def __len__(self) -> int:
        return self.moments.height

    def __iter__(self) -> Iterator[Chart]:
        columns = ("first", "stop", "prediction_time", "stay_start", "stay_end", "birth_date")
        # Stay ids are left out: some sources file an emergency visit's results under the admission that follows it.
        events = self.events.select("time", "known_at", "kind", "code", "numeric_value", "text_value", "unit")
        for first, stop, *times in self.moments.select(columns).iter_rows():
            yield Chart(events[first:stop], *times)

    def batches(self, size: int) -> Iterator["Charts"]:
        """Split into batches of at most `size` moments, each with only the events that it needs."""
        if len(self) <= size:
            yield self
            return
        for moments in self.moments.iter_slices(size):
            first, stop = moments.select(pl.col("first").min(), pl.col("stop").max()).row(0)
            yield Charts(self.events[first:stop], moments.with_columns(pl.col("first", "stop") - first))

    def only(self, reads: pl.Expr) -> tuple["Charts", NDArray[np.intp]]:
        """Return the charts with only the events that the filter `reads` selects, and their rows in `events`."""
        rows = np.flatnonzero(self.events.with_columns(is_read=reads.fill_null(False))["is_read"].to_numpy())
        ends = (
            pl.Series(name, np.searchsorted(rows, self.moments[name].to_numpy()), self.moments.schema[name])
            for name in ("first", "stop")
        )
        return Charts(self.events[rows], self.moments.with_columns(ends)), rows


def hours_into_stay(
    now: NDArray[np.datetime64], start: NDArray[np.datetime64], end: NDArray[np.datetime64]
) -> NDArray[np.float64]:
    """Return the hours since each stay began: infinity once it has ended, and NaN where there is no stay."""
    return np.where(end <= now, np.inf, (now - start) / np.timedelta64(1, "h"))


def stay_hours(moments: pl.DataFrame, stays: pl.DataFrame) -> NDArray[np.float64]:
    """Return `hours_into_stay` for each moment, from what was known of its stay by then."""
    times = _with_stay_times(moments.select(*STAY_KEY, "prediction_time"), stays)
    return hours_into_stay(*(times[name].to_numpy() for name in ("prediction_time", "stay_start", "stay_end")))


def open_charts(events: pl.DataFrame, stays: pl.DataFrame, moments: pl.DataFrame) -> Charts:
    """Work out which events each moment may see. `events` must be ordered by subject and then by `known_at`."""
    moments = _with_stay_times(moments, stays)
    subjects = (
        moments.group_by("subject_id")
        .agg(last_moment=pl.col("prediction_time").max())
        .sort("subject_id")
        .with_row_index("chart")
    )
    # What no moment may see is not handed over at all, so that even a careless model cannot read it.
    of_events = _look_up_subjects(events["subject_id"], subjects)
    is_known = events["known_at"] <= of_events["last_moment"]
    events = events.filter(is_known).rechunk().with_columns(of_events["chart"].filter(is_known).rechunk())
    moments = moments.join(subjects.drop("last_moment"), on="subject_id")

    events, moments = _split_at_withdrawals(events, moments)
    events, moments = _give_stays_their_own_charts(events.drop("withdrawn_at"), stays, moments)
    moments = _with_known_rows(moments, events)
    has_ended = pl.col("stay_end") <= pl.col("prediction_time")
    moments = moments.with_columns(stay_end=pl.when(has_ended).then("stay_end"))
    return Charts(events, moments.sort("chart", "prediction_time", "row"))


def _look_up_subjects(subject_ids: pl.Series, subjects: pl.DataFrame) -> pl.DataFrame:
    """Return the row of `subjects` for each id, or nulls. Equal ids are adjacent, so each is looked up only once."""
    runs = subject_ids.rle().struct.field("value").to_frame("subject_id")
    found = runs.join(subjects, on="subject_id", how="left", maintain_order="left")
    return found.drop("subject_id")[subject_ids.rle_id()]


def _with_stay_times(moments: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    """Add each moment's `stay_start` and `stay_end`. A moment whose stay is not yet known to have begun names none.

    `stay_end` may still lie in the future here, so the caller must blank it.
    """
    has_begun = pl.col("start_known_at") <= pl.col("prediction_time")
    stay_times = stays.select(*STAY_KEY, "start", "end", "start_known_at")
    return moments.join(stay_times, on=STAY_KEY, how="left", maintain_order="left").select(
        pl.exclude("stay_id", "start", "end", "start_known_at"),
        stay_id=pl.when(has_begun).then("stay_id"),
        stay_start=pl.when(has_begun).then("start"),
        stay_end=pl.when(has_begun).then("end"),
    )


def _with_known_rows(moments: pl.DataFrame, events: pl.DataFrame, time_column: str = "prediction_time") -> pl.DataFrame:
    """Add `first` and `stop`: the range of rows of `events` that are in the moment's chart and known by its time."""
    charts, known_at = events["chart"].to_numpy(), events["known_at"].to_numpy()
    own_charts, times = moments["chart"].to_numpy(), moments[time_column].to_numpy()
    first = np.searchsorted(charts, own_charts, "left")
    # A binary search within each moment's own chart, for all moments at once. Rows before `stop` are known.
    stop, unknown_from = first.copy(), np.searchsorted(charts, own_charts, "right")
    while len(undecided := np.flatnonzero(stop < unknown_from)):
        middle = (stop[undecided] + unknown_from[undecided]) // 2
        is_known = known_at[middle] <= times[undecided]
        stop[undecided[is_known]] = middle[is_known] + 1
        unknown_from[undecided[~is_known]] = middle[~is_known]
    return moments.with_columns(stop=stop, first=first)


def _next_chart(events: pl.DataFrame, moments: pl.DataFrame) -> int:
    """Return the first chart number that is not in use."""
    highest: int | None = pl.concat([events["chart"], moments["chart"]]).to_frame().max().item()
    return 0 if highest is None else highest + 1


def _split_at_withdrawals(events: pl.DataFrame, moments: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Move the moments that follow a withdrawal to a copy of their chart that lacks what has been withdrawn."""
    withdrawals = events.select("chart", since="withdrawn_at").drop_nulls().unique().sort("since")
    if withdrawals.is_empty():
        return events, moments
    next_chart = _next_chart(events, moments)
    moments = moments.sort("prediction_time").join_asof(
        withdrawals, left_on="prediction_time", right_on="since", by="chart", check_sortedness=False
    )
    periods = (
        moments.drop_nulls("since")
        .group_by("chart", "since")
        .agg(until=pl.col("prediction_time").max())
        .sort("chart", "since")
        .with_row_index("new_chart", next_chart)
    )
    is_shown = (pl.col("withdrawn_at") > pl.col("since")).fill_null(True) & (pl.col("known_at") <= pl.col("until"))
    copies = periods.join(events, on="chart", maintain_order="left_right").filter(is_shown)
    moved = moments.join(periods, on=["chart", "since"], how="left")
    return (
        pl.concat([events, copies.with_columns(chart="new_chart").select(events.columns)]),
        moved.with_columns(chart=pl.coalesce("new_chart", "chart")).drop("new_chart", "since", "until"),
    )


def _give_stays_their_own_charts(
    events: pl.DataFrame, stays: pl.DataFrame, moments: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Copy a subject's chart without the hidden events, for the few stays from which some known event is hidden.

    Return the events with the copies appended, and the moments with those of such stays moved to their copy.
    """
    # A view is one stay that moments name, as of the last of those moments.
    views = (
        moments.drop_nulls("stay_id")
        .group_by("chart", "stay_id", "stay_start", "stay_end")
        .agg(pl.col("prediction_time").max())
        .rename({"stay_id": "named_stay"})
        .with_row_index("view")
    )
    if views.is_empty() or events.is_empty():
        return events, moments
    views = _with_known_rows(views, events)
    hidden = _find_hidden_events(views, events, stays)
    if hidden.is_empty():
        return events, moments

    next_chart = _next_chart(events, moments)
    views_to_copy = views.join(hidden, on="view", how="semi")
    known = _one_row_per_event(views_to_copy, from_column="first")
    visible = known.join(hidden, on=["view", "event"], how="anti").sort("view", "event")
    copies = events[visible["event"]].with_columns(chart=visible["view"] + next_chart)

    new_charts = views_to_copy.select("chart", stay_id="named_stay", new_chart=pl.col("view") + next_chart)
    moments = moments.join(new_charts, on=["chart", "stay_id"], how="left")
    moments = moments.with_columns(chart=pl.coalesce("new_chart", "chart")).drop("new_chart")
    return pl.concat([events, copies]), moments


def _find_hidden_events(views: pl.DataFrame, events: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    """Return the pairs of `view` and `event` in which the event is known in time, but hidden from the view's stay."""
    # Nothing known before a stay began can be hidden from it, so only the later rows are looked at.
    before_stay = views.select("view", "chart", just_before=pl.col("stay_start") - INSTANT)
    known_before_stay = _with_known_rows(before_stay, events, time_column="just_before")
    views = views.join(known_before_stay.select("view", first_in_stay="stop"), on="view")
    candidates = _one_row_per_event(views, from_column="first_in_stay")

    stay_starts = stays.select(*STAY_KEY, event_stay_start="start")
    candidate_events = events.select(*STAY_KEY, "time", "billed_with")[candidates["event"]]
    candidate_events = candidate_events.join(stay_starts, on=STAY_KEY, how="left", maintain_order="left")
    return candidates.hstack(candidate_events).filter(_hidden_from_named_stay()).select("view", "event")


def _one_row_per_event(views: pl.DataFrame, from_column: str) -> pl.DataFrame:
    """Repeat each view for every row number, `event`, from its `from_column` up to but not including its `stop`."""
    non_empty = views.filter(pl.col("stop") > pl.col(from_column))
    event_rows = pl.int_ranges(from_column, "stop")
    return non_empty.select("view", "named_stay", "stay_start", "stay_end", event=event_rows).explode("event")


def _hidden_from_named_stay() -> pl.Expr:
    """Return whether an event is one of the named stay's billing codes, or belongs to later care.

    Each clause compares the event's time with an earlier one, so hiding an event reveals nothing of the future.
    """
    is_billed_with_stay = pl.col("billed_with") == pl.col("named_stay")
    is_outside_stay = pl.col("stay_id").ne_missing(pl.col("named_stay"))
    is_after_discharge = pl.col("time") > pl.col("stay_end")
    event_stay_start = pl.col("event_stay_start")
    is_in_later_stay = (event_stay_start > pl.col("stay_start")) & (pl.col("time") >= event_stay_start)
    return is_billed_with_stay | (is_outside_stay & (is_after_discharge | is_in_later_stay))
