"""The patient page. Its data travels as JSON and is only ever put on the page as text."""

import base64
import hashlib
from pathlib import Path
from typing import Any

import polars as pl
from markupsafe import Markup

from forechart.models.estimator import Explains
from forechart.models.model import Model
from forechart.report.drawing import OKABE_ITO
from forechart.report.rendering import asset, render
from forechart.storage import write_text

_FOR, _AGAINST = 6, 3
_RESULTS_PER_MARK = 25
_LANES = {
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
    card, task = model.card, model.description
    assert isinstance(model.estimator, Explains)
    key = ["stay_id", "prediction_time"]
    by_moment = evidence.with_columns(at=_milliseconds("known_at")).partition_by(*key, "label", as_dict=True)
    moments = []
    for (stay, time), own in predictions.with_columns(at=_milliseconds("prediction_time")).group_by(
        key, maintain_order=True
    ):
        rows = {row["label"]: row for row in own.iter_rows(named=True)}
        moments.append(
            {
                "at": own["at"][0],
                "labels": [_reasons(rows[label], by_moment[stay, time, label]) for label in labels],
            }
        )
    shown_from = min(
        [
            moments[0]["at"],
            *(
                item["at"]
                for m in moments
                for r in m["labels"]
                for item in r["items"]
                if item["at"] and item["modality"] == "notes"
            ),
        ]
    )
    content = {
        "labels": [
            {
                "name": card.descriptions.get(label, label[:1].upper() + label[1:] if task.is_sensitive else label),
                "code": label if label in card.descriptions else "",
                "colour": OKABE_ITO[at % len(OKABE_ITO)],
            }
            for at, label in enumerate(labels)
        ],
        "moments": moments,
        "marks": _marks(events.filter(_milliseconds("known_at") >= shown_from) if model.task.stay_types else events),
        "threshold": card.calibration.threshold if len(card.labels) == 1 else None,
        "measure": "Probability" if card.calibration.knots else "Score",
    }
    script = asset("patient.js")
    page = render(
        "patient.html",
        card=card,
        task=task,
        explanation_note=model.estimator.explanation_note,
        subject=predictions["subject_id"][0],
        content=content,
        own_style=Markup(asset("patient.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    write_text(path, page)


def _reasons(prediction: dict[str, Any], evidence: pl.DataFrame) -> dict[str, Any]:
    is_start = pl.col("modality") == "baseline"
    ranked = evidence.filter(~is_start).sort("share", descending=True)
    shown = pl.concat(
        [
            ranked.filter(pl.col("share") > 0).head(_FOR),
            ranked.filter(pl.col("share") < 0).tail(_AGAINST).reverse(),
        ]
    )
    return {
        "probability": prediction["probability"],
        "score": prediction["score"],
        "without": prediction["score_without_top"],
        "items": shown.select("modality", "source", "detail", "at", "share").to_dicts(),
        "start": evidence.filter(is_start)["share"].sum(),
        "rest": ranked["share"].to_numpy().sum() - shown["share"].to_numpy().sum(),
    }


def _marks(events: pl.DataFrame) -> list[dict[str, Any]]:
    value = pl.coalesce(
        pl.col("numeric_value").cast(pl.String).str.strip_suffix(".0") + (" " + pl.col("unit")).fill_null(""),
        "text_value",
    )
    marks = (
        events.filter(~pl.col("kind").is_in(["demographic", "group", "area"]))
        .group_by(lane=pl.col("kind").replace_strict(_LANES, default="Other"), at=_milliseconds("known_at"))
        .agg(lines=(pl.col("name") + (": " + value).fill_null("")).head(_RESULTS_PER_MARK), count=pl.len())
    )
    return marks.sort(pl.col("lane").cast(pl.Enum([*_LANES.values(), "Other"])), "at").to_dicts()
