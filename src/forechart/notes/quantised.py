"""A text encoder quantised to 8-bit integers, which runs on the CPU with ONNX Runtime."""

import logging
import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from huggingface_hub.constants import HF_ASSETS_CACHE
from numpy.typing import NDArray

from forechart.caches import can_write, spare_folder
from forechart.storage import atomic_write, file_fingerprint

ARCHITECTURES = ("bert", "roberta", "xlm-roberta", "distilbert")
_LOG_ERRORS_ONLY = 3  # ONNX Runtime's severity level
_EXAMPLE_TOKENS = 9  # the length of the input that is traced; the exported model takes any length


class _HiddenStates(torch.nn.Module):
    """A Transformers model as a plain function from tokens to hidden states, which ONNX can export."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.network(input_ids=tokens).last_hidden_state


class QuantisedEncoder:
    """Runs an int8 copy of a network, which is exported on first use and then cached.

    Dynamic quantisation takes its scale from the whole batch, so each chunk runs alone, on one thread.
    """

    def __init__(self, network: Any, fingerprint: str) -> None:
        code_fingerprint = file_fingerprint(Path(__file__))[:8]
        folder = Path(HF_ASSETS_CACHE).expanduser() / "forechart/int8/default"  # it holds weights, and no patient data
        name = f"{fingerprint}-{code_fingerprint}.onnx"
        path = folder / name if os.access(folder / name, os.R_OK) or can_write(folder) else spare_folder() / name
        if not path.exists():
            _export(network, path)
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = _LOG_ERRORS_ONLY
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def encode(self, chunks: Sequence[tuple[int, ...]], pooling: str) -> list[NDArray[np.float32]]:
        """Return one vector per chunk: the mean of its hidden states, the first or the last."""

        def encode_chunk(chunk: tuple[int, ...]) -> NDArray[np.float32]:
            ((hidden,),) = self._session.run(None, {"tokens": np.array([chunk], np.int64)})
            if pooling == "mean":
                return np.array(hidden.mean(0))
            return np.array(hidden[0] if pooling == "first" else hidden[-1])

        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            return list(threads.map(encode_chunk, chunks))


def _export(network: Any, path: Path) -> None:
    """Export the network to ONNX, and write it to `path` with its matrix multiplications in int8."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    device, disabled_log_level = network.device, logging.root.manager.disable
    with atomic_write(path) as draft, warnings.catch_warnings(action="ignore"):
        float_path = draft.with_name("float.onnx")
        logging.disable(logging.WARNING)
        try:
            example = (torch.zeros(1, _EXAMPLE_TOKENS, dtype=torch.long),)
            module = _HiddenStates(network.cpu()).eval()
            torch.onnx.export(
                module,
                example,
                float_path,
                dynamo=False,
                input_names=["tokens"],
                dynamic_axes={"tokens": {1: "length"}},
            )
            # Seven-bit weights cannot overflow on processors without VNNI, so all give the same integers.
            quantize_dynamic(
                float_path, draft, ["MatMul"], per_channel=True, reduce_range=True, weight_type=QuantType.QInt8
            )
        finally:
            logging.disable(disabled_log_level)
            network.to(device)
