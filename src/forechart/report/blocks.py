"""The tables, figures and paragraphs that a report is laid out from, and the formatting of their numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from forechart.results.shareable.estimates import EXACT, RANGE, ROUGH
from forechart.results.suppression import WITHHELD

MINUS_SIGN = "\u2212"
MISSING = "missing"
_MAX_DECIMALS = 3
_MIN_TO_DROP_DECIMALS = 20  # for days and alert rates

METRIC_NAMES = {
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "auroc_by_patient": "AUROC by patient",
    "micro_auroc": "Micro-AUROC",
    "macro_auroc": "Macro-AUROC",
    "micro_f1": "Micro-F1",
    "macro_f1": "Macro-F1",
    "micro_f1_tuned": "Micro-F1, tuned threshold",
    "macro_f1_tuned": "Macro-F1, tuned threshold",
    "micro_precision": "Micro-precision",
    "micro_recall": "Micro-recall",
    "micro_precision_tuned": "Micro-precision, tuned threshold",
    "micro_recall_tuned": "Micro-recall, tuned threshold",
    "precision_at_5": "Precision at 5",
    "precision_at_8": "Precision at 8",
    "precision_at_15": "Precision at 15",
    "mean_average_precision": "Mean average precision",
    "ppv": "Positive predictive value",
    "npv": "Negative predictive value",
    "ppv_at_prevalence": "Positive predictive value at the stated prevalence",
    "npv_at_prevalence": "Negative predictive value at the stated prevalence",
    "alerts_per_1000": "Alerts per 1,000 moments",
    "alerts_per_1000_at_prevalence": "Alerts per 1,000 moments at the stated prevalence",
    "brier": "Brier score",
    "false_alarm_rate": "False-alarm rate",
    "found_before_onset": "Cases flagged in advance",
    "random_found_before_onset": "… by a random flag at the same rate",
    "missed_before_onset": "Cases missed",
    "found_at_first_moment": "Cases flagged at their first moment",
    "controls_ever_flagged": "Controls ever flagged",
    "random_controls_ever_flagged": "… by that random flag",
    "mean_lead_days": "Mean lead, days",
    "random_mean_lead_days": "… of that random flag",
    "median_lead_days": "Median lead, days",
}


@dataclass(frozen=True)
class Table:
    """A table of formatted cells, which is shown on the page and also written as CSV and as LaTeX."""

    name: str  # of its files
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    column_groups: Sequence[tuple[str, int]] = ()  # a row above the header: each name, and the columns it spans
    text_columns: int = 1  # how many leading columns hold text and not numbers
    folded: bool = False  # collapsed until the reader opens it
    row_groups: Sequence[str] = ()  # a heading for each row, which is shown where it changes
    for_csv: "Table | None" = None  # the same cells, if its CSV file lays them out otherwise
    csv_parts: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by column, written even if all are empty
    is_on_page: bool = True  # if not, it is only written to its files
    sortable: bool = False  # by any column, on the page
    kind: str = "table"


@dataclass(frozen=True)
class Panel:
    """One plot, with the numbers that it shows."""

    name: str  # of its SVG file, and of the CSV file of its numbers
    title: str
    svg: str
    numbers: pl.DataFrame
    description: str = ""  # for a reader who cannot see it, if its title does not say enough


@dataclass(frozen=True)
class Figure:
    """Panels that have one title and caption."""

    title: str
    panels: Sequence[Panel]
    caption: str
    folded: bool = False
    kind: str = "figure"


@dataclass(frozen=True)
class Paragraph:
    """A piece of text, which may have a title and a bulleted list."""

    text: str
    title: str = ""
    items: Sequence[str] = ()
    kind: str = "paragraph"


Block = Table | Figure | Paragraph


@dataclass(frozen=True)
class Section:
    """A headed part of the page, which the navigation links to by its anchor."""

    anchor: str
    title: str
    blocks: Sequence[Block] = field(default_factory=list)


def metric_name(metric: str) -> str:
    """Return the name by which readers know a metric."""
    return METRIC_NAMES.get(metric, metric.replace("_", " ").capitalize())


def format_number(value: float | None, decimals: int = 3, sign: str = "") -> str:
    """Format a number with thousands separators and a true minus sign. With `sign="+"`, a plus sign is shown too."""
    if value is None:
        return ""
    rounded = round(value, decimals) + 0.0  # adding zero turns -0.0 into 0.0
    return f"{rounded:{sign},.{decimals}f}".replace("-", MINUS_SIGN)


def with_interval(row: Mapping[str, Any] | None, sign: str = "") -> str:
    """Format a metric's row as "value ±sd (low to high)", in its suppressed form, or as why it is missing."""
    if row is None:
        return ""
    form = row.get("form", EXACT)
    if form == WITHHELD:
        return WITHHELD
    if form == RANGE:
        decimals = _decimals(row, row["low"])
        return f"between {format_number(row['low'], decimals)} and {format_number(row['high'], decimals)}"
    if row["value"] is None:
        reason = row.get("reason") or "not defined"
        return f"{MISSING}: {reason.partition(':')[0]}"  # what follows a colon is detail, for metrics.csv
    decimals = _decimals(row, row["value"])
    value = format_number(row["value"], decimals, sign)
    if form == ROUGH:
        return f"about {value}"
    if row.get("sd") is not None:
        value += f" ±{format_number(row['sd'], decimals)}"
    if row["low"] is None:
        return value
    return f"{value} ({format_number(row['low'], decimals)} to {format_number(row['high'], decimals)})"


def _decimals(row: Mapping[str, Any], value: float) -> int:
    """Return how many decimals to show: three, or fewer for days, for rates per 1,000 and where the row says so."""
    usual = _MAX_DECIMALS
    if row["metric"].endswith("days") or "1000" in row["metric"]:
        usual = 0 if abs(value) >= _MIN_TO_DROP_DECIMALS else 2
    return usual if row.get("decimals") is None else min(usual, row["decimals"])


def capitalised(text: str) -> str:
    """Capitalise the first letter. Unlike `str.capitalize`, this keeps the capitals of a name such as "ICU"."""
    return text[:1].upper() + text[1:]


def listed(names: Sequence[str], conjunction: str = "and") -> str:
    """Join names as in "a, b and c"."""
    return f"{', '.join(names[:-1])} {conjunction} {names[-1]}" if len(names) > 1 else "".join(names)


def sentences(*parts: str) -> str:
    """Join the sentences that are not empty."""
    return " ".join(filter(None, parts))


def figure_or_reason(title: str, panels: Sequence[Panel], caption: str, reason: str) -> Block:
    """Return a figure of the panels or, if there are none, a paragraph that gives the reason."""
    if not panels:
        return Paragraph(f"This figure cannot be drawn: {reason}.", title)
    return Figure(title, panels, caption)
