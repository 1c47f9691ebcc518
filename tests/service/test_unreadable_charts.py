"""The service scores no chart that its model cannot read, and notices a feed that has lost an input."""

import json
import sqlite3
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest
import tomli_w
from fastapi.testclient import TestClient

from forechart.service.app import create_app
from forechart.service.audit import INCOMPLETE_FEED, SHOWN, UNRECOGNISED_CHART
from forechart.service.chart import prefetch_templates
from forechart.service.config import load_config
from forechart.timeline.codebook import Codebook
from support import command, hour, read
from toy_ehr import ISSUER, Signer, chart_as_fhir, hook_call
from ward import replaced, ward_of, without

NEW = ward_of(60, seed=1)
LAST = "1-57"


def timeline_of(ward, folder):
    folder.mkdir()
    subjects = ward["stays"].select("subject_id", birth_date=hour(-400_000), sex=pl.lit("F"))
    for name, table in (ward | {"subjects": subjects}).items():
        table.write_csv(folder / f"{name}.csv")
    timeline = read(folder)
    return Codebook.fit(timeline, subjects["subject_id"], 10).describe(timeline)  # for the codings' `display`


@contextmanager
def service(model, folder, **settings):
    """Yield a function that sends one subject's chart, and returns the call's audit record."""
    signer = Signer()
    signer.write_public_keys(folder / "keys.json")
    clients, services = [{"issuer": ISSUER, "keys": "keys.json"}], {"ward": {"model": str(model), **settings}}
    (folder / "service.toml").write_text(tomli_w.dumps({"timezone": "UTC", "clients": clients, "services": services}))
    config = load_config(folder / "service.toml")
    url = f"{config.public_url}/cds-services/ward"

    def call(timeline, subject=LAST, at=26):
        patient, *chart = chart_as_fhir(
            timeline, subject, hour(at), datetime.now(UTC).replace(tzinfo=None) - timedelta(seconds=1)
        )
        prefetch = {
            key: {
                "resourceType": "Bundle",
                "entry": [{"resource": one} for one in chart if query.startswith(f"{one['resourceType']}?")],
            }
            for key, query in prefetch_templates().items()
        }
        body = hook_call(subject, prefetch=prefetch | {"patient": patient})
        cards = client.post(url, json=body, headers=signer.headers(url)).json()["cards"]
        with closing(sqlite3.connect(config.audit)) as store:
            store.row_factory = sqlite3.Row
            record = dict(store.execute("SELECT * FROM records ORDER BY rowid DESC").fetchone())
        assert bool(cards) == (record["result"] == SHOWN) == (record["scores"] is not None)
        return record

    with TestClient(create_app(config)) as client:
        yield call


@pytest.mark.parametrize(
    ("name", "ward", "line"),
    [
        ("vectors", replaced(NEW, "notes", note_type={"Progress": "Progress note"}), '"progress note" = "progress"'),
        ("events", replaced(NEW, "events", unit={"mmol/L": "mmol/litre"}), '"mmol/litre" = "mmol/L"'),
        (
            "events",
            replaced(NEW, "events", code_system={"LAB": "LOINC"}, code={"lac": "2524-7", "na": "2951-2"}),
            '"LOINC/2524-7" = "LAB/lac"',
        ),
    ],
)
def test_a_chart_under_other_names_is_not_scored_until_the_audits_lines_are_applied(
    ward_run, name, ward, line, tmp_path
):
    model, renamed = ward_run.path / "models" / name, timeline_of(ward, tmp_path / "renamed")
    with service(model, tmp_path) as call:
        expected, refused = call(timeline_of(NEW, tmp_path / "plain")), call(renamed)
    assert (expected["result"], refused["result"]) == (SHOWN, UNRECOGNISED_CHART)
    code, printed = command("audit", tmp_path / "service.toml")
    assert (code, line in printed, LAST in printed) == (0, True, False)

    (tmp_path / "rename.toml").write_text(refused["detail"][refused["detail"].index("[data.rename") :])
    with service(model, tmp_path, rename="rename.toml") as call:
        mended = call(renamed)
    assert json.loads(mended["scores"]) == pytest.approx(json.loads(expected["scores"]), abs=1e-3)


def test_a_sparse_chart_is_scored_and_a_feed_of_them_is_not(ward_run, tmp_path):
    whole, no_notes = timeline_of(NEW, tmp_path / "whole"), timeline_of(without(NEW, "notes"), tmp_path / "no notes")
    with service(ward_run.path / "models/terms", tmp_path) as call:
        assert {call(no_notes)["result"] for _ in range(25)} == {SHOWN}  # one patient, however often
        assert {call(no_notes, f"1-{number}", at=1.5)["result"] for number in range(25)} == {SHOWN}  # just arrived
        records = [call(no_notes, f"1-{number}") for number in range(22)]
        assert [record["result"] for record in records] == [SHOWN] * 18 + [INCOMPLETE_FEED] * 4
        assert "Notes: absent" in records[-1]["detail"]
        assert [call(whole)["result"], call(no_notes)["result"]] == [SHOWN, SHOWN]


def test_a_feed_of_placeholders_is_refused_and_a_readable_chart_is_still_scored(ward_run, tmp_path):
    placeholders = NEW | {"notes": NEW["notes"].with_columns(text=pl.lit("See scanned document."))}
    whole, scanned = timeline_of(NEW, tmp_path / "whole"), timeline_of(placeholders, tmp_path / "scanned")
    with service(ward_run.path / "models/terms", tmp_path) as call:
        records = [call(scanned, f"1-{number}") for number in range(21)]
        assert [record["result"] for record in records] == [SHOWN] * 19 + [INCOMPLETE_FEED] * 2
        assert "Notes: the text is unlike" in records[-1]["detail"] and "scanned" not in records[-1]["detail"]
        assert call(whole)["result"] == SHOWN


def test_a_code_that_changes_partway_is_noticed_across_charts(ward_run, tmp_path):
    old = [NEW["events"].with_columns(time=hour(-24 * days)) for days in (60, 120)]
    recent = replaced(NEW, "events", code={"lac": "70412"}, description={"Lactate": None})["events"]
    recoded = timeline_of(NEW | {"events": pl.concat([*old, recent])}, tmp_path / "recoded")
    with service(ward_run.path / "models/events", tmp_path) as call:
        records = [call(recoded, f"1-{number}") for number in range(21)]
    assert [record["result"] for record in records] == [SHOWN] * 19 + [INCOMPLETE_FEED] * 2
    assert '"LAB/70412" = "LAB/lac"' in records[-1]["detail"]
