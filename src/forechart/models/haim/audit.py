"""The leak audit: is there one feature or note type that all but decides the outcome?"""

import numpy as np
import polars as pl
from scipy.stats import rankdata
from sklearn.metrics import roc_auc_score

from forechart.features.history import History
from forechart.features.signals import collect_signal_stats
from forechart.features.tabular import TabularFeatures
from forechart.models.estimator import TrainingData
from forechart.models.haim.learners import Linear, Outcomes
from forechart.models.haim.search import Part, grouped_folds

DECISIVE = 0.95
_FEWEST_SUBJECTS = 10
_COVERAGE = 0.25
_MOMENTS = 5000
_SIGNALS = 3000
_LABELS = 200

FINDINGS = pl.Schema({"label": pl.String(), "cutoff": pl.String(), "feature": pl.String(), "finding": pl.String()})


def audit(data: TrainingData, cutoff: str | None) -> pl.DataFrame:
    """Look at the count and latest value of every signal and note type, on training moments."""
    train = data.train
    if cutoff:
        train = train.take(np.flatnonzero((train.moments["cutoff"] == cutoff).to_numpy()))
    train = train.sample(_MOMENTS, data.seed)
    signals = collect_signal_stats(data.timeline, train.moments, pl.lit(True)).signals[:_SIGNALS]
    features = TabularFeatures(
        History(signals=signals, windows=[], lookback="0h", statistics=("count", "latest")), [], None
    )
    if not signals:
        return pl.DataFrame(schema=FINDINGS)
    matrix = features.matrix(data.timeline, train.moments)
    present = np.nan_to_num(matrix) != 0
    ranks = rankdata(matrix, axis=0, nan_policy="omit").astype(np.float32)
    # A missing value takes the middle rank, so only a feature that most moments have can decide by its size.
    ranks = np.nan_to_num(ranks - ((~np.isnan(matrix)).sum(0) + 1) / 2)
    subjects = train.moments["subject_id"].rank("dense").to_numpy()

    findings = []
    for label in np.argsort(-train.class_counts()[0], kind="stable")[:_LABELS]:
        outcomes = train.outcome(label)
        positive, negative = outcomes == 1, outcomes == 0
        if min(len(set(subjects[positive])), len(set(subjects[negative]))) < _FEWEST_SUBJECTS:
            continue
        aurocs = 0.5 + np.abs(ranks[positive].mean(0) - ranks[negative].mean(0)) / len(matrix)
        with_it = present[positive].sum(0)
        precisions = with_it / np.maximum(with_it + present[negative].sum(0), 1)
        gives_away = (precisions >= max(DECISIVE, (1 + positive.mean()) / 2)) & (with_it >= _COVERAGE * positive.sum())
        for column in np.flatnonzero((aurocs >= DECISIVE) | gives_away):
            if aurocs[column] >= DECISIVE:
                finding = f"alone has an AUROC of {aurocs[column]:.2f}"
            elif len(set(subjects[positive & present[:, column]])) >= _FEWEST_SUBJECTS:
                finding = f"is followed by the outcome {precisions[column]:.0%} of the time"
            else:
                continue
            findings.append((train.labels[label], cutoff or "all", features.columns[column].source, finding))
    return pl.DataFrame(findings, FINDINGS, orient="row").unique(
        ["label", "feature"], keep="first", maintain_order=True
    )


def telling_note_types(features: TabularFeatures, part: Part, outcomes: Outcomes, seed: int) -> list[str]:
    """Warnings for note types whose wording alone separates the classes, in subjects that it was not fitted on."""
    warnings = []
    for name in features.notes.names if features.notes else ():
        columns = np.flatnonzero([column.source == name for column in features.columns])
        rows = np.flatnonzero(~np.isnan(part.matrix[:, columns[0]]) & (outcomes >= 0))
        rows = np.random.default_rng(seed).permutation(rows)[:_MOMENTS]
        sample, own = (
            Part(part.matrix[np.ix_(rows, columns)], part.groups[rows], np.ones(len(rows))),
            outcomes[rows],
        )
        if sample.has_enough_per_class(own, 2 * _FEWEST_SUBJECTS):
            inner, outer = grouped_folds(own, sample.groups, 2, seed)[0]
            scores = Linear.fit(sample.matrix[inner], own[inner], {"C": 1}, sample.weights[inner]).predict(
                sample.matrix[outer]
            )
            if (auroc := roc_auc_score(own[outer], scores)) >= DECISIVE:
                warnings.append(f"Possible leak: the wording of '{name}' alone has an AUROC of {auroc:.2f}.")
    return warnings
