"""Splitting by subject: from the user's file, from the data's own splits, or by a seeded draw."""

import hashlib
from pathlib import Path

import polars as pl

from forechart.errors import InputError
from forechart.reading import ColumnSpec, Conventions, read_rows
from forechart.study import Study
from forechart.study.tasks import SPLITS, Split
from forechart.tasks.context import CohortContext
from forechart.tasks.flow import Flow, among

_SPLIT_ALIASES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["tuning", "tune", "dev", "val", "valid", "validation"], "tuning"),
    **dict.fromkeys(["held_out", "test", "testing", "holdout", "heldout"], "held_out"),
}
_MAX_STRATIFYING_LABELS = 50
_NO_LABELS = pl.lit([], pl.List(pl.String))
_CAML_FILES = {"train": "train", "dev": "tuning", "test": "held_out"}


def split_files(study: Study) -> list[Path]:
    """Return the files that give the splits, or none if the splits are to be drawn."""
    path = study.split.path
    if path is None:
        return study.data.own_splits()
    if path.is_dir():
        return [path / f"{name}_50_hadm_ids.csv" for name in _CAML_FILES]
    return [path]


def assign_splits(
    members: pl.DataFrame,
    context: CohortContext,
    flow: Flow,
    positives: pl.DataFrame | None = None,
    *,
    are_labels: bool = True,
) -> pl.DataFrame:
    """Add `split` to rows of subjects, stays or moments, and leave out those in none.

    Subjects that share a `person_id` get one split.

    `positives` has a `subject_id` and a `label` for each positive outcome. Any draw is stratified by them. Unless
    they `are_labels` already, training will choose the labels from them, so they stratify only the tuning split.
    """
    persons = context.timeline.subjects.select("subject_id", "person_id")
    if context.left_out is not None:
        left_out = with_same_persons(context.left_out, persons)
        members = flow.exclude(members, among("subject_id", left_out), "the model was trained or tuned on them")
    if context.single_split:
        return members.with_columns(split=pl.lit(context.single_split))
    strata = _strata(members, positives).join(persons, on="subject_id", how="left", maintain_order="left")
    strata = strata.with_columns(person_id=pl.coalesce("person_id", "subject_id"))
    if files := split_files(context.study):
        splits, key = _splits_from_files(files, members, strata, context)
    else:
        splits, key = _draw_splits(strata, context.study, are_labels), ["subject_id"]
    assigned = members.join(splits, on=key, how="left", maintain_order="left")
    return flow.exclude(assigned, pl.col("split").is_null(), "in no split")


def with_same_persons(ids: pl.Series, subjects: pl.DataFrame) -> pl.Series:
    """Return some ids, and those of the `subjects` who share a `person_id` with any of them."""
    same_persons = subjects.join(subjects.filter(among("subject_id", ids)), on="person_id", how="semi")
    return pl.concat([ids, same_persons["subject_id"]])


def _strata(members: pl.DataFrame, positives: pl.DataFrame | None) -> pl.DataFrame:
    """Return each subject once, with the `labels` for which they have a positive outcome."""
    subjects = members.select("subject_id").unique()
    if positives is None:
        return subjects.with_columns(labels=_NO_LABELS)
    return subjects.join(
        positives.group_by("subject_id").agg(labels=pl.col("label").unique()), on="subject_id", how="left"
    )


def _draw_splits(strata: pl.DataFrame, study: Study, stratify_held_out: bool) -> pl.DataFrame:
    """Draw the held-out subjects, then the tuning subjects from the rest."""
    subjects = strata.with_columns(split=pl.lit("train"))
    drawn_from = subjects if stratify_held_out else subjects.with_columns(labels=_NO_LABELS)
    subjects = _move_from_train(drawn_from, "held_out", study.split.held_out, study.seed).with_columns(strata["labels"])
    return _move_from_train(subjects, "tuning", study.split.tuning, study.seed).select("subject_id", "split")


def _splits_from_files(
    files: list[Path], members: pl.DataFrame, strata: pl.DataFrame, context: CohortContext
) -> tuple[pl.DataFrame, list[str]]:
    """Return the members' splits and the columns to join them on. If the files give no tuning split, draw one."""
    study = context.study
    listed, key = _read_splits(files, context.timeline.stays, study.split, context.conventions)
    subjects = listed.select("subject_id", "split").unique()
    if repeated := subjects.height - subjects["subject_id"].n_unique():
        raise InputError(
            f"{files[0]} puts {repeated} subjects in more than one split.",
            "Keep all of a subject's stays in one split.",
        )
    subjects = subjects.join(strata, on="subject_id")
    if repeated := subjects.n_unique(["person_id", "split"]) - subjects["person_id"].n_unique():
        raise InputError(
            f"{files[0]} puts {repeated} persons in more than one split.",
            "Keep all subjects with one person_id in one split.",
        )
    if not (subjects["split"] == "tuning").any():
        subjects = _move_from_train(subjects, "tuning", study.split.tuning, study.seed)
    key = [name for name in key if name in members.columns]
    return listed.select(key).unique().join(subjects.select("subject_id", "split"), on="subject_id"), key


