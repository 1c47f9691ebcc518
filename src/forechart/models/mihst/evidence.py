"""MIHST's evidence: each position's exact share of a logit, described in words."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from forechart.features.sequences import Sequence
from forechart.features.signals import readable_name
from forechart.features.vocabulary import Vocabulary
from forechart.features.wording import describe_result
from forechart.models.evidence_rows import RESULT_SEPARATOR, EvidenceRow, baseline_row, remainder_rows, strongest
from forechart.models.mihst.network.mihst import Batch, Network
from forechart.notes.vectors import NoteVectors

_KIND_NAMES = {
    "lab": "Labs",
    "vital": "Vital signs",
    "medication": "Medications",
    "diagnosis": "Earlier diagnoses",
}
_TRACED_POSITIONS = 6  # per moment, label and direction
_MAX_TRACED_RESULTS = 64  # per draw: the most unusual ones

Floats = NDArray[np.float64]
Collate = Callable[[list[Sequence]], Batch]


class SequenceEvidence:
    """Explains the moments of one sequence."""

    def __init__(
        self,
        network: Network,
        collate: Collate,
        sequence: Sequence,
        events: pl.DataFrame,
        vocabulary: Vocabulary,
        vectors: NoteVectors | None,
    ) -> None:
        self._network, self._collate, self._sequence, self._events = network, collate, sequence, events
        self._signals = vocabulary.signals
        by_unusualness = np.lexsort((-np.abs(sequence.values), sequence.event_position))
        edges = np.searchsorted(sequence.event_position, np.arange(1, len(sequence.hours)))
        self._results = np.split(by_unusualness, edges)  # by position, as indices of the sequence's events
        self._chunks = _chunk_rows(sequence, events, vectors) if vectors else {}
        self._words: dict[int, str] = {}  # by result

    def rows(self, labels: list[int]) -> list[tuple[object, ...]]:
        """Return the rows of EVIDENCE for each moment and label."""
        shares = self._shares(labels)
        traced = {key: self._draws_to_trace(own) for key, own in shares.items()}
        effects = self._result_effects(sorted(set().union(*traced.values())), labels)
        table: list[tuple[object, ...]] = []
        for (row, place), own in shares.items():
            named = strongest(own[1:])
            rows = [baseline_row(own[0]), *remainder_rows(own[1:], named)]
            for position in (named + 1).tolist():
                if position in self._chunks:
                    rows.append(self._chunks[position]._replace(share=own[position]))
                else:
                    pulls = effects[position][:, place] * own[position] if position in traced[row, place] else None
                    rows.append(self._draw_row(position, own[position], pulls))
            table += [(row, labels[place], *cells) for cells in rows]
        return table

    def _scores_and_values(self, batch: Batch, labels: list[int]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        hidden, clock = self._network.hidden_states(batch), self._network.log_hours(batch)
        return self._network.label_attention.scores_and_values(
            hidden, clock, torch.tensor(labels, device=hidden.device)
        )

    def _shares(self, labels: list[int]) -> dict[tuple[int, int], Floats]:
        """Return each position's share of the logit, by moment and by the label's place in `labels`."""
        scores, values, constant = self._scores_and_values(self._collate([self._sequence]), labels)
        shares: dict[tuple[int, int], Floats] = {}
        for row, last in zip(self._sequence.rows.tolist(), self._sequence.moment_position, strict=True):
            by_label = (scores[: last + 1].softmax(0) * values[: last + 1]).sum(-1).T  # labels, positions
            by_label[:, 0] += constant
            shares |= {(row, place): own for place, own in enumerate(by_label.cpu().numpy())}
        return shares

    def _draws_to_trace(self, shares: Floats) -> set[int]:
        """Return the positions with several results among those that raise or lower the logit most."""
        ranked = (np.argsort(shares[1:], kind="stable") + 1).tolist()
        ends = (*ranked[:_TRACED_POSITIONS], *ranked[-_TRACED_POSITIONS:])
        return {position for position in ends if len(self._results[position]) > 1}

    def _result_effects(self, positions: list[int], labels: list[int]) -> dict[int, Floats]:
        """Return how far each label's logit falls when a result leaves its draw, with shape [results, labels].

        Each draw is scored as a stay of its own, so that one pass serves every moment.
        """
        if not positions:
            return {}
        draws = [self._results[position][:_MAX_TRACED_RESULTS] for position in positions]
        variants = [one for draw in draws for one in (draw, *(draw[draw != result] for result in draw))]
        sizes = [len(draw) + 1 for draw in draws]
        batch = self._as_stays(variants, np.repeat(self._sequence.hours[positions], sizes))
        scores, values, _ = self._scores_and_values(batch, labels)
        logits = (scores.unflatten(0, (-1, 2)).softmax(1) * values.unflatten(0, (-1, 2))).sum((1, 3)).cpu().numpy()
        by_draw = np.split(logits, np.cumsum(sizes)[:-1])
        return {position: own[0] - own[1:] for position, own in zip(positions, by_draw, strict=True)}

    def _as_stays(self, draws: list[NDArray[np.intp]], hours: NDArray[np.float32]) -> Batch:
        """Return a batch in which each draw follows an empty state of its own."""
        whole, results = self._sequence, np.concatenate(draws)
        positions = np.arange(1, 2 * len(draws), 2)
        sequence = replace(
            whole.subset(np.zeros(len(whole.signals), bool), np.zeros(len(whole.chunks), bool)),
            hours=np.column_stack([np.full_like(hours, whole.hours[0]), hours]).ravel(),
            signals=whole.signals[results],
            values=whole.values[results],
            bins=whole.bins[results],
            event_position=np.repeat(positions, [len(draw) for draw in draws]),
            moment_position=positions,
        )
        batch = self._collate([sequence])
        return batch._replace(window_lengths=[2] * len(draws), stay_starts=batch.moment_position - 1)

    def _draw_row(self, position: int, share: float, pulls: Floats | None) -> EvidenceRow:
        """Describe a position by its results: the strongest `pulls` first, or else the most unusual."""
        results = self._results[position].tolist()
        if pulls is not None:
            results[: len(pulls)] = [results[index] for index in np.argsort(-pulls, kind="stable")]
        kinds = {self._signals[signal].kind for signal in self._sequence.signals[results].tolist()}
        source = ", ".join(sorted(_KIND_NAMES.get(kind, kind.capitalize()) for kind in kinds))
        events = [row for row in self._sequence.event_row[results].tolist() if row >= 0]
        return EvidenceRow("events", source, RESULT_SEPARATOR.join(map(self._describe, results)), share, events)

    def _describe(self, result: int) -> str:
        if result not in self._words:
            signal, row = self._signals[self._sequence.signals[result]], int(self._sequence.event_row[result])
            is_in_chart = row >= 0  # age is not
            value, text = (self._events[name][row] if is_in_chart else None for name in ("numeric_value", "text_value"))
            words = describe_result(signal, value, text)
            self._words[result] = words.replace(RESULT_SEPARATOR, ", ")
        return self._words[result]


def _chunk_rows(sequence: Sequence, events: pl.DataFrame, vectors: NoteVectors) -> dict[int, EvidenceRow]:
    """Describe each position that holds a chunk, by its note's type and the chunk's text."""
    described, rows = {}, list(dict.fromkeys(sequence.chunk_row.tolist()))
    texts = [events["text_value"][row] for row in rows]
    for row, text, encoded in zip(rows, texts, vectors(texts), strict=True):
        note_type, positions = (
            readable_name(events["code"][row], {}),
            sequence.chunk_position[sequence.chunk_row == row],
        )
        for position, (start, stop) in zip(positions.tolist(), encoded.spans.tolist(), strict=True):
            described[position] = EvidenceRow("notes", note_type, text[start:stop], 0, [row], start, stop)
    return described
