"""What the commands print."""

import csv
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import groupby

import polars as pl
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from forechart.pipeline.check import Check
from forechart.pipeline.folder import read_manifest
from forechart.pipeline.run import Run
from forechart.report.blocks import metric_name, with_interval
from forechart.results.findings import SYNTHETIC


def _cell(value: object) -> Text:
    if isinstance(value, datetime):
        return Text(f"{value:%Y-%m-%d}")
    return Text("" if value is None else f"{value:,}" if isinstance(value, int) else str(value))


def _print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    columns = [
        Column(Text(name), justify="left" if at < text_columns else "right", overflow="fold")
        for at, name in enumerate(header)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*map(_cell, row))
    print(f"\n{title}")
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)


def _print_frame(title: str, frame: pl.DataFrame, text_columns: int = 1) -> None:
    if frame.height:
        _print_table(title, [name.replace("_", " ") for name in frame.columns], frame.iter_rows(), text_columns)


def print_check(check: Check) -> None:
    _print_frame("Rows", check.tables)
    _print_frame("Dropped or changed", check.details, 2)
    print("\nAssumptions")
    for assumption in check.assumptions:
        print(f"- {assumption}")
    _print_frame("Redaction and code mapping", check.preparation, 2)
    _print_frame("Cohort flow", check.flow, 3)
    _print_frame("Splits", check.sizes)


def print_run(run: Run) -> None:
    metrics = run.metrics.filter(
        pl.col("subgroup") == "all",
        pl.col("metric").is_in(["auroc", "micro_auroc"]),
        pl.col("split") != "tuning",
    )
    if metrics.height:
        columns = metrics.select("split", "cutoff").unique(maintain_order=True).rows()
        shown = {
            (row["model"], row["split"], row["cutoff"]): with_interval(row).replace(" (", "\n(")
            for row in metrics.iter_rows(named=True)
        }
        _print_table(
            f"{metric_name(metrics['metric'][0])}, with 95% intervals",
            ["model", *(split if cutoff == "all" else f"{split}\n{cutoff}" for split, cutoff in columns)],
            (
                [model, *(shown.get((model, *column)) for column in columns)]
                for model in metrics["model"].unique(maintain_order=True)
            ),
        )
    for name, title in (
        ("table_1", "Table 1. Held-out performance (%)"),
        ("table_2", "Table 2. Micro-F1 in the tuning split (%)"),
    ):
        if (path := run.path / "tables" / f"{name}.csv").is_file():
            header, *rows = csv.reader(path.read_text(encoding="utf-8").splitlines())
            if name == "table_1":  # three figures a cutoff share one cell, to fit a terminal
                header = [
                    "Model",
                    *(f"{group}\nF1  AUC  P@5" for group, _ in groupby(cell.rpartition(" ")[0] for cell in header[1:])),
                ]
                rows = [[row[0], *(" ".join(row[at : at + 3]) for at in range(1, len(row), 3))] for row in rows]
            _print_table(title, header, rows)
    print()
    for warning in run.warnings:
        print(f"Note: {warning}")
    if (read_manifest(run.path) or {}).get("synthetic"):
        print(SYNTHETIC)
    print(f"Report: {run.report}")


def print_audit(services: pl.DataFrame, results: pl.DataFrame) -> None:
    _print_frame("Services", services.with_columns(pl.selectors.float().round(3)))
    _print_frame("Results", results, 4)
    print(
        "\nDrift is the population stability index against tuning, from 100 scored calls. Over 0.25 is a large shift."
    )
