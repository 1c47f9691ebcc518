"""SHAP values: summed over a sample of moments, for the report."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.stats import rankdata

from forechart.features.history import Feature
from forechart.features.rows import NO_COLUMNS, Columns, FeatureRows, Matrix
from forechart.features.tabular import TabularFeatures
from forechart.models.haim.learners import LabelModel
from forechart.models.note_wording import Correlated, NoteWording, is_filler

_MAX_PLOTTED_FEATURES = 20
_WORDS_PER_NOTE_TYPE = 4
_WORDS_PER_FILLER = 2

Attributions = NDArray[np.float64]


def shap_summaries(
    features: TabularFeatures, learned: LabelModel, rows: FeatureRows, wording: NoteWording | None, *, name_terms: bool
) -> dict[str, pl.DataFrame]:
    """Return the report's two SHAP tables for a sample of moments, or none if no feature has any effect.

    The dimensions of a note type's vector are summed, and named by the `wording` of those moments.
    """
    terms, parts = learned.selected_terms if name_terms else NO_COLUMNS, learned.attributions(rows)
    names = [*(column.name for column in features.columns), *_term_names(features, terms, rows, wording)]
    attributions, matrix = np.hstack([parts.dense, parts.terms[:, terms].toarray()]), rows.with_terms(terms)
    is_shown = np.array([*(column.modality != "notes" for column in features.columns), *[True] * len(terms)], bool)
    plotted = [(names[column], attributions[:, column], matrix[:, column]) for column in np.flatnonzero(is_shown)]
    plotted += _note_type_features(features, parts.dense, rows.dense, wording)
    plotted = sorted((one for one in plotted if one[1].any()), key=lambda one: -np.abs(one[1]).mean())
    if not plotted:
        return {}
    points = [_shap_points(*one) for one in plotted[:_MAX_PLOTTED_FEATURES]]
    groups = _group_importance(features, parts.dense, parts.terms.sum(axis=1))
    return {"contributions": groups, "shap_points": pl.concat(points)}


def _term_names(
    features: TabularFeatures, terms: Columns, rows: FeatureRows, wording: NoteWording | None
) -> Iterator[str]:
    """Yield the name of each term. One such as "on the" is named together with the words that go with it."""
    for column in terms:
        words = []
        if wording and features.terms and is_filler(features.terms.terms[column]):
            words = wording.correlated(rows.terms[:, [column]].toarray().ravel().astype(np.float64), _WORDS_PER_FILLER)
        yield features.term_name(column) + (f" (often with {_quoted(words)})" if words else "")


def _quoted(words: list[Correlated]) -> str:
    return ", ".join(f"“{word.term}”" for word in words)


def _note_type_features(
    features: TabularFeatures, attributions: Attributions, values: Matrix, wording: NoteWording | None
) -> Iterator[tuple[str, Attributions, Matrix]]:
    """Yield each note type's name with its words, its summed attributions, and how many of those words a moment has."""
    for number, note_type in enumerate(features.notes.names if features.notes else []):
        columns = np.flatnonzero([(one.modality, one.source) == ("notes", note_type) for one in features.columns])
        total = attributions[:, columns].sum(axis=1)
        words = wording.correlated(total, _WORDS_PER_NOTE_TYPE, number) if wording else []
        counts = np.sum([np.zeros(len(total)), *(word.is_present for word in words)], axis=0, dtype=np.float32)
        name = f"{note_type}, with words such as {_quoted(words)}" if words else f"{note_type}, as a whole"
        yield name, total, np.where(np.isnan(values[:, columns[0]]), np.nan, counts)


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
