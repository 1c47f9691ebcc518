"""The five steps of MIHST, and its weighted temporal loss."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from forechart.models.mihst.network.lab_encoders import CurveEncoder, TpBertaEncoder, ramps
from forechart.models.mihst.network.label_attention import LabelAttention
from forechart.models.mihst.network.transformer import CausalLayer, Dropout

_MAX_MODE = 2  # of torch.embedding_bag
_TIME_RAMPS = 36  # half-octaves of hours: from before admission to 20 years after
_POSITIONS_PER_GROUP = 8192  # through the transformer; beyond this, windows are processed in groups


@dataclass(frozen=True)
class NetworkConfig:
    """The network's sizes and options. A saved model stores these fields by name."""

    labels: int
    note_types: int
    text_width: int  # of a chunk's vector
    max_chunks: int  # per window
    width: int
    layers: int
    heads: int  # of the transformer
    label_heads: int  # of the label attention
    feed_forward: int  # the width of the transformer's feed-forward block
    pre_norm: bool
    dropout: float
    time_embedding: bool
    label_bias: bool
    attention_width: int | None = None  # of the transformer's heads together, if that is not `width`

    @property
    def has_one_head_per_channel_pair(self) -> bool:
        """Whether each label head is two channels wide, so that it can be given one signal's pair of channels."""
        return 2 * self.label_heads == self.width and self.label_heads % 2 == 0


class Batch(NamedTuple):
    """The network's input for several stays.

    A position is one step of a stay's sequence: the events at one time, or one chunk of a note. Positions
    are numbered end to end across the stays, each stay's in time order. A result is a distinct pair of a
    signal and a value.
    """

    signals: Tensor  # [results]
    values: Tensor  # [results]
    bins: Tensor  # [results]
    event_result: Tensor  # [events] the index of each event's result
    event_position: Tensor  # [events]
    chunks: Tensor  # [chunks, text width]
    chunk_position: Tensor  # [chunks]
    chunk_type: Tensor  # [chunks] the note type
    chunk_order: Tensor  # [chunks] the chunk's index within its window
    hours: Tensor  # [positions]
    window_lengths: list[int]  # in positions
    stay_starts: Tensor  # [stays] each stay's first position
    moment_position: Tensor  # [moments] the last position that the moment sees


class Network(nn.Module):
    """MIHST: embeds events and note chunks, applies a causal transformer, then attends once per label."""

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
        self.dropout = Dropout(shape.dropout if shape.pre_norm else 0)
        attention_width = shape.attention_width or width
        self.layers = nn.ModuleList(
            CausalLayer(width, attention_width, shape.heads, shape.feed_forward, shape.dropout, shape.pre_norm)
            for _ in range(shape.layers)
        )
        self.label_attention = LabelAttention(shape.labels, width, shape.label_heads, shape.label_bias)

    def forward(self, batch: Batch) -> Tensor:
        """Return logits with shape [moments, labels]."""
        logits: Tensor = self.label_attention(
            self.hidden_states(batch), self.log_hours(batch), batch.stay_starts, batch.moment_position
        )
        return logits

    def log_hours(self, batch: Batch) -> Tensor:
        """Return log(1 + hours) with shape [positions], or zeros if the time embedding is off."""
        return batch.hours.clamp(min=0).log1p() * self.shape.time_embedding

    def hidden_states(self, batch: Batch) -> Tensor:
        """Return the hidden states, the paper's H, with shape [positions, width]."""
        embedded, lengths = self.embed(batch), batch.window_lengths
        if len(embedded) <= _POSITIONS_PER_GROUP:
            return self._transform(embedded, lengths)
        # With gradient checkpointing, only one group's activations are in memory at a time.
        size = max(1, _POSITIONS_PER_GROUP // max(lengths))
        groups = [lengths[first : first + size] for first in range(0, len(lengths), size)]
        parts = zip(embedded.split([sum(group) for group in groups]), groups, strict=True)
        return torch.cat([checkpoint(self._transform, part, group, use_reentrant=False) for part, group in parts])

    def _transform(self, hidden: Tensor, window_lengths: list[int]) -> Tensor:
        """Pass each window through the causal transformer separately."""
        for layer in self.layers:
            hidden = layer(hidden, window_lengths)
        return hidden

    def embed(self, batch: Batch) -> Tensor:
        """Return the merged embeddings of steps 1 to 3, the paper's E, with shape [positions, width]."""
        merged = self._embed_events(batch)
        merged = merged.index_add(0, batch.chunk_position, self._embed_chunks(batch).to(merged.dtype))
        merged.index_add_(0, batch.stay_starts, self.empty_state.expand(len(batch.stay_starts), -1))
        if self.shape.time_embedding:
            merged = merged + self._embed_times(batch.hours)
        return merged

    def _embed_events(self, batch: Batch) -> Tensor:
        """Encode the events and max-pool those at each position, to shape [positions, width]."""
        positions = len(batch.hours)
        if not len(batch.signals):
            return self.empty_state.new_zeros(positions, self.shape.width)
        linear, activation = self.modality_mapper
        results = self.lab_encoder.mapped(cast(nn.Linear, linear), batch.signals, batch.values, batch.bins)
        results = activation(results)  # [results, width]
        return max_pool(results.to(self.empty_state.dtype), batch.event_result, batch.event_position, positions)

    def _embed_chunks(self, batch: Batch) -> Tensor:
        """Map the chunks' vectors to shape [chunks, width], and add embeddings of their note type and order."""
        standardised = (batch.chunks - self.text_mean) / self.text_scale
        chunks: Tensor = self.text_mapper(self.dropout(standardised))
        chunks = chunks + nn.functional.embedding(batch.chunk_type, self.note_types)
        return chunks + nn.functional.embedding(batch.chunk_order, self.chunk_orders)

    def _embed_times(self, hours: Tensor) -> Tensor:
        """Embed the time since admission as a piecewise linear curve in log time, to shape [positions, width]."""
        half_octaves = 2 * (1 + hours.clamp(min=0)).log2()
        is_admitted = hours >= 0  # the first ramp separates what came before admission
        return ramps(half_octaves + is_admitted, _TIME_RAMPS) @ self.times


def max_pool(results: Tensor, event_result: Tensor, event_position: Tensor, positions: int) -> Tensor:
    """Max-pool the vectors of the events at each position (equation 2), to shape [positions, width].

    Events must be ordered by position. A position with no event gets zeros.
    """
    offsets = torch.searchsorted(event_position, torch.arange(positions, device=results.device))
    is_filled = offsets.diff(append=offsets.new_tensor([len(event_position)]))[:, None] > 0
    # EmbeddingBag only finds the winners. Its own gradient is slow on a CPU, and not deterministic on a GPU.
    largest, _, _, winners = torch.embedding_bag(results.detach(), event_result, offsets, mode=_MAX_MODE)
    return results.gather(0, winners * is_filled) * is_filled if results.requires_grad else largest


def weighted_temporal_loss(logits: Tensor, outcomes: Tensor, weights: Tensor) -> Tensor:
    """Sum each moment's mean cross-entropy over its known labels, weighted by the moment's cutoff.

    `logits` and `outcomes` have shape [moments, labels], and an outcome of -1 is unknown.
    """
    known = outcomes >= 0
    targets = outcomes.clamp(min=0).to(logits.dtype)
    losses = nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    loss_sums, known_counts = (losses * known).sum(1), known.sum(1).clamp(min=1)  # [moments]
    return (weights * loss_sums / known_counts).sum()
