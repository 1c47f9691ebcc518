"""Training examples: sequences with their outcomes, and the weight of each cutoff in the loss."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forechart.errors import StudyError
from forechart.features.sequences import Sequence
from forechart.models.mihst.settings import MihstSettings
from forechart.models.mihst.store import SequenceStore
from forechart.timeline import Cohort
from forechart.timeline.cohort import ADDED_MOMENT_WEIGHT, OPEN_STAY

_MAIN_CUTOFF_WEIGHT = 0.6


def cutoff_weights(scheme: str | dict[str, float], cutoffs: tuple[str, ...]) -> dict[str, float]:
    """Return each cutoff's weight in the loss. The weights sum to 1.

    `scheme` is the user's own weights, or one of the paper's four schemes, extended to any number of cutoffs.
    """
    if isinstance(scheme, dict):
        total = sum(scheme.values())
        if set(scheme) - set(cutoffs) or not total:
            raise StudyError("loss_weights must give weight to the task's cutoffs.", f"They are: {', '.join(cutoffs)}.")
        return {cutoff: scheme.get(cutoff, 0) / total for cutoff in cutoffs}
    if scheme == "equal" or len(cutoffs) == 1:
        return dict.fromkeys(cutoffs, 1 / len(cutoffs))
    main_cutoff = cutoffs[0] if scheme == "first" else cutoffs[-1]
    main_weight = 1.0 if scheme == "none" else _MAIN_CUTOFF_WEIGHT
    other_weight = (1 - main_weight) / (len(cutoffs) - 1)
    return dict.fromkeys(cutoffs, other_weight) | {main_cutoff: main_weight}


def moment_weights(scheme: str | dict[str, float], cutoffs: tuple[str, ...], cohort: Cohort) -> NDArray[np.float64]:
    """Return each moment's weight in the loss: its cutoff's, or a fixed one if the study has no such cutoff."""
    weights = cutoff_weights(scheme, cutoffs)
    only_the_end_counts = len(cutoffs) > 1 and weights.get("end") == 1
    weights[OPEN_STAY] = 0 if only_the_end_counts else ADDED_MOMENT_WEIGHT
    weights.setdefault("end", ADDED_MOMENT_WEIGHT)
    return np.array([weights[cutoff] for cutoff in cohort.moments["cutoff"]])


@dataclass(frozen=True)
class Examples:
    """One split's sequences, with the outcome and the weight of each of their moments."""

    sequences: SequenceStore
    cohort: Cohort
    weights: NDArray[np.float64]  # per moment
    never_dropped: NDArray[np.int64]  # the signals that event dropout leaves alone

    def draw(self, number: int, random: np.random.Generator, max_chunks: int, settings: MihstSettings) -> Sequence:
        """Return one training sequence, with a random sample of its chunks and events."""
        return self.sequences[number].subsample(random, max_chunks, settings.event_dropout, self.never_dropped)

    def targets(self, group: list[Sequence], device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the outcomes and the loss weights of these sequences' moments."""
        rows = np.concatenate([sequence.rows for sequence in group])
        outcomes = torch.from_numpy(self.cohort.outcomes[rows].toarray())
        return outcomes.to(device), torch.from_numpy(self.weights[rows]).float().to(device)
