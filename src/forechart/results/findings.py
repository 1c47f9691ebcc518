"""All that a run found, before any count is suppressed."""

from dataclasses import dataclass, replace

import polars as pl

from forechart.models.calibration import GIVEN_RULE
from forechart.models.estimator import POSSIBLE_LEAK, TrainingTables
from forechart.results.tables import DataTables, MetricTables
from forechart.study import FREQUENCY_BASELINE, VISIT_BASELINE, Study
from forechart.tasks.task import TaskDescription
from forechart.timeline.cohort import CohortTables
from forechart.typed_tables import where

SYNTHETIC = "This data is synthetic. These scores show that the software works, and say nothing of clinical accuracy."
_SPLIT_NAMES = {
    "held_out": "held-out split",
    "tuning": "tuning split",
    "train": "training split",
    "recalibration": "recalibration split",
}


@dataclass(frozen=True)
class ModelFacts:
    name: str
    section: str  # repeats with other seeds share it
    inputs: tuple[str, ...]
    method: str
    input_variants: tuple[str, ...]  # the names of other models
    threshold: float | None
    threshold_rule: str
    prevalence: float | None  # to which its probabilities are rescaled
    keeps_order: bool  # whether its probabilities are in the order of its scores
    calibration_skipped: str | None
    warnings: tuple[str, ...]

    @property
    def is_baseline(self) -> bool:
        return self.name in (FREQUENCY_BASELINE, VISIT_BASELINE)

    @property
    def threshold_reason(self) -> str:
        """Why its threshold is what it is, in words that follow "set"."""
        return "by the study" if self.threshold_rule == GIVEN_RULE else f"for {self.threshold_rule}"

    @property
    def suspects_a_leak(self) -> bool:
        """Whether its training found a sign of one."""
        return any(warning.startswith(POSSIBLE_LEAK) for warning in self.warnings)


@dataclass(frozen=True)
class RunFacts:
    """What is known of a run beside its tables. It all goes into the report, so it holds no small count."""

    study: Study
    task: TaskDescription
    labels: tuple[str, ...]
    descriptions: dict[str, str]  # of the labels
    cutoffs: tuple[str, ...]
    models: list[ModelFacts]
    before: ModelFacts | None  # what the first model was before its recalibration, if this is one
    main_split: str | None
    folds: int | None  # set if the held-out predictions are pooled from a cross-validation
    leaks: pl.DataFrame  # as in leaks.csv
    warnings: list[str]
    assumptions: list[str]
    provenance: dict[str, dict[str, str]]
    synthetic: bool
    is_paper_benchmark: bool

    @property
    def headline_metric(self) -> str:
        return "micro_auroc" if len(self.labels) > 1 else "auroc"

    @property
    def shown_names(self) -> list[str]:
        """The names of the models that figures show: the first seed of each."""
        return [model.name for model in self.models if model.name == model.section]

    @property
    def trained(self) -> list[ModelFacts]:
        """The models that figures show, less the baselines."""
        return [model for model in self.models if model.name == model.section and not model.is_baseline]

    @property
    def baseline(self) -> str | None:
        """The baseline that each model is compared with."""
        return next((model.name for model in self.models if model.is_baseline), None)

    def split_name(self, split: str | None) -> str:
        return f"{self.folds}-fold cross-validation" if self.folds and split == "held_out" else split_name(split)


@dataclass(frozen=True)
class Findings(RunFacts):
    """A run's facts with its exact tables, which must go through `shareable` before anything is shown."""

    results: MetricTables
    course: pl.DataFrame | None  # the headline metric by `days` since admission, if the task has such a figure
    data: DataTables
    cohort: CohortTables
    training: TrainingTables
    rare_labels: frozenset[str]  # those that the report may not name
    tuning_subjects: int  # on whom the final models' attributions were measured
    noise_key: str  # seeds the noise on blurred counts, and is written nowhere

    @property
    def ranking(self) -> list[str]:
        """The trained models by their headline metric in the tuning split, on average over cutoffs and seeds."""
        metrics = where(self.results.metrics, split="tuning", subgroup="all", metric=self.headline_metric)
        section = pl.col("model").replace({model.name: model.section for model in self.models})
        means = dict(metrics.drop_nulls("value").group_by(section).agg(pl.col("value").mean()).iter_rows())
        return sorted((model.name for model in self.trained if model.name in means), key=lambda name: -means[name])

    @property
    def best(self) -> str | None:
        """The first of the `ranking`, if there was a choice."""
        ranking = self.ranking
        return ranking[0] if len(ranking) > 1 else None

    def with_best_first(self) -> "Findings":
        """Return the findings with the best model first, which is the one that the report leads with.

        Folds leave no subjects to choose on, and the highest of several pooled figures would be too high. So a
        cross-validation leads with its ensemble, if it has one.
        """
        ensembles = (name for name in self.study.models if self.folds and self.study.members(name))
        first = self.best or next(ensembles, None)
        return replace(self, models=sorted(self.models, key=lambda model: model.section != first))

    @property
    def test_splits(self) -> list[str]:
        """The splits to report. The tuning split is among them only if there is no other."""
        splits = self.results.metrics["split"].unique(maintain_order=True)
        return [split for split in splits if split != "tuning" or split == self.main_split]


def split_name(split: str | None) -> str:
    return _SPLIT_NAMES.get(split or "", f"{str(split).replace('_', ' ')} cohort")
