"""Building the cohort of an `outcome` study: its moments, their windows, and who is still at risk."""

import numpy as np
import polars as pl
from scipy import sparse

from forechart.errors import StudyError
from forechart.study.section import duration
from forechart.tasks.at_risk import keep_at_risk, with_deaths
from forechart.tasks.context import CohortContext
from forechart.tasks.flow import Flow, among
from forechart.tasks.moments import require_classified
from forechart.tasks.outcome.episodes import (
    EVERY,
    find_episodes,
    has_left,
    is_not_reached,
    scheduled_moments,
    with_last_seen,
)
from forechart.tasks.outcome.events import check_events
from forechart.tasks.outcome.follow_up import FollowUp
from forechart.tasks.outcome.onsets import find_onsets, is_transfer
from forechart.tasks.outcome.settings import DISCHARGE, HOSPITAL_STAY, STAY, OutcomeSettings
from forechart.tasks.splits import assign_splits
from forechart.timeline import Cohort, Timeline
from forechart.timeline.deaths import earliest_end
from forechart.timeline.schema import IS_STANDING, MOMENTS, STAY_KEY, TIME

_NOW, _ONSET = pl.col("prediction_time"), pl.col("onset")
_WINDOW_START, _WINDOW_END = pl.col("window_start"), pl.col("window_end")
_BILLED_OUTCOME = (
    "The outcome is a billing code, which does not say when the condition began. Some patients had it already when "
    "they were scored, so these figures are for recognising it as well as for predicting it."
)
_NO_DEATHS = "The data records no deaths, so patients who died in hospital count as not readmitted."


def build_outcome_cohort(task: OutcomeSettings, context: CohortContext) -> Cohort:
    """Return the moments at which a patient is at risk and their outcome is known, with all others counted."""
    timeline = context.timeline
    warnings = _check_data(task, timeline)
    stay_flow, flow = Flow("all", "stays"), Flow("all", "moments")
    episodes = _eligible_episodes(task, timeline, stay_flow)
    onsets = find_onsets(task, episodes, timeline).filter(IS_STANDING)
    warnings += _check_billing(task, onsets)

    moments = scheduled_moments(task, episodes)
    if task.every:
        stay_flow.exclude(episodes, ~among("episode", moments["episode"]), f"shorter than {task.every}")
    moments = flow.start("moments in those stays", moments)
    moments = flow.exclude(moments, is_not_reached(), "the stay is open, and has not reached that time")
    moments = _keep_at_risk(task, _with_onsets(task, _with_windows(task, moments), onsets), timeline, flow)
    follow_up = FollowUp(task, timeline)
    moments = follow_up.keep_known(moments, flow)
    moments = flow.exclude(moments, ~pl.struct(*MOMENTS).is_first_distinct(), "repeats a moment")

    is_positive = (_ONSET <= _WINDOW_END).fill_null(False)
    if task.outcome == "long_stay":  # a discharge date does not add a whole day to the stay
        is_positive &= (earliest_end() > _ONSET).fill_null(True)
    moments = moments.with_columns(is_positive=is_positive, outcome_known_at=_WINDOW_END)
    positives = moments.filter("is_positive").select("subject_id", label=pl.lit(task.label))
    moments = assign_splits(moments, context, flow, positives).sort(
        "subject_id", "prediction_time", "stay_id", "cutoff"
    )
    if moments.is_empty():
        raise StudyError(
            f"No moment is left for the task ({stay_flow}; {flow}).",
            "Check `stay_types`, `at` and `within`. If the extract runs on after its last record, set `data_ends`.",
        )
    cutoffs = task.times or (EVERY,)
    warnings += [f"No patient is at risk at {cutoff}." for cutoff in cutoffs if cutoff not in moments["cutoff"]]
    # A lead time is the time to an onset that a score could foresee, which a billing code or a length of stay lacks.
    has_onset = pl.col("is_positive") & ~pl.col("is_billed") & (task.outcome != "long_stay")
    return Cohort(
        subjects=moments.select("subject_id", "split").unique().sort("subject_id"),
        moments=moments.select(*MOMENTS, "split", group="subject_id", onset_time=pl.when(has_onset).then(_ONSET)),
        outcomes=sparse.csr_array(moments["is_positive"].to_numpy().astype(np.int8)[:, None]),
        labels=(task.label,),
        cutoffs=tuple(cutoff for cutoff in cutoffs if cutoff in moments["cutoff"]),
        flow=(*stay_flow.steps, *flow.steps),
        warnings=(*warnings, *follow_up.warnings),
    )


def _check_data(task: OutcomeSettings, timeline: Timeline) -> list[str]:
    """Raise a StudyError if the data does not record what the study needs. Return any warnings."""
    if task.outcome == "death":
        timeline.coverage.require_deaths()
    if task.in_icu or task.outcome == "icu_transfer":
        timeline.coverage.require_icu_stays()
    if not task.in_icu:
        require_classified(timeline)
    if task.outcome == "readmission" and timeline.has_shared_persons:
        raise StudyError(
            "Some subjects share a person_id, so a patient's return would be missed.",
            "Readmission needs each person's whole record. Map the person's id to subject_id.",
        )
    if task.outcome == "readmission" and timeline.coverage.deaths == "none":
        return [_NO_DEATHS]
    return check_events(task.events, timeline) if task.events else []


