"""One invented hospital, whose truth is known, is written in every format with optional fields left out at random.

No format may show a fact before it truly was known. The hospital's results arrive within the stated delays.
"""

import json
import random
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta

import polars as pl
import pytest

from fhir_resources import ICD10, SNOMED, concept, encoded
from forechart.sources import results
from forechart.timeline import billing
from forechart.timeline.schema import NEVER
from support import read

pytestmark = pytest.mark.quick

MINUTE = timedelta(minutes=1)
ICD9_OF = {"I2699": "41519", "N179": "5849"}


@dataclass
class Fact:
    kind: str  # lab, culture, report or diagnosis
    subject: int
    stay: int
    time: datetime  # of the draw or the study, or the admission for a diagnosis
    known: datetime
    value: int  # tells it from every other fact
    code: str = ""


@dataclass
class Stay:
    subject: int
    stay: int
    start: datetime
    end: datetime
    is_open: bool  # when the extract was pulled


def invent(draw):
    stays, facts = [], []
    for subject in range(1, 13):
        start = datetime(2021, 1, 1) + draw.randrange(300 * 24 * 60) * MINUTE
        stay = Stay(subject, 100 + subject, start, start + draw.randint(300, 12_000) * MINUTE, draw.random() < 0.2)
        stays.append(stay)
        facts.append(Fact("diagnosis", subject, stay.stay, start, stay.end, 0, draw.choice(list(ICD9_OF))))
        for kind, hours in [("lab", 3)] * 3 + [("culture", 150), ("report", 3)]:
            time = start + draw.randrange((stay.end - start) // MINUTE) * MINUTE
            facts.append(Fact(kind, subject, stay.stay, time, time + draw.randint(1, hours * 60) * MINUTE, len(facts)))
    return stays, facts


class Export:
    """Writes rows as a careless system would."""

    def __init__(self, folder, draw):
        self.folder, self.draw, self.tables = folder, draw, defaultdict(list)

    def maybe(self, value):
        return value if self.draw.random() < 0.5 else None

    def vague(self, time):
        """The time, its date, or its date as midnight in either zone."""
        day = time.date()
        return self.draw.choice(
            [f"{time.isoformat()}-05:00"] * 2 + [str(day), f"{day}T00:00:00Z", f"{day}T00:00:00-05:00"]
        )

    def end_of(self, stay):
        return self.draw.choice([None, "9999-12-31"]) if stay.is_open else self.vague(stay.end)

    def add(self, table, **row):
        self.tables[table].append({name: None if cell is None else str(cell) for name, cell in row.items()})

    def write_csv(self, *optional_columns):
        for name, rows in self.tables.items():
            left_out = [column for column in optional_columns if self.draw.random() < 0.3]
            table = pl.DataFrame(rows, infer_schema_length=None).drop(left_out, strict=False)
            table.write_csv(self.folder / f"{name}.csv")


def name_of(fact):
    return "Blood culture" if fact.kind == "culture" else "Creatinine"


def as_tables(out, stays, facts):
    for stay in stays:
        visit_class = out.draw.choice(["Inpatient", "IP", "Ward 9", None])
        out.add(
            "stays",
            subject_id=stay.subject,
            stay_id=stay.stay,
            start=out.vague(stay.start),
            end=out.end_of(stay),
            stay_type=visit_class,
        )
    for fact in facts:
        ids = {"subject_id": fact.subject, "stay_id": out.maybe(fact.stay), "time": out.vague(fact.time)}
        if fact.kind == "diagnosis":
            out.add("events", **ids, code=fact.code, code_system=out.draw.choice([ICD10, "I10", "Dx", "CIM-10"]))
        elif fact.kind == "report":
            out.add("notes", **ids, known_at=out.maybe(out.vague(fact.known)), note_type="Radiology", text=fact.value)
        else:
            out.add(
                "events", **ids, known_at=out.maybe(out.vague(fact.known)), code=name_of(fact), numeric_value=fact.value
            )
    out.write_csv("known_at", "stay_type")


def as_mimic(out, stays, facts):
    out.add("d_labitems", itemid=2, label="Blood culture")
    for stay in stays:
        end = None if stay.is_open else out.draw.choice([stay.end, f"{stay.end.date()} 00:00:00"])
        out.add("patients", subject_id=stay.subject, gender="F", dob="1980-01-01", anchor_age=41, anchor_year=2021)
        out.add("admissions", subject_id=stay.subject, hadm_id=stay.stay, admittime=stay.start, dischtime=end)
    for fact in facts:
        ids, times = (
            {"subject_id": fact.subject, "hadm_id": fact.stay},
            {"charttime": fact.time, "storetime": out.maybe(fact.known)},
        )
        if fact.kind == "diagnosis":
            out.add("diagnoses_icd", **ids, icd_code=fact.code, icd_version=10, icd9_code=ICD9_OF[fact.code])
        elif fact.kind == "report":
            out.add("radiology", **ids, **times, text=fact.value)
            times["charttime"] = out.maybe(fact.time)
            out.add("noteevents", **ids, **times, chartdate=fact.time.date(), category="Radiology", text=fact.value)
        else:
            out.add("labevents", **ids, **times, itemid=1 + (fact.kind == "culture"), valuenum=fact.value)
    out.write_csv("storetime")


def as_omop(out, stays, facts):
    def times(prefix, time):
        return {f"{prefix}_date": time.date(), f"{prefix}_datetime": out.maybe(out.vague(time))}

    out.add("concept", concept_id=2, concept_name="Blood culture", vocabulary_id="Local", concept_code="2")
    for stay in stays:
        end = stay.start + 90 * MINUTE if stay.is_open else stay.end  # the day of the extract
        out.add("person", person_id=stay.subject, year_of_birth=1980)
        out.add(
            "visit_occurrence",
            person_id=stay.subject,
            visit_occurrence_id=stay.stay,
            visit_concept_id=out.draw.choice([9201, 262, 0]),
            visit_type_concept_id=32220 if stay.is_open else out.maybe(32817),
            **times("visit_start", stay.start),
            **times("visit_end", end),
        )
    for fact in facts:
        ids = {"person_id": fact.subject, "visit_occurrence_id": out.maybe(f"{fact.stay}.0")}
        if fact.kind == "diagnosis":
            table, prefix, time = out.draw.choice(
                [("condition_occurrence", "condition", "condition_start"), ("observation",) * 3]
            )
            billed = 32821 if table == "observation" else out.maybe(32821)
            columns = {"concept_id": 9, "type_concept_id": billed, "source_value": out.maybe(fact.code)}
            out.add(
                table, **ids, **times(time, fact.time), **{f"{prefix}_{name}": cell for name, cell in columns.items()}
            )
        elif fact.kind == "report":
            out.add(
                "note",
                **ids,
                **times("note", fact.time),
                note_type_concept_id=32841,
                note_title=out.maybe("Chest"),
                note_text=fact.value,
            )
        else:
            item = 1 + (fact.kind == "culture")
            out.add(
                "measurement",
                **ids,
                **times("measurement", fact.time),
                measurement_concept_id=item,
                value_as_number=fact.value,
            )
    out.write_csv("measurement_datetime", "note_datetime", "visit_end_datetime", "visit_start_datetime")


def as_meds(out, stays, facts):
    is_from_omop, rows = out.draw.random() < 0.5, []

    def add(of, time, code, table, **more):
        if is_from_omop:
            time, more["table"] = out.draw.choice([time, datetime.combine(time, datetime.min.time())]), table
        rows.append({"subject_id": of.subject, "time": time, "code": code, "visit_id": of.stay, **more})

    for stay in stays:
        if is_from_omop:
            add(
                stay,
                stay.start,
                out.draw.choice(["Visit/IP", "Visit/ERIP"]),
                "visit",
                end=None if stay.is_open else stay.end,
            )
            continue
        add(stay, stay.start, "HOSPITAL_ADMISSION", None)
        if not stay.is_open:
            add(
                stay,
                out.draw.choice([stay.end, datetime.combine(stay.end, datetime.min.time())]),
                "HOSPITAL_DISCHARGE",
                None,
            )
    for fact in facts:
        if fact.kind == "diagnosis":
            code = out.draw.choice([f"ICD10CM/{fact.code}", "SNOMED/59282003", "DIAGNOSIS//77"])
            add(fact, fact.time, code, "condition", visit_id=out.maybe(fact.stay))
        elif fact.kind == "report":
            add(fact, fact.time, "NOTE//radiology", "note", text_value=str(fact.value))
        else:
            add(fact, fact.time, f"LAB//{name_of(fact)}", "measurement", numeric_value=float(fact.value))
    (out.folder / "data").mkdir()
    pl.DataFrame(rows, infer_schema_length=None).write_parquet(out.folder / "data" / "0.parquet")


def as_fhir(out, stays, facts):
    resources = []

    def add(kind, of, **content):
        links = {
            "subject": {"reference": f"Patient/{of.subject}"},
            "encounter": out.maybe({"reference": f"Encounter/{of.stay}"}),
        }
        given = {"resourceType": kind, "id": f"r{len(resources)}", **links, **content}
        resources.append({name: value for name, value in given.items() if value is not None})

    for stay in stays:
        period = {"start": out.vague(stay.start), "end": out.end_of(stay)}
        visit_class = {"class": out.maybe({"code": out.draw.choice(["IMP", "inpatient", "77"])})}
        add("Encounter", stay, id=str(stay.stay), period=period, **visit_class)
    for fact in facts:
        times = {"effectiveDateTime": out.vague(fact.time), "issued": out.maybe(out.vague(fact.known))}
        if fact.kind == "diagnosis":
            code = concept(*out.draw.choice([(ICD10, fact.code), (SNOMED, "59282003")]))
            onset = out.maybe(str(fact.time.date() - timedelta(days=9)))
            add("Condition", fact, code=code, recordedDate=out.maybe(out.vague(fact.time)), onsetDateTime=onset)
        elif fact.kind == "report":
            add(
                "DiagnosticReport",
                fact,
                code={"text": "Chest"},
                presentedForm=[{"data": encoded(str(fact.value))}],
                **times,
            )
        else:
            category = out.maybe([concept("", "laboratory")])
            add(
                "Observation",
                fact,
                code={"text": name_of(fact)},
                category=category,
                valueQuantity={"value": fact.value},
                **times,
            )
    (out.folder / "all.ndjson").write_text("\n".join(map(json.dumps, resources)))


WRITERS = {
    "tables": as_tables,
    "mimic3": as_mimic,
    "mimic4": as_mimic,
    "omop": as_omop,
    "meds": as_meds,
    "fhir": as_fhir,
}


def early_facts(data_format, seed, folder):
    """Return the codes of the events that are known too early, and how many events are ever known."""
    draw = random.Random(f"{data_format}/{seed}")
    stays, facts = invent(draw)
    folder.mkdir(exist_ok=True)
    WRITERS[data_format](Export(folder, draw), stays, facts)
    events = read(folder, data_format, timezone="Etc/GMT+5").select(pl.col("kind") != "demographic")
    stay_of = {str(stay.subject): stay for stay in stays}
    early = []
    for event in events.iter_rows(named=True):
        stay, value = stay_of[event["subject_id"]], event["numeric_value"] or event["text_value"]
        if value:
            truly_known = facts[int(value)].known
        elif event["code"].startswith("VISIT/") or event["code"] == "VISIT_END/emergency":
            truly_known = stay.start
        else:  # the discharge, or a diagnosis
            truly_known = NEVER if stay.is_open else stay.end
        early += [event["code"]] * (event["known_at"] < truly_known)
    return early, (events["known_at"] < NEVER).sum()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("data_format", WRITERS)
def test_no_fact_is_known_before_it_truly_was(data_format, seed, tmp_path):
    early, ever_known = early_facts(data_format, seed, tmp_path)
    assert early == []
    assert ever_known > 40  # hiding everything would pass too


@pytest.mark.parametrize("data_format", WRITERS)
@pytest.mark.parametrize(
    ("module", "name", "fault"),
    [(results, "duration", lambda _: timedelta(0)), (billing, "INSTANT", timedelta(days=-2))],
    ids=["no delay", "codes before discharge"],
)
def test_an_early_rule_would_be_caught(data_format, module, name, fault, tmp_path, monkeypatch):
    monkeypatch.setattr(module, name, fault)
    assert any(early_facts(data_format, seed, tmp_path / str(seed))[0] for seed in range(4))
