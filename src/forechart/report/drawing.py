"""The kinds of figure, in one style: one colour a model, and colours that colour-blind readers can tell apart."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import MaxNLocator

from forechart.report.blocks import Panel
from forechart.results.findings import Findings

OKABE_ITO = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_GREYS = ("#5f6b76", "#a3acb5")
_MARKERS = "osD^vPX"
_GUIDE: dict[str, Any] = {"color": "#b8c0c8", "linewidth": 0.9, "linestyle": ":", "zorder": 0}
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "forechart",
    "text.parse_math": False,  # a dollar sign in a code's name is text
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9.5,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a949e",
    "xtick.color": "#4a5560",
    "ytick.color": "#4a5560",
    "legend.frameon": False,
    "legend.fontsize": 8.5,
}
_WIDTH, _WIDE = 4.1, 7.6


@dataclass(frozen=True)
class Look:
    colour: str
    dashes: str
    marker: str


def looks(findings: Findings) -> dict[str, Look]:
    found = {
        model.name: Look(OKABE_ITO[place % 7], ("-", "-.", ":")[place // 7 % 3], _MARKERS[place % 7])
        for place, model in enumerate(findings.trained)
    }
    baselines = [model.name for model in findings.models if model.is_baseline]
    return found | {name: Look(grey, "--", ".") for name, grey in zip(baselines, _GREYS, strict=False)}


class Drawing:
    def __init__(self, findings: Findings) -> None:
        self.looks = looks(findings)
        self.stamp = "Synthetic data" if findings.synthetic else ""

    @contextmanager
    def _axes(self, title: str, size: tuple[float, float], saved: list[str]) -> Iterator[Axes]:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
            canvas = Canvas(size, layout="constrained")
            axes = canvas.subplots()
            axes.set_title(textwrap.fill(title, 38 if size[0] < _WIDE else 60))
            yield axes
            handles = [line for line in axes.lines if line.get_gid()]
            if handles:
                names = [
                    textwrap.shorten(str(line.get_gid()), 40, placeholder="…") or str(line.get_gid())[:40]
                    for line in handles
                ]
                for line in handles:
                    line.set_gid(None)
                columns = 2 if size[0] < _WIDE else 4
                canvas.legend(
                    handles,
                    names,
                    loc="outside lower center",
                    ncols=columns if max(map(len, names)) < 24 else columns // 2,
                )
            # The mark goes wherever the figure is pasted.
            axes.text(1, 1, self.stamp, transform=axes.transAxes, ha="right", va="bottom", size=7, color="#8a5a00")
            text = io.StringIO()
            canvas.savefig(text, format="svg", dpi=160, metadata={"Date": None, "Creator": None})
            saved.append(text.getvalue())

    def lines(
        self,
        name: str,
        title: str,
        points: pl.DataFrame,
        axis_names: tuple[str, str],
        *,
        limits: tuple[float, float] | None = None,
        diagonal: bool = False,
        markers: bool = False,
        guide: pl.DataFrame | None = None,
        whole_x: bool = False,
    ) -> list[Panel]:
        """`points` has `model, x, y`, and perhaps `low, high`. No points, no panel."""
        if (
            points.is_empty()
            or (points := points.filter(pl.col("model").is_in([*self.looks])).drop_nulls("y")).is_empty()
        ):
            return []
        saved: list[str] = []
        height = 3.5 + 0.18 * ((points["model"].n_unique() + 1) // 2)
        with self._axes(title, (_WIDTH, height), saved) as axes:
            for (model,), own in points.group_by("model", maintain_order=True):
                look = self.looks[model]
                marker = look.marker if markers else None
                axes.plot(
                    own["x"],
                    own["y"],
                    color=look.colour,
                    linestyle=look.dashes,
                    linewidth=1.6,
                    marker=marker,
                    markersize=3.5,
                    gid=model,
                )
                if "low" in own.columns and len(self.looks) <= 5:
                    axes.fill_between(own["x"], own["low"], own["high"], color=look.colour, alpha=0.12, linewidth=0)
            if diagonal:
                top = max(points.select(pl.max_horizontal("x", "y").max()).item(), 0.01)
                axes.plot([0, top], [0, top], **_GUIDE)
            if guide is not None:
                axes.plot(guide["x"], guide["y"], **{**_GUIDE, "color": "#4a5560", "gid": "flag everyone"})
                axes.axhline(0, color="#b8c0c8", linewidth=0.9, zorder=0)
            if whole_x:
                axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.set(xlabel=axis_names[0], ylabel=axis_names[1], ylim=limits)
        return [
            Panel(
                name,
                title,
                saved[0],
                points.select(c for c in ("model", "x", "y", "low", "high") if c in points.columns),
            )
        ]

    def forest(
        self,
        name: str,
        title: str,
        points: pl.DataFrame,
        axis_name: str,
        reference: float,
        *,
        wide: bool = False,
    ) -> list[Panel]:
        """`points` has `model, row, value, low, high`."""
        if (
            points.is_empty()
            or (points := points.filter(pl.col("model").is_in([*self.looks])).drop_nulls("value")).is_empty()
        ):
            return []
        rows, models = (points[column].unique(maintain_order=True).to_list() for column in ("row", "model"))
        saved: list[str] = []
        with self._axes(
            title, (_WIDE if wide else _WIDTH, 1.5 + len(rows) * (0.2 + 0.09 * len(models))), saved
        ) as axes:
            for place, model in enumerate(models):
                own, look = points.filter(pl.col("model") == model), self.looks[model]
                heights = np.array([rows.index(row) for row in own["row"]]) + (
                    place - (len(models) - 1) / 2
                ) * 0.7 / len(models)
                axes.hlines(heights, own["low"].to_numpy(), own["high"].to_numpy(), color=look.colour, linewidth=1.4)
                axes.plot(
                    own["value"],
                    heights,
                    linestyle="",
                    marker=look.marker,
                    markersize=4.5,
                    color=look.colour,
                    gid=model,
                )
            axes.axvline(reference, **_GUIDE)
            for place in range(0, len(rows), 2):
                axes.axhspan(place - 0.5, place + 0.5, color="#f3f5f7", linewidth=0, zorder=-1)
            _name_rows(axes, rows, 40 if wide else 20)
            axes.set_xlabel(axis_name)
        return [Panel(name, title, saved[0], points.select("model", "row", "value", "low", "high"))]

    def bars(self, name: str, model: str, values: Mapping[str, float], axis_name: str) -> list[Panel]:
        if not values:
            return []
        saved: list[str] = []
        with self._axes(model, (_WIDTH, 1.1 + 0.36 * len(values)), saved) as axes:
            axes.barh(range(len(values)), list(values.values()), height=0.6, color=self.looks[model].colour)
            _name_rows(axes, list(values), 20)
            axes.set_xlabel(axis_name)
        return [Panel(name, model, saved[0], pl.DataFrame({"group": list(values), "value": list(values.values())}))]

    def leads(self, name: str, model: str, cases: pl.DataFrame) -> list[Panel]:
        """Each case, on a grid coarse enough that no one's dates can be read from it."""
        longest = cases.select(pl.col("longest_days").max()).item()
        unit, days = ("years", 365.25) if longest > 730 else ("days", 1) if longest > 5 else ("hours", 1 / 24)
        grain = longest / days / 40
        cases = cases.select(
            (pl.col("longest_days", "lead_days") / days / grain).round().mul(grain).round(2).name.replace("days", unit)
        )
        possible, achieved = cases.columns
        found, missed = cases.drop_nulls(), cases.filter(pl.col(achieved).is_null())
        saved: list[str] = []
        with self._axes(model, (_WIDTH, 3.7), saved) as axes:
            axes.plot([0, longest / days], [0, longest / days], **_GUIDE)
            axes.plot(
                found[possible],
                found[achieved],
                "o",
                markersize=4,
                alpha=0.55,
                color=self.looks[model].colour,
                markeredgewidth=0,
                gid="flagged in advance",
            )
            axes.plot(
                missed[possible],
                np.full(missed.height, -1.5 * grain),
                "x",
                markersize=4,
                color=_GREYS[0],
                gid="missed" if missed.height else None,
            )
            axes.set(xlabel=f"Longest possible lead ({unit})", ylabel=f"Lead ({unit})")
        return [Panel(name, model, saved[0], cases)]

    def swarm(self, name: str, model: str, points: pl.DataFrame) -> list[Panel]:
        """`points` has `feature, shap, rank`, the most important feature first."""
        if points.is_empty():
            return []
        features = points["feature"].unique(maintain_order=True).to_list()
        random = np.random.default_rng(0)
        saved: list[str] = []
        with self._axes(model, (_WIDE, 1.1 + 0.3 * len(features)), saved) as axes:
            for place, feature in enumerate(features):
                own = points.filter(pl.col("feature") == feature).sample(fraction=1, shuffle=True, seed=0)
                shap, rank = own["shap"].to_numpy(), own["rank"].to_numpy()
                crowd, edges = np.histogram(shap, 30)
                heights = (
                    place
                    + random.uniform(-0.36, 0.36, len(shap))
                    * np.sqrt(crowd / crowd.max())[np.digitize(shap, edges[1:-1])]
                )
                colours = matplotlib.colormaps["cividis"].with_extremes(bad="#cfd5db")
                dots = axes.scatter(
                    shap,
                    heights,
                    c=rank,
                    s=7,
                    cmap=colours,
                    vmin=0,
                    vmax=1,
                    linewidths=0,
                    plotnonfinite=True,
                    rasterized=True,
                )
            axes.axvline(0, **_GUIDE)
            _name_rows(axes, features, 52)
            axes.set_xlabel("SHAP value (change in log-odds)")
            assert axes.figure
            bar = axes.figure.colorbar(
                dots,
                ax=axes,
                ticks=[0, 1],
                aspect=40,
                shrink=0.6,
                label="Feature value (pale grey: not recorded)",
            )
            bar.set_ticklabels(["low", "high"])
        sizes = points.group_by("feature", maintain_order=True).agg(mean_abs_shap=pl.col("shap").abs().mean())
        return [Panel(name, model, saved[0], sizes)]


def _name_rows(axes: Axes, names: Sequence[str], width: int) -> None:
    def fitted(name: str) -> str:
        # A feature's name ends with its statistic, so a long one loses its middle.
        room = 2 * width - 8
        return textwrap.fill(name if len(name) <= room else f"{name[: room - 30]}… {name[-28:]}", width)

    axes.set_yticks(range(len(names)), [fitted(name) for name in names], size=8.5, linespacing=0.95)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
