"""Choosing labs: by name, or by the paper's rounds of L1 logistic regression (section 3.1)."""

import math
import warnings
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import polars as pl
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.preprocessing import PowerTransformer

from forechart.codes.benchmark import BENCHMARK_STAYS
from forechart.errors import StudyError
from forechart.features.signals import Signal, SignalStats, numbered
from forechart.features.spans import spans
from forechart.models.estimator import TrainingData
from forechart.models.mihst.settings import LabSelection
from forechart.progress import step
from forechart.study.section import suggestion
from forechart.timeline import Cohort

PAPER_LABS = (
    *("Sodium", "Hemoglobin", "Hematocrit", "Chloride", "Bicarbonate", "Anion Gap", "Urea Nitrogen", "pH"),
    *(
        "MCHC",
        "Creatinine",
        "Red Blood Cells",
        "PT",
        "pO2",
        "INR(PT)",
        "Asparate Aminotransferase (AST)",
        "MCH",
    ),
    *(
        "MCV",
        "Alveolar-arterial Gradient",
        "Required O2",
        "Neutrophils",
        "Calculated Total CO2",
        "Bilirubin, Total",
    ),
)
_PAPER_STAYS = (5000, 2000, 500)
_PAPER_LABELS = 50
_MOST_LABELS = 200


def named_labs(
    names: tuple[str, ...], survey: SignalStats, descriptions: dict[str, str], *, all_needed: bool
) -> list[Signal]:
    """Labs by code or description. A bare name means the blood test, never its namesake in urine."""
    labs = [signal for signal in survey.signals if signal.kind == "lab"]
    chosen: list[Signal] = []
    for name in names:
        spellings = {name.lower(), f"{name.lower()} (blood)"}
        found = [
            lab
            for lab in labs
            if spellings
            & {lab.code.lower(), lab.code.partition("/")[2].lower(), descriptions.get(lab.code, "").lower()}
        ]
        if not found and all_needed:
            known = sorted({descriptions.get(lab.code, lab.code).lower() for lab in labs[:30]})
            raise StudyError(f"labs: no lab of the training data is named '{name}'.", suggestion(name, known))
        chosen += found
    return chosen


@dataclass(frozen=True)
class Variables:
    values: NDArray[np.float64]  # stays, labs, 2: the mean and the mean successive difference
    outcomes: NDArray[np.int8]  # stays, labels


def select_labs(
    data: TrainingData, survey: SignalStats, settings: LabSelection, lookback: timedelta
) -> tuple[list[Signal], pl.DataFrame]:
    labs = [s for s in survey.signals if s.kind == "lab" and s.numeric and np.ptp(survey.values[s.key]) > 0]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        transforms = [PowerTransformer().fit(survey.values[lab.key].astype(float)[:, None]) for lab in labs]
        train = _variables(data, data.train, labs, transforms, lookback)
        tuning = _variables(data, data.tuning, labs, transforms, lookback) if data.tuning.moments.height else train
    counts = choose(train, tuning, settings, data.seed).with_columns(
        lab=pl.Series([lab.name for lab in labs], dtype=pl.String)
    )
    chosen = [lab for lab, kept in zip(labs, counts["chosen"], strict=True) if kept]
    return chosen, counts.filter("chosen").select("lab", "stays", "codes", "hard_codes").sort(
        "codes", "lab", descending=[True, False]
    )


