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
from forechart.models.compatibility.census import sample_of_subjects
from forechart.models.model import Model
from forechart.pipeline.data_fit import require_fit
from forechart.pipeline.data_settings import (
    DataLike,
    data_settings_for,
)
from forechart.pipeline.frames import naming_frames, require_frames_read
from forechart.pipeline.no_moments import no_moment_error
from forechart.pipeline.reading_notices import announce_reading, dropped_rows
from forechart.pipeline.user_tables import MomentsTable, TableLike
from forechart.progress import warn
from forechart.reading import Conventions
from forechart.scratch import scratch_folder
from forechart.sources import read_timeline
from forechart.sources.sample import first_subjects
from forechart.study.data import Data
from forechart.study.frames import (
    relocated,
    write_frames,
)
from forechart.study.renames import RenamesLike
from forechart.tasks.moments import GIVEN_TIME, unknown_stay_warnings
from forechart.timeline import Timeline

ModelLike = Model | str | PathLike[str]
MomentsLike: TypeAlias = TableLike


@dataclass(frozen=True)
class NewData:
    """New data that has been located, but not yet read."""

    model: Model
    settings: Data
    scratch: Path

    def read_moments(self, at: "MomentsLike | None", *, every_event: bool = False) -> MomentsTable | None:
        if at is not None and every_event:
            raise InputError("Moments were given together with every event.", "Use --at or --every-event, not both.")
        return None if at is None else MomentsTable.read(at, self.settings)

    def read(self, subjects: pl.Series | None = None) -> "InferenceData":
        """Read these subjects' records, or everyone's."""
        subjects = None if subjects is None else subjects.drop_nulls().unique()
        timeline = read_timeline(self.settings, self.scratch / "timeline", subjects)
        announce_reading(self.settings, timeline.ledger)
        self.model.task.require_readable(timeline)
        # A format that cannot be filtered gives everyone.
        is_whole = subjects is None or not timeline.subjects["subject_id"].is_in(subjects.implode()).all()
        return InferenceData(self.model, self.settings, timeline, self.scratch, is_whole)


@dataclass(frozen=True)
class InferenceData:
    """New data, read as a model needs it."""

    model: Model
    data: Data
    timeline: Timeline
    scratch: Path
    is_whole: bool  # whether the timeline has every subject of the data

    @property
    def subjects(self) -> pl.Series:
        return self.timeline.subjects["subject_id"]

    def given_moments(self, table: MomentsTable, *, may_have_gaps: bool = False) -> pl.DataFrame:
        """Parse the user's moments, and choose their stays and times as the model's task does."""
        conventions = Conventions.of(self.data, self.timeline.ledger)
        moments = table.moments(self.timeline, conventions, may_have_gaps=may_have_gaps)
        if self.model.task.stay_types:
            for warning in unknown_stay_warnings(moments, self.timeline):
                warn(warning)
        moments = moments.with_columns(pl.col("prediction_time").alias(GIVEN_TIME))
        return self.model.task.with_stays_named(self.model.task.as_scored(moments), self.timeline)

    def prepare(self, subjects: pl.Series | None = None) -> Timeline:
        """Prepare these subjects' charts, or everyone's, and warn of any rows of the data that were dropped."""
        return self._prepare(subjects, with_signs=False)[0]

    def _prepare(self, subjects: pl.Series | None, with_signs: bool) -> tuple[Timeline, pl.DataFrame | None]:
        given = self.timeline, self.scratch / "prepared", subjects
        result = self.model.prepare_and_find_signs(*given) if with_signs else (self.model.prepare(*given), None)
        for sentence in dropped_rows(self.timeline.ledger):
            warn(sentence)
        return result

    def charts_to_score(
        self, table: MomentsTable | None, every_event: bool, *, may_have_gaps: bool = False, with_signs: bool = False
    ) -> tuple[Timeline, pl.DataFrame, pl.DataFrame | None]:
        """Return the prepared timeline, the moments and, if they are asked for, the signs of the model's condition.

        The moments are those of the table, or else those that the task chooses.
        """
        if table is not None:
            moments = self.given_moments(table, may_have_gaps=may_have_gaps)
            prepared, signs = self._prepare(moments["subject_id"].drop_nulls().unique(), with_signs)
        else:
            # The prepared chart chooses the moments, or their times would show where something was redacted.
            prepared, signs = self._prepare(None, with_signs)
            moments = self.model.task.serving_moments(prepared, latest_only=not every_event)
            if moments.is_empty():
                raise no_moment_error(self.model, self.timeline, prepared, None)
            self._warn_of_subjects_without(moments)
        if moments.is_empty():
            raise InputError("The table of moments has no rows.", "Add some, or leave out --at.")
        self.require_fit(prepared, _with_subject_and_time(moments, self.timeline), is_latest=table is None)
        return prepared, moments, signs

    def require_fit(self, prepared: Timeline, moments: pl.DataFrame, *, is_latest: bool) -> None:
        """Refuse data that lacks what the model relies on. `is_latest` says that the data itself chose the moments."""
        feed = self.timeline if self.is_whole else self._read_sample
        require_fit(self.model, feed, prepared, moments, is_latest=is_latest)

    def _read_sample(self, count: int) -> Timeline:
        """Read some of the data's subjects, whether or not they were asked for."""
        sample = sample_of_subjects(first_subjects(self.data, count).to_frame(), count)
        return read_timeline(self.data, self.scratch / "sample", sample["subject_id"])

    def _warn_of_subjects_without(self, moments: pl.DataFrame) -> None:
        subjects, stay_types = self.timeline.subjects.height, self.model.task.stay_types
        if unscored := subjects - moments["subject_id"].n_unique():
            lacking = f"no {' or '.join(stay_types)} stay" if stay_types else "no dated event that the model scores at"
            if self.model.task.abstains_in_stays:
                lacking = f"no moment at risk {self.model.description.timing}"
            warn(f"{unscored:,} of {subjects:,} subjects are not scored: they have {lacking}.")


