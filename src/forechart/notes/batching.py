"""The shapes of the batches that a network in floating point is given.

Matrix products round differently for different shapes. So a chunk's length alone decides the shape of its batch, and
a batch that is not full is filled up. A shape's first chunk therefore costs a whole batch, and shapes must be few.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

PADDING = -1


@dataclass(frozen=True)
class BatchLimits:
    """The size of a batch on one kind of device. Attention holds at most heads * `tokens` * length numbers."""

    tokens: int  # as the network computes them; a longer chunk goes alone
    rows: int
    lengths_per_doubling: int
    min_length_step: int


CPU_LIMITS = BatchLimits(tokens=512, rows=128, lengths_per_doubling=8, min_length_step=4)
GPU_LIMITS = BatchLimits(tokens=4096, rows=64, lengths_per_doubling=2, min_length_step=8)


def batches(
    chunks: Sequence[tuple[int, ...]], limits: BatchLimits, network_config: Any, chunk_tokens: int
) -> Iterator[tuple[list[int], NDArray[np.int64]]]:
    """Yield the indices of some chunks, and their padded tokens. Spare rows repeat the first chunk."""
    block = _block_length(network_config)
    indices_by_shape: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for index, chunk in enumerate(chunks):
        step = max(limits.min_length_step, 2 ** int(math.log2(len(chunk))) // limits.lengths_per_doubling)
        length = min(_round_up(len(chunk), step if block == 1 else block), chunk_tokens)
        # A batch with no padding at all takes another attention kernel, so such chunks are batched apart.
        indices_by_shape[length, length == len(chunk)].append(index)

    # In a mixture of experts, the other rows would decide how many tokens each expert multiplies at once.
    has_experts = any(getattr(network_config, name, 0) for name in ("num_experts", "num_local_experts"))
    for (length, _), indices in indices_by_shape.items():
        rows = 1 if has_experts else min(max(1, limits.tokens // _round_up(length, block)), limits.rows)
        for first in range(0, len(indices), rows):
            batch = indices[first : first + rows]
            tokens = np.full((rows, length), PADDING)
            for row, index in enumerate(batch):
                tokens[row, : len(chunks[index])] = chunks[index]
            tokens[len(batch) :] = tokens[0]
            yield batch, tokens


def _block_length(config: Any) -> int:
    """Return the number of tokens to whose multiple the network itself pads each row."""
    match config.model_type:
        case "longformer" | "led":
            return int(np.max(config.attention_window))
        case "longt5":
            return int(config.local_radius + 1)
        case "pegasus_x":
            return int(config.block_size)
        case "reformer":
            return math.lcm(*(getattr(config, f"{kind}_attn_chunk_length") for kind in config.attn_layers))
        case _:  # Mamba-2 and its hybrids scan in blocks
            return int(getattr(config, "mamba_chunk_size", None) or getattr(config, "chunk_size", None) or 1)


def _round_up(number: int, step: int) -> int:
    return math.ceil(number / step) * step
