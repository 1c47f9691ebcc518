"""`validate`: a frozen model on another cohort, perhaps with its recalibration there."""

import uuid
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

import polars as pl

from forechart.errors import InputError, StudyError
from forechart.models.calibration import GIVEN_RULE
from forechart.models.loading import code_needed_by
from forechart.models.model import Model
from forechart.pipeline.development import RECALIBRATION_SPLIT, SeenSubjects, baselines_of, run_of
from forechart.pipeline.finished import Run
from forechart.pipeline.folder import RunFolder, claimed, read_manifest
from forechart.pipeline.inference import ModelLike, as_model
from forechart.pipeline.input_coverage import coverage_warnings, input_coverage, model_readers
from forechart.pipeline.leaks import check_leaks
from forechart.pipeline.preparation import VALIDATION_SPLIT, PreparedStudy, prepare_validation
from forechart.pipeline.recalibration import moments_to_fit_on, with_splits_renamed, write_recalibrated
from forechart.pipeline.rename_table import read_renames
from forechart.pipeline.reporting import record_study, score_and_report
from forechart.pipeline.scoring import require_applicable_evaluation
from forechart.pipeline.site_settings import recalibration_settings, recalibration_split, validation_settings
from forechart.pipeline.training import TrainedModel
from forechart.progress import say
from forechart.storage import fingerprint
from forechart.study import Study, StudyLike, load_study
from forechart.study.renames import RenamesLike
from forechart.study.tasks import SPLITS, Evaluation
from forechart.tasks.flow import among
from forechart.tasks.labels import DEFAULT_LABEL
from forechart.tasks.splits import with_same_persons
from forechart.timeline import Cohort, Timeline

_WHERE_TO_PASTE = "add them to the study"


def validate(
    model: ModelLike,
    study: StudyLike,
    out: str | PathLike[str],
    *,
    recalibrate: bool = False,
    new_subjects: bool = False,
    rename: RenamesLike | None = None,
    encoder: str | None = None,
) -> Run:
    """Evaluate a trained model on another study's cohort, and optionally recalibrate it there.

    Parameters
    ----------
    model : Model or path
        A loaded model, or a folder such as ``runs/first/models/trees``.
    study : path or dict or Study
        The study that gives the other data and its task. Its models are not used, and its ``[split]`` is used only for
        recalibration.
    out : path
        A new folder for the predictions, the metrics and the report.
    recalibrate : bool, default False
        Whether to fit the calibration and the threshold again on half of the subjects, and report on the other half.
        The study's ``[evaluation]`` gives the prevalence and the rule for the threshold. By default, the model keeps
        its own rule. The new model is written to ``out/models/NAME``, and the old model is not changed.
    new_subjects : bool, default False
        Whether to treat the cohort as new patients, even if some have the ids of the model's training or tuning
        subjects. Set this too if the model has been copied out of its run's folder. By default, the subjects that the
        model was trained, tuned or recalibrated on are left out, by their ids. The subjects that it was recalibrated on
        are left out in any case, as long as the model is still in the folder that recalibration wrote.
    rename : dict or path, optional
        New names for the data's codes, units and note types. Give a dict with the keys of ``[data.rename]``, such as
        ``{"note_types": {"Progress note": "Progress"}}``, a TOML file with that section, or a table.
    encoder : str, optional
        The folder of the model's text encoder, if the model has no copy of it.

    Returns
    -------
    Run
        The results, in one split called "validation". With `recalibrate`, the splits are "recalibration" and
        "held_out". The metrics then compare the new model ``NAME`` with the old model ``NAME-before`` on the held-out
        subjects.

    Raises
    ------
    InputError
        If the data lacks what the model relies on, or if there are too few cases to recalibrate on.
    StudyError
        If a key of ``[evaluation]`` cannot be applied.

    Examples
    --------
    >>> validation = forechart.validate("runs/first/models/trees", "study.toml", "runs/second")
    >>> validation.cohort["split"].unique().to_list()
    ['validation']
    """
    frozen, study = as_model(model, encoder), load_study(study)
    evaluation, warnings = (recalibration_settings if recalibrate else validation_settings)(study, frozen)
    study = _adapted_study(study, frozen, evaluation, rename)
    seen = SeenSubjects.of(frozen)
    if seen is None and not new_subjects:
        raise InputError(
            "The model is not in the run that made it, so the subjects that it was fitted on cannot be left out.",
            "Use the model in its run folder or, if the study has none of those subjects, add --new-subjects.",
        )
    if Path(out).resolve() == run_of(frozen) and read_manifest(Path(out)):
        raise InputError(f"{out} holds the model itself.", "Give --out a new folder.")
    if recalibrate:
        study = study.model_copy(update={"split": recalibration_split(study)})

    with claimed(Path(out), "recalibration" if recalibrate else "validation") as folder:
        left_out = seen.to_leave_out(new_subjects=new_subjects) if seen else None
        study = study.with_frames_saved(folder.inputs)
        prepared = prepare_validation(study, folder, frozen, left_out, None if recalibrate else VALIDATION_SPLIT)
        _count_left_out(left_out, prepared.timeline)
        prepared = replace(prepared, cohort=_with_labels(prepared.cohort, frozen.card.labels))
        require_applicable_evaluation(prepared)
        warnings += [*_fit_to_the_model(frozen, prepared), *_overlap_warnings(seen, new_subjects)]
        if not (baselines := baselines_of(frozen)):
            warnings.append("The baselines of the model's own run are not beside it, so none is shown.")
        if isinstance(model, Model):  # it may hold the caller's own code, so its scores are never reused
            main = TrainedModel(frozen.card, lambda: frozen, uuid.uuid4().hex, frozen.card.name)
        else:  # loaded again, so that its note vectors are kept
            load = partial(Model.load, model, encoder=encoder, cache=folder.cache)
            main = TrainedModel(frozen.card, load, frozen.card.fingerprint, frozen.card.name)
        if recalibrate:
            _recalibrate_and_report(main, baselines, prepared, seen, folder, warnings)
        else:
            warnings += filter(None, [frozen.calibration_warning])
            models = [_with_threshold(one, evaluation.threshold) for one in (main, *baselines)]
            record_study(prepared, folder, [one.key for one in models])
            score_and_report(prepared, folder, models, frozen.task, check_leaks(prepared, folder), warnings)
    return Run(out, {frozen.card.name: code_needed_by(frozen.estimator)})


