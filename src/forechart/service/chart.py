"""Gather a whole chart, from prefetch and from the client's own FHIR server. A partial chart is never scored."""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any
from urllib.parse import unquote

import httpx

from forechart.errors import InputError
from forechart.service.config import BYTES_PER_MEGABYTE, Client, Limits
from forechart.service.protocol import Call, Refusal
from forechart.sources.fhir.documents import Entry, entries, parse_json

_RESOURCE_TYPES_BY_KEY = {
    "encounters": "Encounter",
    "conditions": "Condition",
    "observations": "Observation",
    "procedures": "Procedure",
    "medications": "MedicationRequest",
    "reports": "DiagnosticReport",
    "documents": "DocumentReference",
    "imaging": "ImagingStudy",
    "administrations": "MedicationAdministration",
    "statements": "MedicationStatement",
    "questionnaires": "QuestionnaireResponse",
}
_ONLY_IF_TRAINED_ON = ("MedicationAdministration", "MedicationStatement", "QuestionnaireResponse")
_PATIENT_ID_TOKEN = "{{context.patientId}}"
_INCOMPLETE_ISSUE_CODES = ("incomplete", "too-costly", "suppressed", "timeout", "throttled")


def prefetch_templates(trained_on: Collection[str] = ()) -> dict[str, str]:
    """Return the FHIR query for each part of a chart, by its prefetch key.

    Many servers lack some types, so those are asked for only if they are among those that the model was `trained_on`.
    """
    templates = {"patient": f"Patient/{_PATIENT_ID_TOKEN}"}
    for key, resource_type in _RESOURCE_TYPES_BY_KEY.items():
        if resource_type in trained_on or resource_type not in _ONLY_IF_TRAINED_ON:
            templates[key] = f"{resource_type}?patient={_PATIENT_ID_TOKEN}"
    templates["medications"] += "&_include=MedicationRequest:medication"
    return templates


def http_client() -> httpx.AsyncClient:
    """Return a client that takes no proxy from the environment, and carries no cookie from one request to the next."""
    no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
    return httpx.AsyncClient(timeout=None, transport=httpx.AsyncHTTPTransport(), cookies=no_cookies)


def incomplete_chart(reason: str) -> Refusal:
    """Return the refusal of a call whose whole chart cannot be had."""
    return Refusal(412, f"the chart is incomplete: {reason}")


@dataclass(frozen=True)
class FetchedChart:
    """The resources of one call's chart."""

    resources: list[Entry]


