"""The style that all figures have: one colour per model, from a palette that colour-blind readers can tell apart."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from forechart.results.shareable import ShareableFindings

OKABE_ITO = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREYS = ("#5f6b76", "#a3acb5")
GUIDE_LINE: dict[str, Any] = {"color": "#b8c0c8", "linewidth": 0.9, "linestyle": ":", "zorder": 0}
NARROW_INCHES = 4.1
WIDE_INCHES = 7.6

_MARKERS = "osD^vPX"  # one per colour
_LINE_STYLES = ("-", "-.", ":")
_MAX_LEGEND_CHARACTERS = 40
_LONG_LEGEND_CHARACTERS = 24  # a name of this length halves the number of columns
_LABEL_END_CHARACTERS = 28
_RC_PARAMS: Any = {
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
def styled_axes(title: str, width: float, height: float) -> Iterator[Axes]:
    """Yield the axes of a new figure, whose size is in inches. The style applies only inside the block."""
    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings(action="ignore"):
        axes = Figure((width, height), layout="constrained").subplots()
        characters_per_line = 38 if width < WIDE_INCHES else 60
        axes.set_title(textwrap.fill(title, characters_per_line))
        yield axes


def to_svg(axes: Axes, watermark: str) -> str:
    """Add the legend and the watermark, and return the figure as SVG. Call this inside the `styled_axes` block."""
    figure = axes.figure
    assert isinstance(figure, Figure)
    _add_legend(figure, axes)
    # The watermark is inside the figure, so that it goes wherever the figure is pasted.
    axes.text(1, 1, watermark, transform=axes.transAxes, ha="right", va="bottom", size=7, color="#8a5a00")
    svg = io.StringIO()
    figure.savefig(svg, format="svg", dpi=160, metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def _add_legend(figure: Figure, axes: Axes) -> None:
    """Add a legend of the lines that were given a name as their `gid`."""
    named_lines = [line for line in axes.lines if line.get_gid()]
    if not named_lines:
        return
    names = [_legend_name(str(line.get_gid())) for line in named_lines]
    for line in named_lines:
        line.set_gid(None)  # or the name would become an id in the SVG
    columns = 2 if figure.get_figwidth() < WIDE_INCHES else 4
    if max(map(len, names)) >= _LONG_LEGEND_CHARACTERS:
        columns //= 2
    figure.legend(named_lines, names, loc="outside lower center", ncols=columns)


def _legend_name(name: str) -> str:
    return textwrap.shorten(name, _MAX_LEGEND_CHARACTERS, placeholder="…") or name[:_MAX_LEGEND_CHARACTERS]


def label_rows(axes: Axes, names: Sequence[str], characters_per_line: int) -> None:
    """Label the y axis with one name per row, from the top down."""
    labels = [_wrap_row_label(name, characters_per_line) for name in names]
    axes.set_yticks(range(len(names)), labels, size=8.5, linespacing=0.95)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)


def _wrap_row_label(name: str, characters_per_line: int) -> str:
    """Wrap a name to about two lines. A feature's name ends with its statistic, so a long one loses its middle."""
    max_length = 2 * characters_per_line - 8  # lines break between words, so they are not full
    if len(name) > max_length:
        ending = "… " + name[-_LABEL_END_CHARACTERS:]
        name = name[: max_length - len(ending)] + ending
    return textwrap.fill(name, characters_per_line)