def _with_subject_and_time(moments: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    """Return the moments that have a time, and whose subject is in the data."""
    return moments.drop_nulls("prediction_time").join(
        timeline.subjects, on="subject_id", how="semi", maintain_order="left"
    )


def warn_if_uncalibrated(model: Model) -> None:
    if model.calibration_warning:
        warn(model.calibration_warning)


def unscored_reasons(model: Model, prepared: Timeline, moments: pl.DataFrame) -> pl.Series:
    """Return why each moment gets no score, or null where it gets one."""
    subject = pl.col("subject_id")
    reason = (
        pl.when(subject.is_null())
        .then(pl.lit("the row names no subject"))
        .when(~subject.is_in(prepared.subjects["subject_id"].implode()))
        .then(pl.lit("the subject is not in the data"))
        .when(pl.col("prediction_time").is_null())
        .then(pl.lit("the row has no time"))
        .otherwise(model.task.exclusion_reasons(prepared, moments))
    )
    return moments.select(reason).to_series()


def warn_of_unsuitable_moments(model: Model, prepared: Timeline, moments: pl.DataFrame) -> None:
    """Count the moments that get no score, and those of a kind that the model was not trained for."""
    reasons = unscored_reasons(model, prepared, moments).drop_nulls().rename("reason")
    for reason, count in reasons.value_counts().sort("reason").iter_rows():
        warn(f"{count:,} of {moments.height:,} moments get no score: {reason}.")
    if mistimed := model.task.is_mistimed(prepared, _with_subject_and_time(moments, prepared)).sum():
        warn(
            f"The model was trained to score {model.description.timing}. "
            f"{mistimed:,} of {moments.height:,} moments differ from that, so their scores may be wrong."
        )


def as_model(model: ModelLike, encoder: str | None = None) -> Model:
    return model if isinstance(model, Model) else Model.load(model, encoder=encoder)


@contextmanager
def open_data(model: Model, data: DataLike, rename: RenamesLike | None = None, **overrides: Any) -> Iterator[NewData]:
    """Locate the data. What is then read goes into a scratch folder, which is removed at the end."""
    settings, frames = data_settings_for(model, data, overrides, rename)
    # A cluster's workers share the current folder, but not this machine's temporary one.
    with scratch_folder(Path.cwd() if current_client() else None) as scratch, naming_frames(scratch / "frames"):
        write_frames(frames, scratch / "frames")
        settings = relocated(settings, scratch / "frames")
        if frames:
            require_frames_read(settings)
        yield NewData(model, settings, scratch)
