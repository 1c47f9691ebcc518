"""The steps between an int8 encoder's matrix products, each done to a token while it is in the processor's cache.

Every token is worked on alone, so no result depends on the rest of the batch.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from forechart.notes.int8.weights import MAX_BYTE, MIN_SCALE

# Sums may be reordered, so that they are vectorised. Their order depends only on the width.
_FASTMATH: Any = {"reassoc", "contract", "nsz"}
_compiled = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=_FASTMATH)
# A helper that is called, and not inlined, exists in several copies whose sums are ordered differently. A kernel would
# call one copy when it is freshly compiled and another when it is loaded from the cache, and the vectors would differ.
_inlined = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=_FASTMATH, forceinline=True)
_ZERO, _HALF, _ONE = np.array([0, 0.5, 1], np.float32)  # a Python number would widen the arithmetic to float64
_SIGN_BIT = 0x80000000
# Abramowitz and Stegun, 26.2.18: the normal distribution's tail is 1 / (2 * polynomial ** 4), to within 2.5e-4.
_C1, _C2, _C3, _C4 = np.array([0.196854, 0.115194, 0.000344, 0.019527], np.float32)

Floats = NDArray[np.float32]


class Rows(NamedTuple):
    """Activations in eight bits. Their values are `integers * scale + offset`."""

    integers: NDArray[np.uint8]  # [tokens, width]
    ranges: Floats  # [tokens, 2]: the scale and the offset


class Product(NamedTuple):
    """The integer result of a linear layer, with its input's `Rows.ranges` and its `Linear.columns`."""

    integers: NDArray[np.int32]
    ranges: Floats
    columns: Floats


@_inlined
def _dequantise(product: Product, token: int, out: Floats) -> None:
    integers, ranges, columns = product
    scale, offset = ranges[token, 0], ranges[token, 1]
    for at in range(len(out)):
        out[at] = np.float32(integers[token, at]) * scale * columns[0, at] + offset * columns[1, at] + columns[2, at]


@_inlined
def _quantise(row: Floats, out: Rows, token: int) -> None:
    # Floats of one sign are ordered as their bits are, and only a maximum of integers is vectorised.
    positive, negative = np.int32(0), np.uint32(_SIGN_BIT)
    for at in range(len(row)):
        value = np.float32(row[at])
        positive, negative = max(positive, value.view(np.int32)), max(negative, value.view(np.uint32))
    highest, lowest = np.int32(positive).view(np.float32), np.uint32(negative).view(np.float32)
    scale = np.float32(np.maximum((highest - lowest) / MAX_BYTE, MIN_SCALE))
    integers, ranges = out
    ranges[token, 0], ranges[token, 1], inverse = scale, lowest, _ONE / scale
    for at in range(len(row)):
        integers[token, at] = np.int32((row[at] - lowest) * inverse + _HALF)


@_compiled
def split_heads(product: Product, start: int, out: Floats) -> None:
    """Write the tokens from `start` into `out`, which has shape [3, chunks, heads, tokens, head width]."""
    parts, chunks, heads, length, width = out.shape
    row = np.empty(parts * heads * width, np.float32)
    by_head = row.reshape(parts, heads, width)
    for chunk in range(chunks):
        for token in range(length):
            _dequantise(product, start + chunk * length + token, row)
            for part in range(parts):
                for head in range(heads):
                    for at in range(width):
                        out[part, chunk, head, token, at] = by_head[part, head, at]


@_compiled
def merge_heads(attended: Floats, out: Rows, start: int) -> None:
    """Quantise `attended`, of shape [chunks, heads, tokens, head width], into the rows from `start`."""
    chunks, heads, length, width = attended.shape
    row = np.empty(heads * width, np.float32)
    by_head = row.reshape(heads, width)
    for chunk in range(chunks):
        for token in range(length):
            for head in range(heads):
                for at in range(width):
                    by_head[head, at] = attended[chunk, head, token, at]
            _quantise(row, out, start + chunk * length + token)


@_compiled
def gelu(product: Product, out: Rows) -> None:
    """Apply GELU to a linear layer's result, and quantise it."""
    tokens, width = product.integers.shape
    row = np.empty(width, np.float32)
    for token in range(tokens):
        _dequantise(product, token, row)
        for at in range(width):
            size = abs(row[at])
            polynomial = _ONE + size * (_C1 + size * (_C2 + size * (_C3 + size * _C4)))
            square = polynomial * polynomial
            row[at] = _HALF * (row[at] + size - size / (square * square))
        _quantise(row, out, token)


@_compiled
def add(product: Product, hidden: Floats) -> None:
    """Add a linear layer's result to the hidden states."""
    tokens, width = hidden.shape
    row = np.empty(width, np.float32)
    for token in range(tokens):
        _dequantise(product, token, row)
        for at in range(width):
            hidden[token, at] += row[at]


@_compiled
def norm(hidden: Floats, weights: Floats, epsilon: float, out: Rows) -> None:
    """Apply layer normalisation in place, and quantise the result. `weights` holds the gain and the bias."""
    tokens, width = hidden.shape
    for token in range(tokens):
        row, total, squares = hidden[token], _ZERO, _ZERO
        for at in range(width):
            total += row[at]
        mean = np.float32(total / width)
        for at in range(width):
            squares += (row[at] - mean) * (row[at] - mean)
        inverse = np.float32(1 / np.sqrt(squares / width + epsilon))
        for at in range(width):
            row[at] = (row[at] - mean) * inverse * weights[0, at] + weights[1, at]
        _quantise(row, out, token)
