"""Opening new data for a trained model: what `predict`, `features`, `explain` and `follow` share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import polars as pl

from forechart.cluster import current_client
from forechart.errors import InputError
from forechart.models.model import Model
from forechart.pipeline.data_fit import require_fit
from forechart.pipeline.frames import naming_frames, require_frames_read
from forechart.pipeline.reading_notices import announce_reading, dropped_rows
from forechart.progress import warn
from forechart.reading import Conventions
from forechart.scratch import scratch_folder
from forechart.sources import read_timeline
from forechart.study.data import Data
from forechart.study.frames import (
    TABLE_SECTIONS,
    Frame,
    Frames,
    as_polars,
    extract_data_frames,
    is_frame,
    relocated,
    write_frames,
)
from forechart.study.renames import RenamesLike, load_renames
from forechart.study.section import read_toml, validated
from forechart.tasks.moments import read_moments
from forechart.timeline import Timeline

ModelLike = Model | str | PathLike[str]
DataLike: TypeAlias = "str | PathLike[str] | Mapping[str, Any] | Data | Frame"
MomentsLike: TypeAlias = "str | PathLike[str] | Frame"

_KEYS_OF_ANY_FORMAT = ("timezone", "summary_types", "rename")


@dataclass(frozen=True)
class InferenceData:
    """New data, read as a model needs it."""

    model: Model
    data: Data
    timeline: Timeline
    scratch: Path

    @property
    def conventions(self) -> Conventions:
        return Conventions.of(self.data, self.timeline.ledger)

    def read_moments(self, at: MomentsLike) -> pl.DataFrame:
        """Read the user's table of moments, and name their stays as the model's task does."""
        table = Path(at) if isinstance(at, str | PathLike) else as_polars(at)
        return self.model.task.with_stays_named(read_moments(table, self.timeline, self.conventions), self.timeline)

    def prepare(self, subjects: pl.Series | None = None) -> Timeline:
        """Prepare these subjects' charts, or everyone's, and warn of any rows of the data that were dropped."""
        prepared = self.model.prepare(self.timeline, self.scratch / "prepared", subjects)
        for sentence in dropped_rows(self.timeline.ledger):
            warn(sentence)
        return prepared

    def charts_to_score(self, at: "MomentsLike | None", every_event: bool) -> tuple[Timeline, pl.DataFrame]:
        """Return the prepared timeline and the moments: those of `at`, or else those that the task chooses."""
        if at is not None and every_event:
            raise InputError("Moments were given together with every event.", "Use --at or --every-event, not both.")
        if at is not None:
            moments = self.read_moments(at)
            prepared = self.prepare(moments["subject_id"].unique())
        else:
            # The prepared chart chooses the moments, or their times would show where something was redacted.
            prepared = self.prepare()
            moments = self.model.task.serving_moments(prepared, latest_only=not every_event)
            self._warn_of_subjects_without(moments)
        if moments.is_empty():
            raise InputError("The data gives no moment to score.", "Give the moments with --at.")
        self.require_fit(prepared, moments, is_latest=at is None)
        return prepared, moments

    def require_fit(self, prepared: Timeline, moments: pl.DataFrame, *, is_latest: bool) -> None:
        """Refuse data that lacks what the model relies on. `is_latest` says that the data itself chose the moments."""
        require_fit(self.model, self.timeline, prepared, moments, is_latest=is_latest)

    def _warn_of_subjects_without(self, moments: pl.DataFrame) -> None:
        subjects, stay_types = self.timeline.subjects.height, self.model.task.stay_types
        if unscored := subjects - moments["subject_id"].n_unique():
            lacking = f"no {' or '.join(stay_types)} stay" if stay_types else "no dated event that the model scores at"
            warn(f"{unscored:,} of {subjects:,} subjects are not scored: they have {lacking}.")


def warn_if_uncalibrated(model: Model) -> None:
    if model.calibration_warning:
        warn(model.calibration_warning)


def warn_of_unsuitable_moments(model: Model, prepared: Timeline, moments: pl.DataFrame) -> None:
    """Count the moments that get no score, and those of a kind that the model was not trained for."""
    reasons = model.task.exclusion_reasons(prepared, moments).drop_nulls().rename("reason")
    for reason, count in reasons.value_counts().sort("reason").iter_rows():
        warn(f"{count:,} of {moments.height:,} moments get no score: {reason}.")
    if mistimed := model.task.is_mistimed(prepared, moments).sum():
        warn(
            f"The model was trained to score {model.description.timing}. "
            f"{mistimed:,} of {moments.height:,} moments differ from that, so their scores may be wrong."
        )


def as_model(model: ModelLike, encoder: str | None = None) -> Model:
    return model if isinstance(model, Model) else Model.load(model, encoder=encoder)


@contextmanager
def open_data(
    model: Model, data: DataLike, rename: RenamesLike | None = None, **overrides: Any
) -> Iterator[InferenceData]:
    """Read the data into a scratch folder, which is removed at the end."""
    settings, frames = data_settings(model.card.data, data, overrides, rename)
    # A cluster's workers share the current folder, but not this machine's temporary one.
    with scratch_folder(Path.cwd() if current_client() else None) as scratch, naming_frames(scratch / "frames"):
        write_frames(frames, scratch / "frames")
        settings = relocated(settings, scratch / "frames")
        if frames:
            require_frames_read(settings)
        timeline = read_timeline(settings, scratch / "timeline")
        announce_reading(settings, timeline.ledger)
        model.task.require_readable(timeline)
        yield InferenceData(model, settings, timeline, scratch)


def data_settings(
    trained_with: Mapping[str, Any], data: DataLike, overrides: Mapping[str, Any], rename: RenamesLike | None = None
) -> tuple[Data, Frames]:
    """Return the [data] section for new data, and any frames in it.

    A study file or a dict of [data] keys says everything. A folder or bare frames take the format and the mapping of
    the training data. `rename` adds to either.
    """
    overrides = {key: value for key, value in overrides.items() if value is not None}
    if overrides.get("format", trained_with["format"]) != trained_with["format"]:
        trained_with = _for_format(trained_with, overrides["format"])
    folder, source = Path(), "The data settings"
    section: Mapping[str, Any]
    if isinstance(data, Data):
        section = data.model_dump(exclude_unset=True)
    elif isinstance(data, Mapping):
        section = _for_frames(trained_with, data) if data and all(map(_is_frames, data.values())) else data
    elif not isinstance(data, str | PathLike):
        if not is_frame(data):
            raise InputError(f"A {type(data).__name__} cannot be read as data.", "Give a folder, a frame or a dict.")
        is_meds = trained_with["format"] == "meds"
        section = {**trained_with, "path": data} if is_meds else _for_frames(trained_with, {"events": data})
    elif Path(data).suffix == ".toml":
        section, folder, source = read_toml(Path(data)).get("data", {}), Path(data).parent, f"{data}, [data]"
    else:
        section = {**trained_with, "path": Path(data)}
    section, frames = extract_data_frames({**section, **overrides})
    return validated(Data, section, folder=folder, source=source).with_renames(load_renames(rename)), frames


def _is_frames(given: Any) -> bool:
    return is_frame(given) or (isinstance(given, list | tuple) and bool(given) and all(map(is_frame, given)))


def _for_format(trained_with: Mapping[str, Any], data_format: str) -> dict[str, Any]:
    """Return those of the training data's settings that also hold for data of another format."""
    return {key: value for key, value in trained_with.items() if key in _KEYS_OF_ANY_FORMAT} | {"format": data_format}


