"""Get one model's charts from the EHR, read them, and judge whether the model can read them as it did in training."""

from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import httpx
import polars as pl

from forechart.errors import InputError
from forechart.models.compatibility.verdict import Verdict
from forechart.models.model import Model
from forechart.pipeline.data_settings import data_settings
from forechart.service.chart import ChartFetcher, FetchedChart, incomplete_chart, prefetch_templates
from forechart.service.config import Client, Limits
from forechart.service.feed import FeedWatch
from forechart.service.fhir_settings import FhirSettings
from forechart.service.protocol import Call
from forechart.sources.context import SourceContext
from forechart.sources.fhir import read_resources
from forechart.sources.fhir.reader import LINKED_TEXT
from forechart.timeline import Timeline, TimelineWriter
from forechart.timeline.billing import PRESUMED_END
from forechart.timeline.ledger import VISIT_CLASS
from forechart.timeline.schema import UNCLASSIFIED


@dataclass(frozen=True)
class Chart:
    """One patient's timeline, with what the EHR says of the present that a timeline does not hold."""

    timeline: Timeline
    has_died: bool
    finished_encounters: list[str]
    named_encounter: str | None  # by the call

    def without_stale_stays(self, prepared: Timeline, now: datetime) -> Timeline:
        """Remove the stays that have no end but are over, so that none of them is taken for the current one."""
        stay = pl.col("stay_id")
        is_forgotten = (now > PRESUMED_END) & stay.ne_missing(self.named_encounter)
        is_stale = pl.col("end").is_null() & (stay.is_in(self.finished_encounters) | is_forgotten)
        return replace(prepared, stays=prepared.stays.filter(~is_stale))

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
        data = data_settings(model.card.data, ".", {"format": "fhir", "timezone": timezone}, rename)[0]
        self._data = data.model_copy(update={"encounter_types": data.encounter_types | settings.encounter_types})
        self.prefetch = prefetch_templates(model.card.resource_types)
        self._feed = FeedWatch(model.expectations)

    async def fetch(
        self, call: Call, client: Client, limits: Limits, http: httpx.AsyncClient, deadline: float
    ) -> FetchedChart:
        """Gather a call's chart, or refuse the call. The `deadline` is on the event loop's clock."""
        return await ChartFetcher(call, self.prefetch, client, limits, http).fetch(deadline)

    def read(self, call: Call, fetched: FetchedChart) -> Chart:
        """Read FHIR resources into a timeline, and refuse it unless it is this patient's alone and whole."""
        writer = TimelineWriter(None)
        try:
            read_resources(SourceContext(self._data, {}, writer), lambda: fetched.resources)
            timeline = writer.finish()
        except InputError as error:
            raise incomplete_chart(error.problem) from None
        if timeline.subjects["subject_id"].to_list() != [call.context.patient_id]:
            raise incomplete_chart("it holds another patient's records")
        if "notes" in self._model.card.inputs and _has_linked_notes(timeline):
            raise incomplete_chart("some notes are only links, which are never followed")
        patient = next(entry.content for entry in fetched.resources if entry.type == "Patient")
        encounters = [entry for entry in fetched.resources if entry.type == "Encounter"]
        return Chart(
            timeline,
            has_died=bool(patient.get("deceasedBoolean") or patient.get("deceasedDateTime")),
            finished_encounters=[entry.id for entry in encounters if entry.content.get("status") == "finished"],
            named_encounter=call.context.encounter_id,
        )

    def judge(self, chart: Chart, prepared: Timeline, moment: pl.DataFrame) -> Verdict:
        """Decide whether the chart may be scored at this moment."""
        return self._feed.judge(prepared, moment)


def _has_linked_notes(timeline: Timeline) -> bool:
    """Return whether any note was given as a link to its text, and not as the text itself."""
    return any(LINKED_TEXT in table.dropped | table.remarks for table in timeline.ledger.tables.values())
