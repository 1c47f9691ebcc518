"""Write the page that shows whether scores came true, by month or by another column."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes

from forechart.report.alarms import ALARM_HEADER, ALARM_METRICS
from forechart.report.blocks import Block, Figure, Panel, Paragraph, Section, Table, capitalised, with_interval
from forechart.report.common_sections import cutoff_suffix
from forechart.report.comparison import Comparison
from forechart.report.figure_style import (
    GUIDE_LINE,
    ModelStyle,
    Rows,
    nth_style,
    styled_axes,
    to_svg,
)
from forechart.report.page import MAX_ROWS_ON_PAGE, write_figures_and_tables
from forechart.report.rendering import render
from forechart.results.findings import split_name
from forechart.results.left_out import IS_DEVELOPMENT, NOT_SHARED, UNMATCHED, UNSCORED, WITHOUT_OUTCOME
from forechart.results.one_label import NO_THRESHOLD
from forechart.results.periods import PERIODS
from forechart.results.shareable.comparison import ComparisonTables
from forechart.results.shareable.monitoring import ALL, MonitoringTables
from forechart.storage import write_text
from forechart.study.section import duration
from forechart.typed_tables import first_row, where

_HEADINGS = {
    "observed_over_expected": "Observed over expected",
    "auroc": "AUROC",
    "micro_auroc": "Micro-AUROC",
    "flag_rate": "Flag rate",
    "ppv": "Positive predictive value",
    "sensitivity": "Sensitivity",
}
_GUIDES = {"observed_over_expected": 1.0, "auroc": 0.5, "micro_auroc": 0.5}
_LEFT_OUT = {
    UNSCORED: "Moments with no score",
    WITHOUT_OUTCOME: "Predictions with no outcome",
    UNMATCHED: "Outcomes",
    NOT_SHARED: "Predictions not in every difference",
}
_COUNTS = ("subjects", "predictions", "observed", "expected")
_MAX_TICKS = 5
_MAX_GROUPS_DRAWN = 30
_MODEL_SPREAD = 0.4  # the fraction of a period over which its models are spread


@dataclass(frozen=True)
class MonitoringPage:
    """An evaluation's suppressed tables, with the words that go with them."""

    tables: MonitoringTables
    comparison: ComparisonTables
    by: str | None
    outcome: str  # what counts as one
    warnings: Sequence[str]
    limit: int
    synthetic: bool

    @property
    def is_comparison(self) -> bool:
        """Whether the page sets models side by side, and follows no scores over time or across groups."""
        return not self.by and self.comparison.metrics["model"].n_unique() > 1

    def write(self, folder: Path) -> None:
        """Write `report.html`, `figures/` and `tables/`."""
        places = self.tables.groups.select("split", "cutoff").unique(maintain_order=True)
        splits, cutoffs = (
            places["split"].unique(maintain_order=True),
            sorted(places["cutoff"].unique(), key=_time_order),
        )
        in_order = pl.col("split").cast(pl.Enum(splits)), pl.col("cutoff").cast(pl.Enum(cutoffs))
        places = places.sort(IS_DEVELOPMENT, pl.col("split") == ALL, *in_order)
        sections = [self._section(number, *place) for number, place in enumerate(places.iter_rows())]
        if compared := self._compared(places):
            sections.insert(len(sections) if self.by else 0, Section("performance", "Performance", compared))
        sections.append(Section("left_out", "Left out", [self._left_out()]))
        write_figures_and_tables([block for one in sections for block in one.blocks], folder, self.synthetic)
        write_text(
            folder / "report.html", render("monitoring.html", page=self, sections=sections, max_rows=MAX_ROWS_ON_PAGE)
        )

    def _compared(self, places: pl.DataFrame) -> list[Block]:
        """Return the tables for a paper. They have the splits that models were fitted on only if there is no other."""
        held_out = places.remove(IS_DEVELOPMENT)
        remark = (
            "Each model is scored on all its own moments."
            if held_out.height
            else "The models were fitted on these subjects."
        )
        models = self.comparison.metrics["model"].unique(maintain_order=True).to_list()
        shown = (held_out if held_out.height else places).rows()
        comparison = Comparison(self.comparison, shown, models, self._split_name, self.limit, remark=remark)
        tables = [*comparison.results(), *comparison.differences(), *comparison.repeats(), *comparison.subgroups()]
        return [*tables, *self._not_judged(shown)]

    def _not_judged(self, places: Sequence[tuple[str, ...]]) -> Iterator[Paragraph]:
        """Name the subgroups that are too small to show."""
        items = []
        for split, cutoff in places:
            names = where(self.comparison.too_few, split=split, cutoff=cutoff)["subgroup"].unique(maintain_order=True)
            place = ("" if split == ALL else self._split_name(split)) + cutoff_suffix(cutoff)
            items += [f"{name} ({place.removeprefix(', ')})" if place else name for name in names]
        if items:
            yield Paragraph(
                "Too few of their subjects have one of the outcomes.", "Groups that cannot be judged", items
            )

    def _split_name(self, split: str) -> str:
        """Name a split after its cross-validation, if every model has as many folds there."""
        folds = (
            where(self.comparison.folds, split=split).group_by("model").agg(pl.col("repeat").drop_nulls().n_unique())
        )
        models = where(self.comparison.metrics, split=split)["model"].n_unique()
        if folds.height == models and folds["repeat"].n_unique() == 1:
            return f"{folds['repeat'][0]}-fold cross-validation"
        return split_name(split)

    def _section(self, number: int, split: str, cutoff: str) -> Section:
        tables = self.tables.map(lambda table: where(table, split=split, cutoff=cutoff))
        suffix = f"_{number + 1}" if number else ""
        overall = where(tables.groups, group=ALL)
        caption = (
            "Expected is the sum of the probabilities, so observed over expected should be near 1. "
            "Under each figure is its 95% interval from resampling subjects."
        )
        if self.limit:
            caption += (
                f" A figure is withheld if it rests on {self.limit} subjects or fewer, or would reveal such a count."
            )
        blocks: list[Block] = [_table(f"overall{suffix}", "All predictions", "model", overall, tables, caption)]
        blocks += self._alarms(split, cutoff, suffix)
        if self.by:
            blocks += [*self._figure(tables, suffix), *self._by_group(tables, suffix)]
        title = "Observed and expected" if split == ALL else capitalised(self._split_name(split))
        return Section(f"results{suffix}", title + cutoff_suffix(cutoff), blocks)

    def _alarms(self, split: str, cutoff: str, suffix: str) -> Iterator[Table]:
        """Yield each model's false and true alarms, if it has one label and flags."""
        alarms = where(self.comparison.alarms, split=split, cutoff=cutoff)
        rows = [
            [model, *(with_interval(first_row(where(own, metric=metric))) for metric in ALARM_METRICS)]
            for (model,), own in alarms.group_by("model", maintain_order=True)
        ]
        if rows:
            caption = "These are at the prevalence that was observed. Under each figure is its 95% interval."
            yield Table(f"alarms_per_1000{suffix}", "Alarms per 1,000 predictions", ALARM_HEADER, rows, caption)

    def _by_group(self, tables: MonitoringTables, suffix: str) -> Iterator[Table]:
        groups = tables.groups.filter(pl.col("group") != ALL).sort("position", maintain_order=True)
        caption = ""
        if self.limit:
            pool = "its neighbours" if self.by in PERIODS else "the next smallest"
            caption = f"A row with 1 to {self.limit} subjects of either outcome is pooled with {pool}. "
        if groups["is_incomplete"].any():
            caption += "A star marks incomplete follow-up. Such predictions are left out, even if their outcome came."
        for number, ((model,), own) in enumerate(groups.group_by("model", maintain_order=True)):
            name = f"by_group{suffix}" + (f"_model_{number + 1}" if number else "")  # a model's name is the user's text
            yield _table(name, f"By {self.by}: {model}", "group", own, tables, caption, capitalised(str(self.by)))

    def _figure(self, tables: MonitoringTables, suffix: str) -> Iterator[Block]:
        groups = tables.groups.filter(pl.col("group") != ALL)
        points = tables.metrics.drop_nulls("value").join(groups, on=["model", "group"], maintain_order="left")
        if points.is_empty():
            yield Paragraph("There is no figure, as too few subjects have a known outcome of each kind.")
            return
        if self.by not in PERIODS:
            first = points["group"].unique(maintain_order=True).head(_MAX_GROUPS_DRAWN)
            points = points.filter(pl.col("group").is_in(first.implode()))
        titles = {"observed_rate": "Observed and expected rate", **_HEADINGS}
        panels = [
            self._panel(f"{metric}{suffix}", title, metric, points)
            for metric, title in titles.items()
            if metric in points["metric"]
        ]
        caption = (
            "Each line through a mark is its 95% interval. If the observed rate moves away from the expected one while "
            "the AUROC holds, recalibrate the model. If the AUROC falls, check the data, and then train it again."
        )
        yield Figure(f"By {self.by}", panels, caption)

    def _panel(self, name: str, title: str, metric: str, points: pl.DataFrame) -> Panel:
        """Draw one metric. Periods run from left to right, and other groups from the top down."""
        is_over_time = self.by in PERIODS
        models = self.tables.groups["model"].unique(maintain_order=True).to_list()
        rows = Rows(points["group"].unique(maintain_order=True).to_list(), 0.2 + 0.09 * len(models))
        shown = points.filter(
            pl.col("metric").is_in([metric, "expected_rate" if metric == "observed_rate" else metric])
        )
        with styled_axes(title, 3 if is_over_time else 1.1 + rows.inches) as axes:
            for (model, drawn), own in shown.group_by("model", "metric", maintain_order=True):
                number = models.index(model)
                offset = (number - (len(models) - 1) / 2) * (_MODEL_SPREAD / len(models) if is_over_time else 0.08)
                places = (
                    own["position"].to_numpy() if is_over_time else np.array([*map(rows.centres.get, own["group"])])
                )
                is_expected = drawn == "expected_rate"
                legend = f"{model}, expected" if is_expected else model
                _plot(axes, places + offset, own, nth_style(number), legend, is_expected, is_over_time)
            if metric in _GUIDES:
                (axes.axhline if is_over_time else axes.axvline)(_GUIDES[metric], **GUIDE_LINE)
            else:
                (axes.set_ylim if is_over_time else axes.set_xlim)(0, None)
            if is_over_time:
                _label_periods(axes, points["position"].to_numpy(), str(self.by))
            else:
                rows.label(axes)
            svg = to_svg(axes, "Synthetic data" if self.synthetic else "")
        numbers = shown.select("model", "group", "metric", pl.col("value", "low", "high").round_sig_figs(3))
        return Panel(name, title, svg, numbers)

    def _left_out(self) -> Block:
        rows = []
        for row in self.tables.left_out.iter_rows(named=True):
            place = ", ".join(row[name] for name in ("model", "split", "cutoff") if row[name] != ALL)
            rows.append([place, _LEFT_OUT[row["metric"]], row["reason"], row["count"]])
        if not rows:
            return Paragraph("Every prediction has a score and an outcome.")
        header = ["Model", "What", "Why", "Count"]
        return Table("left_out", "Left out of figures above", header, rows, text_columns=3)


