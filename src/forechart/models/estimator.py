"""The interface of a model: what it is given to learn from, and what it must and may be able to do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Protocol, Self, runtime_checkable

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

from forechart.errors import TrainingError
from forechart.features.reach import Reach
from forechart.features.signals import Signal
from forechart.timeline import Chart, Charts, Cohort, Timeline
from forechart.typed_tables import COUNT, FLAG, NUMBER, TEXT, Tables, table

Scores = NDArray[np.float32]  # moments by labels

POSSIBLE_LEAK = "Possible leak: "  # starts a warning of `FitResult` that the report counts among the leak findings
EVIDENCE = pl.Schema(
    {
        "row": pl.UInt32(),
        "label": pl.UInt32(),
        "modality": pl.String(),
        "source": pl.String(),  # a signal or note type, in readable words
        "detail": pl.String(),
        "share": pl.Float64(),  # the attribution, in logits
        "events": pl.List(pl.UInt32()),  # rows of the chart
        "start": pl.Int64(),  # this and `stop` are characters of the note, if the evidence is only a part of one
        "stop": pl.Int64(),
        "signal": pl.String(),  # its key, if the evidence sums up all of its events; `events` then has the latest
    }
)


@dataclass(frozen=True)
class TrainingData:
    """The data from which an estimator may learn. It holds no held-out subjects.

    The simplest way to read it is `examples`.

    Attributes
    ----------
    timeline : Timeline
        The events of the training and tuning subjects. ``timeline.charts(train.moments)`` yields them as batches of
        `Charts`, in which the column ``row`` gives each moment's row in ``train``.
    train : Cohort
        The training moments, which the task chooses to be like those that the model will score in use.
        ``train.moments`` is a frame. ``train.outcomes`` is a sparse array with a row per moment and a column per label,
        whose values are 1, 0, or -1 for unknown.
    tuning : Cohort
        The tuning moments, in the same form. Use them for early stopping.
    train_at_cutoffs : Cohort
        The training subjects at the moments at which the study is evaluated. Some of those moments may have been chosen
        with hindsight.
    tuning_at_cutoffs : Cohort
        The tuning subjects at the moments at which the study is evaluated.
    seed : int
        The random seed to train with.
    work : pathlib.Path
        A private folder for checkpoints. It is kept if the run is interrupted and started again.
    cache : pathlib.Path or None
        A private folder for note vectors, which the study's models share.
    suppress_up_to : int
        A saved model may hold a piece of text only if more than this many training subjects share it.

    Examples
    --------
    >>> def outcome_rates(data: forechart.TrainingData):
    ...     return np.mean([outcomes == 1 for chart, outcomes in data.examples("train")], axis=0)
    """

    timeline: Timeline
    train: Cohort
    tuning: Cohort
    train_at_cutoffs: Cohort
    tuning_at_cutoffs: Cohort
    seed: int
    work: Path
    cache: Path | None = None
    suppress_up_to: int = 10

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels, in the order of the columns of outcomes and scores."""
        return self.train.labels

    def examples(self, split: Literal["train", "tuning"] = "train") -> Iterator[tuple[Chart, NDArray[np.int8]]]:
        """Yield each moment's chart, with its outcome for each label: 1, 0, or -1 for unknown."""
        cohorts = {"train": self.train, "tuning": self.tuning}
        if split not in cohorts:
            raise TrainingError(f"`fit` has no split named '{split}'.", 'Ask for the examples of "train" or "tuning".')
        cohort = cohorts[split]
        for charts in self.timeline.charts(cohort.moments):
            outcomes = cohort.outcomes[charts.moments["row"].to_numpy()].toarray()
            yield from zip(charts, outcomes, strict=True)

    def at_cutoffs(self) -> Self:
        """Return this data with the study's own moments as the training moments."""
        return replace(self, train=self.train_at_cutoffs, tuning=self.tuning_at_cutoffs)


@dataclass(frozen=True)
class TrainingTables(Tables):
    """What training found, for the report. `model` is left null, and is filled in by the run."""

    epochs: pl.DataFrame = table(model=TEXT, epoch=COUNT, train_loss=NUMBER, tuning_loss=NUMBER, kept=FLAG)
    labs: pl.DataFrame = table(model=TEXT, lab=TEXT, stays=COUNT, codes=COUNT, hard_codes=COUNT)
    search: pl.DataFrame = table(model=TEXT, label=TEXT, settings=TEXT, auroc=NUMBER, chosen=FLAG)
    contributions: pl.DataFrame = table(model=TEXT, level=TEXT, group=TEXT, mean_abs_shap=NUMBER)
    terms: pl.DataFrame = table(model=TEXT, label=TEXT, term=TEXT, effect=NUMBER)
    blend: pl.DataFrame = table(model=TEXT, member=TEXT, weight=NUMBER)
    shap_points: pl.DataFrame = table(model=TEXT, feature=TEXT, shap=NUMBER, rank=NUMBER)

    @classmethod
    def of(cls, **tables: pl.DataFrame) -> Self:
        """Make the tables from frames that have no `model` column."""
        return cls(**{name: rows.with_columns(model=None) if rows.height else rows for name, rows in tables.items()})


