"""`predict`: a saved model on new data."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl

from forechart.cluster import on_cluster
from forechart.pipeline.data_settings import DataLike
from forechart.pipeline.inference import (
    InferenceData,
    ModelLike,
    MomentsLike,
    as_model,
    open_data,
    warn_if_uncalibrated,
    warn_of_unsuitable_moments,
)
from forechart.pipeline.meds_predictions import as_meds_predictions
from forechart.pipeline.outputs import check_table_path, refuse_inputs, write_batches, write_table
from forechart.progress import say, step
from forechart.sources import locate_files
from forechart.study.renames import RenamesLike

_SYNTHETIC_MODEL = (
    "This model's training data is synthetic. "
    "These scores show that the software works, and say nothing of clinical accuracy."
)


def predict(
    model: ModelLike,
    data: DataLike,
    *,
    at: "MomentsLike | None" = None,
    every_event: bool = False,
    format: str | None = None,
    timezone: str | None = None,
    rename: RenamesLike | None = None,
    encoder: str | None = None,
    cluster: str | None = None,
) -> pl.DataFrame:
    """Score new data with a trained model.

    Parameters
    ----------
    model : Model or path
        A loaded model, or a folder such as ``runs/first/models/trees``.
    data : path, frame or dict
        A folder, a frame of events, or a dict of frames such as ``{"events": ..., "stays": ...}``, which are read with
        the format and mapping of the training data. For another mapping, give a study file or a dict of its
        ``[data]`` keys.
    at : path or frame, optional
        The moments to score: ``subject_id``, ``prediction_time`` and perhaps ``stay_id``. By default, each subject's
        latest moment of the kind that the model was trained for.
    every_event : bool, default False
        Score every such moment: whenever something became known or, for a screening model, on each day of care.
    format, timezone : str, optional
        These keys of ``[data]``, where they differ from the training data's.
    rename : dict or path, optional
        Other names for the data's codes, units and note types: the keys of ``[data.rename]``,
        or a file that has that section.
    encoder : str, optional
        The folder of the model's text encoder, if that has moved.
    cluster : str, optional
        The address of a Dask scheduler.

    Returns
    -------
    polars.DataFrame
        One row per moment and label, with its ``score`` and its calibrated ``probability``. Both are null for a
        moment outside the model's population.

    Raises
    ------
    InputError
        If the data lacks what the model relies on. The message names that, and suggests renames.

    Warns
    -----
    ForechartWarning
        If some subjects or moments get no score, the data or some moments are unlike those of training, or the
        probabilities are uncalibrated.

    Examples
    --------
    >>> forechart.predict("runs/first/models/trees", "hospital").columns[:7]
    ['model', 'subject_id', 'stay_id', 'prediction_time', 'cutoff', 'label', 'score']
    """
    loaded = as_model(model, encoder)
    with on_cluster(cluster), open_data(loaded, data, rename, format=format, timezone=timezone) as opened:
        return opened.model.collect(_batches(opened, at, every_event))


def write_predictions(
    model: Path,
    data: Path,
    out: Path,
    *,
    at: Path | None,
    every_event: bool,
    as_meds: bool,
    encoder: str | None,
    **overrides: Any,
) -> None:
    """Write what `predict` returns into a file, without holding all predictions in memory."""
    check_table_path(out)
    refuse_inputs(out, [at] if at else [])
    with open_data(as_model(model, encoder), data, **overrides) as opened:
        refuse_inputs(out, [path for paths in locate_files(opened.data).values() for path in paths])
        batches = _batches(opened, at, every_event)
        if as_meds:
            predictions = opened.model.collect(batches)
            write_table(as_meds_predictions(opened.model.card, predictions, at, opened.conventions), out)
        else:
            write_batches(batches, opened.model.columns, out)


def _batches(opened: InferenceData, at: "MomentsLike | None", every_event: bool) -> Iterator[pl.DataFrame]:
    model = opened.model
    prepared, moments = opened.charts_to_score(at, every_event)
    warn_of_unsuitable_moments(model, prepared, moments)
    if model.card.synthetic:
        say(_SYNTHETIC_MODEL)
    warn_if_uncalibrated(model)
    with step("Scoring", moments.height * len(model.card.labels)) as advance:
        for batch in model.batches(prepared, moments):
            yield batch
            advance(batch.height)
