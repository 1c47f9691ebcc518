"""The int8 arithmetic that format-1 models were trained on, to the last bit."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forechart.notes.int8.graph import Graph
from forechart.notes.int8.weights import Weights


class Format1Network:
    """Its scales are taken from a whole input, so each chunk runs alone."""

    def __init__(self, weights: Weights) -> None:
        self._weights, graph = weights, Graph(embedded=np.float32)
        node, epsilon, width = graph.node, float(weights["epsilon"]), weights["words"].shape[1]
        head_width = width // int(weights["heads"])
        root_scale = np.sqrt(np.float32(head_width**-0.5))

        def linear(rows: str, layer: int, name: str, part: slice = slice(None)) -> str:
            integers, (scales, _, bias) = weights.linear(layer, name)
            return node("DynamicQuantizeMatMul", rows, integers[:, part], scales[part], "", bias[part])

        def by_head(rows: str, layer: int, third: int, *axes: int) -> str:
            projected = linear(rows, layer, "qkv", slice(third * width, (third + 1) * width))
            return node("Transpose", node("Reshape", projected, [0, -1, head_width]), perm=axes)

        def activate(rows: str) -> str:
            if weights.activation == "relu":
                return node("Relu", rows)
            if weights.activation == "silu":
                return node("Mul", rows, node("Sigmoid", rows))
            return node("Gelu", rows, approximate="tanh" if weights.activation == "tanh gelu" else "none")

        hidden = node("LayerNormalization", "embedded", *weights["first_norm"], epsilon=epsilon)
        for layer in range(weights["layers"]):
            query, key = by_head(hidden, layer, 0, 1, 0, 2), by_head(hidden, layer, 1, 1, 2, 0)
            attention = node("Softmax", node("FusedMatMul", query, key, alpha=float(root_scale * root_scale)))
            attended = node("Transpose", node("MatMul", attention, by_head(hidden, layer, 2, 1, 0, 2)), perm=(1, 0, 2))
            hidden = node("Add", linear(node("Reshape", attended, [0, -1]), layer, "output"), hidden)
            hidden = node("LayerNormalization", hidden, *weights[f"{layer}.attention_norm"], epsilon=epsilon)
            update = linear(activate(linear(hidden, layer, "expand")), layer, "contract")
            hidden = node("SkipLayerNormalization", update, hidden, *weights[f"{layer}.last_norm"], epsilon=epsilon)
        self._session = graph.session(hidden, np.float32)

    def __call__(self, groups: Sequence[NDArray[np.int64]]) -> Iterator[NDArray[Any]]:
        for tokens in groups:
            yield np.array([self._session.run(None, {"embedded": rows})[0] for rows in self._weights.embed(tokens)])
