"""Pooling the hidden states of a chunk's tokens into one vector, with NumPy or with torch."""

from types import ModuleType
from typing import Any

from forechart.notes.config import EncoderConfig

_MIN_NORM = 1e-12


def pool_hidden_states(xp: ModuleType, hidden: Any, mask: Any, config: EncoderConfig, prefix_length: int) -> Any:
    """Pool `hidden`, of shape [chunks, tokens, width], to [chunks, width]. `xp` is `numpy` or `torch`.

    `mask` has shape [chunks, tokens], and is false for padding. The prompt ends after `prefix_length` tokens.
    """
    positions = mask.cumsum(1)  # from 1
    skipped = prefix_length if config.prompt and not config.pools_prompt else 0
    weights = mask & (positions > skipped)
    if config.pooling == "first":
        weights = weights & (positions == skipped + 1)
    elif config.pooling == "last":
        weights = weights & (positions == positions[:, -1:])
    elif config.pooling == "weighted_mean":
        weights = weights * positions
    weights = xp.asarray(weights, dtype=hidden.dtype)[..., None]

    if config.pooling == "max":
        vectors = xp.amax(xp.where(weights > 0, hidden, -xp.inf), 1)
    else:
        total = weights.sum(1)
        vectors = (hidden * weights).sum(1) / (total**0.5 if config.pooling == "sum_over_sqrt_length" else total)
    if config.normalise:
        return vectors / ((vectors * vectors).sum(1)[:, None] ** 0.5).clip(_MIN_NORM)
    return vectors
