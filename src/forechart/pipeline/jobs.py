"""The models that a run trains: the study's, the caller's own, and the baselines."""

import copy
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from forechart.errors import StudyError
from forechart.models.card import CUSTOM_FAMILY
from forechart.models.estimator import Estimator
from forechart.models.frequency import FrequencyEstimator
from forechart.models.loading import FREQUENCY_FAMILY, SKLEARN_FAMILY
from forechart.pipeline.preparation import PreparedStudy
from forechart.storage import file_fingerprint, fingerprint
from forechart.study import FREQUENCY_BASELINE, VISIT_BASELINE, Study
from forechart.study.models import ModelSection, ModelSettings, TabularSettings
from forechart.study.section import checked_name, without_paths


@dataclass(frozen=True)
class TrainingJob:
    name: str
    section: str  # repeats with other seeds share it
    family: str
    create: Callable[[], Estimator]  # makes the untrained estimator
    seed: int
    settings: ModelSection | None = None  # for a model of the study
    key: str = ""  # a fingerprint of all that decides the trained model
    members: tuple["TrainingJob", ...] = ()  # of an ensemble


def own_jobs(study: Study, models: Mapping[str, Any]) -> list[TrainingJob]:
    """Check the caller's models, and return a job for each.

    Their code may have changed in ways that cannot be seen from here, so they are trained afresh by every run.
    """
    if not isinstance(models, Mapping):
        raise StudyError("`models` must be a dict.", 'Name each model: models={"mine": estimator}.')
    taken = study.model_names()
    jobs = []
    for name, model in models.items():
        try:
            checked_name(str(name))
        except ValueError as error:
            raise StudyError(f"models: {error}") from None
        if str(name).lower() in taken:
            raise StudyError(f"models: the name '{name}' is taken.", "Choose another.")
        taken.append(str(name).lower())
        family, estimator = as_estimator(model, feature_settings(study))
        # The caller's object stays untrained, or a second run would start from what the first had learnt.
        create = _copier(estimator)
        jobs.append(TrainingJob(str(name), str(name), family, create, study.seed, key=uuid.uuid4().hex))
    return jobs


def as_estimator(model: Any, features: dict[str, Any]) -> tuple[str, Estimator]:
    """Return the family of a caller's model, and the model as an `Estimator`."""
    from forechart.models.scikit_learn import SklearnEstimator  # slow to import

    if isinstance(model, type):
        raise StudyError(f"{model.__name__} is a class.", f"Give an instance of it: {model.__name__}().")
    if isinstance(model, SklearnEstimator):
        return SKLEARN_FAMILY, model
    if isinstance(model, Estimator):
        return CUSTOM_FAMILY, model
    if hasattr(model, "get_params"):
        return SKLEARN_FAMILY, SklearnEstimator(model, **features)
    missing = [method for method in ("fit", "predict", "save", "load") if not hasattr(model, method)]
    raise StudyError(
        f"{type(model).__name__} is neither a scikit-learn classifier nor a forechart.Estimator.",
        f"It lacks: {', '.join(missing)}.",
    )


def study_jobs(prepared: PreparedStudy) -> list[TrainingJob]:
    """Return a job for each seed of each of the study's models, and after them one for each ensemble."""
    study = prepared.study
    jobs: list[TrainingJob] = []
    for name, section, seed in sorted(study.repeats(), key=lambda repeat: bool(study.members(repeat[1]))):
        settings = study.models[section]
        members = tuple(job for job in jobs if job.section in study.members(section))
        key = fingerprint(
            prepared.key,
            seed,
            without_paths(settings.model_dump(exclude={"seeds"})),
            _pretrained_weights(settings) if isinstance(settings, ModelSettings) else None,
            [(member.section, member.key) for member in members],
        )
        create = _copier(settings.estimator_class()(settings))
        jobs.append(TrainingJob(name, section, settings.family, create, seed, settings, key, members))
    return jobs


def _pretrained_weights(settings: ModelSettings) -> list[str]:
    """Return the fingerprints of the files of local weights that a model starts from."""
    weights = [file for folder in settings.weight_folders() for file in sorted(folder.rglob("*")) if file.is_file()]
    return [*map(file_fingerprint, weights)]


def baseline_jobs(prepared: PreparedStudy) -> list[TrainingJob]:
    """Return a job for each of the task's baselines, and one for the label frequency."""
    baselines: dict[str, tuple[str, Callable[[], Estimator]]] = {
        VISIT_BASELINE: ("haim", _visit_pattern),
        FREQUENCY_BASELINE: (FREQUENCY_FAMILY, FrequencyEstimator),
    }
    return [
        TrainingJob(name, name, *baselines[name], prepared.study.seed, key=prepared.key)
        for name in (*prepared.task.baselines, FREQUENCY_BASELINE)
    ]


def _visit_pattern() -> Estimator:
    from forechart.models.haim.estimator import VisitPatternEstimator  # imports XGBoost

    return VisitPatternEstimator()


def _copier(estimator: Estimator) -> Callable[[], Estimator]:
    return lambda: copy.deepcopy(estimator)


def feature_settings(study: Study) -> dict[str, Any]:
    """Return the feature settings of the study's first tabular model, for a like-for-like comparison."""
    for settings in study.models.values():
        if isinstance(settings, TabularSettings):
            return settings.model_dump(include=set(TabularSettings.model_fields) - {"family", "seeds"})
    return {}
