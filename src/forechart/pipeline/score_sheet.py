"""Every moment's scores and ranks, kept on disk: no rank is known until all are scored, and they may be billions."""

from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.models.adjustment import Floats

CELL = np.dtype([("score", np.float64), ("probability", np.float64), ("rank", np.uint32)])  # a rank of 0 is none


class ScoreSheet:
    """A matrix of cells by label and moment, of which one label's row at a time is mapped into memory."""

    def __init__(self, path: Path, labels: int, moments: int) -> None:
        self._path, self._labels, self._moments = path, labels, moments
        unscored = np.full(moments, np.array((np.nan, np.nan, 0), CELL)).tobytes()
        # Writing every cell now makes a full disk an error. In a mapped file it would kill the process.
        with path.open("wb") as file:
            for _ in range(labels):
                file.write(unscored)

    def of_label(self, label: int) -> NDArray[np.void]:
        """Return one label's cells, which may be written to."""
        return np.memmap(self._path, CELL, "r+", offset=label * self._moments * CELL.itemsize, shape=self._moments)

    def write(self, moments: NDArray[np.integer], scores: Floats, probabilities: Floats) -> None:
        """Store matrices that have a row for each of these moments."""
        for label in range(self._labels):
            cells = self.of_label(label)
            cells["score"][moments], cells["probability"][moments] = scores[:, label], probabilities[:, label]

    def read(self, first: int, stop: int) -> NDArray[np.void]:
        """Return the cells of consecutive moments, by moment and then by label."""
        block = np.empty((stop - first, self._labels), CELL)
        for label in range(self._labels):
            block[:, label] = self.of_label(label)[first:stop]
        return block.ravel()


def as_frame(cells: NDArray[np.void]) -> pl.DataFrame:
    return pl.DataFrame({name: np.ascontiguousarray(cells[name]) for name in ("score", "probability", "rank")})
