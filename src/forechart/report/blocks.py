"""The pieces that a report is laid out from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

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
    "precision_at_5": "Precision at 5",
    "ppv": "Positive predictive value",
    "npv": "Negative predictive value",
    "ppv_at_prevalence": "Positive predictive value at the stated prevalence",
    "npv_at_prevalence": "Negative predictive value at the stated prevalence",
    "alerts_per_1000": "Alerts per 1,000 moments",
    "alerts_per_1000_at_prevalence": "Alerts per 1,000 moments at the stated prevalence",
    "brier": "Brier score",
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
    name: str  # of its CSV file
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    reading: str = ""
    groups: Sequence[tuple[str, int]] = ()  # a row of spanning headers
    text_columns: int = 1
    folded: bool = False
    kind: str = "table"


@dataclass(frozen=True)
class Panel:
    name: str  # of its SVG file, and of the CSV file of its numbers
    title: str
    svg: str
    numbers: pl.DataFrame


@dataclass(frozen=True)
class Figure:
    title: str
    panels: Sequence[Panel]
    reading: str
    wide: bool = False
    kind: str = "figure"


@dataclass(frozen=True)
class Note:
    text: str
    title: str = ""
    items: Sequence[str] = ()
    kind: str = "note"


Block = Table | Figure | Note


@dataclass(frozen=True)
class Section:
    anchor: str
    title: str
    blocks: Sequence[Block] = field(default_factory=list)


def metric_name(metric: str) -> str:
    return METRIC_NAMES.get(metric, metric.replace("_", " ").capitalize())


def number(value: float | None, digits: int = 3, sign: str = "") -> str:
    return "" if value is None else f"{round(value, digits) + 0.0:{sign},.{digits}f}".replace("-", "\u2212")


def with_interval(row: Mapping[str, Any] | None, sign: str = "") -> str:
    """A metric's row as "value (low to high)", or the reason that it is missing."""
    if row is None:
        return ""
    if row["value"] is None:
        return f"missing: {row.get('reason') or 'not defined'}"
    digits = (
        3 if not row["metric"].endswith("days") and "1000" not in row["metric"] else 0 if abs(row["value"]) >= 20 else 2
    )
    shown = number(row["value"], digits, sign)
    return shown if row["low"] is None else f"{shown} ({number(row['low'], digits)} to {number(row['high'], digits)})"


def figure_or_reason(title: str, panels: Sequence[Panel], reading: str, reason: str, *, wide: bool = False) -> Block:
    return Figure(title, panels, reading, wide) if panels else Note(f"This figure cannot be drawn: {reason}.", title)
