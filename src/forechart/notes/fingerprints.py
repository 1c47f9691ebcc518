"""Fingerprints by which a model recognises its encoder, however that has been copied or saved again."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from tokenizers import Tokenizer

from forechart.storage import fingerprint

_SAMPLES_PER_TENSOR = 4096
# Settings that change the vectors but not the weights' shapes
_NETWORK_SETTINGS = ("model_type", "num_attention_heads", "hidden_act", "layer_norm_eps", "attention_window")
_LATIN_AND_GREEK = [*range(0x180), *range(0x391, 0x3A2), *range(0x3A3, 0x3CA)]
_TOKENIZER_PROBES = (
    " ".join(f"a{chr(code)}B {chr(code)}" for code in _LATIN_AND_GREEK),
    "Pt's BP 128/76,\tHbA1c 7.25%...  can't\r\n\r\n\u2265 10\u00a0mg \u2013 \ufb01brosis e\u0301 \u75bc\u75db ",
    " " + "ab" * 40,
    "ab" * 80,
)


def encoder_fingerprint(network: Any, tokenizer: Tokenizer) -> str:
    """Hash every weight, the settings that the weights do not show, and the tokenizer."""
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        weights = list(threads.map(_tensor_digest, _used_weights(network)))
    settings = [getattr(network.config, name, None) for name in _NETWORK_SETTINGS]
    return fingerprint(weights, settings, _tokenizer_behaviour(tokenizer))


def format_1_fingerprint(network: Any, vocabulary: dict[str, int]) -> str:
    """Hash the vocabulary and an evenly spaced sample of each weight tensor, as format-1 models recorded them."""
    digest = hashlib.sha256()
    for weights in _used_weights(network):
        digest.update(weights[:: max(1, len(weights) // _SAMPLES_PER_TENSOR)].float().cpu().numpy().tobytes())
    digest.update(repr(sorted(vocabulary.items())).encode())
    return digest.hexdigest()


def _used_weights(network: Any) -> list[torch.Tensor]:
    """Return the flattened tensors, less the pooler's, which is unused, and random where a checkpoint has none."""
    return [weights.flatten() for name, weights in sorted(network.state_dict().items()) if "pooler" not in name]


def _tensor_digest(weights: torch.Tensor) -> str:
    return hashlib.sha256(weights.cpu().contiguous().view(torch.uint8).numpy().data).hexdigest()


def _tokenizer_behaviour(tokenizer: Tokenizer) -> list[Any]:
    """Return the vocabulary with its merges or scores, and the tokens of the vocabulary itself and of awkward text.

    The other rules are known by their effect, since each release of the libraries writes them down differently.
    """
    model = json.loads(tokenizer.to_str())["model"]
    vocabulary = sorted(tokenizer.get_vocab().items())
    texts = [" ".join(word for word, _ in vocabulary), *_TOKENIZER_PROBES]
    tokenizer.encode_special_tokens = True
    tokens = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
    return [vocabulary, model.get("vocab"), model.get("merges"), tokens]
