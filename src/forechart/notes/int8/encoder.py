"""Encoding chunks with an int8 copy of a network, on several threads."""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError

from forechart.batching import slices_by_size
from forechart.notes.int8.format_1 import Format1Network
from forechart.notes.int8.network import Network
from forechart.notes.int8.weights import Weights
from forechart.notes.summary import cache_folder
from forechart.storage import atomic_write, file_fingerprint

_BATCH_TOKENS = 320  # enough for efficient matrix products, and few enough for the processor's cache


class Int8Encoder:
    """Runs an int8 copy of a network, which is cached. `load_network` is called only if that copy must be made."""

    def __init__(self, load_network: Callable[[], Any], fingerprint: str, version: int) -> None:
        code_fingerprint = file_fingerprint(Path(__file__).with_name("weights.py"))[:8]
        path = cache_folder() / f"{fingerprint}-{code_fingerprint}.safetensors"
        try:
            weights = Weights.load(path)
        except (OSError, SafetensorError):
            weights = Weights.quantise(load_network())
            with suppress(OSError, SafetensorError), atomic_write(path) as draft:  # a full disk only slows a start
                weights.save(draft)
        # The quicker network has one GELU, as the two forms differ by far less than int8 can show.
        is_quick = version > 1 and weights.activation.endswith("gelu")
        self._network = Network(weights) if is_quick else Format1Network(weights)
        self._width = weights["words"].shape[1]

    def encode(self, chunks: Sequence[tuple[int, ...]], pool: Callable[[Any, Any], Any]) -> NDArray[np.float16]:
        """Return one vector per chunk. `pool` takes hidden states and their mask."""
        vectors = np.empty((len(chunks), self._width), np.float16)

        def encode_batch(batch: list[int]) -> None:
            groups = [np.array(list(group)) for _, group in groupby((chunks[index] for index in batch), len)]
            pooled = [pool(hidden, np.ones(hidden.shape[:2], bool)) for hidden in self._network(groups)]
            vectors[batch] = np.concatenate(pooled)

        by_length = sorted(range(len(chunks)), key=lambda index: len(chunks[index]))
        batches = slices_by_size([len(chunks[index]) for index in by_length], _BATCH_TOKENS)
        with ThreadPoolExecutor(_thread_count()) as threads:
            list(threads.map(encode_batch, (by_length[batch] for batch in batches)))
        return vectors


def _thread_count() -> int:
    """Return as many threads as torch would use, without importing it."""
    if count_threads := getattr(sys.modules.get("torch"), "get_num_threads", None):
        return int(count_threads())
    with suppress(KeyError, ValueError):
        return max(1, int(os.environ["OMP_NUM_THREADS"]))
    import polars as pl

    return pl.thread_pool_size()
