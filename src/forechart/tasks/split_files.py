"""Reading the splits that the user or the data gives."""

from pathlib import Path

import polars as pl

from forechart.errors import InputError
from forechart.reading import ColumnSpec, Conventions, read_rows
from forechart.study import Study
from forechart.study.tasks import SPLITS, Split

_SPLIT_ALIASES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["tuning", "tune", "dev", "val", "valid", "validation"], "tuning"),
    **dict.fromkeys(["held_out", "test", "testing", "holdout", "heldout"], "held_out"),
}
_CAML_FILES = {"train": "train", "dev": "tuning", "test": "held_out"}


def split_files(study: Study) -> list[Path]:
    """Return the files that give the splits, or none if the splits are to be drawn."""
    path = study.split.path
    if path is None:
        return [] if study.split.has_own_design else study.data.own_splits()
    if path.is_dir():
        return [path / f"{name}_50_hadm_ids.csv" for name in _CAML_FILES]
    return [path]


def read_splits(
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
