"""`explain` for a lone note: its likeliest labels, and the passages behind each."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
import polars as pl

from forechart.errors import InputError
from forechart.models.blending import logits_of
from forechart.models.compatibility.known import DERIVED_KINDS
from forechart.models.compatibility.profile import NOTES, NOTICEABLE_RELIANCE
from forechart.models.model import Model
from forechart.models.note_passages import NotePassages, visible_offsets
from forechart.models.reasons import any_evidence
from forechart.models.scoring import events_read_by, score_all
from forechart.pipeline.inference import ModelLike, as_model, unscored_reasons, warn_if_uncalibrated
from forechart.pipeline.label_names import check_label_count, find_labels
from forechart.pipeline.lone_note import BYTE_ORDER_MARK, Placement, note_text
from forechart.pipeline.outputs import check_page_path, check_table_path, refuse_inputs, write_table
from forechart.progress import say, warn
from forechart.tasks.redaction.marking import MarkedNote, mark_notes
from forechart.timeline import Timeline
from forechart.timeline.schema import IS_NOTE

_LABELS_PER_NOTE = 10
_PASSAGES_PER_LABEL = 3
_MIN_RELATIVE_SHARE = 0.1  # of a label's strongest passage, for another to be given
_PASSAGES = pl.Schema(
    {"label": pl.String(), "start": pl.Int64(), "end": pl.Int64(), "passage": pl.String(), "share": pl.Float64()}
)


@dataclass(frozen=True)
class CodedNote:
    model: Model
    text: str
    marked: MarkedNote | None  # if the model redacts
    placement: Placement
    predictions: pl.DataFrame  # of every label, the likeliest first
    labels: list[str]  # those that are explained
    passages: pl.DataFrame

    def table(self) -> pl.DataFrame:
        """Return a row for each explained label and passage. A label that no passage raises has one row of its own."""
        explained = pl.DataFrame({"label": self.labels}).join(self.predictions, on="label", maintain_order="left")
        return explained.join(self.passages, on="label", how="left", maintain_order="left_right")


def explain_note(
    model: ModelLike,
    encoder: str | None,
    note: str | PathLike[str],
    note_type: str | None,
    labels: list[str] | None,
    top: int | None,
    out: str | PathLike[str] | None,
    of_charts: Mapping[str, object],
) -> CodedNote:
    """Code a note, and write any file. `of_charts` are the arguments of `explain` that must not come with a note."""
    check_label_count(top)
    if given := [f"--{name}" for name, value in of_charts.items() if value is not None]:
        raise InputError("A note is coded by itself, with no other data.", f"Leave out {' and '.join(given)}.")
    text = note_text(note)
    if out is not None:
        _check_output(Path(out))
        refuse_inputs(Path(out), [] if isinstance(note, str) else [Path(note)])
    coded = code_note(as_model(model, encoder), text, note_type, labels, top or _LABELS_PER_NOTE)
    if out is not None:
        _write(Path(out), coded)
    return coded


def _check_output(out: Path) -> None:
    if _is_page(out):
        check_page_path(out)
    elif out.suffix.lower() in (".csv", ".parquet"):
        check_table_path(out)
    else:
        raise InputError(f"{out} cannot take the result.", "Give a file name that ends in .html, .csv or .parquet.")


def _write(out: Path, coded: CodedNote) -> None:
    if _is_page(out):
        from forechart.report.note import write_note_page

        write_note_page(out, coded.model, coded.text, coded.marked, str(coded.placement), coded.table())
    else:
        write_table(coded.table(), out)


def _is_page(out: Path) -> bool:
    return out.suffix.lower() in (".html", ".htm")


def code_note(model: Model, text: str, note_type: str | None, labels: list[str] | None, top: int) -> CodedNote:
    """Score a note as the only fact on a chart, and trace the evidence for some labels to its passages."""
    placement = Placement.choose(model, note_type)
    body = text.replace(BYTE_ORDER_MARK, " ")
    timeline, moment = placement.charts([body.strip()])
    _require_reader_of_notes(model, timeline)
    prepared = model.prepare(timeline)
    if reason := unscored_reasons(model, prepared, moment)[0]:
        raise InputError(
            f"The model gives a lone note no score: {reason}.", "Give the chart with --data and --subject."
        )
    read = prepared.select(IS_NOTE)["text_value"]
    if read.is_empty():
        raise InputError(
            "The model's redaction removes the whole note, so there is nothing to read.",
            "It removes whatever gives its condition away, and some types of note. Check --note-type.",
        )
    say(str(placement))
    _warn_of_other_inputs(model)
    warn_if_uncalibrated(model)

    predictions = model.collect(model.batches(prepared, moment))
    predictions = predictions.select(pl.exclude("model", *moment.columns))
    predictions = predictions.sort("probability", "score", "label", descending=[True, True, False])
    chosen = find_labels(model.card.labels, labels) if labels else predictions["label"].head(top).to_list()
    marked = None
    if model.task.rules:
        (marked,) = mark_notes(timeline.select(IS_NOTE), model.task.rules.detector)
        marked = marked.shifted(len(body) - len(body.lstrip()))
    passages = NotePassages.of(body, read.item(), marked.kept_offsets.tolist() if marked else visible_offsets(body))
    shares = _shares(model, placement, prepared, moment, passages, chosen)
    return CodedNote(model, text, marked, placement, predictions, chosen, _strongest(text, passages, shares))


def _require_reader_of_notes(model: Model, timeline: Timeline) -> None:
    if model.description.is_sensitive:
        raise InputError(
            "A screening model scores whole charts of a known age and sex, and a lone note's score could mislead.",
            "Give the chart with --data and --subject.",
        )
    if "notes" not in model.card.inputs or timeline.select(IS_NOTE, events_read_by(model.estimator)).is_empty():
        raise InputError(
            f"The model '{model.card.name}' reads no notes.",
            'Use one that has "notes" among its `inputs`, and was trained on data that has them.',
        )


def _warn_of_other_inputs(model: Model) -> None:
    others = [
        kind.kind
        for kind in (model.card.profile.kinds if model.card.profile else [])
        if kind.reliance >= NOTICEABLE_RELIANCE and kind.kind not in (NOTES, *DERIVED_KINDS)
    ]
    if others:
        warn(
            f"The model also relies on events ({', '.join(sorted(others))}), which a single note lacks, so its "
            'probabilities may be off. A model trained with inputs = ["notes"] suits a single note better.'
        )


def _shares(
    model: Model,
    placement: Placement,
    prepared: Timeline,
    moment: pl.DataFrame,
    passages: NotePassages,
    labels: list[str],
) -> dict[str, list[float]]:
    """Return what each passage adds to each label's logit."""
    numbers, count = [model.card.labels.index(label) for label in labels], len(model.card.labels)
    (charts,) = prepared.charts(moment, events_read_by(model.estimator))
    evidence = any_evidence(model.estimator, model.vocabulary, charts, numbers, count)
    evidence = evidence.filter(pl.col("modality") == "notes", pl.col("events").list.len() > 0)
    read = prepared.select(IS_NOTE)["text_value"].item()
    alone = placement.charts([read[start:stop] for start, stop in passages.read_spans])
    logits_alone = logits_of(score_all(model.estimator, *alone, count))
    return {
        label: passages.shares(evidence.filter(label=number), logits_alone[:, number]).tolist()
        for label, number in zip(labels, numbers, strict=True)
    }


def _strongest(text: str, passages: NotePassages, shares_by_label: dict[str, list[float]]) -> pl.DataFrame:
    """Return the passages that raise each label most, the strongest first."""
    rows = []
    for label, shares in shares_by_label.items():
        for index in np.argsort(np.negative(shares), kind="stable")[:_PASSAGES_PER_LABEL]:
            start, end = passages.spans[index].tolist()
            if shares[index] > max(0, _MIN_RELATIVE_SHARE * max(shares)):
                rows.append((label, start, end, text[start:end], shares[index]))
    return pl.DataFrame(rows, _PASSAGES, orient="row")
