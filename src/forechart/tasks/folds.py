"""Cross-validation: dealing a cohort into folds, and the splits that each fold is trained and tested on."""

from dataclasses import replace

import polars as pl

from forechart.errors import StudyError
from forechart.study import Study
from forechart.tasks.draws import deal_folds, move_from_train
from forechart.tasks.splits import persons_of
from forechart.timeline import Cohort


def with_folds(cohort: Cohort, subjects: pl.DataFrame, study: Study) -> Cohort:
    """Give each subject of the training split a `fold`, and draw the tuning split of the final models.

    A validation cohort keeps its split, and is in no fold. `subjects` are the timeline's.
    """
    folds = study.split.folds
    assert folds
    strata = _strata(cohort, subjects).filter(split="train")
    if (groups := strata["group"].n_unique()) < folds:
        raise StudyError(f"The cohort has {groups} patients or matched sets for {folds} folds.", "Use fewer folds.")
    sizes = cohort.moments.group_by("subject_id").len("moments")
    dealt = deal_folds(strata.join(sizes, on="subject_id", how="left"), folds, study.seed).select("subject_id", "fold")
    cohort = replace(cohort, subjects=cohort.subjects.join(dealt, on="subject_id", how="left", maintain_order="left"))
    return _resplit(cohort, move_from_train(strata, "tuning", study.split.tuning, study.seed))


def fold_cohort(cohort: Cohort, fold: int, subjects: pl.DataFrame, study: Study) -> Cohort:
    """Return the cohort with one fold held out, and a tuning split drawn from the others."""
    cohort = cohort.split("train", "tuning")
    split = pl.when(pl.col("fold") == fold).then(pl.lit("held_out")).otherwise(pl.lit("train"))
    strata = _strata(cohort, subjects).with_columns(split=split)
    cohort = replace(cohort, subjects=cohort.subjects.drop("fold"))
    return _resplit(cohort, move_from_train(strata, "tuning", study.split.tuning, study.seed))


def _strata(cohort: Cohort, subjects: pl.DataFrame) -> pl.DataFrame:
    """Return the cohort's subjects with their positive `labels`, and their matched set or person as `group`."""
    rows, labels = (cohort.outcomes > 0).nonzero()
    positives = pl.DataFrame({"subject_id": cohort.moments["subject_id"][rows], "labels": labels})
    members = cohort.subjects
    is_matched = "matched_set" in members.columns
    group = members["matched_set"].cast(pl.String) if is_matched else persons_of(members, subjects)
    labels_by_subject = positives.unique().group_by("subject_id").agg("labels")
    return members.with_columns(group=group).join(labels_by_subject, on="subject_id", how="left")


def _resplit(cohort: Cohort, assigned: pl.DataFrame) -> Cohort:
    splits = assigned.select("subject_id", "split")
    subjects, moments = (table.update(splits, on="subject_id") for table in (cohort.subjects, cohort.moments))
    return replace(cohort, subjects=subjects, moments=moments)
