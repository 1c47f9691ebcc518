"""A simulated hospital in MIMIC-III's file layout. An acute illness moves its labs days before a note names it."""

import random
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import polars as pl

from forechart.synthetic.illnesses import COMPLAINTS, ILLNESSES, LABS, PLANS, ROUTINE, Illness

_ETHNICITIES = {"WHITE": 6, "BLACK/AFRICAN AMERICAN": 2, "HISPANIC OR LATINO": 1, "ASIAN": 1}
_HOUR, _DAY = timedelta(hours=1), timedelta(days=1)
# Some patients are only observed, and go home within a day. Nothing in their first hours gives that away.
_SHORT_STAY_FRACTION = 0.2
_SHORT_STAY_HOURS = (6, 20)
_SHORT_STAY_CODE = "78659"  # other chest pain
_MALAISE = "78079"


@dataclass(frozen=True, eq=False)
class Course:
    illness: Illness
    onset: datetime
    recognised: datetime
    treated: bool  # with its procedure, a day after it is recognised


@dataclass
class Hospital:
    draw: random.Random
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=lambda: defaultdict(list))

    def add(self, table: str, **row: Any) -> None:
        rows = self.tables[table]
        rows.append({"ROW_ID": len(rows) + 1, **{name.upper(): value for name, value in row.items()}})

    def patient(self, subject: int) -> None:
        draw = self.draw
        admitted = datetime(2150, 1, 1) + timedelta(minutes=draw.randrange(3 * 365 * 24 * 60))
        age, sex = draw.randint(25, 88), draw.choice("FM")
        ethnicity = draw.choices([*_ETHNICITIES], [*_ETHNICITIES.values()])[0]
        self.add("PATIENTS", subject_id=subject, gender=sex, dob=datetime(admitted.year - age, 1, 1))
        chronic = [illness for illness in ILLNESSES if illness.chronic and draw.random() < illness.share * age / 56]
        for _ in range(1 + (draw.random() < 0.12)):
            if is_short := draw.random() < _SHORT_STAY_FRACTION:
                courses = _chronic_courses(chronic, admitted)
                hours = draw.uniform(*_SHORT_STAY_HOURS)
            else:
                courses = self._courses(chronic, admitted)
                hours = 24 * (2 + 0.9 * len(courses) + draw.gammavariate(2, 1.4))
            discharged = admitted + timedelta(minutes=round(hours * 60))
            keys = {"subject_id": subject, "hadm_id": 100_001 + len(self.tables["ADMISSIONS"])}
            self.add(
                "ADMISSIONS",
                **keys,
                admittime=admitted,
                dischtime=discharged,
                admission_type="EMERGENCY",
                ethnicity=ethnicity,
            )
            self._codes_and_drugs(keys, courses, admitted, discharged, is_short)
            if draw.random() > 0.05:
                self._labs(keys, courses, admitted, discharged)
            if draw.random() > 0.05:
                self._notes(keys, courses, admitted, discharged, f"{age}-year-old {'woman' if sex == 'F' else 'man'}")
            self._summary(keys, courses, admitted, discharged)
            admitted = discharged + draw.randint(20, 300) * _DAY

    def _courses(self, chronic: list[Illness], admitted: datetime) -> list[Course]:
        draw = self.draw
        courses = _chronic_courses(chronic, admitted)
        for illness in ILLNESSES:
            likelier = any(course.illness.code == illness.made_likelier_by for course in courses)
            if not illness.chronic and draw.random() < illness.share * (1.8 if likelier else 0.9):
                onset = admitted + draw.uniform(-0.5, 1.5) * _DAY
                courses.append(
                    Course(
                        illness,
                        onset,
                        onset + draw.uniform(1.5, 5) * _DAY,
                        bool(illness.procedure) and draw.random() < 0.5,
                    )
                )
        return courses

    def _codes_and_drugs(
        self, keys: dict[str, int], courses: list[Course], admitted: datetime, discharged: datetime, is_short: bool
    ) -> None:
        # Coders miss a few illnesses, and every stay is billed with something.
        coded = [course.illness.code for course in courses if self.draw.random() < 0.95]
        coded += [_SHORT_STAY_CODE] * is_short
        for place, code in enumerate(coded or [_MALAISE], 1):
            self.add("DIAGNOSES_ICD", **keys, seq_num=place, icd9_code=code)
        for place, procedure in enumerate(
            (c.illness.procedure for c in courses if c.treated and c.illness.procedure), 1
        ):
            self.add("PROCEDURES_ICD", **keys, seq_num=place, icd9_code=procedure[0])
        started = [(c.recognised, c.illness.drug) for c in courses if c.illness.drug and self.draw.random() < 0.6]
        unrelated = self.draw.choice([*(illness.drug for illness in ILLNESSES if illness.drug), *["Acetaminophen"] * 6])
        for time, drug in [(admitted, unrelated), *started]:
            if time < discharged:
                self.add("PRESCRIPTIONS", **keys, startdate=_midnight(time), drug=drug)

    def _labs(self, keys: dict[str, int], courses: list[Course], admitted: datetime, discharged: datetime) -> None:
        draw = self.draw
        own_level = {lab: draw.gauss(0, 0.7) for lab in LABS}
        severity = {course: draw.uniform(0.5, 1.3) * (1.3 if course.treated else 1) for course in courses}
        time = admitted + draw.randint(10, 120) * timedelta(minutes=1)
        while time < discharged - 4 * _HOUR:
            for lab in LABS:
                shift = sum(
                    course.illness.labs.get(lab.name, 0)
                    * severity[course]
                    * min(1, max(0, (time - course.onset) / (18 * _HOUR)))
                    for course in courses
                    if lab.fluid == "Blood"
                )
                if draw.random() < (0.9 if lab.routine else 0.55 if abs(shift) > 1 else 0.3):
                    value = round(
                        max(
                            lab.mean / 10,
                            lab.mean + lab.spread * (own_level[lab] + shift + draw.gauss(0, 0.7)),
                        ),
                        lab.digits + (lab.mean < 0.1),
                    )
                    self.add(
                        "LABEVENTS",
                        **keys,
                        itemid=lab.item,
                        charttime=time,
                        value=f"{value:g}",
                        valuenum=value,
                        valueuom=lab.unit or None,
                    )
            time += draw.randint(10, 14 if time < admitted + 2 * _DAY else 36) * _HOUR

    def _notes(
        self,
        keys: dict[str, int],
        courses: list[Course],
        admitted: datetime,
        discharged: datetime,
        person: str,
    ) -> None:
        draw = self.draw
        history = " ".join(draw.choice(c.illness.phrases) for c in courses if c.illness.chronic and draw.random() < 0.8)
        text = (
            f"Admission note\n\n{person} admitted with {draw.choice(COMPLAINTS)}.\n\nPast history: "
            f"{history or 'None reported.'}\n\nPlan: {draw.choice(PLANS)}"
        )
        time = admitted + draw.randint(1, 5) * _HOUR
        self._note(keys, "Physician ", time, text)
        while (time := time + draw.randint(24, 52) * _HOUR) < discharged - 3 * _HOUR:
            known = [course for course in courses if not course.illness.chronic and course.recognised < time]
            problems = [draw.choice(course.illness.phrases) for course in known if draw.random() < 0.75]
            problems += [
                c.illness.procedure[2]
                for c in known
                if c.treated and c.illness.procedure and _DAY < time - c.recognised < 3 * _DAY
            ]
            text = (
                f"{' '.join(draw.sample(ROUTINE, 2))}\n\nAssessment: {' '.join(problems) or 'Stable.'}\n\nPlan: "
                f"{draw.choice(PLANS)}"
            )
            self._note(keys, draw.choice(["Physician ", "Nursing", "Nursing/other"]), time, text)

    def _note(self, keys: dict[str, int], category: str, time: datetime, text: str) -> None:
        stored = time + self.draw.randint(5, 150) * timedelta(minutes=1)
        self.add(
            "NOTEEVENTS",
            **keys,
            chartdate=time.date(),
            charttime=time,
            storetime=stored,
            category=category,
            iserror=None,
            text=text,
        )

    def _summary(self, keys: dict[str, int], courses: list[Course], admitted: datetime, discharged: datetime) -> None:
        listed = [course for course in courses if self.draw.random() < 0.93]
        diagnoses = "\n\n".join(f"{course.illness.name}." for course in listed) or "Malaise, resolved."
        procedures = (
            " ".join(f"{c.illness.procedure[1]}." for c in listed if c.treated and c.illness.procedure) or "None."
        )
        text = (
            f"Discharge summary\n\nThe patient improved over {(discharged - admitted).days} days and went home "
            "in a stable condition.\n\n"
            f"Discharge diagnoses:\n{diagnoses}\n\nProcedures: {procedures}\n\n"
            "Follow up with primary care in two weeks."
        )
        self.add(
            "NOTEEVENTS",
            **keys,
            chartdate=discharged.date(),
            charttime=None,
            storetime=None,
            category="Discharge summary",
            iserror=None,
            text=text,
        )


def _chronic_courses(chronic: list[Illness], admitted: datetime) -> list[Course]:
    return [Course(illness, admitted - 30 * _DAY, admitted, False) for illness in chronic]


def _midnight(time: datetime) -> datetime:
    return datetime(time.year, time.month, time.day)


def simulate_hospital(folder: Path, patients: int, seed: int) -> None:
    hospital = Hospital(random.Random(seed))
    for subject in range(1, patients + 1):
        hospital.patient(subject)
    for lab in LABS:
        hospital.add("D_LABITEMS", itemid=lab.item, label=lab.name, fluid=lab.fluid)
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in hospital.tables.items():
        pl.DataFrame(rows, infer_schema_length=None).write_csv(
            folder / f"{name}.csv", datetime_format="%Y-%m-%d %H:%M:%S"
        )
