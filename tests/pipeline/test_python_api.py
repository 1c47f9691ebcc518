"""Frames in place of files, features and embeddings, and what a notebook shows."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import forechart
from extracts import hospital_of
from forechart.features.rows import FeatureRows
from support import hour

LINEAR = {"linear": {"family": "haim", "learner": "logistic", "inputs": ["events"], "search": "none"}}
KINDS = {"polars": lambda frame: frame, "lazy": pl.DataFrame.lazy, "pandas": pl.DataFrame.to_pandas}


def frames_in(folder):
    return {
        path.stem: pl.read_csv(path, try_parse_dates=True, infer_schema_length=None) for path in folder.glob("*.csv")
    }


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A study in files, whose events go by the user's own column names, and its run."""
    folder, hospital = tmp_path_factory.mktemp("files"), hospital_of(60)
    data = hospital.write(folder / "data", "tables")
    pl.read_csv(folder / "data/events.csv", infer_schema=False).rename({"subject_id": "MRN"}).write_csv(
        folder / "data/results.csv"
    )
    (folder / "data/events.csv").unlink()
    people = pl.DataFrame({"subject_id": hospital.subjects})
    people.with_columns(prediction_time=hour(15), boolean_value=pl.Series([True, False, False] * 20)).write_csv(
        folder / "labels.csv"
    )
    people.with_columns(split=pl.Series(["train", "train", "tuning", "test"] * 15)).write_csv(folder / "splits.csv")
    study = {
        "data": data | {"events": {"files": "results.csv", "columns": {"subject_id": "MRN"}}},
        "task": {"kind": "labels", "path": folder / "labels.csv"},
        "split": {"path": folder / "splits.csv"},
        "models": LINEAR,
        "evaluation": {"resamples": 0},
        "report": {"title": "<b>Kidneys</b>"},
    }
    return folder, study, forechart.run(study, folder / "run")


@pytest.mark.quick
@pytest.mark.parametrize("kind", KINDS)
def test_frames_give_what_their_files_give(files, kind, tmp_path):
    folder, study, run = files
    given = {name: KINDS[kind](frame) for name, frame in (frames_in(folder) | frames_in(folder / "data")).items()}
    tables = {name: given[name] for name in ("stays", "subjects", "notes")}
    in_memory = study | {
        "data": tables | {"events": {"files": given["results"], "columns": {"subject_id": "MRN"}}},
        "task": {"kind": "labels", "path": given["labels"]},
        "split": {"path": given["splits"]},
    }
    assert forechart.check(in_memory).sizes.equals(forechart.check(study).sizes)
    if kind == "pandas":
        assert_frame_equal(forechart.run(forechart.load_study(in_memory), tmp_path / "a").predictions, run.predictions)
        moved = (tmp_path / "a").rename(tmp_path / "b")
        assert_frame_equal(forechart.run(moved / "study.toml", moved).predictions, run.predictions)

    model = run.model("linear")
    expected = forechart.predict(model, folder / "data", at=folder / "labels.csv")
    for events in ({"events": given["results"]}, {"results.csv": given["results"]}):
        assert_frame_equal(forechart.predict(model, tables | events, at=given["labels"]), expected)
    assert forechart.evaluate(KINDS[kind](run.predictions), resamples=0).filter(metric="auroc").height == 4


@pytest.mark.parametrize("data_format", ["mimic3", "mimic4", "omop", "meds"])
def test_frames_of_another_format(data_format, tmp_path):
    data = hospital_of(6).write(tmp_path / "data", data_format)
    if data_format == "meds":
        frames = pl.read_parquet(data["path"] / "data/0.parquet")
    else:
        frames = {str(path.relative_to(data["path"])): pd.read_csv(path) for path in data["path"].rglob("*.csv")}
    from_frames, from_files = (forechart.check({"data": data | own}).tables for own in ({"path": frames}, {}))
    assert_frame_equal(from_frames, from_files.filter(pl.col("table") != "codes"))


@pytest.mark.quick
def test_a_pandas_frame_with_an_index_mixed_cells_and_ids_turned_to_floats(files):
    model = files[2].model("linear")
    clean = pl.DataFrame(
        {"subject_id": "7", "time": [hour(3), hour(4)], "code": "LAB/50912", "numeric_value": ["2.5", "<0.5"]}
    )
    messy = pd.DataFrame(
        {"subject_id": [7.0, 7.0, np.nan], "time": [hour(3), hour(4), pd.NaT], "numeric_value": [2.5, "<0.5", None]}
    ).assign(code=pd.Categorical(["LAB/50912"] * 3), unused=[{}, {}, {}])
    assert_frame_equal(
        *(
            forechart.predict(model, {"format": "tables", "events": frame})
            for frame in (messy.set_index("subject_id"), clean)
        )
    )


