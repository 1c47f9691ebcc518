"""Fill in the HTML templates. Whatever is passed in is escaped, so users' text stays text."""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from forechart.results.findings import SYNTHETIC

_VALUE_WITH_INTERVAL = re.compile(r"(.+) \((\S+ to \S+)\)")  # such as "0.81 (0.78 to 0.84)"
_STARTS_WITH_WORD = re.compile(r"[a-z]")  # such as "withheld"
_INEXACT_COUNT_PREFIXES = ("about", "between")


def asset(name: str) -> str:
    """Read a style sheet or script from the folder of templates."""
    return (files(__package__) / "templates" / name).read_text(encoding="utf-8")


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("forechart.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda text: base64.b64encode(text.encode()).decode()
    environment.filters["number_cell"] = _number_cell
    return environment


def render(template: str, **context: Any) -> str:
    """Render a template with the given variables, the common style sheet and the notice for synthetic data."""
    return (
        _environment()
        .get_template(template)
        .render(style=Markup(asset("style.css")), synthetic_notice=SYNTHETIC, **context)
    )


def script_hash(script: str) -> str:
    """Return the source by which a content security policy lets this one script run."""
    return f"sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}"


def _number_cell(cell: str) -> Markup:
    """Mark up a cell of a numeric column. An interval goes under its value, and a missing value's reason is muted."""
    if match := _VALUE_WITH_INTERVAL.fullmatch(cell):
        value, interval = match.groups()
        return Markup("{} <small>{}</small>").format(value, interval)
    if _STARTS_WITH_WORD.match(cell) and not cell.startswith(_INEXACT_COUNT_PREFIXES):
        return Markup('<span class="absent">{}</span>').format(cell)
    if cell.startswith("between"):
        return Markup('<span class="range">{}</span>').format(cell)
    return Markup.escape(cell)
