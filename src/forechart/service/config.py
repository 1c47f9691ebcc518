"""The service's settings file."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_validator

from forechart.service.fhir_settings import FhirSettings
from forechart.study.data import Zone
from forechart.study.section import Duration, Name, OneOrMore, Section, StudyPath, read_toml, validated

Hook = Literal["patient-view", "encounter-start"]

BYTES_PER_MEGABYTE = 2**20


def _is_loopback(host: str | None) -> bool:
    """Return whether a host name or address means this machine."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _safe_url(url: str) -> str:
    """Accept an https URL, or an http one on this machine, that has no query or user name. Drop any final slash."""
    parts = urlsplit(url)
    is_plain = parts.hostname and not parts.query and not parts.username
    is_local_http = parts.scheme == "http" and _is_loopback(parts.hostname)
    is_private = parts.scheme == "https" or is_local_http
    if not (is_plain and is_private):
        raise ValueError("give a plain https:// address. http:// is allowed for this machine alone.")
    return url.rstrip("/")


def _as_origin(url: str) -> str:
    """Return a site's address as a browser writes it in the Origin header."""
    parts = urlsplit(url.lower())
    if parts.path or parts.fragment or "*" in url:
        raise ValueError("give each origin in full and with no path, such as https://ehr.example.org.")
    default_port = ":443" if parts.scheme == "https" else ":80"
    return f"{parts.scheme}://{parts.netloc.removesuffix(default_port)}"


def _practitioner(user: str) -> str:
    if not re.search(r"(^|/)Practitioner(Role)?/[A-Za-z0-9.-]{1,256}\Z", user):
        raise ValueError('write each user as the EHR sends it, such as "Practitioner/123" or "PractitionerRole/123".')
    return user


SafeUrl = Annotated[str, AfterValidator(_safe_url)]
Origin = Annotated[SafeUrl, AfterValidator(_as_origin)]
Clinician = Annotated[str, AfterValidator(_practitioner)]


class Client(Section):
    """A trusted EHR: the issuer of its tokens, its public keys, and the FHIR servers that it may name."""

    issuer: str = Field(description="The `iss` claim of the client's tokens. Each client needs an issuer of its own.")
    tenant: str | None = Field(
        None,
        min_length=1,
        description="The value that a token's `tenant` claim must have. Set it where several hospitals share the "
        "issuer.",
    )
    keys: StudyPath = Field(
        description="A JWK Set file with the client's public keys. To rotate a key, change the file and restart the "
        "service."
    )
    key_urls: tuple[str, ...] = Field(
        (),
        description="The URLs that a token may name in its `jku` header. They are only compared, and keys are never "
        "fetched from them.",
    )
    fhir_servers: Annotated[tuple[SafeUrl, ...], OneOrMore] = Field(
        (), description="The base URLs of the FHIR servers from which the service may fetch a chart for this client."
    )


class Link(Section):
    """A link that is shown on each card."""

    label: str = Field(description="The text of the link.")
    url: Annotated[str, Field(pattern=r"^https?://\S+$")] = Field(description="The address that the link opens.")


class Service(Section):
    """The settings of one served model."""

    model: StudyPath = Field(description='The model\'s folder, such as `"runs/first/models/trees"`.')
    encoder: StudyPath | None = Field(
        None, description="The folder of the model's text encoder, if the model's own folder has no copy of it."
    )
    rename: StudyPath | None = Field(
        None,
        description="A file that maps the EHR's codes, units and note types to the names that the model was trained "
        "on. It may be a table, or a TOML file with a `[data.rename]` section.",
    )
    title: str | None = Field(
        None,
        description="The name under which the service is listed, and the source that its cards show. By default, the "
        "service is listed under its id, and its cards name forechart.",
    )
    hooks: Annotated[tuple[Hook, ...], OneOrMore] = Field(
        ("patient-view", "encounter-start"), min_length=1, description="The hooks that the service answers."
    )
    silent: bool | None = Field(
        None,
        description="Whether the service only records its scores, and shows no cards. By default, a screening service "
        "is silent and a forecast is not.",
    )
    clinicians: tuple[Clinician, ...] | None = Field(
        None,
        description="The users who may see cards, as `userId` values exactly as the EHR sends them, such as "
        '`"Practitioner/123"`. A screening service requires this list. By default, a forecast is shown to any '
        "practitioner.",
    )
    opt_outs: StudyPath | None = Field(None, description="A file that lists the patients who get no card.")

    codes: int = Field(5, ge=1, le=20, description="How many of the likeliest labels a forecast's card lists.")

    repeat_after: Duration = Field(
        "30d", description="How long a patient gets no new screening card after the previous one has gone."
    )
    summary: str = Field(
        "Consider a private conversation about health and well-being",
        max_length=110,
        description="The headline of the screening card, in at most 110 characters. Every patient's card has the same "
        "words.",
    )
    detail: str = Field(
        "See the patient alone, and explain the limits of confidentiality. Offer the information and support "
        "that you would offer everyone. This prompt is not a finding: do not copy it into the record.",
        description="The body of the screening card.",
    )
    resources: tuple[Link, ...] = Field(
        (),
        description="The links that each card shows, as in "
        '`[{ label = "Referral pathway", url = "https://example.org" }]`.',
    )


