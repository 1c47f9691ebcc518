"""`predict`: a saved model on new data."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl

from forechart.cluster import current_client, on_cluster
from forechart.errors import InputError
from forechart.models.model import Model
from forechart.models.recognition import recognition
from forechart.pipeline.meds_predictions import as_meds_predictions
from forechart.pipeline.outputs import check_table_path, write_batches, write_table
from forechart.progress import say, step
from forechart.reading import Conventions
from forechart.results.findings import SYNTHETIC
from forechart.sources import locate_files, read_timeline
from forechart.study.data import Data
from forechart.study.section import read_toml, validated
from forechart.tasks.moments import event_moments, latest_moments, name_current_stays, read_moments
from forechart.timeline import Timeline

ModelLike = Model | str | PathLike[str]
DataLike = str | PathLike[str] | Mapping[str, Any]

_OF_ANY_FORMAT = ("timezone", "summary_types")


@dataclass(frozen=True)
class Reading:
    """New data, opened as a model needs it."""

    model: Model
    data: Data
    timeline: Timeline
    scratch: Path

    @property
    def conventions(self) -> Conventions:
        return Conventions.of(self.data, self.timeline.ledger)

    @property
    def stays(self) -> pl.DataFrame | None:
        """The stays that moments name, if the model was trained on moments that named theirs."""
        types = self.model.card.stay_types
        return self.timeline.stays.filter(pl.col("stay_type").is_in(types)) if types else None

    def moments(self, at: pl.DataFrame | str | PathLike[str]) -> pl.DataFrame:
        table = at if isinstance(at, pl.DataFrame) else Path(at)
        moments = read_moments(table, self.timeline, self.conventions)
        return (
            moments
            if self.stays is None
            else name_current_stays(moments, self.stays, even_if_closed=self.model.card.task == "stay_codes")
        )


def as_model(model: ModelLike, encoder: str | None = None, cache: Path | None = None) -> Model:
    return model if isinstance(model, Model) else Model.load(model, encoder=encoder, cache=cache)


def data_settings(trained_with: Mapping[str, Any], data: DataLike, overrides: Mapping[str, Any]) -> Data:
    """A study file or a dict says everything. A path takes the format and mapping of the training data."""
    overrides = {key: value for key, value in overrides.items() if value is not None}
    if isinstance(data, Mapping):
        return validated(Data, {**data, **overrides}, folder=Path(), source="data")
    path = Path(data)
    if path.suffix == ".toml":
        return validated(
            Data,
            {**read_toml(path).get("data", {}), **overrides},
            folder=path.parent,
            source=f"{path}, [data]",
        )
    if overrides.get("format", trained_with["format"]) != trained_with["format"]:
        trained_with = {key: value for key, value in trained_with.items() if key in _OF_ANY_FORMAT}
    return validated(Data, {**trained_with, **overrides, "path": path}, folder=Path(), source="The data settings")


@contextmanager
def reading(model: Model, data: DataLike, **overrides: Any) -> Iterator[Reading]:
    settings = data_settings(model.card.data, data, overrides)
    # A cluster's workers share the current folder, but not this machine's temporary one.
    with tempfile.TemporaryDirectory(prefix=".forechart-", dir=Path.cwd() if current_client() else None) as scratch:
        timeline = read_timeline(settings, Path(scratch) / "timeline")
        for table, account in timeline.ledger.tables.items():
            for reason, rows in account.dropped.items():
                say(f"{table}: {rows:,} of {account.read:,} rows dropped: {reason}")
        yield Reading(model, settings, timeline, Path(scratch))


def predict(
    model: ModelLike,
    data: DataLike,
    *,
    at: pl.DataFrame | str | PathLike[str] | None = None,
    every_event: bool = False,
    format: str | None = None,
    timezone: str | None = None,
    encoder: str | None = None,
    cluster: str | None = None,
) -> pl.DataFrame:
    """Score new data: at the moments of `at`, after every event, or else at each subject's latest moment."""
    with (
        on_cluster(cluster),
        reading(as_model(model, encoder), data, format=format, timezone=timezone) as opened,
    ):
        return opened.model.collect(_batches(opened, at, every_event))


def write_predictions(
    model: Path,
    data: Path,
    out: Path,
    *,
    at: Path | None,
    every_event: bool,
    as_meds: bool,
    encoder: str | None,
    **overrides: Any,
) -> None:
    """As `predict`, into a file, without holding all predictions in memory."""
    check_table_path(out)
    if at and out.resolve() == at.resolve():
        raise InputError(f"{out} is the table of moments.", "Give --out another name.")
    with reading(as_model(model, encoder), data, **overrides) as opened:
        if any(out.resolve() in paths for paths in locate_files(opened.data).values()):
            raise InputError(f"{out} is one of the data's files.", "Give --out another name.")
        batches = _batches(opened, at, every_event)
        if as_meds:
            write_table(
                as_meds_predictions(opened.model.card, opened.model.collect(batches), at, opened.conventions),
                out,
            )
        else:
            write_batches(batches, opened.model.columns, out)


def _batches(
    opened: Reading, at: pl.DataFrame | str | PathLike[str] | None, every_event: bool
) -> Iterator[pl.DataFrame]:
    model, timeline = opened.model, opened.timeline
    if at is not None and every_event:
        raise InputError("Moments were given together with every event.", "Use --at or --every-event, not both.")
    moments = None if at is None else opened.moments(at)
    # The prepared chart chooses the moments, or their times would show where something was redacted.
    prepared = model.prepare(timeline, opened.scratch, None if moments is None else moments["subject_id"].unique())
    if moments is None:
        moments = (event_moments if every_event else latest_moments)(prepared, opened.stays)
        if unscored := timeline.subjects.height - moments["subject_id"].n_unique():
            lacking = f"no {' or '.join(model.card.stay_types)} stay" if model.card.stay_types else "no dated event"
            say(f"{unscored:,} of {timeline.subjects.height:,} subjects are not scored: they have {lacking}.")
    if moments.is_empty():
        raise InputError(f"{opened.data.path} gives no moment to score.", "Give the moments with --at.")
    say(recognition(model, prepared, moments).require())
    if outside := int((~model.covers(prepared, moments)).sum()):
        say(f"{outside:,} moments get no score: age or sex is unknown, or outside the model's population.")
    if model.card.synthetic:
        say(SYNTHETIC.replace("This data is", "This model's training data is"))
    if model.card.task == "screening" and model.card.calibration.odds_factor == 1:
        say("Probabilities reflect the sampling of cases and controls, and overstate the risk among all patients.")
    with step("Scoring", moments.height * len(model.card.labels)) as advance:
        for batch in model.batches(prepared, moments):
            yield batch
            advance(batch.height)