def choose(train: Variables, tuning: Variables, settings: LabSelection, seed: int) -> pl.DataFrame:
    """For each lab: the stays that measure it, the codes that it matters to, and whether it is chosen."""
    measured = (~np.isnan(train.values[..., 0])).sum(0)
    positives, negatives = (train.outcomes == 1).sum(0), (train.outcomes == 0).sum(0)
    labels = [
        label for label in np.argsort(-positives, kind="stable")[:_MOST_LABELS] if positives[label] and negatives[label]
    ]
    shrink = min(1, len(train.values) / BENCHMARK_STAYS["train"])
    floors = settings.stays or [stays * shrink for stays in _PAPER_STAYS]

    def of_labels(given: int | None, papers: int) -> int:
        return given or max(1, math.ceil(papers * len(labels) / _PAPER_LABELS))

    means = np.nansum(train.values, 0) / np.maximum((~np.isnan(train.values)).sum(0), 1)
    train, tuning = (Variables(np.where(np.isnan(v.values), means, v.values), v.outcomes) for v in (train, tuning))
    best: dict[int, tuple[float, set[int]]] = {label: (-1.0, set()) for label in labels}
    rounds = []
    with step("Selecting labs", 3 * len(labels)) as advance:
        for floor, retry_below in zip(floors, (math.inf, *settings.retry_below_f1), strict=True):
            candidates = np.flatnonzero(measured > floor)
            for label in labels:
                if best[label][0] < retry_below and len(candidates):
                    tried = _important_labs(train, tuning, label, candidates, settings.top_variables, seed)
                    best[label] = tried if tried[0] > best[label][0] else best[label]
                advance(1)
            rounds.append(Counter(lab for _, important in best.values() for lab in important))
    hard = Counter(lab for f1, important in best.values() if f1 < settings.retry_below_f1[0] for lab in important)
    counts = pl.DataFrame(
        [(int(measured[lab]), rounds[0][lab], rounds[-1][lab], hard[lab]) for lab in range(len(measured))],
        dict.fromkeys(["stays", "first_round", "codes", "hard_codes"], pl.Int64),
        orient="row",
    )
    return counts.with_columns(
        chosen=(pl.col("first_round") >= of_labels(settings.codes_to_carry, 20))
        | (pl.col("codes") >= of_labels(settings.codes_to_keep, 10))
        | (pl.col("hard_codes") >= of_labels(settings.hard_codes_to_keep, 5))
    )


def _important_labs(
    train: Variables, tuning: Variables, label: int, candidates: NDArray[np.intp], top: int, seed: int
) -> tuple[float, set[int]]:
    def table(part: Variables) -> tuple[NDArray[np.float64], NDArray[np.int8]]:
        known = part.outcomes[:, label] >= 0
        return part.values[known][:, candidates].reshape(-1, 2 * len(candidates)), part.outcomes[known, label]

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fitted = LogisticRegression(l1_ratio=1, solver="liblinear", random_state=seed).fit(*table(train))
    variables, outcomes = table(tuning)
    f1 = 100 * f1_score(outcomes, fitted.predict(variables), zero_division=0) if len(outcomes) else 0.0
    sizes = np.abs(fitted.coef_[0])
    return f1, {int(candidates[at // 2]) for at in np.argsort(-sizes, kind="stable")[:top] if sizes[at] > 0}


def _variables(
    data: TrainingData,
    cohort: Cohort,
    labs: list[Signal],
    transforms: list[PowerTransformer],
    lookback: timedelta,
) -> Variables:
    by_row = {}
    for charts in data.timeline.charts(cohort.moments, pl.col("kind") == "lab"):
        signals = numbered(charts.events, labs)
        values = charts.events["numeric_value"].to_numpy().astype(float)
        for lab in np.unique(signals[signals >= 0]):
            values[signals == lab] = transforms[lab].transform(values[signals == lab, None])[:, 0].clip(-10, 10)
        drawn = charts.events["time"].to_physical().fill_null(0).to_numpy()
        for span in spans(charts, lookback):
            rows = span.events[signals[span.events] >= 0]
            rows = rows[np.lexsort((drawn[rows], signals[rows]))]
            present, first, counts = np.unique(signals[rows], return_index=True, return_counts=True)
            table = by_row[int(span.rows[-1])] = np.full((len(labs), 2), np.nan)
            table[present, 0] = np.bincount(signals[rows], values[rows], len(labs))[present] / counts
            change = values[rows[first + counts - 1]] - values[rows[first]]
            table[present, 1] = change / np.where(counts > 1, counts - 1, np.nan)
    order = sorted(by_row)
    return Variables(np.stack([by_row[row] for row in order]), cohort.outcomes[order].toarray())
