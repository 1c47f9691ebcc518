from collections import Counter

import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from forechart.timeline.codebook import Codebook
from support import INSTANT, diagnosis, event, hour, known_at, moments_at, note, stay, timeline_of


def seen(timeline, moments):
    codes = {}
    for charts in timeline.charts(moments):
        for row, first, stop in charts.moments.select("row", "first", "stop").iter_rows():
            codes[row] = charts.events["code"][first:stop].to_list()
    return [codes[row] for row in range(moments.height)]


def slowly_seen(timeline, subject, named, now):
    stays = {row["stay_id"]: row for row in timeline.stays.filter(subject_id=subject).iter_rows(named=True)}
    own = stays.get(named) if named in stays and stays[named]["start"] <= now else None
    for fact in timeline.select(pl.col("subject_id") == subject, pl.col("known_at") <= now).iter_rows(named=True):
        if own:
            other = stays.get(fact["stay_id"])
            after_discharge = own["end"] and fact["time"] > own["end"]
            in_later_stay = other and own["start"] < other["start"] <= fact["time"]
            if fact["billed_with"] == named or (fact["stay_id"] != named and (after_discharge or in_later_stay)):
                continue
        yield fact["code"]


hours, names, subjects = st.integers(0, 6), st.sampled_from([None, "a", "b", "c"]), st.sampled_from("pq")


@given(
    st.lists(st.tuples(subjects, hours, st.integers(0, 3), names, st.booleans()), max_size=25),
    st.lists(st.tuples(hours, st.none() | hours), min_size=6, max_size=6),
    st.lists(st.tuples(subjects, names, st.integers(0, 30)), min_size=1, max_size=10),
)
def test_charts_equal_the_slow_rule(facts, spans, asked):
    events = [
        event(f"DRG/{number}" if billed else f"lab {number}", at, known=at + delay, stay=name, subject=subject)
        for number, (subject, at, delay, name, billed) in enumerate(facts)
    ]
    keys = [(subject, name) for subject in "pq" for name in "abc"]
    stays = [
        stay(name, start, length and start + length, subject=subject)
        for (subject, name), (start, length) in zip(keys, spans, strict=True)
    ]
    timeline = timeline_of(events, stays, shards=2)
    moments = pl.concat([moments_at(at, stay=name, subject=subject) for subject, name, at in asked])
    expected = [Counter(slowly_seen(timeline, subject, name, hour(at))) for subject, name, at in asked]
    assert [Counter(codes) for codes in seen(timeline, moments)] == expected


def test_a_result_is_seen_from_the_instant_that_it_is_known():
    timeline = timeline_of([event("lactate", 1, 2.0, known=9)])
    assert seen(timeline, moments_at(5, 9)) == [[], ["lactate"]]


def test_a_late_summary_is_seen_but_not_the_readmission_before_it():
    events = [
        note("Summary.", 10, "discharge summary", known=40, stay="a"),
        event("new", 31, stay="b"),
        event("loose", 32),
    ]
    timeline = timeline_of(events, [stay("a", 0, 10), stay("b", 30, None)])
    assert seen(timeline, moments_at(40, stay="a")) == [
        ["VISIT/inpatient", "VISIT_END/inpatient", "NOTE/discharge summary"]
    ]


def test_billing_codes_wait_for_the_summary_whatever_their_timestamp():
    events = [
        diagnosis("ICD10CM/I10", 1, known=2, stay="a"),
        diagnosis("DRG/1", 3),
        note("x", 50, "discharge summary", known=80),
    ]
    timeline = timeline_of(events, [stay("a", 0, 50)])
    assert known_at(timeline, "ICD10CM/I10") == known_at(timeline, "DRG/1") == [hour(80) + INSTANT]


def test_an_emergency_visits_codes_wait_for_the_admission_that_it_led_to():
    events = [diagnosis("ICD10CM/I10", 1, stay="ed")]
    alone = timeline_of(events, [stay("ed", 0, 4, "emergency")])
    admitted = timeline_of(events, [stay("ed", 0, 4, "emergency"), stay("a", 6, 90)])
    assert known_at(alone, "ICD10CM/I10") == [hour(10) + INSTANT]
    assert known_at(admitted, "ICD10CM/I10") == [hour(90) + INSTANT]


def test_an_open_stays_codes_are_never_seen():
    timeline = timeline_of([diagnosis("ICD10CM/I10", 1, stay="a")], [stay("a", 0, None)])
    assert seen(timeline, moments_at(10_000)) == [["VISIT/inpatient"]]


def test_only_a_fact_that_is_never_timed_is_static():
    events = [
        event("blood group", None),
        event("sodium", None, 140),
        event("sodium", 9, 141),
        diagnosis("SNOMED/1", None),
        note("x", None),
    ]
    timeline = timeline_of([*events, event("weight", None, 70, stay="a")])
    timeline = Codebook.fit(timeline, pl.Series(["p"]), 0).drop_undated(timeline)
    assert seen(timeline, moments_at(0)) == [["blood group"]]
    assert timeline.ledger.tables["events"].dropped == {"no time": 4}


def test_neither_an_addendum_nor_a_long_unclosed_stay_holds_codes_back():
    summaries = [note("x", at, "discharge summary", stay="a") for at in (9047, 9500)]
    events = [diagnosis("ICD10CM/I10", 9001, stay="a"), diagnosis("DRG/1", 8000, stay="clinic"), *summaries]
    timeline = timeline_of(
        events, [stay("old", 0, None), stay("clinic", 8000, 8001, "outpatient"), stay("a", 9000, 9048)]
    )
    assert known_at(timeline, "ICD10CM/I10") + known_at(timeline, "DRG/1") == [
        hour(9048) + INSTANT,
        hour(8001) + INSTANT,
    ]
