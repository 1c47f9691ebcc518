"""Find a single feature or note type that all but decides a label, and erasures that go with one."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.stats import fisher_exact, rankdata

from forechart.features.history import History
from forechart.features.signals import collect_signal_stats
from forechart.features.tabular import TabularFeatures
from forechart.results.leaks.finding import Finding
from forechart.timeline import Cohort, Timeline

_DECISIVE_AUROC = 0.95
_DECISIVE_PRECISION = 0.95
_MIN_RECALL = 0.25  # of a feature that is reported for its precision
_MIN_SUBJECTS = 10  # with each outcome
_MAX_MOMENTS = 5000
_MOMENTS_PER_CLASS, _MARGIN_OVER_SUPPRESSION = 200, 20
_MAX_SIGNALS = 3000
_MAX_LABELS = 200
_ERASURE_SIGNIFICANCE = 0.01
_FIX = "Check that it is not recorded because the outcome is already known."


def decisive_features(timeline: Timeline, train: Cohort, seed: int, suppress_up_to: int) -> Iterator[Finding]:
    """Yield the signals and note types whose count or latest value alone all but decides a label.

    The check covers the commonest labels, on a sample of the training moments at the first cutoff.
    """
    cutoff = train.cutoffs[0]
    at_first_cutoff = np.flatnonzero((train.moments["cutoff"] == cutoff).to_numpy())
    sample = train.take(at_first_cutoff).sample(_MAX_MOMENTS, seed)
    labels = np.argsort(-sample.class_counts()[0], kind="stable")[:_MAX_LABELS]
    some = _some_of_each_class(sample, labels, seed, max(_MOMENTS_PER_CLASS, _MARGIN_OVER_SUPPRESSION * suppress_up_to))
    stats = collect_signal_stats(timeline, some, pl.lit(True), suppress_up_to, sample_values=False)
    signals = stats.signals[:_MAX_SIGNALS]
    if not signals:
        return
    history = History(signals=signals, windows=[], lookback="0h", statistics=("count", "latest"))
    features = TabularFeatures(history, [], None)
    matrix = features.rows(timeline, sample.moments).dense
    is_present = np.nan_to_num(matrix) != 0
    ranks = _centred_ranks(matrix)
    subjects = sample.moments["subject_id"].rank("dense").to_numpy()

    min_subjects = max(_MIN_SUBJECTS, suppress_up_to + 1)
    for label in labels:
        for column, finding in _decisive_columns(sample.outcome(label), subjects, ranks, is_present, min_subjects):
            text = f"For '{sample.labels[label]}', this {finding}. {_FIX}"
            yield Finding("warn", "decisive_feature", features.columns[column].source, text)


def _some_of_each_class(sample: Cohort, labels: NDArray[np.intp], seed: int, count: int) -> pl.DataFrame:
    """Return up to `count` moments with each label's outcome, and as many without.

    A decisive signal is common in one class, so these few show which signals are worth testing.
    """
    shuffled = np.random.default_rng(seed).permutation(sample.moments.height)
    by_class = [shuffled[sample.outcome(label)[shuffled] == outcome][:count] for label in labels for outcome in (0, 1)]
    return sample.moments[np.unique(np.concatenate(by_class))]


def uneven_erasures(erased: pl.DataFrame, train: Cohort) -> Iterator[Finding]:
    """Yield the labels whose outcome goes with having had a diagnosis taken back.

    An export that does not date the change leaves such a diagnosis out of earlier moments too, which shows the future.
    """
    subjects = train.moments["subject_id"]
    labels = np.argsort(-train.class_counts()[0], kind="stable")[:_MAX_LABELS]
    for (table,), facts in erased.group_by("table"):
        for label in labels:
            outcomes = pl.DataFrame({"subject_id": subjects, "outcome": train.outcome(label)}).filter(
                pl.col("outcome") >= 0
            )
            by_subject = outcomes.group_by("subject_id").agg(pl.col("outcome").max())
            is_positive = by_subject["outcome"] == 1
            has_erasure = by_subject["subject_id"].is_in(facts["subject_id"].implode())
            counts = [[(a & b).sum() for b in (has_erasure, ~has_erasure)] for a in (is_positive, ~is_positive)]
            odds_ratio, p_value = fisher_exact(counts)
            if p_value < _ERASURE_SIGNIFICANCE / len(labels):
                yield Finding(
                    "warn",
                    "erased_facts",
                    table,
                    f"Refuted or withdrawn resources are left out of the whole chart "
                    f"{'more' if odds_ratio > 1 else 'less'} often with '{train.labels[label]}'. "
                    "Export the date on which each was taken back.",
                )


def _centred_ranks(matrix: NDArray[np.floating]) -> NDArray[np.floating]:
    """Rank the values in each column, and subtract the column's middle rank.

    A missing value takes the middle rank, so only a feature that most moments have can decide by its size.
    """
    ranks = rankdata(matrix, axis=0, nan_policy="omit").astype(np.float32)
    values_per_column = (~np.isnan(matrix)).sum(0)
    middle_ranks = (values_per_column + 1) / 2
    centred: NDArray[np.floating] = np.nan_to_num(ranks - middle_ranks)
    return centred


def _decisive_columns(
    outcomes: NDArray[np.integer],
    subjects: NDArray[np.integer],
    ranks: NDArray[np.floating],
    is_present: NDArray[np.bool_],
    min_subjects: int,
) -> Iterator[tuple[int, str]]:
    """Yield each feature column that decides one label by its size or by its presence, with a phrase that says how."""
    positive, negative = outcomes == 1, outcomes == 0
    if min(len(set(subjects[positive])), len(set(subjects[negative]))) < min_subjects:
        return
    # The Mann-Whitney form of the AUROC, in whichever direction makes it above 0.5.
    aurocs = 0.5 + np.abs(ranks[positive].mean(0) - ranks[negative].mean(0)) / len(ranks)
    decides_by_size = aurocs >= _DECISIVE_AUROC

    true_positives = is_present[positive].sum(0)
    false_positives = is_present[negative].sum(0)
    precisions = true_positives / np.maximum(true_positives + false_positives, 1)
    # Any feature has a high precision for a very common outcome, so it must also be halfway from the prevalence to 1.
    min_precision = max(_DECISIVE_PRECISION, (1 + positive.mean()) / 2)
    decides_by_presence = (precisions >= min_precision) & (true_positives >= _MIN_RECALL * positive.sum())

    for column in np.flatnonzero(decides_by_size | decides_by_presence).tolist():
        if decides_by_size[column]:
            yield column, f"alone has an AUROC of {_DECISIVE_AUROC} or more"
        elif len(set(subjects[positive & is_present[:, column]])) >= min_subjects:
            yield column, f"is followed by the outcome at least {_DECISIVE_PRECISION:.0%} of the time"
