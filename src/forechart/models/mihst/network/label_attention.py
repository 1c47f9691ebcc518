"""Step 5 of MIHST: masked label-wise attention at every position at once, as a running softmax.

The label queries do not depend on time and the readout is linear. So each position gives one score and
one value per label and head, and the logit after any prefix is the softmax-weighted mean of its values.
The positions between two moments are pooled first, so that the running softmax has one step per moment.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_MAX_EXPONENT = 30.0  # exp(30) and its square are far inside float32's range
_CELLS_PER_BLOCK = 2**23  # positions x labels x heads; beyond this, labels are processed in blocks
_INITIAL_STD = 0.1
_MANY_LABELS = 256


def _prefix_sums(terms: Tensor) -> Tensor:
    """Return `terms.cumsum(-1)`. CUDA's is not deterministic, so where that is asked for, sum by doubling."""
    if not torch.are_deterministic_algorithms_enabled():
        return terms.cumsum(-1)
    for power in range((terms.shape[-1] - 1).bit_length()):
        terms = terms + nn.functional.pad(terms[..., : -(2**power)], (2**power, 0))
    return terms


def running_softmax(scores: Tensor, values: Tensor) -> Tensor:
    """Return the softmax-weighted mean of the values over every prefix of the last dimension.

    For stability, scores are shifted by a level that follows their running maximum in steps. Shifting by
    the maximum of the whole stay, as usual, would let a later event round away the earlier ones.
    """
    shifted = scores - scores[..., :1].detach()
    if not bool((shifted >= _MAX_EXPONENT).any()):  # the usual case, in which one level serves every prefix
        weights = shifted.exp()
        return _prefix_sums(weights * values) / _prefix_sums(weights)

    running_max = shifted.detach().nan_to_num(0, 0, 0).cummax(-1).values
    levels = (running_max / _MAX_EXPONENT).floor()
    means = torch.zeros_like(values)
    for level in levels.unique():
        weights = (shifted - level * _MAX_EXPONENT).clamp(max=_MAX_EXPONENT).exp()
        # The total is at least 1 wherever this level is used. The clamp avoids dividing by zero elsewhere.
        total = _prefix_sums(weights).clamp(min=0.5)
        means = torch.where(levels == level, _prefix_sums(weights * values) / total, means)
    return means


