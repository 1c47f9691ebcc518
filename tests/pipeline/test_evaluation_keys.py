"""The keys of [evaluation], and `seeds`, in a run."""

import numpy as np
import polars as pl
import pytest

import forechart
from forechart.report.drawing import Plotter
from ward import moments_of, study_of, ward_of

WARD = ward_of(400)
TREES = {"family": "haim", "inputs": ["events"], "search": {"n_estimators": 5}, "seeds": 2}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    plan = pl.Series(["Ann Lee's plan"] * 6 + ["public", "private"] * 197)
    subjects = WARD["stays"].select("subject_id", insurance=plan, weight=40 + pl.int_range(pl.len()) * 7 % 80)
    evaluation = {"resamples": 20, "subgroups": ["insurance", "weight"], "alerts_per_1000": 0.01}
    study = study_of(WARD | {"subjects": subjects}, models={"trees": TREES}, evaluation=evaluation)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Plotter, "_drawable", lambda _, points, *columns: points.clear())
        return forechart.run(study | {"split": {"held_out": 0.4}}, tmp_path_factory.mktemp("run"))


def test_one_label_with_several_seeds_is_reported_as_their_mean(run):
    aurocs = run.metrics.filter(split="held_out", subgroup="all", metric="auroc")["value"][:2].to_numpy()
    mean, deviation = aurocs.mean(), np.std(aurocs, ddof=1)
    row = pl.read_csv(run.path / "tables/results.csv").row(0, named=True)
    assert (row["model"], row["auroc"], row["auroc_sd"]) == ("trees", round(mean, 3), round(deviation, 3))
    assert deviation > 0 and f"{mean:.3f} ±{deviation:.3f}" in run.report.read_text()
    assert pl.read_csv(run.path / "tables/differences.csv")["auroc"].to_list() == [round(mean - 0.5, 3)]
    assert pl.read_csv(run.path / "tables/seeds.csv")["auroc"].to_list() == pytest.approx([*aurocs, mean], abs=1e-3)


def test_any_column_of_the_subjects_gives_subgroups(run):
    assert {"insurance: Ann Lee's plan", "weight: under 60"} <= set(run.metrics["subgroup"])
    assert {"insurance: public", "insurance: private"} <= set(
        pl.read_csv(run.path / "tables/subgroups.csv")["subgroup"]
    )
    assert "private" in (run.path / "tables/characteristics.tex").read_text()
    assert not any("Ann Lee" in path.read_text() for path in [run.report, *run.path.glob("tables/*")])


def test_a_threshold_that_flags_nobody_is_said(run):
    assert any("trees: the threshold flags nobody" in warning for warning in run.warnings)


@pytest.mark.parametrize(("key", "value"), [("sensitivity", 0.8), ("prevalence", 0.1), ("subgroups", "insurence")])
def test_a_key_that_cannot_be_applied_is_refused_before_training(key, value, tmp_path):
    ward = ward_of(30)
    outcome = pl.int_range(pl.len()) % 2 == 0
    labels = pl.concat(moments_of(ward).with_columns(label=pl.lit(name), boolean_value=outcome) for name in "ab")
    study = study_of(ward, task={"kind": "labels", "path": labels}, models={"trees": TREES}, evaluation={key: value})
    with pytest.raises(forechart.StudyError, match=value if key == "subgroups" else key):
        forechart.run(study, tmp_path)
    assert not (tmp_path / "models").exists()
