"""`forechart serve` as a process, called as an EHR would, with FHIR servers on 127.0.0.1."""

import base64
import json
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import httpx
import jwt
import polars as pl
import pytest
import tomli_w

import forechart
from forechart.service.audit import HUNG_UP, SHOWN
from forechart.service.chart import prefetch_templates
from service_demo import chart_at, likeliest
from support import command
from toy_ehr import ISSUER, FhirServer, Signer, free_port, hook_call, serving

EMPTY = {"cards": []}


@dataclass
class Site:
    folder: Path
    url: str
    signer: Signer
    server: FhirServer
    settings: dict

    def post(self, service, body, **options):
        url = f"{self.url}/cds-services/{service}"
        options.setdefault("headers", self.signer.headers(url))
        return httpx.post(
            url,
            **{"json" if isinstance(body, dict) else "content": body},
            timeout=60,
            trust_env=False,
            **options,
        )

    def call(self, service, patient, **more):
        return self.post(service, hook_call(patient, **{"fhirServer": self.server.url, **more}))

    def records(self):
        with closing(sqlite3.connect(self.folder / "audit.sqlite")) as store:
            store.row_factory = sqlite3.Row
            return [dict(row) for row in store.execute("SELECT * FROM records ORDER BY rowid")]

    def prefetch(self, patient):
        return {
            key: self.server.answer("/fhir/" + query.replace("{{context.patientId}}", patient), 10**6)
            for key, query in prefetch_templates().items()
        }


def renamed(chart, name, **patient):
    copy = json.loads(json.dumps(chart).replace(f'"Patient/{chart[0]["id"]}"', f'"Patient/{name}"'))
    copy[0] |= {"id": name, **patient}
    return copy


@pytest.fixture(scope="module")
def site(forecast_run, screening_run, tmp_path_factory):
    folder, signer, port = tmp_path_factory.mktemp("service"), Signer(), free_port()
    inpatient = chart_at(forecast_run, likeliest(forecast_run, pl.col("cutoff") == "2d"))
    at_risk = chart_at(screening_run, likeliest(screening_run))
    unlikely = screening_run.predictions.filter(model="tabular").sort("score").row(0, named=True)
    charts = {name: renamed(at_risk, name) for name in ("at-risk", "twice", "opted-out")}
    charts |= {
        "inpatient": renamed(inpatient, "inpatient"),
        "unlikely": renamed(chart_at(screening_run, unlikely), "unlikely"),
    }
    charts["man"] = renamed(at_risk, "man", gender="male")
    signer.write_public_keys(folder / "keys.json")
    (folder / "opt-outs.txt").write_text("patient_id\n")
    screen = {
        "model": str(screening_run.path / "models/tabular"),
        "clinicians": ["Practitioner/1"],
        "opt_outs": "opt-outs.txt",
    }
    with FhirServer(charts) as server:
        settings = {
            "port": port,
            "timezone": "UTC",
            "clients": [{"issuer": ISSUER, "keys": "keys.json", "fhir_servers": [server.url]}],
            "limits": {"request_megabytes": 1, "chart_megabytes": 1, "seconds": 3},
            "services": {
                "forecast": {"model": str(forecast_run.path / "models/mihst")},
                "blend": {"model": str(forecast_run.path / "models/ensemble")},
                "support": {**screen, "silent": False},
                "new": {**screen, "model": str(screening_run.path / "models/fusion")},
            },
        }
        (folder / "service.toml").write_text(tomli_w.dumps(settings))
        with serving(folder / "service.toml", f"http://127.0.0.1:{port}"):
            yield Site(folder, f"http://127.0.0.1:{port}", signer, server, settings)


def test_discovery_health_and_the_openapi_page(site):
    url = f"{site.url}/cds-services"
    with httpx.Client(trust_env=False) as client:
        assert client.get(url).status_code == 401
        services = client.get(url, headers=site.signer.headers(url)).json()["services"]
        assert "/cds-services/{service}/feedback" in client.get(f"{site.url}/docs").text
        assert "Call" in client.get(f"{site.url}/openapi.json").json()["components"]["schemas"]
    assert {(own["id"], own["hook"]) for own in services} >= {
        ("forecast", "encounter-start"),
        ("support", "patient-view"),
    }
    assert all(own["description"] and own["prefetch"] for own in services)


