"""What a task builds its cohort from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import polars as pl

from forechart.reading import ColumnSpec, Conventions, Rows, read_rows
from forechart.study import Study
from forechart.study.sql import Sql
from forechart.study.tasks import TaskSettings
from forechart.timeline import Timeline

S = TypeVar("S", bound=TaskSettings)

# Given a name, all that a table depends on besides the data, and a way to compute it, returns the table.
TableCache = Callable[[str, Any, Callable[[], pl.DataFrame]], pl.DataFrame]


def _uncached(_name: str, _key: Any, compute: Callable[[], pl.DataFrame]) -> pl.DataFrame:
    return compute()


# Given a table or query, the columns that are wanted and a name for messages, returns its rows.
Fetch = Callable[[Sql, ColumnSpec, str], pl.DataFrame]


@dataclass(frozen=True)
class CohortContext:
    study: Study
    timeline: Timeline  # as it was read, for outcomes
    prepared: Timeline  # as models may read it, for moments that must not show where something was removed
    conventions: Conventions
    single_split: str | None = None  # to validate a trained model, everyone is in this split
    left_out: pl.Series | None = None  # and the subjects that it was developed on are left out
    cached: TableCache = _uncached  # for slow passes over the data, which a resumed run need not repeat
    fetch: Fetch | None = None

    def rows(self, place: Path | Sql, spec: ColumnSpec, name: str) -> Iterator[Rows]:
        """Yield one of the task's tables in batches, counted in the ledger under `name`."""
        if isinstance(place, Path):
            return read_rows(place, spec, self.conventions, name)
        assert self.fetch
        return read_rows(self.fetch(place, spec, name), spec, self.conventions, name)

    def settings(self, kind: type[S]) -> S:
        """Return the study's [task] section, as its own type."""
        assert isinstance(self.study.task, kind)
        return self.study.task
