"""The promises for every family, on many small timelines with ties, late results and overlapping stays."""

import json
import shutil
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import polars as pl
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import forechart
from forechart.models.mihst.network import transformer
from forechart.timeline import visibility
from support import (
    diagnosis,
    event,
    hour,
    moments_at,
    note,
    small_mihst,
    stay,
    timeline_of,
    write_files,
)

LABS = {"LAB/50912": ("mg/dL", 1), "LAB/51222": ("g/dL", 9), "LAB/50931": ("mg/dL", 110)}
TEXTS = [
    "Acute kidney injury. " * 12,
    "Slept well overnight.",
    "Known diabetic, on a sliding scale. Heart failure exacerbation.",
]
BORN = [{"subject_id": "p", "birth_date": datetime(1960, 1, 1), "sex": "female"}]
hours = st.sampled_from([0, 6, 12, 24, 30, 48])  # few, so that ties are common
stay_ids = st.sampled_from([None, "a", "b"])


@st.composite
def facts(draw, subject="p"):
    at = draw(hours)
    placed = {"known": at + draw(st.sampled_from([0, 0, 6, 18])), "stay": draw(stay_ids), "subject": subject}
    code = draw(st.sampled_from([*LABS, "note", "note", "ICD9CM/584.9", "ICD9CM/401.9"]))
    if code == "note":
        return note(draw(st.sampled_from(TEXTS)), at, draw(st.sampled_from(["physician", "nursing"])), **placed)
    if code in LABS:
        return event(code, at, LABS[code][1] * draw(st.sampled_from([0.5, 1, 3])), unit=LABS[code][0], **placed)
    return diagnosis(code, at, **placed)


@dataclass
class Chart:
    events: list
    stays: list

    def up_to(self, now, then):
        """This chart until `now`, and after it the other's facts, discharge times and admissions."""
        now, stays = hour(now), []
        for ours, theirs in zip(self.stays, then.stays, strict=True):
            if ours["start"] > now:
                stays += [theirs] if theirs["start"] > now else []
            elif ours["end"] is None or ours["end"] > now:
                stays.append({**ours, "end": theirs["end"] if theirs["end"] and theirs["end"] > now else None})
            else:
                stays.append(ours)
        begun = {None, *(own["stay_id"] for own in self.stays if own["start"] <= now)}
        # A code billed to a stay that has not begun is itself a later fact.
        past = [e for e in self.events if e["known_at"] <= now and (e["kind"] != "diagnosis" or e["stay_id"] in begun)]
        return Chart(past + [e for e in then.events if e["known_at"] > now], stays)


@st.composite
def charts(draw):
    stays = []
    for name in "ab":
        start, length = draw(hours), draw(st.sampled_from([None, 0, 6, 24]))
        stays.append(
            stay(
                name,
                start,
                None if length is None else start + length,
                draw(st.sampled_from(["inpatient", "emergency"])),
            )
        )
    return Chart(draw(st.lists(facts(), max_size=14)), stays)


def scores(model, chart, now, others=()):
    moments = pl.concat([moments_at(now, stay=name) for name in (None, "a", "b")])
    if others:  # and scored together with other subjects and later moments
        moments = pl.concat([moments, moments_at(now + 40, stay="a"), moments_at(now, 70, subject="q")])
    predictions = model.predict(timeline_of([*chart.events, *others], chart.stays, BORN), moments)
    return predictions.head(3 * len(model.card.labels)).select("score", "probability").to_numpy()


def the_future_cannot_change_the_past(model):
    @settings(max_examples=40, phases=[Phase.generate])
    @given(charts(), charts(), hours, st.lists(facts("q"), min_size=1, max_size=6))
    def check(chart, rewrite, now, others):
        rewritten = chart.up_to(now, then=rewrite)
        rewritten.events.reverse()
        assert np.abs(scores(model, chart, now) - scores(model, rewritten, now, others)).max() < 1e-5

    check()


@pytest.fixture(scope="module", params=["mihst", "haim", "ensemble"])
def model(request, forecast_run):
    return forechart.Model.load(forecast_run.path / "models" / request.param)


def test_the_future_cannot_change_the_past(model):
    the_future_cannot_change_the_past(model)


def test_the_past_moves_the_score(model):
    def kidney_failure(creatinine):
        labs = [event("LAB/50912", at, creatinine, unit="mg/dL", stay="a") for at in (2, 14, 26, 38)]
        predictions = model.predict(timeline_of(labs, [stay("a", 0, None)], BORN), moments_at(48, stay="a"))
        return predictions.filter(label="ICD9CM/584.9")["score"].item()

    assert kidney_failure(2.2) > kidney_failure(0.9) + 0.02


def test_a_planted_leak_of_unreported_results_is_caught(model, monkeypatch):
    honest = visibility._with_known_rows

    def early(moments, events, time_column="prediction_time"):
        return honest(moments, events.with_columns(pl.col("known_at") - pl.duration(hours=12)), time_column)

    monkeypatch.setattr(visibility, "_with_known_rows", early)
    with pytest.raises(AssertionError):
        the_future_cannot_change_the_past(model)


