"""A stay's state in MIHST, which a new position extends without the earlier ones being run again."""

from collections.abc import Callable

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import Tensor

from forechart.features.sequences import Sequence, Sequencer
from forechart.models.mihst.batching import WINDOW_POSITIONS
from forechart.models.mihst.network.mihst import Batch, Network
from forechart.timeline import Charts


class StayState:
    """The open window's keys and values, and three numbers for each label and head."""

    def __init__(
        self, network: Network, sequencer: Sequencer, collate: Callable[[list[Sequence]], Batch], chart: Charts
    ) -> None:
        """`chart` has one moment, which names the stay."""
        self._network, self._sequencer, self._collate = network, sequencer, collate
        self._stay_start = chart.moments["stay_start"].item()
        self._directions, self._constant = self._network.label_attention.folded_projections()
        self._peak = torch.full_like(self._network.label_attention.recency, -torch.inf)
        self._mass, self._total = torch.zeros_like(self._peak), torch.zeros_like(self._peak)
        self._open_window()
        self._take(next(sequencer(chart)), first=0)

    def extend(self, events: pl.DataFrame) -> None:
        """The stay's own events, in order, that became known after all that the state has seen."""
        self._take(self._sequencer.of_stay(events, self._stay_start), first=1)

    def scores(self) -> NDArray[np.float32]:
        return ((self._total / self._mass).sum(-1) + self._constant).sigmoid().float().cpu().numpy()

    def _open_window(self) -> None:
        self._memories: list[list[Tensor]] = [[] for _ in self._network.layers]
        self._positions = self._chunks = 0

    @torch.inference_mode()
    def _take(self, sequence: Sequence, first: int) -> None:
        chunk_positions, orders, starts = set(sequence.chunk_position.tolist()), [], []
        positions, chunks = self._positions, self._chunks
        for position in range(first, len(sequence.hours)):
            is_chunk = position in chunk_positions
            if positions == WINDOW_POSITIONS or (is_chunk and chunks == self._network.shape.max_chunks):
                starts.append(position)
                positions = chunks = 0
            orders += [chunks] * is_chunk
            positions, chunks = positions + 1, chunks + is_chunk

        batch = self._collate([sequence])
        batch = batch._replace(chunk_order=torch.tensor(orders, dtype=torch.long, device=batch.hours.device))
        embedded, clock = self._network.embed(batch), self._network.log_hours(batch)[0]
        for number, (start, stop) in enumerate(zip([first, *starts], [*starts, len(embedded)], strict=True)):
            if number:
                self._open_window()
            if stop > start:
                self._attend(embedded[start:stop], clock[start:stop])
        self._positions, self._chunks = positions, chunks

    def _attend(self, hidden: Tensor, clock: Tensor) -> None:
        for layer, memory in zip(self._network.layers, self._memories, strict=True):
            hidden = layer(hidden[None], memory)[0]
        scores, values = self._directions @ hidden.T  # labels, heads, positions
        scores = scores + self._network.label_attention.recency[..., None] * clock
        peak = torch.maximum(self._peak, scores.amax(-1))
        faded, weights = (self._peak - peak).exp(), (scores - peak[..., None]).exp()
        self._mass = self._mass * faded + weights.sum(-1)
        self._total = self._total * faded + (weights * values).sum(-1)
        self._peak = peak
