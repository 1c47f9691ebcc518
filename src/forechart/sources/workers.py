"""Parse a source's batches in this process or on a cluster's workers, with the same result.

A batch may depend on what earlier ones showed: the order of day and month, the decimal mark, the UTC offset, or a
code's name. A worker starts from what was known when its batch was sent. Its outcome is taken if the batches before it
have shown nothing since that could change it. Otherwise, and if it failed, the batch is parsed again here. So every
error comes from this process, at the row where a local run would stop.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

import polars as pl

from forechart.cluster import Held, try_on_workers
from forechart.progress import step
from forechart.reading import ColumnSpec, Rows
from forechart.reading.column import EvidenceByFile
from forechart.reading.inference import add_evidence, reads_alike
from forechart.reading.tables import BatchLayout, TableReader
from forechart.sources.context import SourceContext
from forechart.timeline import TableAccount

Item = TypeVar("Item")
Result = TypeVar("Result")
# Parses an item, whose cells may come as frames, into the context. It must not refer to any other context.
_Work = Callable[[SourceContext, EvidenceByFile, Item, list[pl.DataFrame]], Result]


def add_rows(context: SourceContext, table: str, spec: ColumnSpec, add: Callable[[SourceContext, Rows], None]) -> None:
    """Call `add` on each batch of a table, as `map_rows` does."""
    for _ in map_rows(context, table, spec, add):
        pass


def map_rows(
    context: SourceContext, table: str, spec: ColumnSpec, parse: Callable[[SourceContext, Rows], Result]
) -> Iterator[Result]:
    """Call `parse` on each batch of a table, on the cluster if there is one, and yield its results in order.

    It may add to the context that it is given. Anything else that it finds out, it must return.
    """
    if not context.uses_workers:
        yield from (parse(context, rows) for rows in context.rows_by_spec(table, spec))
    elif parts := context.parts_of(table):
        reader = TableReader.of(parts, spec, table, context.subjects)
        account, footers = context.ledger.table(table), TableAccount()
        batches = reader.batches_on_workers(parts, context.data.encoding, footers)
        with step(f"Reading {table}") as advance:
            for results, height in _map_on_workers(context, partial(_parse_batch, reader, parse), batches):
                yield from results
                advance(height)
        account.add(footers)


def _parse_batch(
    reader: TableReader,
    parse: Callable[[SourceContext, Rows], Result],
    context: SourceContext,
    evidence: EvidenceByFile,
    layout: BatchLayout,
    frames: list[pl.DataFrame],
) -> tuple[list[Result], int]:
    rows = reader.rows(layout, frames, context.conventions, evidence)
    if not rows.frame.height:
        return [], 0
    return [parse(context, context.checked(rows, reader.spec))], rows.frame.height


def map_batches(
    context: SourceContext, parse: Callable[[SourceContext, Item], Result], batches: Iterable[Item]
) -> Iterator[Result]:
    """Call `parse` on each batch of a source that has no tables, as `map_rows` does."""
    if not context.uses_workers:
        return (parse(context, batch) for batch in batches)
    return _map_on_workers(
        context, lambda own, _evidence, batch, _frames: parse(own, batch), ((one, []) for one in batches)
    )


def _map_on_workers(
    context: SourceContext, work: _Work[Item, Result], batches: Iterable[tuple[Item, Sequence[Held[pl.DataFrame]]]]
) -> Iterator[Result]:
    """Do the `work` on each batch, and leave the context as if they had been parsed here, one after another."""
    evidence: EvidenceByFile = {}
    jobs = ((_Job(item, deepcopy(evidence), set(context.ledger.offsets)), frames) for item, frames in batches)
    attempt = partial(_attempt, context.fork(dict(context.dictionary)), work)
    for job, frames, outcome in try_on_workers(attempt, jobs):
        if outcome and _still_holds(outcome, job, context, evidence):
            add_evidence(evidence, job.evidence, outcome.evidence)
            context.merge(outcome.context)
            yield outcome.result
        else:
            yield work(context, evidence, job.item, [frame.get() for frame in frames])


@dataclass(frozen=True)
class _Job(Generic[Item]):
    """A batch, with what earlier batches had shown when it was sent."""

    item: Item
    evidence: EvidenceByFile
    offsets: set[int | None]


@dataclass(frozen=True)
class _Outcome(Generic[Result]):
    result: Result
    context: SourceContext  # with only what the batch added
    evidence: EvidenceByFile  # after the batch
    looked_up: dict[str, str | None]  # the names that it took from earlier batches, or did not find there


class _WatchedDictionary(dict[str, str]):
    """A dictionary of codes that records which entries a batch adds, and which others it looks up."""

    def __init__(self, entries: dict[str, str]) -> None:
        super().__init__(entries)
        self.added: dict[str, str] = {}
        self.looked_up: dict[str, str | None] = {}

    def update(self, *entries: Any, **named: str) -> None:
        added = dict(*entries, **named)
        self.added |= added
        super().update(added)

    def get(self, code: str, default: Any = None) -> Any:
        if code not in self.added:
            self.looked_up[code] = super().get(code)
        return super().get(code, default)


def _attempt(
    template: SourceContext, work: _Work[Item, Result], job: _Job[Item], frames: list[pl.DataFrame]
) -> _Outcome[Result]:
    dictionary, evidence = _WatchedDictionary(template.dictionary), deepcopy(job.evidence)
    context = template.fork(dictionary)
    context.ledger.offsets |= job.offsets
    result = work(context, evidence, job.item, frames)
    context.writer.flush()
    return _Outcome(
        result, replace(context, dictionary=dictionary.added, subjects=None), evidence, dictionary.looked_up
    )


def _still_holds(outcome: _Outcome[Any], job: _Job[Any], context: SourceContext, evidence: EvidenceByFile) -> bool:
    """Check whether a batch would have been parsed alike with all that is known now."""
    return (
        len(context.ledger.offsets | outcome.context.ledger.offsets) <= 1
        and reads_alike(evidence, job.evidence, outcome.evidence)
        and all(context.dictionary.get(code) == name for code, name in outcome.looked_up.items())
    )
