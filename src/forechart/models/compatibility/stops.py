"""Find inputs that stop appearing partway through a feed while care goes on, and the signals that take their place."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import date, time, timedelta

import polars as pl

from forechart.models.compatibility.census import Census, SignalCount

MIN_SUBJECTS_AFTER = 20
_MIN_EXPECTED = 10
_LAST_DAY_QUANTILES = (1.0, 0.98)  # the second overlooks a few stragglers
_HAS_STOPPED_BELOW = 0.05  # as a fraction of the days on which it was expected
_MIN_SILENCE = timedelta(days=7)  # results may lag behind the rest of a feed
_MIN_CALENDAR_SPAN = timedelta(days=30)
_MIN_FRACTION_OF_NEW_RECORDS = 0.5
_MIN_FRACTION_AFTER = 0.8  # of a successor's days
_MAX_FREQUENCY_RATIO = 4  # between a successor and what it replaces
_MIN_UNFINISHED_DAYS = 10  # to tell how often an input is there by such a moment
_LAST_MINUTE_OF_THE_DAY = time(23, 59)


@dataclass(frozen=True)
class Stop:
    """An input's disappearance, with how often it would have appeared since."""

    last_day: date
    expected_days: float


class Calendar:
    """The days on which each subject of a census had care, and had each signal."""

    def __init__(self, census: Census) -> None:
        self._census = census
        self._care: dict[str | None, pl.DataFrame] = {}

    def find_stop(self, keys: Collection[str], care_kind: str | None = None) -> Stop | None:
        """Return when some signals, taken together, stopped appearing, if chance cannot explain it.

        `care_kind` limits what counts as care, so that a lab is not expected on days when no lab was done.
        """
        if self._census.subjects < MIN_SUBJECTS_AFTER:
            return None
        days = _days_of(self._census.rows, pl.col("signal").is_in(list(keys)))
        if days.is_empty():
            return None
        stops = (
            self._stop_after(_quantile(days, quantile), days, self._care_days(care_kind))
            for quantile in _LAST_DAY_QUANTILES
        )
        return next(filter(None, stops), None)

    def successors(self, stop: Stop, candidates: Sequence[SignalCount]) -> list[SignalCount]:
        """Return the candidates that began at a stop and are about as frequent as what stopped, the nearest first."""
        by_key = {found.key: found for found in candidates}
        is_after = pl.col("days") > stop.last_day
        counts = (
            self._census.rows.filter(pl.col("signal").is_in(list(by_key)))
            .select("signal", "days")
            .explode("days")
            .group_by("signal")
            .agg(fraction_after=is_after.mean(), mismatch=(is_after.sum() / stop.expected_days).log().abs())
            .filter(
                pl.col("fraction_after") >= _MIN_FRACTION_AFTER, pl.col("mismatch") <= math.log(_MAX_FREQUENCY_RATIO)
            )
        )
        return [by_key[key] for key in counts.sort("mismatch", "signal")["signal"]]

    def _care_days(self, kind: str | None) -> pl.DataFrame:
        """Return the days of care, with whether each `is_unfinished` at its subject's moment."""
        if kind not in self._care:
            days, now = _days_of(self._census.rows, pl.col("kind") == kind if kind else pl.lit(True)), pl.col("now")
            is_unfinished = pl.col("day").dt.combine(_LAST_MINUTE_OF_THE_DAY) > now
            with_moments = days.join(self._census.records, on="subject_id")
            self._care[kind] = with_moments.select("subject_id", "day", is_unfinished=is_unfinished)
        return self._care[kind]

    @staticmethod
    def _stop_after(last_day: date, days: pl.DataFrame, care: pl.DataFrame) -> Stop | None:
        """Compare how often an input appears after a day with how often it did until then, per day of care."""
        is_after = pl.col("day") > last_day
        before, care_before = days.filter(~is_after), care.filter(~is_after)
        later_care = care.filter(is_after)
        # No more days are expected than there were days of care. This rules out most inputs, before the slow part.
        if (
            days.height - before.height >= _HAS_STOPPED_BELOW * later_care.height
            or later_care.height < MIN_SUBJECTS_AFTER
        ):
            return None
        later_care = later_care.join(_rates(before, care_before), on="is_unfinished")
        rate = pl.col("rate")
        care_after = later_care.group_by("subject_id").agg(days=rate.sum(), chance=1 - (1 - rate).product())
        if care_after.height < MIN_SUBJECTS_AFTER or _quantile(later_care, 0.9) - last_day < _MIN_SILENCE:
            return None
        expected_days = float(care_after["days"].sum())
        # An input may cluster in a few subjects, so no greater fraction of them is expected to have it than did before.
        expected_subjects = min(
            float(care_after["chance"].sum()),
            care_after.height * before["subject_id"].n_unique() / max(1, care_before["subject_id"].n_unique()),
        )
        if expected_subjects < _MIN_EXPECTED or days.height - before.height >= _HAS_STOPPED_BELOW * expected_days:
            return None
        # Where times are relative to admission, a test that is only done on arrival would seem to stop.
        new_records = care_after.join(care_before, on="subject_id", how="anti").height
        has_new_records = new_records >= _MIN_FRACTION_OF_NEW_RECORDS * care_after.height
        has_long_history = _quantile(before, 0.9) - _quantile(before, 0.1) >= _MIN_CALENDAR_SPAN
        return Stop(last_day, expected_days) if has_new_records or has_long_history else None


def _rates(days: pl.DataFrame, care: pl.DataFrame) -> pl.DataFrame:
    """Return the `rate` at which an input appeared on finished and on unfinished days of care, where it did.

    An unfinished day may not have reached the input yet, so only other such days can show that it is due there.
    """
    appearances = care.join(days.with_columns(has_it=True), on=["subject_id", "day"], how="left")
    rates = appearances.group_by("is_unfinished").agg(pl.len(), rate=pl.col("has_it").is_not_null().mean())
    is_measured = ~pl.col("is_unfinished") | (pl.col("len") >= _MIN_UNFINISHED_DAYS)
    return rates.filter(is_measured, pl.col("rate") > 0).drop("len")


def _days_of(rows: pl.DataFrame, condition: pl.Expr) -> pl.DataFrame:
    """Return a row per subject and day on which any of the census rows that meet a condition appeared."""
    days = rows.lazy().filter(condition).select("subject_id", day="days")
    return days.explode("day").drop_nulls().unique().collect()


def _quantile(days: pl.DataFrame, quantile: float) -> date:
    day: date = days["day"].sort()[round(quantile * (days.height - 1))]
    return day
