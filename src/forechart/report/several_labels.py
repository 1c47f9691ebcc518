"""Build the results sections for a task with several labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import polars as pl

from forechart.report import published
from forechart.report.alarms import alarm_section
from forechart.report.attributions import attribution_section
from forechart.report.blocks import (
    Block,
    Figure,
    Paragraph,
    Section,
    Table,
    capitalised,
    figure_or_reason,
    format_number,
    metric_name,
    sentences,
    with_interval,
)
from forechart.report.common_sections import (
    comparison_tables,
    curve_caption,
    curve_panels,
    cutoff_suffix,
    missing_curve_reason,
    overall_metrics,
    training_section,
)
from forechart.report.drawing import Plotter
from forechart.report.fairness import fairness_section
from forechart.results.several_labels import UNSEEN_COUNTS
from forechart.results.shareable import ShareableFindings
from forechart.results.shareable.estimates import ROUGH
from forechart.results.suppression import WITHHELD
from forechart.typed_tables import first_row, where

_TABLE_1_HEADINGS = {"micro_f1": "F1", "micro_auroc": "AUC", "precision_at_5": "P@5"}  # by metric
_MAX_UNFOLDED_LABELS = 60
_LABEL_METRICS = {"auroc": "AUROC", "f1": "F1"}


def several_label_sections(findings: ShareableFindings, plotter: Plotter) -> list[Section]:
    """Build the section of results, and those on attribution and training unless they are empty."""
    results = [
        *comparison_tables(findings),
        *_paper_tables(findings),
        *_unseen_codes(findings),
        *_course_figure(findings, plotter),
        *_ended_stays_table(findings),
        *_interval_tables(findings),
        *_curve_figures(findings, plotter),
        *_modality_figure(findings, plotter),
    ]
    sections = [
        Section("results", "Results", results),
        Section("labels", "Results by label", [*_label_tables(findings)]),
        alarm_section(findings),
        fairness_section(findings, plotter),
        attribution_section(findings, plotter),
        training_section(findings, plotter),
    ]
    return [section for section in sections if section.blocks]


def _percent_over_seeds(findings: ShareableFindings, section: str, split: str | None, cutoff: str, metric: str) -> str:
    """Format a metric's mean over a model's seeds in percent, with its standard deviation if there are several."""
    estimate = first_row(overall_metrics(findings, model=section, split=split, cutoff=cutoff, metric=metric))
    if estimate is None or estimate["value"] is None:
        return WITHHELD if estimate and estimate["form"] == WITHHELD else "missing"
    if estimate["form"] == ROUGH:
        return f"about {100 * estimate['value']:.0f}"
    mean = format_number(100 * estimate["value"], 1)
    return mean if estimate["sd"] is None else f"{mean} ±{100 * estimate['sd']:.1f}"


def _paper_tables(findings: ShareableFindings) -> Iterator[Table]:
    """Yield tables laid out like the MIHST paper's Tables 1 and 2."""
    footnotes = ""
    if len(findings.shown_names) < len(findings.models):
        footnotes += " A model with several seeds has their mean ± standard deviation."
    if findings.is_paper_benchmark:
        footnotes += " Rows or columns marked published are the MIHST paper's, and were not measured here."
    yield _table_1(findings, footnotes)
    if overall_metrics(findings, split="tuning").height:
        yield _table_2(findings, footnotes)


def _table_1(findings: ShareableFindings, footnotes: str) -> Table:
    """Tabulate three metrics per cutoff in the main split, with one row per model."""
    cutoffs = [cutoff for cutoff in findings.cutoffs if cutoff != "before_summary"] or list(findings.cutoffs)
    columns = list(product(cutoffs, _TABLE_1_HEADINGS))
    rows = []
    for model in findings.shown_names:
        cells = [_percent_over_seeds(findings, model, findings.main_split, *column) for column in columns]
        rows.append([model, *cells])
    if findings.is_paper_benchmark:
        for model in published.TABLE_1:
            figures = published.table_1_figures(model)
            rows.append([f"{model} (published)", *(figures.get(column, "") for column in columns)])
    caption = (
        "F1 is micro-F1 at a score of 0.5, AUC is micro-AUROC, and P@5 is the precision among the top five labels. "
        f"All are in percent, and higher is better.{footnotes}"
    )
    return Table(
        "table_1",
        f"Table 1. Performance in the {findings.split_name(findings.main_split)}",
        ["Model", *(_TABLE_1_HEADINGS[metric] for _, metric in columns)],
        rows,
        caption,
        column_groups=[("", 1), *((cutoff, len(_TABLE_1_HEADINGS)) for cutoff in cutoffs)],
    )


