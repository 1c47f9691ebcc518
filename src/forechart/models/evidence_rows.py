"""The rows with which a model explains one moment and label."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from forechart.models.estimator import EVIDENCE

BASELINE, REMAINDER = "baseline", "other"  # the modalities of the starting point, and of the summed weak evidence
RESULT_SEPARATOR = "; "  # in the detail of a draw
_MAX_ROWS = 40  # of one sort, per moment and label
_RESULTS_SHOWN = 3


class EvidenceRow(NamedTuple):
    """A row of `EVIDENCE`, less its moment and label."""

    modality: str
    source: str
    detail: str
    share: float
    events: list[int]
    start: int | None = None
    stop: int | None = None
    signal: str | None = None


def baseline_row(logit: float) -> EvidenceRow:
    return EvidenceRow(BASELINE, "Starting point", "", logit, [])


def strongest(shares: NDArray[np.float64], count: int = _MAX_ROWS) -> NDArray[np.intp]:
    """Return the places of the shares that are large enough to get a row of their own."""
    ranked = np.argsort(-np.abs(shares), kind="stable")[:count]
    places: NDArray[np.intp] = np.sort(ranked[shares[ranked] != 0])
    return places


def remainder_rows(shares: NDArray[np.float64], named: NDArray[np.intp]) -> list[EvidenceRow]:
    """Return one row for all the shares that are not `named`, if there are any."""
    if np.count_nonzero(shares) == np.count_nonzero(shares[named]):
        return []
    return [EvidenceRow(REMAINDER, "Weaker evidence", "", np.delete(shares, named).sum(), [])]


def as_evidence(table: Sequence[tuple[Any, ...]]) -> pl.DataFrame:
    """Make a table of `EVIDENCE` from its rows. Polars is slow to read lists row by row, so `events` goes apart."""
    columns = dict(zip(EVIDENCE, zip(*table, strict=True) if table else [()] * len(EVIDENCE), strict=True))
    events = columns.pop("events")
    counts = np.fromiter(map(len, events), np.int64, len(events))
    flat = pl.Series(list(chain.from_iterable(events)), dtype=pl.UInt32)
    lists = pa.LargeListArray.from_arrays(np.append(0, counts.cumsum()), flat.to_arrow())
    return pl.DataFrame(columns | {"events": pl.Series(lists)}, schema_overrides=EVIDENCE).select(*EVIDENCE)


def in_whole_charts(evidence: pl.DataFrame, rows: NDArray[np.intp]) -> pl.DataFrame:
    """Renumber the `events` of evidence from a part of some charts. `rows` are as `Charts.only` returns them."""
    renumbered = pl.element().replace_strict(np.arange(len(rows)), rows, return_dtype=pl.UInt32)
    return evidence.with_columns(pl.col("events").list.eval(renumbered))


def with_one_baseline(evidence: pl.DataFrame) -> pl.DataFrame:
    """Add up the starting points of several models' evidence into the first, for each moment and label."""
    is_baseline, group = pl.col("modality") == BASELINE, ["row", "label", "modality"]
    summed = evidence.with_columns(
        share=pl.when(is_baseline).then(pl.col("share").sum().over(group)).otherwise("share")
    )
    return summed.filter(~is_baseline | (pl.int_range(pl.len()).over(group) == 0))


def first_results(detail: str) -> str:
    """Shorten a draw's detail to its first few results, which are those that drove the score."""
    results = detail.split(RESULT_SEPARATOR)
    if len(results) > _RESULTS_SHOWN + 1:
        results[_RESULTS_SHOWN:] = [f"and {len(results) - _RESULTS_SHOWN} more"]
    return RESULT_SEPARATOR.join(results)
