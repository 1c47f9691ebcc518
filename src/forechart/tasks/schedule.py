"""The schedule that a user's table of moments follows: fixed hours of a stay, its discharge, or neither."""

from datetime import timedelta
from typing import Self

import polars as pl
from pydantic import BaseModel

from forechart.tasks.moments import hours_in_stay, name_current_stays
from forechart.timeline.schema import STAY_KEY

_MIN_COVERAGE = 0.95  # of the moments, for a schedule to count as theirs
_MIN_FRACTION_AT_AN_HOUR = 0.05
_AROUND_DISCHARGE = (timedelta(hours=-1), timedelta(days=1))
_HOUR_DECIMALS = 1


class Schedule(BaseModel, frozen=True):
    hours: list[float] = []  # since the start of the stay, in order
    is_discharge: bool = False

    @classmethod
    def of(cls, moments: pl.DataFrame, stays: pl.DataFrame) -> Self:
        """Find the schedule that nearly all the moments follow. They need not name their stays."""
        named = _with_stays(moments, stays, even_if_closed=True)
        counts = hours_in_stay(named, stays).round(_HOUR_DECIMALS).rename("hours").value_counts(normalize=True)
        common = counts.drop_nulls().filter(pl.col("proportion") >= _MIN_FRACTION_AT_AN_HOUR)
        if common["proportion"].sum() >= _MIN_COVERAGE:
            return cls(hours=common["hours"].sort().to_list())
        is_at_end = (pl.col("prediction_time") - pl.col("end")).is_between(*_AROUND_DISCHARGE)
        is_discharge = (is_at_end & (pl.col("stay_type") != "outpatient")).fill_null(False)
        fraction = named.join(stays, on=STAY_KEY, how="left").select(is_discharge.mean()).item()
        return cls(is_discharge=(fraction or 0) >= _MIN_COVERAGE)

    def latest_moment(self, moment: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame | None:
        """Move one moment back to the last of the hours that its stay has reached, or return None if there is none."""
        stay = _with_stays(moment, stays, even_if_closed=False).join(stays, on=STAY_KEY)
        if stay.is_empty():
            return None
        start, start_known_at, now = stay.select("start", "start_known_at", "prediction_time").row(0)
        times = [start + timedelta(hours=hours) for hours in self.hours]
        times = [start_known_at if start <= time < start_known_at else time for time in times]
        reached = [time for time in times if time <= now]
        return moment.with_columns(prediction_time=reached[-1]) if reached else None


def _with_stays(moments: pl.DataFrame, stays: pl.DataFrame, *, even_if_closed: bool) -> pl.DataFrame:
    """Give the moments that name no stay their hospital stay. A clinic visit during one does not hide it."""
    in_hospital = stays.filter(pl.col("stay_type").is_in(["inpatient", "emergency"]))
    return name_current_stays(moments.select(*STAY_KEY, "prediction_time"), in_hospital, even_if_closed=even_if_closed)