class ChartFetcher:
    """Gathers the chart for one call, within the limits on pages, bytes and time."""

    def __init__(
        self, call: Call, queries: Mapping[str, str], client: Client, limits: Limits, http: httpx.AsyncClient
    ) -> None:
        self._call = call
        self._queries = queries
        self._limits = limits
        self._http = http
        named_server = (call.fhir_server or "").rstrip("/")
        self._server = httpx.URL(named_server + "/") if named_server in client.fhir_servers else None
        self._pages_fetched = 0
        self._bytes_fetched = 0

    async def fetch(self, deadline: float) -> FetchedChart:
        """Return every resource of the chart, or refuse the call."""
        try:
            async with asyncio.timeout_at(deadline):
                chart = await self._all_parts()
                return FetchedChart(await self._with_referenced_medications(chart))
        except TimeoutError:
            raise incomplete_chart("the FHIR server was too slow") from None
        except (httpx.HTTPError, httpx.InvalidURL):
            raise incomplete_chart("the FHIR server could not be reached") from None
        except InputError:
            raise incomplete_chart("it is not valid FHIR") from None

    async def _all_parts(self) -> list[Entry]:
        """Read all parts concurrently. An error is raised only once all have ended, so that none is left running."""
        parts = await asyncio.gather(*map(self._part, self._queries), return_exceptions=True)
        chart = []
        for part in parts:
            if isinstance(part, BaseException):
                raise part
            chart += part
        return chart

    async def _with_referenced_medications(self, chart: list[Entry]) -> list[Entry]:
        """Add the Medication resources that the chart refers to but does not hold."""
        for reference in sorted(_missing_medications(chart)):
            chart += entries(await self._get(reference), "medications", 1)
        if _missing_medications(chart):
            raise incomplete_chart("a medication is missing")
        return chart

    async def _part(self, key: str) -> list[Entry]:
        """Return the resources for one prefetch key."""
        page = await self._first_page(key)
        if key != "patient":
            return await self._search_results(key, page)
        if not page or page.get("resourceType") != "Patient" or page.get("id") != self._call.context.patient_id:
            raise incomplete_chart("the patient is missing")
        return list(entries(page, key, 1))

    async def _first_page(self, key: str) -> dict[str, Any] | None:
        """Return what was prefetched for a key, or fetch it if it is absent or an error. None means no results."""
        prefetch = self._call.prefetch or {}
        if key in prefetch:
            page = prefetch[key]
            if page is None or page.get("resourceType") != "OperationOutcome":
                return page
        return await self._get(self._queries[key].replace(_PATIENT_ID_TOKEN, self._call.context.patient_id))

    async def _search_results(self, key: str, page: dict[str, Any] | None) -> list[Entry]:
        """Follow a search from its first page to its last, and check that nothing was left out."""
        total = page.get("total") if page else None
        resources: list[Entry] = []
        while page is not None:
            if page.get("resourceType") != "Bundle":
                raise incomplete_chart(f"{key} is not a Bundle")
            resources += entries(page, key, 1)
            next_link = _next_link(page)
            page = None if next_link is None else await self._get(next_link)
        if _reports_omissions(resources):
            raise incomplete_chart(f"the server left some {key} out")
        if isinstance(total, int) and _count_distinct(resources, _RESOURCE_TYPES_BY_KEY[key]) < total:
            raise incomplete_chart(f"there are fewer {key} than their total")
        return resources

    async def _get(self, link: str) -> dict[str, Any]:
        """Fetch one JSON document from the allow-listed server, checking each redirect before following it."""
        if self._server is None:
            raise incomplete_chart("prefetch lacks a part, and no allow-listed FHIR server is named")
        url = self._server.join(link)
        while True:
            # The token is for one server, so links and redirects may not leave it, even for another that is listed.
            if not _is_within(url, self._server):
                raise incomplete_chart("a link leads away from the allow-listed FHIR server")
            self._pages_fetched += 1
            if self._pages_fetched > self._limits.pages:
                raise incomplete_chart("it has too many pages")
            async with self._http.stream("GET", url, headers=self._headers()) as response:
                if response.has_redirect_location:
                    url = url.join(response.headers["location"])
                    continue
                if response.status_code != 200:
                    raise incomplete_chart(f"the FHIR server answered {response.status_code}")
                body = await self._read_body(response)
            document = parse_json(body, "A page")
            if not isinstance(document, dict):
                raise incomplete_chart("it is not valid FHIR")
            return document

    def _headers(self) -> dict[str, str]:
        """Return the headers that ask for uncompressed FHIR JSON, with the caller's access token if it gave one."""
        headers = {"Accept": "application/fhir+json", "Accept-Encoding": "identity"}
        if authorization := self._call.fhir_authorization:
            headers["Authorization"] = f"Bearer {authorization.access_token}"
        return headers

    async def _read_body(self, response: httpx.Response) -> bytes:
        """Read a response, and stop as soon as the chart as a whole exceeds its size limit."""
        body = bytearray()
        async for chunk in response.aiter_raw():
            body += chunk
            self._bytes_fetched += len(chunk)
            if self._bytes_fetched > self._limits.chart_megabytes * BYTES_PER_MEGABYTE:
                raise incomplete_chart("it is too large")
        return bytes(body)


def _is_within(url: httpx.URL, server: httpx.URL) -> bool:
    """Return whether a URL has the server's scheme, host and port, no user name, and a path under the server's."""
    if url.scheme != server.scheme or url.netloc != server.netloc:
        return False
    if url.userinfo:
        return False
    if not (url.path + "/").startswith(server.path):
        return False
    # A server may decode the path again, or take a backslash for a slash.
    segments = unquote(url.path).replace("\\", "/").split("/")
    return ".." not in segments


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


def _reports_omissions(resources: list[Entry]) -> bool:
    """Return whether an OperationOutcome among the results reports an error, or that some were left out."""
    for entry in resources:
        if entry.type != "OperationOutcome":
            continue
        for issue in _json_objects(entry.content.get("issue")):
            if issue.get("severity") in ("error", "fatal") or issue.get("code") in _INCOMPLETE_ISSUE_CODES:
                return True
    return False


def _count_distinct(resources: list[Entry], resource_type: str) -> int:
    """Count the distinct ids among the resources of one type. One without an id is known by its position."""
    ids = {str(entry.content.get("id", index)) for index, entry in enumerate(resources) if entry.type == resource_type}
    return len(ids)


def _missing_medications(chart: list[Entry]) -> set[str]:
    """Return the references to Medication resources that are not in the chart."""
    present_ids = {str(entry.content.get("id")) for entry in chart if entry.type == "Medication"}
    missing = set()
    for entry in chart:
        target = entry.content.get("medicationReference")
        if not isinstance(target, dict):
            continue
        reference = str(target.get("reference", "")).split("/_history")[0]
        medication_id = reference.rpartition("/")[2]
        if "Medication/" in reference and medication_id not in present_ids:
            missing.add(reference)
    return missing
