"""Take a table's formatted cells apart into numbers, so that its CSV file can hold nothing that the page hides."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from forechart.report.blocks import MINUS_SIGN, Table

_NUMBER = rf"[+{MINUS_SIGN}-]?\d[\d,]*(?:\.\d+)?"
_EXACT = re.compile(
    rf"(?P<value>{_NUMBER})(?: ±(?P<sd>{_NUMBER}))?"
    rf"(?: \((?:(?P<low>{_NUMBER}) to (?P<high>{_NUMBER})|(?P<percent>{_NUMBER})%)\))?"
)
_APPROXIMATE = re.compile(rf"about ({_NUMBER})")


class Cell(NamedTuple):
    """The parts of a cell such as "0.81 ±0.01 (0.78 to 0.84)" or "1,204 (31%)". A part that it lacks is None."""

    value: str | None = None
    sd: str | None = None
    low: str | None = None
    high: str | None = None
    percent: str | None = None
    reason: str | None = None  # the whole cell, if it is no exact number: "≤10", "withheld" or "about 40"

    @classmethod
    def parse(cls, text: str | None) -> "Cell":
        if match := _EXACT.fullmatch(text or ""):
            return cls(**match.groupdict())
        approximate = _APPROXIMATE.fullmatch(text or "")
        return cls(approximate[1] if approximate else None, reason=text or None)

    def __str__(self) -> str:
        forms = {"{}": self.value, "±{}": self.sd, f"({{}} to {self.high})": self.low, "({}%)": self.percent}
        return self.reason or " ".join(form.format(part) for form, part in forms.items() if part)


def numeric_rows(table: Table) -> pl.DataFrame:
    """Return a table's header and rows for its CSV file. Each numeric column is followed by its cells' other parts."""
    table = table.for_csv or table
    groups = [name for name, span in table.column_groups for _ in range(span)] or [""] * len(table.header)
    columns: list[Sequence[str | None]] = []
    for position, (group, heading) in enumerate(zip(groups, table.header, strict=True)):
        name, texts = f"{group} {heading}".strip(), [row[position] for row in table.rows]
        if position < table.text_columns:
            columns.append([name, *texts])
            continue
        cells = [Cell.parse(text) for text in texts]
        for part in Cell._fields:
            values = [getattr(cell, part) for cell in cells]
            if part == "value" or part in table.csv_parts.get(heading, ()) or any(values):
                written = values if part == "reason" else [_plain(value) for value in values]
                columns.append([name if part == "value" else f"{name}_{part}", *written])
    return pl.DataFrame({str(number): pl.Series(column, dtype=pl.String) for number, column in enumerate(columns)})


def _plain(number: str | None) -> str | None:
    return number and number.replace(",", "").replace(MINUS_SIGN, "-").removeprefix("+")


def as_shown(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    """Put the parts of a CSV file's cells together again. The first row is the header."""
    header = rows[0]
    columns: list[dict[str, int]] = []  # each one's parts, and where they are
    for position, name in enumerate(header):
        stem, _, part = name.rpartition("_")
        if columns and part in Cell._fields and stem == header[columns[-1]["value"]]:
            columns[-1][part] = position
        else:
            columns.append({"value": position})
    cells = [[str(Cell(**{part: row[at] for part, at in parts.items()})) for parts in columns] for row in rows[1:]]
    return [[header[parts["value"]] for parts in columns], *cells]
