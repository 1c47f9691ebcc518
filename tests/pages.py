"""Open a page in Chromium as its reader would: on a laptop, on a phone and on paper."""

import io
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pypdf
import pytest

LAPTOP = {"width": 1280, "height": 720}
PHONE = {"width": 390, "height": 800}
AXE = Path(sys.prefix) / "node_modules/axe-core/axe.min.js"


def missing(reason):
    """Fail in CI, and skip elsewhere."""
    (pytest.fail if os.environ.get("FORECHART_NEEDS_BROWSER") else pytest.skip)(reason)


@contextmanager
def opened(browser, path):
    """Yield a page at a laptop's size. It must stay silent and offline, and fit a phone at the end."""
    page, complaints = browser.new_page(viewport=LAPTOP), []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on(
        "request",
        lambda request: request.url.startswith(("data:", path.as_uri())) or complaints.append(request.url),
    )
    page.goto(path.as_uri())
    yield page
    resize(page, PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert complaints == []
    page.close()


def resize(page, size):
    """Resize the window, and wait until the page has been drawn again."""
    page.set_viewport_size(size)
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


def accessibility_faults(page):
    """Return the rules of axe-core that the page breaks, each with its first few elements."""
    if not AXE.exists():
        missing("axe-core is not installed; `make test` installs it with npm")
    page.evaluate(AXE.read_text())
    violations = page.evaluate("axe.run({preload: false, resultTypes: ['violations']})")["violations"]
    return {rule["id"]: [node["html"][:120] for node in rule["nodes"][:3]] for rule in violations}


def printed_pages(page):
    """Print to A4 with the browser's default settings, and return each sheet's text."""
    sheets = pypdf.PdfReader(io.BytesIO(page.pdf(format="A4"))).pages
    return [" ".join(sheet.extract_text().split()) for sheet in sheets]
