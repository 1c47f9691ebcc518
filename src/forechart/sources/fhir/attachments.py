"""Extract a note's text from its inline attachments. No URL is followed here."""

import base64
from collections.abc import Sequence
from email.message import Message
from functools import lru_cache

from forechart.reading.html import html_to_text
from forechart.reading.rtf import RTF_START, plain_text
from forechart.sources.fhir.datatypes import Attachment
from forechart.sources.fhir.resources import DiagnosticReport, DocumentReference

UNDECODABLE = (ValueError, LookupError, AssertionError)  # what is raised for text that cannot be decoded

# The preferred first.
_TEXT_CONTENT_TYPES = (
    "text/plain",
    "text/markdown",
    "text/html",
    "application/xhtml+xml",
    "text/rtf",
    "application/rtf",
)


def attachments_of(resource: DocumentReference | DiagnosticReport) -> Sequence[Attachment]:
    if isinstance(resource, DiagnosticReport):
        return resource.presented_form
    return [content.attachment for content in resource.content]


def note_text(resource: DocumentReference | DiagnosticReport) -> str:
    """Return the text of an attachment, or else a report's conclusion, or else an empty string."""
    text = inline_text(attachments_of(resource))
    if not text and isinstance(resource, DiagnosticReport):
        return resource.conclusion.strip()
    return text


def linked_attachments(resource: DocumentReference | DiagnosticReport) -> list[Attachment]:
    """Return the attachments that have a URL, those of the preferred formats first."""
    return sorted((attachment for attachment in attachments_of(resource) if attachment.url), key=_preference)


def is_text(attachment: Attachment) -> bool:
    """Check whether an attachment is in a format that is read. PDF, CDA and images are not."""
    return _preference(attachment) < len(_TEXT_CONTENT_TYPES)


def inline_text(attachments: Sequence[Attachment]) -> str:
    """Decode the inline attachments of the most preferred text type, as the parts of one note. It may be empty."""
    readable = [attachment for attachment in attachments if attachment.data and is_text(attachment)]
    best = min(map(_preference, readable), default=None)
    parts = (_decoded(attachment).strip() for attachment in readable if _preference(attachment) == best)
    return "\n\n".join(dict.fromkeys(parts)).strip()


def _preference(attachment: Attachment) -> int:
    media_type, _ = _parse_content_type(attachment.content_type)
    return _TEXT_CONTENT_TYPES.index(media_type) if media_type in _TEXT_CONTENT_TYPES else len(_TEXT_CONTENT_TYPES)


@lru_cache(maxsize=64)
def _parse_content_type(value: str) -> tuple[str, str | None]:
    """Split a value such as "text/plain; charset=utf-8" into its media type and its charset."""
    header = Message()
    header["content-type"] = value
    return header.get_content_type(), header.get_content_charset()


def _decoded(attachment: Attachment) -> str:
    """Return an attachment's plain text. RTF is known by its content, as it is often labelled as plain text."""
    media_type, charset = _parse_content_type(attachment.content_type)
    data = base64.b64decode("".join(attachment.data.split()), validate=True)
    try:
        text = data.decode(charset or "utf-8").removeprefix("\ufeff")
    except UnicodeError:
        if charset or "rtf" not in media_type:
            raise
        text = data.decode("cp1252")  # RTF's own default
    if "html" in media_type:
        return html_to_text(text)
    return (plain_text(text) or "") if RTF_START in text else text
