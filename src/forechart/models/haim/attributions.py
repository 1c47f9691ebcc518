"""SHAP values: summed over a sample of moments, for the report."""

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.stats import rankdata

from forechart.features.history import Feature
from forechart.features.rows import NO_COLUMNS, FeatureRows
from forechart.features.tabular import TabularFeatures
from forechart.models.haim.learners import LabelModel

_MAX_PLOTTED_FEATURES = 20

Attributions = NDArray[np.float64]


def shap_summaries(
    features: TabularFeatures, learned: LabelModel, rows: FeatureRows, *, name_terms: bool
) -> dict[str, pl.DataFrame]:
    """Return the report's two SHAP tables for a sample of moments, or none if no feature has any effect."""
    terms, parts = learned.selected_terms if name_terms else NO_COLUMNS, learned.attributions(rows)
    names = [*(column.name for column in features.columns), *map(features.term_name, terms)]
    attributions, matrix = np.hstack([parts.dense, parts.terms[:, terms].toarray()]), rows.with_terms(terms)
    importance = np.abs(attributions).mean(0)
    ranked = np.argsort(-importance, kind="stable")
    top_columns = [column for column in ranked[:_MAX_PLOTTED_FEATURES] if importance[column] > 0]
    if not top_columns:
        return {}
    points = [_shap_points(names[column], attributions[:, column], matrix[:, column]) for column in top_columns]
    groups = _group_importance(features, parts.dense, parts.terms.sum(axis=1))
    return {"contributions": groups, "shap_points": pl.concat(points)}


def _group_importance(features: TabularFeatures, dense: Attributions, of_terms: Attributions) -> pl.DataFrame:
    """Return the mean absolute SHAP value of each modality and note type, with its columns summed first."""
    columns, attributions = features.columns, dense
    if features.terms:
        columns, attributions = [*columns, Feature("Terms", "notes", "Terms")], np.column_stack([dense, of_terms])

    def mean_abs_shap(is_member: list[bool]) -> float:
        return float(np.abs(attributions[:, is_member].sum(1)).mean())

    rows = []
    for modality in sorted({column.modality for column in columns}):
        rows.append(("modality", modality, mean_abs_shap([column.modality == modality for column in columns])))
    for note_type in features.notes.names if features.notes else []:
        rows.append(("note type", note_type, mean_abs_shap([column.source == note_type for column in columns])))
    return pl.DataFrame(rows, ["level", "group", "mean_abs_shap"], orient="row")


def _shap_points(name: str, attributions: Attributions, values: NDArray[np.float32]) -> pl.DataFrame:
    """Return one feature's SHAP values, each with the rank of the feature's value.

    Each feature is sorted alone, so that the rows of several cannot be joined into a subject.
    """
    ranks = _scaled_ranks(values[np.argsort(attributions)])
    return pl.DataFrame({"feature": name, "shap": np.sort(attributions), "rank": ranks})


def _scaled_ranks(values: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return dense ranks from 0 to 1. A missing value stays missing."""
    ranks: NDArray[np.float64] = rankdata(values, "dense", nan_policy="omit").astype(np.float64) - 1
    return ranks / max(1.0, float(np.nanmax(ranks, initial=0)))
