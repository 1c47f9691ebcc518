import base64
import copy
import gzip
import json
from datetime import datetime

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forechart import InputError
from forechart.timeline.schema import NEVER
from support import INSTANT, known_at, read


def concept(system, code):
    return {"coding": [{"system": system, "code": code}]}


def attachment(text, content_type="text/plain"):
    return {"contentType": content_type, "data": base64.b64encode(text.encode()).decode()}


OF = {"subject": {"reference": "Patient/p"}, "encounter": {"reference": "Encounter/e"}}
RESOURCES = [
    {
        "resourceType": "Patient",
        "id": "p",
        "gender": "female",
        "birthDate": "1980",
        "address": [{"postalCode": "02134", "period": {"start": "2019-02"}}],
    },
    {
        "resourceType": "Encounter",
        "id": "e",
        "status": "finished",
        "class": {"code": "IMP"},
        "subject": OF["subject"],
        "period": {"start": "2020-01-01T08:00:00-05:00", "end": "2020-01-03T17:00:00Z"},
    },
    {
        "resourceType": "Medication",
        "id": "m",
        "code": concept("http://www.nlm.nih.gov/research/umls/rxnorm", "1191"),
    },
    {
        "resourceType": "MedicationRequest",
        **OF,
        "authoredOn": "2020-01-01T09:00:00-05:00",
        "medicationReference": {"reference": "Medication/m"},
    },
    {
        "resourceType": "Condition",
        **OF,
        "code": concept("http://hl7.org/fhir/sid/icd-10-cm", "I10"),
        "recordedDate": "2020-01-01",
    },
    {
        "resourceType": "Condition",
        **OF,
        "code": concept("http://snomed.info/sct", "1"),
        "onsetDateTime": "2019",
    },
    {
        "resourceType": "Procedure",
        **OF,
        "status": "entered-in-error",
        "code": concept("http://snomed.info/sct", "2"),
        "performedDateTime": "2020-01-02",
    },
    {"resourceType": "ImagingStudy", **OF, "started": "2020-01-02T02:00:00-05:00", "description": "CT Head"},
    {
        "resourceType": "Observation",
        **OF,
        "category": [concept("", "vital-signs")],
        "code": concept("http://loinc.org", "85354-9"),
        "effectiveDateTime": "2020-01-01T09:00:00-05:00",
        "issued": "2020-01-01T09:30:00-05:00",
        "component": [
            {"code": concept("http://loinc.org", "8480-6"), "valueQuantity": {"value": 120, "code": "mm[Hg]"}}
        ],
    },
    {
        "resourceType": "DiagnosticReport",
        **OF,
        "code": {"text": "Progress"},
        "issued": "2020-01-02T12:00:00-05:00",
        "presentedForm": [attachment("Doing well.")],
    },
    {
        "resourceType": "DocumentReference",
        "subject": OF["subject"],
        "context": {"encounter": [OF["encounter"]]},
        "type": {"text": "Progress"},
        "date": "2020-01-02T11:00:00-05:00",
        "content": [{"attachment": attachment("<p>Doing <b>well</b>.</p>", "text/html")}],
    },
    {
        "resourceType": "DocumentReference",
        **OF,
        "date": "2020-01-02",
        "content": [{"attachment": {"url": "Binary/1"}}],
    },
]


