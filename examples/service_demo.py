"""Trains two small models on the simulators, serves them on 127.0.0.1, and calls them as an EHR would."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import polars as pl
import tomli_w

import forechart
from forechart.sources import read_timeline
from forechart.synthetic.community import simulate_community
from forechart.synthetic.hospital import simulate_hospital
from toy_ehr import ISSUER, FhirServer, Resource, Signer, chart_as_fhir, free_port, hook_call, serving


def train(folder: Path) -> tuple[forechart.Run, forechart.Run]:
    simulate_hospital(folder / "hospital", patients=250, seed=1)
    simulate_community(folder / "community", patients=2000, seed=1)
    forecast = {
        "data": {"format": "mimic3", "path": folder / "hospital", "synthetic": True},
        "task": {"kind": "stay_codes", "top_codes": 12},
        "models": {"model": {"family": "mihst", "fine_tune": False, "width": 128, "epochs": 10}},
    }
    screening = {
        "data": {"format": "tables", "path": folder / "community", "synthetic": True},
        "task": {"kind": "screening", "controls_per_case": 3, "moment": "arrival"},
        "models": {"model": {"family": "haim"}},
    }
    return forechart.run(forecast, folder / "forecast"), forechart.run(screening, folder / "screening")


def chart_at(run: forechart.Run, prediction: dict[str, object]) -> list[Resource]:
    """The chart behind one of a run's predictions, as if that moment were a minute ago."""
    timeline = read_timeline(forechart.load_study(run.path / "study.toml").data, None)
    now = datetime.now(UTC).replace(tzinfo=None) - timedelta(minutes=1)
    return chart_as_fhir(timeline, prediction["subject_id"], prediction["prediction_time"], now)


def likeliest(run: forechart.Run, *conditions: pl.Expr) -> dict[str, object]:
    held_out = run.predictions.filter(
        pl.col("split") == "held_out", pl.col("model") == run.metrics["model"][0], *conditions
    )
    return held_out.sort("score", "subject_id").row(-1, named=True)


@contextmanager
def demo_service(folder: Path) -> Iterator[tuple[str, Signer, FhirServer]]:
    """The service's address, the EHR's key, and its FHIR server, whose first chart is an inpatient's."""
    forecast, screening = train(folder)
    charts = [
        chart_at(forecast, likeliest(forecast, pl.col("cutoff") == "2d")),
        chart_at(screening, likeliest(screening)),
    ]
    signer, port = Signer(), free_port()
    signer.write_public_keys(folder / "keys.json")
    with FhirServer({chart[0]["id"]: chart for chart in charts}) as server:
        support = {"model": "screening/models/model", "silent": False, "clinicians": ["Practitioner/1"]}
        settings = {
            "port": port,
            "timezone": "UTC",
            "clients": [{"issuer": ISSUER, "keys": "keys.json", "fhir_servers": [server.url]}],
            "services": {"forecast": {"model": "forecast/models/model"}, "support": support},
        }
        (folder / "service.toml").write_text(tomli_w.dumps(settings))
        with serving(folder / "service.toml", f"http://127.0.0.1:{port}"):
            yield f"http://127.0.0.1:{port}", signer, server


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as scratch,
        forechart.showing_progress(),
        demo_service(Path(scratch)) as (address, signer, server),
    ):
        for service, patient in zip(("forecast", "support"), server.charts, strict=True):
            url, call = f"{address}/cds-services/{service}", hook_call(patient, fhirServer=server.url)
            answer = httpx.post(
                url, json=call, headers=signer.headers(url), timeout=60, trust_env=False
            ).raise_for_status()
            print(f"\nA signed call to {service}: {answer.status_code}\n{json.dumps(answer.json(), indent=2)}")
        answer = httpx.post(url, json=call, trust_env=False)
        print(f"\nAn unsigned call: {answer.status_code} {answer.text}")
    print("Both servers have stopped. The models and patients were synthetic.")


if __name__ == "__main__":
    main()
