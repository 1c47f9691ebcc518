"""Turn notes that are stored as RTF into plain text."""

import re

from striprtf.striprtf import rtf_to_text

RTF_START = "{\\rtf"
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]", re.DOTALL)
# Optional and non-breaking hyphens and non-breaking spaces would hide a word or a phrase from redaction.
PLAIN_CHARACTERS = str.maketrans({"\xad": "", "\u2011": "-", "\xa0": " ", "\0": ""})


def plain_text(text: str) -> str | None:
    """Convert each RTF document in a text, and keep what lies around them, such as an addendum.

    Return None if one cannot be parsed.
    """
    parts, position = [], 0
    while (start := text.find(RTF_START, position)) >= 0:
        end = _document_end(text, start)
        try:
            document = rtf_to_text(text[start:end], errors="replace")  # type: ignore[no-untyped-call]
        except (LookupError, TypeError, ValueError, OverflowError):
            return None
        parts += [text[position:start], document]
        position = end
    plain = "\n".join(filter(None, (part.strip() for part in [*parts, text[position:]])))
    # RTF writes a character such as an emoji as two UTF-16 halves.
    return plain.encode("utf-16", "surrogatepass").decode("utf-16", "replace").translate(PLAIN_CHARACTERS).strip()


def _document_end(text: str, start: int) -> int:
    """Return the position after the brace that closes the one at `start`, or the text's end if none does."""
    depth = 0
    for token in _BRACE_OR_ESCAPE.finditer(text, start):
        depth += (token[0] == "{") - (token[0] == "}")
        if depth == 0:
            return token.end()
    return len(text)
