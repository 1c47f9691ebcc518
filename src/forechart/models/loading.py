"""Finding and loading the estimator of a model folder. No class is imported because a folder names it."""

import inspect
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from forechart.errors import InputError, StudyError
from forechart.models.card import CUSTOM_FAMILY, ModelCard
from forechart.models.estimator import EncodesNotes, Estimator
from forechart.models.frequency import FrequencyEstimator
from forechart.registry import FAMILIES

FREQUENCY_FAMILY, SKLEARN_FAMILY = "frequency", "scikit-learn"
CUSTOM_FOLDER = "estimator"  # a custom estimator's files lie apart, so that they cannot clash with forechart's


def qualified_name(code: Any) -> str:
    """Return the name of a class or function. A name stands for itself."""
    return code if isinstance(code, str) else f"{code.__module__}.{code.__qualname__}"


def load_estimator(
    folder: Path, card: ModelCard, trusted: Sequence[Any], encoder: str | None, cache: Path | None
) -> Estimator:
    if card.family == SKLEARN_FAMILY:
        from forechart.models.scikit_learn import SklearnEstimator  # slow to import

        return SklearnEstimator.load_with_encoder(folder, encoder, cache, [*map(qualified_name, trusted)])
    if card.family == CUSTOM_FAMILY:
        return load_as(_custom_class(folder, card, trusted), folder / CUSTOM_FOLDER, encoder, cache)
    if card.family == FREQUENCY_FAMILY:
        return FrequencyEstimator.load(folder)
    return load_family(card.family, folder, encoder, cache)


def load_family(family: str, folder: Path, encoder: str | None, cache: Path | None) -> Estimator:
    """Load an estimator of one of the families that a study can name."""
    if family not in FAMILIES:
        raise InputError(f"{folder} holds a model of a family that this forechart lacks.", "Upgrade forechart.")
    return load_as(pkgutil.resolve_name(FAMILIES[family]).estimator_class(), folder, encoder, cache)


def load_as(cls: type[Estimator], folder: Path, encoder: str | None = None, cache: Path | None = None) -> Estimator:
    """Load an estimator of this class, and refuse a `load` method that does not give one."""
    if issubclass(cls, EncodesNotes):
        return cls.load_with_encoder(folder, encoder, cache)
    is_instance_method = inspect.isfunction(inspect.getattr_static(cls, "load", None))
    loaded = None if is_instance_method else cls.load(folder)
    if not isinstance(loaded, Estimator):
        raise StudyError(
            f"{cls.__name__}.load is not a class method that returns the estimator.",
            "Write it as `load(cls, folder)` under @classmethod, and end it with `return`.",
        )
    return loaded


def code_needed_by(estimator: Estimator) -> list[Any]:
    """Return what `Model.load` must be given as `trusted` to load this trained estimator again."""
    if hasattr(estimator, "foreign_types"):
        return list(estimator.foreign_types())
    return [type(estimator)]


def _custom_class(folder: Path, card: ModelCard, trusted: Sequence[Any]) -> type[Estimator]:
    """Return the caller's class of the saved name. Its module may differ, as when it was `__main__` in training."""
    name = str(card.estimator).rpartition(".")[2]
    for candidate in trusted:
        if isinstance(candidate, type) and candidate.__name__ == name:
            return candidate
    raise InputError(
        f"{folder} holds a model of the class {name}, which forechart does not import unasked.",
        f"Load it in Python, with forechart.Model.load(folder, trusted={name}), and pass that as the model.",
    )
