from dataclasses import replace
from datetime import date

import polars as pl
import pytest

from forechart.errors import StudyError
from forechart.tasks.at_risk import AFTER_DEATH, AFTER_ONSET, AFTER_STAY
from patients import Patient, cohort_of, exclusions_of, hospital_of, in_hours, rows_of, task_and_context
from support import diagnosis, hour, moments_at

LENGTHS = (30, 40, 60, 100, 200)
WARD = [Patient([(0, hours)]) for hours in LENGTHS]


def labels(folder, rows, **keys):
    """Write rows of (subject, stay, hour, outcome, onset, label), of which the last two may be left out."""
    names = ("subject_id", "stay_id", "prediction_time", "boolean_value", "onset_time", "label")
    table = pl.DataFrame([dict(zip(names, row, strict=False)) for row in rows])
    times = [pl.Series(name, map(hour, table[name]), pl.Datetime) for name in names[2::2] if name in table]
    table.with_columns(times).write_parquet(folder / "labels.parquet")
    return {"kind": "labels", "path": str(folder / "labels.parquet"), **keys}


def test_moments_after_the_named_stay_are_left_out_unless_the_window_outlasts_it(tmp_path):
    timeline, rows = hospital_of(*WARD), [(subject, "s0", 48, subject > 3) for subject in range(5)]
    cohort = cohort_of(timeline, labels(tmp_path, rows))
    assert exclusions_of(cohort) == {AFTER_STAY: 2}
    assert "within" in cohort.warnings[0]
    assert cohort_of(timeline, labels(tmp_path, rows, within="30d")).moments.height == 5
    unnamed = [(subject, None, 40, True) for subject in range(5)]
    assert exclusions_of(cohort_of(timeline, labels(tmp_path, unnamed))) == {}
    assert exclusions_of(cohort_of(timeline, labels(tmp_path, unnamed, within="stay"))) == {AFTER_STAY: 2}


def test_moments_that_name_no_stay_are_left_out_after_it_if_none_there_is_positive(tmp_path):
    timeline = hospital_of(*WARD * 3)
    rows = [(subject, None, 48, subject % 5 > 2) for subject in range(15)]
    cohort = cohort_of(timeline, labels(tmp_path, rows))
    assert (exclusions_of(cohort), len(cohort.warnings)) == ({AFTER_STAY: 6}, 1)
    assert exclusions_of(cohort_of(timeline, labels(tmp_path, [(0, None, 48, True), *rows[1:]]))) == {}


def test_a_table_that_is_scored_around_discharge_keeps_all_but_the_dead(tmp_path):
    timeline = hospital_of(*WARD, Patient([(0, 50)], death=50))
    for lags in ([0] * 6, [24] * 6, [-0.5, 0.5] * 3):
        rows = [(n, "s0", end + lag, True) for n, (end, lag) in enumerate(zip([*LENGTHS, 50], lags, strict=True))]
        assert exclusions_of(cohort_of(timeline, labels(tmp_path, rows))) == {AFTER_DEATH: 1}


def test_an_onset_ends_its_stay_for_its_own_label(tmp_path):
    timeline = hospital_of(WARD[-1])
    rows = [(0, "s0", 6, True, 12, "a"), (0, "s0", 12, True, 12, "a"), (0, "s0", 18, False, None, "a")]
    rows += [(0, "s0", 6, False, None, "b"), (0, "s0", 12, False, None, "b")]
    cohort = cohort_of(timeline, labels(tmp_path, rows))
    assert cohort.outcomes.toarray().tolist() == [[1, 0], [-1, 0]]
    assert exclusions_of(cohort, "outcomes") == {AFTER_ONSET: 2}
    assert exclusions_of(cohort) == {"at risk of none of the labels": 1}
    task, context = task_and_context(timeline, labels(tmp_path, rows, at_risk_only=False))
    assert task.build_cohort(context).moments.height == 3
    assert "overstate" in task.describe(["a"]).warnings[0]


