"""Predict from a patient's chart at every moment of care, using only what was known then."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from forechart.errors import ForechartError, InputError, StudyError, TrainingError
from forechart.threads import wait_passively

if TYPE_CHECKING:
    from forechart.models.model import Model
    from forechart.pipeline.check import check
    from forechart.pipeline.evaluate import evaluate
    from forechart.pipeline.explain import explain
    from forechart.pipeline.export import export
    from forechart.pipeline.follow import follow
    from forechart.pipeline.predict import predict
    from forechart.pipeline.run import Run, run
    from forechart.pipeline.validate import validate
    from forechart.progress import showing_progress
    from forechart.study import Study, load_study
    from forechart.tasks.screening.matching import match

__all__ = [
    "ForechartError",
    "InputError",
    "Model",
    "Run",
    "Study",
    "StudyError",
    "TrainingError",
    "check",
    "evaluate",
    "explain",
    "export",
    "follow",
    "load_study",
    "match",
    "predict",
    "run",
    "showing_progress",
    "validate",
]

wait_passively()

_HOMES = {
    "Model": "models.model",
    "Run": "pipeline.run",
    "Study": "study",
    "load_study": "study",
    "match": "tasks.screening.matching",
    "showing_progress": "progress",
}


def __getattr__(name: str) -> Any:
    """Each name is imported when it is first used, as some bring in heavy libraries."""
    if name not in __all__:
        raise AttributeError(f"module 'forechart' has no attribute '{name}'")
    return getattr(import_module(f"forechart.{_HOMES.get(name, f'pipeline.{name}')}"), name)


def __dir__() -> list[str]:
    return __all__
