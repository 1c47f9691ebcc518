"""Small FHIR resources about one patient, who is admitted from 1 March 2022 at 08:00 to 5 March at 12:00."""

import base64
import json

from support import read

ICD10 = "http://hl7.org/fhir/sid/icd-10-cm"
SNOMED = "http://snomed.info/sct"
PATIENT = {"resourceType": "Patient", "id": "p", "gender": "female", "birthDate": "1980-02-02"}
IN_STAY = {"encounter": {"reference": "Encounter/e"}}


def at(day, hour):
    return f"2022-03-{day:02}T{hour:02}:00:00Z"


def concept(system, code, display=""):
    return {"coding": [{"system": system, "code": code, "display": display}]}


def encoded(text):
    return base64.b64encode(text.encode()).decode()


def resource(kind, name="r", **content):
    return {"resourceType": kind, "id": name, "subject": {"reference": "Patient/p"}, **content}


def encounter(name="e", visit_class=None, **content):
    defaults = {"class": visit_class or {"code": "IMP"}, "period": {"start": at(1, 8), "end": at(5, 12)}}
    return resource("Encounter", name, **(defaults | content))


def lab(value=None, name="o", **content):
    defaults = {"code": concept("http://loinc.org", "2160-0"), "effectiveDateTime": at(2, 6), "issued": at(2, 7)}
    defaults |= {"valueQuantity": {"value": value}} if value else {}
    return resource("Observation", name, **{key: given for key, given in (defaults | content).items() if given})


def write_export(folder, *resources, name="all"):
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.ndjson").write_text("".join(json.dumps(one) + "\n" for one in resources))
    return folder


def read_export(folder, *resources, **settings):
    return read(write_export(folder, PATIENT, *resources), "fhir", **settings)
