"""Splitting by subject: by a seeded draw, by date, by site, or as a file says."""

from dataclasses import replace
from datetime import date, datetime, time
from pathlib import Path

import polars as pl

from forechart.errors import InputError, StudyError
from forechart.study.section import suggestion
from forechart.tasks.context import CohortContext
from forechart.tasks.draws import move_from_train
from forechart.tasks.flow import Flow, among
from forechart.tasks.split_files import read_splits, split_files
from forechart.timeline import Cohort, Timeline

_NO_LABELS = pl.lit([], pl.List(pl.String))
_IS_HELD_OUT = pl.col("split") == "held_out"
_MAX_SITES_NAMED = 20  # a column with more values than this may hold something else, such as addresses


def assign_splits(
    members: pl.DataFrame,
    context: CohortContext,
    flow: Flow,
    positives: pl.DataFrame | None = None,
    *,
    are_labels: bool = True,
    undated_like: pl.DataFrame | None = None,
) -> pl.DataFrame:
    """Add `split` to rows of subjects, stays or moments, and leave out those in none.

    Subjects that share a `person_id` get one split. For a cross-validation, everyone is in the training split until
    the finished cohort is dealt into folds. A split by date needs each row's first `prediction_time`, and the time by
    which its outcome is settled either way, in `outcome_known_at`. Rows that have no date of their own, such as
    candidates for matching, are drawn in the proportions of `undated_like`, which has been split already.

    `positives` has a `subject_id` and a `label` for each positive outcome. Any draw is stratified by them. Unless
    they `are_labels` already, training will choose the labels from them, so they stratify only the tuning split.
    """
    settings, seed, subjects = context.study.split, context.study.seed, context.timeline.subjects
    if context.left_out is not None:
        left_out = with_same_persons(context.left_out, subjects.select("subject_id", "person_id"))
        unseen = flow.exclude(members, among("subject_id", left_out), "the model was trained or tuned on them")
        if unseen.is_empty() and not members.is_empty():
            raise StudyError(
                "Going by their ids, the model was trained or tuned on all of this cohort, so nobody is left.",
                "If these are other patients with the same ids, add --new-subjects. A cross-validation's final models "
                "have seen all its patients, and its pooled figures are their test.",
            )
        members = unseen
    if context.single_split or settings.folds or members.is_empty():
        return members.with_columns(split=pl.lit(context.single_split or "train"))
    if files := split_files(context.study):
        splits, key = _splits_from_files(files, members, _strata(members, positives, subjects), context)
        assigned = members.join(splits, on=key, how="left", maintain_order="left")
        return flow.exclude(assigned, pl.col("split").is_null(), "in no split")

    if settings.held_out_after and undated_like is None:
        assigned = _split_by_date(members, subjects, settings.held_out_after, flow)
    elif settings.held_out_sites:
        assigned = _split_by_site(members, subjects, settings.held_out_sites, flow)
    else:
        fraction = settings.held_out
        if settings.held_out_after and undated_like is not None:
            fraction = undated_like.select(_IS_HELD_OUT.mean().fill_null(0)).item()
        strata = _strata(members, positives if are_labels else None, subjects).with_columns(split=pl.lit("train"))
        assigned = _with_splits(members, move_from_train(strata, "held_out", fraction, seed))
    strata = _strata(assigned, positives, subjects).join(assigned["subject_id", "split"].unique(), on="subject_id")
    return _with_splits(assigned.drop("split"), move_from_train(strata, "tuning", settings.tuning, seed))


def with_same_persons(ids: pl.Series, subjects: pl.DataFrame) -> pl.Series:
    """Return some ids, and those of the `subjects` who share a `person_id` with any of them."""
    same_persons = subjects.join(subjects.filter(among("subject_id", ids)), on="person_id", how="semi")
    return pl.concat([ids, same_persons["subject_id"]])


def persons_of(members: pl.DataFrame, subjects: pl.DataFrame) -> pl.Series:
    """Return each row's `person_id`, or its `subject_id` where it has none."""
    ids = members.select("subject_id").join(subjects, on="subject_id", how="left", maintain_order="left")
    return ids["person_id"].fill_null(ids["subject_id"])


def grouped_by_person(cohort: Cohort, timeline: Timeline) -> Cohort:
    """Put one person's subjects in one `group`, which inner folds keep whole. A task's own wider groups are kept."""
    moments = cohort.moments
    if not timeline.has_shared_persons or not moments["group"].equals(moments["subject_id"]):
        return cohort
    return replace(cohort, moments=moments.with_columns(group=persons_of(moments, timeline.subjects)))


def _with_splits(members: pl.DataFrame, subjects: pl.DataFrame) -> pl.DataFrame:
    return members.join(subjects.select("subject_id", "split"), on="subject_id", maintain_order="left")


