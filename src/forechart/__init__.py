"""Predict from a patient's chart at every moment of care, using only what was known then."""

import os
import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from forechart.caches import redirect_unwritable_caches
from forechart.errors import ForechartError, ForechartWarning, InputError, PromiseError, StudyError, TrainingError
from forechart.threads import avoid_rival_runtimes, wait_passively

if TYPE_CHECKING:
    from forechart.models.estimator import Estimator, FitResult, TrainingData
    from forechart.models.model import Model
    from forechart.models.scikit_learn import SklearnEstimator
    from forechart.pipeline.check import Check, check
    from forechart.pipeline.check_estimator import check_estimator
    from forechart.pipeline.evaluate import evaluate
    from forechart.pipeline.explain import Explanation, explain
    from forechart.pipeline.export import export
    from forechart.pipeline.features import embed, features
    from forechart.pipeline.finished import Figure, Run
    from forechart.pipeline.follow import LiveStay, follow
    from forechart.pipeline.match import match
    from forechart.pipeline.predict import predict
    from forechart.pipeline.review import review
    from forechart.pipeline.run import run
    from forechart.pipeline.validate import validate
    from forechart.progress import showing_progress
    from forechart.study import Study, load_study
    from forechart.timeline import Chart, Charts

__all__ = [
    "Chart",
    "Charts",
    "Check",
    "Estimator",
    "Explanation",
    "Figure",
    "FitResult",
    "ForechartError",
    "ForechartWarning",
    "InputError",
    "LiveStay",
    "Model",
    "PromiseError",
    "Run",
    "SklearnEstimator",
    "Study",
    "StudyError",
    "TrainingData",
    "TrainingError",
    "check",
    "check_estimator",
    "embed",
    "evaluate",
    "explain",
    "export",
    "features",
    "follow",
    "load_study",
    "match",
    "predict",
    "review",
    "run",
    "showing_progress",
    "validate",
]

# Any other name is in the module of that name under `pipeline`.
_MODULE_OF = {
    **dict.fromkeys(["Chart", "Charts"], "timeline"),
    **dict.fromkeys(["Estimator", "FitResult", "TrainingData"], "models.estimator"),
    **dict.fromkeys(["Figure", "Run"], "pipeline.finished"),
    **dict.fromkeys(["Study", "load_study"], "study"),
    "Check": "pipeline.check",
    "Explanation": "pipeline.explain",
    "LiveStay": "pipeline.follow",
    "Model": "models.model",
    "SklearnEstimator": "models.scikit_learn",
    "embed": "pipeline.features",
    "showing_progress": "progress",
}


def __getattr__(name: str) -> Any:
    """Import each name when it is first used, as some bring in heavy libraries."""
    if name not in __all__:
        raise AttributeError(f"module 'forechart' has no attribute '{name}'")
    return getattr(import_module(f"forechart.{_MODULE_OF.get(name, f'pipeline.{name}')}"), name)


def __dir__() -> list[str]:
    return __all__


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        """Keep `forechart.features` the function. Importing the subpackage of that name would replace it."""
        if not (name in __all__ and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
avoid_rival_runtimes()
wait_passively()
redirect_unwritable_caches()
# polars gives freed memory back to the system within a second, and then pays to get it again for the next shard.
os.environ.setdefault("_RJEM_MALLOC_CONF", "dirty_decay_ms:10000,oversize_threshold:0")
# Both libraries read these when they are imported. ONNX Runtime's own switch comes too late to stop its uploader.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
