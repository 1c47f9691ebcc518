"""Find the notes of a table that are stored as RTF or HTML, and read them as plain text."""

from collections.abc import Callable

import polars as pl

from forechart.reading.html import HTML_START, html_to_text
from forechart.reading.rtf import RTF_START, plain_text
from forechart.timeline import TableAccount


def plain_notes(texts: pl.Series, account: TableAccount) -> pl.Series:
    """Return notes as plain text, with uniform line breaks."""
    texts = _converted(texts, texts.str.contains(RTF_START, literal=True), "RTF", plain_text, account)
    texts = _converted(texts, texts.str.contains(HTML_START), "HTML", _parsed_html, account)
    return texts.str.replace_all(r"\r\n?", "\n")


def _converted(
    texts: pl.Series, is_marked_up: pl.Series, markup: str, convert: Callable[[str], str | None], account: TableAccount
) -> pl.Series:
    """Convert and count the texts that are marked up. One that has no words, or cannot be parsed, becomes null."""
    positions = is_marked_up.arg_true()
    if positions.is_empty():
        return texts
    converted = [convert(text) for text in texts.gather(positions)]
    damaged = converted.count(None)
    account.remark(f"notes are {markup}: read as plain text", len(converted) - damaged)
    account.warn(f"notes are {markup} that cannot be parsed, and have no text", damaged, "Export them as plain text.")
    return texts.clone().scatter(positions, pl.Series([text or None for text in converted], dtype=pl.String))


def _parsed_html(html: str) -> str | None:
    try:
        return html_to_text(html)
    except (AssertionError, ValueError):  # the parser's message would quote the note
        return None
