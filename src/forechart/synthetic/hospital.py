"""A simulated hospital in MIMIC-III's file layout. An acute illness moves its labs days before a note names it."""

import random
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import polars as pl

from forechart.synthetic.illnesses import COMPLAINTS, ILLNESSES, LABS, PLANS, ROUTINE, Illness, Lab
from forechart.synthetic.outcomes import Onsets, Outcomes

_MINUTE, _HOUR, _DAY = timedelta(minutes=1), timedelta(hours=1), timedelta(days=1)

_ETHNICITY_WEIGHTS = {"WHITE": 6, "BLACK/AFRICAN AMERICAN": 2, "HISPANIC OR LATINO": 1, "ASIAN": 1}
_AGES = (25, 88)
_TYPICAL_AGE = 56  # a chronic illness has its base prevalence at this age
_FIRST_DAY = datetime(2150, 1, 1)
_ENROLMENT_MINUTES = 3 * 365 * 24 * 60  # the period in which first admissions fall
_FIRST_ADMISSION_ID = 100_001
_FIRST_ICU_STAY_ID = 200_001
_READMISSION_RATE = 0.12
_DAYS_TO_READMISSION = (20, 300)

# Some patients are only observed, and go home within a day. Nothing in their first hours gives that away.
_SHORT_STAY_FRACTION = 0.2
_SHORT_STAY_HOURS = (6, 20)
_SHORT_STAY_CODE = "78659"  # other chest pain
_MALAISE_CODE = "78079"

_RISK_IF_PREDISPOSED, _RISK_OTHERWISE = 1.8, 0.9  # multiples of an acute illness's base prevalence
_DAYS_TO_ONSET = (-0.5, 1.5)  # from admission
_DAYS_TO_RECOGNITION = (1.5, 5)  # from onset
_TIME_TO_FULL_EFFECT = 18 * _HOUR  # on labs, from onset
_SEVERITIES = (0.5, 1.3)
_SEVERITY_IF_TREATED = 1.3  # a multiple
_PROCEDURE_RATE = 0.5
_PRESCRIPTION_RATE = 0.6
_UNRELATED_DRUGS = [*(illness.drug for illness in ILLNESSES if illness.drug), *["Acetaminophen"] * 6]

# Records are incomplete. These are the chances that a stay lacks a table, and that an illness is written down.
_NO_LABS_RATE = _NO_NOTES_RATE = 0.05
_CODING_RATE = 0.95
_HISTORY_MENTION_RATE, _PROGRESS_MENTION_RATE, _SUMMARY_MENTION_RATE = 0.8, 0.75, 0.93

# The chances that a round of tests includes a lab.
_ROUTINE_ORDER_RATE, _ABNORMAL_ORDER_RATE, _OTHER_ORDER_RATE = 0.9, 0.55, 0.3
_BASELINE_STD = _NOISE_STD = 0.7  # between and within stays, in multiples of the lab's spread


@dataclass(frozen=True, eq=False)
class Course:
    """One illness in one stay."""

    illness: Illness
    onset: datetime
    recognised: datetime
    treated: bool  # with its procedure, a day after it is recognised

    @property
    def procedure(self) -> tuple[str, str, str] | None:
        """The code, name and wording of the procedure that was done, if any."""
        return self.illness.procedure if self.treated else None

    def effect_at(self, time: datetime) -> float:
        """Return how much of its full effect on labs the illness has by this time, from 0 to 1."""
        return min(1, max(0, (time - self.onset) / _TIME_TO_FULL_EFFECT))


@dataclass(frozen=True)
class Admission:
    ids: dict[str, int]  # the subject_id and hadm_id of each of its rows
    admitted: datetime
    discharged: datetime
    courses: list[Course]
    is_short: bool

    @property
    def onsets(self) -> Onsets:
        return {course.illness.code: course.onset for course in self.courses if not course.illness.chronic}


