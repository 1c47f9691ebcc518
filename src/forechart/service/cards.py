"""Build CDS Hooks cards. Text from a chart or a model is escaped, so it can never become a link or an image."""

import re
from typing import Any

import polars as pl

from forechart.models.card import ModelCard
from forechart.service.config import Service

Card = dict[str, Any]

_MAX_SUMMARY_CHARACTERS = 139  # CDS Hooks asks for fewer than 140
_ASCII_PUNCTUATION = re.compile(r"([!-/:-@\[-`{-~])")
_SYNTHETIC_WARNING = "This model was trained on synthetic data, and must not be used for care."
_OVERRIDE_REASONS = {
    "not-alone": "The patient was not alone",
    "already-addressed": "Already addressed",
    "not-relevant": "Not relevant",
}


def _escape_markdown(text: str) -> str:
    """Put text on one line, with a backslash before every punctuation mark."""
    one_line = " ".join(text.split())
    return _ASCII_PUNCTUATION.sub(r"\\\1", one_line)


def _truncate(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def _card(model: ModelCard, service: Service, summary: str, detail: str) -> Card:
    """Build a card with the service's links, marked if the model was trained on synthetic data."""
    if model.synthetic:
        summary = f"Synthetic model: {summary}"
        detail = f"{detail}\n\n**{_SYNTHETIC_WARNING}**"
    card: Card = {
        "summary": _truncate(summary, _MAX_SUMMARY_CHARACTERS),
        "indicator": "info",
        "source": {"label": service.title or "forechart"},
        "detail": detail,
    }
    if service.resources:
        card["links"] = [{"label": link.label, "url": link.url, "type": "absolute"} for link in service.resources]
    return card


def screening_card(model: ModelCard, service: Service) -> Card:
    """Build a screening prompt.

    It has the same words for every patient: no number, no diagnosis, and nothing from the chart.
    """
    reasons = [
        {"system": "urn:forechart:override-reason", "code": code, "display": words}
        for code, words in _OVERRIDE_REASONS.items()
    ]
    return _card(model, service, service.summary, service.detail) | {"overrideReasons": reasons}


def forecast_card(model: ModelCard, service: Service, likeliest: pl.DataFrame, timing_caveat: str) -> Card:
    """Build a card that lists the likeliest labels, each with its probability and a line of reasons."""
    lines, names = [], []
    for label, probability, reasons in likeliest.select("label", "probability", "reasons").iter_rows():
        name = model.descriptions.get(label, label)
        names.append(name)
        code = f" ({_escape_markdown(label)})" if label in model.descriptions else ""
        figure = (
            _format_probability(probability) if model.calibration.knots else f"score {100 * probability:.0f} of 100"
        )
        lines.append(f"- **{_escape_markdown(name)}**{code}: {figure}")
        lines.append(f"  - {_escape_markdown(reasons)}")
    caveat = "A forecast from the chart, not a diagnosis."
    if not model.calibration.knots:
        caveat += " The model is uncalibrated, so its scores are not probabilities."
    lines += ["", f"{caveat} {timing_caveat}".strip()]
    return _card(model, service, f"Likeliest: {'; '.join(names)}", "\n".join(lines))


def _format_probability(probability: float) -> str:
    """Format a probability as a whole percentage that never claims certainty."""
    if probability < 0.01:
        return "under 1%"
    if probability > 0.99:
        return "over 99%"
    return f"{probability:.0%}"
