"""What a card says, how long it stands, and who may ask for one."""

import base64
import dataclasses
import shutil
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

import forechart
from extracts import hospital_of
from forechart.models.reasons import main_reasons, reasons_for
from forechart.service import scoring
from forechart.service.audit import AuditStore
from forechart.service.monitoring import summarise
from forechart.service.sensitivity import SensitiveReasons, sensitive_labels
from forechart.service.standing import Encounters
from forechart.tasks.redaction.condition import load_condition
from forechart.tasks.redaction.memory import Memory
from forechart.tasks.redaction.rules import Redaction
from support import REPOSITORY, read
from toy_ehr import ISSUER

WELL = "1-4"


def test_a_card_stands_until_feedback_even_across_a_restart(ehr, sensitive_model):
    ehr.start(sensitive_model)
    first = ehr.card(ehr.chart(), hook="encounter-start", encounter="stay")
    assert "private conversation" in first["summary"]
    assert not any(sign in first["summary"] + first["detail"] for sign in [*"0123456789%", "Lactate", "outcome"])
    assert ehr.card(ehr.chart("other"))["uuid"] != first["uuid"]
    assert ehr.card(ehr.chart("well", like=WELL)) is None
    ehr.stop()
    ehr.start(sensitive_model)
    assert ehr.card(ehr.chart(like=WELL)) == first  # although the score has fallen
    ehr.override(first["uuid"])
    assert ehr.card(ehr.chart()) is None
    assert [record["result"] for record in ehr.records()[-3:]] == ["shown", "overridden", "repeat suppressed"]
    assert summarise(ehr.folder / "service.toml", None)[0].select("shown", "override_rate").row(0) == (2, 0.5)


@pytest.mark.parametrize("has_an_end", [True, False])
def test_a_card_is_withdrawn_when_its_encounter_ends(ehr, sensitive_model, has_an_end):
    ehr.start(sensitive_model)
    assert ehr.card(ehr.chart())
    chart = ehr.chart()
    ended = chart[1] | {"status": "finished"}
    if has_an_end:
        ended["period"] = ended["period"] | {"end": (datetime.now(UTC) - timedelta(minutes=1)).isoformat()}
    assert ehr.card([chart[0], ended, chart[1] | {"id": "next"}, *chart[2:]], encounter="next") is None
    assert ehr.records()[-1]["result"] == "repeat suppressed"


def test_a_visit_that_is_closed_with_no_end_keeps_no_card():
    now, day = datetime(2024, 1, 1, 12), {"start": datetime(2024, 1, 1, 9), "end": datetime(2024, 1, 1, 23, 59)}
    stays = pl.DataFrame({"stay_id": ["finished", "open"], "stay_type": "outpatient", **day})
    encounters = Encounters.of(stays, stays, ["finished", "cancelled"], None, now)
    stands = [encounters.keep_card(own, timedelta(hours=1)) for own in ("finished", "cancelled", "open")]
    assert stands == [False, False, True]


@pytest.mark.parametrize(
    ("own", "named", "hours", "stands"),
    [
        ("admission", None, 100, True),
        ("clinic", None, 2, True),
        ("clinic", "admission", 2, True),
        ("clinic", None, 30, False),  # never closed
        ("clinic", "clinic", 30, True),
        ("over", "over", 1, False),
        ("not in the chart", "not in the chart", 30, True),
        ("not in the chart", "another", 1, False),
        ("not in the chart", None, 1, True),
        (None, "clinic", 1, True),
        (None, None, 30, False),
    ],
)
def test_when_an_encounter_is_over(own, named, hours, stands):
    encounters = Encounters(named, {"clinic": "outpatient", "admission": "inpatient"}, frozenset({"over"}))
    assert encounters.keep_card(own, timedelta(hours=hours)) == stands


def test_a_forecast_keeps_its_uuid_until_feedback_and_gives_a_line_of_reasons(ehr, ward_run):
    ehr.start(ward_run.path / "models/events")
    first, second = ehr.card(ehr.chart()), ehr.card(ehr.chart())
    ehr.override(first["uuid"])
    assert first["uuid"] == second["uuid"] != ehr.card(ehr.chart())["uuid"]
    label, reasons, blank, *_ = first["detail"].split("\n")
    assert (label[:4], reasons[:4], blank) == ("- **", "  - ", "")
    assert "Lactate" in reasons


def test_a_forecast_never_quotes_a_disclosure(ehr, ward_run):
    def detail(text):
        chart, attachment = ehr.chart(), {"data": base64.b64encode(text.encode()).decode()}
        notes = [one | {"content": [{"attachment": attachment}]} if "content" in one else one for one in chart]
        return ehr.card(notes)["detail"]

    ehr.start(ward_run.path / "models/terms")
    assert "after a fall" in detail("Acute kidney injury and septic shock after a fall.")
    assert "husband" not in detail("Acute kidney injury and septic shock after her husband hit her.")


def test_no_reason_is_a_code_or_a_name_of_partner_violence():
    sources = {"ICD10CM/T74.11XA": "T74.11XA", "FLOW/7": "Hurt by partner", "ICD10CM/F10.10": "Alcohol abuse"}
    reasons = pl.DataFrame(
        {"code": list(sources), "source": list(sources.values()), "detail": "", "modality": "events"}
    )
    assert SensitiveReasons()(reasons).to_list() == [True, True, False]


