"""Each field of FHIR that changes a fact's time, value, subject, status or meaning is used or counted."""

from datetime import datetime

import polars as pl
import pytest

import forechart
from fhir_resources import (
    ICD10,
    IN_STAY,
    PATIENT,
    SNOMED,
    at,
    concept,
    encoded,
    encounter,
    lab,
    read_export,
    resource,
    write_export,
)
from forechart.timeline.schema import NEVER
from support import INSTANT, known_at, read

RELEASED = datetime(2022, 3, 5, 12) + INSTANT
CREATININE = "LOINC/2160-0"


def march(day, hour):
    return datetime(2022, 3, day, hour)


def facts(timeline, *columns):
    return timeline.select(~pl.col("kind").is_in(["demographic", "visit"])).select(columns).rows()


def verified(status):
    return {"verificationStatus": concept("", status), "code": concept(SNOMED, "1"), "recordedDate": at(1, 9)}


@pytest.mark.parametrize("lists_its_own_class", [True, False])
def test_an_admission_from_the_emergency_room_is_unknown_on_arrival(tmp_path, lists_its_own_class):
    history = [{"class": {"code": "EMER"}, "period": {"start": at(1, 8), "end": at(1, 15)}}]
    history += [{"class": {"code": "IMP"}, "period": {"start": at(1, 15)}}] * lists_its_own_class
    timeline = read_export(tmp_path, encounter(classHistory=history))
    assert known_at(timeline, "VISIT/emergency") == [march(1, 8)]
    assert known_at(timeline, "VISIT/inpatient") == [march(1, 15)]


@pytest.mark.parametrize(
    ("visit_class", "stay_type"),
    [
        ({"system": "urn:oid:1.2.3", "code": "3", "display": "Inpatient"}, "inpatient"),
        ({"code": "inpatient"}, "inpatient"),
        ({"system": "http://terminology.hl7.org/CodeSystem/v2-0004", "code": "E"}, "emergency"),
        ({"system": "urn:oid:1.2.3", "code": "E", "display": "Elective"}, "unclassified"),
        ({"system": "urn:oid:1.2.840.114350.1.72.1.7.7.10.696784.13260", "code": "13"}, "outpatient"),
        ({"code": "8"}, "emergency"),
        ({"code": "18"}, "unclassified"),
    ],
)
def test_classes_of_encounter(tmp_path, visit_class, stay_type):
    visit = encounter(visit_class=visit_class, identifier=[{"system": "urn:oid:1.2.698084.8", "value": "7"}])
    timeline = read_export(tmp_path, visit, encounter_types={"8": "emergency"})
    assert timeline.stays["stay_type"].to_list() == [stay_type]


@pytest.mark.parametrize(("code", "status"), [("AMB", "in-progress"), ("ward 9", "unknown")])
def test_an_open_or_unclassified_encounter_holds_its_codes(tmp_path, code, status):
    visit = encounter(visit_class={"code": code}, status=status, period={"start": at(1, 8)})
    condition = resource("Condition", code=concept(ICD10, "J18.9"), recordedDate=at(1, 9), **IN_STAY)
    assert known_at(read_export(tmp_path, visit, condition), "ICD10CM/J18.9") == [NEVER]


@pytest.mark.parametrize(
    ("listed", "content", "expected"),
    [
        (True, {"category": [concept("", "problem-list-item")]}, RELEASED),
        (False, IN_STAY, RELEASED),
        (False, {}, RELEASED),  # entered during the stay, with an onset before it
        (False, {"category": [concept("", "problem-list-item")], **IN_STAY}, march(1, 10)),
    ],
)
def test_only_a_problem_list_does_not_wait_for_its_encounter(tmp_path, listed, content, expected):
    times = {"onsetDateTime": "2022-02-26", "recordedDate": at(1, 10)}
    visit = encounter(diagnosis=[{"condition": {"reference": "Condition/r"}}] * listed)
    timeline = read_export(tmp_path, visit, resource("Condition", code=concept(SNOMED, "1"), **times, **content))
    assert facts(timeline, "known_at", "stay_id") == [(expected, "e")]


