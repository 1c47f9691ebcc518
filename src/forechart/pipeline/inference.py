"""Opening new data for a trained model: what `predict`, `features`, `explain` and `follow` share."""

from collections.abc import Iterator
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
from forechart.pipeline.data_settings import (
    DataLike,
    data_settings,
)
from forechart.pipeline.frames import naming_frames, require_frames_read
from forechart.pipeline.reading_notices import announce_reading, dropped_rows
from forechart.progress import warn
from forechart.reading import Conventions
from forechart.scratch import scratch_folder
from forechart.sources import read_timeline
from forechart.study.data import Data
from forechart.study.frames import (
    Frame,
    as_polars,
    relocated,
    write_frames,
)
from forechart.study.renames import RenamesLike
from forechart.tasks.moments import read_moments
from forechart.timeline import Timeline

ModelLike = Model | str | PathLike[str]
MomentsLike: TypeAlias = "str | PathLike[str] | Frame"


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
