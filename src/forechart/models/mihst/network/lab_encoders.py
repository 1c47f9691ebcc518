"""Step 1 for events: one vector for a signal and its value."""

from typing import Self

import torch
from torch import Tensor, nn

from forechart.features.bins import MAGNITUDE_BINS


def ramps(position: Tensor, count: int) -> Tensor:
    """Features that rise from 0 to 1 in turn. A linear map of them is a piecewise linear curve."""
    return (position[:, None] - torch.arange(count, device=position.device)).clamp(0, 1)


class CurveEncoder(nn.Module):
    """Each signal has its own vector, and its own path along which the value moves it.

    Shared magnitude tokens learn slowly without pretraining, as "high" means something else in each lab.
    """

    PIECES = 4

    def __init__(self, signals: int, width: int) -> None:
        super().__init__()
        self.width = width
        # In each half of the width, a signal starts on two channels of its own, one rising with its value
        # and one falling. Max pooling then loses nothing. Where channels run out, rarer signals share them.
        points, own, half = torch.zeros(signals, 2 + self.PIECES, width), torch.arange(signals), max(1, width // 2)
        for start in (0, width - half):
            for place, direction in enumerate((1.0, -1.0)):
                channel = start + (2 * own + place) % half
                points[own, 0, channel], points[own, 1, channel] = 2.0, direction
        self.points = nn.Parameter(points)

    def forward(self, signals: Tensor, values: Tensor, bins: Tensor) -> Tensor:
        bends = ramps(values + self.PIECES / 2, self.PIECES) - 0.5
        weights = torch.cat([torch.ones_like(values)[:, None], values[:, None], bends], dim=1)
        rows = signals[:, None] * weights.shape[1] + torch.arange(weights.shape[1], device=signals.device)
        return nn.functional.embedding_bag(rows, self.points.flatten(0, 1), per_sample_weights=weights, mode="sum")


class TpBertaEncoder(nn.Module):
    """TP-BERTa's feature encoder (equation 1): CLS attends to itself, the name tokens and a magnitude token.

    Only the magnitude token differs between two results of a lab, and scaling it by the value commutes
    with the projections. So names and bins are projected once each, rather than once an event.
    """

    names: Tensor

    def __init__(self, names: Tensor, words: int, width: int, heads: int) -> None:
        """`names` has a row a signal: CLS, then its tokens' rows in `words`, padded with -1."""
        super().__init__()
        self.width, self.heads = width, heads
        self.register_buffer("names", names)
        self.words = nn.Embedding(words, width)
        self.magnitudes = nn.Embedding(MAGNITUDE_BINS, width)
        self.positions = nn.Embedding(names.shape[1], width)
        self.types = nn.Embedding(2, width)
        self.norm = nn.LayerNorm(width, eps=1e-5)
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))

    @classmethod
    def from_published(
        cls, saved: dict[str, Tensor], names: Tensor, words: list[int], first_bin: int, heads: int
    ) -> Self:
        """From the checkpoint's tensors, of whose words only those in use are kept."""
        word, position, token_type = (
            saved[f"tpberta.embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
        )
        state = {
            "names": names,
            "words.weight": word[words],
            "magnitudes.weight": word[first_bin : first_bin + MAGNITUDE_BINS],
            "positions.weight": position[: names.shape[1]],
            "types.weight": token_type[:2],
        }
        for part in ("weight", "bias"):
            state[f"norm.{part}"] = saved[f"tpberta.embeddings.LayerNorm.{part}"]
            for ours, theirs in {"query": "W_q", "key": "W_k", "value": "W_v", "output": "W_out"}.items():
                state[f"{ours}.{part}"] = saved[f"tpberta.intra_attention.{theirs}.{part}"]
        encoder = cls(names, len(words), word.shape[1], heads)
        encoder.load_state_dict(state)
        return encoder

    def forward(self, signals: Tensor, values: Tensor, bins: Tensor) -> Tensor:
        def by_head(vectors: Tensor) -> Tensor:
            return torch.unflatten(vectors, -1, (self.heads, -1))

        present, signal_of = signals.unique(return_inverse=True)
        names = self.names[present]
        words = self.words(names.clamp(min=0)) + self.types.weight[0]  # signals, tokens, width
        placed = self.norm(words + self.positions.weight)
        cls = self.words(self.names[0, 0]) + self.types.weight[0] + self.positions.weight[0]
        query = by_head(self.query(self.norm(cls))) * (self.width // self.heads) ** -0.5  # heads, part

        name_scores = (by_head(self.key(placed)) * query).sum(-1).masked_fill(names[..., None] < 0, -torch.inf)
        name_mass = name_scores.logsumexp(1)  # signals, heads
        name_mean = (name_scores.softmax(1)[..., None] * by_head(self.value(self.norm(words)))).sum(1)

        used, bin_of = bins.clamp(min=0).unique(return_inverse=True)
        magnitudes = self.magnitudes(used) + self.types.weight[1]
        bin_scores = (by_head(self.norm(magnitudes + self.positions.weight[0]) @ self.key.weight.T) * query).sum(-1)
        bin_values = self.norm(magnitudes) @ self.value.weight.T
        scores = values[:, None] * bin_scores[bin_of] + (by_head(self.key.bias) * query).sum(-1)  # events, heads
        share = (scores - name_mass[signal_of]).sigmoid() * (bins >= 0)[:, None]  # no value, no magnitude token
        own = by_head(values[:, None] * bin_values[bin_of] + self.value.bias)
        mixed = name_mean[signal_of] + share[..., None] * (own - name_mean[signal_of])
        encoded: Tensor = self.output(mixed.flatten(1))
        return encoded