def test_a_planted_leak_in_attention_is_caught(forecast_run, monkeypatch):
    model, attend = forecast_run.model("mihst"), transformer.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        transformer.nn.functional,
        "scaled_dot_product_attention",
        lambda q, k, v, *a, is_causal=False, **kw: attend(q, k, v, *a, **kw),
    )
    with pytest.raises(AssertionError):
        the_future_cannot_change_the_past(model)


@pytest.mark.slow  # test_from_files.py has the same promise on smaller runs
def test_held_out_subjects_teach_nothing(hospital, encoder, tmp_path):
    models = {
        "mihst": small_mihst(encoder, labs="select"),
        "haim": {"family": "haim", "encoder": encoder, "note_dimensions": 4},
        "ensemble": {"family": "ensemble"},
    }

    def trained_on(data, out):
        study = {
            "data": {"format": "mimic3", "path": data},
            "task": {"kind": "stay_codes", "top_codes": 3, "cutoffs": ["2d"]},
        }
        run = forechart.run({**study, "models": models, "evaluation": {"resamples": 0}}, out)
        cards = {name: run.model(name).card.model_dump(exclude={"cohort"}) for name in models}
        return run, cards  # a card has the fingerprint of each of its model's files

    first, before = trained_on(hospital, tmp_path / "first")
    held_out = pl.col("SUBJECT_ID").is_in(first.cohort.filter(split="held_out")["subject_id"].implode())
    changed = shutil.copytree(hospital, tmp_path / "changed")
    for table, column, value in [
        ("LABEVENTS", "VALUENUM", "9999"),
        ("NOTEEVENTS", "TEXT", "Rewritten."),
        ("DIAGNOSES_ICD", "ICD9_CODE", "486"),
    ]:
        rows = pl.read_csv(changed / f"{table}.csv", infer_schema=False)
        rows.with_columns(pl.when(held_out).then(pl.lit(value)).otherwise(column).alias(column)).write_csv(
            changed / f"{table}.csv"
        )
    second, after = trained_on(changed, tmp_path / "second")

    assert after == before
    assert_frame_equal(first.predictions.filter(split="tuning"), second.predictions.filter(split="tuning"))
    assert not first.predictions.filter(split="held_out")["score"].equals(
        second.predictions.filter(split="held_out")["score"]
    )


def test_no_subject_or_matched_set_is_in_two_splits(forecast_run, screening_run):
    for run in (forecast_run, screening_run):
        assert run.cohort["subject_id"].is_unique().all()
    assert screening_run.cohort.group_by("matched_set").agg(pl.col("split").n_unique())["split"].max() == 1


@pytest.mark.parametrize(
    ("task", "name"), [("forecast", "mihst"), ("forecast", "haim"), ("forecast", "ensemble"), ("screening", "fusion")]
)
def test_a_copied_model_predicts_what_was_evaluated(request, task, name, tmp_path):
    run = request.getfixturevalue(f"{task}_run")
    evaluated = run.predictions.filter(model=name, split="held_out").drop("split", "outcome")
    moments = evaluated.select("subject_id", "stay_id", "prediction_time", "cutoff").unique(maintain_order=True)
    copy = shutil.copytree(run.path / "models" / name, tmp_path / "copy")
    predicted = forechart.predict(copy, forechart.load_study(run.path / "study.toml").data.path, at=moments)
    assert_frame_equal(predicted.select(evaluated.columns), evaluated, check_row_order=False, abs_tol=1e-7)


def test_a_model_folder_holds_no_pickle_id_path_or_note_text(forecast_run, screening_run, hospital):
    files = [
        path for run in (forecast_run, screening_run) for path in (run.path / "models").rglob("*") if path.is_file()
    ]
    assert {path.suffix for path in files} == {".json", ".safetensors", ".ubj"}
    content = b"".join(path.read_bytes() for path in files)
    ids = [json.dumps(subject) for subject in screening_run.cohort["subject_id"].head(200)]
    for secret in [*ids, '"100001"', "Slept well", "routine check-up", str(hospital)]:
        assert secret.encode() not in content


def test_every_row_and_subject_is_accounted_for(tmp_path):
    write_files(
        tmp_path,
        events="""
        subject_id,time,code,numeric_value
        1,2020-01-01 10:00,sodium,140
        ,2020-01-01 10:00,sodium,141
        1,2020-01-01 10:00,,142
        1,,sodium,143
        """,
    )
    checked = forechart.check({"data": {"format": "tables", "path": tmp_path}})
    assert dict(checked.details.select("what", "rows").iter_rows()) == {
        "dropped: no subject": 1,
        "dropped: no code": 1,
        "dropped: no time": 1,
        "results have no result time: known after lab_delay or culture_delay": 2,
    }
    assert checked.tables["kept"].to_list() == [1]


def test_the_flow_adds_up(screening_study, screening_run):
    flow = forechart.check(screening_study).flow
    totals = flow.group_by("cohort", "unit").agg(
        start=pl.col("remaining").first(), left=pl.col("remaining").last(), excluded=pl.col("excluded").sum()
    )
    assert (totals["start"] - totals["excluded"]).equals(totals["left"])
    assert totals["left"].sum() == screening_run.cohort.height
