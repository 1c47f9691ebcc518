"""Filling in the HTML templates. Whatever is passed in is escaped, so users' text stays text."""

import base64
import re
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from forechart.results.findings import SYNTHETIC


def asset(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text(encoding="utf-8")


def render(template: str, **context: Any) -> str:
    environment = Environment(
        loader=PackageLoader("forechart.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda text: base64.b64encode(text.encode()).decode()
    environment.filters["figure_cell"] = _figure_cell
    return environment.get_template(template).render(
        style=Markup(asset("style.css")), synthetic_notice=SYNTHETIC, **context
    )


def _figure_cell(cell: str) -> Markup:
    """An interval goes under its value, in smaller type."""
    if found := re.fullmatch(r"(\S+) \((\S+ to \S+)\)", cell):
        return Markup("{} <small>{}</small>").format(*found.groups())
    return Markup(
        '<span class="absent">{}</span>'
        if re.match(r"[a-z]", cell) and not cell.startswith(("about", "all but"))
        else "{}"
    ).format(cell)
