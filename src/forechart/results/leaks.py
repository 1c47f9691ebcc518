"""The leak audit: is there one feature or note type that all but decides the outcome?"""

import numpy as np
import polars as pl
from scipy.stats import rankdata

from forechart.features.history import History
from forechart.features.signals import collect_signal_stats
from forechart.features.tabular import TabularFeatures
from forechart.timeline import Cohort, Timeline

DECISIVE = 0.95
_FEWEST_SUBJECTS = 10
_COVERAGE = 0.25
_MOMENTS = 5000
_SIGNALS = 3000
_LABELS = 200

LEAKS = pl.Schema({"label": pl.String(), "cutoff": pl.String(), "feature": pl.String(), "finding": pl.String()})


def audit(timeline: Timeline, train: Cohort, seed: int) -> pl.DataFrame:
    """Look at the count and latest value of every signal and note type, on training moments."""
    cutoff = train.cutoffs[0]
    train = train.take(np.flatnonzero((train.moments["cutoff"] == cutoff).to_numpy()))
    train = train.sample(_MOMENTS, seed)
    signals = collect_signal_stats(timeline, train.moments, pl.lit(True)).signals[:_SIGNALS]
    features = TabularFeatures(
        History(signals=signals, windows=[], lookback="0h", statistics=("count", "latest")), [], None
    )
    if not signals:
        return pl.DataFrame(schema=LEAKS)
    matrix = features.matrix(timeline, train.moments)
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
            findings.append((train.labels[label], cutoff, features.columns[column].source, finding))
    return pl.DataFrame(findings, LEAKS, orient="row").unique(["label", "feature"], keep="first", maintain_order=True)
