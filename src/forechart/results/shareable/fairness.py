"""Suppress the figures of each subgroup in the pooled test splits, and name the groups that are too small to judge.

A sensitivity or a false-alarm rate amounts to two counts: the flagged and the unflagged predictions of one outcome.
A reader could subtract the groups that are shown from the whole, or the splits that are shown from the pool. Wherever
that would leave a small count, one more rate is given as a range.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from forechart.results.fairness import FALSE_ALARM_RATE
from forechart.results.findings import Findings
from forechart.results.shareable import estimates
from forechart.results.shareable.estimates import ESTIMATE, Row
from forechart.results.shareable.plan import Plan
from forechart.results.subgroups import MIN_SUBJECTS_TO_JUDGE, OTHERS, reading_order
from forechart.results.suppression import WITHHELD
from forechart.timeline.schema import DEMOGRAPHICS
from forechart.typed_tables import FLAG, TEXT, Tables, table, where

_CELLS = {"sensitivity": ("true_positives", "false_negatives"), FALSE_ALARM_RATE: ("false_positives", "true_negatives")}
_LOW_RATE = 0.1
_MIN_PREDICTIONS_FOR_THREE_DECIMALS = 2000


@dataclass(frozen=True)
class FairnessTables(Tables):
    """What may be shown of the subgroups. The row of everyone has no `characteristic` and no `group`."""

    metrics: pl.DataFrame = table(
        model=TEXT, characteristic=TEXT, group=TEXT, metric=TEXT, **ESTIMATE, reason=TEXT, is_worse=FLAG
    )
    too_small: pl.DataFrame = table(characteristic=TEXT, group=TEXT)  # a null `group` stands for those too rare to name
    unrecorded: pl.DataFrame = table(characteristic=TEXT)  # which the data has for nobody


class _Cells(NamedTuple):
    """The predictions of one outcome."""

    flagged: int
    unflagged: int

    @classmethod
    def total(cls, parts: Iterable["_Cells"]) -> "_Cells":
        return cls(*map(sum, zip((0, 0), *parts, strict=True)))


def fairness_tables(findings: Findings, plan: Plan, too_small: pl.DataFrame) -> FairnessTables:
    """Suppress `MetricTables.fairness`. `too_small` has the splits and cutoffs whose own metrics are hidden."""
    small_splits = set(where(too_small, cutoff=findings.cutoffs[0])["split"])
    rows = findings.results.fairness
    if rows.is_empty():
        return FairnessTables()
    has_one_label = len(findings.labels) == 1
    negatives = pl.col("subjects") - pl.col("positive_subjects") if has_one_label else pl.col("subjects")
    is_alone_and_small = len(findings.test_splits) == 1 and findings.test_splits[0] in small_splits
    least = max(MIN_SUBJECTS_TO_JUDGE, plan.suppression.limit + 1)
    parts = pl.col("subgroup").str.splitn(": ", 2).struct
    rows = rows.with_columns(
        characteristic=pl.when(pl.col("subgroup") != "all").then(parts[0]),
        group=parts[1],
        negatives=negatives,
        is_judged=(pl.min_horizontal("positive_subjects", negatives) >= least) & (not is_alone_and_small),
    )
    # A group that is nearly everyone differs from everyone only through the few who are not in it.
    rest = [pl.col(count).max().over("model") - pl.col(count) for count in ("positive_subjects", "negatives")]
    rows = rows.with_columns(pl.col("is_worse") & (pl.min_horizontal(rest) >= least))
    shown: list[Row] = []
    for model in findings.trained:
        own = where(rows, model=model.name)
        by_key = {_key(row): row for row in _aurocs(where(own, metric=findings.headline_metric), plan)}
        for metric in _CELLS:
            hidden = _hidden_in_splits(findings, plan, small_splits, model.name, metric)
            by_key |= {_key(row): row for row in _rates(where(own, metric=metric), hidden, plan.suppression.limit)}
        judged = (by_key[_key(row)] for row in own.filter("is_judged").iter_rows(named=True))
        shown += (row | {"is_worse": row["is_worse"] and row["form"] != WITHHELD} for row in judged)
    recorded = findings.data.characteristics["characteristic"]
    return FairnessTables.from_rows(
        metrics=shown,
        too_small=_too_small(where(rows, model=rows["model"][0]), findings, plan.suppression.limit),
        unrecorded=[(name,) for name in ("age", *DEMOGRAPHICS) if name not in recorded],
    )


def _key(row: Row) -> tuple[str, str]:
    return row["subgroup"], row["metric"]


def _aurocs(rows: pl.DataFrame, plan: Plan) -> Iterator[Row]:
    hides_a_matched_group = plan.is_matched and not rows["is_judged"].all()
    for row in rows.filter("is_judged").iter_rows(named=True):
        # Controls are a multiple of cases, so the number of decimals would narrow the cases down.
        sizes = (
            [plan.suppression.limit + 1] * 2 if hides_a_matched_group else [row["positive_subjects"], row["negatives"]]
        )
        yield estimates.auroc_of_hidden_counts(row, sizes[0], sizes[1], plan.suppression)


def _hidden_in_splits(findings: Findings, plan: Plan, small_splits: set[str], model: str, metric: str) -> _Cells:
    """Add up the cells behind a rate in those of the pooled splits whose own rate the report hides."""
    hidden = []
    for row in where(findings.results.confusion, model=model, cutoff=findings.cutoffs[0]).iter_rows(named=True):
        cells = _cells(row, metric)
        if row["split"] in findings.test_splits and (row["split"] in small_splits or plan.suppression.is_small(*cells)):
            hidden.append(cells)
    return _Cells.total(hidden)


def _cells(row: Row, metric: str) -> _Cells:
    return _Cells(*(row[name] or 0 for name in _CELLS[metric]))


def _rates(rows: pl.DataFrame, in_splits: _Cells, limit: int) -> Iterator[Row]:
    """Yield one rate of everyone and of each group that is judged. Each characteristic's groups add up to everyone."""
    for groups in rows.partition_by("characteristic"):
        by_name = {row["subgroup"]: row for row in groups.iter_rows(named=True)}
        cells = {name: _cells(row, row["metric"]) for name, row in by_name.items()}
        judged = [name for name, row in by_name.items() if row["is_judged"]]
        exact = [name for name in judged if min(cells[name]) > limit]
        in_groups = _Cells.total(own for name, own in cells.items() if name not in exact)
        # The rest of the whole adds to what a reader can work out of a group, and the rest of the pool takes from it.
        secrets = {sign: own for sign, own in ((1, in_groups), (-1, in_splits)) if any(own) and min(own) <= limit}
        largest = max(exact, key=lambda name: sum(cells[name]), default=None)
        for name in judged:
            row = by_name[name]
            if row["value"] is None or not limit:
                yield estimates.exact(row)
            elif name not in exact:
                yield _near_an_end(row, cells[name], limit)
            elif name == largest and secrets:
                yield _in_range(row, _possible_rates(cells[name], secrets, limit), decimals=2)
            else:
                needs_three = row["value"] < _LOW_RATE and sum(cells[name]) >= _MIN_PREDICTIONS_FOR_THREE_DECIMALS
                yield estimates.rounded(row, 3 if needs_three else 2)


