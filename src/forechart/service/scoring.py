"""Score the chart of one call. This runs in worker threads, may outlast its call, and writes nothing."""

import json
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from forechart.models.model import Model
from forechart.models.reasons import reasons_for
from forechart.reading.times import wall_clock
from forechart.service.audit import INCOMPLETE_FEED, MISTIMED, NO_CURRENT_STAY, UNRECOGNISED_CHART, AuditRecord
from forechart.service.cards import Card, forecast_card, screening_card
from forechart.service.chart import FetchedChart
from forechart.service.config import Service
from forechart.service.protocol import Call
from forechart.service.rehearsal import made_up_chart
from forechart.service.sensitivity import SensitiveReasons, sensitive_labels
from forechart.service.source import ChartSource
from forechart.service.standing import Encounters
from forechart.tasks.moments import one_moment
from forechart.tasks.redaction.memory import Memory
from forechart.timeline import Timeline

_DECILES = 10
_REASONS_PER_LABEL = 2
_REASONS_HOLD_FOR = timedelta(minutes=1)  # some say how long ago a thing happened
_SAME_SCORE = 1e-4


@dataclass(frozen=True)
class Scored:
    """A scored call: its record so far, and its card, which has no uuid yet."""

    record: AuditRecord
    card: Card
    is_due: bool  # whether the score calls for the card
    encounters: Encounters


@dataclass
class _Prepared:
    """A prepared chart, with the likeliest labels and reasons of its last forecast."""

    timeline: Timeline
    explained: pl.DataFrame | None = None
    scored: tuple[pl.DataFrame, pl.DataFrame] | None = None  # the last moment, and its predictions

    def predictions(self, model: Model, moment: pl.DataFrame) -> pl.DataFrame:
        """Score a moment, unless it was the last to be scored, as a screen's is for the rest of the day."""
        last = self.scored
        if last is None or not last[0].equals(moment):
            self.scored = last = moment, model.collect(model.batches(self.timeline, moment))
        return last[1]

    def recent_reasons(self, likeliest: pl.DataFrame) -> pl.Series | None:
        """Return the last reasons if they were for the same forecast just now, as when one visit calls two hooks."""
        last = self.explained
        if last is None or not last["stay_id", "label"].equals(likeliest["stay_id", "label"]):
            return None
        is_recent = (likeliest["prediction_time"] - last["prediction_time"]).abs() <= _REASONS_HOLD_FOR
        is_same = (likeliest["score"] - last["score"]).abs() <= _SAME_SCORE
        return last["reasons"] if (is_recent & is_same).all() else None


@dataclass(frozen=True)
class _Ready:
    """A chart that the model can read, with the moment to score."""

    prepared: _Prepared
    moment: pl.DataFrame
    now: datetime
    encounters: Encounters
    record: AuditRecord
    original: Timeline | None = None  # the chart before it was prepared


