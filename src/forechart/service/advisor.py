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
from forechart.models.estimator import EVIDENCE, Explains
from forechart.models.evidence import evidence_table
from forechart.models.model import Model
from forechart.models.recognition import recognition
from forechart.pipeline.inference import data_settings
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
from forechart.timeline.schema import TIME

_A_CLINICIAN = re.compile(r"(.*/)?Practitioner(Role)?/[A-Za-z0-9.-]+")


class Advisor:
    def __init__(self, name: str, settings: Service, timezone: str, audit: Audit) -> None:
        self.name, self.settings, self._audit = name, settings, audit
        self.model = Model.load(settings.model, encoder=str(settings.encoder) if settings.encoder else None)
        card = self.model.card
        self.is_sensitive = self.model.description.is_sensitive
        self._is_silent = self.is_sensitive if settings.silent is None else settings.silent
        self._zone = ZoneInfo(timezone)
        self._data = data_settings(card.data, ".", {"format": "fhir", "timezone": timezone})[0]
        self._scoring = threading.Lock()  # the libraries below already use every core
        if self.is_sensitive and not settings.clinicians:
            raise StudyError(
                f"services.{name} screens, but lists no clinicians.", 'Add clinicians = ["Practitioner/..."].'
            )
        if self.is_sensitive and card.calibration.threshold is None:
            raise StudyError(
                f"services.{name}: the model has no threshold, as {card.calibration.skipped}.",
                "Train it on more data.",
            )
        try:
            self.model.task.require_live_use()
        except StudyError as error:
            raise StudyError(f"services.{name}: {error.problem}", error.fix) from None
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
        if self.is_sensitive:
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
        prepared = model.prepare(timeline)
        moment = model.task.live_moment(prepared, call.context.patient_id, now, call.context.encounter_id)
        if moment is None:
            return replace(record, result="no current stay of the kind that the model knows"), None
        if reason := model.task.exclusion_reasons(prepared, moment).item():
            return replace(record, result="the patient is outside the model's population", detail=reason), None
        recognised = recognition(model, prepared, moment)
        if recognised.is_next_to_none or (recognised.events and not recognised.recognised):
            return replace(
                record,
                result="the model does not recognise the chart's codes",
                detail=f"{recognised.recognised} of {recognised.events}",
            ), None

        predictions = model.collect(model.batches(prepared, moment))
        likeliest = predictions.sort("score", "label", descending=[True, False]).head(self.settings.codes)
        edges = model.card.score_deciles
        record = replace(
            record,
            model=model.card.fingerprint,
            prediction_time=moment["prediction_time"].item().isoformat(),
            scores=json.dumps(dict(likeliest.select("label", "score").iter_rows())),
            deciles=json.dumps(
                np.bincount(np.searchsorted(edges, predictions["score"].to_numpy()), minlength=10).tolist()
            )
            if edges
            else None,
        )
        if not self.is_sensitive:
            evidence = pl.DataFrame(schema={**EVIDENCE, "label": pl.String, "known_at": TIME})
            if isinstance(model.estimator, Explains):
                evidence = evidence_table(model, prepared, moment, likeliest["label"].to_list())
            caveat = ""
            if model.task.is_mistimed(prepared, moment).item():
                caveat = f"The model was trained to score {model.description.timing}, and may be wrong at this time."
                record = replace(record, detail="a moment unlike those of training")
            return record, forecast_card(model.card, self.settings, likeliest, evidence, caveat)
        if predictions["probability"].item() < model.card.calibration.threshold:
            return replace(record, result=BELOW), None
        return record, screening_card(model.card, self.settings)
