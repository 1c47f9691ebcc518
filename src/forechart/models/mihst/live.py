"""Incremental scoring with MIHST: a new position extends a stay's state without the earlier ones being run again."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from scipy.special import expit
from torch import Tensor

from forechart.features.sequences import Sequence, Sequencer
from forechart.models.mihst.batching import WINDOW_POSITIONS
from forechart.models.mihst.network.mihst import Batch, Network
from forechart.models.mihst.term_head import TermHead, TermState
from forechart.timeline import Charts


class _WindowPlan(NamedTuple):
    window_starts: list[int]  # the positions that open a new window
    chunk_order: list[int]  # each chunk's index within its window
    last_window_positions: int
    last_window_chunks: int


class StayState:
    """One stay's state: the KV cache of its current window, and an online softmax for each label and head."""

    def __init__(
        self,
        network: Network,
        sequencer: Sequencer,
        collate: Callable[[list[Sequence]], Batch],
        chart: Charts,
        head: TermHead | None,
    ) -> None:
        """Start from what `chart` shows. It must have one moment, which names the stay."""
        self._network, self._sequencer, self._collate = network, sequencer, collate
        self._stay_start = chart.moments["stay_start"].item()
        self._projections, self._logit_offset = network.label_attention.folded_projections()
        # Each is [labels, heads]. A position's weight is exp(its score - the largest score so far).
        self._max_score = torch.full_like(network.label_attention.recency, -torch.inf)
        self._weight_sum = torch.zeros_like(self._max_score)
        self._weighted_value_sum = torch.zeros_like(self._max_score)
        self._terms = TermState(head, chart) if head else None
        self._open_window()
        self._append(next(sequencer(chart)), first=0)

    def extend(self, events: pl.DataFrame) -> None:
        """Add events of the stay. They must be in order, and known later than all that the state has seen."""
        self._append(self._sequencer.of_stay(events, self._stay_start), first=1)  # position 0 is already there
        if self._terms:
            self._terms.extend(events)

    def scores(self) -> NDArray[np.float32]:
        """Return each label's current score."""
        logits = ((self._weighted_value_sum / self._weight_sum).sum(-1) + self._logit_offset).cpu().numpy()
        scores: NDArray[np.float32] = expit(self._terms.blend(logits) if self._terms else logits).astype(np.float32)
        return scores

    def _open_window(self) -> None:
        self._kv_caches: list[list[Tensor]] = [[] for _ in self._network.layers]
        self._window_positions = self._window_chunks = 0

    @torch.inference_mode()
    def _append(self, sequence: Sequence, first: int) -> None:
        """Run a sequence's positions from `first` onward, and open a new window whenever one is full."""
        plan = self._plan_windows(sequence, first)
        batch = self._collate([sequence])
        batch = batch._replace(chunk_order=torch.tensor(plan.chunk_order, dtype=torch.long, device=batch.hours.device))
        embedded, log_hours = self._network.embed(batch), self._network.log_hours(batch)
        for index, (start, stop) in enumerate(pairwise([first, *plan.window_starts, len(embedded)])):
            if index > 0:
                self._open_window()
            if stop > start:
                self._attend(embedded[start:stop], log_hours[start:stop])
        self._window_positions, self._window_chunks = plan.last_window_positions, plan.last_window_chunks

    def _plan_windows(self, sequence: Sequence, first: int) -> _WindowPlan:
        """Divide the new positions among the current window and any further ones."""
        chunk_positions = set(sequence.chunk_position.tolist())
        window_starts, chunk_order = [], []
        positions, chunks = self._window_positions, self._window_chunks
        for position in range(first, len(sequence.hours)):
            is_chunk = position in chunk_positions
            if positions == WINDOW_POSITIONS or (is_chunk and chunks == self._network.shape.max_chunks):
                window_starts.append(position)
                positions = chunks = 0
            positions += 1
            if is_chunk:
                chunk_order.append(chunks)
                chunks += 1
        return _WindowPlan(window_starts, chunk_order, positions, chunks)

    def _attend(self, hidden: Tensor, log_hours: Tensor) -> None:
        """Pass new positions of the current window through the layers, and add them to the online softmax."""
        for layer, kv_cache in zip(self._network.layers, self._kv_caches, strict=True):
            hidden = layer(hidden, [len(hidden)], kv_cache)
        scores, values = self._projections @ hidden.T  # each [labels, heads, positions]
        scores = scores + self._network.label_attention.recency[..., None] * log_hours
        max_score = torch.maximum(self._max_score, scores.amax(-1))
        rescale = (self._max_score - max_score).exp()
        weights = (scores - max_score[..., None]).exp()
        self._weight_sum = self._weight_sum * rescale + weights.sum(-1)
        self._weighted_value_sum = self._weighted_value_sum * rescale + (weights * values).sum(-1)
        self._max_score = max_score
