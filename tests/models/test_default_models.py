"""Terms, the ensemble and small cohorts, as a user meets them."""

import json
import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

import forechart
from forechart.models.blending import fit_blend
from forechart.models.mihst.optimization import Plan
from forechart.models.mihst.settings import MihstSettings
from support import hour, small_mihst

FILLER = ["Slept well", "Eating and drinking", "Walked in the hall", "Family visited", "No complaints"]
SECRET = "Quixotica"  # ten patients have it


def clinic(folder, patients=500, cases=150):
    """Most cases have a wheeze, in a note before their moment. All have one after it."""
    random = np.random.default_rng(0)
    notes, events = [], []
    for number in range(patients):
        sentences = [*random.choice(FILLER, 3), *[f"Lives in {SECRET}"] * (number < 10)]
        if random.random() < (0.8 if number < cases else 0.05):
            sentences.insert(1, "Loud wheezing on both sides")
        notes += [(str(number), hour(2), ". ".join(sentences) + "."), (str(number), hour(30), "Wheezing, sequelae.")]
        events.append((str(number), hour(1), "lactate", random.normal(number < cases)))
    folder.mkdir()
    table = pl.DataFrame(notes, ["subject_id", "time", "text"], orient="row")
    table.with_columns(note_type=pl.lit("nursing")).write_csv(folder / "notes.csv")
    pl.DataFrame(events, ["subject_id", "time", "code", "numeric_value"], orient="row").write_csv(folder / "events.csv")
    labels = pl.DataFrame({"subject_id": map(str, range(patients)), "boolean_value": np.arange(patients) < cases})
    labels.with_columns(prediction_time=hour(10)).write_csv(folder.parent / "labels.csv")
    return {
        "data": {"format": "tables", "path": str(folder)},
        "task": {"kind": "labels", "path": str(folder.parent / "labels.csv")},
        "evaluation": {"resamples": 0},
    }


@pytest.fixture(scope="module")
def study(tmp_path_factory, encoder):
    models = {
        "ensemble": {"family": "ensemble"},
        "linear": {"family": "haim", "learner": "logistic", "text": ["terms"]},
        "trees": {"family": "haim", "encoder": encoder, "note_dimensions": 2, "search": "none", "seeds": 2},
        "mihst": small_mihst(encoder, epochs=1, stays_per_update=32),
    }
    return clinic(tmp_path_factory.mktemp("clinic") / "data") | {"models": models}


@pytest.fixture(scope="module")
def run(study, tmp_path_factory):
    return forechart.run(study, tmp_path_factory.mktemp("run"))


NAMES = ["linear", "trees", "mihst", "ensemble"]


def test_a_seeded_split_is_stratified(run):
    cases = run.cohort.filter(pl.col("subject_id").cast(int) < 150)
    assert dict(cases["split"].value_counts().rows()) == {"train": 102, "tuning": 18, "held_out": 30}


@pytest.mark.parametrize("name", NAMES)
def test_150_cases_are_enough_for_a_threshold(run, name):
    rows = run.predictions.filter(model=name, split="held_out")
    flagged = rows["probability"] >= run.model(name).card.calibration.threshold
    assert flagged.filter(rows["outcome"]).mean() > 0.6 and flagged.filter(~rows["outcome"]).mean() < 0.3


def test_the_report_names_the_terms_and_leads_with_the_best_model(run):
    terms = pl.read_csv(run.path / "tables/terms.csv")
    assert sorted(terms["Model"]) == ["linear", "mihst", "trees"]
    assert terms["Raise the score"].str.starts_with("wheezing / sides").all()
    tuning = run.metrics.filter(pl.col("model").is_in(NAMES), split="tuning", subgroup="all", metric="auroc")
    assert tuning.filter(model=run.best)["value"].item() == tuning["value"].max()
    assert f"<p>{run.best} did best in the tuning split." in run.report.read_text()


def test_no_rare_or_later_wording_reaches_a_model_or_the_report(run):
    files = [path for folder in ("models", "tables") for path in (run.path / folder).rglob("*") if path.is_file()]
    content = b"".join(path.read_bytes() for path in [*files, run.report]).lower()
    assert b"wheezing" in content
    assert not [word for word in (b"quixo", b"otica", b"lives in", b"sequel") if word in content]


