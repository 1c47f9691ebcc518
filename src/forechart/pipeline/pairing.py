"""Make the predictions of several runs and tools pair up, and refuse those that contradict each other."""

from collections.abc import Sequence
from typing import Literal, NoReturn

import polars as pl

from forechart.errors import InputError
from forechart.pipeline.label_names import with_systems
from forechart.pipeline.prediction_tables import DEFAULTS, Source
from forechart.results.left_out import IS_DEVELOPMENT
from forechart.results.repeats import seeds_by_model, without_seed

Keep = Literal["first", "last"]

MOMENT = [*DEFAULTS, "subject_id", "stay_id", "prediction_time"]
_IN_ANY_SPLIT = [name for name in MOMENT if name != "split"]
_ORIGIN = ["source", "file", "row"]
_SAME_SCORE = 1e-5  # other patients' rows can move a score by up to this much
_TIME = ("subject_id", "prediction_time")


def _only_value(name: str) -> pl.Expr:
    values = pl.col(name).drop_nulls()
    return pl.when(values.n_unique() == 1).then(values.first())


def aligned(rows: pl.DataFrame, sources: Sequence[Source], characteristics: Sequence[str]) -> pl.DataFrame:
    """Fill in what one source leaves out from the others, and then the defaults."""
    if rows["source"].n_unique() > 1:
        rows = rows.with_columns(label=with_systems(rows["label"], rows["label"]))
        rows = _with_one_label(rows).with_columns(pl.col("cutoff").replace(DEFAULTS["cutoff"], None))
        rows = _with_times(rows).with_columns(
            _split([number for number, source in enumerate(sources) if source.is_run]),
            *(pl.col(name).fill_null(_only_value(name).over(_TIME)) for name in ("cutoff", "stay_id")),
            *(
                pl.coalesce(name, _only_value(name).over(_TIME), _only_value(name).over("subject_id"))
                for name in characteristics
            ),
        )
        lacks_outcomes = pl.col("outcome").is_null().all().over("source")
        of_the_others = _only_value("outcome").over(_IN_ANY_SPLIT[1:])
        rows = rows.with_columns(outcome=pl.when(lacks_outcomes).then(of_the_others).otherwise("outcome"))
    return rows.with_columns(pl.col(name).fill_null(default) for name, default in DEFAULTS.items())


def _with_one_label(rows: pl.DataFrame) -> pl.DataFrame:
    """Give the label one name, if each source and each model has only one. Their outcomes must then agree."""
    names = rows["label"].drop_nulls()
    has_one = (rows.group_by(key).agg(pl.col("label").drop_nulls().n_unique() <= 1) for key in ("source", "model"))
    if len(names) and all(by_key["label"].all() for by_key in has_one):
        return rows.with_columns(label=pl.lit(names[0]))
    return rows


def _with_times(rows: pl.DataFrame) -> pl.DataFrame:
    """Give a source without times those of the others, where its subject, stay and cutoff leave only one."""
    is_timeless = pl.col("prediction_time").is_null().all().over("source")
    if rows.select(is_timeless.n_unique() == 1).item():
        return rows
    is_alone = pl.len().over("source", "model", "seed", "label", "subject_id", "stay_id", "cutoff") == 1
    times = [
        pl.when(
            is_timeless, is_alone, *(pl.col(name).is_not_null() == (name in given) for name in ("stay_id", "cutoff"))
        ).then(_only_value("prediction_time").over("subject_id", *given))
        for given in ((), ("stay_id",), ("cutoff",), ("stay_id", "cutoff"))
    ]
    return rows.with_columns(pl.coalesce("prediction_time", *times))


def _split(runs: list[int]) -> pl.Expr:
    """Return each row's split, such that a moment has one name in all the sources that held it out.

    That is the first run's name for it. A row that its own model was trained or tuned on keeps its split.
    """
    split = pl.col("split")
    held_out = split.filter(~IS_DEVELOPMENT), split.filter(~IS_DEVELOPMENT, pl.col("source").is_in(runs))
    names = [candidates.first().over(_TIME) for candidates in (*held_out[::-1], split.drop_nulls())]
    return pl.when(IS_DEVELOPMENT).then(split).otherwise(pl.coalesce(names))


def with_seeds(rows: pl.DataFrame) -> tuple[pl.DataFrame, dict[str, str]]:
    """Name each value of a model's `seed` column apart. Return too which model each of several seeds belongs to."""
    model, seed = pl.col("model"), pl.col("seed")
    is_named_apart = seed.is_not_null() & (seed.n_unique().over("model") > 1)
    rows = rows.with_columns(model=pl.when(is_named_apart).then(model + "-seed" + seed).otherwise(model), base=model)
    bases = {name: without_seed(base) for name, base in rows.select("model", "base").unique(maintain_order=True).rows()}
    seed_of = {name: base for base, names in seeds_by_model(bases, bases).items() if len(names) > 1 for name in names}
    return rows.drop("seed", "base"), seed_of