@pytest.mark.parametrize(
    ("content", "attachment", "expected"),
    [
        ({}, {"creation": at(9, 10)}, march(9, 10)),
        ({"date": at(2, 1)}, {"creation": at(9, 10)}, march(9, 10)),
        ({}, {}, NEVER),
    ],
)
def test_a_document_is_not_known_from_the_care_that_it_describes(tmp_path, content, attachment, expected):
    attached = [{"attachment": {"data": encoded("Seen."), **attachment}}]
    document = resource("DocumentReference", content=attached, context={"period": {"end": at(1, 9)}}, **content)
    assert facts(read_export(tmp_path, document), "known_at") == [(expected,)]


@pytest.mark.parametrize(("section", "expected"), [("RAD", march(2, 9)), ("PAT", march(8, 12))])
def test_a_reports_text_waits_as_its_result_does(tmp_path, section, expected):
    report = resource(
        "DiagnosticReport",
        code={"text": "Chest"},
        category=[concept("", section)],
        effectiveDateTime=at(2, 6),
        conclusion="Mass.",
    )
    assert set(facts(read_export(tmp_path, report), "known_at")) == {(expected,)}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({}, march(2, 9)),
        ({"effectiveDateTime": "2022-03-02"}, march(3, 3) - INSTANT),
        ({"effectiveDateTime": at(2, 0)}, march(3, 3) - INSTANT),
        ({"effectiveDateTime": None, "effectivePeriod": {"start": at(2, 6), "end": at(3, 6)}}, march(3, 9)),
        ({"issued": "1900-01-01T00:00:00Z"}, march(2, 9)),
        ({"code": concept("local", "1", "Urine culture")}, march(8, 12)),
        ({"category": [concept("local", "chemistry")]}, march(2, 9)),
        ({"category": [concept("", "vital-signs")]}, march(2, 6)),
    ],
)
def test_a_result_with_no_issue_time(tmp_path, content, expected):
    assert facts(read_export(tmp_path, lab(1, **({"issued": None} | content))), "known_at") == [(expected,)]


def test_a_result_takes_its_times_from_the_report_that_lists_or_holds_it(tmp_path):
    untimed = {"effectiveDateTime": None, "issued": None}
    panel = lab(name="panel", code=concept("local", "panel"), hasMember=[{"reference": "Observation/o"}], **untimed)
    report = resource(
        "DiagnosticReport",
        code={"text": "Renal"},
        effectiveDateTime=at(1, 8),
        issued=at(1, 13),
        result=[{"reference": "Observation/panel"}, {"reference": "#k"}],
        contained=[lab(6, "k", subject=None, **untimed)],
    )
    events = read_export(tmp_path, lab(4, **untimed), panel, report).select(pl.col("code") == CREATININE)
    assert events.select("time", "known_at", "numeric_value").rows() == [(march(1, 8), march(1, 13), n) for n in (4, 6)]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"valueRatio": {"numerator": {"value": 1}, "denominator": {"value": 640}}}, (None, "1:640")),
        ({"valueRatio": {"numerator": {"value": 30, "unit": "mg"}, "denominator": {"value": 2}}}, (15, None)),
        ({"valueRange": {"low": {"value": 50}, "high": {"value": 100}}}, (None, "50-100")),
        ({"valueString": "< 0.5"}, (0.5, "<0.5")),
        ({"valueQuantity": {"value": 60, "comparator": ">="}}, (60, ">=60")),
        ({"interpretation": [concept("", "POS")]}, (None, "POS")),
    ],
)
def test_kinds_of_value(tmp_path, content, expected):
    assert facts(read_export(tmp_path, lab(**content)), "numeric_value", "text_value") == [expected]


def test_what_no_event_can_hold_is_counted(tmp_path):
    bound = lab(name="b", valueQuantity={"value": 5, "comparator": "<"})
    remarks = read_export(tmp_path, bound, lab(valueDateTime="2022")).ledger.tables["Observation"].remarks
    assert [count for remark, count in remarks.items() if "censored" in remark or "not read" in remark] == [1, 1]