def read_fhir(folder, text, name="export.ndjson"):
    folder.mkdir(exist_ok=True)
    (folder / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return read(folder, "fhir", timezone="America/New_York")


def ndjson(resources):
    return "\n".join(map(json.dumps, resources))


def test_when_resources_become_known(tmp_path):
    timeline = read_fhir(tmp_path, ndjson(RESOURCES), "anything.ndjson.gz")
    assert timeline.stays.select("stay_type", "end").rows() == [("inpatient", datetime(2020, 1, 3, 12))]
    assert known_at(timeline, "ICD10CM/I10") == known_at(timeline, "SNOMED/1") == [datetime(2020, 1, 3, 12) + INSTANT]
    assert known_at(timeline, "RXNORM/1191") == [datetime(2020, 1, 1, 9)]
    assert known_at(timeline, "LOINC/8480-6") == [datetime(2020, 1, 1, 9, 30)]
    assert known_at(timeline, "ZIP/02134") == [datetime(2019, 3, 1) - INSTANT]
    assert known_at(timeline, "TEXT/ct head") == [datetime(2020, 1, 2, 2)]
    assert timeline.select(pl.col("kind") == "note").select("known_at", "text_value").rows() == [
        (datetime(2020, 1, 2, 11), "Doing well.")
    ]
    dropped = {name: list(account.dropped) for name, account in timeline.ledger.tables.items() if account.dropped}
    assert dropped == {
        "Procedure": ["entered in error, cancelled or only planned"],
        "DiagnosticReport": ["repeats a note"],
        "DocumentReference": ["text only behind a URL"],
    }


def test_what_screening_and_the_service_must_not_miss(tmp_path):
    of = {"subject": OF["subject"], "effectiveDateTime": "2020-01-02", "date": "2020-01-02"}
    note_type = {"text": "Progress", "coding": [{"display": "Social worker note"}]}
    resources = [
        {"resourceType": "Condition", "code": concept("icd-10-cm", "T74.11XA"), "onsetDateTime": "2020-01-02"},
        {
            "resourceType": "Observation",
            "code": concept("loinc", "76500-8"),
            "valueCodeableConcept": {"coding": [{"code": "LA33-6", "display": "Oui"}]},
        },
        {"resourceType": "DocumentReference", "type": note_type, "content": [{"attachment": attachment("Seen.")}]},
        {
            "resourceType": "DiagnosticReport",
            "code": {"text": "CT"},
            "conclusion": "See report.",
            "presentedForm": [{"url": "Binary/1"}],
        },
    ]
    timeline = read_fhir(tmp_path, ndjson([*RESOURCES[:2], *(resource | of for resource in resources)]))
    assert known_at(timeline, "ICD10CM/T74.11XA") == [NEVER]
    assert timeline.select(pl.col("code") == "LOINC/76500-8")["text_value"].to_list() == ["yes"]
    assert known_at(timeline, "NOTE/progress, social worker note")
    assert timeline.ledger.tables["DiagnosticReport"].remarks["text only behind a URL"] == 1


def test_a_bundle_with_uuid_references_in_any_order_reads_alike(tmp_path):
    entries = [
        {"fullUrl": f"urn:uuid:0-{resource.get('id', at)}", "resource": resource}
        for at, resource in enumerate(reversed(RESOURCES))
    ]
    text = json.dumps({"resourceType": "Bundle", "entry": entries}, indent=2)
    for kind in ("Patient", "Encounter", "Medication"):
        text = text.replace(f'"{kind}/', '"urn:uuid:0-')
    assert (
        read_fhir(tmp_path / "a", "\ufeff" + text, "bundle.json")
        .select()
        .equals(read_fhir(tmp_path / "b", ndjson(RESOURCES)).select())
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ndjson(RESOURCES)[:-9], "line 12, is not valid JSON"),
        ('{"a":' * 50_000, "nested far more deeply"),
        ('{"resourceType": "Patient", "address": "SECRET"}', "Patient.address is not valid"),
        (ndjson(RESOURCES).replace("2020-01-01T09:30", "SECRET"), "cannot be read as dates"),
    ],
    ids=["cut short", "nested", "mistyped", "bad date"],
)
def test_broken_resources_are_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message) as raised:
        read_fhir(tmp_path, text)
    assert "SECRET" not in str(raised.value)


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


ODD = [
    None,
    "",
    "x",
    "0000",
    "2020-13",
    "\ud800",
    "9999-12-31T23:59:59-23:59",
    10**400,
    1e308,
    -1,
    True,
    [],
    [None],
    {},
    {"reference": "Encounter/e"},
]


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 999), st.sampled_from(ODD)), min_size=1, max_size=3))
def test_no_malformed_resource_ends_in_a_traceback(tmp_path_factory, edits):
    resources = json.loads(json.dumps(RESOURCES))
    for at, value in edits:
        found = list(places(resources))
        node, key = found[at % len(found)]
        node[key] = copy.deepcopy(value)
    try:
        timeline = read_fhir(tmp_path_factory.mktemp("malformed"), ndjson(resources))
    except InputError as error:
        assert "export.ndjson" in error.problem
    else:
        assert sum(account.read for account in timeline.ledger.tables.values()) >= len(RESOURCES) - 3


def test_a_condition_keeps_every_coding_and_is_not_known_from_a_backdated_onset(tmp_path):
    code = {
        "coding": [{"system": "http://snomed.info/sct", "code": "706893006"}, {"system": "icd-10-cm", "code": "Z65.8"}]
    }
    backdated = {
        "resourceType": "Condition",
        "subject": OF["subject"],
        "code": concept("sct", "1"),
        "onsetDateTime": "2015",
    }
    timeline = read_fhir(
        tmp_path, ndjson([*RESOURCES[:2], {"resourceType": "Condition", **OF, "code": code}, backdated])
    )
    ever_known = timeline.select(pl.col("kind") == "diagnosis", pl.col("known_at") < NEVER)
    assert ever_known["code"].to_list() == ["ICD10CM/Z65.8", "SNOMED/706893006"]
