"""Say how many true and false alarms a clinic would see."""

import polars as pl

from forechart.report.blocks import Paragraph, Section, Table, capitalised, sentences, with_interval
from forechart.report.common_sections import at_first_cutoff, overall_metrics
from forechart.results.shareable import ShareableFindings
from forechart.results.shareable.alarms import FALSE_ALARMS, FOUND, MISSED
from forechart.results.shareable.estimates import EXACT
from forechart.typed_tables import first_row, where

ALARM_METRICS = (FALSE_ALARMS, FOUND, MISSED)
_OWN = "this cohort's own "
ALARM_HEADER = ["Model", "False alarms", "True alarms", "Outcomes missed"]


def alarm_answer(findings: ShareableFindings) -> str:
    """Put the first model's alarms at the first cutoff into sentences."""
    model, unit = findings.models[0].name, findings.task.unit
    rows = where(findings.results.alarms, model=model, cutoff=findings.cutoffs[0])
    if rows.is_empty():
        return _why_unknown(findings)
    first, *others = rows.partition_by("prevalence", "is_own", maintain_order=True)
    false_alarms, found, missed = (_count(first, metric) for metric in ALARM_METRICS)
    if len(findings.labels) > 1:
        return (
            f"Per 1,000 {unit}{at_first_cutoff(findings)}, {model} would flag {false_alarms} labels that turn out to "
            f"be wrong. It would flag {found} labels rightly, and miss {missed}."
        )
    prevalence = _percent(first["prevalence"][0])
    if first["is_own"][0]:
        premise = f"In this cohort, the outcome follows {prevalence} of {unit}{at_first_cutoff(findings)}."
    else:
        premise = f"Suppose that the outcome follows {prevalence} of {unit}{at_first_cutoff(findings)}."
    elsewhere = [
        f"At {_OWN * other['is_own'][0]}{_percent(other['prevalence'][0])}, it would raise "
        f"{_count(other, FALSE_ALARMS)} false alarms and {_count(other, FOUND)} true ones."
        for other in sorted(others, key=lambda other: other["prevalence"][0])
        if other["prevalence"][0] != first["prevalence"][0]
    ]
    return sentences(
        "Controls were sampled, so the cohort's own prevalence is artificial." * bool(findings.task.controls_per_case),
        premise,
        f"Per 1,000 {unit}, {model} would raise {false_alarms} false alarms and {found} true ones, and miss {missed}.",
        *elsewhere,
    )


def _count(rows: pl.DataFrame, metric: str) -> str:
    row = where(rows, metric=metric).row(0, named=True)
    return with_interval(row | {"low": None}) if row["form"] == EXACT else with_interval(row)


def _percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"


def _why_unknown(findings: ShareableFindings) -> str:
    model, split = findings.models[0].name, findings.main_split
    estimates = overall_metrics(findings, model=model, split=split, cutoff=findings.cutoffs[0])
    if estimates.is_empty():
        return "This cannot be said, because no subject was held out and scored."
    rates = estimates.filter(pl.col("metric").is_in(["sensitivity", "specificity", "micro_recall_tuned"]))
    if undefined := first_row(rates.drop_nulls("reason")):
        return f"This cannot be said for {model}: there is {undefined['reason'].partition(':')[0]}."
    return f"This is withheld, because it would reveal a small count in the {findings.split_name(split)}."


def alarm_section(findings: ShareableFindings) -> Section:
    """Build the table of every model's alarms, by cutoff and prevalence."""
    alarms, unit = findings.results.alarms, findings.task.unit
    if alarms.is_empty():
        return Section("alarms", "False alarms", [Paragraph(_why_unknown(findings))])
    places = alarms.sort(pl.col("cutoff").cast(pl.Enum(findings.cutoffs)), "prevalence", maintain_order=True)
    rows, headings, written = [], [], []
    for (cutoff, prevalence, is_own, model), own in places.group_by(
        "cutoff", "prevalence", "is_own", "model", maintain_order=True
    ):
        cells = [with_interval(first_row(where(own, metric=metric))) for metric in ALARM_METRICS]
        rows.append([model, *cells])
        headings.append(_heading(cutoff, prevalence, is_own))
        written.append([cutoff, model, "" if prevalence is None else f"{prevalence:.10f}".rstrip("0"), *cells])
    split = findings.split_name(findings.main_split)
    if len(findings.labels) > 1:
        header = ["Model", "Labels flagged wrongly", "Labels flagged rightly", "Labels missed"]
        caption = (
            f"These are the rates in the {split}, at each model's own threshold. A prediction can flag many labels."
        )
    else:
        header = ALARM_HEADER
        caption = (
            f"These follow from each model's sensitivity and specificity in the {split}, at its own threshold. "
            "They assume that both stay the same at another prevalence. Under each figure is its 95% interval."
        )
    if alarms.n_unique(["model", "cutoff"]) < len(findings.trained) * len(findings.cutoffs):
        caption += " A model has no row where it has no threshold, or where its figures would reveal a small count."
    for_csv = Table("alarms", "", ["cutoff", "model", "prevalence", *ALARM_METRICS], written, text_columns=2)
    table = Table(
        "alarms_per_1000", f"Alarms per 1,000 {unit}", header, rows, caption, row_groups=headings, for_csv=for_csv
    )
    return Section("alarms", "False alarms", [table])


def _heading(cutoff: str, prevalence: float | None, is_own: bool) -> str:
    parts = [] if cutoff == "all" else [f"cutoff {cutoff}"]
    if prevalence is not None:
        parts.append(f"prevalence {_percent(prevalence)}{', as in this cohort' * is_own}")
    heading = ", ".join(parts)
    return capitalised(heading)
