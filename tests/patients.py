"""Small hospitals whose times are whole hours, and a slow, obvious reference for the outcome task."""

from dataclasses import dataclass, field

import polars as pl

from forechart import load_study
from forechart.reading import Conventions
from forechart.tasks.context import CohortContext
from forechart.timeline import TimelineWriter
from forechart.timeline.schema import DEATHS, EVENTS, ICU_STAYS, STAYS
from support import EPOCH, event, hour, stay

LAB = "LAB/50912"


@dataclass
class Patient:
    stays: list  # (start, end) or (start, end, type); each is named "s" and its number
    labs: list = field(default_factory=list)  # (drawn, value); known 3 hours later
    icu: list = field(default_factory=list)  # (start, end)
    death: float | tuple | None = None  # an hour, or the bounds of a date
    events: list = field(default_factory=list)


def hospital_of(*patients, deaths="all"):
    """Return a timeline of these patients, who are named "0", "1" and so on."""
    events, stays, icu_stays, died = [], [], [], []
    for subject, one in ((str(number), one) for number, one in enumerate(patients)):
        events += [event(LAB, at, value, known=at + 3, subject=subject) for at, value in one.labs]
        events += [row | {"subject_id": subject} for row in one.events]
        stays += [stay(f"s{number}", *times, subject=subject) for number, times in enumerate(one.stays)]
        for number, (start, end) in enumerate(one.icu):
            holder = next(f"s{n}" for n, times in enumerate(one.stays) if start < times[1])
            icu_stays.append((subject, f"i{number}", holder, hour(start), hour(end), hour(start)))
        if one.death is not None:
            earliest, latest = one.death if isinstance(one.death, tuple) else (one.death, one.death)
            died.append({"subject_id": subject, "earliest": hour(earliest), "latest": hour(latest)})
    writer = TimelineWriter(None)
    writer.ledger.table("events").read = len(events)
    writer.add_events("events", pl.DataFrame(events, EVENTS))
    writer.add_stays("stays", pl.DataFrame(stays, STAYS))
    writer.add_icu_stays("icu", pl.DataFrame(icu_stays, ICU_STAYS, orient="row"))
    if deaths != "none":
        writer.add_deaths("deaths", pl.DataFrame(died, DEATHS), in_stays=deaths == "in_hospital")
    return writer.finish()


def task_and_context(timeline, task, single_split="train", **sections):
    study = load_study({"data": {"format": "tables", "path": "."}, "task": task, **sections})
    conventions = Conventions(ledger=timeline.ledger)
    context = CohortContext(study, timeline, timeline, conventions, single_split)
    return study.task.task_class().from_settings(study.task, conventions), context


def cohort_of(timeline, task, single_split="train", **sections):
    made, context = task_and_context(timeline, task, single_split, **sections)
    return made.build_cohort(context)


def in_hours(moments):
    return [(time - EPOCH).total_seconds() / 3600 for time in moments["prediction_time"]]


def rows_of(cohort):
    """Return each moment as (subject, hour, outcome)."""
    subjects = [int(subject) for subject in cohort.moments["subject_id"]]
    return sorted(zip(subjects, in_hours(cohort.moments), cohort.outcome().tolist(), strict=True))


def exclusions_of(cohort, unit="moments"):
    return {step.step: step.excluded for step in cohort.flow if step.excluded and step.unit == unit}


def reference(patients, outcome, *, at, every, within, gap, in_icu, data_end, long):
    """Return (subject, hour, outcome) for closed stays that do not overlap. A `within` of None is the stay."""
    rows = []
    for subject, patient in enumerate(patients):
        death = float("inf") if patient.death is None else patient.death
        for admitted, discharged in patient.stays:
            in_this_stay = [(start, end) for start, end in patient.icu if admitted <= start < discharged]
            episodes = in_this_stay if in_icu else [(admitted, discharged)]
            for start, end in episodes:
                onsets = {
                    "death": [death],
                    "long_stay": [start + long] if end > start + long else [],
                    "icu_transfer": [began for began, _ in patient.icu if began >= admitted],
                    "readmission": [began for began, _ in (patient.icu if in_icu else patient.stays) if began >= end],
                    # A result that comes in after the admission is on the chart, though it was drawn just before.
                    "lab": [drawn for drawn, value in patient.labs if value > 1.5 and drawn + 3 >= admitted],
                }[outcome]
                onset = min(onsets, default=float("inf"))
                if every:
                    times = list(range(start + every, end, every))
                else:
                    times = [end if time == "discharge" else start + time for time in at]
                    times = [now for now, time in zip(times, at, strict=True) if now < end or time == "discharge"]
                for now in times:
                    opens = (end if outcome == "readmission" else now) + gap
                    closes = end if within is None else opens + within
                    if outcome == "long_stay":
                        closes = start + long
                    if death <= opens or onset <= opens:
                        continue
                    if outcome == "readmission" and onset <= end + 1:
                        continue
                    if within is None and end <= opens:
                        continue
                    if within is not None and closes > data_end:
                        continue
                    rows.append((subject, now, int(onset <= closes)))
    return sorted(rows)
