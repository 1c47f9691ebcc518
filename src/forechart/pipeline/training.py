"""Training one model into the run folder, with its calibration."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from safetensors.numpy import load_file, save_file

from forechart.codes.icd import describe
from forechart.features.signals import Signal, collect_signal_stats
from forechart.models.calibration import Calibration
from forechart.models.card import CUSTOM_FAMILY, ModelCard, read_card, write_card
from forechart.models.estimator import (
    ChecksSettings,
    Estimator,
    FitResult,
    HasVocabulary,
    ScoresIncrementally,
    TrainingData,
    TrainingTables,
    TrainsInParallel,
)
from forechart.models.loading import code_needed_by, qualified_name
from forechart.models.model import Model
from forechart.models.promises import require_no_lookahead
from forechart.models.scoring import score_all
from forechart.pipeline.distributed import call_assistants
from forechart.pipeline.folder import VERSION, RunFolder
from forechart.pipeline.jobs import TrainingJob
from forechart.pipeline.preparation import PreparedStudy
from forechart.progress import say
from forechart.storage import atomic_write, fingerprint, private_folder, read_json, write_json
from forechart.study.models import ModelSettings
from forechart.study.tasks import Evaluation
from forechart.timeline import Cohort

_MAX_CALIBRATION_SCORES = 20_000_000
_MOMENTS_CHECKED_FOR_LOOKAHEAD = 20
_SCORES_FILE, _WARNINGS_FILE = "calibration.safetensors", "warnings.json"


@dataclass(frozen=True)
class TrainedModel:
    """A saved model, with what its training found."""

    card: ModelCard
    load: Callable[[], Model]
    key: str  # a fingerprint of all that decides its predictions
    section: str
    settings: ModelSettings | None = None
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
    return TrainingData(timeline, train_in_use, tuning_in_use, train, tuning, seed, work, cache)


def is_trained(job: TrainingJob, folder: RunFolder) -> bool:
    return folder.is_done(f"train {job.name}", job.key, folder.models / job.name, folder.training / job.name)


def train(job: TrainingJob, prepared: PreparedStudy, folder: RunFolder) -> TrainedModel:
    """Train the model unless the folder has it already, and calibrate it as the study now asks."""
    place, artifacts = folder.models / job.name, folder.training / job.name
    trusted = []
    if is_trained(job, folder):
        say(f"{job.name}: already trained")
        card = read_card(place)
        if (calibrated := _calibrated(card, artifacts, prepared.study.evaluation)) != card:
            write_card(calibrated, place)
    else:
        say(f"{job.name}: training")
        trusted = code_needed_by(_train_and_save(job, prepared, folder))
    card = read_card(place)
    encoder = job.settings.local_encoder if job.settings else None  # it moves with the project
    return TrainedModel(
        card,
        partial(Model.load, place, encoder=encoder, cache=folder.cache, trusted=trusted),
        fingerprint(job.key, card.fingerprint),
        job.section,
        job.settings,
        trusted,
        TrainingTables.load(artifacts).map(lambda rows: rows.with_columns(model=pl.lit(job.name))),
        read_json(artifacts / _WARNINGS_FILE),
    )


def _train_and_save(job: TrainingJob, prepared: PreparedStudy, folder: RunFolder) -> Estimator:
    # A checkpoint is found again only by the very settings and inputs that made it.
    checkpoints = private_folder(folder.work / "training" / job.name)
    folder.remove(*(stale for stale in checkpoints.iterdir() if stale.name != job.key))
    estimator, artifacts = job.create(), folder.training / job.name
    data = training_data(prepared, estimator, job.seed, private_folder(checkpoints / job.key), folder.cache)
    with folder.doing(f"train {job.name}", job.key):
        if job.family != CUSTOM_FAMILY and isinstance(estimator, TrainsInParallel):
            call_assistants(estimator, data)
        result = estimator.fit(data)
        if job.family == CUSTOM_FAMILY:
            moments = (data.tuning if data.tuning.moments.height else data.train).moments
            require_no_lookahead(estimator, data.timeline, moments, len(data.labels), _MOMENTS_CHECKED_FOR_LOOKAHEAD)
        # Many a `fit` returns self, or nothing.
        _save_artifacts(estimator, result if isinstance(result, FitResult) else FitResult(), data, artifacts)
        card = _calibrated(_card(job, estimator, prepared), artifacts, prepared.study.evaluation)
        # Only redaction and imaging read descriptions, so no other model need carry their text.
        codebook = prepared.codebook.model_copy(update={} if prepared.task.rules else {"descriptions": {}})
        Model(card, estimator, prepared.task, codebook, _vocabulary(estimator, data)).save(checkpoints / "model")
        folder.install_model(checkpoints / "model", job.name)
    folder.remove(checkpoints)
    return estimator


def _vocabulary(estimator: Estimator, data: TrainingData) -> list[Signal]:
    """Return the signals that the estimator knows. One that does not say is taken to know all that it was shown."""
    if isinstance(estimator, HasVocabulary):
        return estimator.vocabulary()
    return collect_signal_stats(data.timeline, data.train.moments, pl.col("kind") != "address").signals


def _save_artifacts(estimator: Estimator, result: FitResult, data: TrainingData, place: Path) -> None:
    """Save what training found, and the scores on unseen subjects that calibration is fitted on."""
    labels = len(data.labels)
    tuning = data.tuning.sample(_MAX_CALIBRATION_SCORES // labels, data.seed)
    parts = [(tuning, score_all(estimator, data.timeline, tuning.moments, labels))]
    if result.out_of_fold:
        parts.append(result.out_of_fold)
    unseen = {
        "scores": np.concatenate([scores for _, scores in parts]),
        "outcomes": np.concatenate([cohort.outcomes.toarray() for cohort, _ in parts]),
        "subjects": pl.concat([cohort.moments["subject_id"] for cohort, _ in parts]).rank("dense").to_numpy(),
    }
    with atomic_write(place) as draft:
        draft.mkdir()
        save_file(unseen, draft / _SCORES_FILE)
        write_json(draft / _WARNINGS_FILE, result.warnings)
        result.tables.save(draft)


def _calibrated(card: ModelCard, artifacts: Path, settings: Evaluation) -> ModelCard:
    """Return the card with its calibration, its threshold, and the deciles that drift is measured against."""
    unseen = load_file(artifacts / _SCORES_FILE)
    scores = unseen["scores"]
    calibration = Calibration.fit(scores, unseen["outcomes"], unseen["subjects"], settings)
    if not calibration.knots:
        return card.model_copy(update={"calibration": calibration})
    deciles = np.quantile(scores, np.linspace(0.1, 0.9, 9))
    fractions = np.bincount(np.searchsorted(deciles, scores.ravel()), minlength=10) / scores.size
    return card.model_copy(
        update={"calibration": calibration, "score_deciles": deciles.tolist(), "score_shares": fractions.tolist()}
    )


def _card(job: TrainingJob, estimator: Estimator, prepared: PreparedStudy) -> ModelCard:
    data, labels = prepared.study.data, prepared.cohort.labels
    tables = prepared.timeline.ledger.tables
    data_settings = data.model_dump(
        mode="json", exclude={"path", "synthetic"}, exclude_none=True, exclude_defaults=True
    )
    return ModelCard(
        version=VERSION,
        name=job.name,
        family=job.family,
        estimator=qualified_name(type(estimator)) if job.family == CUSTOM_FAMILY else None,
        method=str(getattr(estimator, "method", type(estimator).__name__)),
        task=prepared.study.require_task().kind,
        labels=list(labels),
        descriptions=describe(labels, prepared.timeline.descriptions()),
        inputs=list(getattr(estimator, "inputs", ("events", "notes"))),
        data=data_settings | {"lab_delay": data.lab_delay, "culture_delay": data.culture_delay},
        resource_types=sorted(name for name, table in tables.items() if table.kept and data.format == "fhir"),
        synthetic=data.synthetic,
        cohort=prepared.key,
    )
