"""`run`: cohort, training, evaluation and report."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from forechart.cluster import on_cluster
from forechart.errors import StudyError
from forechart.pipeline.cross_validation import fold_cohorts, train_folds
from forechart.pipeline.distributed import as_main_process
from forechart.pipeline.finished import Run
from forechart.pipeline.folder import RunFolder, claimed
from forechart.pipeline.input_coverage import coverage_warnings, input_coverage, study_readers, with_usable_inputs
from forechart.pipeline.jobs import TrainingJob, baseline_jobs, own_jobs, study_jobs
from forechart.pipeline.leaks import check_leaks
from forechart.pipeline.preparation import PreparedStudy, prepare_study, require_trainable
from forechart.pipeline.reporting import record_study, score_and_report
from forechart.pipeline.scoring import require_applicable_evaluation
from forechart.pipeline.training import check_jobs, is_trained, train
from forechart.progress import say, warn
from forechart.study import StudyLike, load_study


def run(
    study: StudyLike,
    out: str | PathLike[str],
    *,
    models: Mapping[str, Any] | None = None,
    cluster: str | None = None,
) -> Run:
    """Train and evaluate a study's models, and write the report.

    Calling this again with the same folder resumes the run. A finished step is repeated only if its settings, the
    contents of its inputs or forechart's code have changed.

    Parameters
    ----------
    study : path or dict or Study
        The study. In a dict, a polars or pandas frame can take the place of a table's path.
    out : path
        A new folder, or the folder of an earlier run to resume.
    models : dict, optional
        Your own models, by name, to train in addition to the study's. Each is an `Estimator` or a scikit-learn
        classifier. A classifier gets the features of the study's first HAIM model, or else HAIM's default features.
        Every call trains a fresh copy of each of your models.
    cluster : str, optional
        The address of a Dask scheduler whose workers share the work.

    Returns
    -------
    Run
        The run's metrics, predictions, figures and models.

    Raises
    ------
    StudyError
        If the study is invalid, or if the leak checks stop the run before training. Their findings are then in the
        folder's ``leaks.csv``.
    PromiseError
        If the scores of one of your own estimators depend on later facts or on other subjects.

    Examples
    --------
    >>> from sklearn.ensemble import RandomForestClassifier
    >>> run = forechart.run("study.toml", "runs/forest", models={"forest": RandomForestClassifier(20)})
    >>> run.metrics["model"].unique(maintain_order=True).to_list()
    ['trees', 'mihst', 'forest', 'label_frequency']
    """
    study = load_study(study)
    study.require_task()
    callers_jobs = own_jobs(study, {} if models is None else models)
    if not study.models and not callers_jobs:
        raise StudyError("The study has no model.", "Remove its empty [models], to train the default ones.")

    def jobs_of(prepared: PreparedStudy) -> list[TrainingJob]:
        return [*study_jobs(prepared), *callers_jobs, *baseline_jobs(prepared)]

    with as_main_process(), on_cluster(cluster), claimed(Path(out).resolve(), "run") as folder:
        prepared = with_usable_inputs(prepare_study(study.with_frames_saved(folder.inputs), folder))
        require_trainable(prepared.cohort)
        require_applicable_evaluation(prepared)
        jobs, cohorts = jobs_of(prepared), fold_cohorts(prepared)
        for cohort in (prepared.cohort, *cohorts):
            check_jobs([job for job in jobs if not is_trained(job, folder)], cohort)
        record_study(prepared, folder, [job.key for job in jobs])
        leaks = check_leaks(prepared, folder)
        _warn_of_other_models(folder, [job.name for job in jobs])
        warnings = coverage_warnings(input_coverage(prepared, study_readers(prepared.study)))
        for warning in warnings:  # now, as training takes long
            say(warning)
        folds = train_folds(prepared, cohorts, folder, jobs_of)
        trained = [train(job, prepared, folder) for job in jobs]
        score_and_report(
            prepared, folder, trained, prepared.task, leaks, warnings + _unlearnable_labels(prepared), folds=folds
        )
    return Run(out, {model.card.name: model.trusted for model in trained})


def _unlearnable_labels(prepared: PreparedStudy) -> list[str]:
    """Return a warning if some labels lack one outcome or both in the training split."""
    positives, negatives = prepared.cohort.split("train").class_counts()
    if count := int(((positives == 0) | (negatives == 0)).sum()):
        return [
            f"The training split lacks one or both outcomes for {count:,} of the labels, so their scores mean nothing."
        ]
    return []


def _warn_of_other_models(folder: RunFolder, names: list[str]) -> None:
    if others := sorted(path.name for path in folder.models.glob("*") if path.is_dir() and path.name not in names):
        warn(f"These models of an earlier run are kept in the folder, but are not in this report: {', '.join(others)}.")
