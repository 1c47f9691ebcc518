"""One invented hospital, written as the files of each format. Times are hours after the start of 2020."""

import base64
import json
import random
from dataclasses import dataclass, field, fields
from datetime import datetime

import polars as pl

from support import hour

FORMATS = ["tables", "meds", "mimic3", "mimic4", "omop", "fhir"]
RESULT_HOURS = 3  # from a draw to its result, which is the default `lab_delay`
BORN = datetime(1980, 6, 1)
CREATININE, SCREEN = "50912", "777"
TEXTS = ["Acute kidney injury.", "Slept well overnight.", "Denies domestic violence. Pain is controlled."]


@dataclass
class Extract:
    subjects: list = field(default_factory=list)
    stays: list = field(default_factory=list)  # subject, stay, start, end
    labs: list = field(default_factory=list)  # subject, stay, drawn, item, value, description
    diagnoses: list = field(default_factory=list)  # subject, stay, code
    notes: list = field(default_factory=list)  # subject, stay, written, text
    facts: list = field(default_factory=list)  # subject, code, and a time or None

    def __add__(self, other):
        return Extract(*(getattr(self, part.name) + getattr(other, part.name) for part in fields(self)))

    def pulled_at(self, now):
        """The extract that could have been pulled then."""
        ended = {stay for _, stay, _, end in self.stays if end < now}
        return Extract(
            self.subjects,
            [(*row[:3], row[3] if row[3] <= now else None) for row in self.stays if row[2] <= now],
            [row for row in self.labs if row[2] + RESULT_HOURS <= now],
            [row for row in self.diagnoses if row[1] in ended],
            [row for row in self.notes if row[2] <= now],
            [row for row in self.facts if row[2] is None or row[2] <= now],
        )

    def write(self, folder, data_format):
        """Write the files, and return the study's [data]."""
        folder.mkdir(parents=True)
        globals()[f"_write_{data_format}"](self, folder)
        return {"format": data_format, "path": folder} | ({"timezone": "UTC"} if data_format == "fhir" else {})


def patient(subject, is_ill, seed):
    """Two stays. The ill smoke, have a high creatinine, and are billed for kidney failure."""
    draw, chart = random.Random(f"{subject}/{seed}"), Extract([subject])
    for number, start in enumerate([9, 201]):
        stay, end = f"{subject}{number}", start + draw.choice([7, 31, 55])
        chart.stays.append((subject, stay, start, end))
        chart.diagnoses.append((subject, stay, "N179" if is_ill else "I10"))
        for drawn in range(start + 1, end - RESULT_HOURS, 12):
            chart.labs.append((subject, stay, drawn, CREATININE, round(draw.gauss(1 + is_ill, 0.4), 2), "Creatinine"))
        # A give-away, but on a scale that is not listed, so that it ends nobody's follow-up.
        chart.labs.append((subject, stay, start + 2, SCREEN, 2.0 + is_ill, "Domestic violence screen"))
        chart.notes.append(
            (subject, stay, start + 2, TEXTS[0] if is_ill and draw.random() < 0.7 else draw.choice(TEXTS[1:]))
        )
    if draw.random() < (0.8 if is_ill else 0.1):
        chart.facts.append((subject, "smoker", None))
    chart.facts.append((subject, "RACE//white" if draw.random() < 0.8 - 0.6 * is_ill else "RACE//asian", 5))
    return chart


def hospital_of(patients):
    """Every third patient is ill."""
    return sum((patient(str(1000 + number), number % 3 == 0, 0) for number in range(patients)), Extract())


def _csv(folder, name, header, rows):
    columns = header.split()
    text = [[None if cell is None else str(cell) for cell in row] for row in rows]
    pl.DataFrame(text, dict.fromkeys(columns, pl.String), orient="row").write_csv(folder / f"{name}.csv")


def _day(hours):
    return hours and hour(hours).date()


def _billed(extract):
    """Each diagnosis with its stay's start, which is the time that many systems stamp it with."""
    starts = {stay: start for _, stay, start, _ in extract.stays}
    return [(subject, stay, starts[stay], code) for subject, stay, code in extract.diagnoses]


