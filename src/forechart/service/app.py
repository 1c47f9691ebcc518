"""The HTTP endpoints. The ordinary log gets a route and a status, and nothing else."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from http.cookiejar import CookieJar, DefaultCookiePolicy
from pathlib import Path
from typing import Any, TypeVar

import httpx
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from pydantic import BaseModel, ValidationError

from forechart.errors import InputError
from forechart.pipeline.folder import VERSION
from forechart.report.rendering import render
from forechart.service.advisor import Advisor
from forechart.service.audit import Audit, Record
from forechart.service.chart import PREFETCH, ChartRequest
from forechart.service.config import Client, Config, load_config
from forechart.service.protocol import Call, Feedback, Refusal
from forechart.service.tokens import Gate

log = logging.getLogger("forechart.service")
B = TypeVar("B", bound=BaseModel)


class Exchange:
    """One request, and what is known of it so far for the audit store."""

    def __init__(self, request: Request, config: Config) -> None:
        self.request, self._limits = request, config.limits
        self.record = Record("view")

    async def body(self, kind: type[B]) -> B:
        limit, content = self._limits.request_megabytes * 2**20, bytearray()
        too_large = Refusal(413, f"the body is over {self._limits.request_megabytes:g} MB")
        if int(self.request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(self._limits.seconds):
                async for piece in self.request.stream():
                    content += piece
                    if len(content) > limit:
                        raise too_large
            return kind.model_validate_json(content)
        except TimeoutError:
            raise Refusal(408, "the body was sent too slowly") from None
        except ValidationError as error:
            place = error.errors()[0]["loc"]
            field = ".".join(map(str, place[:1] if place[:1] == ("prefetch",) else place))
            raise Refusal(
                400, f"'{field}' is missing or malformed" if field else "the body is not a JSON object"
            ) from None


def _body_of(kind: type[BaseModel]) -> dict[str, Any]:
    """Bodies are read only after the caller is known, so their schemas are added to OpenAPI by hand."""
    schema = {"$ref": f"#/components/schemas/{kind.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


class Endpoints:
    def __init__(self, config: Config) -> None:
        self.config, self.audit = config, Audit(config.audit)
        self.gate = Gate(config.clients, self.audit)
        self.advisors = {name: Advisor(name, own, config.timezone, self.audit) for name, own in config.services.items()}
        # No proxy from the environment, and no cookie carried from one caller's request to the next.
        no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
        self.http = httpx.AsyncClient(timeout=None, transport=httpx.AsyncHTTPTransport(), cookies=no_cookies)

    async def discovery(self, request: Request) -> Response:
        """The services, each once for every hook that it answers."""

        async def answer(_exchange: Exchange, _client: Client) -> dict[str, Any]:
            services = [
                {
                    "id": name,
                    "hook": hook,
                    "title": advisor.settings.title or name,
                    "description": "A prompt for the clinician."
                    if advisor.is_sensitive
                    else "A forecast from the chart so far.",
                    "prefetch": PREFETCH,
                }
                for name, advisor in self.advisors.items()
                for hook in advisor.settings.hooks
            ]
            return {"services": services}

        return await self._guarded(request, None, answer)

    async def call(self, request: Request, service: str) -> Response:
        """Cards for a patient. The answer is 412 if the whole chart cannot be had."""

        async def answer(exchange: Exchange, client: Client) -> dict[str, Any]:
            advisor, call = self.advisors[service], await exchange.body(Call)
            context = call.context
            exchange.record = replace(
                exchange.record,
                user=context.user_id,
                patient=context.patient_id,
                hook_instance=call.hook_instance,
            )
            if call.hook not in advisor.settings.hooks:
                raise Refusal(400, "the service does not answer that hook")
            if call.hook == "encounter-start" and context.encounter_id is None:
                raise Refusal(400, "'context.encounterId' is missing or malformed")
            if reason := await asyncio.to_thread(advisor.withholds, call):
                await asyncio.to_thread(self.audit.write, replace(exchange.record, kind="refusal", result=reason))
                return {"cards": []}
            chart = await ChartRequest(call, client, self.config.limits, self.http).gather()
            return {"cards": await asyncio.to_thread(advisor.advise, call, chart, exchange.record)}

        return await self._guarded(request, service, answer)

    async def feedback(self, request: Request, service: str) -> Response:
        """What clinicians did with cards. Their free-text comments are not kept."""

        async def answer(exchange: Exchange, _client: Client) -> dict[str, Any]:
            records = [
                replace(
                    exchange.record,
                    kind="feedback",
                    result=verdict.outcome,
                    card=verdict.card,
                    detail=verdict.override_reason.reason.code,
                )
                for verdict in (await exchange.body(Feedback)).feedback
            ]
            await asyncio.to_thread(self.audit.write, *records)
            return {}

        return await self._guarded(request, service, answer)

    async def _guarded(
        self,
        request: Request,
        service: str | None,
        answer: Callable[[Exchange, Client], Awaitable[dict[str, Any]]],
    ) -> Response:
        exchange = Exchange(request, self.config)
        exchange.record = replace(exchange.record, service=service if service in self.advisors else None)
        try:
            endpoint = self.config.public_url + request.scope["path"]
            client = await asyncio.to_thread(self.gate.admit, request.headers.get("authorization", ""), endpoint)
            exchange.record = replace(exchange.record, issuer=client.issuer)
            if service is not None and service not in self.advisors:
                raise Refusal(404, "there is no such service")
            status, content = 200, await answer(exchange, client)
        except Exception as error:  # a library's message could quote the chart, so only its type is kept
            refusal = (
                error if isinstance(error, Refusal) else Refusal(500, f"an internal fault ({type(error).__name__})")
            )
            status, content = refusal.status, {"error": refusal.reason}
            try:
                await asyncio.to_thread(
                    self.audit.write,
                    replace(exchange.record, kind="refusal", status=status, result=refusal.reason),
                )
            except Exception:
                status, content = 503, {"error": "the audit store cannot be written"}
        log.info("%s %s %d", request.method, request.scope["route"].path, status)
        return JSONResponse(
            content,
            status,
            {"Cache-Control": "no-store"} | ({"WWW-Authenticate": "Bearer"} if status == 401 else {}),
        )


def create_app(config: Config) -> FastAPI:
    endpoints = Endpoints(config)

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        async with endpoints.http:
            yield

    # FastAPI's own pages load their scripts from the internet.
    app = FastAPI(title="forechart", version=VERSION, docs_url=None, redoc_url=None, lifespan=lifespan)
    app.get("/cds-services")(endpoints.discovery)
    app.post("/cds-services/{service}", openapi_extra=_body_of(Call))(endpoints.call)
    app.post("/cds-services/{service}/feedback", openapi_extra=_body_of(Feedback))(endpoints.feedback)

    @app.get("/health")
    def health() -> dict[str, str]:
        """Answers once the models are loaded. It needs no token."""
        return {"status": "ok"}

    @app.get("/docs", include_in_schema=False)
    def docs() -> HTMLResponse:
        return HTMLResponse(render("openapi.html", api=app.openapi()))

    schemas = app.openapi().setdefault("components", {}).setdefault("schemas", {})
    for kind in (Call, Feedback):
        schema = kind.model_json_schema(ref_template="#/components/schemas/{model}")
        schemas |= schema.pop("$defs") | {kind.__name__: schema}
    return app


def serve(config_file: Path) -> None:
    config = load_config(config_file)
    tls: dict[str, Any] = {"ssl_certfile": config.tls.certificate, "ssl_keyfile": config.tls.key} if config.tls else {}
    settings = uvicorn.Config(create_app(config), access_log=False, log_level="warning", server_header=False, **tls)
    try:
        settings.load()
        listening = socket.create_server(
            (config.host, config.port), family=socket.AF_INET6 if ":" in config.host else socket.AF_INET
        )
    except OSError as error:
        raise InputError(
            f"The service cannot start: {error.strerror}.", "Check host, port and the files under [tls]."
        ) from None
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    log.addHandler(handler)  # to this logger alone: httpx's would log URLs, which name patients
    log.setLevel(logging.INFO)
    log.info("Serving %s at %s", ", ".join(config.services), config.public_url)
    uvicorn.Server(settings).run([listening])
