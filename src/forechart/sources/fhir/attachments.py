"""Extract a note's text from its inline attachments. An attachment's URL is never followed."""

import base64
from collections.abc import Sequence
from email.message import Message
from html.parser import HTMLParser

from forechart.sources.fhir.resources import Attachment, DiagnosticReport, DocumentReference

_BLOCK_TAGS = ("p", "div", "br", "li", "tr", "h1", "h2", "h3", "h4", "h5", "h6")
_TEXT_CONTENT_TYPES = ("text/plain", "text/markdown", "text/html", "application/xhtml+xml")  # the preferred first


class _HtmlTextParser(HTMLParser):
    """A parser that collects the visible text, with a line break before each block and a space before each cell."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in _BLOCK_TAGS:
            self.parts.append("\n")
        elif tag == "td":
            self.parts.append(" ")

    def handle_data(self, data: str) -> None:
        in_script_or_style = self.cdata_elem
        if not in_script_or_style:
            self.parts.append(data)


def attachments_of(resource: DocumentReference | DiagnosticReport) -> Sequence[Attachment]:
    if isinstance(resource, DiagnosticReport):
        return resource.presented_form
    return [content.attachment for content in resource.content]


def note_text(resource: DocumentReference | DiagnosticReport) -> str:
    """Return the text of an attachment, or else a report's conclusion, or else an empty string.

    Raise ValueError or LookupError for text that cannot be decoded.
    """
    text = inline_text(attachments_of(resource))
    if not text and isinstance(resource, DiagnosticReport):
        return resource.conclusion.strip()
    return text


def inline_text(attachments: Sequence[Attachment]) -> str:
    """Decode the inline attachments of the most preferred text type, as the parts of one note. It may be empty."""
    headers = [Message() for _ in attachments]  # each parses a value such as "text/plain; charset=utf-8"
    for header, attachment in zip(headers, attachments, strict=True):
        header["content-type"] = attachment.content_type
    for content_type in _TEXT_CONTENT_TYPES:
        parts = [
            base64.b64decode("".join(attachment.data.split()), validate=True).decode(
                header.get_content_charset("utf-8")
            )
            for header, attachment in zip(headers, attachments, strict=True)
            if attachment.data and header.get_content_type() == content_type
        ]
        if parts:
            texts = (_html_to_text(part) if "html" in content_type else part for part in parts)
            return "\n\n".join(dict.fromkeys(text.strip() for text in texts)).strip()
    return ""


def _html_to_text(html: str) -> str:
    parser = _HtmlTextParser()
    parser.feed(html)
    parser.close()
    return "".join(parser.parts)
