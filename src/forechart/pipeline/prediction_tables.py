"""Reading predictions to evaluate: a year of nightly files, several runs, or other tools' tables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TypeAlias

import polars as pl

from forechart.errors import InputError
from forechart.models.card import CARD_FILE, ModelCard, read_card
from forechart.pipeline.finished import Run
from forechart.pipeline.folder import read_manifest
from forechart.pipeline.worklist import LEFT_OUT
from forechart.reading import ColumnSpec, Conventions, Rows, read_rows
from forechart.reading.files import table_files
from forechart.reading.rows import FILE, ROW
from forechart.results.left_out import IS_DEVELOPMENT
from forechart.results.subgroups import subgroup_column
from forechart.study.frames import Frame, as_polars

_Input: TypeAlias = "Frame | str | PathLike[str] | Run"
PredictionsLike: TypeAlias = "_Input | Sequence[_Input] | Mapping[str, _Input | Sequence[_Input]]"

SUBJECT_ALIASES = ["patient_id"]
_ALIASES = {
    "subject_id": SUBJECT_ALIASES,
    "score": ["predicted_boolean_probability", "probability"],
    "outcome": ["boolean_value"],
    "flag": ["predicted_boolean_value"],
}
DEFAULTS = {"model": "model", "split": "all", "cutoff": "all", "label": "outcome"}
_TEST_SPLITS = ("held_out", "test", "validation")
_RUN_FILE = "predictions.parquet"


@dataclass(frozen=True)
class Source:
    """Tables of predictions that were given together."""

    name: str | None  # sets its models apart from those of other sources
    tables: list[Path] | pl.DataFrame
    path: Path | None = None  # as it was given
    is_run: bool = False
    cards: Sequence[ModelCard] = ()  # of a run's models
    is_synthetic: bool = False

    def describe(self, number: int) -> str:
        return "a frame" if isinstance(self.tables, pl.DataFrame) else str(self.tables[number])


def find_sources(predictions: PredictionsLike, other_files: Sequence[Path]) -> list[Source]:
    """List what the user gave, in order. A folder stands for the tables in it, less the `other_files`."""
    named = predictions.items() if isinstance(predictions, Mapping) else [(None, predictions)]
    sources = [
        _source(name, table, other_files)
        for name, tables in named
        for table in (tables if isinstance(tables, list | tuple) else [tables])
    ]
    if not sources:
        raise InputError("No predictions were given.", "Name their files, or a folder of them.")
    return sources


def _source(name: str | None, table: _Input, other_files: Sequence[Path]) -> Source:
    if isinstance(table, Run):
        table = table.path
    if not isinstance(table, str | PathLike):
        return Source(name, as_polars(table))
    path = Path(table)
    run = path.parent if path.name == _RUN_FILE else path
    if (manifest := read_manifest(run)) and (run / _RUN_FILE).is_file():
        cards = [read_card(card.parent) for card in sorted(run.glob(f"models/*/{CARD_FILE}"))]
        return Source(name, [run / _RUN_FILE], path, True, cards, bool(manifest.get("synthetic")))
    if not path.is_dir():
        return Source(name, [path], path)
    others = {file.resolve() for file in other_files}
    if files := [file for file in _files_under(path) if file.resolve() not in others]:
        return Source(name, files, path)
    raise InputError(f"{path} holds no table of predictions.", "Give a run's folder, or one of CSV or Parquet files.")


def _files_under(folder: Path) -> Iterator[Path]:
    """Yield a folder's tables and those of its subfolders, but nothing of a run or an evaluation."""
    if read_manifest(folder) is None:
        yield from table_files(folder)
        for path in sorted(folder.iterdir()):
            if path.is_dir() and not path.name.startswith("."):
                yield from _files_under(path)


