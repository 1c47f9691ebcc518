"""`evaluate`: metrics for any table of predictions."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import polars as pl

from forechart.errors import InputError
from forechart.reading import ColumnSpec, Conventions, Rows, read_rows
from forechart.results.assess import Plan, assess

_ALIASES = {"score": ["predicted_boolean_probability", "probability"], "outcome": ["boolean_value"]}
_NAMED = {"model": "model", "split": "all", "cutoff": "all", "label": "outcome"}
_MOMENT = [*_NAMED, "subject_id", "stay_id", "prediction_time"]


def evaluate(
    predictions: pl.DataFrame | pl.LazyFrame | str | PathLike[str],
    *,
    threshold: float | None = None,
    subgroups: str | Sequence[str] = (),
    resamples: int = 1000,
    seed: int = 0,
) -> pl.DataFrame:
    """The metrics of a run, with 95% intervals from resampling subjects, for anyone's predictions.

    The table needs `subject_id`, `score` and `outcome`. It may have `model`, `split`, `cutoff`, `label`,
    `stay_id`, `prediction_time`, `probability`, `onset_time` and the columns named in `subgroups`.
    """
    subgroups = [subgroups] if isinstance(subgroups, str) else subgroups
    optional = [*_NAMED, "stay_id", "prediction_time", "probability", "onset_time"]
    wanted = ColumnSpec(["subject_id", "score", "outcome", *subgroups], optional, aliases=_ALIASES)
    table = predictions.lazy().collect() if isinstance(predictions, pl.DataFrame | pl.LazyFrame) else Path(predictions)
    parts = [_typed(rows, subgroups) for rows in read_rows(table, wanted, Conventions(), "predictions")]
    if not parts:
        raise InputError("The table of predictions has no rows.")
    frame = pl.concat(parts)
    if frame["label"].n_unique() == frame["outcome"].n_unique() == frame.n_unique(["label", "outcome"]):
        frame = frame.with_columns(label=pl.lit(_NAMED["label"]))  # other tools call the outcome itself a label
    if frame["label"].n_unique() > 1 and frame.select(_MOMENT).is_duplicated().any():
        raise InputError(
            "Some labels are scored twice for one moment.",
            "Tell moments apart by prediction_time or stay_id.",
        )
    thresholds = {} if threshold is None else dict.fromkeys(frame["model"].unique(), float(threshold))
    return assess(frame.lazy(), Plan(resamples, seed, thresholds, subgroups=subgroups))["metrics"]


def _typed(rows: Rows, subgroups: Sequence[str]) -> pl.DataFrame:
    def numbers(name: str) -> pl.Series:
        values = rows.numbers(name)
        rows.column(name).refuse(
            values.is_null()
            & (rows.text(name).is_not_null() | rows.column(name).values.cast(pl.String).is_in(["NaN"])),
            "cells are no finite number",
            "Mend or empty them.",
        )
        return values

    score = numbers("score")
    return pl.DataFrame(
        {
            "subject_id": rows.require("subject_id", rows.ids("subject_id")),
            "stay_id": rows.ids("stay_id"),
            "score": score,
            "probability": numbers("probability").fill_null(score),
            "outcome": rows.answers("outcome"),
            **{name: rows.times(name).earliest for name in ("prediction_time", "onset_time")},
            **{name: rows.codes(name).fill_null(default) for name, default in _NAMED.items()},
            **{name: rows.text(name) for name in subgroups},
        }
    )