@pytest.mark.parametrize("name", NAMES)
def test_explain_points_to_the_passage_and_adds_up(run, study, name):
    notes = pl.read_csv(f"{study['data']['path']}/notes.csv", infer_schema=False)
    subject = notes.filter(pl.col("text").str.contains("Loud"))["subject_id"][-1]
    explained = forechart.explain(run.model(name), study["data"]["path"], subject, at=hour(10))
    strongest = explained.evidence.filter(modality="notes").row(0, named=True)
    assert (strongest["detail"], strongest["time"]) == ("Loud wheezing on both sides.", hour(2))
    assert explained.evidence.filter(modality="baseline").height == 1
    assert expit(explained.evidence["share"].sum()) == pytest.approx(explained.predictions["score"].item(), abs=1e-5)
    assert explained.predictions["score_without_top"].item() < explained.predictions["score"].item()


def test_features_name_their_terms(run, study):
    table = forechart.features(run.model("linear"), study["data"]["path"], at=study["task"]["path"])
    notes = pl.read_csv(f"{study['data']['path']}/notes.csv")
    assert table["Term: wheezing"].sum() == notes["text"].str.contains("Loud").sum()


def test_the_ensemble_is_a_weighted_mean_of_logits_from_its_own_folder(run, study, tmp_path):
    copy = shutil.copytree(run.path / "models/ensemble", tmp_path / "copy")
    weights = json.loads((copy / "ensemble.json").read_text())["weights"]
    assert sum(weights) == pytest.approx(1) and weights[1] == weights[2]

    def logits(model):
        return logit(forechart.predict(model, study["data"]["path"], at=study["task"]["path"])["score"].to_numpy())

    members = [logits(run.model(name)) for name in ("linear", "trees", "trees-seed2", "mihst")]
    np.testing.assert_allclose(logits(copy), np.dot(weights, members), atol=1e-4)


def test_an_ensemble_encodes_each_note_once(run):
    _, trees, _, mihst = run.model("ensemble").estimator.estimators
    assert trees.tabular.notes.vectors is mihst.vectors


def test_blend_weights_favour_the_better_model_and_are_equal_on_few_subjects():
    random = np.random.default_rng(0)
    logits = random.normal(size=(2, 3000, 1)) * 2
    outcomes = (random.random((3000, 1)) < expit(logits[0])).astype(np.int8)
    assert fit_blend(logits, outcomes, np.arange(3000)).shares[0] > 0.9
    assert fit_blend(logits, outcomes, np.arange(3000) % 20).shares.tolist() == [0.5, 0.5]


@pytest.mark.slow
def test_a_changed_member_or_limit_trains_again(study, tmp_path):
    def ensemble_files(limit, **linear):
        models = {"linear": study["models"]["linear"] | {"search": "none"} | linear, "ensemble": {"family": "ensemble"}}
        changed = study | {"models": models, "report": {"suppress_up_to": limit}}
        files = forechart.run(changed, tmp_path).path.glob("models/ensemble/members/**/*.*")
        return b"".join(path.read_bytes() for path in sorted(files))

    assert b"quixotica" in ensemble_files(2)
    assert b"quixotica" not in (first := ensemble_files(10))
    assert ensemble_files(10, inputs=["notes"]) != first


def test_the_terms_of_a_rare_label_are_withheld_and_an_unlearnable_label_is_counted(study, tmp_path):
    common = pl.read_csv(study["task"]["path"]).with_columns(label=pl.lit("common"))
    labels = [common] + [
        common.with_columns(label=pl.lit(name), boolean_value=pl.col("subject_id") < subjects)
        for name, subjects in {"rare": 9, "single": 2, "never": 0}.items()
    ]
    changed = {"task": {"kind": "labels", "path": pl.concat(labels)}, "models": {"linear": study["models"]["linear"]}}
    run = forechart.run(study | changed, tmp_path)
    assert pl.read_csv(run.path / "tables/terms_linear.csv")["Label"].to_list() == ["common"]
    assert run.predictions.filter(model="linear", label="single")["score"].n_unique() == 1
    assert any("lacks one or both outcomes" in warning for warning in run.warnings)


