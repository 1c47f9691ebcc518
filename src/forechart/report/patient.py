"""Write the patient page. Its data travels as JSON and is only ever put on the page as text.

The keys of the dictionaries here are those that patient.js reads.
"""

import base64
import hashlib
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import polars as pl
from markupsafe import Markup

from forechart.features.signals import SIGNAL
from forechart.models.evidence_rows import first_results
from forechart.models.marked_chart import MarkedChart
from forechart.models.model import Model
from forechart.models.reasons import PREDICTION, has_attributions
from forechart.report.blocks import capitalised
from forechart.report.patient_chart import chart_content, milliseconds
from forechart.report.rendering import asset, render
from forechart.storage import write_text

_MAX_REASONS = {1: 5, -1: 3}  # that raise a figure, and that lower it
_MIN_SHARE = 0.05  # in logits, for the strongest reason to be given when its effect rounds to nothing
_ABSENCES_NAMED = 3
_MAX_DECIMALS = 4

Row = dict[str, Any]


@dataclass(frozen=True)
class PageScores:
    """In these tables, `row` counts the moments that have a score, and `label` is a label's number."""

    predictions: pl.DataFrame  # of every label, each moment's likeliest first, and whether it `is_listed`
    explained: pl.DataFrame  # those that have reasons, each with its `origin`
    reasons: pl.DataFrame  # merged, each with its `effect`
    events: pl.DataFrame  # that the reasons point to, each with its `fact`
    are_chosen: bool  # whether the user named the labels that are listed


def write_patient_page(
    path: Path, model: Model, chart: MarkedChart, views: pl.DataFrame, scores: PageScores | None
) -> None:
    """Write a subject's chart, predictions and reasons at each of the `views`, as an interactive, offline page."""
    card, rules = model.card, model.task.rules
    reasons = _Reasons(chart, scores) if scores else None
    entries = iter(_score_entries(model, scores, reasons) if scores and reasons else ())
    moments: list[Row] = []
    for view in views.with_columns(at=milliseconds("prediction_time")).iter_rows(named=True):
        entry = {"at": view["at"], "unscored": view["unscored"], "isMistimed": view["is_mistimed"]}
        if view["keeps_score"]:
            entry["keepsScore"] = True
        elif view["unscored"] is None:
            entry |= next(entries)
        moments.append(entry)
    content, known, numbers = chart_content(chart, views, set(reasons.cited if reasons else ()))
    content |= {
        "moments": [moment | own for moment, own in zip(moments, known, strict=True)],
        "labels": [_label_entry(model, label) for label in card.labels],
        "words": list(reasons.words) if reasons else [],
        "groups": [[numbers[fact] for fact in group if fact in numbers] for group in reasons.groups] if reasons else [],
        "cited": [numbers.get(fact) for fact in reasons.cited] if reasons else [],
        "threshold": 100 * threshold if (threshold := _threshold(model)) is not None else None,
        "isProbability": model.calibration_warning is None,
        "isScreening": model.description.is_sensitive,
        "condition": rules and {"name": rules.condition.name, "statement": rules.wording.statement},
    }
    script = asset("patient.js")
    script_digest = hashlib.sha256(script.encode()).digest()  # the content security policy allows this script alone
    page = render(
        "patient.html",
        card=card,
        task=model.description,
        wording=rules and rules.wording,
        subject=views["subject_id"][0],
        noun="codes" if model.task.labels_are_billing_codes else "labels",
        are_chosen=bool(scores and scores.are_chosen),
        is_additive=has_attributions(model.estimator),
        content=content,
        data=Markup(_as_script_data(content)),
        page_style=Markup(asset("patient.css")),
        script=Markup(script),
        script_hash=base64.b64encode(script_digest).decode(),
    )
    write_text(path, page)


def _as_script_data(content: Row) -> str:
    """Write compact JSON in which no text can close the element that holds it."""
    return json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")


def _threshold(model: Model) -> float | None:
    return model.card.calibration.threshold if len(model.card.labels) == 1 else None


def _label_entry(model: Model, label: str) -> list[str]:
    """Return the name and the code by which the page shows a label."""
    if label in model.card.descriptions:
        return [model.card.descriptions[label], label]
    name = model.task.name_label(label)
    return [name if name == label else capitalised(name), ""]


def _decimals(probability: float, threshold: float | None) -> int:
    """Return enough decimals of a percentage to show the threshold, and on which side of it the figure lies."""
    if threshold is None:
        return 0
    for decimals in range(_MAX_DECIMALS):
        figure, limit = round(100 * probability, decimals), round(100 * threshold, decimals)
        if limit * 10**decimals >= 5 and (figure != limit or probability == threshold):
            return decimals
    return _MAX_DECIMALS


