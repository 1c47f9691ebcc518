"""Draw each kind of figure as an SVG panel, together with the numbers behind it."""

from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
import polars as pl
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from forechart.report.blocks import Panel
from forechart.report.figure_style import (
    GREYS,
    GUIDE_LINE,
    OKABE_ITO,
    ModelStyle,
    Rows,
    model_styles,
    styled_axes,
    to_svg,
)
from forechart.results.shareable import ShareableFindings

_MAX_MODELS_WITH_BANDS = 5  # more confidence bands than this would hide each other
_MIN_DIAGONAL_END = 0.01
_FOREST_INCHES_PER_MODEL = 0.08
_BEESWARM_BINS = 30
_BEESWARM_ROW_INCHES = 0.26
_BEESWARM_MAX_JITTER = 0.09  # in inches
_NOT_RECORDED_COLOUR = "#cfd5db"


class Plotter:
    """Draws a run's figures, with the same style for a model in all of them.

    Each method returns a list of one panel, or an empty list if there is nothing to draw. `name` names its files.
    """

    def __init__(self, findings: ShareableFindings) -> None:
        self._styles = model_styles(findings)
        self._models_with_curves = list(self._styles)
        if findings.before:
            self._styles[findings.before.name] = ModelStyle(OKABE_ITO[1], "--", "s")
        self._watermark = "Synthetic data" if findings.synthetic else ""

    def _drawable(self, points: pl.DataFrame, value_column: str) -> pl.DataFrame:
        """Keep the points that have a value and belong to a model that figures show."""
        if points.is_empty():
            return points
        return points.filter(pl.col("model").is_in([*self._styles])).drop_nulls(value_column)

    def lines(
        self,
        name: str,
        title: str,
        points: pl.DataFrame,
        axis_labels: tuple[str, str],
        *,
        y_limits: tuple[float, float] | None = None,
        diagonal: bool = False,
        markers: bool = False,
        flag_everyone: pl.DataFrame | None = None,
        integer_x: bool = False,
    ) -> list[Panel]:
        """Draw one line per model from the columns `model, x, y`, with a band if there are `low, high` too.

        `flag_everyone` holds the `x, y` of a decision curve's reference line.
        """
        points = self._drawable(points, "y")
        if points.is_empty():
            return []
        has_bands = "low" in points.columns and len(self._styles) <= _MAX_MODELS_WITH_BANDS
        with styled_axes(title, height=3.6) as axes:
            for model, style in self._styles.items():  # in the tables' order, for the legend
                line = points.filter(model=model)
                if line.is_empty():
                    continue
                axes.plot(
                    line["x"],
                    line["y"],
                    color=style.colour,
                    linestyle=style.line_style,
                    linewidth=1.6,
                    marker=style.marker if markers else None,
                    markersize=3.5,
                    gid=model,
                )
                if has_bands:
                    axes.fill_between(line["x"], line["low"], line["high"], color=style.colour, alpha=0.12, linewidth=0)
            if diagonal:
                end = max(points.select(pl.max_horizontal("x", "y").max()).item(), _MIN_DIAGONAL_END)
                axes.plot([0, end], [0, end], **GUIDE_LINE)
            if flag_everyone is not None:
                darker_guide: dict[str, Any] = GUIDE_LINE | {"color": "#4a5560"}
                axes.plot(flag_everyone["x"], flag_everyone["y"], gid="flag everyone", **darker_guide)
                axes.axhline(0, color="#b8c0c8", linewidth=0.9, zorder=0)
            if integer_x:
                axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.set(xlabel=axis_labels[0], ylabel=axis_labels[1], ylim=y_limits)
            svg = to_svg(axes, self._watermark)
        columns = [column for column in ("model", "x", "y", "low", "high") if column in points.columns]
        return [Panel(name, title, svg, points.select(columns))]

    def withheld(self, name: str, title: str) -> list[Panel]:
        """Draw a note in place of withheld curves, so that a small run has the same files as any other."""
        with styled_axes(title, height=1.0) as axes:
            axes.set_axis_off()
            axes.text(0, 0.5, "Withheld: too few subjects have one of the outcomes.", va="center", color=GREYS[0])
            svg = to_svg(axes, self._watermark)
        return [Panel(name, title, svg, pl.DataFrame({"model": self._models_with_curves}).with_columns(x=None, y=None))]

    def forest(self, name: str, title: str, points: pl.DataFrame, axis_label: str, reference: float) -> list[Panel]:
        """Draw a forest plot from the columns `model, row, value, low, high`, with a guide line at `reference`."""
        points = self._drawable(points, "value")
        if points.is_empty():
            return []
        models = points["model"].unique(maintain_order=True).to_list()
        rows = Rows(points["row"].unique(maintain_order=True).to_list(), _FOREST_INCHES_PER_MODEL * (len(models) + 1.5))
        with styled_axes(title, height=1.1 + rows.inches) as axes:
            for index, model in enumerate(models):
                estimates, style = points.filter(pl.col("model") == model), self._styles[model]
                offset = (index - (len(models) - 1) / 2) * _FOREST_INCHES_PER_MODEL
                y = np.array([rows.centres[row] for row in estimates["row"]]) + offset
                low, high = estimates["low"].to_numpy(), estimates["high"].to_numpy()
                axes.hlines(y, low, high, color=style.colour, linewidth=1.4)
                axes.plot(
                    estimates["value"],
                    y,
                    linestyle="",
                    marker=style.marker,
                    markersize=4.5,
                    color=style.colour,
                    gid=model,
                )
            axes.axvline(reference, **GUIDE_LINE)
            rows.label(axes, shaded=True)
            axes.set_xlabel(axis_label)
            svg = to_svg(axes, self._watermark)
        return [Panel(name, title, svg, points.select("model", "row", "value", "low", "high"))]

    def bars(self, name: str, model: str, values: Mapping[str, float], axis_label: str) -> list[Panel]:
        """Draw one horizontal bar per value, in the model's colour."""
        if not values:
            return []
        rows = Rows(list(values), 0.34)
        with styled_axes(model, height=1.1 + rows.inches) as axes:
            axes.barh(list(rows.centres.values()), list(values.values()), height=0.2, color=self._styles[model].colour)
            rows.label(axes)
            axes.set_xlabel(axis_label)
            svg = to_svg(axes, self._watermark)
        return [Panel(name, model, svg, pl.DataFrame({"group": list(values), "value": list(values.values())}))]

    def lead_times(self, name: str, model: str, groups: pl.DataFrame) -> list[Panel]:
        """Plot groups of cases from the columns `longest_days, lead_days, low, high`."""
        if groups.is_empty():
            return []
        unit, days_per_unit = _time_unit(groups.select(pl.col("longest_days").max()).item())
        numbers = groups.select((pl.col("longest_days", "lead_days", "low", "high") / days_per_unit).round(2))
        longest, lead, low, high = numbers.get_columns()
        colour = self._styles[model].colour
        with styled_axes(model, height=3.5) as axes:
            axes.plot([0, longest[-1]], [0, longest[-1]], **GUIDE_LINE)
            axes.vlines(longest, low, high, color=colour, linewidth=1.4, alpha=0.5)
            axes.plot(longest, lead, "o", markersize=4.5, color=colour)
            axes.set(xlabel=f"Longest possible lead ({unit})", ylabel=f"Lead ({unit})")
            svg = to_svg(axes, self._watermark)
        return [Panel(name, model, svg, numbers.rename(lambda column: column.replace("days", unit)))]

    def beeswarm(self, name: str, model: str, points: pl.DataFrame) -> list[Panel]:
        """Draw a SHAP beeswarm from the columns `feature, shap, rank`, with the most important feature first."""
        if points.is_empty():
            return []
        rows = Rows(points["feature"].unique(maintain_order=True).to_list(), _BEESWARM_ROW_INCHES)
        random = np.random.default_rng(0)
        by_feature = points.sample(fraction=1, shuffle=True, seed=0).partition_by("feature")
        y = [rows.centres[own["feature"][0]] + _jitter(own["shap"].to_numpy(), random) for own in by_feature]
        dots = pl.concat(by_feature)
        colour_map = matplotlib.colormaps["cividis"].with_extremes(bad=_NOT_RECORDED_COLOUR)
        with styled_axes(model, height=1.1 + rows.inches) as axes:
            # One call for all rows, since each rasterised layer is drawn on a canvas of its own.
            colours = colour_map(dots["rank"].to_numpy())
            axes.scatter(dots["shap"], np.concatenate(y), color=colours, s=12, linewidths=0, rasterized=True)
            for legend, rank in {"low value": 0.0, "high value": 1.0, "not recorded": np.nan}.items():
                axes.plot([], [], "o", markersize=5, color=colour_map(rank), gid=legend)
            axes.axvline(0, **GUIDE_LINE)
            rows.label(axes, shaded=True)
            axes.set_xlabel("SHAP value (log-odds)")
            svg = to_svg(axes, self._watermark)
        importances = points.select("feature", "mean_abs_shap").unique(maintain_order=True)
        return [Panel(name, model, svg, importances)]


def _time_unit(longest_days: float) -> tuple[str, float]:
    """Return the unit for an axis that spans this many days, and the days per unit."""
    if longest_days > 2 * 365:
        return "years", 365.25
    if longest_days > 5:
        return "days", 1
    return "hours", 1 / 24


def _jitter(values: NDArray[Any], random: np.random.Generator) -> NDArray[np.float64]:
    """Return a random vertical offset for each dot, which is larger where the values are denser."""
    counts, edges = np.histogram(values, _BEESWARM_BINS)
    spread_per_bin = np.sqrt(counts / counts.max())
    spread: NDArray[np.float64] = spread_per_bin[np.digitize(values, edges[1:-1])]
    return random.uniform(-_BEESWARM_MAX_JITTER, _BEESWARM_MAX_JITTER, len(values)) * spread
