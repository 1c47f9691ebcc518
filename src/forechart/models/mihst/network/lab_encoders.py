"""Step 1 of MIHST for events: encoders that turn a signal and its value into one vector."""

from typing import Self

import torch
from torch import Tensor, nn

from forechart.features import MAGNITUDE_BINS

_INITIAL_OFFSET = 2.0  # of a signal's channels, which keeps them positive for all but extreme values


def ramps(position: Tensor, count: int) -> Tensor:
    """Expand each number into `count` features, of which the k-th rises from 0 to 1 between k and k + 1.

    A linear map of these features is a piecewise linear curve.
    """
    return (position[:, None] - torch.arange(count, device=position.device)).clamp(0, 1)


class CurveEncoder(nn.Module):
    """Encodes a value as a point on a piecewise linear curve, with a separate learned curve per signal.

    Shared magnitude tokens learn slowly without pretraining, as "high" means something else in each lab.
    """

    SEGMENTS = 4  # each is one unit of the normalised value long, and together they are centred on 0

    def __init__(self, signals: int, width: int) -> None:
        super().__init__()
        self.width = width
        # Per signal: an offset, a slope, and the extra slope within each segment.
        points = torch.zeros(signals, 2 + self.SEGMENTS, width)
        # In each half of the width, a signal starts with two channels to itself, one rising with its value
        # and one falling. Max pooling then loses nothing. Where channels run out, rarer signals reuse them.
        signal, half_width = torch.arange(signals), max(1, width // 2)
        for half_start in (0, width - half_width):
            for index_in_pair, slope in enumerate((1.0, -1.0)):
                channel = half_start + (2 * signal + index_in_pair) % half_width
                points[signal, 0, channel] = _INITIAL_OFFSET
                points[signal, 1, channel] = slope
        self.points = nn.Parameter(points)

    def forward(self, signals: Tensor, values: Tensor, bins: Tensor) -> Tensor:
        """Return vectors with shape [results, width]. `bins` is not used."""
        return self._on_curves(self.points, signals, values)

    def mapped(self, linear: nn.Linear, signals: Tensor, values: Tensor, bins: Tensor) -> Tensor:
        """Return `linear` of the encoded results. Where the curves have fewer points than that, map the points."""
        distinct, index = signals.unique(return_inverse=True)
        if len(distinct) * self.points.shape[1] >= len(signals):
            mapped: Tensor = linear(self(signals, values, bins))
            return mapped
        points = self.points.index_select(0, distinct) @ linear.weight.T
        return self._on_curves(points.to(values.dtype), index, values) + linear.bias

    def _on_curves(self, points: Tensor, signals: Tensor, values: Tensor) -> Tensor:
        segments = ramps(values + self.SEGMENTS / 2, self.SEGMENTS) - 0.5
        basis = torch.cat([torch.ones_like(values)[:, None], values[:, None], segments], dim=1)  # [results, terms]
        terms = basis.shape[1]
        rows = signals[:, None] * terms + torch.arange(terms, device=signals.device)  # [results, terms]
        # This is `basis @ points[signals]` for each result, without a copy of the points per result.
        return nn.functional.embedding_bag(rows, points.flatten(0, 1), per_sample_weights=basis, mode="sum")


class TpBertaEncoder(nn.Module):
    """TP-BERTa's feature encoder (equation 1): CLS attends to itself, the name tokens and a magnitude token.

    Only the magnitude token differs between two results of a lab, and scaling it by the value commutes
    with the projections. So names and bins are projected once each, rather than once per event.
    """

    names: Tensor

    def __init__(self, names: Tensor, words: int, width: int, heads: int) -> None:
        """Create the layers. `names` has one row of word indices per signal: CLS, then its name, padded with -1."""
        super().__init__()
        self.width, self.heads = width, heads
        self.register_buffer("names", names)
        self.words = nn.Embedding(words, width)
        self.magnitudes = nn.Embedding(MAGNITUDE_BINS, width)
        self.positions = nn.Embedding(names.shape[1], width)
        self.types = nn.Embedding(2, width)  # 0 for CLS and name tokens, 1 for the magnitude token
        self.norm = nn.LayerNorm(width, eps=1e-5)
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))

    @classmethod
    def from_published(
        cls, saved: dict[str, Tensor], names: Tensor, words: list[int], first_bin: int, heads: int
    ) -> Self:
        """Build the encoder from the published checkpoint's tensors, keeping only the token ids in `words`."""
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
            for module, published in {"query": "W_q", "key": "W_k", "value": "W_v", "output": "W_out"}.items():
                state[f"{module}.{part}"] = saved[f"tpberta.intra_attention.{published}.{part}"]
        encoder = cls(names, len(words), word.shape[1], heads)
        encoder.load_state_dict(state)
        return encoder

    def forward(self, signals: Tensor, values: Tensor, bins: Tensor) -> Tensor:
        """Return vectors with shape [results, width]. A bin of -1 marks a result with no value."""
        encoded: Tensor = self.output(self._attended(signals, values, bins))
        return encoded

    def mapped(self, linear: nn.Linear, signals: Tensor, values: Tensor, bins: Tensor) -> Tensor:
        """Return `linear` of the encoded results. For many results, it is first multiplied into the output layer."""
        if len(signals) <= self.width:
            mapped: Tensor = linear(self(signals, values, bins))
            return mapped
        weight, bias = linear.weight @ self.output.weight, linear(self.output.bias)
        return nn.functional.linear(self._attended(signals, values, bins), weight, bias)

    def _attended(self, signals: Tensor, values: Tensor, bins: Tensor) -> Tensor:
        distinct_signals, signal_index = signals.unique(return_inverse=True)
        query = self._cls_query()
        name_logsumexp, name_output = self._attend_to_names(query, distinct_signals)
        magnitude_scores, magnitude_values = self._magnitude_terms(query, values, bins)

        # A softmax over the name's tokens and one more token gives that token this weight.
        magnitude_weight = (magnitude_scores - name_logsumexp[signal_index]).sigmoid()  # [results, heads]
        magnitude_weight = magnitude_weight * (bins >= 0)[:, None]  # no value, no magnitude token
        name_output = name_output.index_select(0, signal_index)  # [results, heads, head width]
        attended = name_output.addcmul(magnitude_weight[..., None], magnitude_values - name_output)
        return attended.flatten(1)

    def _cls_query(self) -> Tensor:
        """Return CLS's scaled query, with the key projection folded in, with shape [heads, width].

        It is the same for every signal. The keys' bias is left out, as it moves all of a head's scores alike.
        """
        cls = self.words(self.names[0, 0]) + self.types.weight[0] + self.positions.weight[0]
        query: Tensor = self._split_heads(self.query(self.norm(cls))) * (self.width // self.heads) ** -0.5
        return torch.einsum("hp,hpd->hd", query, self.key.weight.unflatten(0, (self.heads, -1)))

    def _attend_to_names(self, query: Tensor, signals: Tensor) -> tuple[Tensor, Tensor]:
        """Attend to CLS and the name tokens of each signal, leaving out the magnitude token.

        Return the scores' log-sum-exp with shape [signals, heads], and the attention's output with shape
        [signals, heads, head width]. Keys have position embeddings, and values do not.
        """
        names = self.names[signals]  # [signals, tokens]
        embedded = self.words(names.clamp(min=0)) + self.types.weight[0]  # [signals, tokens, width]
        values = self._split_heads(self.value(self.norm(embedded)))  # [signals, tokens, heads, head width]
        scores = self.norm(embedded + self.positions.weight) @ query.T  # [signals, tokens, heads]
        scores = scores.masked_fill(names[..., None] < 0, -torch.inf)
        return scores.logsumexp(1), (scores.softmax(1)[..., None] * values).sum(1)

    def _magnitude_terms(self, query: Tensor, values: Tensor, bins: Tensor) -> tuple[Tensor, Tensor]:
        """Return the attention score and attention value of each result's magnitude token.

        Their shapes are [results, heads] and [results, heads, head width]. The lab value scales the
        projected token, but not the projection's bias.
        """
        distinct_bins, bin_index = bins.clamp(min=0).unique(return_inverse=True)
        embedded = self.magnitudes(distinct_bins) + self.types.weight[1]  # [bins, width]
        bin_scores = self.norm(embedded + self.positions.weight[0]) @ query.T  # [bins, heads]
        bin_values = self.norm(embedded) @ self.value.weight.T  # [bins, width]
        scores = values[:, None] * bin_scores[bin_index]
        return scores, self._split_heads(
            self.value.bias.addcmul(values[:, None], bin_values.index_select(0, bin_index))
        )

    def _split_heads(self, vectors: Tensor) -> Tensor:
        return torch.unflatten(vectors, -1, (self.heads, -1))
