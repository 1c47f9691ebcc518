"""`evaluate`: metrics for any table of predictions."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import polars as pl

from forechart.errors import InputError
from forechart.progress import warn
from forechart.reading import ColumnSpec, Conventions, Rows, read_rows
from forechart.results.assess import AssessmentSettings, assess
from forechart.study.frames import Frame, as_polars

_ALIASES = {"score": ["predicted_boolean_probability", "probability"], "outcome": ["boolean_value"]}
_NAMED = {"model": "model", "split": "all", "cutoff": "all", "label": "outcome"}
_MOMENT = [*_NAMED, "subject_id", "stay_id", "prediction_time"]


def evaluate(
    predictions: "Frame | str | PathLike[str]",
    *,
    threshold: float | None = None,
    subgroups: str | Sequence[str] = (),
    resamples: int = 1000,
    seed: int = 0,
) -> pl.DataFrame:
    """Compute a run's metrics for anyone's predictions, with 95% intervals from resampling subjects.

    Parameters
    ----------
    predictions : frame or path
        It needs ``subject_id``, ``score`` and ``outcome``. It may have ``model``, ``split``, ``cutoff``, ``label``,
        ``stay_id``, ``prediction_time``, ``probability`` and ``onset_time``.
    threshold : float, optional
        The probability from which a moment is flagged, for sensitivity and the like.
    subgroups : str or list of str, optional
        Columns by which to compute the headline metrics too.
    resamples : int, default 1000
        The number of bootstrap resamples.
    seed : int, default 0
        Decides the resamples.

    Returns
    -------
    polars.DataFrame
        The columns of a run's ``metrics.csv``. Rows with no score or no outcome are counted under the metrics
        ``unscored_moments`` and ``predictions_without_outcome``.

    Warns
    -----
    ForechartWarning
        If some rows have no score or no outcome.

    Examples
    --------
    >>> table = pl.DataFrame({"subject_id": [1, 2, 3, 4], "score": [0.1, 0.4, 0.35, 0.8], "outcome": [0, 0, 1, 1]})
    >>> forechart.evaluate(table).filter(metric="auroc")["value"].item()
    0.75
    """
    subgroups = [subgroups] if isinstance(subgroups, str) else subgroups
    optional = [*_NAMED, "stay_id", "prediction_time", "probability", "onset_time"]
    wanted = ColumnSpec(["subject_id", "score", "outcome", *subgroups], optional, aliases=_ALIASES)
    table = Path(predictions) if isinstance(predictions, str | PathLike) else as_polars(predictions)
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
    for column in ("score", "outcome"):
        if missing := frame[column].null_count():
            warn(f"{missing:,} of {frame.height:,} predictions have no {column}, and are in no metric.")
    thresholds = {} if threshold is None else dict.fromkeys(frame["model"].unique(), float(threshold))
    return assess(frame.lazy(), AssessmentSettings(resamples, seed, thresholds, subgroups=subgroups)).metrics_and_counts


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
            "outcome": rows.booleans("outcome"),
            **{name: rows.exact_times(name).earliest for name in ("prediction_time", "onset_time")},
            **{name: rows.codes(name).fill_null(default) for name, default in _NAMED.items()},
            **{name: rows.text(name) for name in subgroups},
        }
    )
