"""Build the results sections for a task with one label."""

from collections.abc import Iterator, Sequence
from itertools import product

import polars as pl

from forechart.report.alarms import alarm_section
from forechart.report.attributions import attribution_section
from forechart.report.blocks import (
    Block,
    Paragraph,
    Section,
    Table,
    capitalised,
    figure_or_reason,
    format_number,
    metric_name,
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
from forechart.results.shareable import ShareableFindings
from forechart.study import FREQUENCY_BASELINE
from forechart.typed_tables import first_row, where

_LEAD_TIME_METRICS = (
    "found_before_onset",
    "random_found_before_onset",
    "found_at_first_moment",
    "missed_before_onset",
    "controls_ever_flagged",
    "random_controls_ever_flagged",
    "mean_lead_days",
    "random_mean_lead_days",
    "median_lead_days",
)
_TITLE_AND_CAPTION_BY_CURVE = {
    "roc": (
        "ROC curves",
        "A curve nearer the top left finds more cases for the same rate of false alarms. The diagonal is chance.",
    ),
    "precision_recall": (
        "Precision and recall",
        "A higher curve means that more of the flagged moments are true, at the cohort's own rate of the outcome.",
    ),
}
_MIN_NET_BENEFIT_SCALE = 1e-3  # keeps the y axis from collapsing where nothing has any net benefit


def one_label_sections(findings: ShareableFindings, plotter: Plotter) -> list[Section]:
    """Build the sections on discrimination, thresholds, lead time, attribution and training, less any empty one."""
    sections = [
        Section("results", "Results", [*_discrimination(findings, plotter)]),
        alarm_section(findings),
        fairness_section(findings, plotter),
        Section("decisions", "Probabilities and thresholds", [*_decisions(findings, plotter)]),
        Section("lead", "Lead time", [*_lead_time(findings, plotter)]),
        attribution_section(findings, plotter),
        training_section(findings, plotter),
    ]
    return [section for section in sections if section.blocks]


def _probability_caveat(findings: ShareableFindings) -> str:
    """Return a sentence on the prevalence that probabilities refer to, or nothing if no sampling has changed it."""
    prevalence = findings.study.evaluation.prevalence
    if prevalence and prevalence != findings.models[0].prevalence:
        return (
            f"Calibration and decision curves are weighted to a prevalence of {prevalence:.1%}, "
            "to which the model's probabilities are not rescaled."
        )
    if prevalence:
        return (
            f"Probabilities are rescaled to a prevalence of {prevalence:.1%}, "
            "and calibration and decision curves are weighted to match."
        )
    if findings.task.controls_per_case:
        return (
            f"Probabilities and predictive values reflect 1:{findings.task.controls_per_case} sampling, "
            "and are far higher than they would be among all patients. Give the study a prevalence to correct them."
        )
    return ""


def _metric_rows(
    findings: ShareableFindings, split: str, cutoff: str, metrics: Sequence[str], models: list[str]
) -> list[list[str]]:
    """Return one row for each of the metrics that was computed, with one cell per model."""
    estimates = overall_metrics(findings, split=split, cutoff=cutoff)
    rows = []
    for metric in metrics:
        if metric not in estimates["metric"]:
            continue
        row = [metric_name(metric)]
        for model in models:
            estimate = first_row(estimates.filter(model=model, metric=metric))
            row.append(with_interval(estimate))
        rows.append(row)
    return rows


def _discrimination(findings: ShareableFindings, plotter: Plotter) -> Iterator[Block]:
    """Yield the tables that compare the models, the ROC and precision-recall curves, and all other metrics."""
    yield from comparison_tables(findings)
    for curve, (title, caption) in _TITLE_AND_CAPTION_BY_CURVE.items():
        panels = []
        for split in findings.test_splits:
            panels += curve_panels(findings, plotter, curve, capitalised(findings.split_name(split)), split)
        yield figure_or_reason(title, panels, curve_caption(findings, caption), missing_curve_reason(findings))
    yield from _all_metrics_tables(findings)


def _all_metrics_tables(findings: ShareableFindings) -> Iterator[Table]:
    """Yield one table per test split and cutoff, with every metric except those of lead time."""
    computed = findings.results.metrics["metric"].unique(maintain_order=True)
    metrics = [metric for metric in computed if metric not in _LEAD_TIME_METRICS]
    for index, (split, cutoff) in enumerate(product(findings.test_splits, findings.cutoffs)):
        yield Table(
            f"metrics_{split}_{index + 1}",
            f"All metrics: {findings.split_name(split)}{cutoff_suffix(cutoff)}",
            ["Metric", *findings.shown_names],
            _metric_rows(findings, split, cutoff, metrics, findings.shown_names),
            f"Thresholds were fixed before this cohort was scored. {_probability_caveat(findings)}",
            folded=True,
        )


def _decisions(findings: ShareableFindings, plotter: Plotter) -> Iterator[Block]:
    """Yield calibration, thresholds and decision curves for the main split, if it is large enough."""
    if caveat := _probability_caveat(findings):
        yield Paragraph(caveat)
    if where(findings.results.curves, split=findings.main_split).is_empty():
        yield Paragraph(f"Calibration, thresholds and decision curves are not shown: {missing_curve_reason(findings)}.")
        return
    panels = curve_panels(findings, plotter, "calibration_before", "Before: raw scores")
    panels += curve_panels(findings, plotter, "calibration_after", "After: probabilities")
    caption = "Points on the diagonal mean that a prediction of 30% comes true 30% of the time."
    yield figure_or_reason("Calibration", panels, caption, "there are too few moments with each outcome")
    yield from _threshold_tables(findings)
    yield _decision_curve_figure(findings, plotter)


def _threshold_tables(findings: ShareableFindings) -> Iterator[Table]:
    """Yield each trained model's table of operating points in the main split."""
    header = [
        "Probability at least",
        "Sensitivity",
        "Specificity",
        "Positive predictive value",
        f"Alerts per 1,000 {findings.task.unit}",
    ]
    thresholds = where(findings.results.thresholds, split=findings.main_split, cutoff=findings.cutoffs[0])
    for index, model in enumerate(findings.trained):
        rows = [
            [
                "chosen" if point["chosen"] else "",
                format_number(point["threshold"]),
                *(format_number(point[metric]) for metric in ("sensitivity", "specificity", "ppv")),
                format_number(point["alerts_per_1000"], 0),
            ]
            for point in where(thresholds, model=model.name).iter_rows(named=True)
        ]
        if not rows:
            continue
        if findings.folds:
            choice = "Each fold had its own threshold"
        elif model.threshold_rule:
            choice = f"The threshold was set beforehand {model.threshold_reason}"
        else:
            choice = "No threshold was chosen"
        if model.threshold_rule and not findings.folds and not any(mark for mark, *_ in rows):
            choice += ". Its own row is left out, since it would reveal a small count"
        caption = f"{choice}. The rows show the trade-off in the {findings.split_name(findings.main_split)}."
        name, title = f"thresholds_{model.name}", f"Thresholds: {model.name}"
        shown = [[f"{threshold} ({mark})" if mark else threshold, *cells] for mark, threshold, *cells in rows]
        for_csv = Table(name, title, ["Choice", *header], rows)
        yield Table(name, title, header, shown, caption, folded=index > 0, for_csv=for_csv)


def _decision_curve_figure(findings: ShareableFindings, plotter: Plotter) -> Block:
    """Draw each model's net benefit in the main split, beside that of flagging everyone."""
    curves = where(findings.results.curves, split=findings.main_split, cutoff=findings.cutoffs[0])
    points = where(curves, curve="decision")
    flag_everyone = where(curves, curve="decision_flag_all", model=findings.shown_names[0])
    panels = []
    if points.height:
        max_benefit = max(points["y"].to_numpy().max(), flag_everyone["y"].to_numpy().max(), _MIN_NET_BENEFIT_SCALE)
        panels = plotter.lines(
            "decision",
            capitalised(findings.split_name(findings.main_split)),
            points.filter(pl.col("model") != FREQUENCY_BASELINE),
            ("Probability at which one would act", "Net benefit (true alerts per moment)"),
            y_limits=(-0.2 * max_benefit, 1.1 * max_benefit),
            flag_everyone=flag_everyone,
        )
    caption = (
        "A model is worth using where its line is above both zero (flag no one) and the dotted line (flag everyone)."
    )
    return figure_or_reason("Decision curves", panels, caption, missing_curve_reason(findings))


def _lead_time(findings: ShareableFindings, plotter: Plotter) -> Iterator[Block]:
    """Yield one table of lead-time metrics per test split, and a figure of the cases, if lead times were computed."""
    if overall_metrics(findings, metric="found_before_onset").is_empty():
        return
    models = [name for name in findings.shown_names if name != FREQUENCY_BASELINE]
    caption = (
        "Over enough visits, even random flags reach nearly everyone. So compare each figure with that of a random "
        "flag at the same rate, and with the fraction of controls who were ever flagged."
    )
    for index, split in enumerate(findings.test_splits):
        rows = _metric_rows(findings, split, findings.cutoffs[0], _LEAD_TIME_METRICS, models)
        title = f"Lead time: {findings.split_name(split)}"
        yield Table(f"lead_time_{split}", title, ["Metric", *models], rows, caption, folded=index > 0)
    yield _lead_time_figure(findings, plotter)


def _lead_time_figure(findings: ShareableFindings, plotter: Plotter) -> Block:
    """Draw the lead times of the cases who were found, in groups."""
    lead_times = where(findings.results.lead_times, split=findings.main_split)
    panels = []
    for model in findings.trained:
        panels += plotter.lead_times(f"lead_{model.name}", model.name, where(lead_times, model=model.name))
    caption = (
        "Cases flagged in advance are grouped by how long they were on record. Each mark is a group's median, and its "
        "line spans the middle half. A mark on the diagonal means that most were flagged at their first moment."
    )
    reason = (
        f"it needs a threshold and more than {2 * findings.limit} cases, of whom more than {findings.limit} are found"
    )
    return figure_or_reason("Lead against the longest possible lead", panels, caption, reason)
