"""The service with a scikit-learn model, which gives no evidence, and which was trained at some hours only."""

from datetime import UTC, datetime, timedelta

import pytest
import tomli_w
from fastapi.testclient import TestClient
from sklearn.linear_model import LogisticRegression

import forechart
from extracts import Extract, hospital_of
from forechart.service.app import create_app
from forechart.service.chart import prefetch_templates
from forechart.service.config import load_config
from support import hour, read
from toy_ehr import ISSUER, Signer, chart_as_fhir, hook_call


@pytest.mark.usefixtures("without_figures")
def test_a_card_says_when_the_model_was_not_trained_for_this_hour(tmp_path):
    hospital, signer = hospital_of(60), Signer()
    labels = [f"{subject},{subject}0,{hour(15)},{at % 3 == 0}" for at, subject in enumerate(hospital.subjects)]
    (tmp_path / "labels.csv").write_text("\n".join(["subject_id,stay_id,prediction_time,boolean_value", *labels]))
    study = {
        "data": hospital.write(tmp_path / "data", "tables"),
        "task": {"kind": "labels", "path": tmp_path / "labels.csv"},
    }
    forechart.run(
        study, tmp_path / "run", models={"mine": forechart.SklearnEstimator(LogisticRegression(), inputs=["events"])}
    )
    signer.write_public_keys(tmp_path / "keys.json")
    clients, services = [{"issuer": ISSUER, "keys": "keys.json"}], {"forecast": {"model": "run/models/mine"}}
    (tmp_path / "service.toml").write_text(tomli_w.dumps({"timezone": "UTC", "clients": clients, "services": services}))
    config = load_config(tmp_path / "service.toml")
    timeline = read(Extract(["p"], [("p", "a", 9, 99)]).write(tmp_path / "new", "tables")["path"])

    def card_at(hours):
        now = datetime.now(UTC).replace(tzinfo=None) - timedelta(minutes=1)
        patient, encounter = chart_as_fhir(timeline, "p", hour(hours), now)
        encounters = {"resourceType": "Bundle", "entry": [{"resource": encounter}]}
        prefetch = dict.fromkeys(prefetch_templates()) | {"patient": patient, "encounters": encounters}
        url = f"{config.public_url}/cds-services/forecast"
        (card,) = client.post(url, json=hook_call("p", prefetch=prefetch), headers=signer.headers(url)).json()["cards"]
        return card["detail"]

    with TestClient(create_app(config)) as client:
        assert "trained to score" not in card_at(15)
        assert "trained to score 6 hours into a stay" in card_at(60)
