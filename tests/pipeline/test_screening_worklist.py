"""A screening model's worklist says when a chart already records the condition, which the model does not read."""

from dataclasses import replace
from datetime import datetime

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import forechart
from forechart.models.marked_chart import MarkedChart
from forechart.pipeline.inference import open_data
from forechart.tasks.redaction import notes
from forechart.tasks.screening.known_signs import signs_in_words
from forechart.tasks.screening.signs import CODE, NOTE, SCREEN

pytestmark = pytest.mark.filterwarnings("ignore::forechart.ForechartWarning")

DISCLOSURE = "States that her boyfriend hit her."
BEFORE, WRITTEN, AFTER = datetime(2030, 1, 1, 9), datetime(2030, 1, 2, 8), datetime(2030, 1, 2, 9)


@pytest.fixture(scope="module")
def model(screening_run):
    return screening_run.model("tabular")


@pytest.fixture(scope="module")
def clinic(screening_study):
    """Some of the demo's patients, with whatever their charts record."""
    names = ("subjects", "stays", "events", "notes")
    tables = {name: pl.read_csv(screening_study.data.path / f"{name}.csv", infer_schema=False) for name in names}
    chosen = tables["subjects"].head(150)
    return {name: table.join(chosen, on="subject_id", how="semi") for name, table in tables.items()}


@pytest.fixture(scope="module")
def twins(clinic):
    """Copies of one ordinary chart. All but the first gain a note, and one is outside the model's population."""
    women = clinic["subjects"].filter(pl.col("birth_date").is_between(pl.lit("1975"), pl.lit("1995")), sex="F")
    subject = clinic["notes"].join(women, on="subject_id")["subject_id"].mode().min()
    own = {name: table.filter(subject_id=subject) for name, table in clinic.items()}
    own["notes"] = own["notes"].with_columns(text=pl.lit("Cough. Appears well."))
    own["events"] = own["events"].with_columns(
        code=pl.when(pl.col("code_system").str.starts_with("ICD")).then(pl.lit("J06.9")).otherwise("code"),
        code_system=pl.col("code_system").replace("ICD9CM", "ICD10CM"),
    )
    added = {"b": "Denies domestic violence.", "c": DISCLOSURE, "d": DISCLOSURE, "man": DISCLOSURE}
    data = {
        name: pl.concat(table.with_columns(subject_id=pl.lit(twin)) for twin in ("a", *added))
        for name, table in own.items()
    }
    data["subjects"] = data["subjects"].with_columns(sex=pl.when(subject_id="man").then(pl.lit("M")).otherwise("sex"))
    written = pl.DataFrame({"subject_id": list(added), "text": list(added.values())}).with_columns(
        time=pl.lit(f"{WRITTEN:%Y-%m-%d %H:%M}"), note_type=pl.lit("Social work")
    )
    return data | {"notes": pl.concat([data["notes"], written], how="diagonal")}


def schedule(*rows):
    return pl.DataFrame(rows, {"subject_id": pl.String, "prediction_time": pl.Datetime}, orient="row")


def test_a_row_shows_a_disclosure_from_when_it_is_known_and_keeps_its_score(model, twins):
    at = schedule(("a", AFTER), ("b", AFTER), ("c", AFTER), ("c", BEFORE), ("man", AFTER), ("d", None), ("new", AFTER))
    with pytest.warns(forechart.ForechartWarning, match="charts of 1 subjects record .* rows have no time"):
        rows = forechart.predict(model, twins, at=at)
    assert rows["chart_records"].to_list() == [None, None, "a disclosure", None, "a disclosure", None, None]
    assert rows[:3].select("score", "flag").n_unique() == 1 and rows["score"][4] is None


def test_a_cut_list_counts_those_whom_it_leaves_out(model, twins):
    at = schedule(*((twin, AFTER) for twin in ("a", "b", "c", "d", "man")))
    with pytest.warns(forechart.ForechartWarning, match="--top leaves out the rows of 1 subjects whose charts"):
        rows = forechart.predict(model, twins, at=at, top=3)
    assert rows.select("subject_id", "rank", "chart_records").rows() == [
        ("a", 1, None),
        ("b", 2, None),
        ("c", 3, "a disclosure"),
        ("man", None, "a disclosure"),
    ]


def test_a_record_after_the_latest_moment_is_counted_unless_its_subject_is_excluded(model, twins):
    with pytest.warns(forechart.ForechartWarning, match="charts of 2 subjects record .* after their latest moment"):
        rows = forechart.predict(model, twins, exclude=pl.DataFrame({"subject_id": ["d"]}))
    assert rows["chart_records"].is_null().all()


def test_a_days_start_shows_nothing_of_that_day_and_a_later_time_does(model, twins):
    rules = model.task.rules.model_copy(update={"delays_midnight": True})
    nightly = replace(model, task=model.task.model_copy(update={"moment": "day_start", "rules": rules}))
    rows = forechart.predict(nightly, twins, at=schedule(("c", WRITTEN.replace(hour=0)), ("c", AFTER)))
    assert rows["chart_records"].to_list() == [None, "a disclosure"]


def test_each_kind_of_sign_is_named_until_it_is_withdrawn(model):
    signs = pl.DataFrame({"sign": [SCREEN, CODE, NOTE, NOTE], "withdrawn_at": [None, WRITTEN, AFTER, AFTER]})
    signs = signs.with_columns(subject_id=pl.lit("a"), known_at=BEFORE)
    at = schedule(("a", AFTER), ("b", BEFORE), ("a", BEFORE), ("a", WRITTEN))
    assert signs_in_words(signs, at, model.task.rules).to_list() == [
        "a positive screen",
        None,
        "a disclosure, a diagnosis code and a positive screen",
        "a disclosure and a positive screen",
    ]


@pytest.mark.parametrize("has_classifier", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_signs_are_those_of_the_patient_page_and_the_model_reads_the_same(model, clinic, has_classifier):
    if not has_classifier:  # as in a model of format 1
        rules = model.task.rules.model_copy(update={"classifier": None})
        model = replace(model, task=model.task.model_copy(update={"rules": rules}))
    screens = clinic["events"].drop_nulls("time").head(2)
    screens = screens.with_columns(
        kind=pl.lit("other"),
        code=pl.lit("Domestic violence"),
        code_system=None,
        text_value=pl.Series(["Yes", "No"]),
    )
    clinic = clinic | {"events": pl.concat([clinic["events"], screens], how="diagonal_relaxed")}
    with open_data(model, clinic) as new_data:
        timeline = new_data.read().timeline
        prepared, signs = model.prepare_and_find_signs(timeline)
        assert_frame_equal(prepared.select(), model.prepare(timeline).select())
        chart = MarkedChart.of(model, timeline, timeline.subjects["subject_id"])
    on_page = chart.facts.join(chart.flags.drop_nulls("sign"), on="fact").select(signs.columns).unique()
    assert set(signs["sign"]) == {NOTE, CODE, SCREEN}
    assert_frame_equal(signs, on_page, check_row_order=False)


def test_no_note_is_judged_twice(model, twins, monkeypatch):
    judged, judge = [], notes.judge_sentences
    monkeypatch.setattr(notes, "judge_sentences", lambda rows, by: judged.extend(rows["text"]) or judge(rows, by))
    forechart.predict(model, twins)
    assert judged.count(DISCLOSURE) == twins["notes"].filter(text=DISCLOSURE).height
