import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import forechart
from forechart.pipeline.folder import claimed
from forechart.pipeline.site_settings import validation_settings
from ward import moments_of, study_of, ward_of

FOLDS = 3
WARD = ward_of(150)


class Memoriser:
    """Scores 1 for a subject that it was ever handed, and 0 for a stranger."""

    def fit(self, data):
        self.seen = data.timeline.subjects["subject_id"].to_list()

    def predict(self, charts):
        return charts.moments["subject_id"].is_in(self.seen).to_numpy().astype(float)[:, None]

    def save(self, folder):
        (folder / "seen.json").write_text(json.dumps(self.seen))

    @classmethod
    def load(cls, folder):
        loaded = cls()
        loaded.seen = json.loads((folder / "seen.json").read_text())
        return loaded


@pytest.fixture(scope="module")
def study(encoder):
    model = {"family": "haim", "learner": "logistic", "search": "none", "encoder": encoder, "note_dimensions": 2}
    return study_of(WARD, split={"folds": FOLDS}, models={"linear": model})


@pytest.fixture(scope="module")
def run(study, tmp_path_factory, without_figures):
    return forechart.run(study, tmp_path_factory.mktemp("folds"), models={"memory": Memoriser()})


def test_each_subject_is_scored_once_by_models_that_never_saw_them(run):
    scored = run.predictions.filter(model="memory")
    assert scored.select("subject_id", "fold").sort("subject_id").equals(run.cohort.select("subject_id", "fold"))
    assert scored.select("split", "score").unique().rows() == [("held_out", 0.0)]
    assert forechart.predict(run.model("memory"), WARD, at=moments_of(WARD))["score"].min() == 1


def test_the_metrics_are_those_of_the_pooled_predictions(run):
    scored = run.predictions.filter(model="linear")
    metrics = dict(run.metrics.filter(model="linear", subgroup="all")["metric", "value"].rows())
    assert metrics["auroc"] == pytest.approx(roc_auc_score(scored["outcome"], scored["score"]))
    assert metrics["auroc"] > 0.8
    assert metrics["sensitivity"] == pytest.approx(scored.filter("outcome")["flag"].mean())
    assert run.metrics.filter(model="label_frequency", subgroup="all", metric="auroc")["value"].item() == 0.5
    assert f"150 in the {FOLDS}-fold cross-validation" in run.report.read_text()


def test_a_folds_saved_model_gives_its_scores_and_flags(run):
    model = forechart.Model.load(run.path / "folds" / "2" / "models" / "linear")
    scored = run.predictions.filter(model="linear", fold=2).sort("subject_id")
    again = forechart.predict(model, WARD, at=scored["subject_id", "stay_id", "prediction_time"])
    np.testing.assert_allclose(again["probability"], scored["probability"], atol=1e-6)
    assert (scored["probability"] >= model.card.calibration.threshold).equals(scored["flag"])


def test_the_further_folds_of_an_earlier_run_are_set_aside(tmp_path):
    with claimed(tmp_path, "run") as folder:
        folder.folds(3)
        folder.folds(2)
    assert sorted(path.name for path in tmp_path.glob("folds/*")) == ["1", "2"]
    assert (tmp_path / "superseded" / "fold 3" / "1").is_dir()


def test_a_final_model_has_nobody_left_to_be_validated_on(study, run, tmp_path):
    with pytest.raises(forechart.StudyError, match=r"all of this cohort.*--new-subjects"):
        forechart.validate(run.path / "models" / "linear", study, tmp_path)


def test_a_validation_says_that_it_does_not_hold_out_a_site(study, run):
    by_site = forechart.load_study({**study, "split": {"held_out_sites": "south"}})
    assert "`held_out_sites`" in validation_settings(by_site, run.model("linear"))[1][0]


def test_the_folds_share_one_note_cache(run):
    assert [path.relative_to(run.path).parts[0] for path in run.path.rglob("vectors.sqlite")] == ["work"]


def test_a_second_run_trains_no_model_of_the_study_again(study, run):
    def written():
        return [path.stat().st_mtime_ns for path in sorted(run.path.rglob("models/linear/task.json"))]

    before = written()
    forechart.run(study, run.path, models={"memory": Memoriser()})
    assert len(before) == FOLDS + 1
    assert written() == before
