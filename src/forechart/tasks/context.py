"""What a task builds its cohort from."""

from dataclasses import dataclass
from typing import TypeVar

import polars as pl

from forechart.reading import Conventions
from forechart.study import Study
from forechart.study.tasks import TaskSettings
from forechart.timeline import Timeline

S = TypeVar("S", bound=TaskSettings)


@dataclass(frozen=True)
class CohortContext:
    study: Study
    timeline: Timeline  # as it was read, for outcomes
    prepared: Timeline  # as models may read it, for moments that must not show where something was removed
    conventions: Conventions
    single_split: str | None = None  # to validate a trained model, everyone is in this split
    left_out: pl.Series | None = None  # and the subjects that it was developed on are left out

    def settings(self, kind: type[S]) -> S:
        """Return the study's [task] section, as its own type."""
        assert isinstance(self.study.task, kind)
        return self.study.task
