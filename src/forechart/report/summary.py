"""How the report opens: the question, the cohort and each model's headline figure."""

from dataclasses import dataclass

import polars as pl

from forechart.report.blocks import metric_name, number, only, with_interval
from forechart.report.drawing import looks
from forechart.results.findings import Findings, split_name
from forechart.results.suppression import Suppression
from forechart.study.tasks import Screening, StayCodesSettings


@dataclass(frozen=True)
class Headline:
    model: str
    colour: str
    method: str
    value: str
    interval: str
    against_baseline: str


@dataclass(frozen=True)
class Summary:
    title: str
    question: str
    cohort: str
    measure: str
    headlines: list[Headline]


def question(findings: Findings) -> str:
    task, labels = findings.task, findings.labels
    if isinstance(task, StayCodesSettings):
        return (
            f"Which of {len(labels):,} diagnosis and procedure codes will a stay be given, "
            "judging only by what the chart showed at each cutoff?"
        )
    if isinstance(task, Screening):
        when = "before it is first reported" if task.follow_up == "before_report" else "before and after it is reported"
        return f"On the days that a patient is seen, can the chart tell who is at risk of {labels[0]}, {when}?"
    outcome = (
        f"each of {len(labels):,} labels"
        if len(labels) > 1
        else "the outcome"
        if labels[0] == "outcome"
        else f"'{labels[0]}'"
    )
    return f"How well does the chart, as it stood at each moment, predict {outcome}?"


def summary(findings: Findings, suppression: Suppression) -> Summary:
    titles = {
        "stay_codes": "Forecast of stay codes",
        "screening": "Risk screening",
        "labels": "Prediction from the chart",
    }
    sizes = findings.tables["sizes"].select("split", "subjects").iter_rows()
    cohort = (
        "Subjects: "
        + "; ".join(f"{suppression.count(subjects)} in the {split_name(split)}" for split, subjects in sizes)
        + "."
    )
    cutoff, metric = findings.cutoffs[0], findings.headline_metric
    here = {"split": findings.main_split, "cutoff": cutoff, "metric": metric}
    headlines, colours = [], looks(findings)
    for model in findings.models:
        row = only(findings.rows("metrics", model=model.name, subgroup="all", **here))
        if model.name not in colours or row is None:
            continue
        gain = (
            None
            if model.is_baseline
            else only(findings.rows("differences", model=model.name, minus=findings.baseline, **here))
        )
        interval = "no interval" if row["low"] is None else f"{number(row['low'])} to {number(row['high'])}"
        headlines.append(
            Headline(
                model.name,
                colours[model.name].colour,
                model.method,
                number(row["value"]) or "missing",
                row["reason"] or interval,
                f"{with_interval(gain, '+')} against {findings.baseline}" if gain else "",
            )
        )
    at = "" if cutoff == "all" else f" at the first cutoff ({cutoff})"
    measure = (
        f"{metric_name(metric)} in the {split_name(findings.main_split)}{at}, with its 95% interval. "
        "0.5 is chance and 1 is perfect."
    )
    return Summary(
        findings.study.report.title or titles[findings.task.kind],
        question(findings),
        cohort,
        measure,
        headlines,
    )


def overall(findings: Findings, **equal: str | None) -> pl.DataFrame:
    return findings.rows("metrics", subgroup="all", **equal)