def read_predictions(
    sources: Sequence[Source],
    conventions: Conventions,
    by: str | None,
    subgroups: Sequence[str],
    *,
    with_outcomes: bool,
    with_flags: bool,
) -> pl.DataFrame:
    """Read all sources into one table, with each row's `source`, `file` and `row` by number.

    The column `by` is read as the `group`. Each of the `subgroups` is read where a source has it.
    """
    texts = {subgroup_column(name): name for name in subgroups} | ({"group": by} if by else {})
    required = ["subject_id", "score", *([by] if by else []), *(["outcome"] * (with_outcomes and len(sources) == 1))]
    optional = [*DEFAULTS, "stay_id", "prediction_time", "probability", "unscored_reason", "seed", "fold", *subgroups]
    optional += ["person_id", LEFT_OUT]
    optional += ["outcome", "onset_time"] * with_outcomes + ["flag"] * with_flags
    wanted = ColumnSpec(
        list(dict.fromkeys(required)),
        [name for name in dict.fromkeys(optional) if name not in required],
        aliases=_ALIASES,
        can_be_renamed=False,
    )
    parts, has_outcomes = [], False
    for number, source in enumerate(sources):
        batches = []
        for rows in read_rows(source.tables, wanted, conventions, "predictions"):
            _refuse_cut_list(rows)
            has_outcomes |= rows.has("outcome")
            origin = {"file": rows.frame[FILE], "row": rows.frame[ROW].cast(pl.Int64)}
            batches.append(_typed(rows, texts, with_outcomes, with_flags).with_columns(source=number, **origin))
        if batches:
            parts.append(_of_source(pl.concat(batches), source))
    if not parts:
        raise InputError("The table of predictions has no rows.")
    if with_outcomes and not has_outcomes:
        raise InputError("None of the predictions have an `outcome` column.", "Add one, or give --outcomes.")
    return pl.concat(parts)


def _refuse_cut_list(rows: Rows) -> None:
    rows.column(LEFT_OUT).refuse(
        (rows.numbers(LEFT_OUT) > 0).fill_null(False),
        "rows are from a list that `predict --top` cut short",
        "Such a list lacks the cases that the model missed, so its sensitivity would be too high. "
        "Run `predict` again without --top, and evaluate that.",
    )


def _typed(rows: Rows, texts: Mapping[str, str], with_outcomes: bool, with_flags: bool) -> pl.DataFrame:
    def numbers(name: str) -> pl.Series:
        values = rows.numbers(name)
        rows.column(name).refuse(
            values.is_null()
            & (rows.text(name).is_not_null() | rows.column(name).values.cast(pl.String).is_in(["NaN"])),
            "cells are no finite number",
            "Mend or empty them.",
        )
        return values

    score, no_answer = numbers("score"), pl.lit(None, pl.Boolean)
    subjects = rows.ids("subject_id")
    rows.column("subject_id").refuse(
        subjects.is_null() & score.is_not_null(), "scores have no subject", "Fill them, or remove their rows."
    )
    return pl.DataFrame({"subject_id": subjects}).with_columns(
        stay_id=rows.ids("stay_id"),
        score=score,
        probability=numbers("probability").fill_null(score),
        outcome=rows.booleans("outcome") if with_outcomes else no_answer,
        flag=rows.booleans("flag") if with_flags else no_answer,
        unscored_because=rows.text("unscored_reason"),
        is_worklist=rows.has("unscored_reason"),
        **{name: rows.exact_times(name).earliest for name in ("prediction_time", "onset_time")},
        **{name: rows.codes(name) for name in DEFAULTS},
        **{name: rows.ids(name) for name in ("person_id", "seed", "fold")},
        **{ours: rows.text(theirs) for ours, theirs in texts.items()},
    )


def _of_source(rows: pl.DataFrame, source: Source) -> pl.DataFrame:
    """Flag a run's predictions as the run did, and put the source's name before its models'."""
    model = pl.col("model")
    rows = _without_passed_columns(rows)
    if rows["label"].n_unique() == rows["outcome"].n_unique() == rows.n_unique(["label", "outcome"]) > 1:
        rows = rows.with_columns(label=pl.lit(None, pl.String))  # other tools call the outcome itself a label
    thresholds = {card.name: card.calibration.threshold for card in source.cards}
    if thresholds and rows["fold"].is_null().all():  # each fold's rows have the flags of its own threshold
        threshold = model.replace_strict(thresholds, default=None, return_dtype=pl.Float64)
        rows = rows.with_columns(flag=pl.col("probability") >= threshold)
    if source.name:
        rows = rows.with_columns(model=pl.concat_str(pl.lit(source.name), model, separator="/", ignore_nulls=True))
    return rows


def _without_passed_columns(rows: pl.DataFrame) -> pl.DataFrame:
    """Empty the columns that `predict` passed on from a schedule, and that only share a name with those of a run.

    A `split` that names training or held-out subjects is a run's all the same.
    """
    is_own = ~pl.col("is_worklist")
    names_a_split = (IS_DEVELOPMENT | pl.col("split").str.to_lowercase().is_in(_TEST_SPLITS)).any()
    return rows.with_columns(
        pl.when(is_own | names_a_split).then("split"), pl.when(is_own).then(pl.col("seed", "fold"))
    ).drop("is_worklist")
