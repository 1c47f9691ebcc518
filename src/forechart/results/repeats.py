"""Average a metric over repeats: the seeds of a model, or the folds of a cross-validation."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from forechart.results.bootstrap import Estimate, Undefined

Estimates = dict[str, Estimate]  # by metric

_SEED_SUFFIX = re.compile(r"(?<=.)[-_]seed[-_]?\d+(?=/|$)")


def without_seed(model: str) -> str:
    """Return "trees" for "trees-seed2", and "old/trees" for "old-seed2/trees"."""
    return _SEED_SUFFIX.sub("", model)


def seeds_by_model(names: Iterable[str], seed_of: Mapping[str, str]) -> dict[str, list[str]]:
    """Group the names by the model that each is a seed of. A name that `seed_of` lacks stands for itself."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(seed_of.get(name, name), []).append(name)
    return groups


def mean_over(repeats: Sequence[Estimates]) -> tuple[Estimates, dict[str, float]]:
    """Return each metric's mean, resample by resample, and the sample standard deviation of its values.

    A metric that one repeat lacks has no mean, as the others alone may flatter the model.
    """
    means: Estimates = {}
    deviations = {}
    for metric in repeats[0]:
        estimates = [repeat.get(metric, Undefined("a seed or fold lacks it")) for repeat in repeats]
        if undefined := [estimate for estimate in estimates if isinstance(estimate, Undefined)]:
            means[metric] = undefined[0]
            continue
        stacked = np.array(estimates)
        means[metric] = stacked.mean(axis=0)
        if len(repeats) > 1 and not np.isnan(stacked[:, 0]).any():
            deviations[metric] = float(stacked[:, 0].std(ddof=1))
    return means, deviations
