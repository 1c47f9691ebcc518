"""Choosing labs: by name, or by the paper's rounds of L1 logistic regression (section 3.1)."""

import math
import warnings
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.preprocessing import PowerTransformer

from forechart.codes.benchmark import BENCHMARK_STAYS
from forechart.errors import StudyError
from forechart.features.signals import Signal, SignalStats, signal_indices
from forechart.features.spans import spans
from forechart.models.estimator import TrainingData
from forechart.models.mihst.settings import LabSelection
from forechart.progress import step
from forechart.study.section import suggestion
from forechart.timeline import Cohort

PAPER_LABS = (
    *("Sodium", "Hemoglobin", "Hematocrit", "Chloride", "Bicarbonate", "Anion Gap", "Urea Nitrogen", "pH"),
    *("MCHC", "Creatinine", "Red Blood Cells", "PT", "pO2", "INR(PT)", "Asparate Aminotransferase (AST)", "MCH"),
    *("MCV", "Alveolar-arterial Gradient", "Required O2", "Neutrophils", "Calculated Total CO2", "Bilirubin, Total"),
)
# The paper's thresholds, which are scaled to the number of stays and labels at hand.
_PAPER_MIN_STAYS = (5000, 2000, 500)  # in each round, a lab is a candidate if more stays than this measure it
_PAPER_CODES_TO_CARRY, _PAPER_CODES_TO_KEEP, _PAPER_HARD_CODES_TO_KEEP = 20, 10, 5
_PAPER_LABELS = 50

_MAX_LABELS = 200
_MAX_SUGGESTED_LABS = 30
_MAX_Z_SCORE = 10
_VARIABLES_PER_LAB = 2
_MEAN, _MEAN_CHANGE = range(_VARIABLES_PER_LAB)


def named_labs(
    names: tuple[str, ...], stats: SignalStats, descriptions: dict[str, str], *, all_needed: bool
) -> list[Signal]:
    """Find labs by code or description. A bare name means the blood test, never its namesake in urine."""
    labs = [signal for signal in stats.signals if signal.kind == "lab"]

    def spellings(lab: Signal) -> set[str]:
        return {lab.code.lower(), lab.code.partition("/")[2].lower(), descriptions.get(lab.code, "").lower()}

    chosen: list[Signal] = []
    for name in names:
        wanted = {name.lower(), f"{name.lower()} (blood)"}
        matching = [lab for lab in labs if wanted & spellings(lab)]
        if not matching and all_needed:
            known = sorted({descriptions.get(lab.code, lab.code).lower() for lab in labs[:_MAX_SUGGESTED_LABS]})
            raise StudyError(f"labs: no lab of the training data is named '{name}'.", suggestion(name, known))
        chosen += matching
    return chosen


@dataclass(frozen=True)
class LabVariables:
    """The regressions' inputs and outcomes, with one row per stay."""

    values: NDArray[np.float64]  # [stays, labs, 2]: the mean and the mean successive difference
    outcomes: NDArray[np.int8]  # [stays, labels]


class _LabelFit(NamedTuple):
    """The result of one label's regression."""

    f1: float  # on the tuning stays, in percent
    important_labs: set[int]


def select_labs(
    data: TrainingData, stats: SignalStats, settings: LabSelection, lookback: timedelta
) -> tuple[list[Signal], pl.DataFrame]:
    """Select labs by the paper's method. Return them, and the report's table of them."""
    labs = [signal for signal in stats.signals if signal.kind == "lab" and signal.numeric]
    labs = [lab for lab in labs if np.ptp(stats.values[lab.key]) > 0]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        transforms = [PowerTransformer().fit(stats.values[lab.key].astype(float)[:, None]) for lab in labs]
        train = _variables(data, data.train, labs, transforms, lookback)
        tuning = _variables(data, data.tuning, labs, transforms, lookback) if data.tuning.moments.height else train
    names = pl.Series([lab.name for lab in labs], dtype=pl.String)
    counts = score_labs(train, tuning, settings, data.seed).with_columns(lab=names)
    chosen = [lab for lab, is_chosen in zip(labs, counts["chosen"], strict=True) if is_chosen]
    table = counts.filter("chosen").select("lab", "stays", "codes", "hard_codes")
    return chosen, table.sort("codes", "lab", descending=[True, False])


def score_labs(train: LabVariables, tuning: LabVariables, settings: LabSelection, seed: int) -> pl.DataFrame:
    """Return one row per lab: how many `stays` measure it, how many labels it matters to, and whether it is `chosen`.

    Labels are counted after the `first_round`, after the last (`codes`), and among those still predicted badly
    (`hard_codes`). A lab is chosen if any of the three counts reaches its threshold.
    """
    stays_per_lab = (~np.isnan(train.values[..., _MEAN])).sum(0)
    labels = _commonest_labels(train.outcomes)
    first_fits, *_, last_fits = _run_rounds(train, tuning, labels, stays_per_lab, settings, seed)
    hard_fits = [fit for fit in last_fits if fit.f1 < settings.retry_below_f1[0]]

    def labels_per_lab(fits: list[_LabelFit]) -> list[int]:
        uses = Counter(lab for fit in fits for lab in fit.important_labs)
        return [uses[lab] for lab in range(len(stays_per_lab))]

    def threshold(setting: int | None, in_paper: int) -> int:
        return setting or max(1, math.ceil(in_paper * len(labels) / _PAPER_LABELS))

    columns = {
        "stays": stays_per_lab.tolist(),
        "first_round": labels_per_lab(first_fits),
        "codes": labels_per_lab(last_fits),
        "hard_codes": labels_per_lab(hard_fits),
    }
    return pl.DataFrame(columns, dict.fromkeys(columns, pl.Int64)).with_columns(
        chosen=(pl.col("first_round") >= threshold(settings.codes_to_carry, _PAPER_CODES_TO_CARRY))
        | (pl.col("codes") >= threshold(settings.codes_to_keep, _PAPER_CODES_TO_KEEP))
        | (pl.col("hard_codes") >= threshold(settings.hard_codes_to_keep, _PAPER_HARD_CODES_TO_KEEP))
    )


