"""The service in this process, with a model of the ward."""

import json
import sqlite3
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta

import polars as pl
import tomli_w
from fastapi.testclient import TestClient

import forechart
from forechart.service.app import create_app
from forechart.service.audit import SHOWN
from forechart.service.config import load_config
from forechart.timeline.codebook import Codebook
from support import hour, read
from toy_ehr import ISSUER, FhirServer, Signer, chart_as_fhir, hook_call

LAST = "1-57"


def timeline_of(ward, folder):
    folder.mkdir()
    subjects = ward["stays"].select("subject_id", birth_date=hour(-400_000), sex=pl.lit("F"))
    for name, table in (ward | {"subjects": subjects}).items():
        table.write_csv(folder / f"{name}.csv")
    timeline = read(folder)
    return Codebook.fit(timeline, subjects["subject_id"], 10).describe(timeline)  # for the codings' `display`


def chart_of(timeline, subject=LAST, at=26):
    return chart_as_fhir(timeline, subject, hour(at), datetime.now(UTC).replace(tzinfo=None) - timedelta(seconds=1))


class Served:
    """Call it with a chart or a timeline, for the call's audit record."""

    def __init__(self, client, config, signer, server):
        self.client, self.config, self.signer, self.server = client, config, signer, server
        discovery = f"{config.public_url}/cds-services"
        self.templates = client.get(discovery, headers=signer.headers(discovery)).json()["services"][0]["prefetch"]

    def __call__(self, chart, subject=LAST, at=26, *, prefetched=True):
        chart = chart if isinstance(chart, list) else chart_of(chart, subject, at)
        patient, url = chart[0]["id"], f"{self.config.public_url}/cds-services/ward"
        self.server.charts = {patient: chart}
        paths = {
            key: "/fhir/" + query.replace("{{context.patientId}}", patient) for key, query in self.templates.items()
        }
        prefetch = {key: self.server.answer(path, 10**6) for key, path in paths.items() if prefetched}
        body = hook_call(patient, prefetch=prefetch, fhirServer=self.server.url)
        answer = self.client.post(url, json=body, headers=self.signer.headers(url))
        with closing(sqlite3.connect(self.config.audit)) as store:
            store.row_factory = sqlite3.Row
            record = dict(store.execute("SELECT * FROM records ORDER BY rowid DESC").fetchone())
        assert bool(answer.json().get("cards")) == (record["result"] == SHOWN) == (record["scores"] is not None)
        return record


@contextmanager
def service(model, folder, fhir=None, **settings):
    signer = Signer()
    signer.write_public_keys(folder / "keys.json")
    with FhirServer({}) as server:
        sections = {
            "timezone": "UTC",
            "clients": [{"issuer": ISSUER, "keys": "keys.json", "fhir_servers": [server.url]}],
            "services": {"ward": {"model": str(model), **settings}},
            "fhir": fhir or {},
        }
        (folder / "service.toml").write_text(tomli_w.dumps(sections))
        config = load_config(folder / "service.toml")
        with TestClient(create_app(config)) as client:
            yield Served(client, config, signer, server)


def predicted(model, chart, record, folder, **options):
    """Return the scores that `predict` gives an export of the chart, at the moment of an audit record."""
    (folder / "chart.ndjson").write_text("\n".join(map(json.dumps, chart)))
    at = pl.DataFrame(
        {"subject_id": chart[0]["id"], "prediction_time": datetime.fromisoformat(record["prediction_time"])}
    )
    scores = forechart.predict(model, folder / "chart.ndjson", format="fhir", timezone="UTC", at=at, **options)
    return dict(scores.select("label", "score").iter_rows())
