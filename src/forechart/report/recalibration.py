"""Build the section that sets a recalibrated model beside what it was before."""

from collections.abc import Iterator

import polars as pl

from forechart.report.blocks import Block, Section, Table, figure_or_reason, format_number, metric_name, with_interval
from forechart.report.common_sections import cutoff_suffix, missing_curve_reason, overall_metrics
from forechart.report.drawing import Plotter
from forechart.results.findings import ModelFacts
from forechart.results.shareable import ShareableFindings
from forechart.typed_tables import first_row, where


def recalibration_section(findings: ShareableFindings, before: ModelFacts, plotter: Plotter) -> Section:
    """Build the tables and the calibration figure of the held-out subjects."""
    after = findings.models[0]
    blocks = [*_tables(findings, before, after), _calibration_figure(findings, before, after, plotter)]
    return Section("recalibration", "Recalibration", blocks)


def _tables(findings: ShareableFindings, before: ModelFacts, after: ModelFacts) -> Iterator[Table]:
    caption = (
        "Neither model was fitted on these subjects. Both have the same scores, and so the same AUROC. "
        "Observed over expected should be near 1, and the Brier score and the calibration error should be low. "
        f"The new threshold was set {after.threshold_reason}."
    )
    if (prevalence := after.prevalence) and len(findings.labels) == 1:
        caption += f" All figures are for a prevalence of {prevalence:.1%}."
    if findings.limit:
        caption += " An earlier figure is withheld if few moments lie between the two thresholds."
    thresholds = ["Threshold", *(format_number(model.threshold) or "none" for model in (before, after))]
    for index, cutoff in enumerate(findings.cutoffs):
        estimates = overall_metrics(findings, split=findings.main_split, cutoff=cutoff)
        rows = [thresholds]
        metrics = where(estimates, model=before.name)["metric"]
        for metric in metrics:
            if f"{metric}_at_prevalence" in metrics:
                continue  # at the cohort's own rate of the outcome, it would flatter both
            pair = (first_row(where(estimates, model=model.name, metric=metric)) for model in (before, after))
            rows.append([metric_name(metric), *map(with_interval, pair)])
        name = f"recalibration_{index + 1}" if index else "recalibration"
        title = f"Before and after, in the held-out split{cutoff_suffix(cutoff)}"
        yield Table(name, title, ["Metric", "Before", "After"], rows, caption, folded=index > 0)


def _calibration_figure(findings: ShareableFindings, before: ModelFacts, after: ModelFacts, plotter: Plotter) -> Block:
    points = where(findings.results.curves, curve="calibration_after", split=findings.main_split)
    panels = plotter.lines(
        "recalibration",
        f"Held-out split{cutoff_suffix(findings.cutoffs[0])}",
        points.filter(pl.col("model").is_in([before.name, after.name])),
        ("Mean probability", "Share with the outcome"),
        diagonal=True,
        markers=True,
    )
    caption = "The nearer a line lies to the diagonal, the more its probabilities can be trusted."
    return figure_or_reason("Calibration before and after", panels, caption, missing_curve_reason(findings))
