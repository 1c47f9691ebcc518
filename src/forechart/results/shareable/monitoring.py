"""Turn predictions with their outcomes into tables by month, or by another column, that may be shared.

A patient recurs, so a count is small if few subjects are behind it, however many predictions it counts. A month
with a small count is pooled with its neighbours, so the months add up to the total and no remainder is left.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import polars as pl

from forechart.results.assess import AssessmentSettings
from forechart.results.differences import COMPARED_METRICS
from forechart.results.left_out import AWAITS_FOLLOW_UP, UNSCORED
from forechart.results.monitoring import EVALUATED, monitoring_metrics
from forechart.results.periods import PERIODS
from forechart.results.shareable import estimates
from forechart.results.shareable.estimates import ESTIMATE, Row
from forechart.results.subgroups import OTHERS
from forechart.results.suppression import WITHHELD, Suppression
from forechart.results.tables import PLACE
from forechart.typed_tables import FLAG, NUMBER, TEXT, Tables, table, where

ALL = "all"
_COUNTS = ("predictions", "observed", "expected", "flagged")
_BLURRED_DECIMALS = 2
_OF_THE_CONFUSION = {"ppv", "sensitivity", "specificity"}
_OF_MONITORING = ("observed_rate", "expected_rate", "observed_over_expected", "flag_rate")


@dataclass(frozen=True)
class MonitoringTables(Tables):
    """What may be shown of an evaluation. A `group` is "all", a period or value, or several of those together."""

    groups: pl.DataFrame = table(
        **PLACE,
        group=TEXT,
        position=NUMBER,  # among the periods, or the middle of those that were pooled
        is_incomplete=FLAG,  # some of its predictions still await their outcomes
        subjects=TEXT,
        predictions=TEXT,
        observed=TEXT,
        expected=TEXT,
    )
    metrics: pl.DataFrame = table(**PLACE, group=TEXT, metric=TEXT, **ESTIMATE, reason=TEXT)
    left_out: pl.DataFrame = table(**PLACE, metric=TEXT, reason=TEXT, count=TEXT)


def shareable_monitoring(
    rows: pl.DataFrame,
    metrics: pl.DataFrame,
    by: str | None,
    settings: AssessmentSettings,
    suppression: Suppression,
) -> MonitoringTables:
    """Suppress an evaluation. `rows` are the predictions, with their `group` if there is a `by`."""
    parts = []
    for values, own in rows.group_by(*PLACE, maintain_order=True):
        place = dict(zip(PLACE, values, strict=True))
        model = _OneModel(own, where(metrics, **place), by, settings, suppression)
        parts.append(model.tables().map(partial(_placed, place=place)))
    return MonitoringTables.concat([*parts, MonitoringTables.from_rows(left_out=_left_out(metrics, suppression))])


def _placed(table: pl.DataFrame, place: Row) -> pl.DataFrame:
    return table.with_columns(**{name: pl.lit(value) for name, value in place.items()})


def has_small_cell(rows: pl.DataFrame, cell: Sequence[str], suppression: Suppression) -> bool:
    """Return whether few subjects are behind some combination of these columns' values."""
    return suppression.is_small(*rows.group_by(cell).agg(pl.col("subject_id").n_unique())["subject_id"])