def _commonest_labels(outcomes: NDArray[np.int8]) -> list[int]:
    """Return the labels with the most positives, less any that have only one class."""
    positives, negatives = (outcomes == 1).sum(0), (outcomes == 0).sum(0)
    commonest = np.argsort(-positives, kind="stable")[:_MAX_LABELS]
    return [label for label in commonest if positives[label] and negatives[label]]


def _run_rounds(
    train: LabVariables,
    tuning: LabVariables,
    labels: list[int],
    stays_per_lab: NDArray[np.int64],
    settings: LabSelection,
    seed: int,
) -> list[list[_LabelFit]]:
    """Return each label's best fit after each round. Later rounds add rarer labs, for labels whose F1 is still low."""
    cohort_fraction = min(1, len(train.values) / BENCHMARK_STAYS["train"])
    min_stays_per_round = settings.stays or [stays * cohort_fraction for stays in _PAPER_MIN_STAYS]
    retry_below_per_round = (math.inf, *settings.retry_below_f1)
    train, tuning = _impute_means(train, tuning)

    best = {label: _LabelFit(-1.0, set()) for label in labels}
    rounds = []
    with step("Selecting labs", len(min_stays_per_round) * len(labels)) as advance:
        for min_stays, retry_below in zip(min_stays_per_round, retry_below_per_round, strict=True):
            candidates = np.flatnonzero(stays_per_lab > min_stays)
            for label in labels:
                if best[label].f1 < retry_below and len(candidates):
                    fit = _fit_label(train, tuning, label, candidates, settings.top_variables, seed)
                    if fit.f1 > best[label].f1:
                        best[label] = fit
                advance(1)
            rounds.append(list(best.values()))
    return rounds


def _impute_means(train: LabVariables, tuning: LabVariables) -> tuple[LabVariables, LabVariables]:
    """Replace each missing value with its variable's mean in training."""
    means = np.nansum(train.values, 0) / np.maximum((~np.isnan(train.values)).sum(0), 1)

    def impute(variables: LabVariables) -> LabVariables:
        return LabVariables(np.where(np.isnan(variables.values), means, variables.values), variables.outcomes)

    return impute(train), impute(tuning)


def _fit_label(
    train: LabVariables, tuning: LabVariables, label: int, candidates: NDArray[np.intp], top_variables: int, seed: int
) -> _LabelFit:
    """Fit one label's L1 logistic regression. Its important labs are those with the largest coefficients."""

    def matrix_and_outcomes(variables: LabVariables) -> tuple[NDArray[np.float64], NDArray[np.int8]]:
        is_known = variables.outcomes[:, label] >= 0
        matrix = variables.values[is_known][:, candidates].reshape(-1, _VARIABLES_PER_LAB * len(candidates))
        return matrix, variables.outcomes[is_known, label]

    model = LogisticRegression(l1_ratio=1, solver="liblinear", random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(*matrix_and_outcomes(train))
    matrix, outcomes = matrix_and_outcomes(tuning)
    f1 = 100 * f1_score(outcomes, model.predict(matrix), zero_division=0) if len(outcomes) else 0.0
    magnitudes = np.abs(model.coef_[0])
    largest = np.argsort(-magnitudes, kind="stable")[:top_variables]
    return _LabelFit(
        f1, {int(candidates[column // _VARIABLES_PER_LAB]) for column in largest if magnitudes[column] > 0}
    )


def _variables(
    data: TrainingData,
    cohort: Cohort,
    labs: list[Signal],
    transforms: list[PowerTransformer],
    lookback: timedelta,
) -> LabVariables:
    """Summarise each stay's power-transformed results, as its last moment sees them."""
    summaries = {}  # by the cohort's row
    for charts in data.timeline.charts(cohort.moments, pl.col("kind") == "lab"):
        signals = signal_indices(charts.events, labs)
        values = charts.events["numeric_value"].to_numpy().astype(float)
        for lab in np.unique(signals[signals >= 0]):
            is_lab = signals == lab
            z_scores = transforms[lab].transform(values[is_lab, None])[:, 0]
            values[is_lab] = z_scores.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
        times = charts.events["time"].to_physical().fill_null(0).to_numpy()
        for span in spans(charts, lookback):
            rows = span.events[signals[span.events] >= 0]
            rows = rows[np.lexsort((times[rows], signals[rows]))]
            summaries[int(span.rows[-1])] = _summarise_stay(signals[rows], values[rows], len(labs))
    order = sorted(summaries)
    return LabVariables(np.stack([summaries[row] for row in order]), cohort.outcomes[order].toarray())


def _summarise_stay(signals: NDArray[np.int32], values: NDArray[np.float64], lab_count: int) -> NDArray[np.float64]:
    """Return each lab's mean and mean successive difference, from results sorted by lab and then by time."""
    measured, firsts, counts = np.unique(signals, return_index=True, return_counts=True)
    summary = np.full((lab_count, _VARIABLES_PER_LAB), np.nan)
    summary[measured, _MEAN] = np.bincount(signals, values, lab_count)[measured] / counts
    total_change = values[firsts + counts - 1] - values[firsts]
    summary[measured, _MEAN_CHANGE] = total_change / np.where(counts > 1, counts - 1, np.nan)
    return summary
