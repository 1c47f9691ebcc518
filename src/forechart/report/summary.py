"""How the report opens: the question, the cohort and each model's headline figure."""

from dataclasses import dataclass

import polars as pl

from forechart.report.blocks import metric_name, number, with_interval
from forechart.report.drawing import looks
from forechart.results.findings import Findings, split_name
from forechart.results.suppression import Suppression
from forechart.typed_tables import first_row, where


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


def summary(findings: Findings, suppression: Suppression) -> Summary:
    sizes = findings.data.sizes.select("split", "subjects").iter_rows()
    cohort = (
        "Subjects: "
        + "; ".join(f"{suppression.count(subjects)} in the {split_name(split)}" for split, subjects in sizes)
        + "."
    )
    cutoff, metric = findings.cutoffs[0], findings.headline_metric
    here = {"split": findings.main_split, "cutoff": cutoff, "metric": metric}
    headlines, colours = [], looks(findings)
    for model in findings.models:
        row = first_row(where(findings.results.metrics, model=model.name, subgroup="all", **here))
        if model.name not in colours or row is None:
            continue
        gain = (
            None
            if model.is_baseline
            else first_row(where(findings.results.differences, model=model.name, minus=findings.baseline, **here))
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
        findings.study.report.title or findings.task.title,
        findings.task.question,
        cohort,
        measure,
        headlines,
    )


def overall(findings: Findings, **equal: str | None) -> pl.DataFrame:
    return where(findings.results.metrics, subgroup="all", **equal)