@dataclass(frozen=True)
class _OneModel:
    """One model's predictions in one split and cutoff, and their exact metrics."""

    rows: pl.DataFrame
    metrics: pl.DataFrame
    by: str | None
    settings: AssessmentSettings
    suppression: Suppression

    def tables(self) -> MonitoringTables:
        evaluated = self.rows.filter(EVALUATED)
        cells = evaluated.select("group", "subject_id", "outcome", "flag").unique()
        if cells.is_empty() or self._is_small(cells, "outcome"):
            return MonitoringTables.from_rows(groups=[self._too_small(cells), *self._waiting(set(cells["group"]))])
        pools = self._pools(cells) if self.by else {}
        name_of = {value: name for name, values in pools.items() for value in values}
        cells = cells.with_columns(pl.col("group").replace(name_of))

        by_group = {ALL: where(self.metrics, subgroup=ALL)}
        for name, values in pools.items():
            by_group[name] = where(self.metrics, subgroup=f"{self.by}: {values[0]}")
            if len(values) > 1:
                pooled = evaluated.filter(pl.col("group").is_in(values))
                by_group[name] = monitoring_metrics(pooled, pl.lit(name), self.settings)
        no_rate = self._withheld(cells, list(pools), set(), "flag")
        no_confusion = self._withheld(cells, list(pools), no_rate, "flag", "outcome")
        at_half = evaluated.select("subject_id", "outcome", pl.col("score") >= 0.5)
        groups: list[Row] = []
        metrics: list[Row] = []
        for name, exact in by_group.items():
            groups.append(self._counts(name, pools.get(name, []), exact))
            hidden = {"flag_rate"} if name in no_rate else set()
            hidden |= _OF_THE_CONFUSION if name in no_confusion else set()
            hidden |= {"micro_f1", "macro_f1"} if name == ALL and self._is_small(at_half, "score", "outcome") else set()
            metrics += self._estimates(name, exact, hidden)
        return MonitoringTables.from_rows(groups=[*groups, *self._waiting(set(name_of))], metrics=metrics)

    def _is_small(self, cells: pl.DataFrame, *columns: str) -> bool:
        return has_small_cell(cells, columns, self.suppression)

    def _too_small(self, cells: pl.DataFrame) -> Row:
        if cells.is_empty():
            return {"group": ALL, "subjects": "0", "predictions": "0"}
        return {"group": ALL} | dict.fromkeys(["subjects", "predictions", "observed", "expected"], WITHHELD)

    def _pools(self, cells: pl.DataFrame) -> dict[str, list[str]]:
        """Pool the groups until none has few subjects with either outcome, and return the pools by name."""

        def is_small(values: list[str]) -> bool:
            return self._is_small(cells.filter(pl.col("group").is_in(values)), "outcome")

        if self.by not in PERIODS:
            sizes = cells.group_by("group", "outcome").agg(pl.col("subject_id").n_unique())
            sizes = sizes.group_by("group").agg(pl.col("subject_id").min()).sort("subject_id", "group")
            pool = [value for value, size in sizes.iter_rows() if self.suppression.is_small(size) or value == OTHERS]
            apart = sizes.filter(~pl.col("group").is_in(pool))["group"].to_list()
            while is_small(pool):
                pool.append(apart.pop(0))
            named = {f"'{value}'" if value == ALL else value: [value] for value in sorted(apart)}
            return named | ({OTHERS: pool} if pool else {})

        runs: list[list[str]] = []
        for period in cells["group"].unique().sort():
            if runs and is_small(runs[-1]):
                runs[-1].append(period)
            else:
                runs.append([period])
        while is_small(runs[-1]):
            runs[-2:] = [runs[-2] + runs[-1]]
        return {run[0] if len(run) == 1 else f"{run[0]} to {run[-1]}": run for run in runs}

    def _withheld(self, cells: pl.DataFrame, names: list[str], already: set[str], *columns: str) -> set[str]:
        """Return the groups that have a small cell, and enough others that the total does not give their sum away."""

        def is_small(groups: set[str]) -> bool:
            return self._is_small(cells.filter(pl.col("group").is_in(list(groups))), *columns)

        hidden = already | {name for name in names if is_small({name})}
        if ALL in hidden or self._is_small(cells, *columns):
            return hidden | {ALL}
        for name in names:
            if is_small(hidden):
                hidden.add(name)
        return hidden

    def _counts(self, name: str, values: list[str], exact: pl.DataFrame) -> Row:
        predictions, observed, expected = (where(exact, metric=metric).row(0, named=True) for metric in _COUNTS[:3])
        rows = self.rows.filter(pl.col("group").is_in(values)) if values else self.rows
        return {
            "group": name,
            "position": self._position(rows) if values else None,
            "is_incomplete": self.by in PERIODS and bool(values) and self._awaits(rows),
            "subjects": self.suppression.count(predictions["subjects"]),
            "predictions": self.suppression.count(round(predictions["value"])),
            "observed": self.suppression.count(round(observed["value"])),
            "expected": self._expected(expected["value"]),
        }

    def _expected(self, expected: float | None) -> str:
        """Format a sum of probabilities. It counts nobody, but beside a rate it would tell a blurred count."""
        if expected is None:
            return ""
        return f"about {float(f'{expected:.2g}'):,.0f}" if self.suppression.blurs else f"{expected:,.1f}"

    def _position(self, rows: pl.DataFrame) -> float | None:
        """Return the middle of the periods of these rows."""
        position = pl.col("position")
        return rows.select((position.min() + position.max()) / 2).item() if self.by in PERIODS else None

    def _awaits(self, rows: pl.DataFrame) -> bool:
        subjects = rows.filter(unknown_because=AWAITS_FOLLOW_UP)["subject_id"].n_unique()
        return subjects > self.suppression.limit

    def _waiting(self, shown: set[str]) -> Iterator[Row]:
        """Yield the periods in which no outcome is known yet."""
        if self.by in PERIODS:
            for (period,), rows in self.rows.sort("group").group_by("group", maintain_order=True):
                if period not in shown and self._awaits(rows):
                    yield {"group": period, "position": self._position(rows), "is_incomplete": True}

    def _estimates(self, name: str, exact: pl.DataFrame, hidden: set[str]) -> Iterator[Row]:
        shown = [*_OF_MONITORING, *_OF_THE_CONFUSION, *COMPARED_METRICS]
        for row in exact.filter(pl.col("metric").is_in(shown)).iter_rows(named=True):
            row |= {"group": name}
            if row["metric"] in hidden and row["value"] is not None:
                yield estimates.withheld(row)
            else:
                yield estimates.rounded(row, _BLURRED_DECIMALS) if self.suppression.blurs else estimates.exact(row)


def _left_out(metrics: pl.DataFrame, suppression: Suppression) -> Iterator[Row]:
    """Yield what is in no metric. A total that leaves a small count beside one of these is blurred."""
    counts = where(metrics, subgroup=ALL).filter(pl.col("reason").is_not_null(), pl.col("value").is_not_null())
    for row in counts.iter_rows(named=True):
        if not suppression.is_small(row["subjects"]):
            yield row | {"count": suppression.count(round(row["value"]))}
            continue
        is_ours = row["metric"] != UNSCORED  # a file's own words may name someone
        yield row | {
            "count": f"of ≤{suppression.limit} subjects",
            "reason": row["reason"] if is_ours else "a rare reason",
        }
