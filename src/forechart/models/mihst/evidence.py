"""Putting a sequence's positions into words."""

import polars as pl

from forechart.features.sequences import Sequence
from forechart.features.signals import readable
from forechart.features.vocabulary import Vocabulary
from forechart.notes.vectors import NoteVectors

_KIND_NAMES = {
    "lab": "Labs",
    "vital": "Vital signs",
    "medication": "Medications",
    "diagnosis": "Earlier diagnoses",
}


def position_evidence(
    sequence: Sequence, events: pl.DataFrame, vocabulary: Vocabulary, vectors: NoteVectors | None
) -> pl.DataFrame:
    """A row a position, with its `modality`, `source`, `detail` and `events`."""
    positions = len(sequence.hours)
    modality, source, detail = ["events"] * positions, [""] * positions, [""] * positions
    rows: list[list[int]] = [[] for _ in range(positions)]

    results: list[list[tuple[float, str]]] = [[] for _ in range(positions)]
    kinds: list[set[str]] = [set() for _ in range(positions)]
    values = events["numeric_value"].to_numpy()
    for number, scaled, position, row in zip(
        sequence.signals, sequence.values, sequence.event_position, sequence.event_row, strict=True
    ):
        signal = vocabulary.signals[number]
        kinds[position].add(_KIND_NAMES.get(signal.kind, signal.kind.capitalize()))
        results[position].append(
            (-abs(scaled), f"{signal.name}: {values[row]:g}" if signal.numeric and row >= 0 else signal.name)
        )
        rows[position] += [int(row)] if row >= 0 else []
    for position in range(positions):
        source[position] = ", ".join(sorted(kinds[position]))
        detail[position] = "; ".join(result for _, result in sorted(results[position]))  # the most unusual first
    modality[0], source[0] = "baseline", "Starting point"

    for row in dict.fromkeys(sequence.chunk_row.tolist()) if vectors else ():
        assert vectors
        text = events["text_value"][row]
        own = sequence.chunk_position[sequence.chunk_row == row]
        for position, (start, stop) in zip(own, vectors([text])[0].spans, strict=True):
            modality[position], source[position] = "notes", readable(events["code"][row], {})
            detail[position], rows[position] = text[start:stop], [row]
    return pl.DataFrame(
        {
            "modality": modality,
            "source": source,
            "detail": detail,
            "events": pl.Series(rows, dtype=pl.List(pl.UInt32)),
        }
    )
