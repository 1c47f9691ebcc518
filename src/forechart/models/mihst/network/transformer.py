"""Step 4 of MIHST: the causal transformer."""

from itertools import groupby

import torch
from torch import Tensor, nn

_LEVELS = 2**16  # of the random number that decides whether a unit is dropped


class Dropout(nn.Dropout):
    """Dropout that, on a CPU, cuts each 64-bit random number into four. Drawing them is most of its cost there."""

    def forward(self, input: Tensor) -> Tensor:
        dropped_levels = min(round(self.p * _LEVELS), _LEVELS - 1)
        if not self.training or not dropped_levels or input.device.type != "cpu":
            return super().forward(input)
        words = torch.empty(input.numel() // 4 + 1, dtype=torch.int64, device=input.device).random_(-(2**63), None)
        draws = words.view(torch.int16)[: input.numel()].view(input.shape).float()
        is_kept = draws.ge_(dropped_levels - _LEVELS // 2).to(input.dtype)
        return input * is_kept.mul_(_LEVELS / (_LEVELS - dropped_levels))


class CausalLayer(nn.Module):
    """One transformer layer with causal self-attention, either pre-norm or post-norm.

    Windows lie end to end with no padding, which would be a third of the work for stays of mixed lengths.
    """

    def __init__(
        self, width: int, attention_width: int, heads: int, feed_forward: int, dropout: float, pre_norm: bool
    ) -> None:
        super().__init__()
        self.heads, self.pre_norm = heads, pre_norm
        self.projections = nn.Linear(width, 3 * attention_width)  # queries, keys and values
        self.output = nn.Linear(attention_width, width)
        self.expand = nn.Linear(width, feed_forward)
        self.contract = nn.Linear(feed_forward, width)
        self.attention_norm = nn.LayerNorm(width)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.dropout = Dropout(dropout)
        self.inner_dropout = Dropout(0 if pre_norm else dropout)
        nn.init.xavier_uniform_(self.projections.weight)
        if pre_norm:
            # The layer starts as the identity, so a small dataset is not set back by random mixing.
            for parameter in (*self.output.parameters(), *self.contract.parameters()):
                nn.init.zeros_(parameter)

    def forward(self, hidden: Tensor, window_lengths: list[int], kv_cache: list[Tensor] | None = None) -> Tensor:
        """Transform hidden states with shape [positions, width]. A position attends only within its window.

        `kv_cache` is for a single window. It is empty, or holds the keys and the values of the window's earlier
        positions, and is extended in place with those of the new positions.
        """
        if self.pre_norm:
            hidden = hidden + self._attend(self.attention_norm(hidden), window_lengths, kv_cache)
            return hidden + self._feed_forward(self.feed_forward_norm(hidden))
        hidden = self.attention_norm(hidden + self._attend(hidden, window_lengths, kv_cache))
        normalised: Tensor = self.feed_forward_norm(hidden + self._feed_forward(hidden))
        return normalised

    def _attend(self, hidden: Tensor, window_lengths: list[int], kv_cache: list[Tensor] | None) -> Tensor:
        """Apply causal multi-head self-attention. Neighbouring windows of one length are attended to together."""
        runs = [(len(list(windows)), length) for length, windows in groupby(window_lengths)]
        projected = self.projections(hidden).split([windows * length for windows, length in runs])
        per_run = [
            self._attend_within(part.view(*run, 3, self.heads, -1), kv_cache)
            for part, run in zip(projected, runs, strict=True)
        ]
        attended: Tensor = self.dropout(self.output(torch.cat(per_run)))
        return attended

    def _attend_within(self, projected: Tensor, kv_cache: list[Tensor] | None) -> Tensor:
        """Attend over any cached positions and the new ones, and return the heads' outputs side by side."""
        query, key, value = projected.permute(2, 0, 3, 1, 4)  # each [windows, heads, positions, head width]
        mask = None
        if kv_cache:
            cached_key, cached_value = kv_cache
            key, value = torch.cat([cached_key, key], dim=2), torch.cat([cached_value, value], dim=2)
            # [new positions, all positions]: each new one sees the whole cache, and the new ones up to itself.
            mask = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(cached_key.shape[2])
        if kv_cache is not None:
            kv_cache[:] = key, value
        dropout = self.inner_dropout.p if self.training else 0.0
        per_head = nn.functional.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal=mask is None)
        return per_head.transpose(1, 2).flatten(2).flatten(0, 1)

    def _feed_forward(self, hidden: Tensor) -> Tensor:
        expanded = self.inner_dropout(self.expand(hidden).relu())
        contracted: Tensor = self.dropout(self.contract(expanded))
        return contracted