def test_a_column_called_onset_is_the_onset(tmp_path):
    task = labels(tmp_path, [(0, "s0", 6, True, 12), (0, "s0", 18, True, 12)])
    pl.read_parquet(task["path"]).rename({"onset_time": "Onset"}).write_parquet(task["path"])
    assert exclusions_of(cohort_of(hospital_of(WARD[-1]), task)) == {AFTER_ONSET: 1}


def test_an_outcome_that_recurs_keeps_the_moments_between_its_onsets(tmp_path):
    rows = [(0, "s0", 6, True, 8), (0, "s0", 12, False, None), (0, "s0", 18, True, 20), (0, "s0", 21, True, 20)]
    assert rows_of(cohort_of(hospital_of(WARD[-1]), labels(tmp_path, rows))) == [(0, 6, 1), (0, 12, 0), (0, 18, 1)]


def test_an_icu_stays_id_names_that_stay_and_an_unknown_id_is_reported(tmp_path):
    timeline = hospital_of(Patient([(0, 99)], icu=[(0, 30)]), Patient([(0, 99)], icu=[(0, 20)]))
    cohort = cohort_of(timeline, labels(tmp_path, [(0, "i0", 24, True), (1, "i0", 24, False)]))
    assert (cohort.moments["stay_id"].to_list(), exclusions_of(cohort)) == (["s0"], {AFTER_STAY: 1})
    assert "names no stay" in cohort_of(timeline, labels(tmp_path, [(0, "x", 24, True)])).warnings[0]


def test_a_split_by_date_waits_for_every_outcomes_window(tmp_path):
    timeline = hospital_of(Patient([(0, 30)]), Patient([(100, 300)]), Patient([(400, 500)]))
    split = {"held_out_after": date(2020, 1, 10)}  # hour 216

    def kept(rows, **keys):
        cohort = cohort_of(timeline, labels(tmp_path, rows, **keys), None, split=split)
        return in_hours(cohort.moments), bool(cohort.warnings)

    rows = [(0, None, 10, True), (1, None, 110, False), (2, None, 410, False)]
    assert kept(rows, within="1w") == kept(rows, within="stay") == ([10, 410], False)
    assert kept([(*rows[0], 150), (*rows[1], None), (*rows[2], None)]) == ([10, 410], False)
    dated_label = [(*row, 150 if row[3] else None, "a") for row in rows]
    for undated in (rows, [*dated_label, *((*row, None, "b") for row in rows)]):
        with pytest.raises(StudyError, match='within = "30d"'):
            kept(undated)
    task, context = task_and_context(timeline, labels(tmp_path, rows), None, split=split)
    assert task.build_cohort(replace(context, single_split="validation")).moments.height == 3  # nothing is trained


def test_a_stay_that_ended_in_death_is_still_coded_but_one_that_follows_it_is_not():
    codes = [diagnosis("ICD10CM/I10", 1, stay="s0"), diagnosis("ICD10CM/I10", 60, stay="s1")]
    timeline = hospital_of(Patient([(0, 50), (55, 70)], death=48, events=codes))
    task, context = task_and_context(timeline, {"kind": "stay_codes", "cutoffs": ["end"]})
    cohort = task.build_cohort(context)
    assert in_hours(cohort.moments) == [50]
    assert exclusions_of(cohort, "stays") == {"began after the patient's death": 1}
    assert task.exclusion_reasons(timeline, cohort.moments).to_list() == [None]


def test_new_data_is_not_scored_after_death(tmp_path):
    timeline = hospital_of(Patient([(0, 50)], labs=[(40, 1.0), (49, 1.0)], death=50))
    for task in (labels(tmp_path, [(0, "s0", 1, True)]), {"kind": "screening", "moment": "arrival"}):
        made, _ = task_and_context(timeline, task)
        reasons = made.exclusion_reasons(timeline, moments_at(49, 50, subject="0"))
        assert (reasons == AFTER_DEATH).fill_null(False).to_list() == [False, True]
    made, _ = task_and_context(timeline, labels(tmp_path, [(0, "s0", 1, True)]))
    assert in_hours(made.serving_moments(timeline, latest_only=True)) == [43]
