"""The service's settings file."""

import ipaddress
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


SafeUrl = Annotated[str, AfterValidator(_safe_url)]
Origin = Annotated[SafeUrl, AfterValidator(_as_origin)]
Clinician = Annotated[str, Field(pattern=r"(^|/)Practitioner(Role)?/[A-Za-z0-9.-]{1,256}$")]


class Client(Section):
    """A trusted EHR: the issuer of its tokens, its public keys, and the FHIR servers that it may name."""

    issuer: str
    tenant: str | None = Field(None, min_length=1)  # where several hospitals share the issuer
    keys: StudyPath
    key_urls: tuple[str, ...] = ()
    fhir_servers: Annotated[tuple[SafeUrl, ...], OneOrMore] = ()


class Link(Section):
    """A link that is shown on each card."""

    label: str
    url: Annotated[str, Field(pattern=r"^https?://\S+$")]


class Service(Section):
    """The settings of one served model."""

    model: StudyPath
    encoder: StudyPath | None = None
    rename: StudyPath | None = None  # a file with a [data.rename] section
    title: str | None = None
    hooks: Annotated[tuple[Hook, ...], OneOrMore] = Field(("patient-view", "encounter-start"), min_length=1)
    silent: bool | None = None  # by default, a screening service is silent and a forecast is not
    clinicians: tuple[Clinician, ...] | None = None
    opt_outs: StudyPath | None = None

    # For forecasts: how many of the likeliest labels a card lists.
    codes: int = Field(5, ge=1, le=20)

    # For screening: how long a repeated prompt is suppressed, and the prompt's words.
    repeat_after: Duration = "30d"
    summary: str = Field("Consider a private conversation about health and well-being", max_length=110)
    detail: str = (
        "See the patient alone, and explain the limits of confidentiality. Offer the information and support "
        "that you would offer everyone. This prompt is not a finding: do not copy it into the record."
    )
    resources: tuple[Link, ...] = ()


class Limits(Section):
    """The most that one call may take in size, FHIR pages and time, and the most calls at once."""

    request_megabytes: PositiveFloat = 20
    chart_megabytes: PositiveFloat = 50
    pages: PositiveInt = 200
    seconds: PositiveFloat = 10
    calls: PositiveInt = 32


class Tls(Section):
    """The files with which the service itself serves https."""

    certificate: StudyPath
    key: StudyPath


class Config(Section):
    """The whole settings file."""

    host: str = "127.0.0.1"
    port: int = Field(8080, ge=1, le=65535)
    base_url: SafeUrl | None = None
    tls: Tls | None = None
    origins: Annotated[tuple[Origin, ...], OneOrMore] = ()  # of the clients that run in a browser
    timezone: Zone
    audit: StudyPath = Field(Path("audit.sqlite"), validate_default=True)
    clients: Annotated[tuple[Client, ...], OneOrMore] = ()
    services: dict[Name, Service] = Field(min_length=1)
    limits: Limits = Limits()
    fhir: FhirSettings = FhirSettings()

    @model_validator(mode="after")
    def _refuse_unsafe_settings(self) -> Self:
        """Require trusted clients with distinct issuers, and https to listen beyond this machine."""
        if not self.clients:
            raise ValueError("no client is trusted. Add a [[clients]] section with its issuer and public keys.")
        if len({client.issuer for client in self.clients}) < len(self.clients):
            raise ValueError("two clients have the same issuer.")
        if not _is_loopback(self.host) and not (self.base_url or "").startswith("https://"):
            raise ValueError("to listen beyond this machine, set base_url to the https:// address that clients call.")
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
