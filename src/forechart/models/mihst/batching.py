"""Grouping sequences into batches, and cutting each into the windows of the Extended Context Algorithm."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from forechart.features.sequences import Integers, Sequence
from forechart.models.mihst.network.mihst import Batch

# The longest window. Attention is quadratic, and a stay with only labs never reaches the limit on chunks.
WINDOW_POSITIONS = 1024


def window_starts(positions: int, chunk_position: Integers, max_chunks: int) -> list[int]:
    """Return the first position of each attention window of one sequence.

    A window stays open until one chunk too many arrives, so every event falls in exactly one window.
    """
    starts = [0]
    while True:
        first_excess_chunk = np.searchsorted(chunk_position, starts[-1]) + max_chunks
        next_start = starts[-1] + WINDOW_POSITIONS
        if first_excess_chunk < len(chunk_position):
            next_start = min(next_start, int(chunk_position[first_excess_chunk]))
        if next_start >= positions:
            return starts
        starts.append(next_start)


def group_by_length(
    sequences: Iterable[Sequence], positions: int, chunks: int | None = None
) -> Iterator[list[Sequence]]:
    """Yield groups of sequences of similar length, each within a budget of positions and of chunks.

    A sequence that exceeds a budget by itself forms a group of one.
    """
    group: list[Sequence] = []
    total_positions = total_chunks = most_steps = 0
    for sequence in sorted(sequences, key=lambda sequence: len(sequence.hours)):
        steps = min(len(sequence.rows), len(sequence.hours))  # of the running softmax, which pads them
        size = max(total_positions + len(sequence.hours), (len(group) + 1) * max(most_steps, steps))
        if group and (size > positions or (chunks is not None and total_chunks + len(sequence.chunks) > chunks)):
            yield group
            group, total_positions, total_chunks, most_steps = [], 0, 0, 0
        group.append(sequence)
        total_positions += len(sequence.hours)
        total_chunks += len(sequence.chunks)
        most_steps = max(most_steps, steps)
    if group:
        yield group


def collate(sequences: list[Sequence], max_chunks: int, device: torch.device, dtype: torch.dtype) -> Batch:
    """Join sequences into one `Batch`, in which their positions are numbered end to end."""
    stay_lengths = np.array([len(sequence.hours) for sequence in sequences])
    stay_starts = np.cumsum(stay_lengths) - stay_lengths

    def concatenate(field: str) -> NDArray[Any]:
        return np.concatenate([getattr(sequence, field) for sequence in sequences])

    def to_batch_positions(per_stay: list[Any]) -> Integers:
        return np.concatenate([np.add(local, start) for local, start in zip(per_stay, stay_starts, strict=True)])

    starts = to_batch_positions([window_starts(len(s.hours), s.chunk_position, max_chunks) for s in sequences])
    chunk_position = to_batch_positions([sequence.chunk_position for sequence in sequences])
    first_chunk_of_window = np.searchsorted(chunk_position, starts)
    window_of_chunk = np.searchsorted(starts, chunk_position, side="right") - 1
    chunk_order = np.arange(len(chunk_position)) - first_chunk_of_window[window_of_chunk]

    signals, values = concatenate("signals"), concatenate("values")
    distinct, event_result = _distinct_results(signals, values)
    arrays = {
        "signals": signals[distinct],
        "values": values[distinct],
        "bins": concatenate("bins")[distinct],
        "event_result": event_result,
        "event_position": to_batch_positions([sequence.event_position for sequence in sequences]),
        "chunks": concatenate("chunks"),
        "chunk_position": chunk_position,
        "chunk_type": concatenate("chunk_type"),
        "chunk_order": chunk_order,
        "hours": concatenate("hours"),
        "stay_starts": stay_starts,
        "moment_position": to_batch_positions([sequence.moment_position for sequence in sequences]),
    }
    tensors = {name: _to_tensor(array, device, dtype) for name, array in arrays.items()}
    return Batch(**tensors, window_lengths=np.diff(starts, append=stay_lengths.sum()).tolist())


def _distinct_results(signals: Integers, values: NDArray[np.float32]) -> tuple[Integers, Integers]:
    """Return the first event with each distinct (signal, value) pair, and the pair's index for every event.

    Lab results repeat, so the network encodes each pair only once.
    """
    keys = (signals.astype(np.int64) << 32) | values.view(np.uint32)  # both halves of the pair in one integer
    _, first_event, pair_of_event = np.unique(keys, return_index=True, return_inverse=True)
    return first_event, pair_of_event


def _to_tensor(array: NDArray[Any], device: torch.device, float_dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(array).to(device, float_dtype if array.dtype.kind == "f" else torch.int64)
