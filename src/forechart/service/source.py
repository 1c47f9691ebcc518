"""Get one model's charts from the EHR, read them, and judge whether the model can read them as it did in training."""

from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache, partial
from pathlib import Path

import httpx
import polars as pl

from forechart.errors import InputError
from forechart.models.compatibility.comparison import outweighs
from forechart.models.compatibility.profile import NOTES
from forechart.models.compatibility.verdict import Verdict
from forechart.models.model import Model
from forechart.pipeline.data_settings import data_settings_for
from forechart.service.chart import ChartFetcher, FetchedChart, prefetch_templates
from forechart.service.config import Client, Limits
from forechart.service.feed import FeedWatch
from forechart.service.fhir_client import FhirSession, incomplete_chart
from forechart.service.fhir_settings import FhirSettings
from forechart.service.linked_notes import LinkedNotes
from forechart.service.protocol import Call
from forechart.service.searches import kinds_needed, needs_summaries, searches_for, types_giving
from forechart.service.timelines import Timelines
from forechart.sources.fhir.losses import losses
from forechart.sources.renaming import new_codes, renamed_note_code
from forechart.timeline import Timeline
from forechart.timeline.billing import PRESUMED_END
from forechart.timeline.ledger import VISIT_CLASS
from forechart.timeline.schema import IS_NOTE, SUMMARY, UNCLASSIFIED

_MAX_NOTE_TYPES = 4096
_UNREAD_NOTES = "Some notes cannot be read, as they are withheld or in a format such as PDF."


@dataclass(frozen=True)
class Chart:
    """One patient's timeline, with the resources that it was read from."""

    timeline: Timeline
    fetched: FetchedChart
    named_encounter: str | None  # by the call

    @property
    def has_died(self) -> bool:
        patient = self.fetched.resources[0].content
        return bool(patient.get("deceasedBoolean") or patient.get("deceasedDateTime"))

    def encounters_that_are(self, *statuses: str) -> list[str]:
        """Return the ids of the encounters that have one of these statuses."""
        encounters = (entry for entry in self.fetched.resources if entry.type == "Encounter")
        return [entry.id for entry in encounters if entry.content.get("status") in statuses]

    def without_stale_stays(self, prepared: Timeline, now: datetime) -> Timeline:
        """Remove the stays that have no end but are over, so that none of them is taken for the current one."""
        finished = self.encounters_that_are("finished")
        stay = pl.col("stay_id")
        is_forgotten = (now > PRESUMED_END) & stay.ne_missing(self.named_encounter)
        is_stale = pl.col("end").is_null() & (stay.is_in(finished) | is_forgotten)
        stale = prepared.stays.filter(is_stale)["stay_id"].implode()
        stays, icu_stays = (table.remove(stay.is_in(stale)) for table in (prepared.stays, prepared.icu_stays))
        return replace(prepared, stays=stays, icu_stays=icu_stays)

    @property
    def unknown_classes(self) -> str | None:
        """The encounter classes that were not recognised, with the setting that maps them."""
        ledger = self.timeline.ledger
        if not any(UNCLASSIFIED in counts for counts in ledger.mappings.get(VISIT_CLASS, {}).values()):
            return None
        return "Some encounter classes are not recognised. " + ledger.visit_classes_to_map().replace("[data]", "[fhir]")