@dataclass(frozen=True)
class FitResult:
    """Further results of training, which `Estimator.fit` may return.

    Attributes
    ----------
    warnings : list of str
        Warnings for the top of the report. The report is shared, so they must say nothing about any patient.
    tables : TrainingTables
        Tables for the report, such as training curves.
    out_of_fold : tuple of Cohort and array, optional
        Training moments, with their scores from folds that were not trained on them. Calibration uses these scores in
        addition to those of the tuning split.

    Examples
    --------
    >>> forechart.FitResult(warnings=["Training stopped before the loss had settled."]).warnings
    ['Training stopped before the loss had settled.']
    """

    warnings: list[str] = field(default_factory=list)
    tables: TrainingTables = field(default_factory=TrainingTables)
    out_of_fold: tuple[Cohort, Scores] | None = None


@runtime_checkable
class Estimator(Protocol):
    """The interface of a model that forechart can train, evaluate and save.

    Any class with the methods `fit`, `predict`, `save` and `load` is an estimator, and need not inherit from this one.
    It may also have an attribute ``inputs``, such as ``["events"]``, and an attribute ``method`` that names it in the
    report. Use `check_estimator` to test that it does not leak.

    Examples
    --------
    >>> class EventCount:
    ...     def fit(self, data):
    ...         self.labels = len(data.labels)
    ...     def predict(self, charts):
    ...         return [[1 - 0.99 ** chart.events.height] * self.labels for chart in charts]
    ...     def save(self, folder):
    ...         (folder / "labels.txt").write_text(str(self.labels))
    ...     @classmethod
    ...     def load(cls, folder):
    ...         loaded = cls()
    ...         loaded.labels = int((folder / "labels.txt").read_text())
    ...         return loaded
    >>> isinstance(EventCount(), forechart.Estimator)
    True
    """

    def fit(self, data: TrainingData) -> FitResult | None:
        """Learn from the training and tuning subjects."""

    def predict(self, charts: Charts) -> ArrayLike:
        """Return scores from 0 to 1, with a row for each moment of `charts` and a column for each label."""

    def save(self, folder: Path) -> None:
        """Write all that `load` needs into an empty folder, with no pickle and nothing about any one patient."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Return the trained estimator that `save` wrote."""


# What an estimator may also be able to do. The pipeline asks for these, and never for a family.


@runtime_checkable
class ChecksSettings(Protocol):
    def check(self, cohort: Cohort) -> None:
        """Raise now whatever would otherwise stop training, after other models have trained."""


@runtime_checkable
class HasVocabulary(Protocol):
    def vocabulary(self) -> list[Signal]:
        """Return the signals that it met in training and uses."""

    def reads(self) -> pl.Expr:
        """Return a filter for the events that it can use, so that the others need not be loaded."""


@runtime_checkable
class HasReach(Protocol):
    def reaches(self) -> list[Reach]:
        """Return what it reads of a chart or, for an ensemble, what each member does."""


@runtime_checkable
class EncodesNotes(Protocol):
    @classmethod
    def load_with_encoder(cls, folder: Path, encoder: str | None, cache: Path | None) -> Estimator:
        """Load it, given where its text encoder now lies and where note vectors may be kept."""


@runtime_checkable
class Explains(Protocol):
    def explain(self, charts: Charts, labels: list[int]) -> pl.DataFrame:
        """Return EVIDENCE whose attributions add up to each moment's logit."""


@runtime_checkable
class HasFeatures(Protocol):
    def features(self, charts: Charts) -> pl.DataFrame:
        """Return the features of each moment, under readable names."""


@runtime_checkable
class Embeds(Protocol):
    def embed(self, charts: Charts) -> ArrayLike:
        """Return a vector for each moment."""


@dataclass(frozen=True)
class Member:
    """A trained model of the study, as an ensemble is given it."""

    section: str  # repeats with other seeds share it
    family: str
    inputs: list[str]
    estimator: Estimator
    out_of_fold_moments: pl.DataFrame  # none, if the tuning split was enough for it
    out_of_fold_scores: Scores


@runtime_checkable
class CombinesModels(Protocol):
    def combine(self, members: Sequence[Member]) -> None:
        """Take the trained models that its settings name. `fit` is called next."""


class LiveState(Protocol):
    def extend(self, events: pl.DataFrame) -> None:
        """Take in the stay's events that became known after all those before, in order."""

    def scores(self) -> NDArray[np.float32]:
        """Return the score of each label."""


@runtime_checkable
class ScoresIncrementally(Protocol):
    def start_stay(self, chart: Charts) -> LiveState:
        """Return the state of an open stay, from its chart at one moment. Time alone must not change its scores."""


@runtime_checkable
class TrainsInParallel(Protocol):
    def assist_fit(self, data: TrainingData) -> None:
        """Do the part of `fit` that falls to each other process of `accelerate launch`."""