def _recalibrate_and_report(
    main: TrainedModel,
    baselines: list[TrainedModel],
    prepared: PreparedStudy,
    seen: SeenSubjects | None,
    folder: RunFolder,
    warnings: list[str],
) -> None:
    """Write the recalibrated model, and report on it and on the old one in the splits that neither was fitted on."""
    as_one_split = with_splits_renamed(prepared, dict.fromkeys(SPLITS, VALIDATION_SPLIT))
    prepared = with_splits_renamed(prepared, dict.fromkeys(["train", "tuning"], RECALIBRATION_SPLIT))
    old = main.load()
    fitted = moments_to_fit_on(old, prepared)
    record_study(prepared, folder, [one.key for one in (main, *baselines)])
    leaks = check_leaks(as_one_split, folder)
    new = write_recalibrated(old, prepared, fitted, seen, folder)
    after = TrainedModel(new.card, lambda: new, fingerprint(main.key, new.card.fingerprint), new.card.name)
    card = old.card.model_copy(update={"name": f"{old.card.name}-before"})
    before = TrainedModel(card, lambda: replace(old, card=card), main.key, card.name)
    score_and_report(prepared, folder, [after, *baselines], old.task, leaks, warnings, before)


def _adapted_study(study: Study, model: Model, evaluation: Evaluation, rename: RenamesLike | None) -> Study:
    """Return the study with the model's labels, these settings, and the renames."""
    settings = study.require_task()
    task = settings.task_class().settings_to_validate(settings, model.task, model.card.labels)
    data = study.data.with_renames(read_renames(rename))
    return study.model_copy(update={"data": data, "task": task, "models": {}, "evaluation": evaluation})


def _with_threshold(model: TrainedModel, threshold: float | None) -> TrainedModel:
    """Return the model as it is reported at the study's own threshold, if the study has one."""
    if threshold is None:
        return model
    calibration = model.card.calibration.model_copy(update={"threshold": threshold, "rule": GIVEN_RULE})
    return replace(model, card=model.card.model_copy(update={"calibration": calibration}))


def _count_left_out(left_out: pl.Series | None, timeline: Timeline) -> None:
    """Say how many of the data's subjects are in no cohort because the model has seen them."""
    subjects = timeline.subjects
    if left_out is not None and len(left_out):
        count = subjects.filter(among("subject_id", with_same_persons(left_out, subjects))).height
        say(
            f"{count:,} of the data's {subjects.height:,} subjects are left out, because their ids are among those "
            "that the model was trained, tuned or recalibrated on."
            if count
            else "No subject has an id that the model was trained, tuned or recalibrated on."
        )


def _overlap_warnings(seen: SeenSubjects | None, new_subjects: bool) -> Iterator[str]:
    """Warn if the cohort may still have subjects that a recalibrated model was fitted on."""
    if seen and not seen.include_training and not new_subjects:
        yield (
            "The model was copied out of its run before it was recalibrated. Those whom it was recalibrated on are "
            "left out, but its training subjects are not known."
        )


def _with_labels(cohort: Cohort, labels: list[str]) -> Cohort:
    """Return the cohort with the model's labels, in the model's order."""
    if len(cohort.labels) == len(labels) == 1 and DEFAULT_LABEL in (cohort.labels[0], labels[0]):
        return replace(cohort, labels=tuple(labels))
    if missing := [label for label in labels if label not in cohort.labels]:
        raise StudyError(
            f"The study lacks {len(missing)} of the model's labels, such as '{missing[0]}'.",
            "Give outcomes for all of them.",
        )
    columns = [cohort.labels.index(label) for label in labels]
    return replace(cohort, labels=tuple(labels), outcomes=cohort.outcomes[:, columns])


def _fit_to_the_model(model: Model, prepared: PreparedStudy) -> list[str]:
    """Refuse data that the model cannot read, and return warnings about the data and the moments."""
    moments = prepared.cohort.moments
    verdict = model.expectations.judge(model.expectations.compare(prepared.prepared, moments))
    verdict.require(_WHERE_TO_PASTE)
    say(verdict.summary)  # its counts are exact, so they stay out of the report
    warnings = [*verdict.warnings, *coverage_warnings(input_coverage(prepared, model_readers(model)))]
    if model.task.is_mistimed(prepared.prepared, moments).any():
        warnings.append(f"The model was trained to score {model.description.timing}, and some of these moments differ.")
    return warnings