class Limits(Section):
    """The most that one call may take in size, FHIR pages and time, and the most calls at once."""

    request_megabytes: PositiveFloat = Field(
        20, description="The largest request body that the service accepts, in megabytes."
    )
    chart_megabytes: PositiveFloat = Field(
        50, description="The most data that one call may fetch from the FHIR server, in megabytes."
    )
    pages: PositiveInt = Field(
        200, description="The most pages of search results that one call may fetch from the FHIR server."
    )
    seconds: PositiveFloat = Field(
        10, description="The most time that one call may take, from its arrival to its answer."
    )
    calls: PositiveInt = Field(
        32, description="The most calls that may be under way at once. A further call is answered with the status 503."
    )


class Tls(Section):
    """The files with which the service itself serves https."""

    certificate: StudyPath = Field(description="The PEM file with the service's certificate chain.")
    key: StudyPath = Field(description="The PEM file with the certificate's private key.")


class Config(Section):
    """The whole settings file."""

    host: str = Field(
        "127.0.0.1",
        description="The address on which the service listens. Any address other than the machine's own loopback "
        "requires an https `base_url`, and either `tls` or `behind_tls_proxy`.",
    )
    port: int = Field(8080, ge=1, le=65535, description="The port on which the service listens.")
    base_url: SafeUrl | None = Field(
        None,
        description="The address that clients call, with which each token's audience must start. By default, it is "
        "made from `host` and `port`.",
    )
    tls: Tls | None = Field(
        None,
        description="The files with which the service itself serves https. Leave this section out behind a proxy on "
        "the same machine that ends TLS.",
    )
    behind_tls_proxy: bool = Field(
        False,
        description="Whether the service may serve plain HTTP on a `host` other than the loopback. Set it only in a "
        "container whose port can be reached by nothing but a proxy that ends TLS.",
    )
    origins: Annotated[tuple[Origin, ...], OneOrMore] = Field(
        (),
        description='The sites of the clients that run in a browser, such as `"https://ehr.example.org"`. Only these '
        "sites pass the CORS check.",
    )
    timezone: Zone = Field(description='The hospital\'s time zone, such as `"America/New_York"`.')
    audit: StudyPath = Field(
        Path("audit.sqlite"),
        validate_default=True,
        description="The SQLite file in which calls and feedback are recorded.",
    )
    clients: Annotated[tuple[Client, ...], OneOrMore] = Field(
        (), description="The EHRs that the service trusts, each in a `[[clients]]` section. At least one is required."
    )
    services: dict[Name, Service] = Field(
        min_length=1,
        description="The models to serve, each in a `[services.ID]` section. The id becomes the last part of the "
        "service's URL.",
    )
    limits: Limits = Field(Limits(), description="The limits on the size and the duration of calls.")
    fhir: FhirSettings = Field(FhirSettings(), description="How the EHR's FHIR server is searched.")

    @model_validator(mode="after")
    def _refuse_unsafe_settings(self) -> Self:
        """Require trusted clients with distinct issuers, and https to listen beyond this machine."""
        if not self.clients:
            raise ValueError("no client is trusted. Add a [[clients]] section with its issuer and public keys.")
        if len({client.issuer for client in self.clients}) < len(self.clients):
            raise ValueError("two clients have the same issuer.")
        if not _is_loopback(self.host) and not (self.base_url or "").startswith("https://"):
            raise ValueError("to listen beyond this machine, set base_url to the https:// address that clients call.")
        if not _is_loopback(self.host) and not self.tls and not self.behind_tls_proxy:
            raise ValueError(
                "this `host` would take tokens and charts from the network in plain HTTP. Set `tls`, or keep the "
                "default `host` behind a proxy on this machine. In a container that only a TLS proxy can reach, set "
                "behind_tls_proxy = true."
            )
        return self

    @property
    def public_url(self) -> str:
        """The address that clients call, with which a token's audience must start."""
        if self.base_url:
            return self.base_url
        scheme = "https" if self.tls else "http"
        host = f"[{self.host}]" if self.is_ipv6 else self.host
        return f"{scheme}://{host}:{self.port}"

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host


def load_config(path: Path) -> Config:
    """Read and validate a settings file. Paths in it start at its folder."""
    return validated(Config, read_toml(path), folder=path.parent, source=str(path))