def _time_order(cutoff: str) -> tuple[timedelta, str]:
    """Return a key that sorts cutoffs such as 6h and 1d by their time, and after them the others by their name."""
    try:
        return duration(cutoff), cutoff
    except ValueError:
        return timedelta.max, cutoff


def _table(
    name: str, title: str, key: str, groups: pl.DataFrame, tables: MonitoringTables, caption: str, first: str = "Model"
) -> Table:
    """Tabulate the counts and metrics of some groups. Columns that need a flag are left out if no model has one."""
    own = tables.metrics.join(groups, on=["model", "group"], how="semi")
    computed = own.filter(pl.col("reason").ne_missing(NO_THRESHOLD.reason))["metric"]
    metrics = [metric for metric in _HEADINGS if metric in computed]
    rows = []
    for group in groups.iter_rows(named=True):
        estimates = where(tables.metrics, model=group["model"], group=group["group"])
        counts = [group[count] or "" for count in _COUNTS] if group["subjects"] else ["not yet known", "", "", ""]
        cells = [_cell(first_row(where(estimates, metric=metric))) for metric in metrics]
        rows.append([group[key] + " *" * bool(group["is_incomplete"]), *counts, *cells])
    header = [first, *map(str.capitalize, _COUNTS), *(_HEADINGS[metric] for metric in metrics)]
    return Table(name, title, header, rows, caption)


