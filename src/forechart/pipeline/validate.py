"""`validate`: a frozen model on another cohort."""

import uuid
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

import polars as pl

from forechart.errors import InputError, StudyError
from forechart.models.card import CARD_FILE, read_card
from forechart.models.model import Model
from forechart.pipeline.finished import Run
from forechart.pipeline.folder import claimed, read_manifest
from forechart.pipeline.inference import ModelLike, as_model
from forechart.pipeline.leaks import check_leaks
from forechart.pipeline.preparation import PreparedStudy, prepare_validation
from forechart.pipeline.reporting import record_study, score_and_report
from forechart.pipeline.training import TrainedModel
from forechart.progress import say
from forechart.study import FREQUENCY_BASELINE, VISIT_BASELINE, Study, StudyLike, load_study
from forechart.study.renames import RenamesLike, load_renames
from forechart.study.tasks import Evaluation
from forechart.tasks.labels import DEFAULT_LABEL
from forechart.timeline import Cohort

_WHERE_TO_PASTE = "add them to the study"


def validate(
    model: ModelLike,
    study: StudyLike,
    out: str | PathLike[str],
    *,
    new_subjects: bool = False,
    rename: RenamesLike | None = None,
    encoder: str | None = None,
) -> Run:
    """Evaluate a trained model on all of another study's cohort. Nothing is fitted again.

    Parameters
    ----------
    model : Model or path
        A loaded model, or a folder such as ``runs/first/models/trees``.
    study : path, dict or Study
        The other data and its task. Its models and splits are not used.
    out : path
        A new folder for the predictions, the metrics and the report.
    new_subjects : bool, default False
        By default, the subjects that the model was trained or tuned on are left out, by their ids. Set this if the
        cohort has none of them, whatever its ids, or if the model no longer lies in its run folder.
    rename : dict or path, optional
        Other names for the data's codes, units and note types: the keys of ``[data.rename]``,
        or a file that has that section.
    encoder : str, optional
        The folder of the model's text encoder, if that has moved.

    Returns
    -------
    Run
        Its one split is called "validation".

    Raises
    ------
    InputError
        If the data lacks what the model relies on. The message names that, and suggests renames.

    Examples
    --------
    >>> validation = forechart.validate("runs/first/models/trees", "study.toml", "runs/second")
    >>> validation.cohort["split"].unique().to_list()
    ['validation']
    """
    frozen = as_model(model, encoder)
    study = _adapted_study(load_study(study), frozen, rename)
    left_out = None if new_subjects else _development_subjects(frozen)
    with claimed(Path(out), "validation") as folder:
        prepared = prepare_validation(study.with_frames_saved(folder.inputs), folder, frozen, left_out)
        prepared = replace(prepared, cohort=_with_labels(prepared.cohort, frozen.card.labels))
        warnings = _fit_to_the_model(frozen, prepared)
        if isinstance(model, Model):  # it may hold the caller's own code, so its scores are never reused
            main = TrainedModel(frozen.card, lambda: frozen, uuid.uuid4().hex, frozen.card.name)
        else:  # loaded again, so that its note vectors are kept
            load = partial(Model.load, model, encoder=encoder, cache=folder.cache)
            main = TrainedModel(frozen.card, load, frozen.card.fingerprint, frozen.card.name)
        baselines = _baselines_beside(frozen)
        if not baselines:
            warnings.append("The baselines of the model's own run are not beside it, so none is shown.")
        models = [main, *baselines]
        record_study(prepared, folder, [one.key for one in models])
        score_and_report(prepared, folder, models, frozen.task, check_leaks(prepared, folder), warnings)
    return Run(out)


def _adapted_study(study: Study, model: Model, rename: RenamesLike | None) -> Study:
    """Return the study with the model's labels, the prevalence to which its probabilities are scaled, and renames."""
    settings = study.require_task()
    task = settings.task_class().settings_to_validate(settings, model.task, model.card.labels)
    evaluation = Evaluation(resamples=study.evaluation.resamples, prevalence=model.card.calibration.prevalence)
    data = study.data.with_renames(load_renames(rename))
    return study.model_copy(update={"data": data, "task": task, "models": {}, "evaluation": evaluation})


def _development_subjects(model: Model) -> pl.Series:
    """Return the ids of the model's training and tuning subjects. Its folder holds none, so its run must."""
    run = model.folder.parent.parent if model.folder else None
    if run is None or (read_manifest(run) or {}).get("cohort") != model.card.cohort:
        raise InputError(
            "The model is not in the run that trained it, so its training subjects cannot be left out.",
            "Use the model in its run folder or, if the study has none of those subjects, add --new-subjects.",
        )
    cohort = pl.read_parquet(run / "cohort.parquet", glob=False)
    return cohort.filter(pl.col("split").is_in(["train", "tuning"]))["subject_id"]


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
    """Refuse data that the model cannot read, and return warnings about the data, the moments and calibration."""
    moments = prepared.cohort.moments
    verdict = model.expectations.judge(model.expectations.compare(prepared.prepared, moments))
    verdict.require(_WHERE_TO_PASTE)
    say(verdict.summary)  # its counts are exact, so they stay out of the report
    warnings = [*verdict.warnings, *filter(None, [model.calibration_warning])]
    if model.task.is_mistimed(prepared.prepared, moments).any():
        warnings.append(f"The model was trained to score {model.description.timing}, and some of these moments differ.")
    return warnings


def _baselines_beside(model: Model) -> list[TrainedModel]:
    """Return the baselines that were trained with the model, if they lie beside it."""
    baselines = []
    for name in (VISIT_BASELINE, FREQUENCY_BASELINE):
        if model.folder and name != model.card.name and (model.folder.parent / name / CARD_FILE).is_file():
            place = model.folder.parent / name
            if (card := read_card(place)).cohort == model.card.cohort:
                baselines.append(TrainedModel(card, partial(Model.load, place), card.fingerprint, name))
    return baselines
