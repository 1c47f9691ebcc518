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
_MAX_PADDING = 256  # positions per batch; beyond this, another forward pass costs less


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
    """Yield groups of sequences of similar length, each within a budget of padded positions and of chunks.

    A sequence that exceeds a budget by itself forms a group of one.
    """
    group: list[Sequence] = []
    for sequence in sorted(sequences, key=lambda sequence: len(sequence.hours)):
        if group and not _fits([*group, sequence], positions, chunks):
            yield group
            group = []
        group.append(sequence)
    if group:
        yield group


def _fits(group: list[Sequence], max_positions: int, max_chunks: int | None) -> bool:
    """Return whether a group, whose last sequence is its longest, is small enough for one batch."""
    if max_chunks is not None and sum(len(sequence.chunks) for sequence in group) > max_chunks:
        return False
    padded_positions = len(group) * len(group[-1].hours)
    padding = padded_positions - sum(len(sequence.hours) for sequence in group)
    return padded_positions <= max_positions and padding <= _MAX_PADDING


def collate(sequences: list[Sequence], max_chunks: int, device: torch.device, dtype: torch.dtype) -> Batch:
    """Join sequences into one `Batch`, in which their positions are numbered end to end."""
    stay_lengths = np.array([len(sequence.hours) for sequence in sequences])
    stay_starts = np.cumsum(stay_lengths) - stay_lengths
    total_positions = stay_lengths.sum()

    def concatenate(field: str) -> NDArray[Any]:
        return np.concatenate([getattr(sequence, field) for sequence in sequences])

    def to_batch_positions(per_stay: list[Any]) -> Integers:
        return np.concatenate([np.add(local, start) for local, start in zip(per_stay, stay_starts, strict=True)])

    starts = to_batch_positions([window_starts(len(s.hours), s.chunk_position, max_chunks) for s in sequences])
    window_lengths = np.diff(starts, append=total_positions)
    window_of_position = np.repeat(np.arange(len(starts)), window_lengths)
    offset_in_window = np.arange(total_positions) - starts[window_of_position]

    chunk_position = to_batch_positions([sequence.chunk_position for sequence in sequences])
    first_chunk_of_window = np.searchsorted(chunk_position, starts)
    chunk_order = np.arange(len(chunk_position)) - first_chunk_of_window[window_of_position[chunk_position]]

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
        "windows": _padded_ranges(starts, window_lengths),
        "window_slot": window_of_position * window_lengths.max() + offset_in_window,
        "stays": _padded_ranges(stay_starts, stay_lengths),
        "moment_stay": np.repeat(np.arange(len(sequences)), [len(sequence.rows) for sequence in sequences]),
        "moment_position": concatenate("moment_position"),
    }
    return Batch(**{name: _to_tensor(array, device, dtype) for name, array in arrays.items()})


def _distinct_results(signals: Integers, values: NDArray[np.float32]) -> tuple[Integers, Integers]:
    """Return the first event with each distinct (signal, value) pair, and the pair's index for every event.

    Lab results repeat, so the network encodes each pair only once.
    """
    keys = (signals.astype(np.int64) << 32) | values.view(np.uint32)  # both halves of the pair in one integer
    _, first_event, pair_of_event = np.unique(keys, return_index=True, return_inverse=True)
    return first_event, pair_of_event


def _padded_ranges(starts: Integers, lengths: Integers) -> Integers:
    """Return one row of consecutive positions per range, padded on the right by repeating its last position."""
    offsets = np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
    rows: Integers = starts[:, None] + offsets
    return rows


def _to_tensor(array: NDArray[Any], device: torch.device, float_dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(array).to(device, float_dtype if array.dtype.kind == "f" else torch.int64)