def _near_an_end(row: Row, cells: _Cells, limit: int) -> Row:
    """Give a rate that has a small cell as a range, in tenths so that its ends do not tell the group's size."""
    if max(cells) <= limit:
        return estimates.withheld(row)
    reach = limit / sum(cells)
    return _in_range(row, (0, reach) if cells.flagged <= limit else (1 - reach, 1), decimals=1)


def _possible_rates(cells: _Cells, secrets: Mapping[int, _Cells], limit: int) -> tuple[float, float]:
    """Return the lowest and highest rate that a group could have, were each small hidden cell from 0 to `limit`.

    The ends depend only on sums that a reader could work out anyway, so they do not narrow a hidden cell down.
    """
    least, most = list(cells), list(cells)
    for sign, hidden in secrets.items():
        changes = [sorted((sign * cell, sign * (cell - limit))) for cell in hidden]
        for side in (0, 1):
            if hidden[side] > limit:  # the group's size is then no secret, so this cell mirrors the other
                changes[side] = [-change for change in reversed(changes[1 - side])]
            least[side] = max(0, least[side] + changes[side][0])
            most[side] += changes[side][1]
    return least[0] / (least[0] + most[1]), most[0] / (most[0] + least[1])


def _in_range(row: Row, ends: Sequence[float], decimals: int) -> Row:
    """Give a rate as a range whose ends are rounded outward."""
    scale = 10**decimals
    outward = math.floor(ends[0] * scale) / scale, math.ceil(ends[1] * scale) / scale
    return estimates.in_range(row, outward) | {"decimals": decimals}


def _too_small(rows: pl.DataFrame, findings: Findings, limit: int) -> Iterator[tuple[str, str | None]]:
    """Yield the groups that are not judged. One that few subjects of the whole study are in is not named."""
    in_study = findings.data.characteristics.group_by("characteristic", group="value", maintain_order=True).agg(
        pl.col("subjects").sum()
    )
    for (characteristic,), values in in_study.group_by("characteristic", maintain_order=True):
        tested = where(rows, characteristic=characteristic)
        sizes = dict(tested.select("group", "subjects").iter_rows())
        for value, subjects in values.select("group", "subjects").iter_rows():
            if value in sizes or OTHERS not in sizes:  # or else it is among those others
                sizes[value] = max(subjects, sizes.get(value, 0))
        judged = set(tested.filter("is_judged")["group"])
        if tested.is_empty():  # all who were tested have one value, which is judged with everyone
            judged = set(_tested_values(findings, characteristic)) if rows["is_judged"].any() else set()
        left = sorted(set(sizes) - judged, key=reading_order) if len(sizes) > 1 else []
        yield from ((characteristic, value) for value in left if sizes[value] > limit)
        if any(sizes[value] <= limit for value in left):
            yield characteristic, None


def _tested_values(findings: Findings, characteristic: str) -> pl.Series:
    counts = where(findings.data.characteristics, characteristic=characteristic)
    return counts.filter(pl.col("split").is_in(findings.test_splits))["value"]