@pytest.mark.parametrize(
    ("service", "patient"), [("forecast", "inpatient"), ("blend", "inpatient"), ("new", "at-risk")]
)
def test_scores_equal_predict_on_the_same_records(site, service, patient, tmp_path):
    assert site.call(service, patient).status_code == 200
    record = site.records()[-1]
    (tmp_path / "chart.ndjson").write_text("\n".join(map(json.dumps, site.server.charts[patient])))
    at = pl.DataFrame({"subject_id": patient, "prediction_time": datetime.fromisoformat(record["prediction_time"])})
    batch = forechart.predict(
        site.settings["services"][service]["model"], tmp_path, format="fhir", timezone="UTC", at=at
    )
    assert json.loads(record["scores"]) == pytest.approx(
        dict(batch.top_k(5, by=["probability", "score"]).select("label", "score").iter_rows()), abs=1e-7
    )


def test_prefetch_alone_gives_the_same_forecast_card(site):
    (fetched,), requests = site.call("forecast", "inpatient").json()["cards"], site.server.requests
    (prefetched,) = site.call("forecast", "inpatient", prefetch={**site.prefetch("inpatient"), "imaging": None}).json()[
        "cards"
    ]
    assert (prefetched["detail"], site.server.requests) == (fetched["detail"], requests)
    assert fetched["summary"].startswith("Synthetic model: Likeliest")
    assert len(fetched["summary"]) < 140
    assert fetched["detail"].count("- **") == 5


def test_markdown_in_a_chart_stays_text(site):
    chart = site.server.charts["marked"] = [
        own
        for own in renamed(site.server.charts["inpatient"], "marked")
        if own["resourceType"] in ("Patient", "Encounter", "DocumentReference")
    ]
    for own in chart:
        if own["resourceType"] == "DocumentReference":
            own["content"][0]["attachment"]["data"] = base64.b64encode(b"![a](b) <i>").decode()
    (card,) = site.call("forecast", "marked").json()["cards"]
    assert r"\!\[a\]\(b\) \<i\>" in card["detail"]


def test_the_screening_card_is_neutral_has_one_uuid_and_takes_feedback(site):
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda _: site.call("support", "twice").json()["cards"], range(4)))
    (card,) = answers[0]
    assert answers == [[card]] * 4
    words = (card["summary"] + card["detail"]).lower()
    assert "private conversation" in words
    assert not any(sign in words for sign in [*"0123456789%", "risk", "violence", "abuse", "partner"])
    verdict = {
        "card": card["uuid"],
        "outcome": "overridden",
        "outcomeTimestamp": "2020-01-01T00:00:00Z",
        "overrideReason": {"reason": card["overrideReasons"][0]},
    }
    assert site.post("support/feedback", {"feedback": [verdict, verdict]}).status_code == 200
    assert site.call("support", "twice").json() == EMPTY
    code, printed = command("audit", site.folder / "service.toml")
    assert (code, "not-alone" in printed, "repeat suppressed" in printed, "twice" in printed) == (
        0,
        True,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("service", "patient", "user", "why"),
    [
        ("support", "at-risk", "Patient/at-risk", "not an allow-listed"),
        ("support", "at-risk", "RelatedPerson/1", "not an allow-listed"),
        ("support", "at-risk", "Practitioner/2", "not an allow-listed"),
        ("forecast", "inpatient", "Patient/inpatient", "not an allow-listed"),
        ("support", "opted-out", "Practitioner/1", "opted out"),
        ("support", "man", "Practitioner/1", "outside the model's population"),
        ("support", "unlikely", "Practitioner/1", "below the threshold"),
        ("new", "twice", "Practitioner/1", "silent"),
        ("forecast", "at-risk", "Practitioner/1", "no current stay"),
    ],
)
def test_no_card_always_looks_the_same_and_the_audit_says_why(site, service, patient, user, why):
    (site.folder / "opt-outs.txt").write_text("Patient/opted-out\r\n")
    answer = site.call(service, patient, user=user)
    assert (answer.status_code, answer.json()) == (200, EMPTY)
    assert why in site.records()[-1]["result"]


