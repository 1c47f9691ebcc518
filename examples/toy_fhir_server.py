"""A small FHIR server on 127.0.0.1, which can be as strict as US Core, Epic and Cerner are reported to be.

`Behaviour` says how it answers. The functions at the end rewrite a chart as such a server would hold it.
"""

import base64
import hashlib
import html
import itertools
import json
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from email.message import Message
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal
from urllib.parse import parse_qsl, urlencode, urlsplit

Resource = dict[str, Any]
Reply = tuple[int, Resource | bytes, dict[str, str]]  # status, body and headers

_REQUIRED_PARAMETERS = {"Observation": {"category", "code"}, "MedicationRequest": {"intent"}}
_BEYOND_US_CORE = ("ImagingStudy", "MedicationAdministration", "MedicationStatement", "QuestionnaireResponse")
NUMBERED_CLASSES = {"IMP": "101", "EMER": "102", "AMB": "103"}


@dataclass(frozen=True)
class Behaviour:
    """The defaults are lenient."""

    requires_parameters: bool = False  # answer 400 to a search without a category, code or intent
    has_only_us_core: bool = False  # answer 404 to a search of another type
    refuses: tuple[str, ...] = ()  # answer 400 to these parameters, such as "_include"
    page_size: int = 100  # unless `_count` is sent
    max_page_size: int = 10_000
    suppresses: tuple[str, ...] = ()  # add a warning to the searches of these types
    busy_at: tuple[int, ...] = ()  # answer `busy_status` to the requests with these numbers
    busy_status: int = 429
    retry_after: int = 0  # seconds
    retry_after_is_a_date: bool = False
    raw_binaries: bool = False  # send a Binary's content in place of the resource
    etags: bool = False
    token: str | None = None  # answer 401 without it
    seconds_per_binary: float = 0


STRICT = Behaviour(requires_parameters=True, has_only_us_core=True, page_size=20, max_page_size=50)


class FhirServer(ThreadingHTTPServer):
    """Reads by id, and paged searches by patient. `interfere` may change any answer of 200 that is FHIR JSON."""

    request_queue_size = 256

    def __init__(self, charts: dict[str, list[Resource]], behaviour: Behaviour = STRICT) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.charts, self.behaviour = charts, behaviour
        self.log: list[tuple[str, int]] = []  # each request's path, and the status of its answer
        self.requests, self.connections = 0, 0
        self._lock = threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}/fhir"
        self.interfere: Callable[[Resource], Reply] = lambda page: (200, page, {})
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def reply(self, path: str, headers: Message) -> Reply:
        """Answer a request as the behaviour says."""
        behaviour = self.behaviour
        with self._lock:
            self.requests = number = self.requests + 1
        if behaviour.token and headers["Authorization"] != f"Bearer {behaviour.token}":
            return 401, _outcome("error", "login"), {}
        if number in behaviour.busy_at:
            seconds, now = behaviour.retry_after, time.time()
            wait = formatdate(now + seconds, usegmt=True) if behaviour.retry_after_is_a_date else str(seconds)
            return behaviour.busy_status, _outcome("error", "throttled"), {"Retry-After": wait}
        resource_type, resource_id, query = _parts(path)
        if behaviour.has_only_us_core and resource_type in _BEYOND_US_CORE:
            return 404, _outcome("error", "not-supported"), {}
        required = _REQUIRED_PARAMETERS.get(resource_type) if behaviour.requires_parameters else None
        if not resource_id and ((required and not required & set(query)) or set(behaviour.refuses) & set(query)):
            return 400, _outcome("error", "invalid"), {}
        try:
            found = self.answer(path)
        except LookupError:
            return 404, _outcome("error", "not-found"), {}
        return self._binary_reply(found, headers) if resource_type == "Binary" else self.interfere(found)

    def _binary_reply(self, binary: Resource, headers: Message) -> Reply:
        time.sleep(self.behaviour.seconds_per_binary)
        etag = {"ETag": f'W/"{hashlib.sha256(binary["data"].encode()).hexdigest()}"'} if self.behaviour.etags else {}
        if etag and headers["If-None-Match"] == etag["ETag"]:
            return 304, b"", etag
        if self.behaviour.raw_binaries:
            return 200, base64.b64decode(binary["data"]), {"Content-Type": binary["contentType"], **etag}
        status, body, other_headers = self.interfere(binary)
        return status, body, etag | other_headers

    def answer(self, path: str, page_size: int | None = None) -> Resource:
        """Return the resource or the page of results at a path. A `page_size` overrides the path's own."""
        resource_type, resource_id, query = _parts(path)
        if resource_type == "Patient":
            return self.charts[resource_id][0]
        if resource_id:
            return self._read(resource_type, resource_id)
        chart = self.charts[query["patient"]]
        found = [one for one in chart if one["resourceType"] == resource_type and _matches(one, query)]
        behaviour, first = self.behaviour, int(query.get("from", 0))
        end = first + (page_size or min(int(query.get("_count", behaviour.page_size)), behaviour.max_page_size))
        page = found[first:end]
        if "_include" in query:
            references = {one["medicationReference"]["reference"] for one in page if "medicationReference" in one}
            page += [self._read(*reference.split("/")[-2:]) for reference in sorted(references)]
        if resource_type in behaviour.suppresses:
            page.append(_outcome("warning", "suppressed"))
        following = {"relation": "next", "url": f"{self.url}/{resource_type}?{urlencode(query | {'from': end})}"}
        return {
            "resourceType": "Bundle",
            "type": "searchset",
            "total": len(found),
            "link": [following] if end < len(found) else [],
            "entry": [{"resource": resource} for resource in page],
        }

    def _read(self, resource_type: str, resource_id: str) -> Resource:
        for resource in itertools.chain(*self.charts.values()):
            if resource.get("id") == resource_id and resource["resourceType"] == resource_type:
                return resource
        raise LookupError(resource_id)

    def handle_error(self, *_: Any) -> None:
        """The service hangs up on a slow or oversized answer."""

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: FhirServer
    protocol_version = "HTTP/1.1"  # which keeps connections open
    disable_nagle_algorithm = True

    def setup(self) -> None:
        super().setup()
        self.server.connections += 1

    def do_GET(self) -> None:
        status, body, headers = self.server.reply(self.path, self.headers)
        self.server.log.append((self.path.removeprefix("/fhir/"), status))
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/fhir+json", "Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_: Any) -> None:
        """Quiet."""