def _table_2(findings: ShareableFindings, footnotes: str) -> Table:
    """Tabulate micro-F1 in the tuning split, with one row per cutoff and one column per model."""
    cutoffs = findings.cutoffs
    columns = {}
    for model in findings.shown_names:
        columns[model] = [_percent_over_seeds(findings, model, "tuning", cutoff, "micro_f1") for cutoff in cutoffs]
    if findings.is_paper_benchmark:
        for model in published.TABLE_2:
            figures = published.table_2_figures(model)
            columns[f"{model} (published)"] = [figures.get(cutoff, "") for cutoff in cutoffs]
    rows = list(zip(cutoffs, *columns.values(), strict=True))
    caption = (
        "Use this table to compare variants of a model. The figures are in percent. They run a little high, "
        f"because this split decided when training stopped.{footnotes}"
    )
    return Table("table_2", "Table 2. Micro-F1 in the tuning split", ["Cutoff", *columns], rows, caption)


def _unseen_codes(findings: ShareableFindings) -> Iterator[Paragraph]:
    """Say how many of the main split's positive outcomes have a label that training never saw."""
    counts = overall_metrics(findings, split=findings.main_split, cutoff=findings.cutoffs[-1])
    counts = counts.filter(pl.col("metric").is_in(UNSEEN_COUNTS))
    if counts.is_empty():
        return
    values = dict(counts.select("metric", "value").iter_rows())
    outcomes, labels = "Some positive outcomes", "labels"
    if values["unseen_positives"] is not None:
        outcomes, labels = (
            f"{values['unseen_positives']:,.0f} positive outcomes",
            f"{values['unseen_codes']:,.0f} labels",
        )
    yield Paragraph(
        f"{outcomes} in the {findings.split_name(findings.main_split)} are of {labels} that no training subject has. "
        "No model can learn those labels, and they count as misses in every metric.",
        "Labels that training never saw",
    )


def _course_figure(findings: ShareableFindings, plotter: Plotter) -> Iterator[Block]:
    """Yield the figure of the headline metric against days since admission, if the task has one."""
    if not findings.has_course:
        return
    panels = plotter.lines(
        "course",
        capitalised(findings.split_name(findings.main_split)),
        findings.results.course.with_columns(x="days", y="value"),
        ("Days since admission", metric_name(findings.headline_metric)),
        markers=True,
    )
    caption = (
        "A rising line means that the forecast improves as the chart fills. "
        "A stay that has ended is scored just before its summary."
    )
    yield figure_or_reason("Performance against time since admission", panels, caption, missing_curve_reason(findings))


def _ended_stays_table(findings: ShareableFindings) -> Iterator[Table]:
    """Yield the table of how many stays had already ended at each cutoff, if the task counts them."""
    rows = [[*counts, format_number(days, 1)] for *counts, days in findings.participants.cutoffs.iter_rows()]
    if not rows:
        return
    header = ["Cutoff", "Stays", "Already ended", "Median days since admission"]
    caption = (
        "Every stay is scored at every cutoff. For a stay that has already ended, a forecast comes too late to act on."
    )
    yield Table("cutoffs", "Stays already over at each cutoff", header, rows, caption)


def _interval_tables(findings: ShareableFindings) -> Iterator[Table]:
    """Yield one table per metric, with each model's estimate and interval at each cutoff of the main split."""
    estimates = overall_metrics(findings, split=findings.main_split).filter(~pl.col("metric").is_in(UNSEEN_COUNTS))
    header = ["Model", *findings.cutoffs]
    caption = "Under each figure is its 95% interval from resampling patients."
    for index, metric in enumerate(estimates["metric"].unique(maintain_order=True)):
        rows = []
        for model in findings.shown_names:
            by_cutoff = estimates.filter(model=model, metric=metric)
            cells = [with_interval(first_row(by_cutoff.filter(cutoff=cutoff))) for cutoff in findings.cutoffs]
            rows.append([model, *cells])
        yield Table(metric, f"{metric_name(metric)} by cutoff", header, rows, caption, folded=index > 0)


def _curve_figures(findings: ShareableFindings, plotter: Plotter) -> Iterator[Block]:
    """Yield the micro-averaged ROC, precision-recall and calibration curves, for the main split's first cutoff."""
    scope = findings.split_name(findings.main_split) + cutoff_suffix(findings.cutoffs[0])
    ranking = curve_panels(findings, plotter, "roc", "ROC")
    ranking += curve_panels(findings, plotter, "precision_recall", "Precision and recall")
    caption = "A curve nearer the top ranks true labels above false ones more often."
    title = f"Ranking of all moment and label pairs ({scope})"
    yield figure_or_reason(title, ranking, curve_caption(findings, caption), missing_curve_reason(findings))

    calibration = curve_panels(findings, plotter, "calibration_before", "Raw scores")
    calibration += curve_panels(findings, plotter, "calibration_after", "Calibrated probabilities")
    caption = "Points on the diagonal mean that a label given 30% turns out true 30% of the time."
    yield figure_or_reason(f"Calibration ({scope})", calibration, caption, "there are too few predictions")