@dataclass
class Hospital:
    """Simulates patients one by one, and collects their rows by table."""

    rng: random.Random
    outcomes: Outcomes
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=lambda: defaultdict(list))

    def add_row(self, table: str, **row: Any) -> None:
        rows = self.tables[table]
        rows.append({"ROW_ID": len(rows) + 1, **{name.upper(): value for name, value in row.items()}})

    def add_patient(self, subject: int) -> None:
        """Simulate a patient with one or two admissions."""
        rng = self.rng
        admitted = _FIRST_DAY + rng.randrange(_ENROLMENT_MINUTES) * _MINUTE
        age, sex = rng.randint(*_AGES), rng.choice("FM")
        (ethnicity,) = rng.choices(list(_ETHNICITY_WEIGHTS), list(_ETHNICITY_WEIGHTS.values()))
        born, insurance = datetime(admitted.year - age, 1, 1), self.outcomes.insurance(age)
        chronic = [
            illness
            for illness in ILLNESSES
            if illness.chronic and rng.random() < illness.prevalence * age / _TYPICAL_AGE
        ]
        admission_count = 2 if rng.random() < _READMISSION_RATE else 1
        for number in range(1, admission_count + 1):
            admission = self._draw_admission(subject, chronic, admitted)
            died = number == admission_count and self.outcomes.dies_in_stay(admission.onsets, age)
            self.add_row(
                "ADMISSIONS",
                **admission.ids,
                admittime=admitted,
                dischtime=admission.discharged,
                deathtime=admission.discharged if died else None,
                admission_type="EMERGENCY",
                insurance=insurance,
                ethnicity=ethnicity,
                hospital_expire_flag=int(died),
            )
            self._add_icu_stay(admission, age)
            self._add_codes(admission)
            self._add_prescriptions(admission)
            if rng.random() > _NO_LABS_RATE:
                self._add_labs(admission)
            if rng.random() > _NO_NOTES_RATE:
                self._add_notes(admission, f"{age}-year-old {'woman' if sex == 'F' else 'man'}")
            self._add_summary(admission, died=died)
            admitted = admission.discharged + rng.randint(*_DAYS_TO_READMISSION) * _DAY
        death = admission.discharged if died else self.outcomes.later_death(admission.onsets, age, admission.discharged)
        self.add_row("PATIENTS", subject_id=subject, gender=sex, dob=born, dod=_midnight(death) if death else None)

    def _add_icu_stay(self, admission: Admission, age: int) -> None:
        if times := self.outcomes.icu_stay(admission.onsets, age, admission.admitted, admission.discharged):
            icu_stay_id = _FIRST_ICU_STAY_ID + len(self.tables.get("ICUSTAYS", ()))
            self.add_row("ICUSTAYS", **admission.ids, icustay_id=icu_stay_id, intime=times[0], outtime=times[1])

    def _draw_admission(self, subject: int, chronic: list[Illness], admitted: datetime) -> Admission:
        """Draw an admission's illnesses and its length, which grows with their number."""
        courses = [Course(illness, admitted - 30 * _DAY, admitted, treated=False) for illness in chronic]
        is_short = self.rng.random() < _SHORT_STAY_FRACTION
        if is_short:
            hours = self.rng.uniform(*_SHORT_STAY_HOURS)
        else:
            courses = self._with_acute_courses(courses, admitted)
            days = 2 + 0.9 * len(courses) + self.rng.gammavariate(2, 1.4)
            hours = 24 * days
        ids = {"subject_id": subject, "hadm_id": _FIRST_ADMISSION_ID + len(self.tables["ADMISSIONS"])}
        return Admission(ids, admitted, admitted + round(hours * 60) * _MINUTE, courses, is_short)

    def _with_acute_courses(self, chronic_courses: list[Course], admitted: datetime) -> list[Course]:
        """Draw the acute illnesses. Some are likelier if the patient already has another illness."""
        rng = self.rng
        courses = list(chronic_courses)
        for illness in ILLNESSES:
            is_predisposed = any(course.illness.code == illness.made_likelier_by for course in courses)
            risk = illness.prevalence * (_RISK_IF_PREDISPOSED if is_predisposed else _RISK_OTHERWISE)
            if not illness.chronic and rng.random() < risk:
                onset = admitted + rng.uniform(*_DAYS_TO_ONSET) * _DAY
                recognised = onset + rng.uniform(*_DAYS_TO_RECOGNITION) * _DAY
                treated = bool(illness.procedure) and rng.random() < _PROCEDURE_RATE
                courses.append(Course(illness, onset, recognised, treated))
        return courses

    def _add_codes(self, admission: Admission) -> None:
        """Add the billing codes. Coders miss a few illnesses, and every stay is billed with something."""
        diagnoses = [course.illness.code for course in admission.courses if self.rng.random() < _CODING_RATE]
        if admission.is_short:
            diagnoses.append(_SHORT_STAY_CODE)
        for number, code in enumerate(diagnoses or [_MALAISE_CODE], 1):
            self.add_row("DIAGNOSES_ICD", **admission.ids, seq_num=number, icd9_code=code)
        procedures = [course.procedure for course in admission.courses if course.procedure]
        for number, (code, _, _) in enumerate(procedures, 1):
            self.add_row("PROCEDURES_ICD", **admission.ids, seq_num=number, icd9_code=code)

    def _add_prescriptions(self, admission: Admission) -> None:
        """Add one unrelated drug on admission, and for some illnesses their drug once they are recognised."""
        treatments = [
            (course.recognised, course.illness.drug)
            for course in admission.courses
            if course.illness.drug and self.rng.random() < _PRESCRIPTION_RATE
        ]
        for time, drug in [(admission.admitted, self.rng.choice(_UNRELATED_DRUGS)), *treatments]:
            if time < admission.discharged:
                self.add_row("PRESCRIPTIONS", **admission.ids, startdate=_midnight(time), drug=drug)

    def _add_labs(self, admission: Admission) -> None:
        """Add rounds of tests: about two per day at first, and fewer after the second day."""
        rng = self.rng
        baselines = {lab: rng.gauss(0, _BASELINE_STD) for lab in LABS}
        severities = {
            course: rng.uniform(*_SEVERITIES) * (_SEVERITY_IF_TREATED if course.treated else 1)
            for course in admission.courses
        }
        time = admission.admitted + rng.randint(10, 120) * _MINUTE
        while time < admission.discharged - 4 * _HOUR:
            for lab in LABS:
                shift = _shift_by_illnesses(lab, severities, time)
                if rng.random() < _order_rate(lab, shift):
                    self._add_result(admission, lab, time, z_score=baselines[lab] + shift + rng.gauss(0, _NOISE_STD))
            max_hours_between_rounds = 14 if time < admission.admitted + 2 * _DAY else 36
            time += rng.randint(10, max_hours_between_rounds) * _HOUR

    def _add_result(self, admission: Admission, lab: Lab, time: datetime, z_score: float) -> None:
        lowest_value = lab.mean / 10
        digits = lab.digits + 1 if lab.mean < 0.1 else lab.digits
        value = round(max(lowest_value, lab.mean + lab.spread * z_score), digits)
        self.add_row(
            "LABEVENTS",
            **admission.ids,
            itemid=lab.item,
            charttime=time,
            value=f"{value:g}",
            valuenum=value,
            valueuom=lab.unit or None,
        )

    def _add_notes(self, admission: Admission, person: str) -> None:
        """Add an admission note, then a progress note every day or two."""
        rng = self.rng
        text = self._admission_note(admission, person)
        time = admission.admitted + rng.randint(1, 5) * _HOUR
        self._add_note(admission, "Physician ", time, text)
        while (time := time + rng.randint(24, 52) * _HOUR) < admission.discharged - 3 * _HOUR:
            text = self._progress_note(admission, time)
            self._add_note(admission, rng.choice(["Physician ", "Nursing", "Nursing/other"]), time, text)

    def _admission_note(self, admission: Admission, person: str) -> str:
        """Write a note that names most of the chronic illnesses, and none of the acute ones."""
        rng = self.rng
        history = " ".join(
            rng.choice(course.illness.phrases)
            for course in admission.courses
            if course.illness.chronic and rng.random() < _HISTORY_MENTION_RATE
        )
        return (
            f"Admission note\n\n{person} admitted with {rng.choice(COMPLAINTS)}.\n\n"
            f"Past history: {history or 'None reported.'}\n\nPlan: {rng.choice(PLANS)}"
        )

    def _progress_note(self, admission: Admission, time: datetime) -> str:
        """Write a note that names most of the acute illnesses recognised by then, and any recent procedure."""
        rng = self.rng
        recognised = [course for course in admission.courses if not course.illness.chronic and course.recognised < time]
        problems = [
            rng.choice(course.illness.phrases) for course in recognised if rng.random() < _PROGRESS_MENTION_RATE
        ]
        for course in recognised:
            if course.procedure and _DAY < time - course.recognised < 3 * _DAY:
                _, _, wording = course.procedure
                problems.append(wording)
        routine = " ".join(rng.sample(ROUTINE, 2))
        return f"{routine}\n\nAssessment: {' '.join(problems) or 'Stable.'}\n\nPlan: {rng.choice(PLANS)}"

    def _add_note(self, admission: Admission, category: str, time: datetime, text: str) -> None:
        self.add_row(
            "NOTEEVENTS",
            **admission.ids,
            chartdate=time.date(),
            charttime=time,
            storetime=time + self.rng.randint(5, 150) * _MINUTE,
            category=category,
            iserror=None,
            text=text,
        )

    def _add_summary(self, admission: Admission, *, died: bool) -> None:
        """Add a discharge summary that lists nearly every illness. As in MIMIC-III, it has a date but no time."""
        listed = [course for course in admission.courses if self.rng.random() < _SUMMARY_MENTION_RATE]
        diagnoses = "\n\n".join(f"{course.illness.name}." for course in listed) or "Malaise, resolved."
        done = [course.procedure for course in listed if course.procedure]
        procedures = " ".join(f"{name}." for _, name, _ in done) or "None."
        days = (admission.discharged - admission.admitted).days
        ending = f"died after {days} days" if died else f"improved over {days} days and went home in a stable condition"
        plan = "The family was informed." if died else "Follow up with primary care in two weeks."
        text = (
            f"Discharge summary\n\nThe patient {ending}.\n\n"
            f"Discharge diagnoses:\n{diagnoses}\n\nProcedures: {procedures}\n\n{plan}"
        )
        self.add_row(
            "NOTEEVENTS",
            **admission.ids,
            chartdate=admission.discharged.date(),
            charttime=None,
            storetime=None,
            category="Discharge summary",
            iserror=None,
            text=text,
        )


