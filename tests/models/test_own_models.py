"""The caller's own estimators and scikit-learn classifiers."""

import json
import pickle
import sys

import joblib
import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import LinearSVC
from xgboost import XGBClassifier

import forechart
from forechart.synthetic.ward import ward_study
from support import command

pytestmark = pytest.mark.usefixtures("without_figures")
SMALL = ward_study(60) | {"evaluation": {"resamples": 0}}
ALONE = SMALL | {"models": {}}  # for the caller's models, without the default ones


def creatinine(events):
    return events.filter(code="creatinine")["numeric_value"].mean() or 1.0


class Honest:
    def fit(self, data):
        self.centre = float(np.mean([creatinine(chart.events) for chart, _ in data.examples()]))
        return self

    def predict(self, charts):
        return expit(np.array([creatinine(chart.events) for chart in charts]) - self.centre)

    def save(self, folder):
        (folder / "model.json").write_text(json.dumps(self.centre))

    @classmethod
    def load(cls, folder):
        loaded = cls()
        loaded.centre = json.loads((folder / "model.json").read_text())
        return loaded


class ReadsTheWholeStay(Honest):
    def predict(self, charts):
        return expit(np.array([creatinine(charts.events.filter(chart=chart)) for chart in charts.moments["chart"]]))


class ReadsOneRowTooMany(Honest):
    def predict(self, charts):
        spans = charts.moments.select("chart", "first", "stop").iter_rows()
        return [0.99 ** charts.events[first : stop + 1].filter(chart=chart).height for chart, first, stop in spans]


class ReadsResultsAtTheirDraw(Honest):
    def predict(self, charts):
        moments = charts.moments.select("chart", "prediction_time").iter_rows()
        drawn = [charts.events.filter(pl.col("time") <= now, chart=chart) for chart, now in moments]
        return expit(np.array([creatinine(events) for events in drawn]))


class CentresOnTheBatch(Honest):
    def predict(self, charts):
        scores = np.array([creatinine(chart.events) for chart in charts])
        return expit(scores - 0.01 * charts.moments["subject_id"].n_unique())


class LeavesDropoutOn(Honest):
    def predict(self, charts):
        return super().predict(charts) * np.random.default_rng().uniform(0.9, 1, len(charts))


class Pickles(Honest):
    def save(self, folder):
        (folder / "weights.bin").write_bytes(pickle.dumps(self.centre))


class PicklesCompressed(Honest):
    def save(self, folder):
        joblib.dump(self.centre, folder / "weights.bin", compress=3)


class PicklesThroughNumpy(Honest):
    def save(self, folder):
        np.save(folder / "weights.npy", {"centre": self.centre})


class KeepsIds(Honest):
    def fit(self, data):
        self.seen = super().fit(data) and data.train.subjects["subject_id"].to_list()

    def save(self, folder):
        (folder / "seen.json").write_text(json.dumps(self.seen))


class ForgetsWhatItLearnt(Honest):
    def save(self, folder):
        (folder / "model.json").write_text("0")


class GivesLogits(Honest):
    def predict(self, charts):
        return np.array([creatinine(chart.events) for chart in charts]) * 5


def clipped(matrix):
    return matrix.clip(-5, 5)


@pytest.mark.quick
def test_an_honest_estimator_passes_and_is_left_untrained():
    estimator = Honest()
    forechart.check_estimator(estimator)
    assert not hasattr(estimator, "centre")


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        pytest.param(ReadsTheWholeStay, "reads the future", marks=pytest.mark.quick),
        (ReadsOneRowTooMany, "reads the future"),
        (CentresOnTheBatch, "other subjects"),
        (LeavesDropoutOn, "scored again"),
        (ReadsResultsAtTheirDraw, "reads the future"),
        (PicklesCompressed, "with pickle"),
        (PicklesThroughNumpy, "with pickle"),
        (Pickles, "with pickle"),
        (KeepsIds, "a subject's id"),
        (ForgetsWhatItLearnt, "saved and loaded"),
        (GivesLogits, "not between 0 and 1"),
    ],
)
def test_each_broken_promise_is_caught(estimator, message):
    with pytest.raises(forechart.ForechartError, match=message):
        forechart.check_estimator(estimator(), SMALL)


