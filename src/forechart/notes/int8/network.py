"""The forward pass in int8. ONNX Runtime multiplies the matrices, and compiled loops do the rest."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forechart.notes.int8 import kernels
from forechart.notes.int8.graph import Graph
from forechart.notes.int8.kernels import Product, Rows
from forechart.notes.int8.weights import PRODUCTS, Linear, Weights

_FLASH_ATTENTION_FROM = 96  # tokens; it is slower for short chunks


class Network:
    """Gives each token's activations a scale of their own, so that no chunk's result depends on its batch."""

    def __init__(self, weights: Weights) -> None:
        self._weights, self._epsilon, self._heads = weights, float(weights["epsilon"]), int(weights["heads"])
        self._head_width = weights["words"].shape[1] // self._heads
        self._layers = [
            {name: _MatrixProduct(weights.linear(layer, name)) for name in PRODUCTS}
            for layer in range(weights["layers"])
        ]
        graph = Graph(query=np.float32, key=np.float32, value=np.float32)
        scores = graph.node("FusedMatMul", "query", "key", transB=1, alpha=self._head_width**-0.5)
        self._attention = graph.session(graph.node("MatMul", graph.node("Softmax", scores), "value"), np.float32)
        graph = Graph(query=np.float32, key=np.float32, value=np.float32)
        attended = graph.node("MultiHeadAttention", "query", "key", "value", num_heads=1)  # heads count as chunks
        self._flash_attention = graph.session(attended, np.float32)

    def __call__(self, groups: Sequence[NDArray[np.int64]]) -> Iterator[NDArray[Any]]:
        """Yield each group's hidden states. A group has shape [chunks, tokens], and all are packed with no padding."""
        weights, starts = self._weights, np.cumsum([0, *(tokens.size for tokens in groups)]).tolist()
        hidden = np.concatenate([weights.embed(tokens).reshape(tokens.size, -1) for tokens in groups])
        rows, inner = _empty_rows(*hidden.shape), _empty_rows(len(hidden), weights["0.expand"].shape[1])
        kernels.norm(hidden, weights["first_norm"], self._epsilon, rows)
        for number, layer in enumerate(self._layers):
            projected = layer["qkv"](rows)
            attended = _empty_rows(*hidden.shape)
            for tokens, start in zip(groups, starts, strict=False):
                kernels.merge_heads(self._attend(projected, start, *tokens.shape), attended, start)
            kernels.add(layer["output"](attended), hidden)
            kernels.norm(hidden, weights[f"{number}.attention_norm"], self._epsilon, rows)
            kernels.gelu(layer["expand"](rows), inner)
            kernels.add(layer["contract"](inner), hidden)
            kernels.norm(hidden, weights[f"{number}.last_norm"], self._epsilon, rows)
        for tokens, (start, stop) in zip(groups, pairwise(starts), strict=True):
            yield hidden[start:stop].reshape(*tokens.shape, -1)

    def _attend(self, projected: Product, start: int, chunks: int, length: int) -> NDArray[np.float32]:
        """Return attention's result for the group at `start`, with shape [chunks, heads, tokens, head width]."""
        by_head = np.empty((3, chunks, self._heads, length, self._head_width), np.float32)
        kernels.split_heads(projected, start, by_head)
        query, key, value = by_head.reshape(3, -1, length, self._head_width)
        session = self._attention if length < _FLASH_ATTENTION_FROM else self._flash_attention
        (attended,) = session.run(None, {"query": query, "key": key, "value": value})
        return np.reshape(attended, by_head.shape[1:])


class _MatrixProduct:
    def __init__(self, linear: Linear) -> None:
        graph = Graph(rows=np.uint8)
        self._session = graph.session(graph.node("MatMulInteger", "rows", linear.integers), np.int32)
        self._columns = linear.columns

    def __call__(self, rows: Rows) -> Product:
        (integers,) = self._session.run(None, {"rows": rows.integers})
        return Product(integers, rows.ranges, self._columns)


def _empty_rows(tokens: int, width: int) -> Rows:
    return Rows(np.empty((tokens, width), np.uint8), np.empty((tokens, 2), np.float32))
