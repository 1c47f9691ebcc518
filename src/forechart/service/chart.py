"""Gather a whole chart, from prefetch and from the client's own FHIR server. A partial chart is never scored."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import httpx

from forechart.errors import InputError
from forechart.service.fhir_client import FhirSession, concurrently, incomplete_chart
from forechart.service.fhir_settings import FhirSettings
from forechart.service.linked_notes import LinkedNotes
from forechart.service.note_copies import Caller
from forechart.service.protocol import Call, Refusal
from forechart.service.searches import ALL_OBSERVATIONS, PATIENT_ID_TOKEN, Search, searches_for
from forechart.sources.fhir.documents import Entry, entries, field_of

_PATIENT_KEY = "patient"
_INCOMPLETE_ISSUE_CODES = ("incomplete", "too-costly", "timeout", "throttled")
_WITHHELD_ISSUE_CODES = ("suppressed", "forbidden", "security")


def prefetch_templates(searches: Iterable[Search] | None = None) -> dict[str, str]:
    """Return the query for each part of a chart, by its prefetch key. The default has every kind of event."""
    searches = searches_for(None, FhirSettings()) if searches is None else searches
    return {_PATIENT_KEY: f"Patient/{PATIENT_ID_TOKEN}", **{search.key: search.template for search in searches}}


@dataclass(frozen=True)
class FetchedChart:
    """The resources of one call's chart, the Patient first, and what is known to be missing from them."""

    resources: list[Entry]
    suppressed_types: list[str]
    unread_notes: list[str]  # the type of each


class ChartFetcher:
    """Gathers the chart for one call, by a deadline on the event loop's clock."""

    def __init__(
        self, call: Call, session: FhirSession, settings: FhirSettings, max_pages: int, deadline: float
    ) -> None:
        self._call, self._session, self._settings = call, session, settings
        self._pages_left, self._deadline = max_pages, deadline
        self._suppressed_types: set[str] = set()

    async def fetch(self, searches: Sequence[Search], notes: LinkedNotes, issuer: str) -> FetchedChart:
        """Return every resource of the chart, or refuse the call."""
        context = self._call.context
        caller = Caller(issuer, str(self._session.server), context.user_id, context.patient_id)
        try:
            async with asyncio.timeout_at(self._deadline):
                observations, searches = await self._unsplit_observations(searches)
                parts = [*await concurrently([self._patient(), *map(self._search, searches)]), observations]
                chart = _without_repeats(entry for part in parts for entry in part)
                chart += await self._referenced_resources(chart)
                read = await notes.inline(chart, caller, self._session, self._deadline)
        except TimeoutError:
            raise incomplete_chart("the FHIR server was too slow") from None
        except (httpx.HTTPError, httpx.InvalidURL):
            raise incomplete_chart("the FHIR server could not be reached") from None
        except InputError:
            raise incomplete_chart("it is not valid FHIR") from None
        return FetchedChart(read.resources, sorted(self._suppressed_types), read.unread)

    def _is_prefetched(self, key: str) -> bool:
        """Return whether the client sent a key, other than as an error. Null means that there are no results."""
        prefetch = self._call.prefetch or {}
        return key in prefetch and (prefetch[key] or {}).get("resourceType") != "OperationOutcome"

    async def _unsplit_observations(self, searches: Sequence[Search]) -> tuple[list[Entry], Sequence[Search]]:
        """Return the Observations that were prefetched under one key, and the searches that are still needed."""
        whole = ALL_OBSERVATIONS
        lacking = [one for one in searches if one.type == whole.type and not self._is_prefetched(one.key)]
        if lacking and self._is_prefetched(whole.key) and all(one.key != whole.key for one in searches):
            try:
                observations = await self._results(whole, (self._call.prefetch or {})[whole.key], None)
                return observations, [one for one in searches if one not in lacking]
            except Refusal:
                if self._session.server is None:
                    raise
        return [], searches

    async def _patient(self) -> list[Entry]:
        patient_id = self._call.context.patient_id
        patient = (self._call.prefetch or {}).get(_PATIENT_KEY)
        if not self._is_prefetched(_PATIENT_KEY):
            patient = await self._read(f"Patient/{patient_id}", "the patient")
        if not patient or patient.get("resourceType") != "Patient" or patient.get("id") != patient_id:
            raise incomplete_chart("the patient is missing")
        return list(entries(patient, _PATIENT_KEY, 1))

    async def _read(self, reference: str, name: str) -> dict[str, Any]:
        return (await self._session.get(self._session.resolve(reference), self._deadline)).resource(name)

    async def _search(self, search: Search) -> list[Entry]:
        """Return a search's results from prefetch or, if that lacks some and there is a server to ask, from there."""
        if self._is_prefetched(search.key):
            try:
                return await self._results(search, (self._call.prefetch or {})[search.key], None)
            except Refusal:
                if self._session.server is None:
                    raise
        for query in (search.template, search.required):
            url = self._session.resolve(query.replace(PATIENT_ID_TOKEN, self._call.context.patient_id))
            self._count_page()
            answer = await self._session.get(url, self._deadline)
            if answer.status != HTTPStatus.BAD_REQUEST:
                break
        return await self._results(search, answer.resource(search.key), answer.url)

    async def _results(self, search: Search, page: dict[str, Any] | None, url: httpx.URL | None) -> list[Entry]:
        """Follow a search from its first page to its last, and check that nothing was left out."""
        total = page.get("total") if page else None
        resources: list[Entry] = []
        while page is not None:
            if page.get("resourceType") != "Bundle":
                raise incomplete_chart(f"{search.key} is not a Bundle")
            resources += entries(page, search.key, 1)
            link, page = _next_link(page), None
            if link is not None:
                url = self._session.resolve(link, url if link.startswith("?") else None)
                self._count_page()
                page = (await self._session.get(url, self._deadline)).resource(search.key)
        is_withheld = self._check_outcomes(search, [entry for entry in resources if entry.type == "OperationOutcome"])
        # A total may count the results that were withheld.
        if isinstance(total, int) and not is_withheld and _count_distinct(resources, search.type) < total:
            raise incomplete_chart(f"there are fewer {search.key} than their total")
        return [entry for entry in resources if entry.type != "OperationOutcome"]

    def _count_page(self) -> None:
        self._pages_left -= 1
        if self._pages_left < 0:
            raise incomplete_chart("it has too many pages")

    def _check_outcomes(self, search: Search, outcomes: list[Entry]) -> bool:
        """Refuse results that come with an error or are not whole. Return whether the site accepted a gap in them."""
        is_withheld = False
        for issue in (issue for outcome in outcomes for issue in _json_objects(outcome.content.get("issue"))):
            if issue.get("severity") in ("error", "fatal") or issue.get("code") in _INCOMPLETE_ISSUE_CODES:
                raise incomplete_chart(f"the server left some {search.key} out")
            if issue.get("code") in _WITHHELD_ISSUE_CODES:
                if not self._settings.accepts_suppressed(search.type):
                    raise incomplete_chart(
                        f"the server suppressed some {search.key}. To score such charts, set "
                        f'accept_suppressed = ["{search.type}"] under [fhir]'
                    )
                self._suppressed_types.add(search.type)
                is_withheld = True
        return is_withheld

    async def _referenced_resources(self, chart: list[Entry]) -> list[Entry]:
        """Fetch the Medication resources that the chart refers to but does not hold. Each is asked for once."""
        references = _missing_medications(chart)
        found = await concurrently(self._read(reference, "a medication") for reference in references.values())
        medications = [entry for resource in found for entry in entries(resource, "medications", 1)]
        if references and _missing_medications([*chart, *medications]):
            raise incomplete_chart("a medication is missing")
        return medications