def test_a_passage_is_not_given_twice():
    passages = {"start": [0, 0, 27], "stop": [14, 26, 34], "share": [3.0, 2.0, 1.0]}
    note = {"row": 0, "label": 0, "event": 0, "modality": "notes", "source": "", "signal": None}
    assert main_reasons(pl.DataFrame(passages | note), 2).select("stop", "share").rows() == [(14, 5), (34, 1)]


def test_reasons_are_reused_only_for_the_same_forecast_of_the_same_chart(ehr, ward_run, monkeypatch):
    ehr.start(ward_run.path / "models/events")
    explained, chart = [], ehr.chart()
    monkeypatch.setattr(scoring, "reasons_for", lambda *own: explained.append(1) or reasons_for(*own))
    first = ehr.card(chart)
    assert (ehr.card(chart), len(explained)) == (first, 1)
    assert ehr.card(ehr.chart(like=WELL))["detail"].split("\n")[1] != first["detail"].split("\n")[1]
    monkeypatch.setattr(scoring, "_REASONS_HOLD_FOR", timedelta(seconds=-1))
    assert (ehr.card(chart), len(explained)) == (first, 3)


def test_a_model_that_cannot_explain_itself_gives_reasons_too(ehr, ward_run, monkeypatch):
    monkeypatch.setattr("forechart.models.reasons.Explains", type("Nothing", (), {}))
    ehr.start(ward_run.path / "models/events")
    assert "Lactate" in ehr.card(ehr.chart())["detail"]


def test_a_remembered_redaction_equals_a_fresh_one(tmp_path):
    rules, memory = Redaction(condition=load_condition("ipv")), Memory()
    hospital = hospital_of(6)
    hospital.notes.append(("1000", "10000", 12, "Reports domestic violence."))  # of which nothing is left
    timeline = read(hospital.write(tmp_path / "data", "tables")["path"])
    with memory.in_use():
        rules.apply(timeline, None, pl.Series(["1001"]))
        partly, wholly = rules.apply(timeline, None).select(), rules.apply(timeline, None).select()
    fresh = rules.apply(timeline, None).select()
    assert partly.equals(fresh) and wholly.equals(fresh)
    removed = timeline.select().join(fresh, on=["subject_id", "time", "code"], how="anti", nulls_equal=True)
    assert set(removed["kind"]) == {"lab", "note"}


def test_no_card_names_a_sensitive_label(ward_run):
    model = ward_run.model("events")
    labels = ["ICD10CM/I10", "ICD10CM/T74.11XA", "ICD9CM/995.81", "domestic_violence", "sepsis"]
    relabelled = dataclasses.replace(model, card=model.card.model_copy(update={"labels": labels}))
    assert sensitive_labels(relabelled) == labels[1:4]


def test_an_audit_store_of_the_first_release_keeps_its_rows_holds_feedback_and_tokens(ehr, sensitive_model):
    """The store was written by that release's own code."""
    shutil.copy(REPOSITORY / "tests/stored/audit-1.sqlite", ehr.folder / "audit.sqlite")
    ehr.start(sensitive_model, repeat_after="100y")
    stored = ehr.records()
    assert [(record["patient"], record["result"], record["card"]) for record in stored] == [
        ("held", "shown", "card-1"),
        ("held", "repeat suppressed", None),
        ("overridden", "shown", "card-2"),
        (None, "overridden", "card-2"),
        ("unlikely", "below the threshold", None),
        (None, "no bearer token", None),
    ]
    assert summarise(ehr.folder / "service.toml", None)[0].select("scored", "override_rate").row(0) == (4, 0.5)
    assert [bool(ehr.card(ehr.chart(name))) for name in ("held", "overridden", "unlikely")] == [False, False, True]
    assert ehr.records()[: len(stored)] == stored
    assert not AuditStore(ehr.config.audit).record_token_use(ISSUER, "used", 0)


def test_only_listed_origins_and_the_clients_tenant_are_let_in(ehr, ward_run):
    model, asking = ward_run.path / "models/events", {"Access-Control-Request-Method": "POST"}
    asking["Access-Control-Request-Headers"] = "authorization, content-type"
    ehr.start(model, {"origins": "https://EHR.example.org:443/"}, {"tenant": "north"})
    assert [ehr.discover(tenant=tenant).status_code for tenant in ("north", "south", None)] == [200, 401, 401]
    for origin, is_listed in (("https://ehr.example.org", True), ("https://other.example.org", False)):
        preflight = ehr.client.options(f"{ehr.url}/support", headers=asking | {"Origin": origin})
        refusal = ehr.client.post(f"{ehr.url}/support", headers={"Origin": origin})
        assert (preflight.is_success, refusal.status_code) == (is_listed, 401)
        allowed = {answer.headers.get("Access-Control-Allow-Origin") for answer in (preflight, refusal)}
        assert allowed == {origin if is_listed else None}
    for origin in ("*", "https://*.example.org", "https://ehr.example.org/app"):
        with pytest.raises(forechart.StudyError, match="origins"):
            ehr.start(model, {"origins": origin})
