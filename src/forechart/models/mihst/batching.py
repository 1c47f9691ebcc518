"""Putting sequences into batches, and cutting each into the windows of the Extended Context Algorithm."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from forechart.features.sequences import Integers, Sequence
from forechart.models.mihst.network.mihst import Batch

WINDOW_POSITIONS = 1024  # labs alone never fill a window with chunks, and attention is quadratic
_MOST_PADDING = 256  # positions; beyond this, another pass costs less


def window_starts(positions: int, chunk_position: Integers, max_chunks: int) -> list[int]:
    """A window stays open until one chunk too many arrives, so every event falls in exactly one."""
    starts = [0]
    while True:
        one_too_many = np.searchsorted(chunk_position, starts[-1]) + max_chunks
        full_at = chunk_position[one_too_many] if one_too_many < len(chunk_position) else positions
        if (following := min(int(full_at), starts[-1] + WINDOW_POSITIONS)) >= positions:
            return starts
        starts.append(following)


def by_size(sequences: Iterable[Sequence], positions: int, chunks: int | None = None) -> Iterator[list[Sequence]]:
    """Groups of like length, within a budget of padded positions and of chunks."""
    group: list[Sequence] = []
    for sequence in sorted(sequences, key=lambda sequence: len(sequence.hours)):
        too_many = chunks is not None and sum(len(other.chunks) for other in (*group, sequence)) > chunks
        padding = sum(len(sequence.hours) - len(other.hours) for other in group)
        if group and (too_many or padding > _MOST_PADDING or (len(group) + 1) * len(sequence.hours) > positions):
            yield group
            group = []
        group.append(sequence)
    if group:
        yield group


def _padded(starts: Integers, lengths: Integers) -> Integers:
    rows: Integers = starts[:, None] + np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
    return rows


def collate(sequences: list[Sequence], max_chunks: int, device: torch.device, dtype: torch.dtype) -> Batch:
    def joined(name: str, shifts: Integers | None = None) -> NDArray[Any]:
        parts = [getattr(sequence, name) for sequence in sequences]
        return np.concatenate(
            parts if shifts is None else [part + shift for part, shift in zip(parts, shifts, strict=True)]
        )

    lengths = np.array([len(sequence.hours) for sequence in sequences])
    firsts = np.cumsum(lengths) - lengths
    starts = np.concatenate(
        [
            np.add(window_starts(len(s.hours), s.chunk_position, max_chunks), at)
            for s, at in zip(sequences, firsts, strict=True)
        ]
    )
    window_lengths = np.diff(starts, append=lengths.sum())
    window_of = np.repeat(np.arange(len(starts)), window_lengths)
    chunk_position = joined("chunk_position", firsts)

    # Labs repeat, so each distinct result is encoded once.
    signals, values = joined("signals"), joined("values")
    _, distinct, result_of = np.unique(
        signals.astype(np.int64) << 32 | values.view(np.uint32), return_index=True, return_inverse=True
    )
    arrays = {
        "signals": signals[distinct],
        "values": values[distinct],
        "bins": joined("bins")[distinct],
        "event_result": result_of,
        "event_position": joined("event_position", firsts),
        "chunks": joined("chunks"),
        "chunk_position": chunk_position,
        "chunk_type": joined("chunk_type"),
        "chunk_order": np.arange(len(chunk_position))
        - np.searchsorted(chunk_position, starts)[window_of[chunk_position]],
        "hours": joined("hours"),
        "windows": _padded(starts, window_lengths),
        "window_slot": window_of * window_lengths.max() + np.arange(lengths.sum()) - starts[window_of],
        "stays": _padded(firsts, lengths),
        "moment_stay": np.repeat(np.arange(len(sequences)), [len(sequence.rows) for sequence in sequences]),
        "moment_position": joined("moment_position"),
    }
    return Batch(
        **{
            name: torch.from_numpy(array).to(device, dtype if array.dtype.kind == "f" else torch.int64)
            for name, array in arrays.items()
        }
    )
