"""Training examples: sequences with their outcomes, and the weight of each cutoff in the loss."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forechart.errors import StudyError
from forechart.features.sequences import Sequence
from forechart.models.mihst.store import SequenceStore
from forechart.study.models import MihstSettings
from forechart.timeline import Cohort

_HEAVIEST_WEIGHT = 0.6


def cutoff_weights(scheme: str | dict[str, float], cutoffs: tuple[str, ...]) -> dict[str, float]:
    """The paper's four schemes, for any number of cutoffs, or the user's own weights. They sum to 1."""
    if isinstance(scheme, dict):
        if set(scheme) - set(cutoffs) or not sum(scheme.values()):
            raise StudyError("loss_weights must give weight to the task's cutoffs.", f"They are: {', '.join(cutoffs)}.")
        return {cutoff: scheme.get(cutoff, 0) / sum(scheme.values()) for cutoff in cutoffs}
    if scheme == "equal" or len(cutoffs) == 1:
        return dict.fromkeys(cutoffs, 1 / len(cutoffs))
    heaviest = 1.0 if scheme == "none" else _HEAVIEST_WEIGHT
    rest = dict.fromkeys(cutoffs, (1 - heaviest) / (len(cutoffs) - 1))
    return rest | {cutoffs[0 if scheme == "first" else -1]: heaviest}


@dataclass(frozen=True)
class Examples:
    sequences: SequenceStore
    cohort: Cohort
    weights: NDArray[np.float64]  # by moment

    def draw(self, number: int, random: np.random.Generator, max_chunks: int, settings: MihstSettings) -> Sequence:
        """Return one training sequence, with a random sample of its chunks and events."""
        sequence = self.sequences[number].thinned(random, max_chunks, settings.event_dropout)
        if settings.early_moments and self.cohort.outcomes_are_the_stays and len(self.cohort.cutoffs) > 1:
            return sequence.with_an_early_moment(random)
        return sequence

    def targets(self, group: list[Sequence], device: torch.device) -> tuple[Tensor, Tensor]:
        rows = np.concatenate([sequence.rows for sequence in group])
        outcomes = torch.from_numpy(self.cohort.outcomes[rows].toarray())
        return outcomes.to(device), torch.from_numpy(self.weights[rows]).float().to(device)
