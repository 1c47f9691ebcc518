"""Reading predictions to evaluate: a year of nightly files, several runs, or other tools' tables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Literal, TypeAlias

import polars as pl

from forechart.errors import InputError
from forechart.models.card import CARD_FILE, ModelCard, read_card
from forechart.pipeline.folder import read_manifest
from forechart.reading import ColumnSpec, Conventions, Rows, read_rows
from forechart.reading.files import table_files
from forechart.reading.rows import FILE
from forechart.study.frames import Frame, as_polars

TableLike: TypeAlias = "Frame | str | PathLike[str]"
PredictionsLike: TypeAlias = "TableLike | Sequence[TableLike] | Mapping[str, TableLike | Sequence[TableLike]]"
Keep = Literal["first", "last"]

SUBJECT_ALIASES = ["patient_id"]
_ALIASES = {
    "subject_id": SUBJECT_ALIASES,
    "score": ["predicted_boolean_probability", "probability"],
    "outcome": ["boolean_value"],
    "flag": ["predicted_boolean_value"],
}
DEFAULTS = {"model": "model", "split": "all", "cutoff": "all", "label": "outcome"}
MOMENT = [*DEFAULTS, "subject_id", "stay_id", "prediction_time"]
_SAME_SCORE = 1e-5  # other patients' rows can move a score by up to this much


@dataclass(frozen=True)
class Source:
    """Tables of predictions that were given together."""

    name: str | None  # sets its models apart from those of other sources
    tables: list[Path] | pl.DataFrame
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


def _source(name: str | None, table: TableLike, other_files: Sequence[Path]) -> Source:
    if not isinstance(table, str | PathLike):
        return Source(name, as_polars(table))
    path = Path(table)
    if not path.is_dir():
        return Source(name, [path])
    if (manifest := read_manifest(path)) and (path / "predictions.parquet").is_file():
        cards = [read_card(card.parent) for card in sorted(path.glob(f"models/*/{CARD_FILE}"))]
        return Source(name, [path / "predictions.parquet"], cards, bool(manifest.get("synthetic")))
    others = {file.resolve() for file in other_files}
    if files := [file for file in _files_under(path) if file.resolve() not in others]:
        return Source(name, files)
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
    texts: Mapping[str, str],
    *,
    with_outcomes: bool,
    with_flags: bool,
) -> pl.DataFrame:
    """Read all sources into one table, with each row's `source` and `file` by number.

    `texts` names more columns to read, each under a name of ours.
    """
    own_outcomes = ["outcome", "onset_time"] if with_outcomes else []
    flags = ["flag"] if with_flags else []
    required = list(dict.fromkeys(["subject_id", "score", *own_outcomes[:1], *texts.values()]))
    optional = [*DEFAULTS, "stay_id", "prediction_time", "probability", "unscored_reason", *own_outcomes[1:], *flags]
    wanted = ColumnSpec(
        required, [name for name in optional if name not in required], aliases=_ALIASES, can_be_renamed=False
    )
    parts = []
    for number, source in enumerate(sources):
        batches = [
            _typed(rows, texts, with_outcomes, with_flags).with_columns(source=number, file=rows.frame[FILE])
            for rows in read_rows(source.tables, wanted, conventions, "predictions")
        ]
        if batches:
            parts.append(_of_source(pl.concat(batches), source))
    if not parts:
        raise InputError("The table of predictions has no rows.")
    rows = _aligned(pl.concat(parts)) if len(parts) > 1 else parts[0]
    return rows.with_columns(pl.col(name).fill_null(default) for name, default in DEFAULTS.items())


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
        **{name: rows.exact_times(name).earliest for name in ("prediction_time", "onset_time")},
        **{name: rows.codes(name) for name in DEFAULTS},
        **{ours: rows.text(theirs) for ours, theirs in texts.items()},
    )


def _of_source(rows: pl.DataFrame, source: Source) -> pl.DataFrame:
    """Flag a run's predictions at its models' thresholds, and put the source's name before its models'."""
    model = pl.col("model")
    if rows["label"].n_unique() == rows["outcome"].n_unique() == rows.n_unique(["label", "outcome"]) > 1:
        rows = rows.with_columns(label=pl.lit(None, pl.String))  # other tools call the outcome itself a label
    if thresholds := {card.name: card.calibration.threshold for card in source.cards}:
        threshold = model.replace_strict(thresholds, default=None, return_dtype=pl.Float64)
        rows = rows.with_columns(flag=pl.col("probability") >= threshold)
    if source.name:
        rows = rows.with_columns(model=pl.concat_str(pl.lit(source.name), model, separator="/", ignore_nulls=True))
    return rows


def _aligned(rows: pl.DataFrame) -> pl.DataFrame:
    """Fill in what one source leaves out from the others, so that another tool's scores pair up with a run's."""

    def only_value(name: str) -> pl.Expr:
        values = pl.col(name).drop_nulls()
        return pl.when(values.n_unique() == 1).then(values.first())

    moment = ("subject_id", "prediction_time")
    return rows.with_columns(
        pl.col("label").fill_null(only_value("label")),
        *(pl.col(name).fill_null(only_value(name).over(moment)) for name in ("split", "cutoff", "stay_id")),
    )


def without_repeats(
    rows: pl.DataFrame, sources: Sequence[Source], keep: Keep | None, *, in_one_file: bool
) -> pl.DataFrame:
    """Keep one prediction per model and moment, as a nightly job scores a moment again until the chart changes.

    Repeats that differ are refused, unless `keep` chooses between them. Rows of one file are repeats only
    `in_one_file`, and if they have a time: otherwise nothing says that they are of the same moment.
    """
    stands_alone = pl.col("subject_id").is_null() | pl.col("prediction_time").is_null() | pl.lit(not in_one_file)
    number_in_file = pl.int_range(pl.len()).over(*MOMENT, "source", "file")
    key = [*MOMENT, "(number)"]
    rows = rows.with_columns(pl.when(stands_alone).then(number_in_file).otherwise(0).alias("(number)"))
    is_superseded = pl.col("score").is_null() & pl.col("score").is_not_null().any().over(key)
    rows = rows.remove(is_superseded)
    if keep is None:
        _refuse_conflicts(rows, key, sources)
    return rows.unique(key, keep=keep or "first", maintain_order=True).drop("(number)", "source", "file")


def _refuse_conflicts(rows: pl.DataFrame, key: list[str], sources: Sequence[Source]) -> None:
    differs = pl.any_horizontal(
        (pl.col(name) - pl.col(name).first().over(key)).abs() > _SAME_SCORE for name in ("score", "probability")
    )
    conflicts = rows.with_columns(first=pl.struct("source", "file").first().over(key)).filter(differs)
    if conflicts.is_empty():
        return
    second = conflicts.row(0, named=True)
    places = dict.fromkeys(sources[row["source"]].describe(row["file"]) for row in (second["first"], second))
    raise InputError(
        f"The model '{second['model']}' has different scores for the same moments, first in {' and '.join(places)}. "
        f"{conflicts.height:,} predictions differ in all.",
        "If these are different models, name them apart, as in old=FILE new=FILE (in Python, with a dict). "
        "If one model scored a moment again, choose with --keep first or --keep last.",
    )
