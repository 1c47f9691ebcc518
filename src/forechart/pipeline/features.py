"""`features` and `embed`: what a model makes of a chart, for use in other tools."""

from collections.abc import Callable

import numpy as np
import polars as pl

from forechart.errors import InputError
from forechart.models.estimator import Embeds, HasFeatures
from forechart.models.model import Model
from forechart.models.scoring import map_charts
from forechart.pipeline.data_settings import DataLike
from forechart.pipeline.inference import ModelLike, MomentsLike, as_model, open_data
from forechart.progress import step
from forechart.study.renames import RenamesLike
from forechart.tasks.moments import as_given
from forechart.timeline import Charts
from forechart.timeline.schema import MOMENTS

_MOMENTS_PER_BATCH = 20_000


def features(
    model: ModelLike,
    data: DataLike,
    *,
    at: "MomentsLike | None" = None,
    every_event: bool = False,
    format: str | None = None,
    timezone: str | None = None,
    rename: RenamesLike | None = None,
    encoder: str | None = None,
) -> pl.DataFrame:
    """Compute the features that a HAIM or scikit-learn model is given.

    Parameters
    ----------
    model : Model or path
        A loaded model, or a folder such as ``runs/first/models/trees``.
    data : path or frame or dict
        The data, in any form that `predict` accepts.
    at : path or frame or SQL, optional
        The moments, as for `predict`. By default, each subject's latest moment is used.
    every_event : bool, default False
        Whether to use every moment of the kind that the model was trained for.
    format, timezone, rename, encoder : optional
        As for `predict`.

    Returns
    -------
    polars.DataFrame
        One row per moment. The columns are ``subject_id``, ``stay_id``, ``prediction_time`` and ``cutoff``, followed by
        the features under readable names. A feature is null if the chart has nothing to compute it from.

    Examples
    --------
    >>> table = forechart.features("runs/first/models/trees", "hospital")
    >>> "Creatinine (blood), mg/dL: latest" in table.columns
    True
    """
    loaded = as_model(model, encoder)
    estimator = loaded.estimator
    if not isinstance(estimator, HasFeatures):
        fix = "Use forechart.embed." if isinstance(estimator, Embeds) else "Use a HAIM or scikit-learn model."
        raise InputError(f"The model '{loaded.card.name}' has no table of features.", fix)
    return _by_moment(estimator.features, loaded, data, at, every_event, rename, format=format, timezone=timezone)


def embed(
    model: ModelLike,
    data: DataLike,
    *,
    at: "MomentsLike | None" = None,
    every_event: bool = False,
    format: str | None = None,
    timezone: str | None = None,
    rename: RenamesLike | None = None,
    encoder: str | None = None,
) -> pl.DataFrame:
    """Compute MIHST's representation of the chart at each moment.

    The representation is the mean of the causal transformer's outputs over everything that the moment sees.

    Parameters
    ----------
    model : Model or path
        A loaded model, or a folder such as ``runs/first/models/mihst``.
    data : path or frame or dict
        The data, in any form that `predict` accepts.
    at : path or frame or SQL, optional
        The moments, as for `predict`. By default, each subject's latest moment is used.
    every_event : bool, default False
        Whether to use every moment of the kind that the model was trained for.
    format, timezone, rename, encoder : optional
        As for `predict`.

    Returns
    -------
    polars.DataFrame
        One row per moment. The columns are ``subject_id``, ``stay_id``, ``prediction_time`` and ``cutoff``, followed by
        ``embedding_0``, ``embedding_1`` and so on.

    Examples
    --------
    >>> forechart.embed("runs/first/models/mihst", "hospital").columns[3:6]
    ['cutoff', 'embedding_0', 'embedding_1']
    """
    loaded = as_model(model, encoder)
    estimator = loaded.estimator
    if not isinstance(estimator, Embeds):
        fix = "Use forechart.features." if isinstance(estimator, HasFeatures) else "Use a MIHST model."
        raise InputError(f"The model '{loaded.card.name}' has no embedding.", fix)

    def vectors(charts: Charts) -> pl.DataFrame:
        matrix = np.asarray(estimator.embed(charts))
        return pl.DataFrame(matrix, [f"embedding_{number}" for number in range(matrix.shape[1])], orient="row")

    return _by_moment(vectors, loaded, data, at, every_event, rename, format=format, timezone=timezone)


def _by_moment(
    compute: Callable[[Charts], pl.DataFrame],
    model: Model,
    data: DataLike,
    at: "MomentsLike | None",
    every_event: bool,
    rename: RenamesLike | None,
    **overrides: str | None,
) -> pl.DataFrame:
    """Return the moments, in their order, beside what `compute` makes of their charts."""
    with open_data(model, data, rename, **overrides) as new_data, step("Computing features"):
        table = new_data.read_moments(at, every_event=every_event)
        opened = new_data.read(table.subjects if table else None)
        if table:
            table.refuse_unknown(opened.subjects)
        prepared, moments, _ = opened.charts_to_score(table, every_event)
        rows, tables = zip(*map_charts(compute, model.estimator, prepared, moments, _MOMENTS_PER_BATCH), strict=True)
    return as_given(moments).select(*MOMENTS).hstack(pl.concat(tables)[np.argsort(np.concatenate(rows))])