@pytest.mark.quick
def test_nothing_about_a_frame_goes_wrong_in_silence(files):
    model, tables = files[2].model("linear"), frames_in(files[0] / "data")
    with pytest.raises(forechart.InputError, match="No table is named 'note'"):
        forechart.predict(model, {"results": tables["results"], "note": tables["notes"]})
    with pytest.raises(forechart.InputError, match="No table is named 'labs'"):
        forechart.check({"data": {"path": {"stays": tables["stays"], "labs": tables["results"]}}})
    with pytest.raises(forechart.InputError, match=r"^The frame 'stays'.*'start'"):
        forechart.predict(model, {"events": tables["results"], "stays": tables["stays"].drop("start")})
    with pytest.warns(forechart.ForechartWarning) as caught, pytest.raises(forechart.InputError, match="Labs: absent"):
        forechart.predict(model, {"events": tables["results"].drop("time", "known_at"), "stays": tables["stays"]})
    assert any("rows dropped: no time" in str(warning.message) for warning in caught)


@pytest.mark.quick
def test_match_takes_pandas():
    cases, controls = (
        pd.DataFrame({"subject_id": [1], "age": [31]}),
        pd.DataFrame({"subject_id": [2, 3], "age": [60, 33]}),
    )
    assert forechart.match(cases, controls)["control_id"].to_list() == [3]


@pytest.mark.quick
def test_features_are_in_the_moments_order_and_are_what_the_model_scores(files):
    folder, _, run = files
    model, at = run.model("linear"), pl.read_csv(folder / "labels.csv").sample(fraction=1, shuffle=True, seed=0)
    table = forechart.features(model, folder / "data", at=at)
    assert table.columns[:4] == ["subject_id", "stay_id", "prediction_time", "cutoff"]
    first_results = {subject: value for subject, _, drawn, _, value, _ in hospital_of(60).labs if drawn == 10}
    assert table["Creatinine: latest"].to_list() == pytest.approx([first_results[str(one)] for one in at["subject_id"]])
    scores = model.estimator.learners[0].predict(FeatureRows.of(table.drop(table.columns[:4]).to_numpy()))
    np.testing.assert_allclose(scores, forechart.predict(model, folder / "data", at=at)["score"], atol=1e-6)
    with pytest.raises(forechart.InputError, match=r"Use forechart\.features"):
        forechart.embed(model, folder / "data")


def test_an_embedding_depends_on_the_past_alone(forecast_run, hospital):
    model = forecast_run.model("mihst")
    moments = (
        forecast_run.predictions.filter(model="mihst").unique(["stay_id", "cutoff"], maintain_order=True).reverse()
    )
    together = forechart.embed(model, hospital, at=moments)
    assert together.shape == (moments.height, 4 + 32)
    alone = forechart.embed(model, hospital, at=moments.filter(cutoff="2d"))
    assert_frame_equal(alone, together.filter(cutoff="2d"), abs_tol=1e-6)
    assert alone["embedding_0"].n_unique() > alone.height / 2


@pytest.mark.quick
def test_features_is_the_function_although_a_package_has_its_name():
    from forechart.features.signals import Signal  # noqa: F401

    assert callable(forechart.features)


@pytest.mark.quick
def test_a_run_returns_its_figures_and_displays_in_a_notebook(files):
    _, study, run = files
    assert "roc_held_out" in run.figures
    for name in run.figures:
        figure = run.figure(name)
        assert "<svg" in figure._repr_svg_()
        assert figure.data.height
    with pytest.raises(forechart.InputError, match="Did you mean 'roc_held_out'"):
        run.figure("roc_heldout")
    auroc = run.metrics.filter(model="linear", split="held_out", subgroup="all", metric="auroc")["value"].item()
    assert f"{auroc:.3f}" in run._repr_html_()

    marked_up = pl.DataFrame({"subject_id": [1], "time": [hour(1)], "code": ["a"], "<i>mine</i>": [0]})
    shown = forechart.check({"data": {"events": marked_up}})._repr_html_()
    assert "&lt;i&gt;mine" in shown
    checked = forechart.check(study)
    assert "held_out" in checked._repr_html_()
    assert all(part in str(checked) for part in ("\nCohort flow\n", "\nheld_out ", f"\n- {checked.assumptions[0]}"))