def test_a_chart_in_unknown_codes_gets_no_card(site):
    site.server.charts["foreign"] = json.loads(
        json.dumps(renamed(site.server.charts["inpatient"], "foreign"))
        .replace("org/LAB", "org/X")
        .replace("org/DRUG", "org/Y")
    )
    assert site.call("forecast", "foreign").json() == EMPTY
    assert "does not recognise" in site.records()[-1]["result"]


def test_only_a_valid_signed_token_is_admitted_and_only_once(site):
    url, signer, now = f"{site.url}/cds-services/support", site.signer, int(time.time())
    claims = {"iss": ISSUER, "aud": url, "iat": now, "exp": now + 60, "jti": "x"}
    used = signer.headers(url)
    assert site.post("support", hook_call("man", "Patient/man"), headers=used).status_code == 200
    refused = [
        used,
        {},
        {"Authorization": "Bearer nonsense"},
        Signer().headers(url),
        signer.headers(f"{site.url}/cds-services/forecast"),
        signer.headers(url, iss="https://other.example.org"),
        signer.headers(url, exp=now - 60),
        signer.headers(url, exp=now + 86_400),
        signer.headers(url, jti=None),
        signer.headers(url, {"jku": site.server.url}),
        *(
            {"Authorization": "Bearer " + jwt.encode(claims, key, name, {"kid": "throwaway"})}
            for name, key in (("none", None), ("HS256", "k" * 32))
        ),
    ]
    requests = site.server.requests
    assert [
        site.post("support", hook_call("at-risk", fhirServer=site.server.url), headers=own).status_code
        for own in refused
    ] == [401] * len(refused)
    assert [record["status"] for record in site.records()[-len(refused) :]] == [401] * len(refused)
    assert site.server.requests == requests


def test_malformed_and_oversized_bodies(site):
    bodies = [
        b"{",
        b"[]",
        b"[" * 100_000,
        {"hook": "patient-view"},
        hook_call("../x"),
        hook_call("p", hook="order-sign"),
        hook_call("p", hook="encounter-start"),
    ]
    assert [site.post("forecast", body).status_code for body in bodies] == [400] * len(bodies)
    assert (
        site.post("forecast", b" " * 2**21).status_code
        == site.post("forecast", iter([b" " * 2**19] * 3)).status_code
        == 413
    )
    assert site.post("absent", hook_call("p")).status_code == 404


def test_an_incomplete_prefetch_is_never_scored(site):
    whole = site.prefetch("inpatient")
    labs = whole["observations_laboratory"]
    linked = {
        "resourceType": "DocumentReference",
        "subject": {"reference": "Patient/inpatient"},
        "content": [{"attachment": {"url": "Binary/1"}}],
    }
    parts = [
        {key: value for key, value in whole.items() if key != "observations_laboratory"},
        whole | {"patient": None},
        whole | {"observations_laboratory": {"resourceType": "OperationOutcome"}},
        whole | {"observations_laboratory": labs | {"entry": labs["entry"][1:]}},
        whole | {"observations_laboratory": labs | {"link": [{"relation": "next", "url": "more"}]}},
        whole
        | {"observations_laboratory": json.loads(json.dumps(labs).replace("Patient/inpatient", "Patient/at-risk"))},
        whole | {"documents": {"resourceType": "Bundle", "entry": [{"resource": linked}]}},
    ]
    assert [site.call("forecast", "inpatient", prefetch=part, fhirServer=None).status_code for part in parts] == [
        412
    ] * len(parts)
    assert site.call("forecast", "inpatient", prefetch=parts[2]).status_code == 200  # with a server to ask


