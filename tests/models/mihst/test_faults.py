"""Faults of the authors' code, which forechart does not have."""

from datetime import datetime

import numpy as np
import polars as pl
import pytest

from forechart.features.signals import collect_signal_stats
from forechart.features.vocabulary import Scale
from forechart.models.mihst.batching import WINDOW_POSITIONS
from forechart.models.mihst.lab_selection import named_labs
from support import event, moments_at, note, read, stay, timeline_of, write_files


@pytest.fixture(scope="module")
def model(forecast_run):
    return forecast_run.model("mihst")


def creatinine(at, value=1.0, **more):
    return event("LAB/50912", at, value, unit="mg/dL", **more)


def chart(events, *hours):
    return timeline_of(events, [stay("a", 0, None)]), moments_at(*hours, stay="a")


def scores(model, events, *hours):
    return model.predict(*chart(events, *hours))["score"].to_numpy().reshape(len(hours), -1)


def sequence_of(model, events, at):
    timeline, moments = chart(events, at)
    (sequence,) = model.estimator.sequences(next(timeline.charts(moments)))
    return sequence


def test_1_an_early_note_does_not_know_how_many_will_follow(model):
    first = [note("Acute kidney injury.", 1)]
    followed = scores(model, first + [note("Stable.", at) for at in range(3, 9)], 2, 10)
    np.testing.assert_allclose(followed[0], scores(model, first, 2)[0], atol=1e-7)


def test_2_a_cutoff_with_nothing_before_it_predicts_from_the_empty_state(model, forecast_run):
    summary = note("Discharge diagnoses: acute kidney failure.", 60, "discharge summary")
    early, late = scores(model, [summary], 48, 61)
    np.testing.assert_allclose(early, scores(model, [], 48)[0], atol=1e-7)
    assert np.abs(early - late).max() > 1e-3
    assert forecast_run.predictions.group_by("cutoff").agg(pl.col("stay_id").n_unique())["stay_id"].n_unique() == 1


def test_3_a_long_stay_keeps_its_first_chunks(model):
    later = [note("Stable.", 2 + at / 10) for at in range(400)]
    assert len(sequence_of(model, [note("Acute kidney injury.", 1), *later], 99).chunks) == 401
    assert (
        np.abs(
            scores(model, [note("Acute kidney injury.", 1), *later], 99)
            - scores(model, [note("Pain is controlled.", 1), *later], 99)
        ).max()
        > 1e-6
    )


def test_4_a_note_with_only_a_date_is_not_seen_at_noon(tmp_path):
    write_files(
        tmp_path,
        ADMISSIONS="subject_id,hadm_id,admittime,dischtime\n1,1,2150-01-01 08:00:00,2150-01-05 12:00:00\n",
        PATIENTS="subject_id,gender,dob\n1,F,2100-01-01\n",
        NOTEEVENTS="subject_id,hadm_id,chartdate,category,text\n1,1,2150-01-02 00:00:00,Echo,Text\n",
    )
    assert read(tmp_path, "mimic3").select(pl.col("kind") == "note")["known_at"].item() > datetime(
        2150, 1, 2, 23, 59, 59
    )


def test_5_order_is_exact_and_ties_have_a_rule(model):
    second = 1 / 3600
    events = [
        note("Stable.", 5000),
        creatinine(5000),
        creatinine(5000 + second, 3),
        note("Pain is controlled.", 5000),
    ]
    sequence = sequence_of(model, events, 6000)
    assert (sequence.event_position[-2:].tolist(), sequence.chunk_position.tolist()) == ([2, 5], [3, 4])
    np.testing.assert_array_equal(scores(model, events, 6000), scores(model, events[::-1], 6000))


def test_6_a_lab_between_two_windows_belongs_to_the_open_one(model):
    notes = [note("Stable.", at) for at in (1, 2, 3, 4, 8, 9)]
    batch = model.estimator.batch([sequence_of(model, [*notes, creatinine(6)], 10)])
    assert batch.window_lengths == [7, 2]
    assert batch.event_position[-1] == 6


def test_7_labs_keep_their_fluid_and_unit_and_any_value_has_a_bin(hospital):
    timeline = read(hospital, "mimic3")
    found = collect_signal_stats(
        timeline, timeline.stays.select("subject_id", prediction_time="end"), pl.col("kind") == "lab", 0
    )
    assert [lab.key for lab in named_labs(("Creatinine",), found, timeline.descriptions(), all_needed=True)] == [
        "LAB/50912 [mg/dl]"
    ]
    assert "LAB/51082 [mg/dl]" in found.values  # in urine
    values, bins = Scale.fit(np.arange(1000, dtype=np.float32))(np.array([-5.0, 500, 1e9]))
    assert bins.tolist() == [0, 128, 255]
    assert values == pytest.approx([-3.09, 0, 3.09], abs=0.01)


def test_a_result_in_another_unit_is_not_read_as_the_known_one(model):
    np.testing.assert_array_equal(scores(model, [event("LAB/50912", 1, 88, unit="umol/L")], 2), scores(model, [], 2))


def test_very_long_stays_lose_nothing_and_attend_in_bounded_windows(model):
    events = [creatinine(at / 100) for at in range(50_000)] + [note("Stable.", 600 + at / 100) for at in range(3000)]
    estimator = model.estimator
    sequence = sequence_of(model, events, 999)
    assert (len(sequence.signals), len(sequence.chunks)) == (50_001, 3000)
    assert max(estimator.batch([sequence]).window_lengths) == WINDOW_POSITIONS
    assert np.isfinite(scores(model, events, 999)).all()


def test_training_samples_chunks_in_order_and_keeps_every_lab(model):
    sequence = sequence_of(
        model, [note("Stable.", at) for at in range(1, 41)] + [creatinine(at + 0.5) for at in range(40)], 99
    )
    thinned = sequence.subsample(np.random.default_rng(0), max_chunks=16, event_dropout=0, kept=[])
    assert (len(thinned.chunks), len(thinned.signals)) == (16, len(sequence.signals))
    assert (np.diff(thinned.hours) >= 0).all()
    assert thinned.moment_position.tolist() == [len(thinned.hours) - 1]
