"""`follow`: scoring one stay again and again as its events arrive."""

from collections import Counter
from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np
import polars as pl

from forechart.errors import InputError
from forechart.models.estimator import LiveState, ScoresIncrementally
from forechart.models.model import Model
from forechart.models.scoring import events_read_by
from forechart.pipeline.data_fit import WHERE_TO_PASTE
from forechart.pipeline.data_settings import DataLike, data_settings_for
from forechart.pipeline.inference import (
    ModelLike,
    as_model,
    open_data,
    warn_if_uncalibrated,
    warn_of_unsuitable_moments,
)
from forechart.pipeline.live_rows import LiveReader, ParsedRow
from forechart.progress import warn
from forechart.study.renames import RenamesLike
from forechart.study.table_sections import EventKind
from forechart.tasks.moments import one_moment
from forechart.timeline import Timeline, TimelineWriter
from forechart.timeline.records import store_shard
from forechart.timeline.schema import EVENT_ORDER, EVENTS, NEVER
from forechart.timeline.visibility import hours_into_stay

_NEW_STAY_ID = "live"
_IGNORED_EVENTS_PER_CHECK = 10  # each gets a warning, and after so many the whole chart is judged again
_IGNORED = pl.Schema({"code": pl.String(), "unit": pl.String(), "reason": pl.String(), "events": pl.Int64()})


