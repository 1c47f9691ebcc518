"""SHAP values: summed over a sample of moments for the report, and traced to notes for one subject."""

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.stats import rankdata

from forechart.features.history import Feature
from forechart.features.pooled_notes import Notes, PooledNotes
from forechart.features.rows import NO_COLUMNS, FeatureRows, Matrix
from forechart.features.tabular import TabularFeatures
from forechart.features.wording import describe_value
from forechart.models.estimator import EVIDENCE
from forechart.models.evidence_rows import EvidenceRow, baseline_row, shorten
from forechart.models.haim.learners import LabelModel
from forechart.models.term_evidence import Passages
from forechart.timeline import Charts

_MAX_PLOTTED_FEATURES = 20
_MIN_PULL = 1e-12  # so that a dimension's attribution is divided even if no note pulled it

Attributions = NDArray[np.float64]
EvidenceItem = tuple[str, float, list[int]]  # its detail, its attribution and its rows of the chart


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


def evidence(features: TabularFeatures, learned: dict[int, LabelModel], charts: Charts) -> pl.DataFrame:
    """Return each moment's evidence for each label: the baseline, and one row per signal, note and passage."""
    columns_by_source: dict[tuple[str, str], list[int]] = {}
    for index, column in enumerate(features.columns):
        columns_by_source.setdefault((column.modality, column.source), []).append(index)
    notes = features.notes.encode(charts) if features.notes else None
    visible = {}
    if features.notes and notes:
        ranges, since = features.notes.visible_ranges(notes, charts.moments)
        visible = dict(zip(charts.moments["row"], np.column_stack([ranges, since]), strict=True))
    passages = Passages(features.terms, charts) if features.terms else None

    def explain_moment(row: int, values: Matrix, attributions: Attributions) -> list[EvidenceRow]:
        rows = []
        for (modality, source), columns in columns_by_source.items():
            if not attributions[columns].any():
                continue
            if modality == "notes" and features.notes and notes:
                items = _note_evidence(
                    features.notes, notes, charts, visible[row], source, attributions[columns], values[columns]
                )
            else:
                detail = _describe_signal(features.columns, columns, values, attributions)
                items = [(detail, attributions[columns].sum(), [])]
            rows += [EvidenceRow(modality, source, *item) for item in items]
        return rows

    table: list[tuple[object, ...]] = []
    for moments, block in features.blocks(charts):
        for label, label_model in learned.items():
            dense, terms, base = label_model.attributions(block)
            for index, row in enumerate(moments["row"]):
                rows = [baseline_row(base[index]), *explain_moment(row, block.dense[index], dense[index])]
                if passages:
                    rows += passages.evidence(row, terms[[index]].toarray()[0])
                table += [(row, label, *cells) for cells in rows]
    return pl.DataFrame(table, EVIDENCE, orient="row")


def _describe_signal(features: list[Feature], columns: list[int], values: Matrix, attributions: Attributions) -> str:
    """Describe a signal by the column that did most to move the logit its way, after any latest value."""
    own = attributions[columns]
    strongest = columns[int((own * np.sign(own.sum())).argmax())]
    latest = [column for column in columns if features[column].statistic == "latest"]
    shown = latest if latest and np.isnan(values[latest[0]]) else dict.fromkeys([*latest, strongest])
    return ", ".join(describe_value(features[column], float(values[column])) for column in shown)


def _note_evidence(
    pooling: PooledNotes,
    notes: Notes,
    charts: Charts,
    window: NDArray[np.int64],
    note_type: str,
    attributions: Attributions,
    pooled: Matrix,
) -> list[EvidenceItem]:
    """Divide a note type's attributions among its notes.

    In each dimension, a note's part is in proportion to how far it pulled the pooled vector away from the average note.
    """
    first, stop, since = window  # as `visible_ranges` gives them
    visible = np.arange(first, stop)
    of_type = visible[(notes.types[visible] == pooling.names.index(note_type)) & (notes.times[visible] > since)]
    has_text = notes.chunk_counts[of_type] > 0
    indices = of_type[has_text]
    if not len(indices):
        return [("none yet", attributions.sum(), [])]

    ranks = np.arange(1, len(of_type) + 1)[has_text]
    weights = ranks * notes.chunk_counts[indices]  # as in the pooling
    weights = weights / weights.sum()
    offsets = notes.sums[indices] / notes.chunk_counts[indices, None] - pooling.centre  # [notes, dimensions]
    direction = np.sign(pooled - pooling.centre)
    pulls = (offsets * direction).clip(_MIN_PULL) * weights[:, None]
    per_note = (pulls / pulls.sum(0)) @ attributions

    rows = notes.rows[indices].tolist()
    texts = charts.events["text_value"]
    return [(shorten(texts[row]), attribution, [row]) for attribution, row in zip(per_note, rows, strict=True)]
