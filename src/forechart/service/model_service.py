"""Serve one model: decide who may be shown what, and score a chart."""

import json
import re
import threading
from dataclasses import replace
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from forechart.errors import InputError, StudyError
from forechart.models.estimator import Explains
from forechart.models.evidence import evidence_table
from forechart.models.model import Model
from forechart.models.reasons import main_reasons
from forechart.reading.times import wall_clock
from forechart.service.audit import (
    BELOW_THRESHOLD,
    INCOMPLETE_FEED,
    SHOWN,
    SILENT,
    UNRECOGNISED_CHART,
    AuditRecord,
    AuditStore,
)
from forechart.service.cards import Card, forecast_card, screening_card
from forechart.service.chart import FetchedChart
from forechart.service.config import Service
from forechart.service.fhir_settings import FhirSettings
from forechart.service.protocol import Call
from forechart.service.source import Chart, ChartSource
from forechart.study.section import duration
from forechart.timeline import Timeline

_CLINICIAN_REFERENCE = re.compile(r"(.*/)?Practitioner(Role)?/[A-Za-z0-9.-]+")
_FHIR_ID = re.compile(r"[A-Za-z0-9.-]+")
_DECILES = 10
_REASONS_PER_LABEL = 2


class ModelService:
    """One saved model, with the rules on who sees its cards. A sensitive model screens, and any other forecasts."""

    def __init__(self, name: str, settings: Service, timezone: str, fhir: FhirSettings, audit: AuditStore) -> None:
        self.name = name
        self.settings = settings
        self.model = Model.load(settings.model, encoder=str(settings.encoder) if settings.encoder else None)
        self.charts = ChartSource(self.model, settings.rename, fhir, timezone)
        self.is_sensitive = self.model.description.is_sensitive
        self._is_silent = self.is_sensitive if settings.silent is None else settings.silent
        self._audit = audit
        self._timezone = ZoneInfo(timezone)
        self._scoring_lock = threading.Lock()  # one chart at a time, as the numeric libraries already use every core
        self._require_fit_to_serve()

    def _require_fit_to_serve(self) -> None:
        """Refuse to start with a model or settings that could not be served safely."""
        calibration = self.model.card.calibration
        if self.is_sensitive and not self.settings.clinicians:
            raise StudyError(
                f"services.{self.name} screens, but lists no clinicians.", 'Add clinicians = ["Practitioner/..."].'
            )
        if self.is_sensitive and calibration.threshold is None:
            raise StudyError(
                f"services.{self.name}: the model has no threshold, as {calibration.skipped}.",
                "Train it on more data, or set its study's threshold.",
            )
        try:
            self.model.task.require_live_use()
        except StudyError as error:
            raise StudyError(f"services.{self.name}: {error.problem}", error.fix) from None
        self._read_opt_outs()  # raises if the file cannot be read

    def reason_to_withhold(self, call: Call) -> str | None:
        """Return why this call must get no card, or None if it may. This is decided before any chart is read."""
        if not self._is_allowed_clinician(call.context.user_id):
            return "the user is not an allow-listed clinician"
        try:
            opted_out = self._read_opt_outs()
        except InputError:
            return "the list of opt-outs cannot be read"
        if call.context.patient_id in opted_out:
            return "the patient has opted out"
        return None

    def _is_allowed_clinician(self, user: str) -> bool:
        """Return whether the user is a practitioner and, if the service has an allow-list, is on it."""
        if not _CLINICIAN_REFERENCE.fullmatch(user):
            return False
        return self.settings.clinicians is None or user in self.settings.clinicians

    def _read_opt_outs(self) -> set[str]:
        """Read the ids of the patients who have opted out. It is read for every call, so an opt-out acts at once."""
        if self.settings.opt_outs is None:
            return set()
        try:
            text = self.settings.opt_outs.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError):
            raise InputError(
                f"{self.settings.opt_outs} cannot be read.", "Give a UTF-8 file with one patient id a line."
            ) from None
        return set(_FHIR_ID.findall(text))

    def cards_for(self, call: Call, chart: FetchedChart, record: AuditRecord) -> list[Card]:
        """Score a chart, write the audit record, and return the card to show, if there is one."""
        with self._scoring_lock:
            record, card = self._score(call, self.charts.read(call, chart), record)
        if card is None:
            self._audit.write(record)
            return []
        if self._is_silent:
            self._record_alert(replace(record, result=SILENT, card=None))
            return []
        may_show = self._record_alert(replace(record, result=SHOWN, card=card["uuid"]))
        return [card] if may_show else []

    def _record_alert(self, record: AuditRecord) -> bool:
        """Write an alert's audit record. Return False if it is a screening prompt that repeats a recent one."""
        if self.is_sensitive:
            return self._audit.write_unless_repeated(record, duration(self.settings.repeat_after))
        self._audit.write(record)
        return True

    def _score(self, call: Call, chart: Chart, record: AuditRecord) -> tuple[AuditRecord, Card | None]:
        """Score the present moment. Return the record with what happened, and a card if one is due."""
        model = self.model
        now = wall_clock(datetime.now(UTC), self._timezone)
        if chart.has_died:
            return replace(record, result="the patient has died"), None
        prepared = model.prepare(chart.timeline)
        live = chart.without_stale_stays(prepared, now)
        moment = model.task.live_moment(live, call.context.patient_id, now, call.context.encounter_id)
        if moment is None:
            result = "no current stay of the kind that the model knows"
            return replace(record, result=result, detail=chart.unknown_classes), None
        if reason := model.task.exclusion_reasons(prepared, moment).item():
            return replace(record, result="the patient is outside the model's population", detail=reason), None
        verdict = self.charts.judge(chart, prepared, moment)
        if verdict.problems:
            result = INCOMPLETE_FEED if verdict.is_only_absence else UNRECOGNISED_CHART
            return replace(record, result=result, detail=f"{verdict.problem}\n\n{verdict.renames}".strip()), None

        predictions = model.collect(model.batches(prepared, moment))
        likeliest = predictions.sort("score", "label", descending=[True, False]).head(self.settings.codes)
        record = replace(
            record,
            model=model.card.fingerprint,
            prediction_time=moment["prediction_time"].item().isoformat(),
            scores=json.dumps(dict(likeliest.select("label", "score").iter_rows())),
            deciles=self._decile_counts(predictions["score"]),
            detail=_joined(*verdict.warnings, model.calibration_warning),
        )
        if not self.is_sensitive:
            return self._forecast(prepared, moment, likeliest, record)
        if predictions["probability"].item() < model.card.calibration.threshold:
            return replace(record, result=BELOW_THRESHOLD), None
        return record, screening_card(model.card, self.settings)

    def _decile_counts(self, scores: pl.Series) -> str | None:
        """Count the scores in each of the model's deciles, as JSON. Drift is later measured from these counts."""
        edges = self.model.card.score_deciles
        if not edges:
            return None
        deciles = np.searchsorted(edges, scores.to_numpy())
        return json.dumps(np.bincount(deciles, minlength=_DECILES).tolist())

    def _forecast(
        self, prepared: Timeline, moment: pl.DataFrame, likeliest: pl.DataFrame, record: AuditRecord
    ) -> tuple[AuditRecord, Card]:
        """Build a forecast's card. If the moment is unlike those of training, the card and the record say so."""
        model = self.model
        reasons = pl.DataFrame(schema={"label": pl.String, "reason": pl.String})
        if isinstance(model.estimator, Explains):
            evidence = evidence_table(model, prepared, moment, likeliest["label"].to_list())
            reasons = main_reasons(evidence, _REASONS_PER_LABEL)
        caveat = ""
        if model.task.is_mistimed(prepared, moment).item():
            caveat = f"The model was trained to score {model.description.timing}, and may be wrong at this time."
            record = replace(record, detail=_joined("a moment unlike those of training", record.detail))
        return record, forecast_card(model.card, self.settings, likeliest, reasons, caveat)


def _joined(*lines: str | None) -> str | None:
    return "\n".join(filter(None, lines)) or None
