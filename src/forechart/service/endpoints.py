"""Answer the CDS Hooks endpoints. The ordinary log gets a route and a status, and nothing else."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from fastapi import Request
from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from forechart.service.audit import AuditRecord, AuditStore
from forechart.service.cards import Card
from forechart.service.config import BYTES_PER_MEGABYTE, Client, Config, Limits
from forechart.service.fhir_client import http_client
from forechart.service.model_service import ModelService
from forechart.service.protocol import Call, Feedback, Refusal
from forechart.service.scheduling import Scheduler
from forechart.service.tokens import Authenticator

log = logging.getLogger("forechart.service")

BodyType = TypeVar("BodyType", bound=BaseModel)
JsonObject = dict[str, Any]

_RETRY_AFTER_SECONDS = 5
_PAUSE_SECONDS_PER_MEGABYTE, _MAX_PAUSE_SECONDS = 0.06, 0.05  # after a body is parsed; less than its scoring takes


class AuditedRequest:
    """One request, with its deadline and an audit record of what is known about it so far."""

    def __init__(self, request: Request, limits: Limits, service: str | None) -> None:
        self._request = request
        self._limits = limits
        self.record = AuditRecord("view", service=service)
        self.deadline = asyncio.get_running_loop().time() + limits.seconds

    async def parse_body(self, body_type: type[BodyType], parser: ThreadPoolExecutor) -> BodyType:
        """Read and validate the body, or refuse one that is too large, too slow or malformed."""
        try:
            async with asyncio.timeout_at(self.deadline):
                content = await self._read_body()
            parsed = parser.submit(body_type.model_validate_json, content)
            pause = _PAUSE_SECONDS_PER_MEGABYTE * len(content) / BYTES_PER_MEGABYTE
            parser.submit(time.sleep, min(pause, _MAX_PAUSE_SECONDS))
            return await asyncio.wrap_future(parsed)
        except ClientDisconnect:
            raise Refusal(400, "the client hung up before it had sent the body") from None
        except TimeoutError:
            raise Refusal(408, "the body was sent too slowly") from None
        except ValidationError as error:
            raise Refusal(400, _describe_invalid_body(error)) from None

    async def _read_body(self) -> bytearray:
        """Read the body up to the size limit. Its stated length may be absent or false, so bytes are counted too."""
        max_bytes = self._limits.request_megabytes * BYTES_PER_MEGABYTE
        too_large = Refusal(413, f"the body is over {self._limits.request_megabytes:g} MB")
        if int(self._request.headers.get("content-length", 0)) > max_bytes:
            raise too_large
        content = bytearray()
        async for chunk in self._request.stream():
            content += chunk
            if len(content) > max_bytes:
                raise too_large
        return content


def _describe_invalid_body(error: ValidationError) -> str:
    """Name the first invalid field, without quoting anything that the caller sent."""
    location = error.errors()[0]["loc"]
    if location[:1] == ("prefetch",):  # the keys inside it are the caller's own text
        location = location[:1]
    field = ".".join(map(str, location))
    return f"'{field}' is missing or malformed" if field else "the body is not a JSON object"


class Endpoints:
    """The handlers of discovery, calls and feedback. Their docstrings are published in OpenAPI."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._audit = AuditStore(config.audit)
        self._authenticator = Authenticator(config.clients, self._audit)
        self._services = {
            name: ModelService(name, settings, config.timezone, config.fhir, self._audit)
            for name, settings in config.services.items()
        }
        self.http = http_client()
        self._scheduler = Scheduler(config.limits.calls)
        # Parsing holds the GIL. With one body at a time and a pause after each, a burst of calls stalls nothing else.
        self._parser = ThreadPoolExecutor(1, "forechart-parsing")
        self._discovery_thread = ThreadPoolExecutor(1, "forechart-discovery")  # so its token waits behind no call's

    def close(self) -> None:
        """Stop the threads and close the audit store, once every request has been answered."""
        self._parser.shutdown()
        self._discovery_thread.shutdown()
        self._scheduler.close()
        self._audit.close()

    async def discovery(self, request: Request) -> Response:
        """The services, each once for every hook that it answers."""

        async def handle(_audited: AuditedRequest, _client: Client) -> JsonObject:
            services = self._services.values()
            return {"services": [_describe(service, hook) for service in services for hook in service.settings.hooks]}

        return await self._respond(request, None, handle)

    async def call(self, request: Request, service: str) -> Response:
        """Cards for a patient. The answer is 412 if the whole chart cannot be had, and 503 if it must be retried."""

        async def handle(audited: AuditedRequest, client: Client) -> JsonObject:
            with self._scheduler.admit():
                return {"cards": await self._cards(request, self._services[service], audited, client)}

        return await self._respond(request, service, handle)

    async def _cards(
        self, request: Request, service: ModelService, audited: AuditedRequest, client: Client
    ) -> list[Card]:
        call = await audited.parse_body(Call, self._parser)
        patient = call.context.patient_id
        audited.record = record = replace(
            audited.record, user=call.context.user_id, patient=patient, hook_instance=call.hook_instance
        )
        if call.hook not in service.settings.hooks:
            raise Refusal(400, "the service does not answer that hook")
        if call.hook == "encounter-start" and call.context.encounter_id is None:
            raise Refusal(400, "'context.encounterId' is missing or malformed")
        if await asyncio.to_thread(service.withhold, call, record):
            return []
        chart = await service.charts.fetch(call, client, self._config.limits, self.http, audited.deadline)
        job = service.scorer.job(call, chart, record)
        scored = await self._scheduler.run(job, service.name, patient, chart.resources, audited.deadline)
        has_hung_up = await request.is_disconnected()
        return await asyncio.to_thread(service.answer, call, chart, record, scored, has_hung_up=has_hung_up)

    async def feedback(self, request: Request, service: str) -> Response:
        """What clinicians did with cards. Their free-text comments are not kept."""

        async def handle(audited: AuditedRequest, _client: Client) -> JsonObject:
            body = await audited.parse_body(Feedback, self._parser)
            records = [
                replace(
                    audited.record,
                    kind="feedback",
                    result=verdict.outcome,
                    card=verdict.card,
                    detail=verdict.override_reason.reason.code,
                )
                for verdict in body.feedback
            ]
            await asyncio.to_thread(self._audit.write, *records)
            return {}

        return await self._respond(request, service, handle)

    async def _respond(
        self, request: Request, service: str | None, handle: Callable[[AuditedRequest, Client], Awaitable[JsonObject]]
    ) -> Response:
        """Authenticate the caller and run the handler. Any failure becomes a refusal, which is audited."""
        known_service = service if service in self._services else None
        audited = AuditedRequest(request, self._config.limits, known_service)
        try:
            client = await self._authenticate(request, self._discovery_thread if service is None else None)
            audited.record = replace(audited.record, issuer=client.issuer)
            if service is not None and known_service is None:
                raise Refusal(404, "there is no such service")
            status, content = 200, await handle(audited, client)
        except asyncio.CancelledError:  # a second Ctrl-C; nothing more may be awaited
            self._audit.write(replace(audited.record, kind="refusal", status=503, result="the service was stopped"))
            raise
        except Refusal as refusal:
            status, content = await self._refuse(audited.record, refusal)
        except Exception as error:  # a library's message could quote the chart, so only its type is kept
            fault = Refusal(500, f"an internal fault ({type(error).__name__})")
            status, content = await self._refuse(audited.record, fault)

        log.info("%s %s %d", request.method, request.scope["route"].path, status)
        headers = {"Cache-Control": "no-store"}
        if status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        elif status == 503:
            headers["Retry-After"] = str(_RETRY_AFTER_SECONDS)
        return JSONResponse(content, status, headers)

    async def _authenticate(self, request: Request, thread: ThreadPoolExecutor | None) -> Client:
        """Return the client whose token the request bears. The token's audience must be this endpoint's URL."""
        endpoint = self._config.public_url + request.scope["path"]
        authorization = request.headers.get("authorization", "")
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(thread, self._authenticator.authenticate, authorization, endpoint)

    async def _refuse(self, record: AuditRecord, refusal: Refusal) -> tuple[int, JsonObject]:
        """Audit a refusal, and return its status and body, or those of a 503 if it cannot be audited."""
        record = replace(record, kind="refusal", status=refusal.status, result=refusal.reason)
        try:
            await asyncio.to_thread(self._audit.write, record)
        except Exception:
            return 503, {"error": "the audit store cannot be written"}
        return refusal.status, {"error": refusal.reason}


def _describe(service: ModelService, hook: str) -> JsonObject:
    """Return the entry that discovery lists for one hook of a service."""
    return {
        "id": service.name,
        "hook": hook,
        "title": service.settings.title or service.name,
        "description": "A prompt for the clinician." if service.is_sensitive else "A forecast from the chart so far.",
        "prefetch": service.charts.prefetch,
    }
