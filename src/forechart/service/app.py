"""Assemble the FastAPI application, and serve it."""

import gc
import logging
import socket
import ssl
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse
from pydantic import BaseModel

from forechart.errors import InputError
from forechart.pipeline.folder import VERSION
from forechart.report.rendering import render
from forechart.service.config import Config, Tls, load_config
from forechart.service.endpoints import Endpoints, log
from forechart.service.protocol import Call, Feedback

_GIL_SWITCH_SECONDS = 0.0005
# Young objects are collected in short pauses. A full collection walks the JSON of every waiting chart, so it is rare.
_GC_THRESHOLDS = (5000, 4, 500)


def create_app(config: Config) -> FastAPI:
    """Load the models, open the audit store, and return the application with all its routes."""
    endpoints = Endpoints(config)

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        async with endpoints.http:
            yield
        endpoints.close()

    # FastAPI's own pages load their scripts from the internet.
    app = FastAPI(title="forechart", version=VERSION, docs_url=None, redoc_url=None, lifespan=lifespan)
    if config.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["Authorization", "Content-Type"],
            expose_headers=["Retry-After"],
        )
    app.get("/cds-services")(endpoints.discovery)
    app.post("/cds-services/{service}", openapi_extra=_openapi_request_body(Call))(endpoints.call)
    app.post("/cds-services/{service}/feedback", openapi_extra=_openapi_request_body(Feedback))(endpoints.feedback)

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers once the models are loaded. It needs no token."""
        return {"status": "ok"}

    @app.get("/docs", include_in_schema=False)
    def docs() -> HTMLResponse:
        return HTMLResponse(render("openapi.html", api=app.openapi()))

    _add_openapi_schemas(app, Call, Feedback)
    return app


def _openapi_request_body(body_type: type[BaseModel]) -> dict[str, Any]:
    """Describe a route's body for OpenAPI. FastAPI cannot, since bodies are read only after the caller is known."""
    schema = {"$ref": f"#/components/schemas/{body_type.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _add_openapi_schemas(app: FastAPI, *body_types: type[BaseModel]) -> None:
    """Add the schemas of the bodies, and of the objects inside them, to the OpenAPI document."""
    schemas = app.openapi().setdefault("components", {}).setdefault("schemas", {})
    for body_type in body_types:
        schema = body_type.model_json_schema(ref_template="#/components/schemas/{model}")
        schemas.update(schema.pop("$defs"))
        schemas[body_type.__name__] = schema


def serve(config_file: Path) -> None:
    """Serve the models that a settings file names, until the process is stopped."""
    config = load_config(config_file)
    if config.tls:
        check_tls_files(config.tls)
    tls: dict[str, Any] = {"ssl_certfile": config.tls.certificate, "ssl_keyfile": config.tls.key} if config.tls else {}
    settings = uvicorn.Config(create_app(config), access_log=False, log_level="warning", server_header=False, **tls)
    address_family = socket.AF_INET6 if config.is_ipv6 else socket.AF_INET
    settings.load()
    try:
        listener = socket.create_server((config.host, config.port), family=address_family)
        # asyncio leaves this off for such a socket, and a body would then wait 40 ms for its headers' acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    except OSError as error:
        raise InputError(f"The service cannot start: {error.strerror}.", "Check `host` and `port`.") from None
    _tune_for_latency()
    _log_to_stderr()
    log.info("Serving %s at %s", ", ".join(config.services), config.public_url)
    uvicorn.Server(settings).run([listener])


def check_tls_files(tls: Tls) -> None:
    """Refuse a certificate or a key that cannot be served, and name the file that is at fault."""
    for path, marker, what in (
        (tls.certificate, b"CERTIFICATE-----", "certificate"),
        (tls.key, b"PRIVATE KEY-----", "private key"),
    ):
        try:
            content = path.read_bytes()
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.", "Check the paths under [tls].") from None
        if marker not in content:
            raise InputError(
                f"{path} holds no {what} in PEM form.", "Check the paths under [tls], or convert the file to PEM."
            )

    def refuse_passphrase() -> str:  # OpenSSL would otherwise wait for one at the terminal
        raise InputError(
            f"{tls.key} is protected by a passphrase.",
            "Write a copy without one, with `openssl pkey -in OLD -out NEW`, that only the service's user can read.",
        )

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(tls.certificate, tls.key, refuse_passphrase)
    except ssl.SSLError as error:
        raise InputError(
            f"{tls.certificate} and {tls.key} are not a usable pair ({error.reason or 'a file is damaged'}).",
            "Give the key for which the certificate was issued, and put that certificate first in its chain.",
        ) from None


def _tune_for_latency() -> None:
    """Keep the scoring and encoding threads from stalling the one that answers."""
    gc.freeze()  # a full collection would otherwise walk every object of the libraries and the models
    gc.set_threshold(*_GC_THRESHOLDS)
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)  # a request waits for the GIL some dozens of times
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(max(1, torch.get_num_threads() - 1))  # encoding leaves a core for scoring


def _log_to_stderr() -> None:
    """Print the service's own log, and no other: that of httpx would hold URLs, which name patients."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
