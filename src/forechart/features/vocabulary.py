"""The signals and note types that a network knows, and how it scales their values."""

from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy.special import ndtri

from forechart.features import MAGNITUDE_BINS
from forechart.features.signals import OLDEST_AGE, Signal, SignalStats

AGE = Signal(key="AGE", code="AGE", kind="demographic", name="Age", numeric=True, static=False)
_MAX_SIGNALS = 2000
_MAX_NOTE_TYPES = 32
_MIN_RANK = 0.001  # a rank of 0 or 1 would have an infinite normal score
_AGE_RANKS = (0.02, 0.98)  # of a newborn and of the oldest age, with a straight line between them


class Scale(BaseModel, frozen=True):
    """A signal's quantile transform: its quantiles in training, and the fraction of results below each."""

    values: list[float]
    ranks: list[float]

    @classmethod
    def fit(cls, sample: NDArray[np.float32]) -> Self:
        """Estimate the quantiles from a sample. Tied values take their mid-rank."""
        ordered = np.sort(sample)
        values = np.unique(np.quantile(ordered, np.linspace(0, 1, MAGNITUDE_BINS + 1), method="nearest"))
        mid_ranks = (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / 2
        return cls(values=values.tolist(), ranks=(mid_ranks / len(ordered)).round(5).tolist())

    def __call__(self, raw: NDArray[np.floating]) -> tuple[NDArray[np.floating], NDArray[np.integer]]:
        """Return normal scores and equal-frequency bins. Values outside the training range get the extreme ones."""
        ranks = np.interp(raw, self.values, self.ranks, left=0, right=1).clip(_MIN_RANK, 1 - _MIN_RANK)
        return ndtri(ranks), (ranks * MAGNITUDE_BINS).astype(np.int32)


class Vocabulary(BaseModel, frozen=True):
    """The signals and note types that have an embedding, with the scale of each numeric signal."""

    signals: list[Signal]
    scales: dict[str, Scale]
    note_types: list[Signal]  # any other type shares one more embedding

    @classmethod
    def fit(cls, stats: SignalStats, labs: set[str] | None, *, age: bool) -> Self:
        """Keep the commonest signals and note types. `labs` holds the keys of the labs to keep, or None for all."""
        note_types = [signal for signal in stats.signals if signal.kind == "note"]
        signals = [signal for signal in stats.signals if signal.kind != "note"]
        if labs is not None:
            signals = [signal for signal in signals if signal.kind != "lab" or signal.key in labs]
        signals = signals[:_MAX_SIGNALS]
        scales = {signal.key: Scale.fit(stats.values[signal.key]) for signal in signals if signal.numeric}
        if age:
            signals.append(AGE)
            scales[AGE.key] = Scale(values=[0, OLDEST_AGE], ranks=list(_AGE_RANKS))
        return cls(signals=signals, scales=scales, note_types=note_types[:_MAX_NOTE_TYPES])

    def scaled(
        self, signals: NDArray[np.int32], raw: NDArray[np.floating]
    ) -> tuple[NDArray[np.float32], NDArray[np.int16]]:
        """Return each event's normal score and bin, or 0 and -1 where it has no value."""
        values, bins = np.zeros(len(signals), np.float32), np.full(len(signals), -1, np.int16)
        order = np.argsort(signals, kind="stable")
        present, starts = np.unique(signals[order], return_index=True)
        rows_per_signal = np.split(order, starts[1:])
        for index, rows in zip(present, rows_per_signal, strict=False):
            if index >= 0 and (scale := self.scales.get(self.signals[index].key)):
                values[rows], bins[rows] = scale(raw[rows])
        return values, bins
