"""Simulate the plain extracts of two hospitals, for screening.

Cases always leave give-aways: abuse codes, telling indications, social-work notes, and more visits after
a disclosure. They differ from other patients in anything else only by `signal`, which may be zero.

A seed's data depends on the order of the random draws, so moving a draw changes the data.
"""

import random
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

_HOUR, _DAY = timedelta(hours=1), timedelta(days=1)
_DAYS_PER_YEAR = 365
_RECORDS_START, _RECORDS_END = datetime(2015, 1, 1), datetime(2023, 12, 31)
_ICD10_START = datetime(2015, 10, 1)
_EARLIEST_BIRTH = datetime(1955, 1, 1)
_BIRTH_RANGE_DAYS = 45 * _DAYS_PER_YEAR
_FIRST_VISIT_RANGE_DAYS = 5 * _DAYS_PER_YEAR

_NORTH_FRACTION = 0.8
_FEMALE_FRACTION = 0.96
_CASE_FRACTION = 0.095
_NORTH_ENROLMENT_FRACTION = 0.78  # of its cases; the south enrols all of its own
_GIVE_AWAY_FRACTION = 0.4  # of a case's visits
_PRESCRIPTION_FRACTION = 0.7  # of the visits whose complaint has a drug
_ROUTINE_SCREEN_FRACTION = 0.05  # of the visits that give nothing away

# Each pair is for non-cases and then for cases, so that `is_case` indexes it.
_RACE_WEIGHTS = {"White": (55, 45), "Black": (18, 26), "Asian": (12, 8), "Other": (15, 21)}
_HISPANIC_FRACTION = (0.15, 0.24)

_REPORT_YEARS = range(2017, 2024)
_REPORT_YEAR_WEIGHTS = {"north": [2, 3, 3, 1, 4, 4, 5], "south": [0, 0, 0, 0, 0, 1, 6]}
_ZIP_CODES = [f"0{2100 + 3 * number}" for number in range(40)]  # from the least deprived to the most
_KIND_BY_SYSTEM = {"VITAL": "vital", "DRUG": "medication", "ZIP": "address"}
_ABUSE_CODES = ("T74.11XA", "Y07.03")


class Imaging(NamedTuple):
    """An imaging exam, and what its report says."""

    cpt_code: str
    name: str
    finding: str


@dataclass(frozen=True)
class Complaint:
    """A reason for a visit, with its codes, its wording in a note, and what is ordered for it."""

    icd10: str
    icd9: str
    text: str
    weight: float  # its relative frequency among non-cases
    relative_risk: float  # how many times likelier in a case, at full signal
    emergency_fraction: float = 0.1
    imaging: Imaging | None = None
    drug: str = ""


_MAMMOGRAM = Imaging("77067", "Screening mammogram", "No suspicious mass.")
_CHEST_RADIOGRAPH = Imaging("71046", "Chest radiograph", "Lungs are clear.")
_FACE_CT = Imaging("70486", "CT of the face", "Soft tissue swelling over the zygoma.")
_HAND_RADIOGRAPH = Imaging("73130", "Hand radiograph", "Fracture of a phalanx.")
_ANKLE_RADIOGRAPH = Imaging("73610", "Ankle radiograph", "No fracture.")
_COMPLAINTS = (
    Complaint("Z00.00", "V70.0", "Here for a routine check-up.", 16, 0.7, 0),
    Complaint("J06.9", "465.9", "Cough and sore throat for four days.", 12, 1),
    Complaint("I10", "401.9", "Blood pressure follow-up.", 9, 1, 0, drug="lisinopril"),
    Complaint("E11.9", "250.00", "Diabetes follow-up.", 6, 1, 0, drug="metformin"),
    Complaint("Z12.31", "V76.12", "Due for screening.", 8, 0.4, 0, _MAMMOGRAM),
    Complaint("M54.5", "724.2", "Low back pain for two weeks.", 7, 1.2, drug="ibuprofen"),
    Complaint("N39.0", "599.0", "Burning on urination.", 6, 1.1, drug="nitrofurantoin"),
    Complaint("F41.9", "300.00", "Feeling anxious most days.", 4, 2.2, drug="sertraline"),
    Complaint("F32.9", "311", "Low mood and little energy.", 4, 2.2, drug="sertraline"),
    Complaint("R07.9", "786.50", "Chest pain at rest.", 3, 1.8, 0.7, _CHEST_RADIOGRAPH),
    Complaint("S00.83XA", "920", "Bruise on the cheek.", 1.2, 4, 0.8, _FACE_CT),
    Complaint("S62.609A", "816.00", "Painful, swollen finger.", 1.2, 3.5, 0.8, _HAND_RADIOGRAPH, drug="oxycodone"),
    Complaint("S93.409A", "845.00", "Twisted an ankle.", 3, 1, 0.6, _ANKLE_RADIOGRAPH),
)
_ORDINARY_FINDINGS = ("Appears well.", "Examination is unremarkable.", "In no distress.")
_SUBTLE_SIGNS = (
    "Sleeping poorly and seems withdrawn.",
    "Has missed several appointments.",
    "Bruises of different ages on the arms.",
)
_DISCLOSURES = (
    "She reports intimate partner violence.",
    "States that her boyfriend hit her.",
    "She does not feel safe at home.",
)


