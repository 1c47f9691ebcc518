"""How a run and a check display in a notebook."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

import polars as pl

from forechart.report.blocks import metric_name, with_interval
from forechart.report.rendering import render


def headline_table(metrics: pl.DataFrame) -> tuple[str, pl.DataFrame]:
    """Return a title, and each model's AUROC with its interval for each split and cutoff that was not tuned on."""
    rows = metrics.filter(
        pl.col("subgroup") == "all", pl.col("metric").is_in(["auroc", "micro_auroc"]), pl.col("split") != "tuning"
    )
    if rows.is_empty():
        return "", pl.DataFrame()
    cells = rows.select(
        "model",
        column=pl.when(pl.col("cutoff") == "all").then("split").otherwise(pl.col("split") + ", " + pl.col("cutoff")),
        cell=pl.Series([with_interval(row) for row in rows.iter_rows(named=True)]),
    )
    return f"{metric_name(rows['metric'][0])}, with 95% intervals", cells.pivot("column", index="model", values="cell")


def cell_text(value: object) -> str:
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d}"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.3f}"
    return "" if value is None else str(value)


def _answers(summary: Path) -> list[str]:
    """Read the questions and answers that open the report. A run of format 1 has none."""
    rows = pl.read_csv(summary, infer_schema=False, glob=False).rows() if summary.is_file() else []
    return [f"{question} {answer}" for question, answer in rows]


def run_as_html(report: Path, metrics: pl.DataFrame, warnings: list[str], figures: list[str], synthetic: bool) -> str:
    title, table = headline_table(metrics)
    return render(
        "notebook.html",
        heading=f"Run in {report.parent}",
        notices=[],
        synthetic=synthetic,
        tables={title: table} if table.height else {},
        captions={},
        lists={"Before you rely on this": warnings, "In brief": _answers(report.parent / "tables" / "summary.csv")},
        footer=[f"Report: {report}", f"Figures, for run.figure(name): {', '.join(figures) or 'none'}"],
        cell_text=cell_text,
    )


def check_as_html(
    tables: Mapping[str, pl.DataFrame],
    captions: Mapping[str, str],
    assumptions: list[str],
    warnings: list[str],
    problem: Exception | None,
) -> str:
    return render(
        "notebook.html",
        heading="What the study reads",
        notices=[f"A run would stop: {problem}", *warnings] if problem else warnings,
        synthetic=False,
        tables=tables,
        captions=captions,
        lists={"Assumptions": [assumption.replace("`", "") for assumption in assumptions]},
        footer=["These counts and dates are exact, so do not share them."],
        cell_text=cell_text,
    )
