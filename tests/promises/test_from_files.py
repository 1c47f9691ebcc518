"""The promises, from the source files on, for every format and every task."""

import itertools
import shutil

import numpy as np
import polars as pl
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import forechart
from extracts import CREATININE, FORMATS, SCREEN, Extract, hospital_of, patient
from support import hour, small_mihst

pytestmark = [
    pytest.mark.usefixtures("without_figures"),
    pytest.mark.filterwarnings("ignore::forechart.ForechartWarning"),
]

TASKS = ["stay_codes", "labels", "screening"]
HOSPITAL = hospital_of(75)
INPUTS = ["events", "notes", "demographics"]
# MIHST gets each task and each format once. What differs between formats happens before any model.
WITH_MIHST = set(zip(FORMATS, itertools.cycle(TASKS)))


def marks_of(data_format, task):
    if data_format == "tables":
        return pytest.mark.quick
    is_in_ci = (data_format, task) in WITH_MIHST and data_format not in ("mimic3", "meds")
    return () if is_in_ci else pytest.mark.slow


EVERY_STUDY = [
    pytest.param(pair, id="-".join(pair), marks=marks_of(*pair)) for pair in itertools.product(FORMATS, TASKS)
]


def train(extract, data_format, task, encoder, folder):
    data = extract.write(folder / "data", data_format)
    is_ill = [number % 3 == 0 for number in range(len(HOSPITAL.subjects))]
    people = pl.DataFrame({"subject_id": HOSPITAL.subjects, "boolean_value": is_ill})
    moments = pl.DataFrame({"prediction_time": [hour(15), hour(207)]})
    people.join(moments, how="cross").write_csv(folder / "labels.csv")
    people.filter("boolean_value").select("subject_id", report_date=hour(900)).write_csv(folder / "cases.csv")
    tasks = {
        "stay_codes": {"top_codes": 2, "cutoffs": ["1d", "end"], "redact": "ipv"},
        "labels": {"path": folder / "labels.csv", "redact": "ipv"},
        "screening": {"cases": folder / "cases.csv", "controls_per_case": 2},
    }
    notes = {"inputs": INPUTS, "encoder": encoder, "precision": "float32"}
    # A linear model moves with every feature, where trees could hide a change.
    models = {"haim": {"family": "haim", "learner": "logistic", "search": "none", "note_dimensions": 2, **notes}}
    if (data_format, task) in WITH_MIHST:
        models["mihst"] = small_mihst(**notes, epochs=3, stays_per_update=8)
        models["mix"] = {"family": "ensemble"}
    study = {"data": data, "task": {"kind": task, **tasks[task]}, "models": models, "evaluation": {"resamples": 0}}
    return forechart.run(study, folder / "run")


class Trained:
    def __init__(self, data_format, task, encoder, folders):
        self.format, self.task, self.encoder, self.folders = data_format, task, encoder, folders
        self.run = train(HOSPITAL, data_format, task, encoder, folders.mktemp("trained"))
        self.models = {path.name: self.run.model(path.name) for path in self.run.path.glob("models/[hm]*")}

    def scores(self, extract, moments):
        """Each model's scores for the first of the moments."""
        data = extract.write(self.folders.mktemp("new") / "data", self.format)["path"]
        at = pl.DataFrame(
            [(subject, hour(at)) for subject, at in moments], ["subject_id", "prediction_time"], orient="row"
        )
        scored = [forechart.predict(model, data, at=at).head(len(model.card.labels)) for model in self.models.values()]
        return pl.concat(scored)["score"].to_numpy()


@pytest.fixture(scope="module", params=EVERY_STUDY)
def trained(request, encoder, tmp_path_factory, without_figures):
    return Trained(*request.param, encoder, tmp_path_factory)


def troublemaker(subject, after):
    """Rows that once changed how other rows were read."""
    return Extract(
        labs=[(subject, f"{subject}1", after + 1, CREATININE, 9.0, "Creatinine, reported by husband")],
        facts=[
            (subject, "smoker", after + 2),
            (subject, "ETHNICITY//hispanic", after + 3),
            (subject, "RACE//other", after + 4),
        ],
    )


def test_the_future_cannot_change_the_past(trained):
    @settings(max_examples=3, phases=[Phase.generate])
    @given(st.booleans(), st.integers(0, 50), st.sampled_from([204, 13, 16, 40, 211, 232]))
    def check(is_ill, seed, now):
        chart = patient("7", is_ill, seed) + Extract(facts=[("7", "smoker", None)])
        strangers = patient("8", not is_ill, seed) + troublemaker("8", 202)
        before = trained.scores(chart.pulled_at(now), [("7", now)])
        after = trained.scores(
            chart + troublemaker("7", max(now, 202)) + strangers, [("7", now), ("7", 300), ("8", now)]
        )
        np.testing.assert_allclose(after, before, atol=1e-5, equal_nan=False)

    check()


def test_the_past_moves_the_score_unless_it_is_redacted(trained):
    chart, moment = patient("7", False, 0).pulled_at(15), [("7", 15)]
    plain = trained.scores(chart, moment)
    high_creatinine = Extract(labs=[("7", "70", 11, CREATININE, 3.0, "Creatinine")])
    assert np.abs(trained.scores(chart + high_creatinine, moment) - plain).min() > 1e-5
    disclosed = Extract(
        labs=[("7", "70", 11, SCREEN, 1.0, "Domestic violence screen")], notes=[("7", "70", 12, "She was assaulted.")]
    )
    np.testing.assert_allclose(trained.scores(chart + disclosed, moment), plain, atol=1e-7)
    if trained.format in ("tables", "meds"):
        chart.facts = [fact for fact in chart.facts if fact[1] != "smoker"]
        smoker = chart + Extract(facts=[("7", "smoker", None)])
        assert np.abs(trained.scores(smoker, moment) - trained.scores(chart, moment)).min() > 1e-5


def test_held_out_subjects_teach_nothing(trained, tmp_path):
    held_out = set(trained.run.cohort.filter(split="held_out")["subject_id"])
    changed = sum((troublemaker(subject, 202) for subject in sorted(held_out)), HOSPITAL)
    changed.labs = [(*row[:4], 99.0, "A new name") if row[0] in held_out else row for row in changed.labs]
    changed.notes = [(*row[:3], "Rewritten.") if row[0] in held_out else row for row in changed.notes]
    again = train(changed, trained.format, trained.task, trained.encoder, tmp_path)
    for name, model in trained.models.items():  # a card has the fingerprint of each of its model's files
        assert again.model(name).card.model_dump(exclude={"cohort"}) == model.card.model_dump(exclude={"cohort"})
    assert not again.predictions["score"].equals(trained.run.predictions["score"])


def test_a_copied_model_predicts_what_was_evaluated(trained, tmp_path):
    for name in trained.models:
        evaluated = trained.run.predictions.filter(model=name).drop("split", "outcome")
        moments = evaluated.select("subject_id", "stay_id", "prediction_time", "cutoff").unique(maintain_order=True)
        copy = shutil.copytree(trained.run.path / "models" / name, tmp_path / name)
        predicted = forechart.predict(copy, trained.run.path.parent / "data", at=moments)
        assert_frame_equal(predicted.select(evaluated.columns), evaluated, check_row_order=False, abs_tol=1e-7)