class LiveStay:
    """A stay to which events can be added, and which can be scored at any point. `follow` creates one.

    Its scores equal those of `forechart.predict` on the same rows, in whatever order the rows were added. MIHST
    processes only the new events, unless one of them arrived late. Other models score the whole chart again.

    Examples
    --------
    >>> stay = forechart.follow("runs/first/models/trees", "1", start=datetime(2150, 1, 1, 8))
    >>> stay.add("LAB/50912", datetime(2150, 1, 1, 9), 2.4, unit="mg/dL")
    >>> stay.predict().height, stay.ignored.height
    (3, 0)
    """

    def __init__(self, model: Model, reader: LiveReader, timeline: Timeline, stay: dict[str, Any]) -> None:
        self._model, self._reader, self._timeline, self._stay = model, reader, timeline, stay
        self._ids = {name: stay[name] for name in ("subject_id", "stay_id")}
        self._events = [timeline.select()]
        self._pending: list[dict[str, Any]] = []
        known_times = self._events[0].filter(pl.col("known_at") < NEVER)["known_at"]
        withdrawals = self._events[0]["withdrawn_at"].drop_nulls()
        self._latest: datetime = max([stay["start_known_at"], *known_times, *withdrawals])
        self._ignored = Counter[tuple[str, str | None, str]]()
        self._ignored_at_last_check = 0
        self._state: LiveState | None = None
        self._state_time = NEVER  # the state has seen all that was known by then
        self._last_answer = pl.DataFrame()

    def add(
        self,
        code: str,
        time: datetime,
        numeric_value: float | str | None = None,
        *,
        unit: str | None = None,
        known_at: datetime | None = None,
        code_system: str | None = None,
        kind: EventKind | None = None,
        text_value: str | None = None,
        description: str | None = None,
    ) -> None:
        """Add an event, which is read in the same way as a row of an events table.

        Parameters
        ----------
        code : str
            The event's code, as the training data writes it.
        time : datetime
            When the event happened, in the hospital's local time.
        numeric_value : float or str, optional
            The result, such as ``2.4``, ``"<0.5"`` or ``"120/80"``.
        unit : str, optional
            The unit of the result.
        known_at : datetime, optional
            When the event became known. By default, the delay of the training data applies.
        code_system : str, optional
            The code's system, such as "LOINC".
        kind : str, optional
            The kind of event, such as "lab" or "vital".
        text_value : str, optional
            A result in words, such as "positive".
        description : str, optional
            The name of the code.

        Warns
        -----
        ForechartWarning
            If the model cannot use the event. `ignored` lists such events.

        Examples
        --------
        >>> stay = forechart.follow("runs/first/models/trees", "1", start=datetime(2150, 1, 1, 8))
        >>> stay.add("LAB/50912", datetime(2150, 1, 1, 9), "<0.5", unit="mg/dL", known_at=datetime(2150, 1, 1, 11))
        """
        row = {
            **self._ids,
            "code": code,
            "time": time,
            "known_at": known_at,
            "numeric_value": numeric_value,
            "text_value": text_value,
            "unit": unit,
            "code_system": code_system,
            "kind": kind,
            "description": description,
        }
        self._take(self._reader.read_event(row))

    def add_note(self, note_type: str, time: datetime, text: str, *, known_at: datetime | None = None) -> None:
        """Add a note, which is read in the same way as a row of a notes table.

        Parameters
        ----------
        note_type : str
            The note's type, such as "nursing".
        time : datetime
            When the note was written, in the hospital's local time.
        text : str
            The note's text.
        known_at : datetime, optional
            When the note could first be read, if that was later.

        Examples
        --------
        >>> stay = forechart.follow("runs/first/models/mihst", "1", start=datetime(2150, 1, 1, 8))
        >>> stay.add_note("nursing", datetime(2150, 1, 1, 10), "Urine output is low.")
        """
        row = {**self._ids, "note_type": note_type, "time": time, "known_at": known_at, "text": text}
        self._take(self._reader.read_note(row))

    @property
    def ignored(self) -> pl.DataFrame:
        """The added events that the model cannot use, counted by code, unit and reason."""
        return pl.DataFrame([(*key, count) for key, count in self._ignored.items()], _IGNORED, orient="row")

    def predict(self, at: datetime | None = None) -> pl.DataFrame:
        """Score the stay.

        Parameters
        ----------
        at : datetime, optional
            The moment to score. By default, it is when the last event became known. A model that is not tied to stays,
            such as a screening model, instead scores the latest moment of the kind that it was trained for.

        Returns
        -------
        polars.DataFrame
            One row per label, with its `score` and `probability`. If the moment cannot be scored, both are null and a
            warning gives the reason. Unlike `forechart.predict`, it gives no `flag`, `rank` or `reasons`.

        Examples
        --------
        >>> stay = forechart.follow("runs/first/models/trees", "1", data="hospital")
        >>> stay.predict()["probability"].is_between(0, 1).all()
        True
        """
        at = _local_time(at) if at else None
        self._take_pending()
        if self._ignored.total() >= self._ignored_at_last_check + _IGNORED_EVENTS_PER_CHECK:
            self._require_fit()
        if self._state is None or (at and at < self._latest):
            return self._score_afresh(at)
        task = self._model.task
        if task.abstains_in_stays and self._is_excluded(at or self._latest):
            return self._score_afresh(at)
        if task.hours_in_stay or task.abstains_in_stays:
            warn_of_unsuitable_moments(self._model, self._timeline, self._moment(at or self._latest))
        scores = self._state.scores().astype(np.float64)
        now, start, end = np.array([[at or self._latest], [self._stay["start"]], [self._stay["end"]]], "datetime64[us]")
        changed = {
            "prediction_time": now.repeat(len(scores)),
            "score": scores,
            "probability": self._model.card.calibration(scores[None], hours_into_stay(now, start, end))[0],
        }
        return pl.DataFrame(
            [pl.Series(old.name, changed[old.name]) if old.name in changed else old for old in self._last_answer]
        )

    def _take(self, parsed: ParsedRow) -> None:
        # What happened before the stay began is part of the chart, but not of the stay.
        self._pending += [
            event | {"stay_id": None} if event["time"] < self._stay["start"] else event for event in parsed.events
        ]
        self._latest = max([self._latest, *(event["known_at"] for event in parsed.events)])
        for code, unit, reason in parsed.ignored:
            self._ignored[code, unit, reason] += 1
            if self._ignored[code, unit, reason] == 1:  # the message leaves the code out, as it may reach a log
                warn(f"An added event is ignored: {reason}. The stay's `ignored` lists them.")

    def _take_pending(self) -> None:
        """Move the added events into the chart, and into the model's state if they all come after what it has seen."""
        if not self._pending:
            return
        added = pl.DataFrame(self._pending, EVENTS)
        self._events.append(added.sort(EVENT_ORDER) if added.height > 1 else added)
        continues = all(event["stay_id"] and event["known_at"] > self._state_time for event in self._pending)
        if self._state is not None and continues:
            self._state.extend(self._events[-1])
            self._state_time = self._latest
        else:
            self._state = None
        self._pending = []

    def _moment(self, at: datetime) -> pl.DataFrame:
        stay_id = self._stay["stay_id"] if self._model.task.stay_types else None
        return self._model.task.as_scored(one_moment(self._stay["subject_id"], stay_id, at))

    def _prepared_chart(self) -> Timeline:
        self._events = [pl.concat(self._events, rechunk=True)]
        return self._model.prepare(replace(self._timeline, shards=(store_shard(self._events[0], None, 0),)))

    def _is_excluded(self, at: datetime) -> bool:
        return self._model.task.exclusion_reasons(self._prepared_chart(), self._moment(at)).item() is not None

    def _require_fit(self) -> None:
        """Refuse a chart whose events have names or units that the model cannot read."""
        expectations = self._model.expectations
        comparison = expectations.compare(self._prepared_chart(), self._moment(self._latest))
        expectations.judge(comparison).require(WHERE_TO_PASTE)
        self._ignored_at_last_check = self._ignored.total()

    def _score_afresh(self, at: datetime | None) -> pl.DataFrame:
        model, task, prepared = self._model, self._model.task, self._prepared_chart()
        moment = self._moment(at or self._latest)
        if at is None and not task.stay_types and (latest := task.serving_moments(prepared, latest_only=True)).height:
            moment = latest
        warn_of_unsuitable_moments(model, prepared, moment)
        answer = model.collect(model.batches(prepared, moment))
        goes_in_as_added = task.stay_types and not task.rules
        if isinstance(model.estimator, ScoresIncrementally) and goes_in_as_added and (at is None or at >= self._latest):
            self._state = model.estimator.start_stay(next(prepared.charts(moment, events_read_by(model.estimator))))
            self._state_time, self._last_answer = self._latest, answer
        return answer