class ChartSource:
    """The charts of one service. Any thread may `read`, but only one at a time may `judge`."""

    def __init__(self, model: Model, rename: Path | None, settings: FhirSettings, timezone: str) -> None:
        self._model, self._settings = model, settings
        data = data_settings_for(model, ".", {"format": "fhir", "timezone": timezone}, rename)[0]
        data = data.model_copy(update={"encounter_types": data.encounter_types | settings.encounter_types})
        self._note_code = lru_cache(_MAX_NOTE_TYPES)(partial(renamed_note_code, data=data))
        self._timelines = Timelines(data)
        self._searches = searches_for(model, settings)
        self.prefetch = prefetch_templates(self._searches)
        self._reads_notes, self._needs_summaries = NOTES in kinds_needed(model), needs_summaries(model)
        self._relied_on = _kinds_relied_on(model)
        self._notes = LinkedNotes(settings, self._needs_note)
        self._feed = FeedWatch(model.expectations, None if model.card.data["format"] == "fhir" else new_codes(data))

    def _needs_note(self, note_type: str) -> bool:
        return self._reads_notes or (self._needs_summaries and self._note_code(note_type) == SUMMARY)

    async def fetch(
        self, call: Call, client: Client, limits: Limits, http: httpx.AsyncClient, deadline: float
    ) -> FetchedChart:
        """Gather a call's chart, or refuse the call. The `deadline` is on the event loop's clock."""
        session = FhirSession(call, client, limits, http, self._settings.connections)
        fetcher = ChartFetcher(call, session, self._settings, limits.pages, deadline)
        return await fetcher.fetch(self._searches, self._notes, client.issuer)

    def read(self, call: Call, fetched: FetchedChart) -> Chart:
        """Read FHIR resources into a timeline, and refuse it unless it is this patient's alone."""
        try:
            timeline = self._timelines.read(fetched.resources)
        except InputError as error:
            raise incomplete_chart(error.problem) from None
        if timeline.subjects["subject_id"].to_list() != [call.context.patient_id]:
            raise incomplete_chart("it holds another patient's records")
        return Chart(timeline, fetched, call.context.encounter_id)

    def judge(self, chart: Chart, prepared: Timeline, moment: pl.DataFrame) -> Verdict:
        """Decide whether the chart may be scored at this moment, and list what it is known to lack."""
        if problem := self._problem_with_classes(chart):
            return Verdict("", [], [problem], "", is_only_absence=False)
        if problem := self._problem_with_notes(chart):
            return Verdict("", [], [problem], "", is_only_absence=True)
        major_losses, minor_losses = self._losses(chart)
        if major_losses:
            return Verdict("", [], major_losses, "", is_only_absence=True)
        verdict, fetched = self._feed.judge(prepared, moment), chart.fetched
        gaps = [f"The server suppressed some {name} resources." for name in fetched.suppressed_types]
        gaps += [_UNREAD_NOTES] if fetched.unread_notes and self._reads_notes else []
        gaps += filter(None, [chart.unknown_classes])
        return replace(verdict, warnings=[*verdict.warnings, *gaps, *minor_losses])

    def _losses(self, chart: Chart) -> tuple[list[str], list[str]]:
        """Describe what the model relies on and the reader could not use: where it is much, and where it is little."""
        card, tables = self._model.card, chart.timeline.ledger.tables
        is_unrecorded = card.profile is None and card.data["format"] == "fhir"  # its training may have lost as much
        major, minor = list[str](), list[str]()
        for name in types_giving(self._relied_on):
            lost, readable = losses(tables[name]) if name in tables else ({}, 0)
            if lost and name not in card.lossy_types:
                is_major = _is_much(sum(lost.values()), readable) and not is_unrecorded
                (major if is_major else minor).append(f"Some {name} resources cannot be used: {'; '.join(lost)}.")
        return major, minor

    def _problem_with_classes(self, chart: Chart) -> str | None:
        """Return a problem if many of the visits that the model relies on are of classes that it cannot read."""
        if not chart.unknown_classes or "visit" not in self._relied_on:
            return None
        if any(signal.code == f"VISIT/{UNCLASSIFIED}" for signal in self._model.vocabulary):
            return None
        stays = chart.timeline.stays
        unknown = stays.filter(stay_type=UNCLASSIFIED).height
        return chart.unknown_classes if _is_much(unknown, stays.height - unknown) else None

    def _problem_with_notes(self, chart: Chart) -> str | None:
        """Return a problem if many of the notes that the model relies on cannot be read, unlike in training."""
        lost = [name for name in chart.fetched.unread_notes if not self._settings.accepts_unread(name)]
        if not lost or NOTES not in self._relied_on or self._model.card.had_unread_notes:
            return None
        if not _is_much(len(lost), chart.timeline.select(IS_NOTE).height):
            return None
        return f"{_UNREAD_NOTES} If the model never had such notes, name their types in accept_unread_notes."


def _kinds_relied_on(model: Model) -> set[str]:
    """Return the kinds of event that move a model's scores. With no record of that, they are all that it reads."""
    if model.card.profile is not None:
        return {one.kind for one in model.card.profile.kinds if one.reliance}
    return ({signal.kind for signal in model.vocabulary} - {NOTES}) | (kinds_needed(model) & {NOTES})


def _is_much(unreadable: int, readable: int) -> bool:
    return unreadable > 0 and (not readable or outweighs(unreadable, readable))