def _write_tables(extract, folder):
    _csv(folder, "subjects", "subject_id birth_date sex", [(subject, BORN.date(), "F") for subject in extract.subjects])
    _csv(folder, "stays", "subject_id stay_id start end", [(*row[:2], *map(hour, row[2:])) for row in extract.stays])
    events = [
        (subject, stay, hour(drawn), hour(drawn + RESULT_HOURS), item, "LAB", value, description)
        for subject, stay, drawn, item, value, description in extract.labs
    ]
    events += [
        (subject, stay, hour(at), None, code, "ICD10CM", None, None) for subject, stay, at, code in _billed(extract)
    ]
    events += [(subject, None, hour(at), None, code, None, None, None) for subject, code, at in extract.facts]
    _csv(folder, "events", "subject_id stay_id time known_at code code_system numeric_value description", events)
    notes = [(subject, stay, hour(at), "nursing", text) for subject, stay, at, text in extract.notes]
    _csv(folder, "notes", "subject_id stay_id time note_type text", notes)


def _write_meds(extract, folder):
    rows = [(subject, BORN, "MEDS_BIRTH", None, None, None) for subject in extract.subjects]
    rows += [(subject, None, "GENDER//F", None, None, None) for subject in extract.subjects]
    rows += [(subject, hour(at), code, None, None, None) for subject, code, at in extract.facts]
    for subject, stay, start, end in extract.stays:
        rows.append((subject, hour(start), "HOSPITAL_ADMISSION", None, None, stay))
        rows += [(subject, hour(end), "HOSPITAL_DISCHARGE", None, None, stay)] if end else []
    for subject, stay, drawn, item, value, _ in extract.labs:
        rows.append((subject, hour(drawn), f"LAB//{item}", value, None, stay))
    rows += [
        (subject, hour(at), f"DIAGNOSIS//ICD//10//{code}", None, None, stay)
        for subject, stay, at, code in _billed(extract)
    ]
    rows += [(subject, hour(at), "NOTE//nursing", None, text, stay) for subject, stay, at, text in extract.notes]
    schema = {"subject_id": pl.String, "time": pl.Datetime("us"), "code": pl.String, "numeric_value": pl.Float32}
    schema |= {"text_value": pl.String, "hadm_id": pl.String}
    for part in ("data", "metadata"):
        (folder / part).mkdir()
    pl.DataFrame(rows, schema, orient="row").cast({"subject_id": pl.Int64}).write_parquet(folder / "data/0.parquet")
    codes = {
        "code": [f"LAB//{CREATININE}", f"LAB//{SCREEN}"],
        "description": ["Creatinine", "Domestic violence screen"],
    }
    pl.DataFrame(codes).write_parquet(folder / "metadata/codes.parquet")


def _write_mimic(extract, folder):
    stays = [(*row[:2], *map(hour, row[2:])) for row in extract.stays]
    _csv(folder, "admissions", "subject_id hadm_id admittime dischtime", stays)
    labs = [(subject, stay, hour(drawn), item, value) for subject, stay, drawn, item, value, _ in extract.labs]
    _csv(folder, "labevents", "subject_id hadm_id charttime itemid valuenum", labs)
    _csv(folder, "d_labitems", "itemid label", [(CREATININE, "Creatinine"), (SCREEN, "Domestic violence screen")])


def _write_mimic3(extract, folder):
    _write_mimic(extract, folder)
    _csv(folder, "patients", "subject_id gender dob", [(subject, "F", BORN) for subject in extract.subjects])
    ninth = [(subject, stay, {"N179": "5849", "I10": "4019"}[code]) for subject, stay, code in extract.diagnoses]
    _csv(folder, "diagnoses_icd", "subject_id hadm_id icd9_code", ninth)
    notes = [(subject, stay, _day(at), hour(at), "Nursing", text) for subject, stay, at, text in extract.notes]
    _csv(folder, "noteevents", "subject_id hadm_id chartdate charttime category text", notes)


