"""The five steps of MIHST, and its weighted temporal loss."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from forechart.models.mihst.network.lab_encoders import CurveEncoder, TpBertaEncoder, ramps
from forechart.models.mihst.network.label_attention import LabelAttention
from forechart.models.mihst.network.transformer import CausalLayer

_TIME_RAMPS = 36  # half-octaves of hours: from before admission to 20 years after
_POSITIONS_AT_ONCE = 8192


@dataclass(frozen=True)
class NetworkConfig:
    labels: int
    note_types: int
    text_width: int
    max_chunks: int
    width: int
    layers: int
    heads: int
    label_heads: int
    feed_forward: int
    pre_norm: bool
    dropout: float
    time_embedding: bool
    label_bias: bool

    @property
    def has_a_head_a_pair(self) -> bool:
        """Whether each label head can be given one signal's pair of channels."""
        return 2 * self.label_heads == self.width and self.label_heads % 2 == 0


class Batch(NamedTuple):
    """Several stays. Their positions are numbered end to end, each stay's in time order."""

    signals: Tensor  # distinct results
    values: Tensor
    bins: Tensor
    event_result: Tensor  # events: which result, and at which position
    event_position: Tensor
    chunks: Tensor  # chunks by text width
    chunk_position: Tensor
    chunk_type: Tensor
    chunk_order: Tensor  # within its window
    hours: Tensor  # positions
    windows: Tensor  # positions by window, padded on the right
    window_slot: Tensor  # each position's place in the flattened windows
    stays: Tensor  # positions by stay, padded on the right
    moment_stay: Tensor
    moment_position: Tensor  # the last that the moment sees, within its stay


class Network(nn.Module):
    text_mean: Tensor
    text_scale: Tensor

    def __init__(self, shape: NetworkConfig, lab_encoder: CurveEncoder | TpBertaEncoder) -> None:
        super().__init__()
        width = shape.width
        self.shape = shape
        self.lab_encoder = lab_encoder
        self.modality_mapper = nn.Sequential(nn.Linear(lab_encoder.width, width), nn.LeakyReLU())
        self.register_buffer("text_mean", torch.zeros(shape.text_width))
        self.register_buffer("text_scale", torch.ones(()))
        self.text_mapper = (
            nn.Identity() if shape.text_width == width else nn.Linear(shape.text_width, width, bias=False)
        )
        self.note_types = nn.Parameter(torch.zeros(shape.note_types, width))
        self.chunk_orders = nn.Parameter(torch.zeros(shape.max_chunks, width))
        self.empty_state = nn.Parameter(torch.zeros(width))
        self.times = nn.Parameter(torch.zeros(_TIME_RAMPS, width), requires_grad=shape.time_embedding)
        self.dropout = nn.Dropout(shape.dropout if shape.pre_norm else 0)
        self.layers = nn.Sequential(
            *(
                CausalLayer(width, shape.heads, shape.feed_forward, shape.dropout, shape.pre_norm)
                for _ in range(shape.layers)
            )
        )
        self.label_attention = LabelAttention(shape.labels, width, shape.label_heads, shape.label_bias)

    def forward(self, batch: Batch) -> Tensor:
        """Logits by moment and label."""
        logits: Tensor = self.label_attention(
            self.contextualise(batch), self.clock(batch), batch.moment_stay, batch.moment_position
        )
        return logits

    def clock(self, batch: Batch) -> Tensor:
        return batch.hours[batch.stays].clamp(min=0).log1p() * self.shape.time_embedding

    def contextualise(self, batch: Batch) -> Tensor:
        """H, by stay and position. Each window passes through the causal transformer alone."""
        embedded = self.embed(batch)

        def transform(embedded: Tensor, windows: Tensor) -> Tensor:
            transformed: Tensor = self.layers(nn.functional.embedding(windows, embedded))
            return transformed

        groups = batch.windows.split(max(1, _POSITIONS_AT_ONCE // batch.windows.shape[1]))
        if len(groups) == 1:
            hidden = transform(embedded, batch.windows)
        else:
            hidden = torch.cat([checkpoint(transform, embedded, group, use_reentrant=False) for group in groups])
        return nn.functional.embedding(batch.window_slot[batch.stays], hidden.flatten(0, 1))

    def embed(self, batch: Batch) -> Tensor:
        """E: steps 1 to 3, merged in time order."""
        merged = self.empty_state.new_zeros(len(batch.hours), self.shape.width)
        if len(batch.signals):
            mapped = self.modality_mapper(self.lab_encoder(batch.signals, batch.values, batch.bins))
            merged = max_pool(mapped.to(merged.dtype), batch.event_result, batch.event_position, len(merged))
        chunks = self.text_mapper(self.dropout((batch.chunks - self.text_mean) / self.text_scale))
        chunks = chunks + nn.functional.embedding(batch.chunk_type, self.note_types)
        chunks = chunks + nn.functional.embedding(batch.chunk_order, self.chunk_orders)
        merged = merged.index_add(0, batch.chunk_position, chunks.to(merged.dtype))
        merged = merged.index_add(0, batch.stays[:, 0], self.empty_state.expand(len(batch.stays), -1))
        if self.shape.time_embedding:
            since_admission = 2 * (1 + batch.hours.clamp(min=0)).log2() + (batch.hours >= 0)
            merged = merged + ramps(since_admission, _TIME_RAMPS) @ self.times
        return merged


def max_pool(results: Tensor, event_result: Tensor, event_position: Tensor, positions: int) -> Tensor:
    """Equation 2, for events ordered by position. A position with no event gives zeros."""
    offsets = torch.searchsorted(event_position, torch.arange(positions, device=results.device))
    return nn.functional.embedding_bag(event_result, results, offsets, mode="max")


def weighted_temporal_loss(logits: Tensor, outcomes: Tensor, weights: Tensor) -> Tensor:
    """The sum over moments of their cutoff's weight times the mean cross-entropy of their known labels."""
    known = outcomes >= 0
    losses = nn.functional.binary_cross_entropy_with_logits(
        logits, outcomes.clamp(min=0).to(logits.dtype), reduction="none"
    )
    return (weights * (losses * known).sum(1) / known.sum(1).clamp(min=1)).sum()
