"""Draw a participant flow diagram as SVG: where a cohort starts, each exclusion, and who was included."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from forechart.report.blocks import capitalised
from forechart.report.rendering import render

_WIDTH, _TOP, _INDENT, _GAP, _LINE_HEIGHT, _PADDING = 390, 26, 48, 10, 16, 12  # in pixels
_CHARACTERS_PER_LINE = 33


class FlowBox(NamedTuple):
    text: str
    number: str
    is_exclusion: bool


def flow_diagram(title: str, boxes: Sequence[FlowBox], watermark: str) -> str:
    """Stack the boxes from the top down. The exclusions branch off an arrow from the first to the last."""
    placed, y = [], _TOP
    for box in boxes:
        lines = textwrap.wrap(capitalised(box.text), _CHARACTERS_PER_LINE)
        height = _PADDING + _LINE_HEIGHT * len(lines)
        placed.append(
            box._asdict() | {"x": _INDENT if box.is_exclusion else 1, "y": y, "height": height, "lines": lines}
        )
        y += height + _GAP
    return render(
        "flow.svg", title=title, boxes=placed, watermark=watermark, width=_WIDTH, height=y, line_height=_LINE_HEIGHT
    )