def _modality_figure(findings: ShareableFindings, plotter: Plotter) -> Iterator[Block]:
    """Yield the figure of each model's gain over its ablations, which are the same model with fewer inputs."""
    differences = where(findings.results.differences, split=findings.main_split, metric="micro_auroc")
    panels = []
    for model, other in product(findings.trained, repeat=2):
        is_ablation = other.name in model.input_variants and set(other.inputs) < set(model.inputs)
        if not is_ablation:
            continue
        added_inputs = " and ".join(name for name in model.inputs if name not in other.inputs)
        panels += plotter.forest(
            f"gain_{model.name}_over_{other.name}",
            f"Adding {added_inputs} to {other.name}",
            where(differences, model=model.name, minus=other.name).with_columns(row="cutoff"),
            "Gain in micro-AUROC",
            reference=0,
        )
    title = "What each modality adds"
    caption = "An interval wholly to the right of zero means that the added input helps at that cutoff."
    if panels:
        yield Figure(title, panels, caption)
    elif not findings.is_too_small(findings.main_split) and any(len(model.inputs) > 1 for model in findings.trained):
        yield Paragraph("This figure cannot be drawn: it needs two models that differ only in their inputs.", title)


def _label_tables(findings: ShareableFindings) -> Iterator[Block]:
    """Yield a table of every model's AUROC per label, and then each model's own table with F1 and more cutoffs."""
    if findings.results.labels.is_empty():
        reason = f"it needs the predictions of more than {findings.limit} subjects with a label, at each cutoff"
        yield Paragraph(f"This table cannot be made: {reason}.")
        return
    models, first = [model.name for model in findings.trained], findings.cutoffs[0]
    if len(models) > 1:
        columns = {model: (model, first, "auroc") for model in models}
        yield _label_table(findings, "labels_by_model", f"AUROC of each model{cutoff_suffix(first)}", {"": columns})
    for index, model in enumerate(models):
        by_cutoff = {
            cutoff: {heading: (model, cutoff, metric) for metric, heading in _LABEL_METRICS.items()}
            for cutoff in findings.cutoffs
        }
        name, title = f"by_label_{model}" if index else "by_label", f"Results by label: {model}"
        at_the_ends = {cutoff: by_cutoff[cutoff] for cutoff in (first, findings.cutoffs[-1])}
        table = _label_table(findings, name, title, at_the_ends)
        for_csv = _label_table(findings, name, title, by_cutoff).for_csv
        yield replace(table, for_csv=for_csv, folded=table.folded or len(models) > 1)


def _label_table(
    findings: ShareableFindings, name: str, title: str, groups: Mapping[str, Mapping[str, Sequence[str]]]
) -> Table:
    """Tabulate the labels. `groups` has the model, cutoff and metric of each column, by its group and its heading."""
    columns = [tuple(column) for group in groups.values() for column in group.values()]
    results = findings.results.labels.filter(pl.col("model").is_in([model for model, *_ in columns]))
    cells: dict[tuple[str, ...], dict[str, Any]] = {}
    subjects: dict[str, str] = {}
    for result in results.iter_rows(named=True):
        cells[result["label"], result["model"], result["cutoff"], result["metric"]] = result
        subjects.setdefault(result["label"], result["subjects"])
    rows = [
        [
            label,
            findings.descriptions.get(label, ""),
            count,
            *(with_interval(cells.get((label, *at))) for at in columns),
        ]
        for label, count in subjects.items()
    ]
    caption = (
        f"These figures are for the {findings.split_name(findings.main_split)}. The commonest labels come first. "
        "A rare label has a wide interval, so compare intervals and not single figures."
    )
    if findings.has_rare_labels:
        caption += f" A label is left out if {findings.limit} subjects or fewer have it in the whole cohort."
    header = ["Subjects with it", *(heading for group in groups.values() for heading in group)]
    spans = [(group, len(own)) for group, own in groups.items() if group not in ("", "all")]
    for_csv = Table(name, title, ["Label", "Description", *header], rows, text_columns=2)
    return Table(
        name,
        title,
        ["Label", *header],
        [[sentences(label, description), *others] for label, description, *others in rows],
        caption,
        column_groups=[("", 2), *spans] if spans else (),
        folded=len(rows) > _MAX_UNFOLDED_LABELS,
        for_csv=replace(for_csv, column_groups=[("", 3), *spans] if spans else ()),
        sortable=True,
    )
