"""Suppress the means over seeds and folds, and the paired differences. `run` and `evaluate` both show them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import polars as pl

from forechart.results.differences import COMPARED_METRICS
from forechart.results.shareable import estimates
from forechart.results.shareable.estimates import ESTIMATE, EXACT, RANGE, ROUGH, Row
from forechart.results.suppression import WITHHELD, Suppression
from forechart.results.tables import PLACE, MetricTables
from forechart.typed_tables import FLAG, NUMBER, TEXT, Tables, table, where

_DECIMALS = 3
_DECIMALS_OF_SMALL_FOLDS = 2
_KEY = (*PLACE, "subgroup", "metric")

_Shown = dict[tuple[str, ...], Row]  # by _KEY


@dataclass(frozen=True)
class ComparisonTables(Tables):
    """What may be shown of how models compare. A model that has several seeds is their mean, with its `sd`."""

    metrics: pl.DataFrame = table(**PLACE, subgroup=TEXT, metric=TEXT, **ESTIMATE, reason=TEXT)
    sizes: pl.DataFrame = table(**PLACE, subjects=TEXT, moments=TEXT, positives=TEXT)  # the last two, for one label
    differences: pl.DataFrame = table(**PLACE, minus=TEXT, metric=TEXT, **ESTIMATE, subjects=TEXT)
    # Per 1,000 moments. `is_own` marks the split's own prevalence.
    alarms: pl.DataFrame = table(**PLACE, prevalence=NUMBER, is_own=FLAG, metric=TEXT, **ESTIMATE)
    too_few: pl.DataFrame = table(split=TEXT, cutoff=TEXT, subgroup=TEXT)  # left out of `metrics`, and may be named
    # In these two, `repeat` is a seed's name or a fold's, and is null for their mean.
    seeds: pl.DataFrame = table(**PLACE, repeat=TEXT, metric=TEXT, **ESTIMATE, reason=TEXT)
    folds: pl.DataFrame = table(**PLACE, repeat=TEXT, metric=TEXT, **ESTIMATE, reason=TEXT)


def compare(
    shown: ComparisonTables, exact: MetricTables, seed_of: Mapping[str, str], suppression: Suppression
) -> ComparisonTables:
    """Complete the tables, given the `metrics` and `sizes` that may be shown of each model and seed.

    A mean or a difference is shown no more exactly than the figures that it is made of.
    """
    by_model: dict[tuple[str, ...], list[Row]] = {}
    for row in shown.metrics.iter_rows(named=True):
        by_model.setdefault(_key(row | {"model": seed_of.get(row["model"], row["model"])}), []).append(row)
    means = {_key(row): row for row in exact.seed_means.iter_rows(named=True)}
    places = shown.metrics.select(*PLACE).unique().iter_rows()
    seed_counts: Counter[tuple[str, ...]] = Counter(
        (seed_of.get(name, name), split, cutoff) for name, split, cutoff in places
    )

    metrics: _Shown = {}
    seeds: list[Row] = []
    for key, rows in by_model.items():
        if seed_counts[key[:3]] == 1:
            metrics[key] = rows[0] | {"model": key[0]}
        elif key in means and len(rows) == seed_counts[key[:3]]:
            metrics[key] = _mean(means[key], rows)
            if key[3] == "all":
                seeds += [*(row | {"model": key[0], "repeat": row["model"]} for row in rows), metrics[key]]
    sizes = shown.sizes.with_columns(pl.col("model").replace(dict(seed_of)))
    return ComparisonTables.from_rows(
        metrics=metrics.values(),
        sizes=_sizes(sizes).iter_rows(),
        differences=_differences(exact.differences, metrics, suppression),
        seeds=seeds,
        folds=_folds(exact, metrics, suppression),
    )


def _key(row: Row) -> tuple[str, ...]:
    return tuple(row.get(name, "all") for name in _KEY)


def _is_exact(row: Row, metrics: _Shown) -> bool:
    """Return whether the model's overall figure for the row's metric is shown as it is."""
    return metrics.get(_key(row), {}).get("form") == EXACT


def _mean(mean: Row, seeds: Sequence[Row]) -> Row:
    forms = {seed["form"] for seed in seeds}
    decimals = min((seed["decimals"] for seed in seeds if seed["decimals"] is not None), default=None)
    if mean["value"] is None:
        return estimates.exact(mean)
    if WITHHELD in forms:
        return estimates.withheld(mean)
    if RANGE in forms:
        ends = [fmean(seed[end if seed["form"] == RANGE else "value"] for seed in seeds) for end in ("low", "high")]
        return estimates.in_range(mean, ends)
    if ROUGH in forms:
        return estimates.rough(mean | {"value": fmean(seed["value"] for seed in seeds)}, 10 ** -(decimals or 0))
    return estimates.exact(mean) if decimals is None else estimates.rounded(mean, decimals)


def _sizes(sizes: pl.DataFrame) -> pl.DataFrame:
    """Return each model's counts. It has none if its seeds were evaluated on different subjects."""
    counts = pl.exclude(*PLACE)
    return sizes.group_by(*PLACE, maintain_order=True).agg(pl.when(counts.n_unique() == 1).then(counts.first()))


def _differences(differences: pl.DataFrame, metrics: _Shown, suppression: Suppression) -> Iterator[Row]:
    for row in differences.iter_rows(named=True):
        shares_few = suppression.is_small(row["positive_subjects"], row["negative_subjects"])
        if shares_few or not (_is_exact(row, metrics) and _is_exact(row | {"model": row["minus"]}, metrics)):
            yield estimates.withheld(row) | {"subjects": WITHHELD}
        else:
            yield estimates.rounded(row, _DECIMALS) | {"subjects": suppression.count(row["subjects"])}


def _folds(exact: MetricTables, metrics: _Shown, suppression: Suppression) -> Iterator[Row]:
    """Yield each fold's figures, and then their mean.

    A fold's AUPRC or Brier score can tell its number of cases, and so can the mean with those of the other folds. So
    if one fold has few subjects of either outcome, only the mean AUROC is shown, with fewer decimals.
    """
    has_one_label = "auroc" in exact.folds["metric"]
    for mean in exact.fold_means.iter_rows(named=True):
        metric = mean["metric"]
        # A fold's true and false positives are too often few to be shown.
        if suppression.limit and (metric not in COMPARED_METRICS or metric.endswith("f1")):
            continue
        folds = where(exact.folds, **{name: mean[name] for name in (*PLACE, "metric")})
        positives = folds["positive_subjects"]
        negatives = folds["subjects"] - positives if has_one_label else folds["subjects"]
        has_small_fold = suppression.is_small(*positives, *negatives)
        is_shown = _is_exact(mean, metrics)
        for fold in folds.drop("sd").iter_rows(named=True):
            row = fold | {"repeat": fold["fold"]}
            yield estimates.rounded(row, _DECIMALS) if is_shown and not has_small_fold else estimates.withheld(row)
        if is_shown and not has_small_fold:
            yield estimates.rounded(mean, _DECIMALS)
        elif is_shown and "auroc" in metric:
            yield estimates.rounded(mean, _DECIMALS_OF_SMALL_FOLDS)
        else:
            yield estimates.withheld(mean)