def _score_entries(model: Model, scores: PageScores, reasons: "_Reasons") -> list[Row]:
    """Return each scored moment's figures, labels and reasons. All are whole numbers of its last decimal place."""
    threshold, entries = _threshold(model), []
    explained = scores.explained.partition_by("row", as_dict=True)
    for key, cells in scores.predictions.group_by("row", maintain_order=True):
        highest = cells["probability"][0]
        decimals = _decimals(highest, threshold)
        scale = 100 * 10**decimals
        entries.append(
            {
                "decimals": decimals,
                "figures": (cells.sort("label")["probability"].to_numpy() * scale).round().astype(int).tolist(),
                "listed": cells.filter("is_listed")["label"].to_list(),
                "isAbove": None if threshold is None else highest >= threshold,
                "reasons": {cell["label"]: reasons.entry(cell, scale) for cell in explained[key].iter_rows(named=True)},
            }
        )
    return entries


class _Reasons:
    """Turns reasons into the page's rows. Rows point to their words, facts and groups of facts by number."""

    def __init__(self, chart: MarkedChart, scores: PageScores) -> None:
        self.words: dict[str, int] = {}
        self.groups: dict[tuple[int, ...], int] = {}
        self.cited: dict[int, int] = {}
        self._notes, self._facts = chart.notes, scores.events["fact"].to_list()
        by_signal = scores.events.group_by(SIGNAL).agg(pl.col("fact").drop_nulls().unique().sort())
        facts_of_signal = dict(by_signal.iter_rows())
        self._group_of_signal = cache(lambda signal: self._group(facts_of_signal[signal]))
        columns = "modality", "source", "detail", "share", "effect", "events", "start", "stop", "signal"
        self._rows = scores.reasons.select(*PREDICTION, *columns).rows_by_key(PREDICTION, named=True)

    def entry(self, cell: Row, scale: int) -> Row:
        """Return a prediction's origin, and its strongest reasons for and against."""
        rows, shown = self._rows.get((cell["row"], cell["label"]), []), []
        for sign, most in _MAX_REASONS.items():
            own = sorted((row for row in rows if row["share"] * sign > 0), key=lambda row: -abs(row["share"]))
            for place, row in enumerate(_with_absences_joined(own)[:most]):
                figure = round(cell["probability"] * scale)
                points = round(row["effect"] * scale)
                if cell["origin"] is None:
                    points = figure - round((cell["probability"] - row["effect"]) * scale)
                if points or (place == 0 and abs(row["share"]) >= _MIN_SHARE):
                    shown.append([sign, abs(points), *self._cells(row)])
        return {"origin": None if cell["origin"] is None else round(cell["origin"] * scale), "rows": shown}

    def _cells(self, row: Row) -> list[int | None]:
        """Return a reason's source and detail, its first fact and their group, and any passage of that fact."""
        facts = [fact for event in row["events"] or () if (fact := self._facts[event]) is not None]
        is_note = row["modality"] == "notes" and bool(facts)
        cells: list[int | None] = [
            self._word(text) for text in (("", "") if is_note else (row["source"], first_results(row["detail"] or "")))
        ]
        if not facts:
            return cells
        cells += [
            self.cited.setdefault(facts[0], len(self.cited)),
            self._group_of_signal(row["signal"]) if row["signal"] else self._group(facts),
        ]
        if is_note and row["start"] is not None:
            span = row["start"], row["stop"]
            cells += self._notes[facts[0]].span_as_written(*span) if facts[0] in self._notes else span
        return cells

    def _word(self, text: str) -> int:
        return self.words.setdefault(text, len(self.words))

    def _group(self, facts: list[int]) -> int:
        return self.groups.setdefault(tuple(sorted(facts)), len(self.groups))


def _with_absences_joined(rows: list[Row]) -> list[Row]:
    """Put all that the chart lacks into one row with no source, so that none of it can be taken for a finding."""
    absent = [row for row in rows if not row["events"] and (row["signal"] or row["modality"] == "notes")]
    if not absent:
        return rows
    names = [row["source"] for row in absent[:_ABSENCES_NAMED]]
    if len(absent) > _ABSENCES_NAMED:
        names.append("and others")
    joined = absent[0] | {"source": "", "detail": f"Absent from what the model read: {'; '.join(names)}"}
    joined |= {key: sum(row[key] for row in absent) for key in ("share", "effect")}
    present = [row for row in rows if not any(row is one for one in absent)]
    return sorted([*present, joined], key=lambda row: -abs(row["share"]))