def _strata(members: pl.DataFrame, positives: pl.DataFrame | None, subjects: pl.DataFrame) -> pl.DataFrame:
    """Return each subject once, with their person as `group`, and the `labels` for which they are positive."""
    distinct = members.select("subject_id").unique()
    distinct = distinct.with_columns(group=persons_of(distinct, subjects))
    if positives is None:
        return distinct.with_columns(labels=_NO_LABELS)
    return distinct.join(
        positives.group_by("subject_id").agg(labels=pl.col("label").unique()), on="subject_id", how="left"
    )


def _held_out_if(condition: pl.Expr) -> pl.Expr:
    return pl.when(condition).then(pl.lit("held_out")).otherwise(pl.lit("train"))


def _split_by_date(members: pl.DataFrame, subjects: pl.DataFrame, day: date, flow: Flow) -> pl.DataFrame:
    """Hold out the persons whose first moment is on or after the day. Of the others, keep what was settled before it.

    Holding out everyone who comes back would leave training with those who did not, which only the future can tell.
    """
    if "outcome_known_at" not in members.columns:
        raise StudyError("This task cannot be split by date.", "Remove `held_out_after` under [split].")
    start = datetime.combine(day, time.min)
    first_moment = pl.col("prediction_time").min().over("person")
    assigned = members.with_columns(person=persons_of(members, subjects))
    assigned = assigned.with_columns(split=_held_out_if(first_moment >= start)).drop("person")
    is_later = pl.col("prediction_time") >= start
    assigned = flow.exclude(assigned, ~_IS_HELD_OUT & is_later, "after the split's date, of a patient seen before it")
    is_unsettled = (pl.col("outcome_known_at") >= start).fill_null(True)
    assigned = flow.exclude(assigned, ~_IS_HELD_OUT & is_unsettled, "the outcome was not yet known at the split's date")
    if assigned["split"].n_unique() < 2:
        lacking = "train on" if "held_out" in assigned["split"] or assigned.is_empty() else "hold out"
        raise StudyError(
            f"`held_out_after = {day}` under [split] leaves no patient to {lacking} ({flow}).",
            "Choose a date within the data. `forechart check` gives each table's first and last time.",
        )
    return assigned


def _split_by_site(members: pl.DataFrame, subjects: pl.DataFrame, sites: tuple[str, ...], flow: Flow) -> pl.DataFrame:
    """Hold out the subjects of these sites. Leave out those who may be of one, or who are the same person as one."""
    site = pl.col("site").str.strip_chars().str.to_lowercase()
    wanted = [name.strip().lower() for name in sites]
    _require_sites(wanted, subjects.select(site.drop_nulls().unique().sort())["site"].to_list())
    at_sites = subjects.filter(site.is_in(wanted))["subject_id"]
    has_no_site = ~among("subject_id", subjects.drop_nulls("site")["subject_id"])
    assigned = flow.exclude(members, has_no_site, "no site is recorded")
    assigned = assigned.with_columns(split=_held_out_if(among("subject_id", at_sites)))
    is_same_person = among("subject_id", with_same_persons(at_sites, subjects))
    assigned = flow.exclude(assigned, ~_IS_HELD_OUT & is_same_person, "the same person is at a held-out site")
    if assigned["split"].n_unique() < 2:
        lacking = "train on" if "held_out" in assigned["split"] or assigned.is_empty() else "hold out"
        raise StudyError(f"`held_out_sites` under [split] leaves no patient to {lacking} ({flow}).", "Choose others.")
    return assigned


def _require_sites(wanted: list[str], known: list[str]) -> None:
    if not known:
        raise StudyError(
            "`held_out_sites` under [split] needs each subject's site, and the data gives none.",
            'Map it under [[data.subjects]], as in columns = { site = "HOSPITAL" }.',
        )
    if unknown := [name for name in wanted if name not in known]:
        hint = suggestion(unknown[0], known) if len(known) <= _MAX_SITES_NAMED else "Write it as the data does."
        raise StudyError(f"split.held_out_sites: no subject is at the site '{unknown[0]}'.", hint)


def _splits_from_files(
    files: list[Path], members: pl.DataFrame, strata: pl.DataFrame, context: CohortContext
) -> tuple[pl.DataFrame, list[str]]:
    """Return the members' splits and the columns to join them on. If the files give no tuning split, draw one."""
    study = context.study
    listed, key = read_splits(files, context.timeline.stays, study.split, context.conventions)
    subjects = listed.select("subject_id", "split").unique()
    if repeated := subjects.height - subjects["subject_id"].n_unique():
        raise InputError(
            f"{files[0]} puts {repeated} subjects in more than one split.",
            "Keep all of a subject's stays in one split.",
        )
    subjects = subjects.join(strata, on="subject_id")
    if repeated := subjects.n_unique(["group", "split"]) - subjects["group"].n_unique():
        raise InputError(
            f"{files[0]} puts {repeated} persons in more than one split.",
            "Keep all subjects with one person_id in one split.",
        )
    if not (subjects["split"] == "tuning").any():
        subjects = move_from_train(subjects, "tuning", study.split.tuning, study.seed)
    key = [name for name in key if name in members.columns]
    return listed.select(key).unique().join(subjects.select("subject_id", "split"), on="subject_id"), key
