from datetime import timedelta

import polars as pl
import pytest

from forechart import InputError
from forechart.codes.benchmark import CODE_LISTS
from patients import cohort_of
from support import INSTANT, diagnosis, hour, note, stay, timeline_of, write_files


def billed(codes_by_subject):
    events = [
        diagnosis(code, 1, stay=f"s{subject}", subject=subject)
        for subject, codes in codes_by_subject.items()
        for code in codes
    ]
    return timeline_of(events, [stay(f"s{subject}", 0, 99, subject=subject) for subject in codes_by_subject])


@pytest.mark.parametrize(
    ("discharge", "summary", "expected"),
    [
        (100, 110, [hour(48), hour(100) - INSTANT, hour(100) - INSTANT, hour(110)]),
        (100, 30, [hour(30) - INSTANT] * 3 + [hour(100)]),
        (20, None, [hour(20) - INSTANT] * 3 + [hour(20)]),
    ],
    ids=["a late summary", "an early summary", "a short stay with none"],
)
def test_cutoffs(discharge, summary, expected):
    events = [
        diagnosis("ICD10CM/I10", 1, stay="a"),
        *([note("x", summary, "discharge summary", stay="a")] if summary else []),
    ]
    cohort = cohort_of(
        timeline_of(events, [stay("a", 0, discharge)]),
        {"kind": "stay_codes", "cutoffs": ["end", "5d", "before_summary", "48h"]},
    )
    assert cohort.cutoffs == ("48h", "5d", "before_summary", "end")
    assert cohort.moments["prediction_time"].to_list() == expected


def test_the_clock_can_start_at_the_first_note():
    timeline = timeline_of([diagnosis("ICD10CM/I10", 1, stay="a"), note("x", 7, stay="a")], [stay("a", 0, 99)])
    cohort = cohort_of(timeline, {"kind": "stay_codes", "cutoffs": ["2d"], "clock": "first_note"})
    assert cohort.moments["prediction_time"].item() == hour(7) + timedelta(days=2)


def test_with_an_icd_version_the_stays_of_the_other_are_excluded():
    cohort = cohort_of(
        billed({"1": ["ICD10CM/I10"], "2": ["ICD10CM/E11.9"], "3": ["ICD9CM/401.9"], "4": []}),
        {"kind": "stay_codes", "icd_version": 10},
    )
    assert cohort.subjects["subject_id"].to_list() == ["1", "2"]
    assert [(step.step, step.excluded) for step in cohort.flow[1:]] == [
        ("no ICD code", 1),
        ("not coded in ICD-10 alone", 1),
    ]


def test_the_top_codes_come_from_training_and_splits_from_camls_files(tmp_path):
    for name, ids in {"train": "s1\ns2\n", "dev": "s3\n", "test": "s4\ns5\ns6\ns404\n"}.items():
        (tmp_path / f"{name}_50_hadm_ids.csv").write_text(ids)
    timeline = billed({subject: ["ICD9CM/401.9" if subject < "3" else "ICD9CM/486"] for subject in "1234567"})
    cohort = cohort_of(timeline, {"kind": "stay_codes", "top_codes": 1}, None, split={"path": tmp_path})
    assert cohort.labels == ("ICD9CM/401.9",)
    assert cohort.subjects["split"].to_list() == ["train"] * 2 + ["tuning"] + ["held_out"] * 3
    assert cohort.flow[-1].step == "in no split"
    assert timeline.ledger.tables["splits"].kept == 6


def test_the_two_benchmark_lists_differ_in_two_codes():
    caml, mihst = map(set, CODE_LISTS.values())
    assert len(caml) == len(mihst) == 50
    assert (caml - mihst, mihst - caml) == (
        {"ICD9PCS/37.23", "ICD9CM/511.9"},
        {"ICD9CM/V45.82", "ICD9CM/V58.67"},
    )


def test_a_label_that_is_not_given_is_unknown_and_not_negative(tmp_path):
    write_files(
        tmp_path,
        labels="subject_id,prediction_time,label,boolean_value\n1,2020-01-02,a,yes\n1,2020-01-02,b,0\n2,2020-01-02,a,FALSE\n9,2020-01-02,a,1\n",
    )
    cohort = cohort_of(billed({"1": [], "2": []}), {"kind": "labels", "path": tmp_path / "labels.csv"})
    assert cohort.outcomes.toarray().tolist() == [[1, 0], [0, -1]]
    assert cohort.moments["prediction_time"].unique().to_list() == [hour(24)]  # the start of the day
    assert cohort.flow[-1].excluded == 1


def test_a_moment_with_both_outcomes_is_refused(tmp_path):
    write_files(tmp_path, labels="subject_id,prediction_time,boolean_value\n1,2020-01-02,1\n1,2020-01-02,0\n")
    with pytest.raises(InputError, match="both outcomes"):
        cohort_of(billed({"1": []}), {"kind": "labels", "path": tmp_path / "labels.csv"})


def test_seeded_splits_have_their_shares():
    timeline = billed({str(subject): ["ICD10CM/I10"] for subject in range(200)})
    first, again, other = (cohort_of(timeline, {"kind": "stay_codes"}, None, seed=seed).subjects for seed in (1, 1, 2))
    assert dict(first.group_by("split").agg(pl.len()).iter_rows()) == {
        "train": 136,
        "tuning": 24,
        "held_out": 40,
    }
    assert first.equals(again)
    assert not first.equals(other)
