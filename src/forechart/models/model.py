"""A trained model and its folder. Evaluation, `predict`, `explain`, `follow` and the service all score through it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import TypeAdapter

from forechart.errors import InputError
from forechart.features.signals import Signal
from forechart.models import format_1
from forechart.models.adjustment import Floats
from forechart.models.card import CARD_FILE, CUSTOM_FAMILY, FORMAT, ModelCard, read_card, write_card
from forechart.models.compatibility.profiling import assumed_profile
from forechart.models.compatibility.verdict import Expectations
from forechart.models.estimator import Estimator, HasVocabulary
from forechart.models.loading import CUSTOM_FOLDER, load_estimator
from forechart.models.scoring import score_batches
from forechart.registry import TASKS
from forechart.storage import atomic_write, file_fingerprint
from forechart.tasks.screening.known_signs import redact_and_find_signs
from forechart.tasks.task import Task, TaskDescription, task_class
from forechart.timeline import Timeline
from forechart.timeline.codebook import Codebook
from forechart.timeline.schema import MOMENTS, conform
from forechart.timeline.visibility import stay_hours

PREDICTIONS = pl.Schema(
    {"model": pl.String(), **MOMENTS, "label": pl.String(), "score": pl.Float64(), "probability": pl.Float64()}
)
_TASK_FILE, _CODEBOOK_FILE, _VOCABULARY_FILE = "task.json", "codebook.json", "vocabulary.json"
_VOCABULARY = TypeAdapter(list[Signal])


@dataclass(frozen=True)
class Model:
    """A trained model, with everything that it needs to read and score new data as it did in training.

    Get a model from `Model.load` or `Run.model`, and pass it to `predict`, `explain`, `features` or `follow`.

    Attributes
    ----------
    card : ModelCard
        The model's name, labels, inputs, calibration and threshold. ``card.profile`` summarises its training data.
    estimator : Estimator
        The trained estimator.
    task : Task
        The task's rules as they stood in training: what is redacted, who is eligible, and when to score.
    codebook : Codebook
        The descriptions of codes, and which codes are static facts. Both are learnt from the training split.
    vocabulary : list of Signal
        The codes that the model saw in training, with their units or worded results.
    folder : pathlib.Path or None
        The folder from which the model was loaded.

    Examples
    --------
    >>> model = forechart.Model.load("runs/first/models/trees")
    >>> len(model.card.labels), model.description.timing
    (3, 'at any time in a stay')
    """

    card: ModelCard
    estimator: Estimator = field(repr=False)
    task: Task = field(repr=False)
    codebook: Codebook = field(repr=False)
    vocabulary: list[Signal] = field(repr=False)
    folder: Path | None = None

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        *,
        encoder: str | None = None,
        cache: Path | None = None,
        trusted: Any = (),
    ) -> Self:
        """Load a model folder.

        Parameters
        ----------
        path : path
            A folder such as ``runs/first/models/trees``.
        encoder : str, optional
            The folder of the model's text encoder, if the model has no copy of it.
        cache : pathlib.Path, optional
            A folder that keeps note vectors, so that no note is encoded twice. The folder holds patient data.
        trusted : class or list, optional
            Your own `Estimator` class, or the classes and functions of yours that a scikit-learn pipeline holds.
            Nothing else that a folder names is imported or run.

        Returns
        -------
        Model
            The model, ready to score new data.

        Examples
        --------
        >>> forechart.Model.load("runs/first/models/trees").card.name
        'trees'
        """
        folder = Path(path)
        card = read_card(folder)
        _require_whole(folder, card)
        trusted = list(trusted) if isinstance(trusted, list | tuple | set) else [trusted]
        estimator = load_estimator(folder, card, trusted, encoder, cache)
        if isinstance(estimator, HasVocabulary):
            vocabulary = estimator.vocabulary()
        else:
            vocabulary = _VOCABULARY.validate_json((folder / _VOCABULARY_FILE).read_bytes())
        if card.format == 1:
            task, codebook = format_1.read_task(folder, card), format_1.codebook_of(vocabulary)
            card = format_1.with_data_as_read(card)
        else:
            task = task_class(card.task).model_validate_json((folder / _TASK_FILE).read_bytes())
            codebook = Codebook.model_validate_json((folder / _CODEBOOK_FILE).read_bytes())
        if card.profile is None:
            profile = assumed_profile(vocabulary, format_1.note_types(folder), card.inputs)
            card = card.model_copy(update={"profile": profile})
        return cls(card, estimator, task, codebook, vocabulary, folder.resolve())

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to a folder. If writing fails, no partial model is left.

        Parameters
        ----------
        path : path
            A new or empty folder, or one that holds a model to replace.

        Examples
        --------
        >>> forechart.Model.load("runs/first/models/trees").save("copy")
        """
        path = Path(path)
        if path.exists() and not (path / CARD_FILE).is_file() and (path.is_file() or any(path.iterdir())):
            raise InputError(f"{path} holds something other than a model.", "Choose a new folder.")
        with atomic_write(path) as folder:
            estimator_folder = folder / CUSTOM_FOLDER if self.card.family == CUSTOM_FAMILY else folder
            estimator_folder.mkdir(parents=True)
            self.estimator.save(estimator_folder)
            (folder / _TASK_FILE).write_text(self.task.model_dump_json(), encoding="utf-8")
            (folder / _CODEBOOK_FILE).write_text(self.codebook.model_dump_json(), encoding="utf-8")
            if not isinstance(self.estimator, HasVocabulary):
                (folder / _VOCABULARY_FILE).write_bytes(_VOCABULARY.dump_json(self.vocabulary))
            files = sorted(file for file in folder.rglob("*") if file.is_file())
            fingerprints = {file.relative_to(folder).as_posix(): file_fingerprint(file) for file in files}
            write_card(self.card.model_copy(update={"format": FORMAT, "files": fingerprints}), folder)

    @property
    def description(self) -> TaskDescription:
        """The task in words. Its `timing` says when the model is meant to score."""
        return self.task.describe(self.card.labels)

    @property
    def calibration_warning(self) -> str | None:
        """The reason why the model's probabilities are uncalibrated, or None if they are calibrated."""
        calibration, reasons = self.card.calibration, []
        if not calibration.knots:
            reasons.append(f"Calibration was skipped{f', as {calibration.skipped}' if calibration.skipped else ''}.")
        if self.description.controls_per_case and not calibration.prevalence:
            reasons.append(
                "The model was trained on matched cases and controls with no `prevalence` under [evaluation], so they "
                "overstate the risk among all patients."
            )
        return " ".join(["The probabilities are uncalibrated.", *reasons]) if reasons else None

    @cached_property
    def expectations(self) -> Expectations:
        """What it expects of new data."""
        profile = self.card.profile or assumed_profile(self.vocabulary, [], self.card.inputs)
        return Expectations(profile, self.vocabulary, self.card.inputs)

    @property
    def columns(self) -> pl.Schema:
        """The columns of the model's predictions."""
        return pl.Schema({**PREDICTIONS, **({"description": pl.String()} if self.card.descriptions else {})})

    def prepare(self, timeline: Timeline, folder: Path | None = None, subjects: pl.Series | None = None) -> Timeline:
        """Return the timeline as the model may read it. Any new shards go in `folder`, or else in memory."""
        return self.codebook.drop_undated(self.task.prepare(self.codebook.describe(timeline), folder, subjects))

    def prepare_and_find_signs(
        self, timeline: Timeline, folder: Path | None = None, subjects: pl.Series | None = None
    ) -> tuple[Timeline, pl.DataFrame]:
        """Return what `prepare` does, and the signs of the condition that redaction took out. It needs rules."""
        assert self.task.rules
        prepared, signs = redact_and_find_signs(self.task.rules, self.codebook.describe(timeline), folder, subjects)
        return self.codebook.drop_undated(prepared), signs

    def predict(self, timeline: Timeline, moments: pl.DataFrame) -> pl.DataFrame:
        """Prepare a timeline, and return a row for each moment and label, in the moments' order."""
        prepared = self.prepare(timeline, None, moments["subject_id"].unique())
        return self.collect(self.batches(prepared, moments))

    def batches(self, prepared: Timeline, moments: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Yield predictions in batches, each with its moment's `row` and its label's `column`.

        A moment's labels are together, and in order. A moment that the task excludes has no score.
        """
        moments, labels = conform(moments, MOMENTS), len(self.card.labels)
        is_scored = self.task.exclusion_reasons(prepared, moments).is_null().to_numpy()
        hours = stay_hours(moments, prepared.stays)
        for moment_rows, scores in score_batches(self.estimator, prepared, moments, labels):
            rows = np.repeat(moment_rows, labels).astype(np.uint32)
            columns = np.tile(np.arange(labels, dtype=np.uint32), len(moment_rows))
            shown = np.where(is_scored[moment_rows, None], scores, np.nan).astype(np.float64)
            probabilities = self.card.calibration(shown, hours[moment_rows])
            batch = self.as_predictions(moments[rows], columns, shown.ravel(), probabilities.ravel())
            yield batch.with_columns(row=rows, column=columns)

    def as_predictions(
        self, moments: pl.DataFrame, labels: NDArray[np.integer], scores: Floats, probabilities: Floats
    ) -> pl.DataFrame:
        """Make a table of `columns` from a moment, a label's number, a score and a probability for each row."""
        descriptions = pl.Series([self.card.descriptions.get(label) for label in self.card.labels], dtype=pl.String)
        return moments.with_columns(
            pl.col("cutoff").fill_null("all"),
            model=pl.lit(self.card.name),
            label=pl.Series(self.card.labels)[labels],
            description=descriptions[labels],
            score=pl.Series(scores, nan_to_null=True),
            probability=pl.Series(probabilities, nan_to_null=True),
        ).select(*self.columns)

    def collect(self, batches: Iterator[pl.DataFrame]) -> pl.DataFrame:
        """Join batches of predictions, in the order of the moments and then of the labels."""
        if not (parts := list(batches)):
            return pl.DataFrame(schema=self.columns)
        return pl.concat(parts).sort("row", "column").drop("row", "column")


def _require_whole(folder: Path, card: ModelCard) -> None:
    """Check every file, since a model that had lost its redaction rules would still score."""
    if card.task not in TASKS:
        raise InputError(f"{folder} holds a model of a task that this forechart lacks.", "Upgrade forechart.")
    for name, expected in card.files.items():
        if not (folder / name).is_file() or file_fingerprint(folder / name) != expected:
            raise InputError(f"{folder / name} is missing or has changed.", "Copy the whole model folder again.")
