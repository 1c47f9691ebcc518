"""Training sequences on disk, so that the size of a cohort does not decide the memory needed."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from forechart.features.sequences import Sequence


class SequenceStore:
    """In the order of their first moments, whichever shards they came from."""

    def __init__(self, sequences: Iterable[Sequence], folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed by `close`)
        places = []
        for sequence in sequences:
            content = save({name: np.ascontiguousarray(array) for name, array in vars(sequence).items()})
            places.append((int(sequence.rows.min()), self._file.tell(), len(content)))
            self._file.write(content)
        self._places = sorted(places)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, number: int) -> Sequence:
        _, start, size = self._places[number]
        self._file.seek(start)
        return Sequence(**load(self._file.read(size)))

    def close(self) -> None:
        self._file.close()
