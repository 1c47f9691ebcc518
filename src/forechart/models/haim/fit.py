"""From a data to a trained HAIM model."""

import numpy as np
import polars as pl

from forechart.features.history import History
from forechart.features.pooled_notes import PooledNotes
from forechart.features.signals import Signal, collect_signal_stats, kinds_read
from forechart.features.tabular import Clock, TabularFeatures
from forechart.models.estimator import FitResult, TrainingData, encoder_config
from forechart.models.haim.attributions import summaries
from forechart.models.haim.audit import telling_note_types
from forechart.models.haim.estimator import HaimEstimator
from forechart.models.haim.search import Part, candidates, fit_label, thin
from forechart.notes.vectors import NoteVectors
from forechart.progress import step
from forechart.study.models import HaimSettings
from forechart.timeline import Cohort

_TRAINING_CELLS = 400_000_000  # 1.6 GB of features; beyond that, moments are thinned
_MOMENTS_NEVER_THINNED = 50_000
_MOMENTS_PER_SUBJECT = 8
_WHOLE_NOTE_CELLS = 20_000_000
_FITS_OF_PER_SEARCH = 10
_NOTE_COMPONENTS = 64
_EXPLAINED_MOMENTS = 1000
_ORDINARY_CONTEXT = 512


def check(settings: HaimSettings, cohort: Cohort) -> None:
    """Fail now on what would otherwise fail after other models have trained."""
    candidates(settings, len(cohort.labels))
    if "notes" in settings.inputs:
        NoteVectors.load(encoder_config(settings), None)


def fit(settings: HaimSettings, data: TrainingData) -> FitResult:
    found = collect_signal_stats(data.timeline, data.train.moments, kinds_read(settings))
    clocks: list[Clock] = ["in_stay", "in_record"] if "events" in settings.inputs else []
    if "demographics" in settings.inputs:
        clocks.append("age")
    note_types = [signal for signal in found.signals if signal.kind == "note"]
    notes = _pooled_notes(settings, data, note_types) if note_types else None
    fitted = _fit_features(settings, data, TabularFeatures(History.fit(settings, found), clocks, notes))
    fitted.warnings.extend(found.absent(settings))
    return fitted


def fit_visit_pattern(data: TrainingData) -> FitResult:
    """The baseline that knows only the number of visits, the date and the length of the record."""
    visits = collect_signal_stats(data.timeline, data.train.moments, pl.col("code").str.starts_with("VISIT/"))
    history = History(signals=visits.signals, windows=[], lookback="0h", statistics=("count",))
    fitted = _fit_features(HaimSettings(family="haim"), data, TabularFeatures(history, ["in_record", "date"], None))
    return FitResult(fitted.scorer, out_of_fold=fitted.out_of_fold)


def _pooled_notes(settings: HaimSettings, data: TrainingData, types: list[Signal]) -> PooledNotes:
    vectors = NoteVectors.load(encoder_config(settings), data.cache)
    if settings.chunk_tokens is None and vectors.encoder.context > _ORDINARY_CONTEXT:  # chosen for its long context
        vectors = NoteVectors(vectors.encoder.changed(chunk_tokens=vectors.encoder.context), data.cache)
    dimensions = note_dimensions(settings, data.train, len(types) * vectors.encoder.width)
    return PooledNotes.fit(data, types, dimensions, settings.lookback, vectors)


def note_dimensions(settings: HaimSettings, train: Cohort, whole_columns: int) -> int | None:
    """How many components to keep, or None for whole vectors. Projecting loses accuracy, so small studies do not."""
    if settings.note_dimensions:
        return None if settings.note_dimensions == "all" else settings.note_dimensions
    fits = max(len(train.labels), _FITS_OF_PER_SEARCH)
    return None if train.moments.height * whole_columns * fits <= _WHOLE_NOTE_CELLS else _NOTE_COMPONENTS


def _part(
    settings: HaimSettings, data: TrainingData, cohort: Cohort, features: TabularFeatures, reference: Part | None
) -> tuple[Cohort, Part]:
    """One subject's moments are much alike, so a large cohort loses little by being thinned."""
    units = cohort.moments.n_unique(["subject_id", "stay_id"]) if cohort.moments.height else 0
    most = settings.max_moments or min(
        max(_MOMENTS_NEVER_THINNED, _MOMENTS_PER_SUBJECT * units),
        _TRAINING_CELLS // max(1, len(features.columns)),
    )
    rows, stand_for = thin(
        np.asarray((cohort.outcomes > 0).sum(axis=1)) > 0, most // 4 if reference else most, data.seed
    )
    kept = cohort.take(rows)
    with step("Computing features"):
        matrix = features.matrix(data.timeline, kept.moments)
    weights = stand_for * units / max(1, cohort.moments.height)
    return kept, Part(matrix, kept.moments["group"].rank("dense").to_numpy(), weights, reference)


def _fit_features(settings: HaimSettings, data: TrainingData, features: TabularFeatures) -> FitResult:
    train, train_part = _part(settings, data, data.train, features, None)
    tuning, tuning_part = _part(settings, data, data.tuning, features, train_part)
    grid = candidates(settings, len(train.labels))
    results = []
    with step("Training HAIM", len(train.labels)) as advance:
        for label in range(len(train.labels)):
            results.append(
                fit_label(
                    settings,
                    grid,
                    (train_part, train.outcome(label)),
                    (tuning_part, tuning.outcome(label)),
                    data.seed,
                )
            )
            advance(1)
    scorer = HaimEstimator(features, [result.learned for result in results])
    tables = {}
    if trials := [
        {"label": label, **trial}
        for label, result in zip(train.labels, results, strict=True)
        for trial in result.trials
    ]:
        tables["search"] = pl.DataFrame(trials)
    if len(results) > 1:
        return FitResult(scorer, tables)

    (result,) = results
    explained = tuning_part.matrix if len(tuning_part.matrix) else train_part.matrix
    tables |= summaries(
        features,
        result.learned,
        explained[np.random.default_rng(data.seed).permutation(len(explained))[:_EXPLAINED_MOMENTS]],
    )
    out_of_fold = None
    if result.out_of_fold:
        rows, scores = result.out_of_fold
        out_of_fold = train.take(rows), scores[:, None]
    return FitResult(scorer, tables, telling_note_types(features, train_part, train.outcome(), data.seed), out_of_fold)
