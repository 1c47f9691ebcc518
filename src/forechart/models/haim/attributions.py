"""SHAP values: summed over a sample of moments for the report, and traced to notes for one subject."""

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.stats import rankdata

from forechart.features.pooled_notes import Notes
from forechart.features.tabular import Matrix, TabularFeatures
from forechart.models.estimator import EVIDENCE
from forechart.models.haim.learners import LabelModel
from forechart.timeline import Charts

TOP_FEATURES = 20
_PASSAGE_CHARACTERS = 240


def summaries(features: TabularFeatures, learned: LabelModel, matrix: Matrix) -> dict[str, pl.DataFrame]:
    shares = learned.contributions(matrix)[:, :-1]
    sizes = np.abs(shares).mean(0)
    top = [column for column in np.argsort(-sizes, kind="stable")[:TOP_FEATURES] if sizes[column] > 0]
    if not top:
        return {}
    columns = features.columns

    def total(members: list[bool]) -> float:
        return float(np.abs(shares[:, members].sum(1)).mean())

    groups = [
        ("modality", name, total([c.modality == name for c in columns]))
        for name in sorted({c.modality for c in columns})
    ]
    groups += [
        ("note type", name, total([c.source == name for c in columns]))
        for name in (features.notes.names if features.notes else [])
    ]
    points = [
        pl.DataFrame(
            {
                "feature": columns[column].name,
                "shap": np.sort(shares[:, column]),
                "rank": _ranks(matrix[np.argsort(shares[:, column]), column]),
            }
        )
        for column in top
    ]
    return {
        "contributions": pl.DataFrame(groups, ["level", "group", "mean_abs_shap"], orient="row"),
        "shap_points": pl.concat(points),  # each feature sorted alone, so rows cannot be joined into a subject
    }


def _ranks(values: NDArray[np.float32]) -> NDArray[np.float64]:
    ranks: NDArray[np.float64] = rankdata(values, "dense", nan_policy="omit").astype(np.float64) - 1
    return ranks / max(1.0, float(np.nanmax(ranks, initial=0)))


def evidence(features: TabularFeatures, learned: dict[int, LabelModel], charts: Charts) -> pl.DataFrame:
    """A row for each signal, with its statistics summed, and for each note."""
    columns = features.columns
    by_source: dict[tuple[str, str], list[int]] = {}
    for number, column in enumerate(columns):
        by_source.setdefault((column.modality, column.source), []).append(number)
    notes = features.notes.encode(charts) if features.notes else None
    rows: list[tuple[object, ...]] = []
    for moments, matrix in features.blocks(charts):
        for label, one in learned.items():
            for at, (row, shares) in enumerate(zip(moments["row"], one.contributions(matrix), strict=True)):
                rows.append((row, label, "baseline", "Starting point", "", shares[-1], []))
                for (modality, source), members in by_source.items():
                    if not shares[members].any():
                        continue
                    if modality == "notes" and notes:
                        traced = _traced(
                            features, notes, charts, moments[at], source, shares[members], matrix[at, members]
                        )
                        rows += [(row, label, modality, source, *note) for note in traced]
                        continue
                    leading = members[int(np.abs(shares[members]).argmax())]
                    value = "none recorded" if np.isnan(matrix[at, leading]) else f"{matrix[at, leading]:.4g}"
                    statistic = columns[leading].name.removeprefix(source).lstrip(": ")
                    rows.append(
                        (
                            row,
                            label,
                            modality,
                            source,
                            f"{statistic}: {value}".lstrip(": "),
                            shares[members].sum(),
                            [],
                        )
                    )
    return pl.DataFrame(rows, EVIDENCE, orient="row")


def _traced(
    features: TabularFeatures,
    notes: Notes,
    charts: Charts,
    moment: pl.DataFrame,
    source: str,
    shares: NDArray[np.float64],
    pooled: Matrix,
) -> list[tuple[str, float, list[int]]]:
    """Divide a note type's share among its notes, by how far each pulled the pooled vector the way it went."""
    assert features.notes
    ((first, stop),), (since,) = features.notes.reach(notes, moment)
    own = np.arange(first, stop)
    own = own[(notes.types[own] == features.notes.names.index(source)) & (notes.times[own] > since)]
    ranks = np.arange(1, len(own) + 1)[notes.chunks[own] > 0]
    own = own[notes.chunks[own] > 0]
    if not len(own):
        return [("none yet", shares.sum(), [])]
    weights = ranks * notes.chunks[own] / (ranks * notes.chunks[own]).sum()
    direction = np.sign(pooled - features.notes.centre)
    pulls = ((notes.sums[own] / notes.chunks[own, None] - features.notes.centre) * direction).clip(1e-12) * weights[
        :, None
    ]
    by_note = (pulls / pulls.sum(0)) @ shares
    texts = charts.events["text_value"][notes.rows[own]]
    passages = [text if len(text) <= _PASSAGE_CHARACTERS else text[:_PASSAGE_CHARACTERS] + "…" for text in texts]
    return [
        (passage, share, [int(row)]) for passage, share, row in zip(passages, by_note, notes.rows[own], strict=True)
    ]
