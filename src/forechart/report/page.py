"""Writing the report: one offline page, its figures as SVG and its tables as CSV."""

import base64
import re
from importlib.resources import files
from pathlib import Path
from typing import Any

import polars as pl
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from forechart.report.blocks import Figure, Section, Table
from forechart.report.model_card import model_card
from forechart.report.participants import data_quality, participants
from forechart.report.spreadsheet import inert
from forechart.results.findings import SYNTHETIC, Findings
from forechart.results.suppression import Suppression
from forechart.storage import replacing, write_text

_ROWS_ON_THE_PAGE = 300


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


def write_report(findings: Findings, folder: Path) -> None:
    # These import matplotlib, which the patient page does not need.
    from forechart.report.drawing import Drawing
    from forechart.report.one_label import screening
    from forechart.report.several_labels import forecasting
    from forechart.report.summary import summary

    suppression = Suppression(findings.study.report.suppress_up_to)
    results = forecasting if len(findings.labels) > 1 else screening
    sections = [
        participants(findings, suppression),
        *(results(findings, suppression, Drawing(findings)) if findings.tables["metrics"].height else ()),
        data_quality(findings, suppression),
        model_card(findings),
    ]
    _write_files(sections, folder, findings.synthetic)
    page = render(
        "report.html",
        findings=findings,
        summary=summary(findings, suppression),
        sections=sections,
        limit=suppression.limit,
        most_rows=_ROWS_ON_THE_PAGE,
    )
    write_text(folder / "report.html", page)


def _write_files(sections: list[Section], folder: Path, synthetic: bool) -> None:
    def write_csv(name: str, table: pl.DataFrame) -> None:
        inert(table).write_csv(tables / f"{name}.csv", include_header=False)

    with replacing(folder / "figures") as figures, replacing(folder / "tables") as tables:
        figures.mkdir()
        tables.mkdir()
        if synthetic:
            (tables / "SYNTHETIC.txt").write_text(SYNTHETIC + "\n", encoding="utf-8")
        for block in (block for section in sections for block in section.blocks):
            if isinstance(block, Table):
                above = [name for name, span in block.groups for _ in range(span)] or [""] * len(block.header)
                header = [f"{group} {name}".strip() for group, name in zip(above, block.header, strict=True)]
                write_csv(block.name, pl.DataFrame([header, *block.rows], orient="row"))
            elif isinstance(block, Figure):
                for panel in block.panels:
                    (figures / f"{panel.name}.svg").write_text(panel.svg, encoding="utf-8")
                    inert(panel.numbers).write_csv(tables / f"figure_{panel.name}.csv")
