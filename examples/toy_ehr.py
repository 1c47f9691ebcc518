"""A stand-in for an EHR, on 127.0.0.1: simulated charts, a throwaway signing key, and calls to the service."""

import base64
import json
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import httpx
import jwt
import polars as pl
from cryptography.hazmat.primitives.asymmetric import ec

from forechart.timeline import Timeline
from toy_fhir_server import FhirServer, Resource

__all__ = ["ISSUER", "FhirServer", "Resource", "Signer", "chart_as_fhir", "free_port", "hook_call", "serving"]

ISSUER = "https://ehr.example.org"
_CLASSES = {"inpatient": "IMP", "emergency": "EMER", "outpatient": "AMB"}


def chart_as_fhir(timeline: Timeline, subject: str, until: datetime, now: datetime) -> list[Resource]:
    """What a simulated subject's chart showed at `until`, moved in time so that `until` is `now` in UTC."""

    def moved(time: datetime) -> str:
        return (time + (now - until)).isoformat() + "Z"

    person = timeline.subjects.filter(subject_id=subject).row(0, named=True)
    about = {"subject": {"reference": f"Patient/{subject}"}}
    resources: list[Resource] = [
        {
            "resourceType": "Patient",
            "id": subject,
            "gender": person["sex"],
            "birthDate": moved(person["birth_date"])[:10],
            "address": [],
        }
    ]
    for stay in timeline.stays.filter(pl.col("start") <= until, subject_id=subject).iter_rows(named=True):
        period = {"start": moved(stay["start"])} | ({"end": moved(stay["end"])} if stay["end"] <= until else {})
        resources.append(
            {
                "resourceType": "Encounter",
                "id": stay["stay_id"],
                **about,
                "class": {"code": _CLASSES[stay["stay_type"]]},
                "period": period,
            }
        )
    events = timeline.select(
        pl.col("known_at") <= until,
        ~pl.col("kind").is_in(["visit", "demographic"]),
        subjects=pl.Series([subject]),
    )
    descriptions = timeline.descriptions()
    for number, event in enumerate(events.iter_rows(named=True)):
        system, _, value = event["code"].partition("/")
        code = {
            "coding": [
                {
                    "system": f"https://example.org/{system}",
                    "code": value,
                    "display": descriptions.get(event["code"], ""),
                }
            ]
        }
        at, known, kind = moved(event["time"]), moved(event["known_at"]), event["kind"]
        if kind == "address":
            resources[0]["address"].append({"postalCode": value, "period": {"start": at}})
            continue
        if kind == "note":
            attachment = {
                "contentType": "text/plain",
                "data": base64.b64encode(event["text_value"].encode()).decode(),
            }
            own = {
                "resourceType": "DocumentReference",
                "type": {"text": value},
                "date": known,
                "content": [{"attachment": attachment}],
            }
        elif kind == "diagnosis":
            own = {"resourceType": "Condition", "code": code, "recordedDate": at}
        elif kind == "medication":
            own = {
                "resourceType": "MedicationRequest",
                "intent": "order",
                "medicationCodeableConcept": code,
                "authoredOn": known,
            }
        elif kind in ("procedure", "imaging"):
            own = {"resourceType": "Procedure", "code": code, "performedDateTime": at}
        else:
            quantity = {"value": event["numeric_value"], "unit": event["unit"]}
            own = {
                "resourceType": "Observation",
                "code": code,
                "effectiveDateTime": at,
                "issued": known,
                "valueQuantity": quantity,
            }
            own["category"] = [{"coding": [{"code": "vital-signs" if kind == "vital" else "laboratory"}]}]
        within = {"encounter": {"reference": f"Encounter/{event['stay_id']}"}} if event["stay_id"] else {}
        resources.append({"id": f"{subject}-{number}", **own, **about, **within})
    return resources


class Signer:
    def __init__(self) -> None:
        self.key = ec.generate_private_key(ec.SECP384R1())

    def write_public_keys(self, path: Path) -> None:
        key = jwt.algorithms.ECAlgorithm.to_jwk(self.key.public_key(), as_dict=True)
        path.write_text(json.dumps({"keys": [{**key, "kid": "throwaway"}]}))

    def headers(self, url: str, header: dict[str, str] | None = None, **changed: Any) -> dict[str, str]:
        now = int(time.time())
        claims = {
            "iss": ISSUER,
            "aud": url,
            "iat": now,
            "exp": now + 300,
            "jti": str(uuid.uuid4()),
            **changed,
        }
        claims = {name: value for name, value in claims.items() if value is not None}
        return {
            "Authorization": "Bearer " + jwt.encode(claims, self.key, "ES384", {"kid": "throwaway", **(header or {})})
        }


def hook_call(patient: str, user: str = "Practitioner/1", **more: Any) -> Resource:
    return {
        "hook": "patient-view",
        "hookInstance": str(uuid.uuid4()),
        "context": {"userId": user, "patientId": patient},
        **more,
    }


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def serving(config: Path, url: str) -> Iterator[subprocess.Popen[bytes]]:
    """`forechart serve`, with its log beside its settings."""
    with config.with_suffix(".log").open("ab") as log:
        process = subprocess.Popen([sys.executable, "-m", "forechart", "serve", str(config)], stdout=log, stderr=log)
        try:
            deadline = datetime.now() + timedelta(minutes=3)
            while not _is_up(url):
                if process.poll() is not None or datetime.now() > deadline:
                    raise RuntimeError(f"The service did not start:\n{config.with_suffix('.log').read_text()}")
                time.sleep(0.2)
            yield process
        finally:
            process.terminate()
            process.wait()


def _is_up(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False
