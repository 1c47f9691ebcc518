"""Training one model into the run folder, with its calibration."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from forechart.codes.icd import describe
from forechart.features.signals import Signal, collect_signal_stats
from forechart.models.card import CUSTOM_FAMILY, ModelCard, read_card, write_card
from forechart.models.compatibility.profiling import fit_profile
from forechart.models.estimator import (
    ChecksSettings,
    CombinesModels,
    Estimator,
    FitResult,
    HasVocabulary,
    Member,
    Scores,
    ScoresIncrementally,
    TrainingData,
    TrainingTables,
    TrainsInParallel,
)
from forechart.models.loading import FREQUENCY_FAMILY, code_needed_by, qualified_name
from forechart.models.model import Model
from forechart.models.note_wording import correlated_terms
from forechart.models.promises import require_no_lookahead
from forechart.pipeline.data_settings import portable_settings
from forechart.pipeline.distributed import call_assistants
from forechart.pipeline.folder import VERSION, RunFolder
from forechart.pipeline.jobs import TrainingJob
from forechart.pipeline.preparation import PreparedStudy
from forechart.pipeline.unseen_scores import UnseenScores, cross_fit, needs_cross_fitting
from forechart.progress import say, step
from forechart.sources.fhir.losses import types_with_many_losses
from forechart.sources.fhir.notes import has_many_unread_notes
from forechart.storage import atomic_write, fingerprint, private_folder, read_json, write_json
from forechart.study.models import ModelSection, ModelSettings
from forechart.timeline import Cohort

_MOMENTS_CHECKED_FOR_LOOKAHEAD = 20
_WARNINGS_FILE = "warnings.json"


@dataclass(frozen=True)
class TrainedModel:
    """A saved model, with what its training found."""

    card: ModelCard
    load: Callable[[], Model]
    key: str  # a fingerprint of all that decides its predictions
    section: str
    settings: ModelSection | None = None
    trusted: list[Any] = field(default_factory=list)  # the caller's own code that loading it needs
    tables: TrainingTables = field(default_factory=TrainingTables)
    warnings: list[str] = field(default_factory=list)


def check_jobs(jobs: Iterable[TrainingJob], cohort: Cohort) -> None:
    """Fail now on what would otherwise fail after other models have trained."""
    for job in {job.section: job for job in jobs}.values():
        if isinstance(estimator := job.create(), ChecksSettings):
            estimator.check(cohort)


def training_data(
    prepared: PreparedStudy, estimator: Estimator, seed: int, work: Path, cache: Path | None = None
) -> TrainingData:
    """Return what an estimator may learn from: the training and tuning subjects, and nobody else."""
    train, tuning = prepared.cohort.split("train"), prepared.cohort.split("tuning")
    timeline = prepared.prepared.only(pl.concat([train.subjects["subject_id"], tuning.subjects["subject_id"]]))
    at_events = isinstance(estimator, ScoresIncrementally)
    train_in_use, tuning_in_use = (
        prepared.task.training_moments(part, timeline, seed, at_events=at_events) for part in (train, tuning)
    )
    suppress_up_to = prepared.study.report.suppress_up_to
    return TrainingData(timeline, train_in_use, tuning_in_use, train, tuning, seed, work, cache, suppress_up_to)


def is_trained(job: TrainingJob, folder: RunFolder) -> bool:
    return folder.is_done(f"train {job.name}", job.key, folder.models / job.name, folder.training / job.name)


def train(job: TrainingJob, prepared: PreparedStudy, folder: RunFolder) -> TrainedModel:
    """Train the model unless the folder has it already, and calibrate and profile it as the study now asks."""
    place, artifacts = folder.models / job.name, folder.training / job.name
    trusted = []
    if is_trained(job, folder):
        say(f"{job.name}: already trained")
        card = read_card(place)
        updated = UnseenScores.load(artifacts).calibrate(card, prepared.study.evaluation)
        if card.profile is None or card.profile.suppress_up_to != prepared.study.report.suppress_up_to:
            model = _load(job, prepared, folder)
            data = training_data(prepared, model.estimator, job.seed, folder.work)
            updated = _profiled(updated, model.estimator, model.vocabulary, data)
        if updated != card:
            write_card(updated, place)
    else:
        say(f"{job.name}: training")
        trusted = code_needed_by(_train_and_save(job, prepared, folder))
    card = read_card(place)
    return TrainedModel(
        card,
        partial(_load, job, prepared, folder, trusted),
        fingerprint(job.key, card.fingerprint),
        job.section,
        job.settings,
        trusted,
        TrainingTables.load(artifacts).map(lambda rows: rows.with_columns(model=pl.lit(job.name))),
        read_json(artifacts / _WARNINGS_FILE),
    )


def _load(job: TrainingJob, prepared: PreparedStudy, folder: RunFolder, trusted: Sequence[Any] = ()) -> Model:
    encoder = prepared.study.local_encoder(job.section) if job.settings else None  # it moves with the project
    return Model.load(folder.models / job.name, encoder=encoder, cache=folder.cache, trusted=trusted)


def _member(job: TrainingJob, prepared: PreparedStudy, folder: RunFolder) -> Member:
    model, unseen = _load(job, prepared, folder), UnseenScores.load(folder.training / job.name)
    return Member(job.section, job.family, model.card.inputs, model.estimator, *unseen.out_of_fold())


def _train_and_save(job: TrainingJob, prepared: PreparedStudy, folder: RunFolder) -> Estimator:
    # A checkpoint is found again only by the very settings and inputs that made it.
    checkpoints = private_folder(folder.work / "training" / job.name)
    folder.remove(*(stale for stale in checkpoints.iterdir() if stale.name != job.key))
    estimator, artifacts = job.create(), folder.training / job.name
    data = training_data(prepared, estimator, job.seed, private_folder(checkpoints / job.key), folder.cache)
    with folder.doing(f"train {job.name}", job.key):
        if job.members and isinstance(estimator, CombinesModels):
            estimator.combine([_member(member, prepared, folder) for member in job.members])
        result = _fit(job, estimator, data)
        if job.family == CUSTOM_FAMILY:
            moments = (data.tuning if data.tuning.moments.height else data.train).moments
            require_no_lookahead(estimator, data.timeline, moments, len(data.labels), _MOMENTS_CHECKED_FOR_LOOKAHEAD)
        unseen = UnseenScores.of(estimator, data, _out_of_fold(job, result, data))
        _save_artifacts(unseen, _with_words(job, result, unseen, data), artifacts)
        card = UnseenScores.load(artifacts).calibrate(_card(job, estimator, prepared), prepared.study.evaluation)
        vocabulary = _vocabulary(estimator, data)
        card = _profiled(card, estimator, vocabulary, data)
        # Only redaction and imaging read descriptions, so no other model need carry their text.
        codebook = prepared.codebook.model_copy(update={} if prepared.task.rules else {"descriptions": {}})
        Model(card, estimator, prepared.task, codebook, vocabulary).save(checkpoints / "model")
        folder.install_model(checkpoints / "model", job.name)
    folder.remove(checkpoints)
    return estimator


def _fit(job: TrainingJob, estimator: Estimator, data: TrainingData) -> FitResult:
    if job.family != CUSTOM_FAMILY and isinstance(estimator, TrainsInParallel):
        call_assistants(estimator, data)
    result = estimator.fit(data)
    return result if isinstance(result, FitResult) else FitResult()  # many a `fit` returns self, or nothing


def _out_of_fold(job: TrainingJob, result: FitResult, data: TrainingData) -> tuple[Cohort, Scores] | None:
    """Return the estimator's own out-of-fold scores. If it has none and calibration needs them, fit it on folds."""
    if result.out_of_fold or job.members or job.family == FREQUENCY_FAMILY or not needs_cross_fitting(data):
        return result.out_of_fold

    def fit_copy(fold: TrainingData) -> Estimator:
        _fit(job, estimator := job.create(), fold)
        return estimator

    return cross_fit(fit_copy, data)


