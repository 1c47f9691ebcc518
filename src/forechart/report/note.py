"""Write the page of a lone note: its likeliest labels, and the note with their passages marked."""

from pathlib import Path
from typing import NamedTuple

import polars as pl

from forechart.models.model import Model
from forechart.report.rendering import render
from forechart.storage import write_text


class _Stretch(NamedTuple):
    start: int
    text: str
    labels: list[str]  # that it raises; none for the text between passages


def percent(probability: float) -> str:
    """Write a probability as a whole percentage, which never claims certainty."""
    return {"0%": "<1%", "100%": ">99%"}.get(rounded := f"{probability:.0%}", rounded)


def write_note_page(path: Path, model: Model, text: str, placement: str, table: pl.DataFrame) -> None:
    """Write the page, from a table with a row for each label and passage."""
    labels = [
        {
            "code": label,
            "description": model.card.descriptions.get(label, ""),
            "probability": percent(rows["probability"][0]),
            "passages": rows.drop_nulls("start").to_dicts(),
        }
        for (label,), rows in table.group_by("label", maintain_order=True)
    ]
    page = render(
        "note.html",
        card=model.card,
        placement=placement,
        calibration_warning=model.calibration_warning,
        labels=labels,
        stretches=_stretches(text, table),
    )
    write_text(path, page)


def _stretches(text: str, table: pl.DataFrame) -> list[_Stretch]:
    """Cut the note into its passages, which never overlap, and the text between them."""
    passages = table.drop_nulls("start").group_by("start", "end").agg("label").sort("start")
    stretches, position = [], 0
    for start, end, labels in passages.iter_rows():
        stretches += [_Stretch(position, text[position:start], []), _Stretch(start, text[start:end], labels)]
        position = end
    return [*stretches, _Stretch(position, text[position:], [])]
