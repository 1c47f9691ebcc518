"""The signals and note types that a network knows, and how it scales their values."""

from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy.special import ndtri

from forechart.features.bins import MAGNITUDE_BINS
from forechart.features.signals import OLDEST_AGE, Signal, SignalStats

AGE = Signal(key="AGE", code="AGE", kind="demographic", name="Age", numeric=True, static=False)
_MOST_SIGNALS = 2000
_MOST_NOTE_TYPES = 32
_LOWEST_RANK = 0.001


class Scale(BaseModel, frozen=True):
    """A signal's quantiles in training: values, and the share of results below each."""

    values: list[float]
    ranks: list[float]

    @classmethod
    def fit(cls, sample: NDArray[np.float32]) -> Self:
        ordered = np.sort(sample)
        values = np.unique(np.quantile(ordered, np.linspace(0, 1, MAGNITUDE_BINS + 1), method="nearest"))
        middles = (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / 2
        return cls(values=values.tolist(), ranks=(middles / len(ordered)).round(5).tolist())

    def __call__(self, raw: NDArray[np.floating]) -> tuple[NDArray[np.floating], NDArray[np.integer]]:
        """Normal scores and equal-frequency bins. Values beyond those of training get the end ones."""
        ranks = np.interp(raw, self.values, self.ranks, left=0, right=1).clip(_LOWEST_RANK, 1 - _LOWEST_RANK)
        return ndtri(ranks), (ranks * MAGNITUDE_BINS).astype(np.int32)


class Vocabulary(BaseModel, frozen=True):
    signals: list[Signal]
    scales: dict[str, Scale]
    note_types: list[Signal]  # any other type shares one more embedding

    @classmethod
    def fit(cls, survey: SignalStats, labs: set[str] | None, *, age: bool) -> Self:
        events = [s for s in survey.signals if s.kind != "note" and (labs is None or s.kind != "lab" or s.key in labs)]
        signals = events[:_MOST_SIGNALS]
        scales = {signal.key: Scale.fit(survey.values[signal.key]) for signal in signals if signal.numeric}
        if age:
            signals.append(AGE)
            scales[AGE.key] = Scale(values=[0, OLDEST_AGE], ranks=[0.02, 0.98])
        note_types = [signal for signal in survey.signals if signal.kind == "note"][:_MOST_NOTE_TYPES]
        return cls(signals=signals, scales=scales, note_types=note_types)

    def scaled(
        self, signals: NDArray[np.int32], raw: NDArray[np.floating]
    ) -> tuple[NDArray[np.float32], NDArray[np.int16]]:
        """Each event's normal score and bin; 0 and -1 where it has no value."""
        values, bins = np.zeros(len(signals), np.float32), np.full(len(signals), -1, np.int16)
        order = np.argsort(signals, kind="stable")
        present, starts = np.unique(signals[order], return_index=True)
        for number, rows in zip(present, np.split(order, starts[1:]), strict=False):
            if number >= 0 and (scale := self.scales.get(self.signals[number].key)):
                values[rows], bins[rows] = scale(raw[rows])
        return values, bins
