"""Build the report's opening: the question, the cohort and each model's headline figure."""

from collections.abc import Iterator
from dataclasses import dataclass

from forechart.report.blocks import format_number, metric_name, with_interval
from forechart.report.figure_style import model_styles
from forechart.results.shareable import ShareableFindings
from forechart.results.shareable.estimates import EXACT
from forechart.typed_tables import first_row, where


@dataclass(frozen=True)
class Headline:
    """One model's headline metric, formatted for its box at the top of the page."""

    model: str
    colour: str
    method: str
    value: str
    interval: str
    against_baseline: str


@dataclass(frozen=True)
class Summary:
    """The text that opens the report."""

    title: str
    question: str
    cohort: str
    caption: str  # says what the headlines measure
    headlines: list[Headline]


def build_summary(findings: ShareableFindings) -> Summary:
    """Summarise the question, the size of each split and the headline metric."""
    split_sizes = [f"{size['subjects']} in the {size['name']}" for size in findings.participants.sizes.to_dicts()]
    cutoff = findings.cutoffs[0]
    at_cutoff = "" if cutoff == "all" else f" at the first cutoff ({cutoff})"
    is_too_small = findings.is_too_small(findings.main_split)
    caption = (
        f"{metric_name(findings.headline_metric)} in the {findings.split_name(findings.main_split)}{at_cutoff}"
        f"{'' if is_too_small else ', with its 95% interval'}. 0.5 is chance and 1 is perfect."
    )
    if is_too_small:
        caption += " So few subjects lie behind it that exact figures would reveal their number; metrics.csv has those."
    if findings.folds:
        caption += " Each subject was scored by models that were trained, tuned and calibrated on the other folds."
    if findings.results.seeds.height:
        caption += " A model with several seeds has their mean."
    if findings.best:
        caption += f" The first model, {findings.best}, did best in the tuning split."
    return Summary(
        title=findings.study.report.title or findings.task.title,
        question=findings.task.question,
        cohort=f"Subjects: {'; '.join(split_sizes)}.",
        caption=caption,
        headlines=list(_headlines(findings)),
    )


def _headlines(findings: ShareableFindings) -> Iterator[Headline]:
    """Yield the headline of each model that figures show, with its gain over the baseline."""
    filters = {"split": findings.main_split, "cutoff": findings.cutoffs[0], "metric": findings.headline_metric}
    styles = model_styles(findings)
    for model in findings.models:
        estimate = first_row(where(findings.results.metrics, model=model.name, subgroup="all", **filters))
        if model.name not in styles or estimate is None:
            continue
        interval = "no interval"
        if estimate["low"] is not None:
            interval = f"{format_number(estimate['low'])} to {format_number(estimate['high'])}"
        is_exact = estimate["form"] == EXACT
        gain = None
        if is_exact and not model.is_baseline:
            gain = first_row(where(findings.results.differences, model=model.name, minus=findings.baseline, **filters))
        yield Headline(
            model=model.name,
            colour=styles[model.name].colour,
            method=model.method,
            value=(format_number(estimate["value"]) or "missing") if is_exact else with_interval(estimate),
            interval=estimate["reason"] or interval,
            against_baseline=f"{with_interval(gain, '+')} against {findings.baseline}" if gain else "",
        )
