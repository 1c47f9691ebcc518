"""The widths that `check` foretells, beside the intervals that evaluation gives."""

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from scipy.special import expit, ndtri

import forechart
from forechart.results.sample_size import count_positives
from forechart.timeline import Cohort

SUBJECTS = 400


def cohort_of(subjects, outcomes, **columns):
    moments = pl.DataFrame({"subject_id": subjects.astype(str), "split": "held_out", "cutoff": "all"})
    people = moments.select("subject_id", "split").unique(maintain_order=True).with_columns(**columns)
    labels = tuple("abc"[: outcomes.shape[1]])
    return Cohort(people, moments, sparse.csr_array(outcomes.astype(np.int8)), labels, ("all",))


@pytest.mark.parametrize(
    ("most_moments", "varies", "correlation", "labels"),
    [(1, False, 0, 1), (30, False, 0.8, 1), (30, False, 1, 1), (30, True, 0.8, 1), (5, False, 0.8, 3)],
    ids=["one moment each", "many moments", "identical scores", "outcome varies within subjects", "three labels"],
)
def test_the_width_is_that_of_the_bootstrap(most_moments, varies, correlation, labels):
    random = np.random.default_rng(0)
    subjects = np.repeat(np.arange(SUBJECTS), random.integers(1, most_moments + 1, SUBJECTS))
    shape = (len(subjects), labels)
    outcomes = (random.random((SUBJECTS, labels)) < 0.3)[subjects] & (random.random(shape) < (0.4 if varies else 1))
    noise = np.sqrt(correlation) * random.normal(size=(SUBJECTS, labels))[subjects]
    noise += np.sqrt(1 - correlation) * random.normal(size=shape)
    predictions = pl.DataFrame(
        {
            "subject_id": np.repeat(subjects, labels).astype(str),
            "prediction_time": pl.Series(np.repeat(np.arange(len(subjects)), labels) * 10**6 + 10**15).cast(
                pl.Datetime
            ),
            "label": np.tile(list("abc"[:labels]), len(subjects)),
            "score": expit(noise + np.sqrt(2) * ndtri(0.75) * outcomes).ravel(),
            "outcome": outcomes.ravel(),
        }
    )
    metric = "auroc" if labels == 1 else "micro_auroc"
    found = forechart.evaluate(predictions, resamples=300).filter(metric=metric, subgroup="all")
    expected = count_positives(cohort_of(subjects, outcomes))[0][f"{metric}_width"].item()
    assert expected == pytest.approx((found["high"] - found["low"]).item(), rel=0.2)
    if most_moments > 5 and not varies:  # as it would be if the moments were independent
        assert count_positives(cohort_of(np.arange(len(subjects)), outcomes))[0]["auroc_width"].item() < expected / 3


def test_unknown_outcomes_count_as_if_their_moments_were_left_out():
    random = np.random.default_rng(0)
    subjects, outcomes = np.repeat(np.arange(40), 4), random.integers(-1, 2, (160, 3))
    outcomes[:, 2] = 0
    together, by_label = count_positives(cohort_of(subjects, outcomes))
    known = outcomes[:, 0] >= 0
    alone = count_positives(cohort_of(subjects[known], outcomes[known, :1]))[1]
    assert by_label.row(0) == pytest.approx(alone.row(0))
    assert by_label["positive_subjects"].to_list() == [len(set(subjects[column > 0])) for column in outcomes.T]
    assert (by_label["auroc_width"][2], *together.select("fewest_per_label", "rare_labels").row(0)) == (None, 0, 1)


def test_folds_have_their_positives_and_only_the_pool_has_a_width():
    subjects = np.repeat(np.arange(12), 2)
    cohort = cohort_of(subjects, subjects[:, None] < 3, fold=pl.int_range(pl.len()) % 2 + 1)
    table = count_positives(cohort)[0]
    shown = table.select("split", "positive_moments", "positive_subjects", pl.col("auroc_width") > 0)
    assert shown.rows() == [("fold 1", 4, 2, None), ("fold 2", 2, 1, None), ("pooled", 6, 3, True)]