@pytest.mark.parametrize("family", ["haim", "mihst"])
def test_our_own_families_pass(family, encoder):
    own = {"haim": {"search": "none"}, "mihst": {"epochs": 2, "fine_tune": False}}[family]
    settings = forechart.load_study(SMALL | {"models": {"m": {"family": family, "encoder": encoder, **own}}}).models[
        "m"
    ]
    forechart.check_estimator(settings.estimator_class()(settings), ward_study())


class LoadsIntoItself(Honest):
    def load(self, folder):
        self.centre = json.loads((folder / "model.json").read_text())


class LoadsNothing(Honest):
    @classmethod
    def load(cls, folder):
        super().load(folder)


class AsksForValidation(Honest):
    def fit(self, data):
        list(data.examples("validation"))


@pytest.mark.parametrize(
    ("estimator", "fix"),
    [(LoadsIntoItself, "@classmethod"), (LoadsNothing, "`return`"), (AsksForValidation, '"train" or "tuning"')],
)
def test_a_slip_in_the_interface_is_named_with_its_fix(estimator, fix):
    with pytest.raises(forechart.ForechartError, match=fix):
        forechart.check_estimator(estimator(), SMALL)


def test_one_input_may_be_named_by_a_string(tmp_path):
    class ReadsEvents(Honest):
        inputs = "events"

    assert forechart.run(ALONE, tmp_path, models={"mine": ReadsEvents()}).model("mine").card.inputs == ["events"]


def test_an_estimator_is_probed_only_at_moments_of_its_tasks_kind(tmp_path):
    class HoursInStay(Honest):
        def predict(self, charts):
            return [0.5 ** (chart.prediction_time - chart.stay_start).days for chart in charts]

    forechart.check_estimator(HoursInStay(), SMALL)


def test_a_run_stops_for_an_estimator_that_reads_the_future(tmp_path):
    with pytest.raises(forechart.PromiseError, match="reads the future"):
        forechart.run(ALONE, tmp_path, models={"leaky": ReadsTheWholeStay()})
    assert not (tmp_path / "report.html").exists()


@pytest.mark.quick
def test_an_estimator_is_handed_no_held_out_subject(tmp_path):
    handed = []

    class Spy(Honest):
        def fit(self, data):
            handed.append(data)
            tables = [data.timeline.select(), data.timeline.stays, data.timeline.subjects]
            tables += [shard.collect() for shard in data.timeline.shards]
            tables += [table for part in (data.train, data.tuning) for table in (part.subjects, part.moments)]
            handed.append({subject for table in tables for subject in table["subject_id"]})
            super().fit(data)

    run = forechart.run(ALONE, tmp_path, models={"spy": Spy()})
    data, subjects = handed
    assert subjects == set(run.cohort.filter(pl.col("split") != "held_out")["subject_id"])
    assert (data.train.flow, data.timeline.ledger.tables) == ((), {})


@pytest.fixture(scope="module")
def run(tmp_path_factory, without_figures):
    models = {
        "own": Honest(),
        "logistic": LogisticRegression(C=0.1),
        "forest": RandomForestClassifier(10),
        "boosting": HistGradientBoostingClassifier(max_iter=10),
        "xgboost": XGBClassifier(n_estimators=5),
        "margin": LinearSVC(C=0.01),
        "piped": make_pipeline(FunctionTransformer(clipped), LogisticRegression()),
        "searched": GridSearchCV(
            make_pipeline(SelectKBest(k=5), LogisticRegression()),
            {"selectkbest__k": [3, 9]},
            cv=GroupKFold(2),
            scoring="roc_auc",
        ),
    }
    haim = {"haim": {"family": "haim", "inputs": ["events"], "search": "none", "windows": ["6h"]}}
    study = ward_study(400) | {"split": {"tuning": 0.35}, "models": haim, "evaluation": {"resamples": 10}}
    return forechart.run(study, tmp_path_factory.mktemp("own"), models=models)


