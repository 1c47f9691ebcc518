"""Write the report: one offline page, with its figures as SVG and its tables as CSV and LaTeX."""

from pathlib import Path

from markupsafe import Markup

from forechart.report.blocks import Block, Figure, Table
from forechart.report.cells import numeric_rows
from forechart.report.data_quality import data_quality_section
from forechart.report.drawing import Plotter
from forechart.report.latex import to_latex
from forechart.report.model_card import model_card_section
from forechart.report.one_label import one_label_sections
from forechart.report.participants import participants_section
from forechart.report.recalibration import recalibration_section
from forechart.report.rendering import asset, render, script_hash
from forechart.report.several_labels import several_label_sections
from forechart.report.spreadsheet import escape_formulas
from forechart.report.summary import build_summary
from forechart.results.findings import SYNTHETIC
from forechart.results.shareable import ShareableFindings
from forechart.storage import atomic_write, write_text

MAX_ROWS_ON_PAGE = 300  # per table; its CSV file has them all
_MAX_LEAKS_ON_PAGE = 20


def write_report(findings: ShareableFindings, folder: Path) -> None:
    """Write `report.html`, `figures/` and `tables/` into a run's folder."""
    sections = []
    if findings.before:
        sections.append(recalibration_section(findings, findings.before, Plotter(findings)))
    if findings.results.metrics.height:
        result_sections = several_label_sections if len(findings.labels) > 1 else one_label_sections
        sections += result_sections(findings, Plotter(findings))
    sections += [participants_section(findings), data_quality_section(findings), model_card_section(findings)]

    summary, blocks = build_summary(findings), [block for section in sections for block in section.blocks]
    write_figures_and_tables([*summary.tables, *blocks], folder, findings.synthetic)
    script = asset("sorting.js") if any(isinstance(block, Table) and block.sortable for block in blocks) else ""
    page = render(
        "report.html",
        findings=findings,
        summary=summary,
        max_leaks=_MAX_LEAKS_ON_PAGE,
        sections=sections,
        limit=findings.limit,
        max_rows=MAX_ROWS_ON_PAGE,
        script=Markup(script),
        script_hash=script and script_hash(script),
    )
    write_text(folder / "report.html", page)


def write_figures_and_tables(blocks: list[Block], folder: Path, synthetic: bool) -> None:
    """Write each table as CSV and LaTeX, and each panel as SVG with a CSV file of its numbers."""
    with atomic_write(folder / "figures") as figures, atomic_write(folder / "tables") as tables:
        figures.mkdir()
        tables.mkdir()
        if synthetic:
            (tables / "SYNTHETIC.txt").write_text(SYNTHETIC + "\n", encoding="utf-8")
        for block in blocks:
            if isinstance(block, Table):
                # The header is written as a row, since its names may repeat and must be escaped too.
                escape_formulas(numeric_rows(block)).write_csv(tables / f"{block.name}.csv", include_header=False)
                latex = to_latex(block, SYNTHETIC if synthetic else "")
                (tables / f"{block.name}.tex").write_text(latex, encoding="utf-8")
            elif isinstance(block, Figure):
                for panel in block.panels:
                    (figures / f"{panel.name}.svg").write_text(panel.svg, encoding="utf-8")
                    escape_formulas(panel.numbers).write_csv(tables / f"figure_{panel.name}.csv")
