"""The start and the end that `run` and `validate` share: recording the study, then scoring and reporting."""

import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import polars as pl

from forechart.codes.benchmark import BENCHMARK_STAYS, CODE_LISTS
from forechart.models.estimator import TrainingTables
from forechart.pipeline.cross_validation import Fold
from forechart.pipeline.development import RECALIBRATION_SPLIT
from forechart.pipeline.finished import Run
from forechart.pipeline.folder import RESULT_FILES, RunFolder
from forechart.pipeline.leaks import write_leaks
from forechart.pipeline.outputs import write_table
from forechart.pipeline.preparation import VALIDATION_SPLIT, PreparedStudy
from forechart.pipeline.run_scores import score_folds, score_splits
from forechart.pipeline.scoring import evaluate_course, evaluate_predictions
from forechart.pipeline.training import TrainedModel
from forechart.report.blocks import listed
from forechart.results.findings import Findings, ModelFacts
from forechart.results.leaks.acceptance import with_acceptances
from forechart.results.leaks.checks import strong_visit_pattern
from forechart.results.leaks.finding import as_table
from forechart.results.participants import describe_data
from forechart.results.shareable import shareable
from forechart.results.suppression import noise_key
from forechart.results.warnings import find_warnings
from forechart.storage import atomic_write, code_fingerprint, fingerprint, write_text
from forechart.study import Study
from forechart.study.section import without_paths
from forechart.tasks.task import Task

_MAX_CHOSEN_LABELS = 50  # more are not chosen one by one, but taken from the data

_PACKAGES = ("forechart", "polars", "numpy", "scipy", "scikit-learn", "torch", "transformers", "xgboost", "xgboost-cpu")


def record_study(prepared: PreparedStudy, folder: RunFolder, model_keys: list[str]) -> None:
    """Delete stale results, then write the study and the cohort. Old results never lie beside a new study."""
    study = prepared.study
    key = fingerprint(prepared.key, without_paths(study.model_dump()), model_keys)
    if folder.manifest.get("study") != key:
        folder.remove(*(folder.path / name for name in RESULT_FILES))
    seeds = {"study": study.seed} | {name: seed for name, _, seed in study.repeats()}
    folder.record(study=key, cohort=None, versions=_versions(), seeds=seeds, inputs=prepared.inputs)
    write_text(folder.path / "study.toml", study.to_toml(folder.path))
    write_table(prepared.cohort.subjects, folder.path / "cohort.parquet")
    folder.record(cohort=prepared.key)


def score_and_report(
    prepared: PreparedStudy,
    folder: RunFolder,
    models: list[TrainedModel],
    trained_task: Task,
    leaks: pl.DataFrame,
    warnings: Sequence[str] = (),
    before: TrainedModel | None = None,
    folds: Sequence[Fold] = (),
) -> None:
    """Score every split that was not fitted on with the saved models, evaluate them, and write the report.

    If the first model was recalibrated, `before` is what it was. With `folds`, their models' predictions are pooled.
    """
    from forechart.report.page import write_report  # imports matplotlib

    model_keys = [model.key for own in (models, *(fold.models.values() for fold in folds)) for model in own]
    key = fingerprint(folder.manifest["study"], model_keys, warnings, code_fingerprint())
    if folder.is_done("report", key, *(folder.path / name for name in RESULT_FILES)):
        _with_model_findings(leaks, Run(folder.path).metrics, prepared.study, folder)
        return
    cohort = prepared.evaluated
    splits = sorted(set(cohort.subjects["split"]) - {RECALIBRATION_SPLIT if before else "train"})
    main_split = next((split for split in ("held_out", VALIDATION_SPLIT, "tuning") if split in splits), None)
    if folds:
        scores = score_folds(prepared, folder, models, folds)
        models = [_as_cross_validated(model, folds) for model in models]
    else:
        scores = score_splits(prepared, folder, models, splits, main_split)
    cards = [model.card for model in models]
    if before:
        scores += score_splits(prepared, folder, [before], splits)
        cards.append(before.card)

    with folder.doing("report", key):
        predictions = folder.path / "predictions.parquet"
        with atomic_write(predictions) as draft:
            pl.concat(scores.predictions).sink_parquet(draft)
        reasons = trained_task.exclusion_reasons(prepared.timeline, cohort.moments)
        results = evaluate_predictions(predictions, replace(prepared, cohort=cohort), cards, reasons)
        write_table(results.metrics_and_counts, folder.path / "metrics.csv")
        findings = Findings(
            study=prepared.study,
            task=prepared.task.describe(prepared.cohort.labels),
            labels=prepared.cohort.labels,
            descriptions=models[0].card.descriptions,
            cutoffs=prepared.cohort.cutoffs,
            models=[_facts(model, models) for model in models],
            before=_facts(before, []) if before else None,
            main_split=main_split,
            folds=prepared.folds,
            results=results,
            course=evaluate_course(scores.course, prepared) if scores.course else None,
            data=describe_data(prepared.task, prepared.timeline, cohort, prepared.study.evaluation.subgroups),
            cohort=cohort.tables,
            rare_labels=_rare_labels(prepared),
            tuning_subjects=prepared.cohort.subjects.filter(split="tuning").height,
            training=TrainingTables.concat(model.tables for model in models),
            noise_key=noise_key(prepared.cohort.moments),
            leaks=_with_model_findings(leaks, results.metrics, prepared.study, folder),
            warnings=[*prepared.cohort.warnings, *warnings],
            assumptions=prepared.timeline.ledger.assumptions,
            provenance=_provenance(folder.manifest),
            synthetic=prepared.study.data.synthetic or any(model.card.synthetic for model in models),
            is_paper_benchmark=_is_paper_benchmark(prepared),
        ).with_best_first()
        findings.warnings.extend(find_warnings(findings))
        folder.record(warnings=findings.warnings, synthetic=findings.synthetic, best=findings.best)
        write_report(shareable(findings), folder.path)


