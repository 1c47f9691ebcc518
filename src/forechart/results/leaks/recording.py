"""Find where the classes' events are recorded in different ways, such as with other delays or more digits."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.results.leaks.finding import Classes, Finding
from forechart.results.leaks.sample import DERIVED_KINDS, Sample
from forechart.timeline.schema import IS_NOTE

_WARNING_AUROC, _STOPPING_AUROC = 0.75, 0.9
_ROUTINE_FRACTION = 0.7  # of the subjects with a kind of event, who have a routine code
_REPEAT_WITHIN = np.timedelta64(5, "m")
_TIME, _VALUE = pl.col("time"), pl.col("numeric_value")


class _RecordingStatistic(NamedTuple):
    """A number that describes how one subject's events of one kind were recorded."""

    words: str
    expression: pl.Expr
    could_be_clinical: bool  # the ill have more tests, other notes and visits at night


_STATISTICS = {
    "delay": _RecordingStatistic(
        "the delay until they are known",
        # Billing codes wait for the stay's end, and a date for the day's end.
        (pl.col("known_at") - _TIME).filter(pl.col("billed_with").is_null()).dt.total_minutes().median(),
        could_be_clinical=False,
    ),
    "decimals": _RecordingStatistic(
        "the number of values with decimals",
        (_VALUE.round() != _VALUE).filter("is_routine").mean(),  # a test for the illness may have its own precision
        could_be_clinical=False,
    ),
    "repeats": _RecordingStatistic("the number of repeated rows", pl.col("is_repeat").mean(), could_be_clinical=False),
    "cut_text": _RecordingStatistic(
        "the number of notes that break off",
        pl.col("text_value").filter(IS_NOTE).str.contains(r"[.!?]\W*$").mean(),
        could_be_clinical=True,
    ),
    "rows_per_day": _RecordingStatistic(
        "the usual number of rows per day", _TIME.dt.date().unique_counts().median(), could_be_clinical=True
    ),
    "time_of_day": _RecordingStatistic("the time of day", _TIME.dt.hour().median(), could_be_clinical=True),
    "visit_end": _RecordingStatistic(
        "the time of day at which they end",
        _TIME.filter(pl.col("code") == "VISIT_END/outpatient").dt.hour().median(),
        could_be_clinical=True,
    ),
}


def recording_statistics(sample: Sample) -> pl.DataFrame:
    """Return each recording statistic, for each `row` of the sample and each `kind` of event that it has."""
    having = pl.col("row").n_unique()
    routine = sample.codes.filter(having.over("code") >= _ROUTINE_FRACTION * having.over("kind"))["code"].unique()
    parts = []
    for events in sample.events(_TIME.is_not_null(), ~pl.col("kind").is_in(DERIVED_KINDS)):
        events = events.with_columns(is_routine=pl.col("code").is_in(routine.implode()), is_repeat=_repeats(events))
        statistics = {name: statistic.expression.cast(pl.Float64) for name, statistic in _STATISTICS.items()}
        parts.append(events.group_by("row", "kind").agg(**statistics))
    return pl.concat(parts)


def _repeats(events: pl.DataFrame) -> NDArray[np.bool_]:
    """Mark each event that has the result of the one just before it, for the same subject and code."""
    series, results = (events.select(pair).hash_rows().to_numpy() for pair in (("row", "code"), (_VALUE, "text_value")))
    times = events["time"].to_numpy()
    order = np.lexsort((times, series))
    earlier, later = order[:-1], order[1:]
    is_same_fact = (series[earlier] == series[later]) & (results[earlier] == results[later])
    is_repeat = np.zeros(events.height, bool)
    is_repeat[later] = is_same_fact & (times[later] - times[earlier] <= _REPEAT_WITHIN)
    return is_repeat


def check_recording(statistics: pl.DataFrame, classes: Classes) -> Iterator[Finding]:
    """Yield, for each kind of event, the statistic that tells the classes apart best, if any does."""
    rows = pl.DataFrame({"row": range(len(classes.positive))})
    for (kind,), of_kind in statistics.sort("kind").group_by("kind", maintain_order=True):
        values = rows.join(of_kind, on="row", how="left", maintain_order="left")
        found = []
        for name, statistic in _STATISTICS.items():
            auroc = classes.auroc(values[name].to_numpy())
            if auroc >= _WARNING_AUROC:
                found.append((auroc >= _STOPPING_AUROC and not statistic.could_be_clinical, auroc, statistic.words))
        if found:
            stops, auroc, words = max(found)
            yield Finding(
                "stop" if stops else "warn",
                "different_recording",
                kind,
                f"For this kind of event, {words} alone tells {' from '.join(classes.names)}, with an AUROC of about "
                f"{auroc:.1f}. Check that it was extracted in the same way for everyone.",
            )