class Scorer:
    """Scores charts with one model. If all its labels are sensitive it screens, and otherwise it forecasts."""

    def __init__(self, model: Model, charts: ChartSource, settings: Service, timezone: str) -> None:
        self._model, self._charts, self._settings = model, charts, settings
        self._timezone = ZoneInfo(timezone)
        self._sensitive_labels = sensitive_labels(model)
        self.is_sensitive = len(self._sensitive_labels) == len(model.card.labels)
        self._sensitive_reasons = None if self.is_sensitive else SensitiveReasons()
        self._judging = threading.Lock()
        self._memory = Memory()
        self._prepared: dict[int, _Prepared] = {}  # by the id of a timeline, for as long as the source keeps that

    def rehearse(self) -> None:
        """Score a made-up chart, so that no call pays for compiling and loading what the model needs."""
        now = self._now()
        timeline, subject, stay = made_up_chart(self._model, now)
        with suppress(Exception):  # a user's model may need more of a chart, and a real fault shows in the first call
            prepared, moment = self._model.prepare(timeline), one_moment(subject, stay, now)
            self._model.expectations.compare(prepared, moment)
            self._score(
                _Ready(_Prepared(prepared), moment, now, Encounters(None, {}, frozenset()), AuditRecord("view"))
            )

    def job(self, call: Call, fetched: FetchedChart, record: AuditRecord) -> Callable[[], Scored | AuditRecord]:
        """Return a function that scores the chart, or else gives the record with the reason that it has no score.

        If the function is called again, as when notes had to be encoded, it does not read and judge the chart again.
        """
        read = cache(lambda: self._read(call, fetched, record))
        return lambda: ready if isinstance(ready := read(), AuditRecord) else self._score(ready)

    def _now(self) -> datetime:
        return wall_clock(datetime.now(UTC), self._timezone)

    def _prepare(self, timeline: Timeline) -> _Prepared:
        """Prepare a chart, unless it is unchanged. Of one that has changed, only what is new is judged."""
        if id(timeline) not in self._prepared:
            with self._memory.in_use():
                prepared = self._model.prepare(replace(timeline))  # a copy, so that nothing here keeps it alive
            self._prepared[id(timeline)] = _Prepared(prepared)
            weakref.finalize(timeline, self._prepared.pop, id(timeline), None)
        return self._prepared[id(timeline)]

    def _read(self, call: Call, fetched: FetchedChart, record: AuditRecord) -> _Ready | AuditRecord:
        """Read the chart, choose the moment, and check that the model is meant for both."""
        task, named, now = self._model.task, call.context.encounter_id, self._now()
        chart = self._charts.read(call, fetched)
        if chart.has_died:
            return replace(record, result="the patient has died")
        kept = self._prepare(chart.timeline)
        prepared = kept.timeline
        live = chart.without_stale_stays(prepared, now)
        present = task.live_moment(live, call.context.patient_id, now, named)
        if present is None:
            return replace(record, result=NO_CURRENT_STAY, detail=chart.unknown_classes)
        moment = task.trained_moment(live, present)
        if moment is None:
            detail = f"The model was trained to score {self._model.description.timing}."
            return replace(record, result=MISTIMED, detail=detail)
        # What the model predicts may have happened since the moment that it scores.
        reasons = task.exclusion_reasons(prepared, present if moment is present else pl.concat([moment, present]))
        if reason := reasons.drop_nulls().first():
            return replace(record, result="the patient is outside the model's population", detail=str(reason))
        with self._judging:
            verdict = self._charts.judge(chart, prepared, moment)
        if verdict.problems:
            result = INCOMPLETE_FEED if verdict.is_only_absence else UNRECOGNISED_CHART
            return replace(record, result=result, detail=f"{verdict.problem}\n\n{verdict.renames}".strip())
        closed = chart.encounters_that_are("finished", "cancelled", "entered-in-error")
        encounters = Encounters.of(prepared.stays, live.stays, closed, moment["stay_id"].item() or named, now)
        record = replace(record, detail=_joined(*verdict.warnings, self._model.calibration_warning))
        return _Ready(kept, moment, now, encounters, record, chart.timeline)

    def _score(self, ready: _Ready) -> Scored:
        model = self._model
        predictions = ready.prepared.predictions(model, ready.moment)
        listed = predictions.with_row_index("number")
        if not self.is_sensitive:
            listed = listed.filter(~pl.col("label").is_in(self._sensitive_labels))
        likeliest = listed.sort("probability", "score", "label", descending=[True, True, False]).head(
            self._settings.codes
        )
        record = replace(
            ready.record,
            model=model.card.fingerprint,
            prediction_time=ready.moment["prediction_time"].item().isoformat(),
            scores=json.dumps(dict(likeliest.select("label", "score").iter_rows())),
            deciles=self._decile_counts(predictions["score"]),
        )
        if not self.is_sensitive:
            return self._forecast(ready, likeliest, record)
        is_due = (predictions["probability"] >= model.card.calibration.threshold).any()
        return Scored(record, screening_card(model.card, self._settings), is_due, ready.encounters)

    def _decile_counts(self, scores: pl.Series) -> str | None:
        """Count the scores in each of the model's deciles, as JSON. Drift is later measured from these counts."""
        edges = self._model.card.score_deciles
        if not edges:
            return None
        deciles = np.searchsorted(edges, scores.to_numpy())
        return json.dumps(np.bincount(deciles, minlength=_DECILES).tolist())

    def _forecast(self, ready: _Ready, likeliest: pl.DataFrame, record: AuditRecord) -> Scored:
        """Build a forecast's card, which says so if it is as of an earlier moment."""
        model, prepared, moment = self._model, ready.prepared.timeline, ready.moment
        if (reasons := ready.prepared.recent_reasons(likeliest)) is not None:
            likeliest = likeliest.with_columns(reasons=reasons)
        else:
            wanted = likeliest.select(moment=pl.lit(0, pl.UInt32), label="number")
            reasons = reasons_for(
                model, prepared, ready.original, moment, wanted, _REASONS_PER_LABEL, self._sensitive_reasons
            )
            ready.prepared.explained = likeliest = likeliest.with_columns(reasons=reasons)
        caveat, time = "", moment["prediction_time"].item()
        if time < ready.now:
            caveat = f"It is as of {time:%d %b %Y %H:%M}, since the model scores {model.description.timing}."
        elif model.task.is_mistimed(prepared, moment).item():  # the first release did not record its cutoffs
            caveat = f"The model was trained to score {model.description.timing}, and may be wrong at this time."
            record = replace(record, detail=_joined("a moment unlike those of training", record.detail))
        return Scored(record, forecast_card(model.card, self._settings, likeliest, caveat), True, ready.encounters)


def _joined(*lines: str | None) -> str | None:
    return "\n".join(filter(None, lines)) or None
