"""The style that all figures have: one colour per model, from a palette that colour-blind readers can tell apart."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from forechart.results.shareable import ShareableFindings

OKABE_ITO = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREYS = ("#5f6b76", "#a3acb5")
GUIDE_LINE: dict[str, Any] = {"color": "#b8c0c8", "linewidth": 0.9, "linestyle": ":", "zorder": 0}
WIDTH_INCHES = 4.1  # of every figure, so that its labels can be read on a phone

_MARKERS = "osD^vPX"  # one per colour
_LINE_STYLES = ("-", "-.", ":")
_LABEL_POINTS = 8.5
_LINE_INCHES = 0.135  # of a label
_TITLE_CHARACTERS = 44  # these three are per line
_LEGEND_CHARACTERS = 40
_ROW_LABEL_CHARACTERS = 32
_LONG_LEGEND_CHARACTERS = 20  # a name of this length leaves room for only one column
_RC_PARAMS: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "forechart",
    "text.parse_math": False,  # a dollar sign in a code's name is text
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9.5,
    "figure.titlesize": 10,
    "figure.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a949e",
    "xtick.color": "#4a5560",
    "ytick.color": "#4a5560",
    "legend.frameon": False,
    "legend.fontsize": _LABEL_POINTS,
}


@dataclass(frozen=True)
class ModelStyle:
    """How one model is drawn."""

    colour: str
    line_style: str
    marker: str


def nth_style(index: int) -> ModelStyle:
    """Return the style of a model by its place. The line style changes when the colours run out."""
    cycle, position = divmod(index, len(OKABE_ITO))
    return ModelStyle(OKABE_ITO[position], _LINE_STYLES[cycle % len(_LINE_STYLES)], _MARKERS[position])


def model_styles(findings: ShareableFindings) -> dict[str, ModelStyle]:
    """Give each trained model a colour, and each baseline a grey."""
    styles = {model.name: nth_style(index) for index, model in enumerate(findings.trained)}
    baselines = [model.name for model in findings.models if model.is_baseline]
    for name, grey in zip(baselines, GREYS, strict=False):
        styles[name] = ModelStyle(grey, "--", ".")
    return styles


@contextmanager
def styled_axes(title: str, height: float) -> Iterator[Axes]:
    """Yield the axes of a new figure, whose height is in inches. The style applies only inside the block."""
    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings(action="ignore"):
        figure = Figure((WIDTH_INCHES, height), layout="constrained")
        figure.suptitle(textwrap.fill(title, _TITLE_CHARACTERS), x=0.01, ha="left")
        yield figure.subplots()


def to_svg(axes: Axes, watermark: str) -> str:
    """Add the legend and the watermark, and return the figure as SVG. Call this inside the `styled_axes` block."""
    figure = axes.figure
    assert isinstance(figure, Figure)
    _add_legend(figure, axes)
    # The watermark is inside the figure, so that it goes wherever the figure is pasted.
    axes.text(1, 1, watermark, transform=axes.transAxes, ha="right", va="bottom", size=_LABEL_POINTS, color="#8a5a00")
    svg = io.StringIO()
    figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def _add_legend(figure: Figure, axes: Axes) -> None:
    """Add a legend of the lines that were given a name as their `gid`, and make room for it."""
    named_lines = [line for line in axes.lines if line.get_gid()]
    if not named_lines:
        return
    names = [textwrap.fill(str(line.get_gid()), _LEGEND_CHARACTERS) for line in named_lines]
    for line in named_lines:
        line.set_gid(None)  # or the name would become an id in the SVG
    columns = 1 if max(map(len, names)) >= _LONG_LEGEND_CHARACTERS else 2
    lines = sum(1 + name.count("\n") for name in names)
    figure.set_figheight(figure.get_figheight() + 0.18 * -(-lines // columns))
    figure.legend(named_lines, names, loc="outside lower center", ncols=columns)


class Rows:
    """A figure's rows from the top down, each as tall as its whole name needs. The y axis is in inches."""

    def __init__(self, names: Sequence[str], min_inches: float) -> None:
        self._labels = [textwrap.fill(name, _ROW_LABEL_CHARACTERS) for name in names]
        heights = [max(min_inches, _LINE_INCHES * (1.7 + label.count("\n"))) for label in self._labels]
        self._edges = np.cumsum([0, *heights])
        self.centres = dict(zip(names, (self._edges[:-1] + self._edges[1:]) / 2, strict=True))
        self.inches = float(self._edges[-1])

    def label(self, axes: Axes, *, shaded: bool = False) -> None:
        """Label the y axis, and perhaps shade every other row."""
        axes.set_yticks(list(self.centres.values()), self._labels, size=_LABEL_POINTS, linespacing=1.15)
        axes.set_ylim(self.inches, 0)
        axes.tick_params(axis="y", length=0)
        for top, bottom in zip(self._edges[::2], self._edges[1::2], strict=False) if shaded else ():
            axes.axhspan(top, bottom, color="#f3f5f7", linewidth=0, zorder=-1)
