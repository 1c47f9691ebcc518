"""The study file: one frozen, validated statement of data, task, split and models."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self

import tomli_w
from pydantic import Field, model_validator

from forechart.errors import StudyError
from forechart.study.data import Data
from forechart.study.models import AnyModelSettings
from forechart.study.section import Name, Section, read_toml, suggestion, validated
from forechart.study.tasks import Evaluation, Labels, Report, Screening, Split, StayCodesSettings, Task

FREQUENCY_BASELINE = "label_frequency"
VISIT_BASELINE = "visit_pattern"


class Study(Section):
    seed: int = Field(0, ge=0, lt=2**31)
    data: Data
    task: Task | None = None  # `check` and `export` work without one
    split: Split = Split()
    models: dict[Name, AnyModelSettings] = {}
    evaluation: Evaluation = Evaluation()
    report: Report = Report()

    @model_validator(mode="before")
    @classmethod
    def _copy_liked_models(cls, given: Any) -> Any:
        """`like = "other"` starts a model from the settings of one above it."""
        if not isinstance(given, Mapping) or not isinstance(given.get("models"), Mapping):
            return given
        models: dict[str, Any] = {}
        for name, settings in given["models"].items():
            if isinstance(settings, Mapping) and "like" in settings:
                liked = str(settings["like"])
                if not isinstance(models.get(liked), Mapping):
                    raise ValueError(f"models.{name} is like no model above it. {suggestion(liked, [*models])}")
                settings = {**models[liked], **{k: v for k, v in settings.items() if k != "like"}}
            models[name] = settings
        return {**given, "models": models}

    @model_validator(mode="after")
    def _distinct_model_names(self) -> Self:
        names = [FREQUENCY_BASELINE, VISIT_BASELINE, *(name.lower() for name, _, _ in self.repeats())]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"the model name '{repeated[0]}' is taken. Choose another.")
        return self

    def require_task(self) -> StayCodesSettings | Labels | Screening:
        if self.task is None:
            raise StudyError(
                "The study has no [task] section.",
                'Add one, with kind = "stay_codes", "labels" or "screening".',
            )
        return self.task

    def repeats(self) -> list[tuple[str, str, int]]:
        """Each model to train: its folder's name, its section's name and its seed."""
        return [
            (f"{name}-seed{repeat + 1}" if repeat else name, name, self.seed + repeat)
            for name, settings in self.models.items()
            for repeat in range(settings.seeds)
        ]

    def to_toml(self) -> str:
        return tomli_w.dumps(self.model_dump(mode="json", exclude_none=True))


StudyLike = Study | Mapping[str, Any] | str | PathLike[str]


def load_study(study: StudyLike) -> Study:
    """Read a study file, or validate the same keys given as a dict."""
    if isinstance(study, Study):
        return study
    if isinstance(study, Mapping):
        return validated(Study, study, folder=Path(), source="The study")
    path = Path(study)
    return validated(Study, read_toml(path), folder=path.parent, source=str(path))