@pytest.mark.parametrize(
    "dropped",
    [
        lab(5, subject={"reference": "Location/p"}),
        lab(5, subject={"reference": "p", "type": "Group"}),
        lab(5, focus=[{"reference": "Patient/fetus"}]),
        lab(5, modifierExtension=[{"url": "x"}]),
        lab(status="registered"),
        resource("MedicationRequest", doNotPerform=True, medicationCodeableConcept={"text": "x"}, authoredOn=at(2, 6)),
        resource("MedicationRequest", intent="proposal", medicationCodeableConcept={"text": "x"}, authoredOn=at(2, 6)),
        resource(
            "MedicationStatement", status="not-taken", medicationCodeableConcept={"text": "x"}, dateAsserted=at(2, 6)
        ),
        *(resource("Condition", **verified(status)) for status in ("differential", "provisional", "refuted")),
    ],
)
def test_what_is_no_fact_about_the_patient_is_dropped_and_counted(tmp_path, dropped):
    timeline = read_export(tmp_path, dropped)
    assert facts(timeline, "code") == []
    assert timeline.ledger.tables[dropped["resourceType"]].kept == 0


@pytest.mark.parametrize("later_file", ["a_first", "z_last"])
def test_the_last_version_holds_whatever_the_order_of_files(tmp_path, later_file):
    later = [
        encounter(status="finished"),
        lab(4, "corrected", meta={"versionId": "10"}),
        lab(9, "void", status="entered-in-error"),
        lab(5, "dated", meta={"lastUpdated": at(4, 1)}),
        {"resourceType": "Bundle", "entry": [{"request": {"method": "DELETE", "url": "Observation/deleted"}}]},
    ]
    write_export(tmp_path, *later, name=later_file)
    timeline = read_export(
        tmp_path,
        encounter(status="in-progress", period={"start": at(1, 8)}),
        lab(1, "corrected", meta={"versionId": "9"}),
        lab(9, "void"),
        lab(2, "dated", meta={"lastUpdated": at(2, 7)}),
        lab(7, "deleted"),
    )
    assert timeline.stays["end"].to_list() == [march(5, 12)]
    assert facts(timeline, "numeric_value", "known_at") == [(4, march(2, 7)), (5, march(4, 1))]


def test_merged_patients_and_references_by_identifier(tmp_path):
    old = PATIENT | {"id": "old", "identifier": [{"system": "mrn", "value": "7"}]}
    old["link"] = [{"type": "replaced-by", "other": {"reference": "Patient/p"}}]
    subjects = [
        {"reference": "Patient/old"},
        {"reference": "Patient?identifier=mrn|7"},
        {"identifier": old["identifier"][0]},
    ]
    timeline = read_export(tmp_path, old, *(lab(1, str(n), subject=subject) for n, subject in enumerate(subjects)))
    assert timeline.subjects["subject_id"].to_list() == ["p"]
    assert len(facts(timeline, "code")) == 3


def test_us_core_sex_and_several_races(tmp_path):
    base = "http://hl7.org/fhir/us/core/StructureDefinition/us-core-"
    races = [{"url": "ombCategory", "valueCoding": {"code": code}} for code in ("2106-3", "2054-5")]
    extensions = [
        {"url": f"{base}individual-sex", "valueCoding": {"code": "248152002"}},
        {"url": f"{base}race", "extension": races},
    ]
    timeline = read(write_export(tmp_path, {"resourceType": "Patient", "id": "p", "extension": extensions}), "fhir")
    assert timeline.subjects.select("sex", "race").rows() == [("female", "multiple")]


@pytest.mark.parametrize("order", [1, -1])
def test_a_note_is_read_from_a_binary_in_the_export(tmp_path, order):
    document = resource("DocumentReference", date=at(2, 6), content=[{"attachment": {"url": "Binary/b"}}])
    binary = {"resourceType": "Binary", "id": "b", "contentType": "text/html", "data": encoded("<p>Slept.</p>")}
    assert facts(read_export(tmp_path, *[document, binary][::order]), "known_at", "text_value") == [
        (march(2, 6), "Slept.")
    ]


