"""What the commands print."""

import csv
from collections.abc import Iterable, Sequence
from itertools import groupby, takewhile

import polars as pl
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from forechart.pipeline.check import Check
from forechart.pipeline.finished import Run
from forechart.report.notebook import cell_text, headline_table
from forechart.results.findings import SYNTHETIC


def _print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    columns = [
        Column(Text(name), justify="left" if at < text_columns else "right", overflow="fold")
        for at, name in enumerate(header)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*(Text(cell_text(value)) for value in row))
    print(f"\n{title}")
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)


def _print_frame(title: str, frame: pl.DataFrame) -> None:
    if frame.height:
        text_columns = len(list(takewhile(lambda dtype: dtype == pl.String, frame.dtypes)))
        _print_table(title, [name.replace("_", " ") for name in frame.columns], frame.iter_rows(), text_columns)


def print_check(check: Check) -> None:
    for heading, table in check.sections().items():
        _print_frame(heading, table)
    print("\nAssumptions")
    for assumption in check.assumptions:
        print(f"- {assumption}")


def print_run(run: Run) -> None:
    title, headlines = headline_table(run.metrics)
    if headlines.height:  # each interval goes under its value, to fit a terminal
        stacked = headlines.with_columns(pl.exclude("model").str.replace(" (", "\n(", literal=True))
        _print_table(title, [name.replace(", ", "\n") for name in stacked.columns], stacked.iter_rows())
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
    if run.is_synthetic:
        print(SYNTHETIC)
    print(f"Report: {run.report}")


def print_audit(services: pl.DataFrame, results: pl.DataFrame) -> None:
    _print_frame("Services", services.with_columns(pl.selectors.float().round(3)))
    _print_frame("Results", results)
    print(
        "\nDrift is the population stability index against tuning, from 100 scored calls. Over 0.25 is a large shift."
    )
