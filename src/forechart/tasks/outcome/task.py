"""The `outcome` task, and the moments at which its models score new data."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Self

import polars as pl

from forechart.codes.icd import describe_categories
from forechart.progress import warn
from forechart.reading import Conventions
from forechart.study.section import duration, validated
from forechart.tasks.at_risk import (
    AFTER_DEATH,
    AFTER_ONSET,
    AFTER_STAY,
    SCORES_THOSE_NOT_AT_RISK,
    first_reason,
    is_known_dead,
)
from forechart.tasks.context import CohortContext
from forechart.tasks.moments import name_current_stays, one_moment, require_classified
from forechart.tasks.outcome.cohort import build_outcome_cohort
from forechart.tasks.outcome.episodes import (
    AFTER_DISCHARGE,
    find_episodes,
    has_left,
    is_near_schedule,
    is_not_reached,
    scheduled_moments,
    with_episodes,
    with_last_seen,
)
from forechart.tasks.outcome.onsets import find_onsets
from forechart.tasks.outcome.settings import DISCHARGE, HOSPITAL_STAY, Definition, OutcomeSettings
from forechart.tasks.outcome.wording import cutoffs_in_words, outcome_in_words, timing_in_words
from forechart.tasks.task import Task, TaskDescription
from forechart.timeline import Cohort, Timeline
from forechart.timeline.schema import MOMENTS, NEVER

_NOW = pl.col("prediction_time")
_OWN_END = pl.coalesce("end", "hospital_end")  # for an ICU stay whose end was never entered
_MAX_QUIET_TIME = timedelta(days=1)  # an open stay with nothing new for longer may have ended unrecorded
_KEYS_OF_TIMING = {"at", "every"}


class OutcomeTask(Task, frozen=True):
    """Predicts an outcome that the study defines, for the patients who are still at risk of it."""

    abstains_in_stays = True

    definition: Definition
    code_names: dict[str, str] = {}  # the descriptions of the outcome's codes

    @classmethod
    def from_settings(cls, settings: OutcomeSettings, conventions: Conventions) -> Self:
        stay_types = ["inpatient"] if settings.in_icu else list(settings.stay_types)
        return cls(rules=cls.redaction_of(settings), definition=settings.definition(), stay_types=stay_types)

    def build_cohort(self, context: CohortContext) -> Cohort:
        return build_outcome_cohort(context.settings(OutcomeSettings), context)

    def describe(self, labels: Sequence[str]) -> TaskDescription:
        definition = self.definition
        outcome, timing = outcome_in_words(definition, self.code_names), timing_in_words(definition)
        among = ", among the patients who are still at risk" if definition.at_risk_only else ""
        return TaskDescription(
            title=f"Prediction of {definition.name or outcome}",
            question=f"How well does the chart, as it stood {timing}, predict {outcome}?",
            outcome=f"{outcome[0].upper()}{outcome[1:]}, predicted {timing}{among}.",
            timing=timing,
            unit="predictions" if definition.every else "stays",
            cutoffs=cutoffs_in_words(definition),
            warnings=() if definition.at_risk_only else (SCORES_THOSE_NOT_AT_RISK,),
        )

    def name_label(self, label: str) -> str:
        return outcome_in_words(self.definition, self.code_names)

    def with_names(self, descriptions: Mapping[str, str]) -> Self:
        codes = [code for event in self.definition.events for code in event.code]
        parents = [code for code in codes if code not in descriptions]  # an ICD code stands for all those under it
        names = {code: descriptions[code] for code in codes if code in descriptions} | describe_categories(parents)
        return self.model_copy(update={"code_names": names})

    @property
    def outcome_recurs(self) -> bool:
        return self.definition.outcome != "death"

    @property
    def scores_icu_stays(self) -> bool:
        return self.definition.in_icu

    def trained_on(self, train: Cohort, timeline: Timeline) -> Self:
        return self  # its definition says which stays it scores, and when

    def require_readable(self, timeline: Timeline) -> None:
        if not self.definition.in_icu:
            require_classified(timeline)

    def serving_moments(
        self, prepared: Timeline, *, latest_only: bool, subjects: pl.Series | None = None
    ) -> pl.DataFrame:
        """Return the study's moments that each stay has reached, while the patient was not known to be past risk.

        A subject's latest is kept even if they were, so that it gets its reason and no earlier score stands in for it.
        """
        episodes = with_last_seen(find_episodes(self.definition, prepared, subjects), prepared)
        if episodes["end"].has_nulls():  # such a stay goes on after its last event, until the data's own last
            now = pl.min_horizontal(pl.col("last_seen") + _MAX_QUIET_TIME, "open_until", pl.lit(_last_known(prepared)))
            episodes = episodes.with_columns(last_seen=pl.when(pl.col("end").is_null()).then(now))
        moments = scheduled_moments(self.definition, episodes).filter(~is_not_reached(), ~has_left())
        moments = moments.select(*MOMENTS).unique().sort("subject_id", "prediction_time", "stay_id", "cutoff")
        if latest_only:
            return moments.unique("subject_id", keep="last", maintain_order=True)
        return moments.filter(self.exclusion_reasons(prepared, moments).is_null())

    def with_stays_named(self, moments: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
        """Give the user's moments their stay. One that has ended is named too, if the outcome is tied to its end."""
        definition = self.definition
        stays = timeline.stays
        if definition.in_icu:
            stays = stays.join(timeline.icu_stays, on=["subject_id", "stay_id"], how="semi")
        else:
            stays = stays.filter(pl.col("stay_type").is_in(self.stay_types))
        is_tied = definition.ends_at_discharge or DISCHARGE in definition.times
        return name_current_stays(moments, stays, even_if_closed=is_tied)

    def live_moment(self, prepared: Timeline, subject: str, now: datetime, stay_id: str | None) -> pl.DataFrame | None:
        """Return the present moment of the current stay or, for a model of discharge, of one that has just ended."""
        lingers = AFTER_DISCHARGE if DISCHARGE in self.definition.times else timedelta(0)
        current = find_episodes(self.definition, prepared).filter(
            pl.col("start_known_at") <= now, (_OWN_END + lingers > now).fill_null(True)
        )
        named = current.filter(pl.col("stay_id").eq_missing(stay_id))
        candidates = named if named.height else current
        return one_moment(subject, candidates["stay_id"][-1], now) if candidates.height else None

    @property
    def excluding_codes(self) -> list[str]:
        return [code for event in self.definition.events for code in event.code if self.definition.at_risk_only]

    def usual_moment(self, hours: float, *, at_discharge: bool) -> tuple[float, bool]:
        definition, hour = self.definition, timedelta(hours=1)
        if definition.every:
            return max(hours, duration(definition.every) / hour), False
        timed = [duration(time) / hour for time in definition.times if time != DISCHARGE]
        if not timed or (at_discharge and DISCHARGE in definition.times):
            return hours, True
        return min(timed, key=lambda time: abs(time - hours)), False

    def trained_moment(self, prepared: Timeline, live: pl.DataFrame) -> pl.DataFrame | None:
        """Return the last of the fixed times that the stay has reached, unless its window has passed.

        A model of intervals was trained all through the stay, so it scores the present.
        """
        definition, now = self.definition, live["prediction_time"].item()
        if definition.every:
            return None if self.is_mistimed(prepared, live).item() else live
        episodes = find_episodes(definition, prepared)
        current = episodes.join(with_episodes(live, episodes), on="episode", how="semi")
        reached = scheduled_moments(definition, current).filter(now >= _NOW, ~has_left())
        if definition.length is not None:
            reached = reached.filter(_NOW + duration(definition.gap) + definition.length > now)
        return live.with_columns(prediction_time=reached["prediction_time"].max()) if reached.height else None

    @property
    def scores_as_stays_begin(self) -> bool:
        definition = self.definition
        first = definition.every or definition.times[0]
        return first != DISCHARGE and duration(first) <= timedelta(hours=1 if definition.every else 0)

    def exclusion_reasons(self, timeline: Timeline, moments: pl.DataFrame) -> pl.Series:
        """Abstain where the chart, as it stood then, shows that the patient is not at risk."""
        definition = self.definition
        episodes = find_episodes(definition, timeline, moments["subject_id"].drop_nulls().unique())
        rows = with_episodes(moments, episodes).with_columns(is_dead=is_known_dead(moments, timeline))
        reasons = {AFTER_DEATH: pl.col("is_dead")}
        if definition.ends_at_discharge or definition.in_icu:
            kind = "ICU" if definition.in_icu else " or ".join(definition.stay_types)
            reasons[f"the patient is in no {kind} stay"] = pl.col("episode").is_null()
        if definition.ends_at_discharge:
            end = pl.col("hospital_end") if definition.window == HOSPITAL_STAY else _OWN_END
            reasons[AFTER_STAY] = end <= _NOW
        if definition.at_risk_only and definition.outcome != "death":
            reasons[AFTER_ONSET] = pl.col("row").is_in(self._rows_after_onset(rows, episodes, timeline).implode())
        return first_reason(rows, reasons)

    def _rows_after_onset(self, rows: pl.DataFrame, episodes: pl.DataFrame, timeline: Timeline) -> pl.Series:
        onsets = find_onsets(self.definition, episodes.join(rows, on="episode", how="semi"), timeline)
        shown = onsets.group_by("episode", "withdrawn_at").agg(pl.col("known_at").min())
        is_shown = _NOW.is_between("known_at", pl.col("withdrawn_at").fill_null(NEVER), closed="left")
        return rows.join(shown, on="episode").filter(is_shown)["row"]

    def is_mistimed(self, prepared: Timeline, moments: pl.DataFrame) -> pl.Series:
        episodes = find_episodes(self.definition, prepared, moments["subject_id"].drop_nulls().unique())
        rows = with_episodes(moments, episodes)
        return rows.select(~is_near_schedule(self.definition).fill_null(False)).to_series()

    @classmethod
    def settings_to_validate(cls, settings: Any, trained: Task, labels: Sequence[str]) -> OutcomeSettings:
        """Fill the keys that the study leaves out from the model. An event may have another code in other data."""
        super().settings_to_validate(settings, trained, labels)
        given = settings.model_dump(exclude_unset=True)
        if not isinstance(trained, cls):
            own = {"name": labels[0]} if len(labels) == 1 else {}
        elif settings.outcome == trained.definition.outcome or (settings.events and trained.definition.events):
            replaced = _KEYS_OF_TIMING if _KEYS_OF_TIMING & set(given) else set()
            replaced |= (
                {"longer_than", "within", "until_discharge"} if {"longer_than", "within"} & set(given) else set()
            )
            own = trained.definition.model_dump(exclude=replaced) | {"name": labels[0]}
        else:
            own = {}
        merged = own | given | ({"name": own["name"]} if own else {})
        adapted = validated(OutcomeSettings, merged, folder=Path(), source="The study's [task] with the model's keys")
        if isinstance(trained, cls) and outcome_in_words(adapted) != outcome_in_words(trained.definition):
            warn(
                f"The model predicts {outcome_in_words(trained.definition)}, "
                f"and is validated on {outcome_in_words(adapted)}."
            )
        return adapted


def _last_known(timeline: Timeline) -> datetime:
    """Return when the data last showed something new."""
    known_at = pl.col("known_at")
    by_shard = [shard.select(known_at.filter(known_at < NEVER).max()).collect() for shard in timeline.shards]
    last: datetime = pl.concat(by_shard).max().item()
    return last
