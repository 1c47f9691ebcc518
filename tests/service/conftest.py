"""The service in this process, called by an EHR whose charts are the ward's."""

import dataclasses
import json
import sqlite3
from contextlib import ExitStack, closing

import pytest
import tomli_w
from fastapi.testclient import TestClient

from forechart.service.app import create_app
from forechart.service.config import load_config
from forechart.tasks.redaction.condition import load_condition
from forechart.tasks.redaction.rules import Redaction
from served import chart_of, timeline_of
from toy_ehr import ISSUER, FhirServer, Signer, hook_call
from ward import ward_of

ILL = "1-3"


class Ehr:
    """Starts a service called "support", and calls it with prefetched charts."""

    def __init__(self, folder, timeline, stack):
        self.folder, self.timeline, self._stack, self.signer = folder, timeline, stack, Signer()
        self._server = stack.enter_context(FhirServer({}))
        self.signer.write_public_keys(folder / "keys.json")

    def start(self, model, top=None, client=None, **settings):
        sections = {
            "timezone": "UTC",
            "clients": [{"issuer": ISSUER, "keys": "keys.json", **(client or {})}],
            "services": {
                "support": {"model": str(model), "clinicians": ["Practitioner/1"], "silent": False, **settings}
            },
        }
        (self.folder / "service.toml").write_text(tomli_w.dumps(sections | (top or {})))
        self.config = load_config(self.folder / "service.toml")
        self.url = f"{self.config.public_url}/cds-services"
        self._running = self._stack.enter_context(ExitStack())
        self.client = self._running.enter_context(TestClient(create_app(self.config)))
        self._templates = self.discover().json().get("services", [{}])[0].get("prefetch")

    def stop(self):
        self._running.close()

    def discover(self, **claims):
        return self.client.get(self.url, headers=self.signer.headers(self.url, **claims))

    def chart(self, patient="p", like=ILL, at=26, encounter="stay", **fields):
        """Return a chart of the ward under other ids, with the Patient first and the Encounter second."""
        text = json.dumps(chart_of(self.timeline, like, at))
        chart = json.loads(
            text.replace(f'"Patient/{like}"', f'"Patient/{patient}"').replace(
                f'"Encounter/{like}"', f'"Encounter/{encounter}"'
            )
        )
        chart[0] |= {"id": patient, **fields}
        chart[1]["id"] = encounter
        return chart

    def body(self, chart, hook="patient-view", encounter=None):
        patient = chart[0]["id"]
        self._server.charts[patient] = chart
        prefetch = {
            key: self._server.answer("/fhir/" + query.replace("{{context.patientId}}", patient), 10**6)
            for key, query in self._templates.items()
        }
        body = hook_call(patient, hook=hook, prefetch=prefetch)
        body["context"] |= {"encounterId": encounter} if encounter else {}
        return body

    def post(self, body, path="support"):
        url = f"{self.url}/{path}"
        return self.client.post(url, json=body, headers=self.signer.headers(url))

    def card(self, chart, **call):
        cards = self.post(self.body(chart, **call)).raise_for_status().json()["cards"]
        return cards[0] if cards else None

    def override(self, uuid):
        verdict = {"card": uuid, "outcome": "overridden", "outcomeTimestamp": "2020-01-01T00:00:00Z"}
        self.post({"feedback": [verdict]}, "support/feedback").raise_for_status()

    def records(self):
        with closing(sqlite3.connect(self.config.audit)) as store:
            store.row_factory = sqlite3.Row
            return [dict(row) for row in store.execute("SELECT * FROM records ORDER BY rowid")]


@pytest.fixture(scope="session")
def ward_timeline(tmp_path_factory):
    return timeline_of(ward_of(6, seed=1), tmp_path_factory.mktemp("ehr") / "ward")


@pytest.fixture
def ehr(tmp_path, ward_timeline):
    with ExitStack() as stack:
        yield Ehr(tmp_path, ward_timeline, stack)


@pytest.fixture(scope="session")
def sensitive_model(ward_run, tmp_path_factory):
    """A model of the ward whose task redacts a condition, which makes it a screen."""
    model, folder = ward_run.model("events"), tmp_path_factory.mktemp("sensitive") / "model"
    task = model.task.model_copy(update={"rules": Redaction(condition=load_condition("ipv"))})
    dataclasses.replace(model, task=task).save(folder)
    return folder