def _json_objects(value: Any) -> list[dict[str, Any]]:
    """Return the objects in a JSON array, or none if the value is not an array."""
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, dict)]


def _next_link(bundle: dict[str, Any]) -> str | None:
    """Return the URL of a Bundle's next page, if it has one."""
    for link in _json_objects(bundle.get("link")):
        if link.get("relation") == "next":
            return str(link.get("url"))
    return None


def _count_distinct(resources: list[Entry], resource_type: str) -> int:
    """Count the distinct ids among the resources of one type. One without an id is known by its position."""
    return len({entry.id or index for index, entry in enumerate(resources) if entry.type == resource_type})


def _without_repeats(resources: Iterable[Entry]) -> list[Entry]:
    """Keep one of each resource that several searches or pages gave. The reader chooses among versions that differ."""
    first_copies: dict[tuple[str, str], Entry] = {}
    chart = []
    for entry in resources:
        first = first_copies.setdefault((entry.type, entry.id), entry) if entry.id else entry
        if first is entry or first.content != entry.content:
            chart.append(entry)
    return chart


def _missing_medications(chart: list[Entry]) -> dict[str, str]:
    """Return a reference to each Medication that is not in the chart, by its id."""
    present_ids = {entry.id for entry in chart if entry.type == "Medication"}
    missing = {}
    for entry in chart:
        if "medicationReference" in entry.content and entry.content.get("status") != "entered-in-error":
            reference = field_of(entry.content, "medicationReference", "reference").split("/_history")[0]
            path, _, medication_id = reference.rpartition("/")
            if path.rpartition("/")[2] == "Medication" and medication_id not in present_ids:
                missing[medication_id] = reference
    return missing