def _local_time(time: datetime) -> datetime:
    if not isinstance(time, datetime) or time.tzinfo:
        raise InputError("A time must be a datetime with no zone.", "Give the hospital's local time, as in training.")
    return time


def follow(
    model: ModelLike,
    subject: str,
    *,
    data: "DataLike | None" = None,
    start: datetime | None = None,
    birth_date: datetime | None = None,
    sex: str | None = None,
    rename: RenamesLike | None = None,
) -> LiveStay:
    """Start following one stay, in order to score it as its events arrive.

    Parameters
    ----------
    model : Model or path
        A loaded model, or a folder such as ``runs/first/models/mihst``.
    subject : str
        The subject's id.
    data : path or frame or dict, optional
        The chart so far, in any form that `predict` accepts. The subject's last stay in the data is followed.
    start : datetime, optional
        The start of a new stay with an empty chart. Give either `data` or `start`.
    birth_date : datetime, optional
        The subject's date of birth, for a new stay.
    sex : str, optional
        The subject's sex, for a new stay.
    rename : dict or path, optional
        New names for codes, units and note types, as for `predict`. They apply to `data` and to the added rows.

    Returns
    -------
    LiveStay
        The stay, to which events and notes can be added.

    Examples
    --------
    >>> stay = forechart.follow("runs/first/models/mihst", "10006", start=datetime(2150, 1, 1, 8))
    >>> stay.add("LAB/50912", datetime(2150, 1, 1, 9), 2.4, unit="mg/dL", known_at=datetime(2150, 1, 1, 10))
    >>> stay.predict()["prediction_time"][0]
    datetime.datetime(2150, 1, 1, 10, 0)
    """
    model, subject = as_model(model), str(subject).strip()
    if data is not None and start is None:
        with open_data(model, data, rename) as new_data:
            opened = new_data.read(pl.Series([subject]))
            reader, timeline = LiveReader(model, opened.data), opened.timeline.in_memory(pl.Series([subject]))
            prepared = model.prepare(timeline)
            if (latest := model.task.serving_moments(prepared, latest_only=True)).height:
                opened.require_fit(prepared, latest, is_latest=True)
    elif start is not None and data is None:
        reader = LiveReader(model, data_settings_for(model, ".", {}, rename)[0])
        person = reader.read_subject({"subject_id": subject, "birth_date": birth_date, "sex": sex})
        timeline = _new_stay(model, person, _local_time(start))
    else:
        raise InputError(
            "follow needs either `data` or `start`.", "Give `start` to begin a new stay, or `data` to continue one."
        )
    stays = model.task.stays_of(timeline)
    stays = timeline.stays if stays is None else stays
    if stays.is_empty():
        raise InputError(
            f"The data has no {' or '.join(model.task.stay_types) or 'recorded'} stay for that subject.",
            "Check the subject's id, or give `start` in place of `data` to begin a new stay.",
        )
    warn_if_uncalibrated(model)
    return LiveStay(model, reader, timeline, stays.row(-1, named=True))


def _new_stay(model: Model, person: pl.DataFrame, start: datetime) -> Timeline:
    known_types = model.task.stay_types
    stay_type = known_types[0] if known_types and "inpatient" not in known_types else "inpatient"
    writer = TimelineWriter(None)
    writer.add_subjects("subjects", person)
    stay = person.select("subject_id", stay_id=pl.lit(_NEW_STAY_ID), start=start, stay_type=pl.lit(stay_type))
    writer.add_stays("stays", stay)
    if model.task.scores_icu_stays:
        writer.add_icu_stays("stays", stay.with_columns(icu_stay_id=pl.lit(f"{_NEW_STAY_ID} in the ICU")))
    return writer.finish()
