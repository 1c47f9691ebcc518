import contextlib
from dataclasses import replace
from datetime import date

import polars as pl
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from forechart import ForechartWarning, StudyError
from forechart.results.leaks.checks import LeakCheck
from forechart.tasks.at_risk import AFTER_DEATH, AFTER_ONSET, AFTER_STAY
from forechart.tasks.outcome.task import OutcomeTask
from patients import LAB, Patient, cohort_of, exclusions_of, hospital_of, in_hours, reference, rows_of, task_and_context
from support import diagnosis, event, hour, moments_at, read, write_files

HIGH = {"code": LAB, "above": 1.5}
A_DAY = 24 - 1 / 3_600_000_000  # from its first instant to its last
LATER = Patient([(9000, 9001, "outpatient")])  # so that the data goes on


def outcomes(timeline, outcome, **keys):
    return cohort_of(timeline, {"kind": "outcome", "outcome": outcome, **keys})


def task_of(timeline, outcome, **keys):
    return task_and_context(timeline, {"kind": "outcome", "outcome": outcome, **keys})[0]


def random_patient(draw):
    """Times are multiples of 6 hours, so that many fall exactly on a boundary."""
    stays, icu, now = [], [], 6 * draw.randrange(20)
    for _ in range(draw.randint(1, 3)):
        end = now + 6 * draw.randint(1, 14)
        stays.append((now, end))
        times = sorted(draw.sample(range(now, end + 1, 6), min(draw.choice([0, 2, 4]), (end - now + 6) // 12 * 2)))
        icu += zip(times[::2], times[1::2], strict=True)
        now = end + 6 * draw.randrange(8)
    labs = [(3 * draw.randrange(now // 3), draw.choice([1.0, 1.5, 1.6])) for _ in range(draw.randrange(4))]
    return Patient(stays, labs, icu, draw.choice([None, None, end - 6, end, end + 12, end + 48]))


def agrees_with_the_reference(draw):
    patients = [random_patient(draw) for _ in range(25)]
    patients[0].labs.append((0, 1.0))
    patients[0].icu = patients[0].stays[:1]
    timeline, last_day = hospital_of(*patients), draw.choice([None, 9])
    for outcome in ("death", "readmission", "long_stay", "icu_transfer", "lab"):
        every = draw.choice([None, None, 6, 18])
        within = None if outcome == "long_stay" else draw.choice([12, 48] + [None] * (outcome != "readmission"))
        at = draw.choice([[0], [12, 24], *([["discharge"], [6, "discharge"]] if within else [])])
        gap, in_icu = draw.choice([0, 0, 6, 12]), outcome != "icu_transfer" and draw.random() < 0.3
        keys = {"gap": f"{gap}h", "within": f"{within}h" if within else "stay"}
        keys |= {"every": f"{every}h"} if every else {"at": [t if t == "discharge" else f"{t}h" for t in at]}
        keys |= {"stay_types": "icu"} if in_icu else {}
        keys |= {"longer_than": "2d"} if outcome == "long_stay" else {}
        times = [time for one in patients for time in (one.stays[-1][1], *(drawn for drawn, _ in one.labs))]
        data_end = max(times + [one.death or 0 for one in patients if outcome == "death"])
        if last_day and within:
            keys["data_ends"], data_end = date(2020, 1, last_day), 24 * last_day - 0.5
        arguments = {"at": at, "every": every, "within": within, "gap": gap, "in_icu": in_icu, "data_end": data_end}
        expected = reference(patients, outcome, long=48, **arguments)
        with contextlib.nullcontext() if expected else pytest.raises(StudyError, match="No moment is left"):
            cohort = outcomes(timeline, HIGH if outcome == "lab" else outcome, **keys)
            assert rows_of(cohort) == expected, (outcome, keys)
            start, *steps = (step for step in cohort.flow if step.unit == "moments")
            assert start.remaining - sum(step.excluded for step in steps) == len(expected)


@settings(max_examples=8, phases=[Phase.generate])
@given(st.randoms(use_true_random=True))
def test_every_outcome_agrees_with_the_reference(draw):
    agrees_with_the_reference(draw)


@pytest.mark.slow
@settings(max_examples=40, phases=[Phase.generate])
@given(st.randoms(use_true_random=True))
def test_every_outcome_agrees_with_the_reference_in_many_hospitals(draw):
    agrees_with_the_reference(draw)


def test_an_onset_is_its_draw_in_the_cohort_and_its_result_in_use():
    timeline = hospital_of(Patient([(0, 30)], labs=[(11, 2.0)]))
    cohort = outcomes(timeline, HIGH, every="6h")
    assert rows_of(cohort) == [(0, 6, 1)]
    assert (cohort.cutoffs, cohort.moments["onset_time"].item()) == (("all",), hour(11))
    assert exclusions_of(cohort) == {AFTER_ONSET: 3}
    task = task_of(timeline, HIGH, every="6h")
    assert in_hours(task.serving_moments(timeline, latest_only=False)) == [6, 12]
    reasons = task.exclusion_reasons(timeline, moments_at(13, 14, 30, stay="s0", subject="0"))
    assert reasons.to_list() == [None, AFTER_ONSET, AFTER_STAY]
    assert in_hours(task.serving_moments(timeline, latest_only=True)) == [24]  # and not the last before the onset


def test_an_onset_in_the_emergency_department_or_the_washout_comes_before_the_stay():
    timeline = hospital_of(
        Patient([(110, 200), (100, 110, "emergency")], labs=[(101, 2.0)]), Patient([(110, 200)], labs=[(50, 2.0)])
    )
    assert rows_of(outcomes(timeline, HIGH)) == [(1, 134, 0)]
    with pytest.raises(StudyError, match=f"{AFTER_ONSET}: 2"):
        outcomes(timeline, HIGH, washout="1w")


def test_a_study_can_score_patients_who_have_had_the_outcome():
    timeline = hospital_of(Patient([(0, 20)], labs=[(1, 2.0), (13, 2.0)]))
    assert rows_of(outcomes(timeline, HIGH, every="6h", at_risk_only=False)) == [(0, 6, 1), (0, 12, 1), (0, 18, 0)]
    assert "overstate" in task_of(timeline, HIGH, at_risk_only=False).describe(["x"]).warnings[0]


def test_bounds_are_strict_and_compared_in_their_own_unit():
    def lab(value, unit):
        return Patient([(0, 99)], events=[event(LAB, 50, value, unit=unit)])

    def found(timeline, outcome):
        return outcomes(timeline, outcome).outcome().tolist()

    timeline = hospital_of(lab(1.2, "mg/dL"), lab(1.3, "MG/DL"), lab(0.2, "mg/dL"))
    assert found(timeline, {"code": LAB, "above": 1.2}) == [0, 1, 0]
    assert found(timeline, {"code": LAB, "above": 1.2, "below": 0.5}) == [0, 1, 1]
    assert found(timeline, {"code": LAB, "above": 1, "below": 1.25}) == [1, 0, 0]
    mixed = hospital_of(lab(1.6, "mg/dL"), lab(90, "µmol/L"), lab(150, "umol/L"))
    with pytest.raises(StudyError, match="several units"):
        found(mixed, HIGH)
    assert found(mixed, [HIGH | {"unit": "mg/dL"}, {"code": LAB, "above": 133, "unit": "umol/L"}]) == [1, 0, 1]
    assert "never count" in outcomes(mixed, HIGH | {"unit": "mg/dL"}).warnings[0]


@pytest.mark.parametrize(
    ("bound", "expected"),
    [
        ({"below": 40}, ["<40", "< 30", "39"]),
        ({"above": 40}, [">40", ">60"]),
        ({"above": 35}, [">40", "≥40", ">60", "39", "40"]),
        ({"above": 20, "below": 70}, ["39", "40"]),
    ],
)
def test_a_censored_result_counts_only_if_its_true_value_must_meet_the_bound(bound, expected, tmp_path):
    cells = ["<40", "<=40", "< 30", "<50", ">40", "≥40", ">60", "39", "40"]
    write_files(
        tmp_path,
        events="subject_id,time,code,numeric_value\n"
        + "".join(f"{n},2020-01-03 08:00,glucose,{cell}\n" for n, cell in enumerate(cells)),
        stays="subject_id,stay_id,start,end\n"
        + "".join(f"{n},{n},2020-01-01 08:00,2020-01-05 08:00\n" for n in range(len(cells))),
    )
    rows = rows_of(outcomes(read(tmp_path), {"code": "glucose", **bound}))
    assert [cells[subject] for subject, _, outcome in rows if outcome] == expected


def test_a_code_may_be_written_as_the_data_writes_it():
    codes = ["LAB//50912//mg/dL", "LAB//509121//mg/dL", "ICD10CM/I50.9", "ICD10CM/I51.0"]
    timeline = hospital_of(*(Patient([(0, 99)], events=[event(code, 50)]) for code in codes))
    for written in ("LAB/50912", "lab//50912//mg/dl", 50912):
        assert outcomes(timeline, {"code": written}).outcome().tolist() == [1, 0, 0, 0]
    for written in ("I509", "ICD-10-CM:I50", "DIAGNOSIS//ICD//10//I509"):
        assert outcomes(timeline, {"code": written}).outcome().tolist() == [0, 0, 1, 0]
    with pytest.raises(StudyError, match=r"(?s)no event has the code 'ICD10CM/I52\.0'.*I51\.0"):
        outcomes(timeline, {"code": "ICD10CM/I52.0"})


def test_a_billing_code_belongs_to_its_whole_stay_whatever_its_time():
    billed = [diagnosis("ICD10CM/A41.9", 0, stay="s0")]
    readmitted = Patient([(0, 50), (100, 900)], events=[diagnosis("ICD10CM/A41.9", 900, stay="s1")])
    timeline = hospital_of(Patient([(0, 99)], events=billed), readmitted, LATER)
    cohort = outcomes(timeline, {"code": "A41"})
    assert rows_of(cohort) == [(0, 24, 1), (1, 24, 0), (1, 124, 1)]
    assert "billing code" in cohort.warnings[0]
    assert rows_of(outcomes(timeline, {"code": "A41"}, at="discharge", within="7d")) == [(1, 50, 1)]
    with pytest.raises(StudyError, match="billing code"):
        outcomes(timeline, {"code": "A41"}, within="48h")


def test_readmission_passes_over_deaths_transfers_and_emergency_visits():
    timeline = hospital_of(
        Patient([(0, 50)], death=50),
        Patient([(0, 50), (40, 60)]),
        Patient([(0, 50), (50.5, 60)]),
        Patient([(0, 50), (70, 75, "emergency")]),
        Patient([(0, 50), (70, None)]),
        Patient([(0, None), (900, 950)]),
        Patient([(0, 50)], death=90),
        LATER,
    )
    cohort = outcomes(timeline, "readmission")
    assert rows_of(cohort) == [(1, 60, 0), (2, 60, 0), (3, 50, 0), (4, 50, 1), (5, 950, 0), (6, 50, 0)]
    assert exclusions_of(cohort) == {
        "the stay is open, and has not reached that time": 2,
        AFTER_DEATH: 1,
        "the stay ended in a transfer to another stay": 2,
    }


def test_stays_with_only_dates_are_counted_in_days():
    week, eight_days = (0, 168 + A_DAY), (0, 192 + A_DAY)
    timeline = hospital_of(Patient([week, (192, 300)]), Patient([eight_days, (192, 300)]), LATER)
    next_day, not_again = (0, 192, 1), [(0, 300, 0), (1, 300, 0)]
    assert [(one, round(at), y) for one, at, y in rows_of(outcomes(timeline, "readmission"))] == [next_day, *not_again]
    assert rows_of(outcomes(timeline, "long_stay"))[::2] == [(0, 24, 0), (1, 24, 1)]
    assert not {168, 180} & set(in_hours(outcomes(timeline, "long_stay", every="12h").moments))


def test_a_window_that_outlasts_the_data_is_left_out_whatever_its_outcome():
    early, late = Patient([(0, 24)]), Patient([(900, 924), (950, 1000)])
    assert rows_of(outcomes(hospital_of(early, late), "readmission")) == [(0, 24, 0)]
    assert rows_of(outcomes(hospital_of(early, late), "readmission", data_ends=date(2020, 3, 10))) == [
        (0, 24, 0),
        (1, 924, 1),
    ]


@pytest.mark.parametrize(
    ("last_days", "kept"),
    [(["01-20", "06-30", "01-10", "12-31"], [1, 2]), (["01-05", "01-05", "01-10", "12-05"], [0, 1, 2])],
)
def test_follow_up_ends_with_the_observation_period_unless_that_follows_the_records(tmp_path, last_days, kept):
    write_files(
        tmp_path,
        person="person_id,year_of_birth\n0,1950\n1,1950\n2,1950\n3,1950",
        visit_occurrence="person_id,visit_occurrence_id,visit_concept_id,visit_start_date,visit_end_date\n"
        + "".join(f"{n},{n + 1},9201,2020-{month:02}-01,2020-{month:02}-05\n" for n, month in enumerate([1, 1, 1, 12])),
        death="person_id,death_date\n2,2020-01-10",
        observation_period="person_id,observation_period_start_date,observation_period_end_date\n"
        + "1,2019-01-01,2020-01-05\n"
        + "".join(f"{n},{'2020-01-06' if n == 1 else '2019-01-01'},2020-{day}\n" for n, day in enumerate(last_days)),
    )
    timeline = read(tmp_path, "omop")
    assert [subject for subject, *_ in rows_of(outcomes(timeline, "readmission"))] == kept
    assert outcomes(timeline, "death").moments.height == 4
    with_none = replace(timeline, observed=timeline.observed.filter(pl.col("subject_id") != "0"))
    assert outcomes(with_none, "readmission").moments.height == 3


def test_follow_up_ends_where_a_table_of_subjects_says(tmp_path):
    write_files(
        tmp_path,
        subjects="subject_id,follow_up_end\n0,2020-02-03\n1,2020-02-04\n2,\n3,",
        stays="subject_id,stay_id,start,end\n"
        + "".join(f"{n},{n},2020-{month:02}-01,2020-{month:02}-05\n" for n, month in enumerate([1, 1, 1, 12])),
    )
    assert [subject for subject, *_ in rows_of(outcomes(read(tmp_path), "readmission"))] == [1, 2]


def test_one_stray_date_does_not_extend_the_data():
    timeline = hospital_of(*[Patient([(0, 24), (2000, 2024)])] * 60, Patient([(0, 24)], labs=[(90_000, 1.0)]))
    assert set(in_hours(outcomes(timeline, "readmission").moments)) == {24}
    assert "in March 2020" in timeline.ledger.assumptions[-1]


def test_an_open_stay_has_no_outcome_until_its_window_is_over():
    timeline = hospital_of(
        Patient([(0, None)], labs=[(30, 2.0), (200, 1.0)]),
        Patient([(0, 99)]),
        Patient([(150, 180)]),
        Patient([(0, 200)]),
    )
    assert rows_of(outcomes(timeline, HIGH)) == [(1, 24, 0), (2, 174, 0), (3, 24, 0)]
    assert rows_of(outcomes(timeline, "long_stay")) == [(0, 24, 1), (1, 24, 0), (3, 24, 1)]
    assert rows_of(outcomes(timeline, "long_stay", within="3d")) == [(0, 24, 1), (1, 24, 1), (3, 24, 1)]


def test_a_death_with_only_a_date():
    day = (48, 48 + A_DAY)
    timeline = hospital_of(
        Patient([(0, 60)], death=day), Patient([(0, day[1])], death=day), Patient([(0, 40)], death=day)
    )
    assert rows_of(outcomes(timeline, "death", at=["24h", "50h"])) == [(0, 24, 1), (0, 50, 1), (1, 24, 1), (2, 24, 0)]


def test_a_death_with_only_a_month_follows_the_last_stay_in_it():
    timeline = hospital_of(Patient([(0, 50), (100, 150)], death=(0, 720 + A_DAY)), Patient([(0, 60)], death=60))
    assert rows_of(outcomes(timeline, "death")) == [(0, 24, 0), (1, 24, 1)]


def test_a_fatal_stay_needs_no_discharge(tmp_path):
    write_files(
        tmp_path,
        stays="""
            subject_id,stay_id,start,end,died,death_time
            0,a,2020-01-01 01:00,,1,
            1,b,2020-01-01 01:00,,1,2020-01-09 01:00
            2,c,2020-01-01 01:00,,0,
        """,
        events="subject_id,time,code\n" + "".join(f"{subject},2020-01-02 09:00,turned\n" for subject in range(3)),
    )
    assert rows_of(outcomes(read(tmp_path), "death", at=["24h", "48h"])) == [(0, 25, 1), (1, 25, 1), (1, 49, 1)]


def test_survival_after_discharge_is_unknown_where_only_hospital_deaths_are_recorded():
    patients = Patient([(0, 50)], death=50), Patient([(0, 50)]), Patient([(0, 50)], labs=[(2000, 1.0)])
    timeline = hospital_of(*patients, deaths="in_hospital")
    with pytest.raises(StudyError, match=r"(?s)until_discharge = true.*all_deaths_recorded = true"):
        outcomes(timeline, "death", within="30d")
    assert outcomes(timeline, "death", within="30d", all_deaths_recorded=True).outcome().tolist() == [1, 0, 0]
    all_seen_later = hospital_of(patients[0], patients[2], deaths="in_hospital")
    assert outcomes(all_seen_later, "death", within="30d").outcome().tolist() == [1, 0]
    assert outcomes(timeline, "death", within="30d", until_discharge=True).outcome().tolist() == [1, 0, 0]
    with pytest.raises(StudyError, match="records no deaths"):
        outcomes(hospital_of(*patients, deaths="none"), "death")


def test_an_icu_stay_can_be_followed_to_the_end_of_its_hospital_stay():
    timeline = hospital_of(Patient([(0, 99)], icu=[(10, 50)], death=99))
    assert rows_of(outcomes(timeline, "death", stay_types="icu")) == [(0, 34, 0)]
    cohort = outcomes(timeline, "death", stay_types="icu", within="hospital_stay")
    assert (rows_of(cohort), cohort.moments["stay_id"].item()) == ([(0, 34, 1)], "s0")


def test_a_split_by_date_waits_for_the_window_and_not_for_the_onset():
    timeline = hospital_of(Patient([(0, 24)]), Patient([(500, 524), (600, 624)]), Patient([(2000, 2024)]), LATER)
    task, split = {"kind": "outcome", "outcome": "readmission"}, {"held_out_after": date(2020, 2, 10)}
    assert rows_of(cohort_of(timeline, task, None, split=split)) == [(0, 24, 0), (2, 2024, 0)]


def test_later_stays_do_not_make_a_readmission_study_look_like_a_leak():
    """Those who are not readmitted come back months later, and so have by far the longer histories."""
    returns = [(100 + 24 * n, 200 if n % 2 else 4000) for n in range(120)]
    timeline = hospital_of(*(Patient([(at, at + 50), (at + wait, at + wait + 50)]) for at, wait in returns), LATER)
    task, context = task_and_context(timeline, {"kind": "outcome", "outcome": "readmission"})
    assert LeakCheck(context.study, task, timeline, task.build_cohort(context)).run().is_empty()


def test_new_data_is_scored_at_the_moments_that_it_has_reached():
    timeline = hospital_of(
        Patient([(0, None)], labs=[(20, 1.0)]), Patient([(0, 30)], death=30), Patient([(20, None)]), Patient([(0, 10)])
    )
    task = task_of(timeline, "death", at=["24h", "48h"])
    moments = task.serving_moments(timeline, latest_only=False)
    assert list(zip(moments["subject_id"], in_hours(moments), strict=True)) == [("0", 24), ("1", 24)]
    given = task.with_stays_named(moments_at(-5, 10, 24, 31, subject="1"), timeline)
    assert task.exclusion_reasons(timeline, given).to_list() == [
        "the patient is in no inpatient stay",
        None,
        None,
        AFTER_DEATH,
    ]
    assert task.is_mistimed(timeline, given).to_list() == [True, True, False, True]
    assert task.live_moment(timeline.in_memory(pl.Series(["3"])), "3", hour(11), None) is None


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (
            {"outcome": "readmission"},
            "Readmission within 30 days of discharge, predicted at discharge from an inpatient",
        ),
        ({"outcome": "long_stay", "within": "3d"}, "A stay of more than 3 days, predicted 24 hours into an inpatient"),
        ({"outcome": HIGH, "every": "1h", "within": "2d"}, "LAB/50912 above 1.5 within 2 days, predicted every hour"),
        ({"outcome": "death", "stay_types": "icu", "gap": "1d"}, "Death during the ICU stay, after a gap of 1 day"),
    ],
)
def test_a_saved_task_states_its_outcome_and_timing(keys, words):
    task = task_of(hospital_of(LATER), **keys)
    loaded = OutcomeTask.model_validate_json(task.model_dump_json())
    assert loaded == task
    assert loaded.describe(["x"]).outcome.startswith(words)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"outcome": "mortality"}, "is no outcome"),
        ({"outcome": {"code": LAB, "over": 1}}, "unknown key 'over'"),
        ({"outcome": "death", "at": "24h", "every": "6h"}, "Keep one"),
        ({"outcome": "death", "at": "discharge", "within": "stay"}, "Nothing of a stay is left"),
        ({"outcome": "long_stay", "at": "7d"}, "already lasted 7d"),
        ({"outcome": "death", "longer_than": "3d"}, "only for"),
    ],
)
def test_keys_that_cannot_be_meant_are_refused(keys, message):
    with pytest.raises(StudyError, match=message):
        task_of(None, **keys)


def test_a_validation_takes_the_keys_that_it_lacks_from_the_model():
    timeline = hospital_of(LATER)
    trained = task_of(timeline, HIGH, every="6h", within="48h")
    _, context = task_and_context(timeline, {"kind": "outcome", "outcome": {"code": "2160-0", "above": 1.5}})
    with pytest.warns(ForechartWarning, match="is validated on 2160-0"):
        adapted = OutcomeTask.settings_to_validate(context.study.task, trained, ["creatinine"])
    assert (adapted.every, adapted.within, adapted.label) == ("6h", "48h", "creatinine")
    assert adapted.events[0].code == ("2160-0",)
