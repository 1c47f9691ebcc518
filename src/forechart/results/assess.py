"""Compute every table of results from a table of predictions. All models are scored on the same resamples."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from forechart.progress import step
from forechart.results import one_label, several_labels
from forechart.results.bootstrap import Resamples, Undefined, summarise
from forechart.results.differences import COMPARED_METRICS, Measured, paired_differences
from forechart.results.lead_time import lead_times
from forechart.results.left_out import count_left_out
from forechart.results.operating_points import confusion_matrix, operating_points
from forechart.results.repeats import Estimates, mean_over, seeds_by_model
from forechart.results.scored import Scored
from forechart.results.subgroups import reading_order, subgroup_column, subgroups
from forechart.results.tables import MetricTables

_Row = dict[str, Any]


@dataclass(frozen=True)
class AssessmentSettings:
    """The settings of an evaluation."""

    resamples: int = 1000
    seed: int = 0
    thresholds: Mapping[str, float | Undefined] = field(default_factory=dict)  # by model, on probability
    prevalence: float | None = None
    subgroups: Sequence[str] = ()  # the characteristics, each in its `subgroup_column`
    headline_only: bool = False  # only the headline metric
    seed_of: Mapping[str, str] = field(default_factory=dict)  # the model that each name is a seed of


class Subset(NamedTuple):
    """The estimates in all of a model's predictions, in a subgroup or in a fold, and the subjects behind them."""

    estimates: Estimates
    subjects: int
    positive_subjects: int
    deviations: dict[str, float]  # if the estimates are means

    @classmethod
    def of(cls, scored: Scored, estimates: Estimates) -> "Subset":
        return cls(estimates, len(np.unique(scored.subject)), len(np.unique(scored.subject[scored.positive])), {})

    @classmethod
    def mean(cls, repeats: Sequence["Subset"]) -> "Subset":
        """Average seeds or folds. The counts are those of the smallest."""
        means, deviations = mean_over([repeat.estimates for repeat in repeats])
        subjects, positives = min(one.subjects for one in repeats), min(one.positive_subjects for one in repeats)
        return cls(means, subjects, positives, deviations)

    def rows(self, **keys: object) -> Iterator[_Row]:
        counts = {"subjects": self.subjects, "positive_subjects": self.positive_subjects}
        for metric, estimate in self.estimates.items():
            yield keys | {"metric": metric, "sd": self.deviations.get(metric)} | summarise(estimate) | counts


class _ModelResults(NamedTuple):
    overall: Measured
    subgroups: dict[str, Subset]  # "all" is the first
    folds: dict[str, Subset]
    tables: MetricTables


def assess(predictions: pl.LazyFrame, settings: AssessmentSettings) -> MetricTables:
    """Compute every table of results, reading one model, split and cutoff at a time."""
    labels = predictions.select(pl.col("label").unique()).collect()["label"].sort().to_list()
    parts = [MetricTables(left_out=count_left_out(predictions, len(labels)))]
    predictions = predictions.drop_nulls(["score", "outcome"])
    keys = predictions.select("split", "cutoff", "model").unique(maintain_order=True).collect()
    with step("Evaluating", keys.height) as advance:
        for (split, cutoff), models in keys.group_by("split", "cutoff", maintain_order=True):
            rows = predictions.filter(pl.col("split") == split, pl.col("cutoff") == cutoff)
            sample = Predictions(rows, {"split": split, "cutoff": cutoff}, labels, settings)
            results = {}
            for model in models["model"]:
                results[model] = sample.assess(model)
                advance(1)
            parts += [*(one.tables for one in results.values()), sample.compare(results)]
    return MetricTables.concat(parts)


