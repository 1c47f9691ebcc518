"""The study file: one frozen, validated statement of data, task, split and models."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

import tomli_w
from pydantic import Field, PrivateAttr, SerializeAsAny, model_validator

from forechart.errors import StudyError
from forechart.registry import FAMILIES, TASKS
from forechart.storage import atomic_write
from forechart.study.data import Data
from forechart.study.frames import Frames, extract_frames, relocated, write_frames
from forechart.study.models import DEFAULT_MODELS, ENSEMBLE_FAMILY, ModelSection, ModelSettings
from forechart.study.section import Name, Section, chosen_by, read_toml, relative_to, suggestion, validated
from forechart.study.tasks import Evaluation, Leaks, Report, Split, TaskSettings

FREQUENCY_BASELINE = "label_frequency"
VISIT_BASELINE = "visit_pattern"


class Study(Section):
    """The validated settings of a study, which `load_study` returns. They cannot be changed.

    Each key of the study file is an attribute, as in ``study.data.lab_delay``. ``study.models`` is a dict of the
    models' settings by name, and ``study.task`` is None if the file has no task.

    Examples
    --------
    >>> study = forechart.load_study("study.toml")
    >>> study.task.kind, list(study.models)
    ('stay_codes', ['trees', 'mihst'])
    """

    seed: int = Field(
        0,
        ge=0,
        lt=2**31,
        description="The random seed for splits, matching, training and resampling. On one machine, the same seed "
        "gives the same result.",
    )
    data: Data = Field(description="Where the records are, and how they are written.")
    task: Annotated[SerializeAsAny[TaskSettings], chosen_by("kind", TASKS)] | None = Field(
        None,
        description="What to predict, for whom and when. The commands `check` and `export` also work without a task.",
    )
    split: Split = Field(Split(), description="Which patients are held out for evaluation.")
    models: dict[Name, Annotated[SerializeAsAny[ModelSection], chosen_by("family", FAMILIES)]] = Field(
        DEFAULT_MODELS,
        validate_default=True,
        description="The models to train, each in a `[models.NAME]` section. A study with no such section trains "
        "`linear`, `trees`, `mihst` and `ensemble`.",
    )
    leaks: Leaks = Field(Leaks(), description="The leak findings that a person has reviewed.")
    evaluation: Evaluation = Field(Evaluation(), description="How intervals, thresholds and subgroups are computed.")
    report: Report = Field(Report(), description="The report's title, and which counts it suppresses.")

    _frames: Frames = PrivateAttr(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _copy_liked_models(cls, given: Any) -> Any:
        """Start each model that says `like = "other"` from the settings of that one, which is above it."""
        if not isinstance(given, Mapping) or not isinstance(given.get("models"), Mapping):
            return given
        models: dict[str, Any] = {}
        for name, settings in given["models"].items():
            if isinstance(settings, Mapping) and "like" in settings:
                liked = str(settings["like"])
                if not isinstance(models.get(liked), Mapping):
                    raise ValueError(f"models.{name} is like no model above it. {suggestion(liked, [*models])}")
                settings = {**models[liked], **{k: v for k, v in settings.items() if k != "like"}}
                if (settings.get("family") == ENSEMBLE_FAMILY) != (models[liked].get("family") == ENSEMBLE_FAMILY):
                    raise ValueError(
                        f"models.{name} cannot be like '{liked}', as an ensemble shares no settings with other models. "
                        "Remove `like`. An ensemble names the models that it blends in `of`."
                    )
            models[name] = settings
        return {**given, "models": models}

    @model_validator(mode="after")
    def _distinct_model_names(self) -> Self:
        names = self.model_names()
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"the model name '{repeated[0]}' is taken. Choose another.")
        return self

    @model_validator(mode="after")
    def _members_exist(self) -> Self:
        for name in self.models:
            try:
                self.members(name)
            except ValueError as error:
                raise ValueError(f"models.{name}: {error}") from None
        return self

    def without_default_notes(self) -> Self:
        """Return the study for data that has no notes. If its models are the default ones, they then read events."""
        if "models" in self.model_fields_set:
            return self
        models = {
            name: settings.model_copy(update={"inputs": ("events",)})
            if isinstance(settings, ModelSettings)
            else settings
            for name, settings in self.models.items()
        }
        return self.model_copy(update={"models": models})

    def members(self, section: str) -> tuple[str, ...]:
        """Name the sections that a model is built from, if it is an ensemble."""
        return self.models[section].members(self.models)

    def local_encoder(self, section: str) -> str | None:
        """Return the folder of a model's text encoder, or of the one that its members share, if it is in one."""
        readers = (self.models[name] for name in self.members(section) or [section])
        folders = {
            one.local_encoder for one in readers if isinstance(one, ModelSettings) and one.reads_notes_as("vectors")
        }
        return folders.pop() if len(folders) == 1 else None

    def model_names(self) -> list[str]:
        """Return the names that the models and baselines take, in lower case, as some file systems ignore case."""
        return [FREQUENCY_BASELINE, VISIT_BASELINE, *(name.lower() for name, _, _ in self.repeats())]

    def subject_columns(self) -> tuple[str, ...]:
        """Name the columns of the subjects that subgroups and the task use. No other further column is read."""
        return tuple(dict.fromkeys([*self.evaluation.subgroups, *(self.task.subject_columns() if self.task else ())]))

    def require_task(self) -> TaskSettings:
        if self.task is None:
            raise StudyError("The study has no [task] section.", f"Add one. Its kind is one of: {', '.join(TASKS)}.")
        return self.task

    def repeats(self) -> list[tuple[str, str, int]]:
        """List the models to train, each with its folder's name, its section's name and its seed."""
        return [
            (f"{name}-seed{repeat + 1}" if repeat else name, name, self.seed + repeat)
            for name, settings in self.models.items()
            for repeat in range(settings.seeds if isinstance(settings, ModelSettings) else 1)
        ]

    def with_frames_saved(self, folder: Path) -> Self:
        """Write any frames that the study was given into `folder`, and return the study that reads them there."""
        if not self._frames:
            return self
        with atomic_write(folder) as draft:
            write_frames(self._frames, draft)
        saved = relocated(self, folder.resolve())
        saved._frames = {}
        return saved

    def to_toml(self, folder: Path) -> str:
        """Return the study as TOML text, for a file in `folder`.

        Paths within that folder are written as relative paths, so that the folder can be moved.
        """
        return tomli_w.dumps(relative_to(self.model_dump(mode="json", exclude_none=True), folder.resolve()))


StudyLike = Study | Mapping[str, Any] | str | PathLike[str]


def load_study(study: StudyLike) -> Study:
    """Read and validate a study.

    Parameters
    ----------
    study : path or dict or Study
        A TOML file, or a dict with the same keys. In a dict, a polars or pandas frame can take the place of a table's
        path.

    Returns
    -------
    Study
        The settings, with defaults filled in and paths made absolute.

    Raises
    ------
    StudyError
        If a key is unknown or a value is invalid.

    Examples
    --------
    >>> forechart.load_study({"data": {"format": "mimic3", "path": "hospital"}}).data.lab_delay
    '3h'
    """
    if isinstance(study, Study):
        return study
    if isinstance(study, Mapping):
        sections, frames = extract_frames(study)
        loaded = validated(Study, sections, folder=Path(), source="The study")
        loaded._frames = frames
        return loaded
    path = Path(study)
    return validated(Study, read_toml(path), folder=path.parent, source=str(path))