@pytest.mark.parametrize("fault", ["slow", "answered 500", "too large", "next link", "redirect", "not allow-listed"])
def test_a_fhir_server_that_fails_or_leads_elsewhere(site, fault, monkeypatch):
    with FhirServer(site.server.charts) as elsewhere:
        away = f"{elsewhere.url}/Observation?patient=inpatient"
        faults = {
            "slow": lambda page: (time.sleep(4) or 200, page, {}),
            "answered 500": lambda page: (500, page, {}),
            "too large": lambda page: (200, page | {"padding": "x" * 2**19}, {}),
            "next link": lambda page: (200, page | {"link": [{"relation": "next", "url": away}]}, {}),
            "redirect": lambda page: (302, page, {"Location": away}),
        }
        monkeypatch.setattr(site.server, "interfere", faults.get(fault))
        answer = site.call("forecast", "inpatient", fhirServer=(site.server if fault in faults else elsewhere).url)
        assert (answer.status_code, elsewhere.requests) == (412, 0)
    assert {"next link": "leads away", "redirect": "leads away", "not allow-listed": "no allow-listed"}.get(
        fault, fault
    ) in answer.json()["error"]


def test_the_log_holds_no_patient_score_or_token_and_the_audit_is_private(site):
    site.call("forecast", "inpatient", fhirAuthorization={"access_token": "SECRET"})
    lines = (site.folder / "service.log").read_text().splitlines()
    assert {line.split(" ", 2)[2].rsplit(" ", 1)[0] for line in lines[1:]} <= {
        "GET /cds-services",
        "POST /cds-services/{service}",
        "POST /cds-services/{service}/feedback",
    }
    assert {path.stat().st_mode & 0o777 for path in site.folder.glob("audit.sqlite*")} == {0o600}
    assert "SECRET" not in str(site.records())


def test_an_answered_call_and_its_token_survive_a_kill_and_a_stop_loses_no_row(site, tmp_path, monkeypatch):
    port = free_port()
    settings = site.settings | {
        "port": port,
        "limits": {},
        "audit": str(tmp_path / "audit.sqlite"),
        "services": {"support": site.settings["services"]["support"]},
    }
    (site.folder / "second.toml").write_text(tomli_w.dumps(settings))
    second = Site(tmp_path, f"http://127.0.0.1:{port}", site.signer, site.server, settings)
    token, call = (
        site.signer.headers(f"{second.url}/cds-services/support"),
        hook_call("at-risk", fhirServer=site.server.url),
    )
    with serving(site.folder / "second.toml", second.url) as process:
        (card,) = second.post("support", call, headers=token).json()["cards"]
        process.kill()
    assert second.records()[-1]["card"] == card["uuid"]
    with serving(site.folder / "second.toml", second.url) as process:
        assert second.post("support", call, headers=token).status_code == 401
        is_fetching = threading.Event()
        monkeypatch.setattr(
            site.server, "interfere", lambda page: (is_fetching.set() or time.sleep(0.3) or 200, page, {})
        )
        url = f"{second.url}/cds-services/support"
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(
                url, json=call, headers=site.signer.headers(url), timeout=httpx.Timeout(60, read=0.1), trust_env=False
            )
        for _ in range(600):
            if len(second.records()) == 3:
                break
            time.sleep(0.1)
        is_fetching.clear()
        answer = ThreadPoolExecutor(1).submit(second.post, "support", call)
        assert is_fetching.wait(60)
        process.terminate()
        assert answer.result().json() == {"cards": [card]}
    assert [record["result"] for record in second.records()[2:]] == [HUNG_UP, SHOWN]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"clients": []}, "no client is trusted"),
        ({"clients": [{"issuer": ISSUER, "keys": "opt-outs.txt"}]}, "not a set of trusted keys"),
        ({"host": "cds.example.org"}, "https://"),
    ],
)
def test_it_does_not_start_open(site, change, message):
    (site.folder / "open.toml").write_text(tomli_w.dumps(site.settings | change))
    code, printed = command("serve", site.folder / "open.toml")
    assert (code, message in printed) == (2, True), printed