def _parts(path: str) -> tuple[str, str, dict[str, str]]:
    """Split a path into a type, an id that is empty for a search, and the parameters."""
    address = urlsplit(path)
    resource_type, _, resource_id = address.path.removeprefix("/fhir/").split("/_history")[0].partition("/")
    return resource_type, resource_id, dict(parse_qsl(address.query))


def _matches(resource: Resource, query: dict[str, str]) -> bool:
    concepts = {"category": resource.get("category", []), "code": [resource.get("code", {})]}
    values = {
        name: {coding.get("code") for concept in own for coding in concept.get("coding", [])}
        for name, own in concepts.items()
    }
    values["intent"] = {resource.get("intent")}
    return all(own & set(query[name].split(",")) for name, own in values.items() if name in query)


def _outcome(severity: str, code: str) -> Resource:
    return {"resourceType": "OperationOutcome", "issue": [{"severity": severity, "code": code}]}


def with_linked_notes(
    chart: list[Resource],
    formats: Sequence[Literal["text/plain", "text/html", "text/rtf", "application/pdf"]] = ("text/plain",),
    link: str = "Binary/{}",
) -> list[Resource]:
    """Move each note's text to a Binary, in each of the formats in turn. `link` has a place for the Binary's id."""
    rewritten, next_format = [], itertools.cycle(formats)
    for resource in chart:
        if resource["resourceType"] != "DocumentReference":
            rewritten.append(resource)
            continue
        text, content_type = base64.b64decode(resource["content"][0]["attachment"]["data"]).decode(), next(next_format)
        data = base64.b64encode(_formatted(text, content_type).encode()).decode()
        attachment = {"contentType": content_type, "url": link.format(resource["id"])}
        rewritten += [
            resource | {"content": [{"attachment": attachment}]},
            {"resourceType": "Binary", "id": resource["id"], "contentType": content_type, "data": data},
        ]
    return rewritten


def _formatted(text: str, content_type: str) -> str:
    if content_type == "text/html":
        return "<html><body>" + html.escape(text).replace("\n", "<br>") + "</body></html>"
    if content_type == "text/rtf":
        escaped = text.replace("\\", r"\\").replace("{", r"\{").replace("}", r"\}").replace("\n", r"\par ")
        return r"{\rtf1\ansi{\fonttbl{\f0 Arial;}}\f0 " + escaped + "}"
    return "%PDF-1.4" if content_type == "application/pdf" else text


def with_referenced_medications(chart: list[Resource]) -> list[Resource]:
    """Move each order's drug to a Medication."""
    rewritten, medications = [], {}
    for resource in map(dict, chart):
        if concept := resource.pop("medicationCodeableConcept", None):
            medication_id = hashlib.sha256(json.dumps(concept).encode()).hexdigest()
            medications[medication_id] = {"resourceType": "Medication", "id": medication_id, "code": concept}
            resource["medicationReference"] = {"reference": f"Medication/{medication_id}"}
        rewritten.append(resource)
    return [*rewritten, *medications.values()]


def with_numbered_classes(chart: list[Resource]) -> list[Resource]:
    """Give each encounter a class of the site's own."""
    return [
        resource | {"class": {"system": "urn:oid:2.999.1", "code": NUMBERED_CLASSES[resource["class"]["code"]]}}
        if resource["resourceType"] == "Encounter"
        else resource
        for resource in chart
    ]


def with_long_ids(chart: list[Resource]) -> list[Resource]:
    """Make the ids of the patient and their encounters longer than the 64 characters that FHIR allows."""
    text, lengthened = json.dumps(chart), ("Patient", "Encounter")
    prefix = "e" + "Xq3.-" * 16
    for resource_type in lengthened:
        text = text.replace(f'"{resource_type}/', f'"{resource_type}/{prefix}')
    return [one | {"id": prefix + one["id"]} if one["resourceType"] in lengthened else one for one in json.loads(text)]