def _vocabulary(estimator: Estimator, data: TrainingData) -> list[Signal]:
    """Return the signals that the estimator knows. One that does not say is taken to know all that it was shown."""
    if isinstance(estimator, HasVocabulary):
        return estimator.vocabulary()
    is_shown = pl.col("kind") != "address"
    return collect_signal_stats(
        data.timeline, data.train.moments, is_shown, data.suppress_up_to, sample_values=False
    ).signals


def _with_words(job: TrainingJob, result: FitResult, unseen: UnseenScores, data: TrainingData) -> FitResult:
    """Give a model that reads notes only as vectors the terms that go with its scores, for the report."""
    settings = job.settings
    if (
        not isinstance(settings, ModelSettings)
        or not settings.reads_notes_as("vectors")
        or settings.reads_notes_as("terms")
    ):
        return result
    terms = correlated_terms(data, unseen.moments, unseen.scores, settings.lookback)
    return replace(result, tables=replace(result.tables, terms=TrainingTables.of(terms=terms).terms))


def _save_artifacts(unseen: UnseenScores, result: FitResult, place: Path) -> None:
    """Save what training found, and the scores that calibration is fitted on."""
    with atomic_write(place) as draft:
        draft.mkdir()
        unseen.save(draft)
        write_json(draft / _WARNINGS_FILE, result.warnings)
        result.tables.save(draft)


def _profiled(card: ModelCard, estimator: Estimator, vocabulary: list[Signal], data: TrainingData) -> ModelCard:
    """Return the card with the record of its training data."""
    with step("Measuring what the model relies on"):
        return card.model_copy(update={"profile": fit_profile(estimator, vocabulary, data)})


def _card(job: TrainingJob, estimator: Estimator, prepared: PreparedStudy) -> ModelCard:
    data, labels = prepared.study.data, prepared.cohort.labels
    tables = prepared.timeline.ledger.tables
    inputs = getattr(estimator, "inputs", ("events", "notes"))
    return ModelCard(
        version=VERSION,
        name=job.name,
        family=job.family,
        estimator=qualified_name(type(estimator)) if job.family == CUSTOM_FAMILY else None,
        method=str(getattr(estimator, "method", type(estimator).__name__)),
        task=prepared.study.require_task().kind,
        labels=list(labels),
        descriptions=describe(labels, {**prepared.timeline.descriptions(), **prepared.cohort.descriptions}),
        inputs=[inputs] if isinstance(inputs, str) else list(inputs),
        data=portable_settings(data),
        resource_types=sorted(name for name, table in tables.items() if table.kept and data.format == "fhir"),
        had_unread_notes=has_many_unread_notes(prepared.timeline.ledger),
        lossy_types=types_with_many_losses(prepared.timeline.ledger) if data.format == "fhir" else [],
        synthetic=data.synthetic,
        cohort=prepared.key,
    )
