"""Describing each position of a sequence in words, for explanations."""

from dataclasses import dataclass

import polars as pl

from forechart.features.sequences import Sequence
from forechart.features.signals import readable_name
from forechart.features.vocabulary import Vocabulary
from forechart.notes.vectors import NoteVectors

_KIND_NAMES = {
    "lab": "Labs",
    "vital": "Vital signs",
    "medication": "Medications",
    "diagnosis": "Earlier diagnoses",
}


@dataclass
class _Description:
    modality: str
    source: str
    detail: str
    rows: list[int]  # in the chart
    start: int | None = None  # this and `stop` are characters of a chunk's note
    stop: int | None = None


def position_evidence(
    sequence: Sequence, events: pl.DataFrame, vocabulary: Vocabulary, vectors: NoteVectors | None
) -> pl.DataFrame:
    """Return one row per position, with its `modality`, `source`, `detail`, `events`, `start` and `stop`."""
    descriptions = _describe_events(sequence, events, vocabulary)
    descriptions[0].modality, descriptions[0].source = "baseline", "Starting point"
    if vectors:
        for position, description in _describe_chunks(sequence, events, vectors).items():
            descriptions[position] = description
    return pl.DataFrame(
        {
            "modality": [description.modality for description in descriptions],
            "source": [description.source for description in descriptions],
            "detail": [description.detail for description in descriptions],
            "events": pl.Series([description.rows for description in descriptions], dtype=pl.List(pl.UInt32)),
            "start": pl.Series([description.start for description in descriptions], dtype=pl.Int64),
            "stop": pl.Series([description.stop for description in descriptions], dtype=pl.Int64),
        }
    )


def _describe_events(sequence: Sequence, events: pl.DataFrame, vocabulary: Vocabulary) -> list[_Description]:
    """Describe every position by the events that it holds, the most unusual result first."""
    positions = range(len(sequence.hours))
    kinds: list[set[str]] = [set() for _ in positions]
    results: list[list[tuple[float, str]]] = [[] for _ in positions]  # each with its sort key
    rows: list[list[int]] = [[] for _ in positions]
    values = events["numeric_value"].to_numpy()
    for index, normal_score, position, row in zip(
        sequence.signals, sequence.values, sequence.event_position, sequence.event_row, strict=True
    ):
        signal = vocabulary.signals[index]
        is_in_chart = row >= 0  # age is not
        text = f"{signal.name}: {values[row]:g}" if signal.numeric and is_in_chart else signal.name
        kinds[position].add(_KIND_NAMES.get(signal.kind, signal.kind.capitalize()))
        results[position].append((-abs(normal_score), text))
        if is_in_chart:
            rows[position].append(int(row))
    return [
        _Description(
            modality="events",
            source=", ".join(sorted(kinds[position])),
            detail="; ".join(text for _, text in sorted(results[position])),
            rows=rows[position],
        )
        for position in positions
    ]


def _describe_chunks(sequence: Sequence, events: pl.DataFrame, vectors: NoteVectors) -> dict[int, _Description]:
    """Describe each position that holds a chunk, by its note's type and the chunk's text."""
    descriptions = {}
    for row in dict.fromkeys(sequence.chunk_row.tolist()):
        text, note_type = events["text_value"][row], readable_name(events["code"][row], {})
        positions = sequence.chunk_position[sequence.chunk_row == row]
        for position, (start, stop) in zip(positions, vectors([text])[0].spans, strict=True):
            descriptions[position] = _Description("notes", note_type, text[start:stop], [row], int(start), int(stop))
    return descriptions
