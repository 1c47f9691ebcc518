"""The cards. Text from a chart or a model is escaped, so it can never become a link or an image."""

import re
import uuid
from typing import Any

import polars as pl

from forechart.models.card import ModelCard
from forechart.service.config import Service

Card = dict[str, Any]

_LONGEST_SUMMARY = 139
_LONGEST_EVIDENCE = 160
_SYNTHETIC = "This model was trained on synthetic data, and must not be used for care."
_OVERRIDE_REASONS = {
    "not-alone": "The patient was not alone",
    "already-addressed": "Already addressed",
    "not-relevant": "Not relevant",
}


def as_markdown_text(text: str) -> str:
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(text.split()))


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def _card(model: ModelCard, service: Service, summary: str, detail: str) -> Card:
    card: Card = {
        "uuid": str(uuid.uuid4()),
        "summary": _shortened(("Synthetic model: " if model.synthetic else "") + summary, _LONGEST_SUMMARY),
        "indicator": "info",
        "source": {"label": service.title or "forechart"},
        "detail": detail + (f"\n\n**{_SYNTHETIC}**" if model.synthetic else ""),
    }
    if service.resources:
        card["links"] = [{"label": link.label, "url": link.url, "type": "absolute"} for link in service.resources]
    return card


def screening_card(model: ModelCard, service: Service) -> Card:
    """The same words for every patient: no number, no diagnosis, and nothing from the chart."""
    reasons = [
        {"system": "urn:forechart:override-reason", "code": code, "display": words}
        for code, words in _OVERRIDE_REASONS.items()
    ]
    return _card(model, service, service.summary, service.detail) | {"overrideReasons": reasons}


def forecast_card(
    model: ModelCard, service: Service, likeliest: pl.DataFrame, evidence: pl.DataFrame, timing_caveat: str
) -> Card:
    lines, names = [], []
    for label, probability in likeliest.select("label", "probability").iter_rows():
        names.append(model.descriptions.get(label, label))
        code = f" ({as_markdown_text(label)})" if label in model.descriptions else ""
        chance = "under 1%" if probability < 0.01 else "over 99%" if probability > 0.99 else f"{probability:.0%}"
        lines.append(f"- **{as_markdown_text(names[-1])}**{code}: {chance}")
        reasons = evidence.filter(pl.col("share") > 0, pl.col("modality") != "baseline", label=label).head(2)
        for source, detail, known_at in reasons.select("source", "detail", "known_at").iter_rows():
            when = f", {known_at:%d %b %H:%M}" if known_at else ""
            lines.append(f"  - {as_markdown_text(_shortened(f'{source}{when}: {detail}', _LONGEST_EVIDENCE))}")
    caveat = "A forecast from the chart so far, not a diagnosis." + (
        "" if model.calibration.knots else " The model is not calibrated, so these are raw scores."
    )
    return _card(
        model, service, f"Likeliest: {'; '.join(names)}", "\n".join([*lines, "", f"{caveat} {timing_caveat}".strip()])
    )