@dataclass(frozen=True)
class _Visit:
    """A visit that has been added as a stay, to which events and notes can be attached."""

    ids: dict[str, str]  # subject_id and stay_id
    start: datetime
    complaint: Complaint
    is_emergency: bool


@dataclass
class Community:
    """A simulator that adds one patient at a time to its tables.

    A patient's `strength` is how much of the signal they show: zero for a non-case, and about `signal` for a case.
    """

    rng: random.Random
    signal: float
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=lambda: defaultdict(list))

    def add_patient(self, subject: str) -> None:
        """Add a subject with their address and all their visits."""
        rng = self.rng
        site = "north" if rng.random() < _NORTH_FRACTION else "south"
        sex = "F" if rng.random() < _FEMALE_FRACTION else "M"
        is_case = rng.random() < _CASE_FRACTION
        strength = self.signal * rng.uniform(0.4, 1.4) if is_case else 0.0
        self._add_subject(subject, sex, site, is_case)

        day = _RECORDS_START + rng.randrange(_FIRST_VISIT_RANGE_DAYS) * _DAY
        self._add_event({"subject_id": subject}, day, self._draw_zip_code(strength), "ZIP")
        report_year = rng.choices(_REPORT_YEARS, _REPORT_YEAR_WEIGHTS[site])[0]
        report_day = datetime(report_year, 1, 1) + rng.randrange(_DAYS_PER_YEAR) * _DAY
        usual_visits_per_year = rng.uniform(0.7, 1.8) * (1 + 0.15 * strength)
        while day < _RECORDS_END:
            has_disclosed = is_case and day >= report_day
            gives_away = is_case and rng.random() < _GIVE_AWAY_FRACTION
            self._add_visit(subject, day, strength, gives_away=gives_away, has_disclosed=has_disclosed)
            visits_per_year = 2 * usual_visits_per_year if has_disclosed else usual_visits_per_year
            day += (1 + int(rng.expovariate(visits_per_year) * _DAYS_PER_YEAR)) * _DAY
        if is_case:
            self._add_disclosure(subject, site, report_day)

    def _add_subject(self, subject: str, sex: str, site: str, is_case: bool) -> None:
        rng = self.rng
        race = rng.choices(list(_RACE_WEIGHTS), [weights[is_case] for weights in _RACE_WEIGHTS.values()])[0]
        birth = _EARLIEST_BIRTH + rng.randrange(_BIRTH_RANGE_DAYS) * _DAY
        ethnicity = "Hispanic" if rng.random() < _HISPANIC_FRACTION[is_case] else "Not Hispanic"
        self.tables["subjects"].append(
            {
                "subject_id": subject,
                "birth_date": birth.date(),
                "sex": sex,
                "race": race,
                "ethnicity": ethnicity,
                "site": site,
            }
        )

    def _draw_zip_code(self, strength: float) -> str:
        """Draw a ZIP code uniformly at zero strength, and otherwise with a skew toward the more deprived."""
        deprivation_quantile = self.rng.random() ** (1 / (1 + 0.5 * strength))
        return _ZIP_CODES[int(len(_ZIP_CODES) * deprivation_quantile)]

    def _add_disclosure(self, subject: str, site: str, day: datetime) -> None:
        """Add the visit at which a case discloses, with its abuse code and, for most, an enrolment."""
        rng = self.rng
        visit = self._add_visit(subject, day, strength=1, gives_away=True, has_disclosed=True)
        if site == "south" or rng.random() < _NORTH_ENROLMENT_FRACTION:
            enrolment_day = day + rng.randint(0, 3) * _DAY
            self.tables[f"enrolments_{site}"].append({"subject_id": subject, "report_date": enrolment_day.date()})
        self._add_event(visit.ids, visit.start, rng.choice(_ABUSE_CODES), "ICD10CM")

    def _add_visit(
        self, subject: str, day: datetime, strength: float, *, gives_away: bool, has_disclosed: bool
    ) -> _Visit:
        """Add one visit with its diagnosis, vital signs, orders and notes."""
        visit = self._add_stay(subject, day, strength)
        complaint = visit.complaint
        self._add_diagnosis(visit, icd9=complaint.icd9, icd10=complaint.icd10)
        self._add_vitals(visit, strength)
        if complaint.drug and self.rng.random() < _PRESCRIPTION_FRACTION:
            self._add_event(visit.ids, visit.start + _HOUR / 2, complaint.drug, "DRUG")
        is_injury = complaint.icd10.startswith("S")
        if gives_away and is_injury:
            self._add_diagnosis(visit, icd9="E960.0", icd10="Y04.0XXA")  # assault

        body = self._draw_note_body(complaint, strength, gives_away=gives_away, has_disclosed=has_disclosed)
        text = f"MRN: {subject}\n{body}\nElectronically signed on {day:%d %b %Y}"
        self._add_note(visit, "Emergency" if visit.is_emergency else "Progress", text)
        if gives_away:
            self._add_note(visit, "Social work", "Met with her alone. Resources were offered.")
        if imaging := complaint.imaging:
            self._add_event(visit.ids, visit.start + _HOUR / 3, imaging.cpt_code, "CPT")
            indication = "Injured at home, story unclear" if gives_away else complaint.text
            report = f"EXAMINATION: {imaging.name}.\nINDICATION: {indication}\nFINDINGS: {imaging.finding}"
            self._add_note(visit, "Radiology", report)
        return visit

    def _add_stay(self, subject: str, day: datetime, strength: float) -> _Visit:
        """Draw a visit's complaint, setting and time of day, and add it as a stay."""
        rng = self.rng
        weights = [complaint.weight * complaint.relative_risk**strength for complaint in _COMPLAINTS]
        complaint = rng.choices(_COMPLAINTS, weights)[0]
        is_emergency = rng.random() < complaint.emergency_fraction + 0.04 * strength
        if is_emergency:
            stay_type, opening_hour, closing_hour, length = "emergency", 0, 19, 4 * _HOUR
        else:
            stay_type, opening_hour, closing_hour, length = "outpatient", 8, 16, _HOUR
        start = day + timedelta(minutes=rng.randrange(opening_hour * 60, closing_hour * 60))
        ids = {"subject_id": subject, "stay_id": f"V{len(self.tables['stays']) + 1:06}"}
        self.tables["stays"].append({**ids, "start": start, "end": start + length, "stay_type": stay_type})
        return _Visit(ids, start, complaint, is_emergency)

    def _add_diagnosis(self, visit: _Visit, *, icd9: str, icd10: str) -> None:
        """Add a diagnosis in the ICD version that was in use at the visit."""
        if visit.start < _ICD10_START:
            self._add_event(visit.ids, visit.start, icd9, "ICD9CM")
        else:
            self._add_event(visit.ids, visit.start, icd10, "ICD10CM")

    def _add_vitals(self, visit: _Visit, strength: float) -> None:
        heart_rate = round(self.rng.gauss(mu=76 + 2 * strength, sigma=10))
        pain_score = round(self.rng.gauss(mu=2 + 3 * visit.is_emergency + 0.4 * strength, sigma=2))
        self._add_event(visit.ids, visit.start, "heart rate", "VITAL", heart_rate, "bpm")
        self._add_event(visit.ids, visit.start, "pain score", "VITAL", max(0, min(10, pain_score)))

    def _draw_note_body(self, complaint: Complaint, strength: float, *, gives_away: bool, has_disclosed: bool) -> str:
        """Write the complaint, one finding, and sometimes a disclosure or a denial."""
        rng = self.rng
        shows_subtle_sign = rng.random() < 0.07 + 0.2 * strength
        sentences = [complaint.text, rng.choice(_SUBTLE_SIGNS if shows_subtle_sign else _ORDINARY_FINDINGS)]
        if has_disclosed:
            sentences.append(rng.choice(_DISCLOSURES))
        elif gives_away or rng.random() < _ROUTINE_SCREEN_FRACTION:
            sentences.append("Denies domestic violence.")
        return " ".join(sentences)

    def _add_event(
        self,
        ids: dict[str, str],
        time: datetime,
        code: str,
        system: str,
        value: float | None = None,
        unit: str | None = None,
    ) -> None:
        self.tables["events"].append(
            {
                "stay_id": None,
                **ids,
                "time": time,
                "kind": _KIND_BY_SYSTEM.get(system),
                "code": code,
                "code_system": system,
                "numeric_value": value,
                "unit": unit,
            }
        )

    def _add_note(self, visit: _Visit, note_type: str, text: str) -> None:
        time = visit.start + _HOUR / 2
        self.tables["notes"].append({**visit.ids, "time": time, "note_type": note_type, "text": text})


def simulate_community(folder: Path, patients: int, seed: int, signal: float = 1.0) -> None:
    """Write CSV files of subjects, stays, events, notes, each site's enrolments, and deprivation by ZIP code."""
    community = Community(random.Random(seed), signal)
    for number in range(1, patients + 1):
        community.add_patient(f"{number:06}")
    community.tables["deprivation"] = [
        {"ZCTA5_FIPS": zip_code, "SDI_score": round(5 + 2.3 * rank)} for rank, zip_code in enumerate(_ZIP_CODES)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in community.tables.items():
        pl.DataFrame(rows, infer_schema_length=None).write_csv(folder / f"{name}.csv", datetime_format="%Y-%m-%d %H:%M")