def _check_billing(task: OutcomeSettings, onsets: pl.DataFrame) -> list[str]:
    """Refuse a window that would need a billing code's time within its stay."""
    if not onsets["is_billed"].any():
        return []
    stay = HOSPITAL_STAY if task.in_icu else STAY
    is_inside_a_stay = task.times != (DISCHARGE,) and bool({"inpatient", "icu"} & set(task.stay_types))
    if is_inside_a_stay and (task.length or (task.in_icu and task.window != HOSPITAL_STAY)):
        raise StudyError(
            "task.outcome is a billing code, which does not say when in a stay the condition began.",
            f'Use within = "{stay}", or at = "discharge" for a later stay\'s codes.',
        )
    return [] if task.length else [_BILLED_OUTCOME]


def _eligible_episodes(task: OutcomeSettings, timeline: Timeline, flow: Flow) -> pl.DataFrame:
    if task.in_icu:
        flow.start("ICU stays in the data", timeline.icu_stays)
    else:
        stays = flow.start("stays in the data", timeline.stays)
        stays = flow.exclude(stays, timeline.is_held_icu_stay(), "an ICU stay within an admission")
        flow.exclude(stays, ~pl.col("stay_type").is_in(task.stay_types), f"not {' or '.join(task.stay_types)}")
    episodes = with_deaths(with_last_seen(find_episodes(task, timeline), timeline), timeline)
    # A stay in which the patient died is over, even if nobody entered its end.
    died_in_stay = pl.col("died_at").is_between(pl.col("start"), pl.col("last_seen") + duration("1d"))
    if not task.in_icu:
        died_in_stay |= pl.struct(STAY_KEY).is_in(timeline.deaths.select(STAY_KEY).drop_nulls().to_struct().implode())
    death = pl.when(died_in_stay & (pl.col("died_at") <= pl.col("open_until"))).then("died_at")
    return episodes.with_columns(
        end=pl.coalesce("end", death),
        hospital_end=pl.coalesce("hospital_end", death),
        last_seen=pl.when(death.is_null()).then("last_seen"),
    )


def _with_windows(task: OutcomeSettings, moments: pl.DataFrame) -> pl.DataFrame:
    """Add `window_start`, which is not in the window, and `window_end`, which is. An open stay's may be null."""
    start = (pl.col("end") if task.outcome == "readmission" else _NOW) + duration(task.gap)
    if task.outcome == "long_stay":
        end = pl.col("start") + duration(task.long)
    elif task.length is None:
        end = pl.col("hospital_end" if task.window == HOSPITAL_STAY else "end")
    else:
        end = pl.min_horizontal(start + task.length, "end") if task.until_discharge else start + task.length
    return moments.with_columns(window_start=start.cast(TIME), window_end=end.cast(TIME))


def _with_onsets(task: OutcomeSettings, moments: pl.DataFrame, onsets: pl.DataFrame) -> pl.DataFrame:
    """Add the episode's first `onset` or, without `at_risk_only`, its first after the window opens."""
    onsets = onsets.select("episode", "onset", "is_billed").sort("onset", "is_billed")
    if task.at_risk_only:
        return moments.join(onsets.unique("episode", keep="first"), on="episode", how="left", maintain_order="left")
    return moments.sort("window_start", maintain_order=True).join_asof(
        onsets,
        left_on="window_start",
        right_on="onset",
        by="episode",
        strategy="forward",
        allow_exact_matches=False,
        check_sortedness=False,
    )


def _keep_at_risk(task: OutcomeSettings, moments: pl.DataFrame, timeline: Timeline, flow: Flow) -> pl.DataFrame:
    """Leave out the moments whose patient is not at risk then, or no longer is when the window opens."""
    died_at, end = pl.col("died_at"), pl.col("end")
    if task.outcome == "readmission":
        moments = keep_at_risk(moments, timeline, flow, has_left=has_left())
        moments = flow.exclude(moments, died_at <= end, "the stay ended in death")
        moments = flow.exclude(moments, is_transfer(), "the stay ended in a transfer to another stay")
    else:
        moments = keep_at_risk(moments, timeline, flow, has_left=has_left(), onset=_ONSET)
    moments = flow.exclude(moments, _ONSET <= _WINDOW_START, "the outcome begins in the gap")
    moments = flow.exclude(moments, died_at <= _WINDOW_START, "the patient dies in the gap")
    if not task.ends_at_discharge:
        return moments
    last = pl.col("hospital_end") if task.window == HOSPITAL_STAY else end
    moments = flow.exclude(moments, last <= _NOW, "the patient has left the hospital")
    return flow.exclude(moments, last <= _WINDOW_START, "the stay ends in the gap")