@dataclass(frozen=True)
class Predictions:
    """All models' predictions in one split and cutoff."""

    predictions: pl.LazyFrame
    place: dict[str, str]
    labels: list[str]
    settings: AssessmentSettings

    @cached_property
    def subjects(self) -> pl.Series:
        return self.predictions.select(pl.col("subject_id").unique()).collect()["subject_id"].sort()

    @cached_property
    def resamples(self) -> Resamples:
        return Resamples.of(self.predictions, self.settings.resamples, self.settings.seed)

    @property
    def has_one_label(self) -> bool:
        return len(self.labels) == 1

    def load(self, model: str) -> pl.DataFrame:
        """Load the columns that metrics need, with subjects, labels and moments as integers."""
        schema = self.predictions.collect_schema()
        groups = [*map(subgroup_column, self.settings.subgroups), *(["fold"] if "fold" in schema else [])]
        rows = self.predictions.filter(pl.col("model") == model).select(
            "score",
            "probability",
            "outcome",
            *(["prediction_time", "onset_time"] if self.has_one_label and "onset_time" in schema else []),
            *(["flag"] if schema.get("flag") == pl.Boolean else []),
            *(pl.col(name).cast(pl.String).cast(pl.Categorical) for name in groups),
            subject=pl.col("subject_id").cast(pl.Enum(self.subjects)).to_physical().cast(pl.UInt32),
            label_number=pl.col("label").cast(pl.Enum(self.labels)).to_physical().cast(pl.UInt32),
            moment=pl.struct("subject_id", "stay_id", "prediction_time").hash(0),
        )
        return rows.collect()

    def assess(self, model: str) -> _ModelResults:
        """Evaluate one model: overall, in each subgroup and in each fold."""
        rows, keys = self.load(model), {"model": model, **self.place}
        scored, threshold = Scored.of(rows), self.settings.thresholds.get(model, one_label.NO_THRESHOLD)
        tables: dict[str, pl.DataFrame] = {}
        if self.settings.headline_only:
            estimates, folds = self.headline(scored), {}
        else:
            estimates, tables = self._all_metrics(rows, scored, threshold)
            folds = dict(self._folds(rows, scored, threshold))
        subsets = {"all": Subset.of(scored, estimates), **dict(self._subgroups(rows, scored, threshold))}
        overall = Measured.of(rows, estimates)
        listed = MetricTables.from_rows(
            metrics=(row for name, subset in subsets.items() for row in subset.rows(**keys, subgroup=name)),
            sizes=[keys | overall.counts],
        )
        columns = {name: pl.lit(value) for name, value in keys.items()}
        placed = MetricTables(**{name: table.with_columns(**columns) for name, table in tables.items() if table.height})
        return _ModelResults(overall, subsets, folds, MetricTables.concat([listed, placed]))

    def compare(self, results: dict[str, _ModelResults]) -> MetricTables:
        """Average each model's seeds and folds, and subtract each model from each other."""
        seeds = seeds_by_model(results, self.settings.seed_of)
        seed_means: list[_Row] = []
        folds: list[_Row] = []
        fold_means: list[_Row] = []
        for model, names in seeds.items():
            keys = {"model": model, **self.place}
            if len(names) > 1:
                for subgroup, mean in _means([results[name].subgroups for name in names]).items():
                    seed_means += mean.rows(**keys, subgroup=subgroup)
            if by_fold := _means([results[name].folds for name in names]):
                folds += (row for fold, mean in by_fold.items() for row in mean.rows(**keys, fold=fold))
                fold_means += Subset.mean(list(by_fold.values())).rows(**keys, subgroup="all")
        measured = {name: one.overall for name, one in results.items()}
        differences = paired_differences(seeds, measured, self.load, lambda rows: self._compared(Scored.of(rows)))
        return MetricTables.from_rows(
            seed_means=seed_means,
            folds=folds,
            fold_means=fold_means,
            differences=(row | self.place for row in differences),
        )

    def headline(self, scored: Scored) -> Estimates:
        """Compute the metrics of ranking alone, among which is the headline metric."""
        metrics = one_label.ranking_metrics if self.has_one_label else several_labels.micro_metrics
        return metrics(scored, self.resamples)

    def _compared(self, scored: Scored) -> Estimates:
        """Compute the metrics by which models are compared, none of which needs a model's own threshold."""
        if self.has_one_label:
            estimates = self.headline(scored) | one_label.subject_metrics(scored, self.resamples)
            estimates |= one_label.calibration_metrics(scored, self.resamples, self.settings.prevalence)
        else:
            estimates, _ = several_labels.coding_metrics(scored, self.resamples, self.labels, one_label.NO_THRESHOLD)
        return {metric: estimates[metric] for metric in COMPARED_METRICS if metric in estimates}

    def _all_metrics(
        self, rows: pl.DataFrame, scored: Scored, threshold: float | Undefined
    ) -> tuple[Estimates, dict[str, pl.DataFrame]]:
        """Compute a model's overall estimates, and its other `MetricTables` by name."""
        resamples, prevalence = self.resamples, self.settings.prevalence
        tables = {
            "operating_points": operating_points(scored, threshold, prevalence, one_label=self.has_one_label),
            "confusion": confusion_matrix(scored, threshold),
        }
        if not self.has_one_label:
            estimates, tables["labels"] = several_labels.coding_metrics(scored, resamples, self.labels, threshold)
            return estimates | one_label.calibration_metrics(scored, resamples, None), tables
        estimates = self.headline(scored) | one_label.subject_metrics(scored, resamples)
        estimates |= one_label.threshold_metrics(scored, resamples, threshold, prevalence)
        estimates |= one_label.calibration_metrics(scored, resamples, prevalence)
        if "onset_time" in rows.columns and rows["onset_time"].is_not_null().any():
            lead_time_estimates, tables["lead_times"] = lead_times(rows, resamples, scored.flagged(threshold))
            estimates |= lead_time_estimates
        return estimates, tables

    def _subgroups(
        self, rows: pl.DataFrame, scored: Scored, threshold: float | Undefined
    ) -> Iterator[tuple[str, Subset]]:
        for characteristic in self.settings.subgroups:
            for value, is_member in subgroups(rows[subgroup_column(characteristic)], scored.subject):
                members = scored.where(is_member)
                estimates = self.headline(members)
                if self.has_one_label:
                    at_threshold = one_label.threshold_metrics(members, self.resamples, threshold, None)
                    estimates |= {metric: at_threshold[metric] for metric in ("sensitivity", "specificity")}
                yield f"{characteristic}: {value}", Subset.of(members, estimates)

    def _folds(self, rows: pl.DataFrame, scored: Scored, threshold: float | Undefined) -> Iterator[tuple[str, Subset]]:
        if "fold" not in rows.columns or rows["fold"].has_nulls() or rows["fold"].n_unique() == 1:
            return
        folds = rows["fold"].cast(pl.String)
        for fold in sorted(folds.unique(), key=reading_order):
            members = scored.where((folds == fold).to_numpy())
            estimates = self._compared(members)
            if self.has_one_label:
                estimates |= one_label.threshold_metrics(members, self.resamples, threshold, self.settings.prevalence)
            yield fold, Subset.of(members, estimates)


def _means(seeds: Sequence[dict[str, Subset]]) -> dict[str, Subset]:
    """Average the seeds in each subgroup or fold that all of them have."""
    shared = [name for name in seeds[0] if all(name in seed for seed in seeds)]
    return {name: Subset.mean([seed[name] for seed in seeds]) for name in shared}
