"""The whole service against a strict FHIR server, with scores equal to those of `predict`."""

import json
from dataclasses import replace

import pytest

from forechart import Model
from forechart.service.audit import INCOMPLETE_FEED, SHOWN
from forechart.service.fhir_settings import FhirSettings
from forechart.service.searches import searches_for
from served import chart_of, predicted, service, timeline_of
from support import command
from toy_fhir_server import STRICT, with_linked_notes, with_long_ids, with_numbered_classes, with_referenced_medications
from ward import only, ward_of

EVERY_QUIRK = replace(STRICT, suppresses=("Encounter",), busy_at=(2,), refuses=("_include",), max_page_size=1)


@pytest.fixture(scope="module")
def chart(tmp_path_factory):
    return chart_of(timeline_of(only(ward_of(60, seed=1), 3), tmp_path_factory.mktemp("chart") / "ward"))


def changed(chart, resource_type, **fields):
    return [one | fields if one["resourceType"] == resource_type else one for one in chart]


@pytest.mark.parametrize(("name", "unasked"), [("events", "DocumentReference"), ("terms", "Observation")])
def test_scores_equal_predict_whatever_the_server_does(ward_run, chart, name, unasked, tmp_path):
    model = ward_run.path / "models" / name
    held = with_long_ids(with_referenced_medications(with_linked_notes(chart, ("text/rtf", "text/html"))))
    with service(model, tmp_path, {"accept_suppressed": True, "encounter_types": {"101": "inpatient"}}) as call:
        call.server.behaviour = EVERY_QUIRK
        record = call(with_numbered_classes(held), prefetched=False)
        assert not any(path.startswith(unasked) for path, _ in call.server.log)
    assert (record["result"], "suppressed some Encounter" in record["detail"]) == (SHOWN, True)
    for export in (chart, held):
        assert json.loads(record["scores"]) == pytest.approx(predicted(model, export, record, tmp_path), abs=1e-7)


def test_no_card_for_the_dead_for_a_stay_that_is_over_or_for_an_unknown_class(ward_run, chart, tmp_path):
    of_2015 = changed(chart, "Encounter", period={"start": "2015-03-01T10:00:00Z"})
    with service(ward_run.path / "models/events", tmp_path) as call:
        assert call(changed(chart, "Patient", deceasedBoolean=False))["result"] == SHOWN
        for death in ({"deceasedBoolean": True}, {"deceasedDateTime": "2020-02"}):
            assert call(changed(chart, "Patient", **death))["result"] == "the patient has died"
        for over in (changed(chart, "Encounter", status="finished"), changed(of_2015, "Encounter", status="unknown")):
            assert "no current stay" in call(over)["result"]
        record = call(with_numbered_classes(chart))
    assert record["scores"] is None
    assert '"101" = "?"' in command("audit", tmp_path / "service.toml")[1]


def test_a_chart_of_pdfs_gets_no_score_and_one_among_others_is_remarked_on(ward_run, chart, tmp_path):
    with service(ward_run.path / "models/terms", tmp_path) as call:
        refused = call(with_linked_notes(chart, ["application/pdf"]))
        scored = call(with_linked_notes(chart, ["text/plain", "application/pdf"]))
    assert (refused["result"], scored["result"]) == (INCOMPLETE_FEED, SHOWN)
    assert "PDF" in refused["detail"] and "PDF" in scored["detail"]


def test_a_chart_whose_results_the_reader_cannot_use_gets_no_score_unless_training_was_alike(ward_run, chart, tmp_path):
    def lacking(*fields):
        return [{key: one[key] for key in one.keys() - fields} if "valueQuantity" in one else one for one in chart]

    undated = lacking("effectiveDateTime", "issued")
    stray = next(one for one in undated if one["resourceType"] == "Observation") | {"id": "stray"}
    with service(ward_run.path / "models/events", tmp_path) as call:
        for spoilt, cause in [
            (undated, "no time"),
            (lacking("subject"), "no subject"),
            (lacking("code"), "no code"),
        ]:
            record = call(spoilt)
            assert (record["result"], cause in record["detail"]) == (INCOMPLETE_FEED, True)
        record = call([*chart, stray])
        assert (record["result"], "no time" in record["detail"]) == (SHOWN, True)
    model = ward_run.model("events")
    replace(model, card=model.card.model_copy(update={"lossy_types": ["Observation"]})).save(tmp_path / "alike")
    with service(tmp_path / "alike", tmp_path) as call:
        assert call(undated)["result"] == SHOWN


def test_a_model_trained_on_fhir_asks_for_the_kinds_and_types_that_it_had(ward_run):
    def keys(**card):
        trained = replace(model, card=model.card.model_copy(update=card))
        return {search.key for search in searches_for(trained, FhirSettings())}

    model, fhir = Model.load(ward_run.path / "models/events"), {"format": "fhir"}
    assert keys(data=fhir) == {"encounters", "observations_laboratory", "reports", "medications"}
    assert keys(data=fhir, resource_types=["MedicationStatement", "ImagingStudy"]) - keys(data=fhir) == {"statements"}
    assert keys(data=fhir) - keys(data=fhir | {"skip_tables": ["diagnosticreport"]}) == {"reports"}
    assert {"observations_vital_signs", "observations_survey"} < keys()  # a warehouse may call those labs
