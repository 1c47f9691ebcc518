"""Writing the report: one offline page, its figures as SVG and its tables as CSV."""

from pathlib import Path

import polars as pl

from forechart.report.blocks import Figure, Section, Table
from forechart.report.drawing import Drawing
from forechart.report.model_card import model_card
from forechart.report.one_label import one_label_sections
from forechart.report.participants import data_quality, participants
from forechart.report.rendering import render
from forechart.report.several_labels import several_label_sections
from forechart.report.spreadsheet import inert
from forechart.report.summary import summary
from forechart.results.findings import SYNTHETIC, Findings
from forechart.results.suppression import Suppression
from forechart.storage import replacing, write_text

_ROWS_ON_THE_PAGE = 300


def write_report(findings: Findings, folder: Path) -> None:
    suppression = Suppression(findings.study.report.suppress_up_to)
    results = several_label_sections if len(findings.labels) > 1 else one_label_sections
    sections = [
        participants(findings, suppression),
        *(results(findings, suppression, Drawing(findings)) if findings.results.metrics.height else ()),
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
