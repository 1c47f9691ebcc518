"""Serve one model: decide whether it may be served, and who is shown its cards."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta

from forechart.errors import StudyError
from forechart.models.model import Model
from forechart.service.audit import BELOW_THRESHOLD, HUNG_UP, AuditRecord, AuditStore
from forechart.service.cards import Card
from forechart.service.chart import FetchedChart
from forechart.service.config import Service
from forechart.service.fhir_settings import FhirSettings
from forechart.service.opt_outs import OPTED_OUT, OptOuts
from forechart.service.protocol import Call
from forechart.service.scoring import Scored, Scorer
from forechart.service.source import ChartSource
from forechart.sources.fhir.documents import field_of
from forechart.study.section import duration

_CLINICIAN_REFERENCE = re.compile(r"(.*/)?Practitioner(Role)?/[A-Za-z0-9.-]+")


class ModelService:
    """One saved model, with the rules on who sees its cards. A sensitive model screens, and any other forecasts."""

    def __init__(self, name: str, settings: Service, timezone: str, fhir: FhirSettings, audit: AuditStore) -> None:
        self.name = name
        self.settings = settings
        self.model = Model.load(settings.model, encoder=str(settings.encoder) if settings.encoder else None)
        self.charts = ChartSource(self.model, settings.rename, fhir, timezone)
        self.scorer = Scorer(self.model, self.charts, settings, timezone)
        self.is_sensitive = self.scorer.is_sensitive
        self._is_silent = self.is_sensitive if settings.silent is None else settings.silent
        self._repeat_after = duration(settings.repeat_after) if self.is_sensitive else timedelta(0)
        self._audit = audit
        self._require_fit_to_serve()
        self._opt_outs = None
        if settings.opt_outs:
            self._opt_outs = OptOuts(settings.opt_outs, had_opt_outs=audit.has_ever_had(name, OPTED_OUT))
        self.scorer.rehearse()

    def _require_fit_to_serve(self) -> None:
        """Refuse to start with a model or settings that could not be served safely."""
        calibration = self.model.card.calibration
        if self.is_sensitive and not self.settings.clinicians:
            raise StudyError(
                f"services.{self.name} screens for a sensitive condition, but lists no clinicians.",
                'Add clinicians = ["Practitioner/..."].',
            )
        if self.is_sensitive and len(self.model.card.labels) > 1:
            raise StudyError(
                f"services.{self.name}: the model has several sensitive labels, and its card may name none of them.",
                "Train it on one label.",
            )
        if self.is_sensitive and calibration.threshold is None:
            raise StudyError(
                f"services.{self.name}: the model has no threshold, as {calibration.skipped}.",
                "Train it on more data, or set its study's threshold.",
            )
        if "patient-view" not in self.settings.hooks and not self.model.task.scores_as_stays_begin:
            raise StudyError(
                f"services.{self.name}: the model was trained to score {self.model.description.timing}, "
                "but encounter-start comes as a stay begins.",
                'Add "patient-view" to its hooks.',
            )
        try:
            self.model.task.require_live_use()
        except StudyError as error:
            raise StudyError(f"services.{self.name}: {error.problem}", error.fix) from None

    def withhold(self, call: Call, record: AuditRecord, identifiers: Sequence[str] = ()) -> bool:
        """Return whether this call must get no card whatever its score, and if so record why."""
        reason: tuple[str, str | None] | None = None
        if not self._is_allowed_clinician(call.context.user_id):
            reason = "the user is not an allow-listed clinician", None
        elif self._opt_outs:
            reason = self._opt_outs.reason_to_withhold(call.context.patient_id, identifiers)
        if reason:
            self._audit.write(replace(record, kind="refusal", result=reason[0], detail=reason[1]))
        return reason is not None

    def _is_allowed_clinician(self, user: str) -> bool:
        """Return whether the user is a practitioner and, if the service has an allow-list, is on it."""
        if not _CLINICIAN_REFERENCE.fullmatch(user):
            return False
        return self.settings.clinicians is None or user in self.settings.clinicians

    def answer(
        self, call: Call, chart: FetchedChart, record: AuditRecord, scored: Scored | AuditRecord, *, has_hung_up: bool
    ) -> list[Card]:
        """Write the call's audit record, and return the card to show, if there is one."""
        # The patient may have opted out during the call, or be listed under another id that only the chart has.
        if self.withhold(call, record, _identifiers(chart)):
            return []
        if isinstance(scored, AuditRecord):
            self._audit.write(scored)
        elif not scored.is_due and (self._is_silent or has_hung_up):
            self._audit.write(replace(scored.record, result=BELOW_THRESHOLD))
        elif self._is_silent:
            self._audit.write_silent_alert(scored.record, self._repeat_after)
        elif has_hung_up:
            self._audit.write(replace(scored.record, result=HUNG_UP))
        elif uuid := self._audit.issue_card(scored.record, scored.encounters, self._repeat_after, is_due=scored.is_due):
            return [{"uuid": uuid, **scored.card}]
        return []


def _identifiers(chart: FetchedChart) -> list[str]:
    """Return the patient's other ids: record numbers and the like, and those of the records that were merged in."""
    patient = next(entry.content for entry in chart.resources if entry.type == "Patient")
    values = [identifier.get("value") for identifier in patient.get("identifier") or ()]
    references = [field_of(link, "other", "reference") for link in patient.get("link") or ()]
    return [str(value) for value in values if value] + [one.rpartition("/")[2] for one in references if one]