def _write_mimic4(extract, folder):
    hosp, note = folder / "hosp", folder / "note"
    hosp.mkdir()
    note.mkdir()
    _write_mimic(extract, hosp)
    _csv(
        hosp, "patients", "subject_id gender anchor_age anchor_year", [(one, "F", 40, 2020) for one in extract.subjects]
    )
    _csv(hosp, "diagnoses_icd", "subject_id hadm_id icd_code icd_version", [(*row, 10) for row in extract.diagnoses])
    notes = [(subject, stay, hour(at), hour(at), text) for subject, stay, at, text in extract.notes]
    _csv(note, "radiology", "subject_id hadm_id charttime storetime text", notes)


def _write_omop(extract, folder):
    _csv(folder, "person", "person_id gender_concept_id year_of_birth", [(one, 8532, 1980) for one in extract.subjects])
    _csv(
        folder,
        "visit_occurrence",
        "person_id visit_occurrence_id visit_concept_id visit_start_date visit_start_datetime "
        "visit_end_date visit_end_datetime",
        [(one, stay, 9201, _day(start), hour(start), _day(end), hour(end)) for one, stay, start, end in extract.stays],
    )
    _csv(
        folder,
        "measurement",
        "person_id visit_occurrence_id measurement_date measurement_datetime measurement_concept_id value_as_number",
        [(subject, stay, _day(at), hour(at), item, value) for subject, stay, at, item, value, _ in extract.labs],
    )
    _csv(
        folder,
        "condition_occurrence",
        "person_id visit_occurrence_id condition_start_date condition_concept_id condition_source_value",
        [(subject, stay, _day(at), 0, code) for subject, stay, at, code in _billed(extract)],
    )
    notes = [(subject, stay, _day(at), hour(at), "Nursing", text) for subject, stay, at, text in extract.notes]
    _csv(folder, "note", "person_id visit_occurrence_id note_date note_datetime note_title note_text", notes)
    concepts = [(CREATININE, "Creatinine", "LOINC", "2160-0"), (SCREEN, "Domestic violence screen", "LOINC", "1-8")]
    _csv(folder, "concept", "concept_id concept_name vocabulary_id concept_code", concepts)


def _write_fhir(extract, folder):
    def time(hours):
        return f"{hour(hours).isoformat()}Z"

    def about(kind, subject, stay, **content):
        links = {"subject": {"reference": f"Patient/{subject}"}, "encounter": {"reference": f"Encounter/{stay}"}}
        return {"resourceType": kind, "id": f"r{len(resources)}", **links, **content}

    def concept(system, code, display=""):
        return {"coding": [{"system": system, "code": code, "display": display}]}

    resources = [
        {"resourceType": "Patient", "id": subject, "gender": "female", "birthDate": "1980-06-01"}
        for subject in extract.subjects
    ]
    for subject, stay, start, end in extract.stays:
        period = {"start": time(start)} | ({"end": time(end)} if end else {})
        resources.append(about("Encounter", subject, stay, id=stay, period=period) | {"class": {"code": "IMP"}})
    for subject, stay, drawn, item, value, description in extract.labs:
        times = {"effectiveDateTime": time(drawn), "issued": time(drawn + RESULT_HOURS)}
        code = concept("https://example.org/lab", item, description)
        resources.append(about("Observation", subject, stay, code=code, valueQuantity={"value": value}, **times))
    for subject, stay, at, code in _billed(extract):
        billed = concept("http://hl7.org/fhir/sid/icd-10-cm", code)
        resources.append(about("Condition", subject, stay, code=billed, recordedDate=time(at)))
    for subject, stay, at, text in extract.notes:
        content = [{"attachment": {"contentType": "text/plain", "data": base64.b64encode(text.encode()).decode()}}]
        resources.append(
            about("DocumentReference", subject, stay, type={"text": "nursing"}, date=time(at), content=content)
        )
    (folder / "all.ndjson").write_text("".join(json.dumps(resource) + "\n" for resource in resources))
