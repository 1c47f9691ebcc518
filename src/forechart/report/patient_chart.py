"""The real chart as the patient page's data: the facts that its moments show, and which of them each moment knows."""

from typing import Any

import numpy as np
import polars as pl

from forechart.features.signals import OLDEST_AGE
from forechart.features.wording import comparator_of, describe_hours
from forechart.models.marked_chart import MarkedChart
from forechart.timeline.schema import ALWAYS, years_between
from forechart.timeline.visibility import hours_into_stay

_LANES_BY_KIND = {
    "note": "Notes",
    "lab": "Labs",
    "vital": "Vital signs",
    "medication": "Medications",
    "imaging": "Imaging",
    "procedure": "Procedures",
    "diagnosis": "Diagnoses",
    "visit": "Visits",
}
_LANES = [*_LANES_BY_KIND.values(), "Other"]

Row = dict[str, Any]


def milliseconds(column: str) -> pl.Expr:
    return pl.when(pl.col(column) > ALWAYS).then(pl.col(column).dt.epoch("ms"))


def chart_content(chart: MarkedChart, views: pl.DataFrame, cited: set[int]) -> tuple[Row, list[Row], dict[int, int]]:
    """Return the chart's part of the page, what each view knows of it, and each fact's number on the page.

    A view of a stay lists the facts since shortly before it. Of earlier ones, the page has those cited or flagged.
    """
    views, is_shown = chart.at(views)
    views = views.with_columns(since=pl.col("stay_start") - chart.lookback)
    known_at = chart.facts["known_at"].to_numpy()
    is_earlier = (known_at < views["since"].to_numpy()[:, None]) & (chart.facts["known_at"] > ALWAYS).to_numpy()
    is_needed = np.isin(np.arange(chart.facts.height), [*cited, *chart.flags["fact"]])
    on_page = np.flatnonzero((is_shown & (~is_earlier | is_needed)).any(0))
    numbers = {fact: number for number, fact in enumerate(on_page.tolist())}

    known = []
    for row, view in enumerate(_describe_views(views)):
        count = int(np.searchsorted(known_at[on_page], views["prediction_time"].to_numpy()[row], "right"))
        hidden = np.flatnonzero(~is_shown[row, on_page[:count]]).tolist()
        known.append(view | {"known": count, "hidden": hidden, "earlier": int((is_shown[row] & is_earlier[row]).sum())})
    flags = [[numbers[fact], *rest] for fact, *rest in chart.flags.iter_rows() if fact in numbers]
    return _describe_facts(chart, chart.facts[on_page]) | {"flags": flags}, known, numbers


def _describe_views(views: pl.DataFrame) -> list[Row]:
    """Say who the patient was at each view, and how far into their stay."""
    hours = hours_into_stay(*(views[name].to_numpy() for name in ("prediction_time", "stay_start", "stay_end")))
    ages = years_between(pl.col("birth_date"), pl.col("prediction_time"))
    described = []
    for (age, sex, since), elapsed in zip(
        views.select(ages, "sex", milliseconds("since")).iter_rows(), hours, strict=True
    ):
        who = [sex] if age is None else [sex, f"aged {age}" if age < OLDEST_AGE else f"aged {OLDEST_AGE} or over"]
        stay = "the stay has ended" if elapsed == np.inf else ""
        if 0 <= elapsed < np.inf:
            stay = f"{describe_hours(elapsed)} into the stay"
        described.append({"who": ", ".join(filter(None, who)), "stay": stay, "since": since})
    return described


def _describe_facts(chart: MarkedChart, facts: pl.DataFrame) -> Row:
    """Return the facts in runs that share their times. Each has its lane, name, value and whatever is unread."""
    names: dict[tuple[str, str | None, str], int] = {}
    lane = pl.col("kind").replace_strict(_LANES_BY_KIND, default=_LANES[-1])
    times = milliseconds("known_at"), milliseconds("time")
    columns = "fact", "name", "unit", "numeric_value", "text_value", "is_read"
    runs: list[list[Any]] = []
    for known_at, time, own_lane, fact, name, unit, number, text, is_read in facts.select(
        *times, lane, *columns
    ).iter_rows():
        if not runs or runs[-1][:2] != [known_at, time]:
            runs.append([known_at, time, []])
        value = text or ""
        if number is not None:
            value = comparator_of(text) + np.format_float_positional(np.float32(number), trim="-")
        cells = [names.setdefault((name, None if number is None else unit, own_lane), len(names)), value]
        if not is_read:
            cells.append(True)
        elif fact in chart.notes:
            cells.append(chart.notes[fact].removed_spans)
        runs[-1][2].append(cells)
    return {"lanes": _LANES, "names": list(names), "runs": runs}
