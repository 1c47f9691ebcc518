"""Turn notes that are stored as HTML into plain text."""

from html.parser import HTMLParser

from forechart.reading.rtf import PLAIN_CHARACTERS

_BLOCK_TAGS = ("p", "div", "br", "li", "tr", "h1", "h2", "h3", "h4", "h5", "h6")
_CELL_TAGS = ("td", "th")
_OTHER_OPENING_TAGS = (
    "!doctype html",
    "html",
    "head",
    "meta",
    "style",
    "body",
    "table",
    "ul",
    "ol",
    "span",
    "font",
    "b",
    "strong",
    "pre",
)
# Only the start of a note decides, because a parser would take the "<a week" of a plain note for a tag, and drop it.
HTML_START = (
    r"(?i)^[\s\x{feff}]*(<\?xml[^>]*>\s*)?"
    rf"<({'|'.join([*_BLOCK_TAGS, *_OTHER_OPENING_TAGS])})(\s[^<>]*)?/?>"
)


class _TextParser(HTMLParser):
    """A parser that collects the visible text, with a line break around each block and a space before each cell."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self._is_after_block = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in _BLOCK_TAGS:
            self.parts.append("\n")
            self._is_after_block = False
        elif tag in _CELL_TAGS:
            self.parts.append(" ")

    def handle_endtag(self, tag: str) -> None:
        if tag in _BLOCK_TAGS and tag != "br":
            self._is_after_block = True

    def handle_data(self, data: str) -> None:
        in_script_or_style = self.cdata_elem
        if in_script_or_style:
            return
        if self._is_after_block and not data.startswith(("\n", "\r")) and data.strip():
            self.parts.append("\n")
        self._is_after_block = self._is_after_block and not data.strip()
        self.parts.append(data)


def html_to_text(html: str) -> str:
    """Return the visible text of an HTML document or fragment."""
    parser = _TextParser()
    parser.feed(html.removeprefix("\ufeff"))
    parser.close()
    return "".join(parser.parts).translate(PLAIN_CHARACTERS).strip()
