import os
import shutil
import subprocess
import sys
import warnings

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

from forechart import StudyError
from forechart.notes.config import EncoderConfig
from forechart.notes.encoder import TextEncoder
from forechart.notes.int8.format_1 import Format1Network
from forechart.notes.int8.network import Network
from forechart.notes.int8.probe import simulate_int8
from forechart.notes.int8.weights import Weights

GROUPS = [np.random.default_rng(0).integers(3, 50, shape) for shape in [(5, 3), (3, 21), (2, 100)]]


def random_network(architecture, **settings):
    """Two layers, with weights that are large enough for every part to matter."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 44, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 70}
    config = transformers.AutoConfig.for_model(architecture, vocab_size=50, hidden_dim=70, **sizes, **settings)
    network = transformers.AutoModel.from_config(config).eval().requires_grad_(False)
    for weights in network.parameters():
        weights += 0.2 * torch.randn_like(weights)
    return network


@pytest.mark.parametrize("architecture", ["bert", "roberta", "xlm-roberta", "distilbert"])
def test_the_network_rounds_as_its_simulation_does_and_alike_in_any_batch(architecture):
    network = random_network(architecture)
    fast = Network(Weights.quantise(network))
    for tokens, hidden in zip(GROUPS, fast(GROUPS), strict=True):
        exact, rounded = (states.numpy() for states in simulate_int8(network, torch.from_numpy(tokens)))
        assert np.linalg.norm(hidden - rounded) < np.linalg.norm(rounded - exact) < 0.1 * np.linalg.norm(exact)
        assert np.array_equal(next(fast([tokens[1:2]])), hidden[1:2])


@pytest.mark.parametrize("activation", ["gelu", "relu", "silu"])
def test_format_1_arithmetic_is_that_of_onnx_runtimes_quantiser(tmp_path, activation):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    network, plain, int8 = (
        random_network("bert", hidden_act=activation),
        tmp_path / "plain.onnx",
        tmp_path / "int8.onnx",
    )
    with warnings.catch_warnings(action="ignore"):
        options = {"dynamo": False, "input_names": ["tokens"], "dynamic_axes": {"tokens": {1: "length"}}}
        torch.onnx.export(HiddenStates(network).eval(), (torch.zeros(1, 9, dtype=torch.long),), plain, **options)
        quantize_dynamic(plain, int8, ["MatMul"], per_channel=True, reduce_range=True, weight_type=QuantType.QInt8)
    released = onnxruntime.InferenceSession(int8)
    for tokens, hidden in zip(GROUPS, Format1Network(Weights.quantise(network))(GROUPS), strict=True):
        assert np.array_equal(hidden[1:2], released.run(None, {"tokens": tokens[1:2]})[0])


class HiddenStates(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, tokens):
        return self.network(input_ids=tokens).last_hidden_state


def test_a_config_with_no_version_keeps_its_arithmetic_when_it_is_saved_again(encoder):
    new = TextEncoder.load(EncoderConfig(source=encoder, precision="int8"))
    saved = {"source": encoder, "weights": new._summary.format_1_fingerprint, "pooling": "mean", "precision": "int8"}
    old = TextEncoder.load(EncoderConfig.model_validate(saved))
    again = TextEncoder.load(EncoderConfig.model_validate_json(old.config.model_dump_json()))
    chunks = list(map(tuple, GROUPS[1]))
    assert np.array_equal(again.encode(chunks), old.encode(chunks))
    assert not np.array_equal(new.encode(chunks), old.encode(chunks))
    with pytest.raises(StudyError, match="not the one"):
        TextEncoder.load(EncoderConfig.model_validate(saved | {"version": 2}))


def test_an_encoder_with_outliers_stays_in_float32(encoder, tmp_path):
    assert TextEncoder.load(EncoderConfig(source=encoder)).config.precision == "int8"
    network = transformers.AutoModel.from_pretrained(shutil.copytree(encoder, tmp_path / "outliers"))
    layer = network.requires_grad_(False).encoder.layer[0]
    layer.intermediate.dense.bias[0], layer.output.dense.weight[:, 0] = 1000, 0
    layer.output.dense.weight *= 1000
    network.save_pretrained(tmp_path / "outliers")
    assert TextEncoder.load(EncoderConfig(source=str(tmp_path / "outliers"))).config.precision == "float32"


def test_a_second_start_needs_no_torch_and_a_damaged_cache_is_made_again(encoder, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    config = EncoderConfig(source=str(shutil.copytree(encoder, tmp_path / "encoder")), precision="int8")
    first = TextEncoder.load(config).encode([(0, 5, 2)])
    code = (
        "import sys; from forechart.notes.encoder import EncoderConfig, TextEncoder; "
        f"vector = TextEncoder.load({config!r}).encode([(0, 5, 2)]); "
        "print(vector.tobytes().hex(), 'torch' in sys.modules, 'transformers' in sys.modules)"
    )
    environment = os.environ | {"HF_ASSETS_CACHE": str(tmp_path / "assets")}
    printed = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert printed.stdout.split() == [first.tobytes().hex(), "False", "False"]

    for file in (tmp_path / "assets").glob("forechart/int8/default/*.*"):
        file.write_bytes(file.read_bytes()[:100])
    assert np.array_equal(TextEncoder.load(config).encode([(0, 5, 2)]), first)

    later = TextEncoder.load(config)
    shutil.rmtree(config.source)  # its weights have not been loaded
    stored = later.store_in(tmp_path / "model").located(tmp_path / "model", None)
    assert np.array_equal(TextEncoder.load(stored).encode([(0, 5, 2)]), first)


def test_freshly_compiled_kernels_give_the_same_bits_as_cached_ones(tmp_path):
    """The first command after an installation compiles them, and is often the one that trains a model."""
    code = """
import hashlib
from forechart.notes.config import EncoderConfig
from forechart.notes.encoder import TextEncoder
encoder = TextEncoder.load(EncoderConfig(source="sentence-transformers/all-MiniLM-L6-v2", precision="int8"))
print(hashlib.sha256(encoder.encode([tuple(range(first, first + 20)) for first in range(2000, 2400, 20)])).hexdigest())
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    fresh, cached = (subprocess.check_output([sys.executable, "-c", code], env=environment) for _ in range(2))
    assert list(tmp_path.rglob("kernels.gelu*.nbc"))
    assert fresh == cached
