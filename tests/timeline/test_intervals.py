"""The lookups of stays by time agree with pairing every row with every stay."""

from unittest import mock

import polars as pl
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from forechart.tasks.moments import event_moments
from forechart.timeline import billing
from support import diagnosis, event, note, stay, timeline_of

HOURS = st.integers(0, 300)
TYPES = st.sampled_from(["inpatient", "emergency", "outpatient"])


def stays_of(rows):
    return [stay(f"s{n}", start, length and start + length, kind) for n, (start, length, kind) in enumerate(rows)]


def every_pair(unassigned, stays):
    return unassigned.join(stays.select("subject_id", "stay_id", "start", "end", "stay_type"), on="subject_id")


@given(
    st.lists(st.tuples(HOURS, st.none() | st.integers(1, 90), TYPES), max_size=7),
    st.lists(st.tuples(HOURS, st.integers(0, 60), st.booleans()), min_size=1, max_size=8),
)
def test_each_code_and_summary_gets_the_best_of_all_stays(rows, facts):
    events = [
        note("x", at, "discharge summary", known=at + lag) if is_summary else diagnosis(f"DRG/{n}", at, known=at + lag)
        for n, (at, lag, is_summary) in enumerate(facts)
    ]
    fast = timeline_of(events, stays_of(rows))
    with mock.patch.object(billing, "_candidate_stays", every_pair):
        slow = timeline_of(events, stays_of(rows))
    # Which of several open stays takes a code makes no difference to when it is known.
    assert_frame_equal(fast.select().select("code", "known_at"), slow.select().select("code", "known_at"))
    if all(length for _, length, _ in rows):
        assert_frame_equal(fast.select(), slow.select())


@given(st.lists(st.tuples(HOURS, st.integers(1, 90), TYPES), max_size=7))
def test_a_visit_is_linked_exactly_if_it_meets_an_admission(rows):
    stays = timeline_of([], stays_of(rows)).stays
    admissions = stays.filter(stay_type="inpatient").rows(named=True)
    for visit in stays.filter(pl.col("stay_type") != "inpatient").iter_rows(named=True):
        until = visit["end"] + billing.ADMISSION_WAIT * (visit["stay_type"] == "emergency")
        met = [one["stay_id"] for one in admissions if one["start"] <= until and visit["start"] < one["end"]]
        assert visit["admission_id"] in (met or [None])


@given(st.lists(st.tuples(HOURS, st.integers(1, 90), TYPES), max_size=6), st.lists(HOURS, max_size=9))
def test_each_events_moment_names_every_stay_that_it_lies_in(rows, hours):
    timeline = timeline_of([event("x", at) for at in hours], stays_of(rows))
    times = set(timeline.select()["known_at"])
    spans = timeline.stays.select("stay_id", "start", "closed_at").rows()
    expected = sorted((time, name) for name, start, end in spans for time in times if start <= time <= end)
    assert event_moments(timeline, timeline.stays).select("prediction_time", "stay_id").rows() == expected


def test_a_stay_that_was_never_closed_has_no_moments_in_the_next():
    timeline = timeline_of([event("x", 5), event("x", 60)], [stay("a", 0, None), stay("b", 50, None)])
    assert event_moments(timeline, timeline.stays)["stay_id"].to_list() == ["a", "a", "b", "b"]