def test_administrations_statements_and_screens(tmp_path):
    def drug(code):
        return {"medicationCodeableConcept": concept("rxnorm", code), "context": IN_STAY["encounter"]}

    form = {"resourceType": "Questionnaire", "url": "https://example.org/hark", "title": "HARK", "status": "draft"}
    form["item"] = [{"linkId": "1", "code": concept("http://loinc.org", "76500-8")["coding"]}]
    answers = [
        {
            "linkId": "1",
            "answer": [{"valueBoolean": True, "item": [{"linkId": "/76504-0", "answer": [{"valueInteger": 2}]}]}],
        },
        {"linkId": "9", "text": "Safe at home?", "answer": [{"valueCoding": {"code": "LA32-8"}}]},
    ]
    timeline = read_export(
        tmp_path,
        encounter(),
        form,
        resource("MedicationAdministration", effectiveDateTime=at(2, 1), **drug("1")),
        resource("MedicationStatement", "a", effectiveDateTime="2019", dateAsserted=at(2, 2), **drug("2")),
        resource("MedicationStatement", "b", effectiveDateTime="2019", **drug("3")),
        resource("QuestionnaireResponse", questionnaire="https://example.org/hark|2", authored=at(2, 3), item=answers),
    )
    assert facts(timeline, "code", "known_at", "numeric_value", "text_value", "description") == [
        ("RXNORM/1", march(2, 1), None, None, None),
        ("RXNORM/2", march(2, 2), None, None, None),
        ("LOINC/76500-8", march(2, 3), None, "yes", "HARK"),
        ("LOINC/76504-0", march(2, 3), 2, None, "HARK"),
        ("QUESTION/hark/9", march(2, 3), None, "no", "HARK: Safe at home?"),
        ("RXNORM/3", RELEASED, None, None, None),
    ]


def test_a_refuted_problem_is_seen_until_it_was_refuted(tmp_path):
    problem = {"category": [concept("", "problem-list-item")], "meta": {"lastUpdated": at(3, 12)}}
    timeline = read_export(tmp_path, resource("Condition", **verified("refuted"), **problem), lab(1))
    times = [march(1, 8), march(2, 8), march(3, 12), march(9, 9)]
    (charts,) = timeline.charts(
        pl.DataFrame({"subject_id": "p", "prediction_time": times}), pl.col("kind") != "demographic"
    )
    seen = {chart.prediction_time: chart.events["code"].to_list() for chart in charts}
    assert [seen[time] for time in times] == [[], ["SNOMED/1", CREATININE], [CREATININE], [CREATININE]]
    assert "withdrawn_at" not in charts.events.columns


def test_a_translation_does_not_exclude_its_stay(tmp_path):
    resources = []
    for number, icd9 in enumerate(["401.9"] * 11 + ["038.9"]):
        name, of = f"p{number}", {"subject": {"reference": f"Patient/p{number}"}}
        code = {
            "coding": [{"system": ICD10, "code": "I10"}, {"system": "http://hl7.org/fhir/sid/icd-9-cm", "code": icd9}]
        }
        condition = resource("Condition", name, code=code, encounter={"reference": f"Encounter/{name}"}, **of)
        resources += [PATIENT | {"id": name}, encounter(name, **of), condition]
    data = {"format": "fhir", "path": write_export(tmp_path, *resources)}
    flow = forechart.check({"data": data, "task": {"kind": "stay_codes", "icd_version": 10}}).flow
    assert flow.select("step", "excluded", "remaining").row(-1) == ("not coded in ICD-10 alone", 1, 11)


def test_mixed_offsets_are_refused_with_the_file_and_line(tmp_path):
    winter, summer = (
        {"effectiveDateTime": time, "issued": None}
        for time in ("2024-01-05T09:00:00-05:00", "2024-07-05T09:00:00-04:00")
    )
    write_export(tmp_path, lab(1, "b", **winter), lab(1, "c", **summer), name="b")
    with pytest.raises(forechart.InputError, match=r"b\.ndjson.* 1 times .*row 2.*timezone"):
        read_export(tmp_path, lab(1, **winter))


def test_a_coding_with_several_codes_is_split(tmp_path):
    condition = resource("Condition", code=concept(ICD10, "I10, N17.9"), recordedDate=at(1, 9))
    assert facts(read_export(tmp_path, condition), "code") == [("ICD10CM/I10",), ("ICD10CM/N17.9",)]
