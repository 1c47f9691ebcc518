"""One service: who may be shown what, and the scoring of a chart."""

import json
import re
import threading
from dataclasses import replace
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from forechart.errors import InputError, StudyError
from forechart.models.evidence import evidence_table
from forechart.models.model import Model
from forechart.models.recognition import recognition
from forechart.pipeline.predict import data_settings
from forechart.reading.times import wall_clock
from forechart.service.audit import BELOW, SHOWN, SILENT, Audit, Record
from forechart.service.cards import Card, forecast_card, screening_card
from forechart.service.chart import incomplete
from forechart.service.config import Service
from forechart.service.protocol import Call
from forechart.sources.context import SourceContext
from forechart.sources.fhir import read_resources
from forechart.sources.fhir.documents import Entry
from forechart.sources.fhir.reader import LINKED_TEXT
from forechart.study.section import duration
from forechart.timeline import Timeline, TimelineWriter
from forechart.timeline.schema import MOMENTS

_A_CLINICIAN = re.compile(r"(.*/)?Practitioner(Role)?/[A-Za-z0-9.-]+")


class Advisor:
    def __init__(self, name: str, settings: Service, timezone: str, audit: Audit) -> None:
        self.name, self.settings, self._audit = name, settings, audit
        self.model = Model.load(settings.model, encoder=str(settings.encoder) if settings.encoder else None)
        card = self.model.card
        self.is_screening = card.task == "screening"
        self._is_silent = self.is_screening if settings.silent is None else settings.silent
        self._zone = ZoneInfo(timezone)
        self._data = data_settings(card.data, ".", {"format": "fhir", "timezone": timezone})
        self._scoring = threading.Lock()  # the libraries below already use every core
        if self.is_screening and not settings.clinicians:
            raise StudyError(
                f"services.{name} screens, but lists no clinicians.", 'Add clinicians = ["Practitioner/..."].'
            )
        if self.is_screening and card.calibration.threshold is None:
            raise StudyError(
                f"services.{name}: the model has no threshold, as {card.calibration.skipped}.",
                "Train it on more data.",
            )
        self._opted_out()

    def withholds(self, call: Call) -> str | None:
        """Why this caller gets nothing, decided before any chart is read."""
        user, allowed = call.context.user_id, self.settings.clinicians
        if not _A_CLINICIAN.fullmatch(user) or (allowed is not None and user not in allowed):
            return "the user is not an allow-listed clinician"
        try:
            return "the patient has opted out" if call.context.patient_id in self._opted_out() else None
        except InputError:
            return "the list of opt-outs cannot be read"

    def _opted_out(self) -> set[str]:
        """Read for every call, so that an opt-out takes effect at once."""
        if self.settings.opt_outs is None:
            return set()
        try:
            text = self.settings.opt_outs.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError):
            raise InputError(
                f"{self.settings.opt_outs} cannot be read.", "Give a UTF-8 file with one patient id a line."
            ) from None
        return set(re.findall(r"[A-Za-z0-9.-]+", text))

    def advise(self, call: Call, chart: list[Entry], record: Record) -> list[Card]:
        with self._scoring:
            record, card = self._assess(call, self._timeline(call, chart), record)
        if card is None:
            self._audit.write(record)
            return []
        record = replace(
            record,
            result=SILENT if self._is_silent else SHOWN,
            card=None if self._is_silent else card["uuid"],
        )
        if self.is_screening:
            is_new = self._audit.write_unless_repeated(record, duration(self.settings.repeat_after))
            return [card] if is_new and not self._is_silent else []
        self._audit.write(record)
        return [] if self._is_silent else [card]

    def _timeline(self, call: Call, chart: list[Entry]) -> Timeline:
        writer = TimelineWriter(None)
        try:
            read_resources(SourceContext(self._data, {}, writer), lambda: chart)
            timeline = writer.finish()
        except InputError as error:
            raise incomplete(error.problem) from None
        if timeline.subjects["subject_id"].to_list() != [call.context.patient_id]:
            raise incomplete("it holds another patient's records")
        if "notes" in self.model.card.inputs and any(
            LINKED_TEXT in table.dropped | table.remarks for table in timeline.ledger.tables.values()
        ):
            raise incomplete("some notes are only links, which are never followed")
        return timeline

    def _assess(self, call: Call, timeline: Timeline, record: Record) -> tuple[Record, Card | None]:
        model, now = self.model, wall_clock(datetime.now(UTC), self._zone)
        stay = self._current_stay(call, timeline, now) if model.card.stay_types else None
        if model.card.stay_types and stay is None:
            return replace(record, result="no current stay of the kind that the model knows"), None
        moment = pl.DataFrame([(call.context.patient_id, stay, now, "all")], MOMENTS, orient="row")
        if not model.covers(timeline, moment).item():
            return replace(record, result="the patient is outside the model's population"), None
        prepared = model.prepare(timeline, None)
        recognised = recognition(model, prepared, moment)
        if recognised.is_next_to_none or (recognised.events and not recognised.known):
            return replace(
                record,
                result="the model does not recognise the chart's codes",
                detail=f"{recognised.known} of {recognised.events}",
            ), None

        predictions = model.collect(model.batches(prepared, moment))
        likeliest = predictions.sort("score", "label", descending=[True, False]).head(self.settings.codes)
        edges = model.card.score_deciles
        record = replace(
            record,
            model=model.card.fingerprint,
            prediction_time=now.isoformat(),
            scores=json.dumps(dict(likeliest.select("label", "score").iter_rows())),
            deciles=json.dumps(
                np.bincount(np.searchsorted(edges, predictions["score"].to_numpy()), minlength=10).tolist()
            )
            if edges
            else None,
        )
        if not self.is_screening:
            return record, forecast_card(
                model.card,
                self.settings,
                likeliest,
                evidence_table(model, prepared, moment, likeliest["label"].to_list()),
            )
        if predictions["probability"].item() < model.card.calibration.threshold:
            return replace(record, result=BELOW), None
        return record, screening_card(model.card, self.settings)

    def _current_stay(self, call: Call, timeline: Timeline, now: datetime) -> str | None:
        is_open = pl.col("end").is_null() | (pl.col("closed_at") >= now)
        stays = timeline.stays.filter(
            pl.col("stay_type").is_in(self.model.card.stay_types), pl.col("start_known_at") <= now, is_open
        )
        named = stays.filter(pl.col("stay_id").eq_missing(call.context.encounter_id))
        return next(iter((named if named.height else stays)["stay_id"].tail(1)), None)
