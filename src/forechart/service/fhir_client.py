"""Make one call's requests to the client's own FHIR server, within the limits on addresses, bytes and time."""

import asyncio
import itertools
from collections.abc import Coroutine, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any, TypeVar
from urllib.parse import unquote

import httpx

from forechart.service.config import BYTES_PER_MEGABYTE, Client, Limits
from forechart.service.protocol import Call, Refusal
from forechart.sources.fhir.documents import parse_json

_MAX_REDIRECTS = 5
_BUSY_STATUSES = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_FIRST_BACKOFF_SECONDS = 0.1  # it doubles with each try
_KEPT_CONNECTIONS = httpx.Limits(max_connections=100, max_keepalive_connections=32, keepalive_expiry=30)

_Result = TypeVar("_Result")


def http_client() -> httpx.AsyncClient:
    """Return a client that takes no proxy from the environment, and carries no cookie from one request to the next."""
    no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
    transport = httpx.AsyncHTTPTransport(limits=_KEPT_CONNECTIONS)
    return httpx.AsyncClient(timeout=None, transport=transport, cookies=no_cookies)


def incomplete_chart(reason: str) -> Refusal:
    """Return the refusal of a call whose whole chart cannot be had."""
    return Refusal(412, f"the chart is incomplete: {reason}")


async def concurrently(jobs: Iterable[Coroutine[Any, Any, _Result]]) -> list[_Result]:
    """Return the jobs' results in order. The first error cancels the other jobs, and is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


@dataclass(frozen=True)
class Answer:
    """A server's last answer to a request, after any redirects and retries. Only a success has a body."""

    url: httpx.URL
    status: int
    headers: httpx.Headers
    body: bytes = b""

    def require_success(self, asked_for: str) -> None:
        if self.status != HTTPStatus.OK:
            raise incomplete_chart(f"the FHIR server answered {self.status} for {asked_for}")

    def resource(self, asked_for: str) -> dict[str, Any]:
        """Parse the body as a FHIR resource, or refuse the call."""
        self.require_success(asked_for)
        document = parse_json(self.body, "A page")
        if not isinstance(document, dict):
            raise incomplete_chart("it is not valid FHIR")
        return document


class FhirSession:
    """The requests of one call. They share its token, its limit on bytes, and any wait that the server asks for."""

    def __init__(self, call: Call, client: Client, limits: Limits, http: httpx.AsyncClient, connections: int) -> None:
        named_server = (call.fhir_server or "").rstrip("/")
        self.server = httpx.URL(named_server + "/") if named_server in client.fhir_servers else None
        self.connections = connections
        self._http = http
        self._headers = {"Accept": "application/fhir+json", "Accept-Encoding": "identity"}
        if call.fhir_authorization:
            self._headers["Authorization"] = f"Bearer {call.fhir_authorization.access_token}"
        self._slots = asyncio.Semaphore(connections)
        self._bytes_left = limits.chart_megabytes * BYTES_PER_MEGABYTE
        self._resume_at = 0.0

    def resolve(self, link: str, page: httpx.URL | None = None) -> httpx.URL:
        """Return a link's URL, which starts at the `page` that held it or else at the server's base.

        The token is for one server, so links and redirects may not leave it, even for another that is listed.
        """
        if self.server is None:
            raise incomplete_chart("prefetch lacks a part, and no allow-listed FHIR server is named")
        url = (page or self.server).join(link)
        if not _is_within(url, self.server):
            raise incomplete_chart("a link leads away from the allow-listed FHIR server")
        return url

    def count_bytes(self, size: int) -> None:
        """Refuse the call as soon as the chart as a whole exceeds its size limit."""
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise incomplete_chart("it is too large")

    async def get(self, url: httpx.URL, deadline: float, headers: Mapping[str, str] | None = None) -> Answer:
        """Fetch a resolved URL. Each redirect is checked before it is followed."""
        async with self._slots:
            for _ in range(1 + _MAX_REDIRECTS):
                answer = await self._get_when_ready(url, deadline, {**self._headers, **(headers or {})})
                if not httpx.codes.is_redirect(answer.status) or "location" not in answer.headers:
                    return answer
                url = self.resolve(answer.headers["location"], url)
        raise incomplete_chart("the FHIR server redirects too often")

    async def _get_when_ready(self, url: httpx.URL, deadline: float, headers: Mapping[str, str]) -> Answer:
        """Ask again while the server is busy, for as long as the wait that it asks for ends before the deadline."""
        clock = asyncio.get_running_loop().time
        for attempt in itertools.count():
            while (wait := self._resume_at - clock()) > 0:
                await asyncio.sleep(wait)
            try:
                answer = await self._request(url, headers)
            except (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError):  # it closed a kept connection
                answer = await self._request(url, headers)
            if answer.status not in _BUSY_STATUSES:
                break
            wait = max(retry_after(answer.headers), _FIRST_BACKOFF_SECONDS * 2**attempt)
            if clock() + wait >= deadline:
                raise incomplete_chart(f"the FHIR server answered {answer.status}, and there is no time to wait for it")
            self._resume_at = max(self._resume_at, clock() + wait)
        return answer

    async def _request(self, url: httpx.URL, headers: Mapping[str, str]) -> Answer:
        body = bytearray()
        async with self._http.stream("GET", url, headers=headers) as response:
            async for chunk in response.aiter_raw():  # an error's body is read too, or its connection would be lost
                self.count_bytes(len(chunk))
                body += chunk
        if response.status_code != HTTPStatus.OK:
            return Answer(url, response.status_code, response.headers)
        if response.headers.get("content-encoding", "identity") != "identity":
            raise incomplete_chart("the FHIR server compressed an answer, although it was asked not to")
        return Answer(url, response.status_code, response.headers, bytes(body))


def retry_after(headers: httpx.Headers) -> float:
    """Return the seconds that a Retry-After header asks for, or 0. A date is read by the server's own clock."""
    asked = headers.get("retry-after", "").strip()
    if asked.replace(".", "", 1).isdecimal():
        return float(asked)
    until, now = _http_date(asked), _http_date(headers.get("date", "")) or datetime.now(UTC)
    return max(0.0, (until - now).total_seconds()) if until else 0.0


def _http_date(text: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date.replace(tzinfo=date.tzinfo or UTC)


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