def _rare_labels(prepared: PreparedStudy) -> frozenset[str]:
    """Return the codes among the labels that few subjects have. A long list of labels is taken for one of codes."""
    cohort, limit = prepared.cohort, prepared.study.report.suppress_up_to
    if not limit or not (prepared.task.labels_are_billing_codes or len(cohort.labels) > _MAX_CHOSEN_LABELS):
        return frozenset()
    rows, columns = (cohort.outcomes > 0).nonzero()
    positives = pl.DataFrame({"subject_id": cohort.moments["subject_id"][rows], "column": columns}).unique()
    common = positives.group_by("column").len().filter(pl.col("len") > limit)["column"]
    return frozenset(cohort.labels) - {cohort.labels[column] for column in common}


def _as_cross_validated(model: TrainedModel, folds: Sequence[Fold]) -> TrainedModel:
    """Return a final model with its folds' warnings, and without the threshold, which no pooled prediction used."""
    own = [fold.models.get(model.card.name, model) for fold in folds]
    skipped = next(filter(None, (one.card.calibration.skipped for one in own)), None)
    calibration = model.card.calibration.model_copy(update={"threshold": None, "skipped": skipped})
    warnings = dict.fromkeys(warning for one in (*own, model) for warning in one.warnings)
    return replace(model, card=model.card.model_copy(update={"calibration": calibration}), warnings=list(warnings))


def _with_model_findings(leaks: pl.DataFrame, metrics: pl.DataFrame, study: Study, folder: RunFolder) -> pl.DataFrame:
    """Add the leak findings that need metrics, write them all, and return them as they were written."""
    leaks = pl.concat([leaks, as_table(strong_visit_pattern(metrics))])
    write_leaks(leaks, study, folder)
    return with_acceptances(leaks, study)


def _facts(model: TrainedModel, models: list[TrainedModel]) -> ModelFacts:
    def apart_from_inputs(other: TrainedModel) -> dict[str, Any] | None:
        return other.settings.model_dump(exclude={"inputs", "seeds"}) if other.settings else None

    card = model.card
    siblings = [other for other in models if model.settings and apart_from_inputs(other) == apart_from_inputs(model)]
    method = card.method or card.family.upper()
    return ModelFacts(
        name=card.name,
        section=model.section,
        inputs=tuple(card.inputs),
        method=f"{method} on {listed(card.inputs)}" if card.inputs else method,
        input_variants=tuple(other.card.name for other in siblings),
        threshold=card.calibration.threshold,
        threshold_rule=card.calibration.rule,
        prevalence=card.calibration.prevalence,
        keeps_order=card.calibration.adjustment is None,
        calibration_skipped=card.calibration.skipped,
        warnings=tuple(model.warnings),
    )


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


def _provenance(manifest: dict[str, Any]) -> dict[str, dict[str, str]]:
    """Return the versions, seeds and input fingerprints. Files may be named after patients, so only tables are."""
    inputs = {}
    for table, files in manifest["inputs"].items():
        hashes = list(files.values())
        inputs[table] = hashes[0] if len(hashes) == 1 else fingerprint(*hashes)
    seeds = {name: str(seed) for name, seed in manifest["seeds"].items()}
    return {"versions": manifest["versions"], "seeds": seeds, "inputs": inputs}


def _is_paper_benchmark(prepared: PreparedStudy) -> bool:
    """Return whether this is the MIMIC-III top-50 benchmark, beside which the paper's figures may be shown."""
    data, cohort = prepared.study.data, prepared.cohort
    stays = dict(cohort.moments.group_by("split").agg(pl.col("stay_id").n_unique()).iter_rows())
    is_real_mimic = data.format == "mimic3" and not data.synthetic
    return is_real_mimic and cohort.labels in CODE_LISTS.values() and stays == BENCHMARK_STAYS
