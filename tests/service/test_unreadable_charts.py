"""The service scores no chart that its model cannot read, and notices a feed that has lost an input."""

import dataclasses
import json

import polars as pl
import pytest

import forechart
from forechart.service.audit import INCOMPLETE_FEED, SHOWN, UNRECOGNISED_CHART
from forechart.tasks.labels import LabelsTask
from served import LAST, chart_of, predicted, service, timeline_of
from support import command, hour
from ward import moments_of, only, replaced, ward_of, without

NEW = ward_of(60, seed=1)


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
    assert "To apply [data.rename] lines" in printed

    (tmp_path / "rename.toml").write_text(refused["detail"][refused["detail"].index("[data.rename") :])
    with service(model, tmp_path, rename="rename.toml") as call:
        mended = call(renamed)
    assert json.loads(mended["scores"]) == pytest.approx(json.loads(expected["scores"]), abs=1e-3)


def test_a_chart_whose_results_all_lack_values_is_not_scored(ward_run, tmp_path):
    chart = chart_of(timeline_of(NEW, tmp_path / "whole"))
    emptied = [{key: value for key, value in one.items() if key != "valueQuantity"} for one in chart]
    first_lab = next(at for at, one in enumerate(chart) if "valueQuantity" in one)
    one_has_a_value = [*emptied[:first_lab], chart[first_lab], *emptied[first_lab + 1 :]]
    with service(ward_run.path / "models/events", tmp_path) as call:
        refused, scored = call(emptied), call(one_has_a_value)
    assert (refused["result"], scored["result"]) == (UNRECOGNISED_CHART, SHOWN)
    assert "Labs: none of the results has a value" in refused["detail"]
    printed = command("audit", tmp_path / "service.toml")[1]
    assert "none of the results has a value" in printed
    assert "[data.rename]" not in printed  # no rename could mend this

    one_patient = only(NEW, 1)
    one_patient["events"] = one_patient["events"].with_columns(numeric_value=pl.lit(None, pl.String))
    with pytest.raises(forechart.InputError, match="none of the results has a value"):
        forechart.predict(ward_run.model("events"), one_patient, at=moments_of(one_patient))


def test_a_sparse_chart_is_scored_and_a_feed_of_them_is_not(ward_run, tmp_path):
    whole, no_notes = timeline_of(NEW, tmp_path / "whole"), timeline_of(without(NEW, "notes"), tmp_path / "no notes")
    model = ward_run.model("terms")
    dataclasses.replace(model, task=LabelsTask(stay_types=model.task.stay_types)).save(tmp_path / "at any hour")
    with service(tmp_path / "at any hour", tmp_path) as call:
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


STANDARD = replaced(
    replaced(only(NEW, 9), "notes", note_type={"Progress": "Physician, daily", "Nursing": "Care record"}),
    "events",
    code_system={"LAB": "LOINC", "DRUG": "RXNORM"},
    code={"lac": "2524-7", "na": "2951-2", "noradrenaline": "7512", "saline": "9863"},
)
MAPPING = {
    "lactate": "LOINC,2524-7,LAB/lac,",
    "sodium": "http://loinc.org,2951-2,LAB/na,code",
    "vasopressor": "RxNorm,7512,DRUG/noradrenaline,",
    "saline": "RxNorm,9863,DRUG/saline,",
    "progress": ',"Physician, daily",Progress,note type',
    "nursing": ",Care record,Nursing,note_types",
}


def write_mapping(folder, *left_out):
    others = [f"LOINC,{number}-0,LAB/{number}," for number in range(10_000, 10_500)]
    rows = [row for name, row in MAPPING.items() if name not in left_out]
    (folder / "mapping.csv").write_text("\n".join(["from_system,from,to,section", *rows, *others]))
    return "mapping.csv"


@pytest.mark.parametrize(
    ("name", "gaps"),
    [("events", [["lactate"], ["vasopressor"], ["vasopressor", "saline"]]), ("vectors", [["progress"], MAPPING])],
)
def test_a_warehouses_model_scores_standard_codes_only_once_a_table_maps_what_it_needs(ward_run, name, gaps, tmp_path):
    model, subject = ward_run.path / "models" / name, STANDARD["events"].filter(code="7512")["subject_id"][-1]
    chart = chart_of(timeline_of(STANDARD, tmp_path / "standard"), subject)  # which has each code once or twice
    for left_out in gaps:
        with service(model, tmp_path, rename=write_mapping(tmp_path, *left_out)) as call:
            assert call(chart)["result"] == UNRECOGNISED_CHART, left_out
    with service(model, tmp_path, rename=write_mapping(tmp_path)) as call:
        record, local = call(chart), call(timeline_of(only(NEW, 9), tmp_path / "local"), subject)
        albumin = json.loads(json.dumps(chart).replace("2524-7", "1751-7"))
        albumin += [one | {"id": f"{one['id']}-again"} for one in albumin if one["resourceType"] == "Observation"]
        assert call(albumin)["result"] == SHOWN  # lactate is mapped, so it was truly not measured
    assert json.loads(record["scores"]) == pytest.approx(json.loads(local["scores"]), abs=1e-3)
    expected = predicted(model, chart, record, tmp_path, rename=tmp_path / "mapping.csv")
    assert json.loads(record["scores"]) == pytest.approx(expected, abs=1e-7)