class Segments(NamedTuple):
    """A division of the positions into runs, each of which ends at a moment or at the end of a stay."""

    total: int
    of_position: Tensor  # [positions]
    by_stay: Tensor  # [stays, most segments] each stay's segments, padded on the right
    moment_stay: Tensor  # [moments] a row of `by_stay`
    moment_column: Tensor  # [moments] the column of the last segment that the moment sees

    @classmethod
    def of(cls, positions: int, stay_starts: Tensor, moment_position: Tensor) -> Self:
        stay_ends = (stay_starts.roll(-1) - 1) % positions
        ends = torch.cat([moment_position, stay_ends]).unique()
        of_position = torch.searchsorted(ends, torch.arange(positions, device=ends.device))
        first, last = of_position[stay_starts], of_position[stay_ends]
        moment_stay = torch.searchsorted(stay_starts, moment_position, right=True) - 1
        moment_column = of_position[moment_position] - first[moment_stay]
        columns = torch.arange(int(moment_column.max()) + 1, device=ends.device)
        return cls(
            len(ends), of_position, (first[:, None] + columns).minimum(last[:, None]), moment_stay, moment_column
        )

    def pool(self, scores: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return each segment's log-sum-exp and softmax-weighted mean, which stand in for its positions' own."""
        if self.total == len(scores):
            return scores, values
        zeros = scores.new_zeros(self.total, *scores.shape[1:])
        index = self.of_position[:, None, None].expand_as(scores)
        largest = zeros.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)
        weights = (scores - largest.index_select(0, self.of_position)).exp_()
        totals = zeros.index_add(0, self.of_position, weights)
        return largest + totals.log(), zeros.index_add(0, self.of_position, weights * values) / totals


class LabelAttention(nn.Module):
    """Multi-head attention with one learned query and one linear readout per label."""

    def __init__(self, labels: int, width: int, heads: int, bias: bool) -> None:
        super().__init__()
        self.heads = heads
        self.queries = nn.Parameter(torch.randn(labels, width) * _INITIAL_STD)
        self.readout = nn.Parameter(torch.randn(labels, width) * _INITIAL_STD)
        self.bias = nn.Parameter(torch.zeros(labels), requires_grad=bias)
        self.recency = nn.Parameter(torch.zeros(labels, heads))  # how much each head prefers later positions
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)  # only holds the projections

    def folded_projections(self, labels: slice | Tensor = slice(None)) -> tuple[Tensor, Tensor]:
        """Fold the attention's projections into vectors that give scores and values by a dot product.

        Return the score and value vectors, stacked with shape [2, labels, heads, width], and the constant
        term of each label's logit.
        """
        query_weight, key_weight, value_weight = self.attention.in_proj_weight.chunk(3)
        query_bias, _, value_bias = self.attention.in_proj_bias.chunk(3)  # a key bias moves all scores alike
        output = self.attention.out_proj

        def fold(per_label: Tensor, projection: Tensor) -> Tensor:
            per_label = per_label.unflatten(1, (self.heads, -1))  # [labels, heads, head width]
            projection = projection.unflatten(0, (self.heads, -1))  # [heads, head width, width]
            return torch.einsum("lhp,hpd->lhd", per_label, projection)

        queries = (self.queries[labels] @ query_weight.T + query_bias) * self.attention.head_dim**-0.5
        readout = self.readout[labels] @ output.weight  # [labels, width]
        constant = readout @ value_bias + self.readout[labels] @ output.bias + self.bias[labels]
        return torch.stack([fold(queries, key_weight), fold(readout, value_weight)]), constant

    def scores_and_values(
        self, hidden: Tensor, clock: Tensor, labels: slice | Tensor = slice(None)
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return scores and values with shape [positions, labels, heads], and each label's constant.

        `hidden` has shape [positions, width]. `clock` has shape [positions] and rises with time, so that a head
        can prefer recent positions. It is 0 in the paper.
        """
        if len(self.queries[labels]) > max(_MANY_LABELS, clock.numel()):
            scores, values, constant = self._projected_by_position(hidden, labels)
        else:
            directions, constant = self.folded_projections(labels)
            scores, values = ((hidden @ one.flatten(0, 1).T).unflatten(1, one.shape[:2]) for one in directions)
        return scores.addcmul(self.recency[labels], clock[:, None, None]), values, constant

    def _projected_by_position(self, hidden: Tensor, labels: slice | Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Fold the projections into the positions and not into the labels, which is quicker where they are fewer."""
        query_weight, key_weight, value_weight = self.attention.in_proj_weight.chunk(3)
        query_bias, _, value_bias = self.attention.in_proj_bias.chunk(3)
        output, by_head = self.attention.out_proj, (self.heads, -1)

        def products(per_label: Tensor, projection: Tensor, per_position: Tensor) -> Tensor:
            directions = torch.einsum("thp,hpd->htd", per_position, projection.unflatten(0, by_head))
            return torch.einsum("ld,htd->tlh", per_label, directions)

        keys = (hidden @ key_weight.T * self.attention.head_dim**-0.5).unflatten(-1, by_head)
        values = (hidden @ value_weight.T).unflatten(-1, by_head)  # [positions, heads, head width]
        of_bias = torch.einsum("thp,hp->th", keys, query_bias.unflatten(0, by_head))
        scores = products(self.queries[labels], query_weight, keys) + of_bias[:, None]
        constant = self.readout[labels] @ output(value_bias) + self.bias[labels]
        return scores, products(self.readout[labels], output.weight.T, values), constant

    def forward(self, hidden: Tensor, clock: Tensor, stay_starts: Tensor, moment_position: Tensor) -> Tensor:
        """Return logits with shape [moments, labels]. Each moment sees its stay up to its position."""
        segments = Segments.of(len(hidden), stay_starts, moment_position)

        def logits(hidden: Tensor, labels: slice) -> Tensor:
            scores, values, constant = self.scores_and_values(hidden, clock, labels)
            # Each is [stays, labels, heads, segments].
            scores, values = (pooled[segments.by_stay].movedim(1, -1) for pooled in segments.pool(scores, values))
            per_head = running_softmax(scores, values)[segments.moment_stay, :, :, segments.moment_column]
            return per_head.sum(-1) + constant

        cells_per_label = max(len(hidden), segments.by_stay.numel()) * self.heads
        block_size = max(1, _CELLS_PER_BLOCK // cells_per_label)
        with torch.autocast(hidden.device.type, enabled=False):  # half precision cannot hold a long running sum
            hidden = hidden.to(self.queries.dtype)
            if block_size >= len(self.queries):
                return logits(hidden, slice(None))
            # With gradient checkpointing, only one block's activations are in memory at a time.
            blocks = [slice(first, first + block_size) for first in range(0, len(self.queries), block_size)]
            return torch.cat([checkpoint(logits, hidden, block, use_reentrant=False) for block in blocks], dim=1)
