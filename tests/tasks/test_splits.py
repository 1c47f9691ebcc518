from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from forechart import StudyError, load_study
from forechart.reading import Conventions
from forechart.tasks.context import CohortContext
from forechart.tasks.flow import Flow
from forechart.tasks.folds import fold_cohort, with_folds
from forechart.tasks.splits import assign_splits
from forechart.timeline import Cohort
from support import timeline_of

DAY = datetime(2021, 1, 1)


def study_with(**split):
    return load_study({"data": {"format": "tables", "path": "."}, "split": split})


def split_of(members, subjects, **split):
    timeline, flow = timeline_of(subjects=subjects), Flow("all", "moments")
    assigned = assign_splits(members, CohortContext(study_with(**split), timeline, timeline, Conventions()), flow)
    return assigned, {step.step: step.excluded for step in flow.steps}


def dated(rows):
    """Each row is a subject, a day counted from the split's date, and the days until the outcome is settled."""
    rows = [(name, DAY + timedelta(day), DAY + timedelta(day + window)) for name, day, window in rows]
    return pl.DataFrame(rows, ["subject_id", "prediction_time", "outcome_known_at"], orient="row")


@given(st.lists(st.tuples(st.sampled_from("abcdef"), st.integers(-4, 3), st.integers(0, 3))))
def test_a_split_by_date_agrees_with_the_plain_rule(rows):
    rows += [("early", -9, 1), ("late", 9, 1)]
    person = {name: "ab" if name in "ab" else name for name, _, _ in rows}
    subjects = [{"subject_id": name, "person_id": person[name]} for name in person]
    assigned, excluded = split_of(dated(rows), subjects, held_out_after=DAY.date())

    seen_before = {person[name] for name, day, _ in rows if day < 0}
    held_out = [row for row in rows if person[row[0]] not in seen_before]
    development = [row for row in rows if row[1] + row[2] < 0]
    assert assigned.filter(split="held_out").drop("split").equals(dated(held_out))
    assert assigned.remove(split="held_out").drop("split").equals(dated(development))
    assert sum(excluded.values()) == len(rows) - len(held_out) - len(development)
    assert assigned.n_unique(["subject_id", "split"]) == assigned["subject_id"].n_unique()


@pytest.mark.parametrize(("day", "lacking"), [(date(1990, 1, 1), "train on"), (date(2090, 1, 1), "hold out")])
def test_a_date_outside_the_data_is_refused(day, lacking):
    with pytest.raises(StudyError, match=f"no patient to {lacking}"):
        split_of(dated([("a", 0, 1)]), [{"subject_id": "a"}], held_out_after=day)


def test_a_split_by_site_leaves_out_whoever_may_be_of_a_held_out_site():
    rows = [("a", "A", "South"), ("b", "A", "north"), ("c", "C", "north"), ("d", "D", None), ("e", "E", "73")]
    subjects = [dict(zip(["subject_id", "person_id", "site"], row, strict=True)) for row in rows]
    members = pl.DataFrame({"subject_id": list("abcde")})
    assigned, excluded = split_of(members, subjects, held_out_sites=["south", 73])
    assert assigned.rows() == [("a", "held_out"), ("c", "train"), ("e", "held_out")]
    assert excluded == {"no site is recorded": 1, "the same person is at a held-out site": 1}
    with pytest.raises(StudyError, match="Did you mean 'south'"):
        split_of(members, subjects, held_out_sites="sout")
    with pytest.raises(StudyError, match="the data gives none"):
        split_of(members, [{"subject_id": "a"}], held_out_sites="south")


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"folds": 5, "held_out_after": "2021-01-01"}, "Keep one"),
        ({"folds": 5, "held_out": 0.3}, "Keep one"),
        ({"path": "splits.csv", "held_out_sites": "south"}, "Keep one"),
        ({"held_out_after": 2021}, "a whole date"),
        ({"folds": 1}, "folds"),
    ],
)
def test_unclear_splits_are_refused(split, message):
    with pytest.raises(StudyError, match=message):
        study_with(**split)


@given(st.lists(st.tuples(st.integers(0, 40), st.booleans()), max_size=80), st.integers(2, 5), st.booleans())
def test_folds_keep_groups_whole_and_share_out_the_positives(rows, folds, is_matched):
    rows += [(group, False) for group in range(5)]
    groups, positive = map(list, zip(*rows, strict=True))
    people = pl.DataFrame({"subject_id": map(str, range(len(rows))), "person_id": map(str, groups)})
    members = people.select("subject_id", split=pl.lit("train"))
    subjects = members.with_columns(matched_set=pl.Series(groups)) if is_matched else members
    outcomes = sparse.csr_array(np.array(positive, np.int8)[:, None])
    study, people = study_with(folds=folds), people.with_columns(person_id="subject_id") if is_matched else people
    cohort = with_folds(Cohort(subjects, members, outcomes, ("y",), ("all",)), people, study)

    dealt = cohort.subjects.with_columns(group=pl.Series(groups), positive=pl.Series(positive))
    by_group = dealt.group_by("group", "fold", "split").agg(pl.col("positive").any())
    assert by_group.height == len(set(groups))
    counts = by_group.group_by("fold").agg(pl.col("positive").sum(), negative=(~pl.col("positive")).sum())
    assert counts.height == folds
    assert all(counts[name].max() - counts[name].min() <= 1 for name in ("positive", "negative"))
    sizes = dealt["fold"].value_counts()["count"]
    assert sizes.max() - sizes.min() <= dealt["group"].value_counts()["count"].max()
    for fold in range(1, folds + 1):
        own = fold_cohort(cohort, fold, people, study)
        assert (own.moments["split"] == "held_out").equals(dealt["fold"] == fold)
        assert own.moments.with_columns(group=pl.Series(groups)).n_unique(["group", "split"]) == len(set(groups))
