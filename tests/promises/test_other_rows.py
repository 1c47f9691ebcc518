"""What is learnt from many rows comes from the training split, so no row of new data changes how another is read."""

import polars as pl
import pytest

import forechart
from extracts import CREATININE, SCREEN, Extract, hospital_of, patient
from support import hour
from ward import moments_of, ward_of

pytestmark = [
    pytest.mark.quick,
    pytest.mark.usefixtures("without_figures"),
    pytest.mark.filterwarnings("ignore:The model was trained to score"),
]
MOMENT = pl.DataFrame({"subject_id": ["7"], "prediction_time": [hour(15)]})


def study_of(extract, folder, data_format="tables"):
    data = extract.write(folder / "data", data_format)
    pl.DataFrame({"subject_id": extract.subjects[::3], "report_date": hour(900)}).write_csv(folder / "cases.csv")
    return {
        "data": data,
        "task": {"kind": "screening", "cases": folder / "cases.csv", "controls_per_case": 2},
        "models": {"linear": {"family": "haim", "learner": "logistic", "inputs": ["events", "demographics"]}},
        "evaluation": {"resamples": 0},
    }


def trained_on(extract, folder, data_format="tables"):
    return forechart.run(study_of(extract, folder, data_format), folder / "run").model("linear")


def score(model, extract, folder):
    return forechart.predict(model, extract.write(folder, model.card.data["format"])["path"], at=MOMENT)["score"].item()


@pytest.fixture(scope="module")
def model(tmp_path_factory, without_figures):
    return trained_on(hospital_of(90), tmp_path_factory.mktemp("other_rows"))


@pytest.mark.parametrize(
    "row",
    [
        Extract(facts=[("8", "smoker", 5000)]),
        Extract(facts=[("7", "smoker", 5000)]),
        Extract(labs=[("8", None, 5000, CREATININE, 1.0, "Blood test, reported by husband")]),
    ],
    ids=["a stranger's dated smoker row", "her own, later", "a stranger's description"],
)
def test_one_more_row_changes_no_score(model, row, tmp_path):
    chart = patient("7", True, 0) + Extract(facts=[("7", "smoker", None)])
    assert score(model, chart + row, tmp_path / "with") == score(model, chart, tmp_path / "without")


def test_a_later_ethnicity_does_not_move_the_time_at_which_race_was_known(tmp_path):
    model, chart = trained_on(hospital_of(90), tmp_path, "meds"), patient("7", True, 0)
    later = Extract(facts=[("7", "ETHNICITY//hispanic", 5000)])
    assert score(model, chart + later, tmp_path / "with") == score(model, chart, tmp_path / "without")


def test_one_dated_row_in_training_does_not_cost_a_static_fact(tmp_path):
    hospital = hospital_of(90)
    hospital.facts += [(subject, "smoker", 5000) for subject in hospital.subjects[:1]]
    details = forechart.check(study_of(hospital, tmp_path)).details
    assert "no time: read as static facts" in details["what"]
    assert "dropped: no time" not in details["what"]


def test_results_that_lost_their_time_are_not_known_from_birth(tmp_path):
    hospital = hospital_of(90)
    hospital.facts += [(subject, "intubated", None if at % 2 else 30) for at, subject in enumerate(hospital.subjects)]
    study = study_of(hospital, tmp_path)
    assert forechart.check(study).details.filter(what="dropped: no time")["rows"].item() == 45
    columns = forechart.features(forechart.run(study, tmp_path / "run").model("linear"), tmp_path / "data").columns
    assert "smoker" in columns
    assert "intubated" not in columns


def test_a_give_away_is_hidden_also_in_rows_that_lack_its_description(tmp_path):
    hospital = hospital_of(90)
    hospital.labs = [(*row[:5], None) if row[3] == SCREEN and int(row[0]) % 2 else row for row in hospital.labs]
    assert {signal.code for signal in trained_on(hospital, tmp_path).vocabulary if signal.kind == "lab"} == {
        f"LAB/{CREATININE}"
    }


@pytest.mark.filterwarnings("ignore::forechart.ForechartWarning")
@pytest.mark.parametrize("name", ["terms", "vectors"])
def test_an_addendum_changes_only_later_scores(ward_run, name):
    ward = ward_of(3, seed=1)
    first = ward["notes"].with_row_index("note_id").with_columns(line=1)
    added = first.with_columns(line=2, time=hour(20), text=pl.lit(" Septic shock."))
    whole = first.with_columns(text=pl.col("text") + " Septic shock.")

    def scores(notes, at):
        return forechart.predict(ward_run.model(name), ward | {"notes": notes}, at=moments_of(ward, at))["score"]

    amended = pl.concat([first, added])
    assert scores(amended, 10).to_list() == pytest.approx(scores(first, 10).to_list(), abs=1e-5)
    assert scores(amended, 26).to_list() != pytest.approx(scores(first, 26).to_list(), abs=1e-3)
    assert scores(amended, 26).to_list() == pytest.approx(scores(whole, 26).to_list(), abs=0.05)