def test_terms_alone_import_no_torch(study, tmp_path):
    alone = study | {"models": {"linear": study["models"]["linear"], "ensemble": {"family": "ensemble"}}}
    code = (
        f"import sys, forechart; run = forechart.run({alone!r}, {str(tmp_path)!r});"
        f"forechart.explain(run.model('ensemble'), {study['data']['path']!r}, '1');"
        "assert not {'torch', 'transformers', 'onnxruntime'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.usefixtures("without_figures")
def test_a_study_with_no_models_trains_the_defaults_and_needs_no_encoder_without_notes(tmp_path, monkeypatch):
    monkeypatch.setattr("forechart.notes.encoder.TextEncoder.load", None)
    study = clinic(tmp_path / "data", patients=40, cases=15)
    (tmp_path / "data/notes.csv").unlink()
    run = forechart.run(study, tmp_path / "run")
    assert run.metrics["model"].unique(maintain_order=True).to_list() == [*NAMES, "label_frequency"]
    assert not [warning for warning in run.warnings if "no notes" in warning]
    assert run.model("ensemble").estimator.saved.weights == pytest.approx([1 / 3] * 3)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("models", "message"),
    [
        ({}, "needs other models"),
        ({"trees": {"family": "haim"}, "all": {"family": "ensemble", "of": ["tres"]}}, "Did you mean 'trees'"),
        ({"trees": {"family": "haim"}, "all": {"family": "ensemble", "of": ["mix"]}}, "'mix' is no model"),
        ({"trees": {"family": "haim"}, "all": {"family": "ensemble", "inputs": ["notes"]}}, "has no 'inputs'"),
        ({"all": {"family": "ensemble"}, "notes": {"like": "all", "inputs": ["notes"]}}, "has no 'inputs'"),
        ({"trees": {"family": "haim", "folds": 3}, "all": {"family": "ensemble", "like": "trees"}}, "cannot be like"),
        ({"all": {"family": "ensemble", "of": "b"}, "b": {"family": "haim", "like": "all"}}, "cannot be like 'all'"),
        ({"trees": {"family": "haim", "text": ["words"]}}, "'terms' or 'vectors'$"),
    ],
)
def test_mistakes_in_models_are_named(models, message):
    with pytest.raises(forechart.StudyError, match=message):
        forechart.load_study(
            {"data": {"format": "tables", "path": "."}, "models": models | {"mix": {"family": "ensemble"}}}
        )


@pytest.mark.quick
def test_the_papers_preset_and_the_rule_for_updates():
    paper = MihstSettings(family="mihst", preset="paper", epochs=2)
    assert (paper.text, paper.norm, paper.lab_encoder) == (("vectors",), "post", "tp-berta")
    assert Plan.of(paper, 100) == (16, 7, 2)
    plans = [Plan.of(MihstSettings(family="mihst"), stays) for stays in (40, 100, 900, 8000)]
    assert plans == [(4, 10, 60), (4, 25, 40), (9, 100, 20), (16, 500, 20)]


def test_terms_alone_cannot_be_fine_tuned_though_they_can_take_the_papers_network():
    def load(**settings):
        models = {"net": {"family": "mihst", **settings}}
        return forechart.load_study({"data": {"format": "tables", "path": "."}, "models": models}).models["net"]

    for preset in (None, "paper"):
        with pytest.raises(forechart.StudyError, match=r"models\.net: terms alone have no encoder"):
            load(text="terms", fine_tune=True, preset=preset)
    assert not load(text="terms", preset="paper").fine_tune
    assert load(text=["terms", "vectors"], preset="paper").fine_tune


@pytest.mark.slow
def test_every_family_trains_beside_labels_that_training_lacks(study, tmp_path):
    common = pl.read_csv(study["task"]["path"]).with_columns(label=pl.lit("common"))
    splits = common.select("subject_id", split=pl.lit("train")).unique()
    is_held_out = pl.col("subject_id") % 4 == 0
    labels = [
        common,
        common.with_columns(label=pl.lit("no positive"), boolean_value=pl.col("subject_id") % 8 == 0),
        common.filter(is_held_out).with_columns(label=pl.lit("no outcome")),
    ]
    few_trees = {"family": "haim", "text": ["terms"], "search": {"n_estimators": 2}}
    changed = {
        "task": {"kind": "labels", "path": pl.concat(labels, how="vertical_relaxed")},
        "split": {"path": splits.with_columns(split=pl.when(is_held_out).then(pl.lit("test")).otherwise("split"))},
        "models": {
            "linear": study["models"]["linear"],
            "trees": few_trees,
            "forest": few_trees | {"learner": "forest"},
            "mihst": {"family": "mihst", "text": ["terms"], "epochs": 1, "width": 16},
            "ensemble": {"family": "ensemble"},
        },
    }
    run = forechart.run(study | changed, tmp_path, models={"own": LogisticRegression()})
    assert run.predictions["probability"].is_between(0, 1).all(ignore_nulls=False)
    assert run.metrics.filter(metric="unseen_codes", split="held_out", model="label_frequency").height == 1
