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

_SPLIT_NAMED = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["tuning", "tune", "dev", "val", "valid", "validation"], "tuning"),
    **dict.fromkeys(["held_out", "test", "testing", "holdout", "heldout"], "held_out"),
}
_CAML_FILES = {"train": "train", "dev": "tuning", "test": "held_out"}


def split_files(study: Study) -> list[Path]:
    path = study.split.path
    if path is None:
        own = study.data.path / "metadata" / "subject_splits.parquet"
        return [own] if study.data.format == "meds" and own.is_file() else []
    return [path / f"{name}_50_hadm_ids.csv" for name in _CAML_FILES] if path.is_dir() else [path]


def assign_splits(members: pl.DataFrame, context: CohortContext, flow: Flow) -> pl.DataFrame:
    """Add `split` to rows of subjects, stays or moments, and leave out those in none."""
    if context.left_out is not None:
        members = flow.exclude(members, among("subject_id", context.left_out), "the model was trained or tuned on them")
    if context.single_split:
        return members.with_columns(split=pl.lit(context.single_split))
    study = context.study
    files = split_files(study)
    if not files:
        subjects = members.select("subject_id").unique().with_columns(split=pl.lit("train"))
        subjects = carve(subjects, "held_out", study.split.held_out, study.seed)
        given, key = carve(subjects, "tuning", study.split.tuning, study.seed), ["subject_id"]
    else:
        given, key = _read_splits(files, context.timeline.stays, study.split, context.conventions)
        subjects = given.select("subject_id", "split").unique()
        if repeated := subjects.height - subjects["subject_id"].n_unique():
            raise InputError(
                f"{files[0]} puts {repeated} subjects in more than one split.",
                "Keep all of a subject's stays in one split.",
            )
        subjects = subjects.join(members, on="subject_id", how="semi")
        if not (subjects["split"] == "tuning").any():
            subjects = carve(subjects, "tuning", study.split.tuning, study.seed)
        key = [name for name in key if name in members.columns]
        given = given.select(key).unique().join(subjects, on="subject_id")
    placed = members.join(given, on=key, how="left", maintain_order="left")
    return flow.exclude(placed, pl.col("split").is_null(), "in no split")


def carve(subjects: pl.DataFrame, split: str, share: float, seed: int) -> pl.DataFrame:
    """Move a share of the training subjects to another split."""
    train = subjects.filter(pl.col("split") == "train")["subject_id"]
    drawn = sorted(train, key=lambda subject: hashlib.sha256(f"{seed}/{split}/{subject}".encode()).digest())
    moved = pl.col("subject_id").is_in(drawn[: round(share * len(drawn))])
    return subjects.with_columns(split=pl.when(moved).then(pl.lit(split)).otherwise("split"))


def _read_splits(
    files: list[Path], stays: pl.DataFrame, settings: Split, conventions: Conventions
) -> tuple[pl.DataFrame, list[str]]:
    conventions.ledger.tables.pop("splits", None)  # cases and controls each read it
    given = _read_caml(files, conventions) if len(files) > 1 else _read_table(files[0], settings, conventions)
    if given["stay_id"].is_null().all():
        return given, ["subject_id"]
    key = ["stay_id"] if given["subject_id"].is_null().all() else ["subject_id", "stay_id"]
    joined = given.select(*key, "split").join(stays.select("subject_id", "stay_id"), on=key)
    unknown = given.join(stays, on=key, how="anti").height
    conventions.ledger.table("splits").count_dropped("names a stay that is not among the stays", unknown)
    return joined, ["subject_id", "stay_id"]


def _read_caml(files: list[Path], conventions: Conventions) -> pl.DataFrame:
    """One admission id a line, with no header."""
    parts = []
    for path, split in zip(files, _CAML_FILES.values(), strict=True):
        if not path.is_file():
            raise InputError(f"{path.parent} has no {path.name}.", "Put CAML's three split files there.")
        ids = path.read_text(encoding="utf-8-sig", errors="replace").split()
        conventions.ledger.table("splits").read += len(ids)
        parts.append(pl.DataFrame({"stay_id": ids}, {"stay_id": pl.String}).with_columns(split=pl.lit(split)))
    return pl.concat(parts).with_columns(subject_id=pl.lit(None, pl.String))


def _read_table(path: Path, settings: Split, conventions: Conventions) -> pl.DataFrame:
    wanted = ColumnSpec(["split"], ["subject_id", "stay_id"], settings.columns, {"stay_id": ["hadm_id", "_id"]})
    parts = [pl.DataFrame(schema=dict.fromkeys(["subject_id", "stay_id", "split"], pl.String))]
    for rows in read_rows(path, wanted, conventions, "splits"):
        if not rows.has("subject_id") and not rows.has("stay_id"):
            raise InputError(f"{path} has no column 'subject_id' or 'stay_id'.", "Add one of them.")
        written = rows.require("split", rows.text("split")).str.to_lowercase().str.replace_all("[ -]", "_")
        splits = written.replace_strict(_SPLIT_NAMED, default=None, return_dtype=pl.String)
        rows.column("split").refuse(splits.is_null(), "cells name no split", f"Use {', '.join(SPLITS)}.")
        parts.append(
            pl.DataFrame({"subject_id": rows.ids("subject_id"), "stay_id": rows.ids("stay_id"), "split": splits})
        )
    return pl.concat(parts)
