"""Training sequences on disk, so that the size of a cohort does not decide the memory needed."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load, save

from forechart.features.sequences import Sequence


class _IndexEntry(NamedTuple):
    """Where one sequence lies in the file."""

    first_moment: int  # the sort key
    offset: int  # in bytes
    size: int


class SequenceStore:
    """A read-only list of sequences in a temporary file.

    Sequences are ordered by their first moments, so the order does not depend on which shards they came from.
    """

    def __init__(self, sequences: Iterable[Sequence], folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed by `close`)
        entries = []
        for sequence in sequences:
            content = save({name: np.ascontiguousarray(array) for name, array in vars(sequence).items()})
            entries.append(_IndexEntry(int(sequence.rows.min()), self._file.tell(), len(content)))
            self._file.write(content)
        self._index = sorted(entries)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, number: int) -> Sequence:
        entry = self._index[number]
        self._file.seek(entry.offset)
        return Sequence(**load(self._file.read(entry.size)))

    def close(self) -> None:
        """Close the file, which deletes it."""
        self._file.close()
