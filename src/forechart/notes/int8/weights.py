"""An encoder's weights, with those of its linear layers in int8. They are read and written without torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

ARCHITECTURES = ("bert", "roberta", "xlm-roberta", "distilbert")
MAX_WEIGHT = 64  # seven-bit weights cannot overflow on processors without VNNI, so all give the same integers
MAX_BYTE = 255
MIN_SCALE = 1e-12
_MAX_PARAMETERS = 400_000_000
_BERT_MODULES = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "expand": "intermediate.dense",
    "contract": "output.dense",
    "last_norm": "output.LayerNorm",
}
_DISTILBERT_MODULES = {
    "query": "attention.q_lin",
    "key": "attention.k_lin",
    "value": "attention.v_lin",
    "output": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "expand": "ffn.lin1",
    "contract": "ffn.lin2",
    "last_norm": "output_layer_norm",
}
# Each matrix product, with the layers that it computes side by side
PRODUCTS = {"qkv": ("query", "key", "value"), "output": ("output",), "expand": ("expand",), "contract": ("contract",)}
_FORMS = ("gelu", "tanh gelu", "relu", "silu")
_ACTIVATIONS = {  # the form of each of Transformers' names
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh"], "tanh gelu"),
    **dict.fromkeys(["silu", "swish"], "silu"),
    "relu": "relu",
}


class Linear(NamedTuple):
    integers: NDArray[np.int8]  # [inputs, outputs]
    columns: NDArray[np.float32]  # [3, outputs]: the scale of each column's weights, their sum, and the bias


def can_quantise(network: Any) -> bool:
    """Return whether `Weights` can hold this Transformers model."""
    config = network.config
    return (
        config.model_type in ARCHITECTURES
        and _activation(config) in _ACTIVATIONS
        and not getattr(config, "is_decoder", False)
        and network.num_parameters() <= _MAX_PARAMETERS
    )


def layer_modules(network: Any) -> list[dict[str, Any]]:
    """Return the torch modules of each layer, under names that all the architectures share."""
    is_distilbert = network.config.model_type == "distilbert"
    layers = network.transformer.layer if is_distilbert else network.encoder.layer
    paths = _DISTILBERT_MODULES if is_distilbert else _BERT_MODULES
    return [{name: layer.get_submodule(path) for name, path in paths.items()} for layer in layers]


@dataclass(frozen=True)
class Weights:
    """Arrays by name. A norm has shape [2, width], for its gain and its bias."""

    arrays: dict[str, NDArray[Any]]

    @classmethod
    def quantise(cls, network: Any) -> Self:
        embeddings, layers = network.embeddings, layer_modules(network)
        first_position = getattr(embeddings, "padding_idx", -1) + 1  # RoBERTa counts on from its padding token
        words, types = _array(embeddings.word_embeddings.weight), getattr(embeddings, "token_type_embeddings", None)
        arrays: dict[str, NDArray[Any]] = {
            "layers": np.array(len(layers)),
            "heads": np.array(network.config.num_attention_heads),
            "epsilon": np.array(embeddings.LayerNorm.eps),
            "activation": np.array(_FORMS.index(_ACTIVATIONS[_activation(network.config)])),
            "words": words + _array(types.weight)[0] if types else words,
            "positions": _array(embeddings.position_embeddings.weight)[first_position:],
            "first_norm": _norm(embeddings.LayerNorm),
        }
        for number, modules in enumerate(layers):
            arrays |= {f"{number}.{name}": _norm(modules[name]) for name in ("attention_norm", "last_norm")}
            for name, parts in PRODUCTS.items():
                linear = _quantised([modules[part] for part in parts])
                arrays[f"{number}.{name}"], arrays[f"{number}.{name}.columns"] = linear
        return cls(arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(load_file(path))

    def save(self, path: Path) -> None:
        save_file(self.arrays, path)

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.arrays[name]

    @property
    def activation(self) -> str:
        return _FORMS[int(self["activation"])]

    def embed(self, tokens: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return the embeddings of tokens with shape [chunks, tokens], before their norm."""
        return np.asarray(self["words"][tokens] + self["positions"][: tokens.shape[1]])

    def linear(self, layer: int, name: str) -> Linear:
        return Linear(self[f"{layer}.{name}"], self[f"{layer}.{name}.columns"])


def _activation(config: Any) -> str:
    return str(config.activation if config.model_type == "distilbert" else config.hidden_act)


def _array(weights: Any) -> NDArray[np.float32]:
    return np.asarray(weights.detach().float().cpu().numpy())


def _norm(module: Any) -> NDArray[np.float32]:
    return np.stack([_array(module.weight), _array(module.bias)])


def _quantised(modules: list[Any]) -> Linear:
    """Join linear layers side by side, and quantise each column."""
    weights = np.concatenate([_array(module.weight) for module in modules]).T
    bias = np.concatenate([_array(module.bias) for module in modules])
    scales = np.maximum(np.abs(weights).max(0) / MAX_WEIGHT, MIN_SCALE)
    integers = np.ascontiguousarray(np.rint(weights / scales), np.int8)
    return Linear(integers, np.array([scales, integers.sum(0) * scales, bias], np.float32))
