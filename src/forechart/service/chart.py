"""Gathering a whole chart, from prefetch and from the client's own FHIR server. A part is never passed on."""

import asyncio
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import httpx

from forechart.errors import InputError
from forechart.service.config import Client, Limits
from forechart.service.protocol import Call, Refusal
from forechart.sources.fhir.documents import Entry, entries, parse_json

_SEARCHED = {
    "encounters": "Encounter",
    "conditions": "Condition",
    "observations": "Observation",
    "procedures": "Procedure",
    "medications": "MedicationRequest",
    "reports": "DiagnosticReport",
    "documents": "DocumentReference",
    "imaging": "ImagingStudy",
}
PREFETCH = {"patient": "Patient/{{context.patientId}}"} | {
    key: f"{kind}?patient={{{{context.patientId}}}}"
    + ("&_include=MedicationRequest:medication" if key == "medications" else "")
    for key, kind in _SEARCHED.items()
}
_INCOMPLETE_ISSUE_CODES = ("incomplete", "too-costly", "suppressed", "timeout", "throttled")


def incomplete(why: str) -> Refusal:
    return Refusal(412, f"the chart is incomplete: {why}")


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


class ChartRequest:
    def __init__(self, call: Call, client: Client, limits: Limits, http: httpx.AsyncClient) -> None:
        self._call, self._limits, self._http = call, limits, http
        named = (call.fhir_server or "").rstrip("/")
        self._server = httpx.URL(named + "/") if named in client.fhir_servers else None
        self._pages = self._bytes = 0

    async def gather(self) -> list[Entry]:
        try:
            async with asyncio.timeout(self._limits.seconds):
                parts = await asyncio.gather(*map(self._part, PREFETCH), return_exceptions=True)
                chart = []
                for part in parts:
                    if isinstance(part, BaseException):
                        raise part
                    chart += part
                for reference in sorted(set(_absent_medications(chart))):
                    chart += entries(await self._get(reference), "medications", 1)
                if next(_absent_medications(chart), None):
                    raise incomplete("a medication is missing")
                return chart
        except TimeoutError:
            raise incomplete("the FHIR server was too slow") from None
        except (httpx.HTTPError, httpx.InvalidURL):
            raise incomplete("the FHIR server could not be reached") from None
        except InputError:
            raise incomplete("it is not valid FHIR") from None

    async def _part(self, key: str) -> list[Entry]:
        patient, supplied = self._call.context.patient_id, self._call.prefetch or {}
        page = supplied.get(key)
        if key not in supplied or (page and page.get("resourceType") == "OperationOutcome"):
            page = await self._get(PREFETCH[key].replace("{{context.patientId}}", patient))
        if key == "patient":
            if not page or (page.get("resourceType"), page.get("id")) != ("Patient", patient):
                raise incomplete("the patient is missing")
            return list(entries(page, key, 1))
        found: list[Entry] = []
        total = page.get("total") if page else None
        while page is not None:
            if page.get("resourceType") != "Bundle":
                raise incomplete(f"{key} is not a Bundle")
            found += entries(page, key, 1)
            following = [link.get("url") for link in _objects(page.get("link")) if link.get("relation") == "next"]
            page = await self._get(str(following[0])) if following else None
        issues = [
            issue
            for entry in found
            if entry.type == "OperationOutcome"
            for issue in _objects(entry.content.get("issue"))
        ]
        if any(
            issue.get("severity") in ("error", "fatal") or issue.get("code") in _INCOMPLETE_ISSUE_CODES
            for issue in issues
        ):
            raise incomplete(f"the server left some {key} out")
        matches = {str(entry.content.get("id", at)) for at, entry in enumerate(found) if entry.type == _SEARCHED[key]}
        if isinstance(total, int) and len(matches) < total:
            raise incomplete(f"there are fewer {key} than their total")
        return found

    async def _get(self, link: str) -> dict[str, Any]:
        if self._server is None:
            raise incomplete("prefetch lacks a part, and no allow-listed FHIR server is named")
        token = self._call.fhir_authorization
        headers = {"Accept": "application/fhir+json", "Accept-Encoding": "identity"} | (
            {"Authorization": f"Bearer {token.access_token}"} if token else {}
        )
        url = self._server.join(link)
        while True:
            # The token is for one server, so links and redirects may not leave it, even for another that is listed.
            inside = (url.scheme, url.netloc, url.userinfo) == (self._server.scheme, self._server.netloc, b"")
            if (
                not inside
                or not (url.path + "/").startswith(self._server.path)
                or ".." in unquote(url.path).replace("\\", "/").split("/")
            ):
                raise incomplete("a link leads away from the allow-listed FHIR server")
            self._pages += 1
            if self._pages > self._limits.pages:
                raise incomplete("it has too many pages")
            async with self._http.stream("GET", url, headers=headers) as response:
                if response.has_redirect_location:
                    url = url.join(response.headers["location"])
                    continue
                if response.status_code != 200:
                    raise incomplete(f"the FHIR server answered {response.status_code}")
                body = bytearray()
                async for piece in response.aiter_raw():
                    body += piece
                    self._bytes += len(piece)
                    if self._bytes > self._limits.chart_megabytes * 2**20:
                        raise incomplete("it is too large")
            document = parse_json(bytes(body), "A page")
            if not isinstance(document, dict):
                raise incomplete("it is not valid FHIR")
            return document


def _absent_medications(chart: list[Entry]) -> Iterator[str]:
    present = {str(entry.content.get("id")) for entry in chart if entry.type == "Medication"}
    for entry in chart:
        target = entry.content.get("medicationReference")
        reference = str(target.get("reference", "")).split("/_history")[0] if isinstance(target, dict) else ""
        if "Medication/" in reference and reference.rpartition("/")[2] not in present:
            yield reference
