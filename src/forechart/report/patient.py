"""Write the patient page. Its data travels as JSON and is only ever put on the page as text."""

import base64
import hashlib
from pathlib import Path
from typing import Any

import polars as pl
from markupsafe import Markup

from forechart.models.estimator import Explains
from forechart.models.model import Model
from forechart.report.figure_style import OKABE_ITO
from forechart.report.rendering import asset, render
from forechart.storage import write_text

_MAX_EVIDENCE_FOR = 6
_MAX_EVIDENCE_AGAINST = 3
_MAX_LINES_PER_MARK = 25
_KINDS_NOT_DRAWN = ["demographic", "group", "area"]
_LANES_BY_KIND = {
    "note": "Notes",
    "lab": "Labs",
    "vital": "Vital signs",
    "medication": "Medications",
    "visit": "Visits",
    "diagnosis": "Diagnoses",
}


def _milliseconds(column: str) -> pl.Expr:
    return pl.col(column).dt.epoch("ms")


def write_patient_page(
    path: Path,
    model: Model,
    predictions: pl.DataFrame,
    evidence: pl.DataFrame,
    events: pl.DataFrame,
    labels: list[str],
) -> None:
    """Write one subject's predictions, their evidence and the chart's events as an interactive, offline page."""
    card = model.card
    assert isinstance(model.estimator, Explains)
    moments = _moment_entries(predictions, evidence, labels)
    if model.task.stay_types:  # a task about one stay does not show the years before it
        events = events.filter(_milliseconds("known_at") >= _first_time_shown(moments))
    content = {  # these keys, and those of the entries, are what patient.js reads
        "labels": [_label_entry(model, label, index) for index, label in enumerate(labels)],
        "moments": moments,
        "marks": _event_marks(events),
        "threshold": card.calibration.threshold if len(card.labels) == 1 else None,
        "measure": "Probability" if card.calibration.knots else "Score",
    }
    script = asset("patient.js")
    script_digest = hashlib.sha256(script.encode()).digest()  # the content security policy allows this script alone
    page = render(
        "patient.html",
        card=card,
        task=model.description,
        explanation_note=model.estimator.explanation_note,
        subject=predictions["subject_id"][0],
        content=content,
        page_style=Markup(asset("patient.css")),
        script=Markup(script),
        script_hash=base64.b64encode(script_digest).decode(),
    )
    write_text(path, page)


def _label_entry(model: Model, label: str, index: int) -> dict[str, str]:
    """Return the name, code and colour by which the page shows a label."""
    if label in model.card.descriptions:
        name, code = model.card.descriptions[label], label
    elif model.description.is_sensitive:
        name, code = label[:1].upper() + label[1:], ""
    else:
        name, code = label, ""
    return {"name": name, "code": code, "colour": OKABE_ITO[index % len(OKABE_ITO)]}


def _moment_entries(predictions: pl.DataFrame, evidence: pl.DataFrame, labels: list[str]) -> list[dict[str, Any]]:
    """Return each moment's time, with an explanation for each label."""
    moment_key = ["stay_id", "prediction_time"]
    predictions = predictions.with_columns(at=_milliseconds("prediction_time"))
    evidence = evidence.with_columns(at=_milliseconds("known_at"))
    evidence_by_key = evidence.partition_by(*moment_key, "label", as_dict=True)
    moments = []
    for (stay, time), rows in predictions.group_by(moment_key, maintain_order=True):
        by_label = {row["label"]: row for row in rows.iter_rows(named=True)}
        explanations = [_explanation(by_label[label], evidence_by_key[stay, time, label]) for label in labels]
        moments.append({"at": rows["at"][0], "labels": explanations})
    return moments


def _explanation(prediction: dict[str, Any], evidence: pl.DataFrame) -> dict[str, Any]:
    """Return a prediction with its strongest evidence for and against, and the summed attribution of the rest."""
    attribution = pl.col("share")
    is_baseline = pl.col("modality") == "baseline"
    ranked = evidence.filter(~is_baseline).sort(attribution, descending=True)
    strongest_for = ranked.filter(attribution > 0).head(_MAX_EVIDENCE_FOR)
    strongest_against = ranked.filter(attribution < 0).tail(_MAX_EVIDENCE_AGAINST).reverse()
    shown = pl.concat([strongest_for, strongest_against])
    return {
        "probability": prediction["probability"],
        "score": prediction["score"],
        "without": prediction["score_without_top"],
        "items": shown.select("modality", "source", "detail", "at", "share").to_dicts(),
        "start": evidence.filter(is_baseline)["share"].sum(),
        "rest": ranked["share"].to_numpy().sum() - shown["share"].to_numpy().sum(),
    }


def _first_time_shown(moments: list[dict[str, Any]]) -> int:
    """Return the time of the first moment, or that of an earlier note which is shown as evidence."""
    times: list[int] = [moments[0]["at"]]
    for moment in moments:
        for explanation in moment["labels"]:
            times += [item["at"] for item in explanation["items"] if item["at"] and item["modality"] == "notes"]
    return min(times)


def _event_marks(events: pl.DataFrame) -> list[dict[str, Any]]:
    """Group the events into one mark per lane and time, each with a line of text per event."""
    number = pl.col("numeric_value").cast(pl.String).str.strip_suffix(".0")
    unit = (" " + pl.col("unit")).fill_null("")
    value = pl.coalesce(number + unit, "text_value")
    line = pl.col("name") + (": " + value).fill_null("")
    lane = pl.col("kind").replace_strict(_LANES_BY_KIND, default="Other")
    marks = (
        events.filter(~pl.col("kind").is_in(_KINDS_NOT_DRAWN))
        .group_by(lane=lane, at=_milliseconds("known_at"))
        .agg(lines=line.head(_MAX_LINES_PER_MARK), count=pl.len())
    )
    lane_order = pl.Enum([*_LANES_BY_KIND.values(), "Other"])
    return marks.sort(pl.col("lane").cast(lane_order), "at").to_dicts()
