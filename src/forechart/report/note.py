"""Write the page of a lone note: its likeliest labels, and the note with their passages marked."""

from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
from markupsafe import Markup

from forechart.models.model import Model
from forechart.models.quotes import quote
from forechart.report.rendering import asset, render
from forechart.storage import write_text
from forechart.tasks.redaction.marking import MarkedNote


class _Stretch(NamedTuple):
    start: int
    text: str
    labels: list[str]  # that it raises; none for the text between passages
    is_unread: bool = False


def percent(probability: float) -> str:
    """Write a probability as a whole percentage, which never claims certainty."""
    return {"0%": "<1%", "100%": ">99%"}.get(rounded := f"{probability:.0%}", rounded)


def shown_labels(model: Model, text: str, table: pl.DataFrame) -> list[dict[str, Any]]:
    """Return each label's code, name, figure and quoted passages, as the page and the terminal show them."""
    is_probability, labels = model.calibration_warning is None, []
    for (label,), rows in table.group_by("label", maintain_order=True):
        probability, spans = rows["probability"][0], rows.drop_nulls("start").select("start", "end").iter_rows()
        labels.append(
            {
                "code": label,
                "name": model.card.descriptions.get(label) or model.task.name_label(label),
                "figure": percent(probability) if is_probability else f"score {100 * probability:.0f} of 100",
                "passages": [{"start": start, "end": end, "quote": quote(text, start, end)} for start, end in spans],
            }
        )
    return labels


def shown_signs(text: str, marked: MarkedNote | None) -> list[str]:
    """Return the note's sentences that record the model's condition."""
    return [text[one.start : one.stop] for one in (marked.sentences if marked else []) if one.affirms]


def write_note_page(
    path: Path, model: Model, text: str, marked: MarkedNote | None, placement: str, table: pl.DataFrame
) -> None:
    """Write the page, from a table with a row for each label and passage. `marked` says what the model did not read."""
    page = render(
        "note.html",
        card=model.card,
        rules=model.task.rules,
        signs=shown_signs(text, marked),
        placement=placement,
        is_probability=model.calibration_warning is None,
        labels=shown_labels(model, text, table),
        stretches=_stretches(text, table, marked.removed_spans if marked else []),
        page_style=Markup(asset("patient.css")),
    )
    write_text(path, page)


def _stretches(text: str, table: pl.DataFrame, unread: list[list[int]]) -> list[_Stretch]:
    """Cut the note into its passages, its unread parts and the text between them. None of these overlap."""
    passages = table.drop_nulls("start").group_by("start", "end").agg("label").rows()
    stretches, position = [], 0
    for start, end, labels in sorted([*passages, *((start, end, []) for start, end in unread)]):
        stretches.append(_Stretch(position, text[position:start], []))
        stretches.append(_Stretch(start, text[start:end], labels, is_unread=not labels))
        position = end
    return [*stretches, _Stretch(position, text[position:], [])]