def _cell(estimate: dict[str, Any] | None) -> str:
    return "no flag" if estimate and estimate["reason"] == NO_THRESHOLD.reason else with_interval(estimate)


def _plot(
    axes: Axes,
    places: np.ndarray,
    points: pl.DataFrame,
    style: ModelStyle,
    legend: str,
    is_expected: bool,
    is_over_time: bool,
) -> None:
    """Plot one model's estimates with their intervals or, if they are expected rates, as hollow marks."""
    values = points["value"].to_numpy()
    line_style = "--" if is_expected else style.line_style
    axes.plot(
        *((places, values) if is_over_time else (values, places)),
        color=style.colour,
        linestyle=line_style if is_over_time else "",
        linewidth=1.2,
        marker=style.marker,
        markersize=4,
        markerfacecolor="white" if is_expected else style.colour,
        gid=legend,
    )
    if not is_expected:
        low, high = points["low"].to_numpy(), points["high"].to_numpy()
        (axes.vlines if is_over_time else axes.hlines)(places, low, high, color=style.colour, linewidth=1.2, alpha=0.6)


def _label_periods(axes: Axes, positions: np.ndarray, by: str) -> None:
    """Label an axis whose positions count periods since the year 0."""
    first, last = int(np.floor(positions.min())), int(np.ceil(positions.max()))
    ticks = range(first, last + 1, (last - first) // _MAX_TICKS + 1)
    axes.set_xticks(ticks, [PERIODS[by].name(tick) for tick in ticks], size=8.5)
    axes.set_xlim(first - 0.5, last + 0.5)