def _for_frames(trained_with: Mapping[str, Any], frames: Mapping[str, Any]) -> dict[str, Any]:
    """Return the [data] section for frames that are named after the training data's files, or after our own tables."""
    if not set(frames) <= set(TABLE_SECTIONS):
        return {**trained_with, "path": frames}
    if trained_with["format"] != "tables":
        trained_with = _for_format(trained_with, "tables")
    section = {key: value for key, value in trained_with.items() if key not in TABLE_SECTIONS}
    for name, given in frames.items():
        tables = [as_polars(frame) for frame in (given if isinstance(given, list | tuple) else [given])]
        mappings = trained_with.get(name) or [{}]
        if len(mappings) not in (1, len(tables)):
            raise InputError(
                f"The model was trained on {len(mappings)} tables of {name}, and each has its own mapping.",
                "Give a list with a frame for each, in the study's order, or name each frame after its file.",
            )
        section[name] = [_mapping_of(table, mappings[place % len(mappings)]) for place, table in enumerate(tables)]
    return section


def _mapping_of(table: pl.DataFrame, trained_with: Mapping[str, Any]) -> dict[str, Any]:
    """Return a training table's mapping for a frame, whose columns may go by the file's names or by ours."""
    renamed = {
        column: header
        for column, header in trained_with.get("columns", {}).items()
        if header in table.columns or column not in table.columns
    }
    return {**trained_with, "columns": renamed, "files": table}