@pytest.mark.parametrize("name", ["own", "logistic", "forest", "boosting", "xgboost", "margin", "piped", "searched"])
def test_a_callers_model_is_calibrated_evaluated_reported_and_saved(run, name):
    assert (
        run.metrics.filter(model=name, split="held_out", cutoff="48h", subgroup="all", metric="auroc")["value"][0] > 0.9
    )
    assert run.model(name).card.calibration.threshold is not None
    assert f"{name}: " in run.report.read_text()
    evaluated = run.predictions.filter(model=name).head(30)
    scored = forechart.predict(run.model(name), run.path / "inputs/data", at=evaluated)
    np.testing.assert_allclose(scored["probability"], evaluated["probability"], atol=1e-6)


def test_a_classifier_gets_the_features_of_the_studys_haim_model(run):
    data = run.path / "inputs/data"
    assert forechart.features(run.model("forest"), data).equals(forechart.features(run.model("haim"), data))


@pytest.mark.parametrize(("name", "code"), [("own", Honest), ("piped", clipped)])
def test_the_callers_code_is_loaded_only_when_it_is_passed(run, name, code, tmp_path):
    folder = run.path / "models" / name
    status, printed = command("predict", folder, "--data", run.path / "inputs/data", "--out", tmp_path / "scores.csv")
    assert (status, "trusted=" in printed) == (2, True)
    assert forechart.Model.load(folder, trusted=code).card.name == name


@pytest.mark.parametrize("name", ["logistic", "forest", "boosting", "xgboost", "searched"])
def test_a_plain_classifier_loads_by_itself(run, name):
    assert forechart.Model.load(run.path / "models" / name).card.family == "scikit-learn"


def test_a_folder_cannot_name_a_module_to_import(run, tmp_path):
    run.model("own").save(tmp_path / "copy")
    card = json.loads((tmp_path / "copy/model.json").read_text())
    for change in ({"estimator": "this.Honest"}, {"family": "this"}, {"task": "this"}):
        (tmp_path / "copy/model.json").write_text(json.dumps(card | change))
        with pytest.raises(forechart.InputError):
            forechart.Model.load(tmp_path / "copy")
    assert "this" not in sys.modules


def test_a_callers_model_can_be_validated(run, tmp_path):
    validation = forechart.validate(run.model("own"), ward_study(60, seed=1), tmp_path, new_subjects=True)
    assert set(validation.metrics["model"]) == {"own", "label_frequency"}


def test_a_rare_label_and_a_classifier_that_keeps_patients_rows_are_pointed_out(tmp_path):
    labels = SMALL["task"]["path"].with_columns(label=pl.lit("injury"))
    rare = labels.with_columns(label=pl.lit("rare"), boolean_value=pl.int_range(pl.len()).is_in([0, 30]))
    study = ALONE | {"task": {"kind": "labels", "path": pl.concat([labels, rare])}}
    model = forechart.SklearnEstimator(CalibratedClassifierCV(KNeighborsClassifier(), cv=3), inputs=["events"])
    with pytest.warns(forechart.ForechartWarning, match="folder is patient data"):
        warnings = "\n".join(forechart.run(study, tmp_path, models={"near": model}).warnings)
    assert "near: A label was too rare" in warnings
    assert "near: The classifier keeps rows" in warnings


def test_a_classifier_learns_each_of_several_labels(hospital, tmp_path):
    study = {"data": {"format": "mimic3", "path": hospital}, "task": {"kind": "stay_codes", "top_codes": 4}}
    labs = forechart.SklearnEstimator(LogisticRegression(C=0.01), inputs=["events"])
    metrics = forechart.run(
        study | {"models": {}, "evaluation": {"resamples": 0}}, tmp_path, models={"labs": labs}
    ).metrics
    assert metrics.filter(model="labs", split="held_out", cutoff="end", metric="macro_auroc")["value"].item() > 0.65


@pytest.mark.quick
@pytest.mark.parametrize(
    ("models", "message"),
    [
        ({"mine": Honest}, "Give an instance"),
        ({"mine": object()}, "It lacks: fit, predict, save, load"),
        ({"Label_Frequency": Honest()}, "is taken"),
        ({"../mine": Honest()}, "a name is also a folder's"),
        ({"mine": make_pipeline(FunctionTransformer(lambda x: x), LogisticRegression())}, "cannot be saved"),
    ],
)
def test_a_mistaken_model_is_refused_before_anything_trains(models, message, tmp_path):
    with pytest.raises(forechart.ForechartError, match=message):
        forechart.run(SMALL, tmp_path, models=models)
    assert not (tmp_path / "models").exists()
