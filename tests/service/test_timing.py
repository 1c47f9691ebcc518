"""A model is served at the kind of moment that it was trained for, or is refused at start-up."""

import dataclasses
from datetime import datetime, timedelta

import polars as pl
import pytest

import forechart
from extracts import Extract
from forechart.service.audit import MISTIMED
from forechart.tasks.at_risk import AFTER_ONSET
from forechart.tasks.labels import LabelsTask
from forechart.tasks.moments import one_moment
from forechart.tasks.outcome.settings import Definition
from forechart.tasks.outcome.task import OutcomeTask
from forechart.tasks.schedule import Schedule
from forechart.tasks.stay_codes.task import StayCodesTask
from support import hour, read

INPATIENT = {"stay_types": ["inpatient"]}
STARTS, LENGTHS = range(9, 49), range(60, 460, 10)


@pytest.fixture(scope="module")
def timeline(tmp_path_factory):
    """Subject 9 stays from hour 9 to hour 69, and each later one for longer."""
    stays = [(str(start), f"s{start}", start, start + length) for start, length in zip(STARTS, LENGTHS, strict=True)]
    extract = Extract([stay[0] for stay in stays], stays)
    return read(extract.write(tmp_path_factory.mktemp("stays") / "data", "tables")["path"])


def outcome(name="death", **keys):
    return OutcomeTask(definition=Definition(outcome=name, **keys), **INPATIENT)


def with_task(ward_run, task, folder, kind="labels"):
    model = ward_run.model("events")
    dataclasses.replace(model, task=task, card=model.card.model_copy(update={"task": kind})).save(folder / "model")
    return folder / "model"


@pytest.mark.parametrize("names_stays", [True, False])
def test_the_schedule_of_a_label_table_is_found(timeline, names_stays):
    def schedule(*times):
        stay = pl.col("stay_id") if names_stays else pl.lit(None, pl.String)
        moments = [timeline.stays.select("subject_id", stay_id=stay, prediction_time=time) for time in times]
        return Schedule.of(pl.concat(moments), timeline.stays)

    start, end = pl.col("start"), pl.col("end")
    assert schedule(start + timedelta(hours=48), start + timedelta(hours=6)) == Schedule(hours=[6, 48])
    assert schedule(end) == Schedule(is_discharge=True)
    assert schedule(start + (end - start) / 2) == Schedule()
    assert schedule(start - timedelta(days=1)) == Schedule(hours=[-24] if names_stays else [])
    assert Schedule.of(one_moment("9", None, hour(15)), timeline.stays.clear()) == Schedule()


@pytest.mark.parametrize(
    ("task", "scored_at"),
    [
        (StayCodesTask(cutoffs=["2d"], **INPATIENT), {0: 0, 30: 30, 61: None}),
        (LabelsTask(), {0: 0, 61: 61}),
        (LabelsTask(schedule=Schedule(hours=[6, 48]), **INPATIENT), {0: None, 5: None, 6: 6, 47: 6, 59: 48, 61: None}),
        (LabelsTask(schedule=Schedule(hours=[6])), {5: None, 30: 6, 61: None}),
        (LabelsTask(hours_in_stay=(12, 36), **INPATIENT), {0: None, 20: 20, 59: None}),
        (outcome(at=["24h", "48h"]), {0: None, 23: None, 24: 24, 47: 24, 59: 48, 61: None}),
        (outcome(at="6h", within="12h"), {17: 6, 19: None}),
        (outcome(every="6h"), {0: None, 7: 7, 59: 59, 61: None}),
        (outcome("readmission"), {0: None, 59: None, 61: 60, 90: None}),
    ],
)
def test_which_hour_of_the_stay_a_call_is_scored_at(timeline, task, scored_at):
    chart = timeline.only(pl.Series(["9"]))
    for hours, expected in scored_at.items():
        live = task.live_moment(chart, "9", hour(9 + hours), None)
        moment = None if live is None else task.trained_moment(chart, live)
        assert (None if moment is None else moment["prediction_time"].item()) == (
            None if expected is None else hour(9 + expected)
        ), hours
    at_the_start = task.trained_moment(chart, one_moment("9", "s9", hour(9)))
    assert task.scores_as_stays_begin == (at_the_start is not None)


def test_a_model_of_one_hour_gives_no_card_before_it_and_says_so_after_it(ehr, ward_run):
    """The ward's labels are 25 hours into each stay, which begins at hour 1."""
    ehr.start(ward_run.path / "models/events")
    assert ehr.card(ehr.chart(at=10), hook="encounter-start", encounter="stay") is None
    card = ehr.card(chart := ehr.chart(at=29))
    early, late = ehr.records()
    assert (early["result"], early["scores"]) == (MISTIMED, None)
    expected = datetime.fromisoformat(chart[1]["period"]["start"].removesuffix("Z")) + timedelta(hours=25)
    assert datetime.fromisoformat(late["prediction_time"]) == expected
    assert f"as of {expected:%d %b %Y %H:%M}, since the model scores 25 hours into a stay" in card["detail"]


def test_an_earlier_forecast_is_withdrawn_once_its_outcome_has_happened(ehr, ward_run, tmp_path):
    ehr.start(with_task(ward_run, outcome({"code": "DRUG/saline"}, at="0h"), tmp_path, "outcome"))
    assert "as of" in ehr.card(ehr.chart(at=1.5))["detail"]
    assert ehr.card(ehr.chart(at=26)) is None  # saline is given at hour 3
    assert ehr.records()[-1]["detail"] == AFTER_ONSET


def test_a_model_that_no_hook_can_serve_is_refused_with_the_fix(ehr, ward_run, tmp_path):
    with pytest.raises(forechart.StudyError, match='Add "patient-view"'):
        ehr.start(ward_run.path / "models/events", hooks="encounter-start")
    with pytest.raises(forechart.StudyError, match='at = "discharge"'):
        ehr.start(with_task(ward_run, LabelsTask(schedule=Schedule(is_discharge=True)), tmp_path))