def _move_from_train(subjects: pl.DataFrame, split: str, fraction: float, seed: int) -> pl.DataFrame:
    """Move a fraction of each stratum's training subjects to another split. A seeded hash of their ids picks them.

    A subject's stratum is their rarest of the commonest labels, as counted among those that it draws from.
    """
    train = subjects.filter(pl.col("split") == "train").explode("labels", empty_as_null=True)
    counts = train.drop_nulls("labels").group_by("labels").len().sort("len", "labels", descending=[True, False])
    ranks = counts.head(_MAX_STRATIFYING_LABELS).with_row_index("stratum", 1)
    ranked = train.join(ranks, on="labels", how="left").group_by("person_id").agg(pl.col("stratum").max().fill_null(0))
    moved: list[str] = []
    seen = 0
    for _, stratum in ranked.sort("stratum", descending=True).group_by("stratum", maintain_order=True):
        shuffled = sorted(
            stratum["person_id"], key=lambda person: hashlib.sha256(f"{seed}/{split}/{person}".encode()).digest()
        )
        seen += len(shuffled)
        moved += shuffled[: round(fraction * seen) - len(moved)]  # what rounding leaves over goes to the next stratum
    is_moved = pl.col("person_id").is_in(moved)
    return subjects.with_columns(split=pl.when(is_moved).then(pl.lit(split)).otherwise("split"))


def _read_splits(
    files: list[Path], stays: pl.DataFrame, settings: Split, conventions: Conventions
) -> tuple[pl.DataFrame, list[str]]:
    """Read the splits, and return them with their key columns. Splits by stay gain each stay's subject."""
    conventions.ledger.tables.pop("splits", None)  # cases and controls each read it
    listed = _read_caml(files, conventions) if len(files) > 1 else _read_table(files[0], settings, conventions)
    if listed["stay_id"].is_null().all():
        return listed, ["subject_id"]
    key = ["stay_id"] if listed["subject_id"].is_null().all() else ["subject_id", "stay_id"]
    joined = listed.select(*key, "split").join(stays.select("subject_id", "stay_id"), on=key)
    unknown = listed.join(stays, on=key, how="anti").height
    conventions.ledger.table("splits").count_dropped("names a stay that is not among the stays", unknown)
    return joined, ["subject_id", "stay_id"]


def _read_caml(files: list[Path], conventions: Conventions) -> pl.DataFrame:
    """Read CAML's three files, which have one admission id per line and no header."""
    parts = []
    for path, split in zip(files, _CAML_FILES.values(), strict=True):
        if not path.is_file():
            raise InputError(f"{path.parent} has no {path.name}.", "Put CAML's three split files there.")
        ids = path.read_text(encoding="utf-8-sig", errors="replace").split()
        conventions.ledger.table("splits").read += len(ids)
        parts.append(pl.DataFrame({"stay_id": ids}, {"stay_id": pl.String}).with_columns(split=pl.lit(split)))
    return pl.concat(parts).with_columns(subject_id=pl.lit(None, pl.String))


def _read_table(path: Path, settings: Split, conventions: Conventions) -> pl.DataFrame:
    """Read a table that gives a `split` for each subject or stay."""
    aliases = {"subject_id": ["patient_id"], "stay_id": ["hadm_id", "_id"]}
    spec = ColumnSpec(["split"], ["subject_id", "stay_id"], settings.columns, aliases)
    parts = [pl.DataFrame(schema=dict.fromkeys(["subject_id", "stay_id", "split"], pl.String))]
    for rows in read_rows(path, spec, conventions, "splits"):
        if not rows.has("subject_id") and not rows.has("stay_id"):
            raise InputError(f"{path} has no column 'subject_id' or 'stay_id'.", "Add one of them.")
        written = rows.require("split", rows.text("split")).str.to_lowercase().str.replace_all("[ -]", "_")
        splits = written.replace_strict(_SPLIT_ALIASES, default=None, return_dtype=pl.String)
        rows.column("split").refuse(splits.is_null(), "cells name no split", f"Use {', '.join(SPLITS)}.")
        parts.append(
            pl.DataFrame({"subject_id": rows.ids("subject_id"), "stay_id": rows.ids("stay_id"), "split": splits})
        )
    return pl.concat(parts)
