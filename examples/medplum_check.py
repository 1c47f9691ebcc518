"""Runs the service on 127.0.0.1 against Medplum's FHIR server and CDS Hooks client, and compares it with `predict`.

Its argument is a folder for Medplum's packages. It needs Node 22, which it installs there if micromamba is at hand.
"""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from datetime import datetime
from pathlib import Path

import jwt
import polars as pl
import tomli_w

import forechart
from forechart.synthetic.community import simulate_community
from forechart.synthetic.hospital import simulate_hospital
from service_demo import chart_at
from toy_ehr import ISSUER, Resource, Signer, free_port, serving
from toy_fhir_server import with_linked_notes, with_long_ids, with_referenced_medications

Charts = list[tuple[str, list[Resource]]]  # each with the service to call

_NODE = "22.22.3"
_TOLERANCE = 1e-7
_CHARTS_PER_SERVICE = 4
_NOTE_FORMATS = ("text/plain", "text/html", "text/rtf")


def install(folder: Path) -> dict[str, str]:
    """Install Medplum's packages beside a copy of the EHR's script. Return an environment that has Node."""
    shutil.copytree(Path(__file__).with_name("medplum"), folder, dirs_exist_ok=True)
    environment = os.environ | {"PATH": os.pathsep.join([str(folder / "node/bin"), os.environ["PATH"]])}
    node = shutil.which("node", path=environment["PATH"])
    version = subprocess.check_output([node, "--version"], text=True) if node else "v0"
    if int(version[1:].split(".")[0]) < int(_NODE.split(".")[0]):
        if not shutil.which("micromamba"):
            sys.exit("Medplum needs Node 22 or later. Put that, or micromamba, on PATH.")
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", folder / "node", "-c", "conda-forge", f"nodejs={_NODE}"], check=True
        )
    npm = ["npm", "install", "--silent", "--ignore-scripts", "--no-package-lock", "--no-audit"]
    subprocess.run(npm, cwd=folder, env=environment, check=True)
    return environment


def train(folder: Path) -> Charts:
    """Train a model for each service, and return some held-out patients' charts."""
    simulate_hospital(folder / "hospital", patients=200, seed=1)
    simulate_community(folder / "community", patients=1500, seed=1)
    shared = {
        "models": {"model": {"family": "haim", "learner": "logistic", "text": ["terms"], "search": "none"}},
        "evaluation": {"resamples": 0},
    }
    forecast = {
        "data": {"format": "mimic3", "path": folder / "hospital", "synthetic": True},
        "task": {"kind": "stay_codes", "top_codes": 5},
    }
    screening = {
        "data": {"format": "tables", "path": folder / "community", "synthetic": True},
        "task": {"kind": "screening", "controls_per_case": 3, "moment": "arrival"},
        "evaluation": {"resamples": 0, "prevalence": 0.02},
    }
    forecast_run = forechart.run(shared | forecast, folder / "forecast")
    screening_run = forechart.run(shared | screening, folder / "support")
    return [
        *(("forecast", chart) for chart in held_out_charts(forecast_run, pl.col("cutoff") == "2d")),
        *(("support", chart) for chart in held_out_charts(screening_run)),
    ]


def held_out_charts(run: forechart.Run, *conditions: pl.Expr) -> list[list[Resource]]:
    """Return the charts with the highest scores, as a strict server would hold them."""
    predictions = run.predictions.filter(*conditions, split="held_out", model="model").sort("score", "subject_id")
    chosen = predictions.unique("subject_id", keep="last", maintain_order=True).tail(_CHARTS_PER_SERVICE)
    charts = (with_linked_notes(chart_at(run, row), _NOTE_FORMATS) for row in chosen.iter_rows(named=True))
    return [with_long_ids(with_referenced_medications(chart)) for chart in charts]


def call_service(folder: Path, charts: Charts, calls: list[Resource], medplum: Path) -> list[Resource]:
    """Serve the models, and return what Medplum's client was answered."""
    signer, port, fhir_port = Signer(), free_port(), free_port()
    signer.write_public_keys(folder / "keys.json")
    settings = {
        "port": port,
        "timezone": "UTC",
        "clients": [{"issuer": ISSUER, "keys": "keys.json", "fhir_servers": [f"http://127.0.0.1:{fhir_port}/fhir"]}],
        "fhir": {"page_size": 1000},  # Medplum's in-memory server has no next pages
        "services": {
            name: {"model": f"{name}/models/model", "silent": False, "clinicians": ["Practitioner/1"]}
            for name, _ in charts
        },
    }
    (folder / "service.toml").write_text(tomli_w.dumps(settings))
    plan = {
        "service": f"http://127.0.0.1:{port}",
        "port": fhir_port,
        "issuer": ISSUER,
        "key": jwt.algorithms.ECAlgorithm.to_jwk(signer.key, as_dict=True),
        "resources": list({(one["resourceType"], one["id"]): one for _, chart in charts for one in chart}.values()),
        "calls": calls,
    }
    environment = install(medplum)
    with serving(folder / "service.toml", plan["service"]):
        printed = subprocess.check_output(
            ["node", "ehr.mjs"], input=json.dumps(plan).encode(), cwd=medplum, env=environment
        )
    return json.loads(printed)


def difference_from_predict(folder: Path, service: str, chart: list[Resource], hook_instance: str) -> float:
    """Return the largest difference between a call's audited scores and those of `predict` on the same records."""
    with closing(sqlite3.connect(folder / "audit.sqlite")) as store:
        query = "SELECT result, scores, prediction_time FROM records WHERE hook_instance = ?"
        result, scores, time = store.execute(query, [hook_instance]).fetchone()
    if scores is None:
        sys.exit(f"The service gave no score: {result}.")
    (folder / "chart.ndjson").write_text("\n".join(map(json.dumps, chart)))
    at = pl.DataFrame({"subject_id": chart[0]["id"], "prediction_time": datetime.fromisoformat(time)})
    batch = forechart.predict(
        folder / service / "models/model", folder / "chart.ndjson", format="fhir", timezone="UTC", at=at
    )
    expected = dict(batch.select("label", "score").iter_rows())
    return max(abs(score - expected[label]) for label, score in json.loads(scores).items())


def check(folder: Path, charts: Charts, medplum: Path) -> bool:
    cases = [(name, chart, prefetches) for name, chart in charts for prefetches in (True, False)]
    calls = [{"id": name, "patient": chart[0]["id"], "prefetches": prefetches} for name, chart, prefetches in cases]
    differences = []
    for (name, chart, prefetches), answer in zip(cases, call_service(folder, charts, calls, medplum), strict=True):
        differences.append(difference_from_predict(folder, name, chart, answer["hookInstance"]))
        print(
            f"{name}, {len(chart)} resources, {'with' if prefetches else 'without'} prefetch: "
            f"{answer['requests']} FHIR requests, {answer['cards']} cards, {differences[-1]:.0e} from predict"
        )
    return max(differences) <= _TOLERANCE


def main() -> None:
    medplum = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        if not check(Path(scratch), train(Path(scratch)), medplum):
            sys.exit("The service's scores differ from those of predict.")
    print("The service's scores equal those of predict. The models and patients were synthetic.")


if __name__ == "__main__":
    main()
