"""How long the data follows each patient, and so which outcomes are unknown."""

from dataclasses import dataclass, field
from datetime import datetime, time, timedelta
from functools import cached_property

import polars as pl

from forechart.errors import StudyError
from forechart.study.section import duration
from forechart.tasks.flow import Flow, among
from forechart.tasks.outcome.settings import DISCHARGE, OutcomeSettings
from forechart.timeline import Timeline
from forechart.timeline.intervals import last_at_or_before
from forechart.timeline.schema import NEVER

# A few subjects' records may lie far beyond the others', through a mistyped year or a booked appointment.
_USUAL_END_QUANTILE = 0.99
_MAX_BEYOND_USUAL_END = timedelta(days=30)
# MIMIC moves each patient's dates by their own amount, into the 22nd century.
_SHIFTED_AFTER, _MIN_SHIFTED_SPAN = datetime(2100, 1, 1), timedelta(days=50 * 365)

_DAY = timedelta(days=1)
_WINDOW_END = pl.col("window_end")
_DATES_ARE_SHIFTED = (
    "Each patient's dates are shifted, so the end of the data is unknown. Every window is taken to be complete, and an "
    "outcome that came after the data was extracted is missed."
)


@dataclass
class FollowUp:
    """Leaves out the moments whose outcome the data cannot show, and collects the warnings that go with that."""

    task: OutcomeSettings
    timeline: Timeline
    warnings: list[str] = field(default_factory=list)

    def keep_known(self, moments: pl.DataFrame, flow: Flow) -> pl.DataFrame:
        """Return the moments whose whole window is in the data. The rest go whether or not they have the outcome."""
        task = self.task
        if task.outcome == "long_stay":
            moments = self._settled_by_length(moments, flow)
        else:
            moments = flow.exclude(moments, _WINDOW_END.is_null(), "outcome unknown: the stay has no end")
        if task.outcome != "long_stay" and task.length:
            moments = self._within_the_data(moments, flow)
        elif task.data_ends:
            moments = flow.exclude(moments, self.data_end < _WINDOW_END, "outcome unknown: the data ends first")
        if not task.ends_at_discharge:
            moments = self._under_observation(moments, flow)
        return self._with_known_survival(moments, flow) if task.outcome == "death" else moments

    def _within_the_data(self, moments: pl.DataFrame, flow: Flow) -> pl.DataFrame:
        is_open = pl.col("end").is_null()
        if not self.task.until_discharge:
            return flow.exclude(moments, self.data_end < _WINDOW_END, "outcome unknown: the data ends first")
        # If some stays are still open, keeping those that ended early would select by outcome.
        full_end = pl.col("window_start") + self.task.length
        last = full_end if moments["end"].has_nulls() else _WINDOW_END
        moments = flow.exclude(moments, last > self.data_end, "outcome unknown: the data ends first")
        return flow.exclude(moments, is_open & (full_end > pl.col("last_seen")), "outcome unknown: the stay has no end")

    def _under_observation(self, moments: pl.DataFrame, flow: Flow) -> pl.DataFrame:
        """Leave out the windows that outlast the patient's observation period, unless their death ended it."""
        periods = self.timeline.observed.rename({"start": "observed_from", "end": "observed_until"})
        if periods.is_empty():
            return moments
        rows = moments.with_row_index("row")
        found = last_at_or_before(rows, pl.col("prediction_time"), periods, pl.col("observed_from"))
        until = pl.col("observed_until")
        died_by_then = (pl.col("may_have_died_at") - _DAY <= until).fill_null(False)
        is_lost = (until < _WINDOW_END) & ~died_by_then
        lost = among("row", found.filter(is_lost)["row"])
        return flow.exclude(rows, lost, "outcome unknown: the observation period ends first").drop("row")

    def _settled_by_length(self, moments: pl.DataFrame, flow: Flow) -> pl.DataFrame:
        """Keep the stays whose length is known. If any is open, also drop the last days' short stays, to avoid bias."""
        if not moments["end"].has_nulls():
            return moments
        moments = flow.exclude(moments, self.data_end < _WINDOW_END, "outcome unknown: the data ends first")
        return flow.exclude(moments, pl.col("last_seen") <= _WINDOW_END, "outcome unknown: the stay has no end")

    def _with_known_survival(self, moments: pl.DataFrame, flow: Flow) -> pl.DataFrame:
        is_vague = pl.col("may_have_died_at") < pl.col("died_at")
        is_in_doubt = is_vague & _WINDOW_END.is_between("may_have_died_at", "died_at", closed="left")
        moments = flow.exclude(moments, is_in_doubt, "outcome unknown: the death has no date")
        if self.task.ends_at_discharge or self.task.length is None:
            return moments
        coverage = self.timeline.coverage
        if coverage.death_follow_up and duration(self.task.gap) + self.task.length > coverage.death_follow_up:
            raise StudyError(
                f"The data records deaths for only {coverage.death_follow_up.days} days after a patient's last stay.",
                "Shorten `within`.",
            )
        if coverage.deaths != "all" and not self.task.all_deaths_recorded:
            self._require_later_records(moments)
        return moments

    def _require_later_records(self, moments: pl.DataFrame) -> None:
        """Raise a StudyError unless the chart itself shows that each survivor outlived the window.

        Leaving the others out would overstate the death rate, and counting them as survivors would understate it.
        """
        seen = moments.join(self._last_records, on="subject_id")
        if seen.filter(pl.col("died_at").is_null(), pl.col("last_record") < _WINDOW_END).is_empty():
            return
        in_hospital = "To predict death in hospital, set until_discharge = true under [task]. "
        raise StudyError(
            "The data records deaths in hospital only, so a patient who left during the window and never came back "
            "has no known outcome.",
            ("" if DISCHARGE in self.task.times else in_hospital)
            + "To predict death anywhere, add the deaths after discharge to the data. If the data already has every "
            "death, set all_deaths_recorded = true under [task].",
        )

    @cached_property
    def data_end(self) -> datetime:
        """The end of the extract. It is not each patient's last record, or only those who came back would be kept."""
        if self.task.data_ends:
            return datetime.combine(self.task.data_ends, time.max)
        last = self._last_records
        if self.task.outcome == "death":
            deaths = self.timeline.deaths.select("subject_id", last_record="earliest")
            last = pl.concat([last, deaths]).group_by("subject_id").max()
        times = last["last_record"].drop_nulls().sort()
        if times.is_empty():
            return NEVER
        usual_end: datetime = times[round(_USUAL_END_QUANTILE * (len(times) - 1))]
        if usual_end > _SHIFTED_AFTER and usual_end - times[len(times) // 10] > _MIN_SHIFTED_SPAN:
            self.warnings.append(_DATES_ARE_SHIFTED)
            return NEVER
        end: datetime = times.filter(times - usual_end <= _MAX_BEYOND_USUAL_END)[-1]
        self.timeline.ledger.assume(
            f"Patients are followed until the data's latest record, in {end:%B %Y}. If the extract ends before that, "
            "as when it has booked visits, set data_ends."
        )
        return end

    @cached_property
    def _last_records(self) -> pl.DataFrame:
        by_shard = (
            shard.group_by("subject_id").agg(last_record=pl.col("time").max()) for shard in self.timeline.shards
        )
        return pl.concat(shard.collect() for shard in by_shard)
