"""An encoder in 8-bit integers, on ONNX Runtime."""

import logging
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from huggingface_hub import cached_assets_path
from numpy.typing import NDArray

from forechart.storage import file_fingerprint, replacing

ARCHITECTURES = ("bert", "roberta", "xlm-roberta", "distilbert")


class _HiddenStates(torch.nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.network(input_ids=tokens).last_hidden_state


class QuantisedEncoder:
    """Dynamic quantisation takes its scale from the whole batch, so each chunk runs alone, on one thread."""

    def __init__(self, network: Any, fingerprint: str) -> None:
        exporter = file_fingerprint(Path(__file__))[:8]
        path = (
            cached_assets_path("forechart", "int8") / f"{fingerprint}-{exporter}.onnx"
        )  # weights only: no patient data
        if not path.exists():
            _export(network, path)
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def encode(self, chunks: Sequence[tuple[int, ...]], pooling: str) -> list[NDArray[np.float32]]:
        def vector(chunk: tuple[int, ...]) -> NDArray[np.float32]:
            ((hidden,),) = self._session.run(None, {"tokens": np.array([chunk], np.int64)})
            return np.array(hidden.mean(0) if pooling == "mean" else hidden[0 if pooling == "first" else -1])

        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            return list(threads.map(vector, chunks))


def _export(network: Any, path: Path) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    device, silenced = network.device, logging.root.manager.disable
    with replacing(path) as draft, warnings.catch_warnings(action="ignore"):
        floats = draft.with_name("float.onnx")
        logging.disable(logging.WARNING)
        try:
            example = (torch.zeros(1, 9, dtype=torch.long),)
            module = _HiddenStates(network.cpu()).eval()
            torch.onnx.export(
                module,
                example,
                floats,
                dynamo=False,
                input_names=["tokens"],
                dynamic_axes={"tokens": {1: "length"}},
            )
            # Seven-bit weights cannot overflow on processors without VNNI, so all give the same integers.
            quantize_dynamic(
                floats, draft, ["MatMul"], per_channel=True, reduce_range=True, weight_type=QuantType.QInt8
            )
        finally:
            logging.disable(silenced)
            network.to(device)