def _shift_by_illnesses(lab: Lab, severities: dict[Course, float], time: datetime) -> float:
    """Return how far the illnesses have moved a lab by this time, in standard deviations. Only blood tests move."""
    if lab.fluid != "Blood":
        return 0
    return sum(
        course.illness.labs.get(lab.name, 0) * severity * course.effect_at(time)
        for course, severity in severities.items()
    )


def _order_rate(lab: Lab, shift: float) -> float:
    """Return the chance that a round includes a lab. One that is not routine is ordered more often when abnormal."""
    if lab.routine:
        return _ROUTINE_ORDER_RATE
    return _ABNORMAL_ORDER_RATE if abs(shift) > 1 else _OTHER_ORDER_RATE


def _midnight(time: datetime) -> datetime:
    return datetime(time.year, time.month, time.day)


def simulate_hospital(folder: Path, patients: int, seed: int) -> None:
    """Simulate this many patients, and write their tables to `folder` as CSV files."""
    hospital = Hospital(random.Random(seed), Outcomes(seed))
    for subject in range(1, patients + 1):
        hospital.add_patient(subject)
    for lab in LABS:
        hospital.add_row("D_LABITEMS", itemid=lab.item, label=lab.name, fluid=lab.fluid)
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in hospital.tables.items():
        table = pl.DataFrame(rows, infer_schema_length=None)
        table.write_csv(folder / f"{name}.csv", datetime_format="%Y-%m-%d %H:%M:%S")
