"""Print tables as plain text."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import TextIO

import polars as pl
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from forechart.report.notebook import cell_text

_PIPED_WIDTH = 200  # characters; rich's default of 80 would wrap the cells


def print_table(
    title: str,
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    text_columns: int = 1,
    file: TextIO | None = None,
) -> None:
    """Print a titled table, with the first `text_columns` aligned left and the rest right."""
    columns = [
        Column(Text(name), justify="left" if index < text_columns else "right", overflow="fold")
        for index, name in enumerate(header)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*(Text(cell_text(value)) for value in row))
    print(f"\n{title}", file=file)
    console = Console(file=file, force_jupyter=False)  # in a notebook, rich would display the table and not write it
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    console.print(table)


def print_frame(title: str, frame: pl.DataFrame, file: TextIO | None = None) -> None:
    """Print a data frame, unless it is empty."""
    if frame.height:
        text_columns = len(list(takewhile(lambda dtype: dtype == pl.String, frame.dtypes)))
        print_table(title, [name.replace("_", " ") for name in frame.columns], frame.iter_rows(), text_columns, file)


def print_findings(
    tables: Mapping[str, pl.DataFrame],
    captions: Mapping[str, str],
    assumptions: list[str],
    warnings: list[str],
    file: TextIO | None = None,
) -> None:
    """Print the findings of `check`: its tables with their captions, and then its assumptions and warnings."""
    for heading, table in tables.items():
        print_frame(heading, table, file)
        if caption := captions.get(heading):
            print(caption, file=file)
    for heading, items in (("Assumptions", assumptions), ("Warnings", warnings)):
        if items:
            print(f"\n{heading}", *(f"- {item}" for item in items), sep="\n", file=file)