def without_repeats(
    rows: pl.DataFrame, sources: Sequence[Source], keep: Keep | None, *, in_one_file: bool
) -> pl.DataFrame:
    """Keep one prediction per model and moment, as a nightly job scores a moment again until the chart changes.

    Repeats that differ are refused, unless `keep` chooses between them. Equal rows of one file are dropped only
    `in_one_file`. Those without a time are no repeats, as nothing says that they are of the same moment.
    """
    is_timeless = pl.col("subject_id").is_null() | pl.col("prediction_time").is_null()
    number_in_file = pl.int_range(pl.len()).over(*MOMENT, "source", "file")
    rows = rows.with_columns(number=pl.when(is_timeless).then(number_in_file).otherwise(0))
    is_superseded = pl.col("score").is_null() & pl.col("score").is_not_null().any().over(*MOMENT, "number")
    rows = rows.remove(is_superseded)
    _refuse_pooled_runs(rows, sources)
    if keep is None:
        _refuse_different_scores(rows, sources)
    if not in_one_file:
        rows = rows.with_columns(number=number_in_file)
    once = rows.unique([*MOMENT, "number"], keep=keep or "first", maintain_order=True)
    _refuse_different_outcomes(once if keep else rows, sources)
    return once.drop("number", *_ORIGIN)


def _refuse_pooled_runs(rows: pl.DataFrame, sources: Sequence[Source]) -> None:
    """Refuse a model name that two runs have, unless both made the same predictions, as one baseline does."""
    of_runs = rows.filter(pl.col("source").is_in([number for number, source in enumerate(sources) if source.is_run]))
    if of_runs["source"].n_unique() < 2:
        return
    _refuse_different_scores(of_runs, sources, may_be_rescored=False)
    moments = of_runs.group_by("model", "source", maintain_order=True).agg(moments=pl.struct(MOMENT).hash(0).sum())
    for (model,), runs in moments.unique(["model", "moments"], maintain_order=True).group_by(
        "model", maintain_order=True
    ):
        if runs.height > 1:
            first, second = (sources[number] for number in runs["source"][:2])
            raise InputError(
                f"{first.describe(0)} and {second.describe(0)} both have a model '{model}', with other moments.",
                _naming_advice(first, second),
            )


def _refuse_different_scores(rows: pl.DataFrame, sources: Sequence[Source], *, may_be_rescored: bool = True) -> None:
    key = [*_IN_ANY_SPLIT, "number"]
    differs = pl.any_horizontal(
        (pl.col(name) - pl.col(name).first().over(key)).abs() > _SAME_SCORE for name in ("score", "probability")
    )
    conflicts = rows.with_columns(first=pl.struct(_ORIGIN).first().over(key)).filter(differs)
    if conflicts.is_empty():
        return
    second = conflicts.row(0, named=True)
    advice = _naming_advice(sources[second["first"]["source"]], sources[second["source"]])
    if may_be_rescored:
        advice += " If one model scored a moment again, choose with --keep first or --keep last."
    _refuse(f"The model '{second['model']}' has different scores for the same moments", conflicts, sources, advice)


def _refuse_different_outcomes(rows: pl.DataFrame, sources: Sequence[Source]) -> None:
    """Refuse a moment that came true in one table and not in another, as no comparison of the two means anything."""
    known, moment = rows.drop_nulls(["subject_id", "outcome"]), _IN_ANY_SPLIT[1:]
    if known.n_unique(["model", "source", "file"]) < 2:
        return
    # Rows that nothing tells apart are compared by how many of them came true.
    counted = known.group_by(*moment, "model", "source", "file", maintain_order=True).agg(
        pl.col("row").first(), pl.col("outcome").sum(), rows=pl.len()
    )
    differs = pl.col("outcome") != pl.col("outcome").first().over(*moment, "rows")
    conflicts = counted.with_columns(first=pl.struct(_ORIGIN).first().over(*moment, "rows")).filter(differs)
    if conflicts.height:
        advice = "Compare predictions of one outcome, or give the outcomes that count with --outcomes."
        _refuse("The predictions have different outcomes for the same moments", conflicts, sources, advice)


def _refuse(problem: str, conflicts: pl.DataFrame, sources: Sequence[Source], advice: str) -> NoReturn:
    """Raise an InputError that names the first of the `conflicts`, and the `first` row that it contradicts."""
    second = conflicts.row(0, named=True)
    places = [
        f"row {row['row']} of {sources[row['source']].describe(row['file'])}" for row in (second["first"], second)
    ]
    raise InputError(f"{problem}, first in {' and '.join(places)}. {conflicts.height:,} rows differ in all.", advice)


def _naming_advice(first: Source, second: Source) -> str:
    if first is second:
        return "If these are different models, tell them apart by a `model` or a `seed` column."
    old, new = (source.path or "TABLE" for source in (first, second))
    return (
        f"If these are different models, name each input, as in old={old} new={new} "
        '(in Python, {"old": ..., "new": ...}).'
    )
