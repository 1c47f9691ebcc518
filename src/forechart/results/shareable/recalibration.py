"""Suppress the results of a model as it was before its recalibration.

It ranks moments as the recalibrated model does, so the difference between their figures counts the moments that lie
between two thresholds. Only what a recalibration changes is shown, and nothing that would give a small count.
"""

from collections.abc import Iterator

import polars as pl

from forechart.results.one_label import CALIBRATION_METRICS
from forechart.results.shareable import estimates
from forechart.results.shareable.curves import curves, separated_points
from forechart.results.shareable.estimates import Row
from forechart.results.shareable.metrics import Assessment
from forechart.typed_tables import where

_OF_BOTH_CLASSES = ("ppv", "ppv_at_prevalence", "alerts_per_1000", "alerts_per_1000_at_prevalence")
_COMPARED = (
    *("auroc", "micro_auroc", *CALIBRATION_METRICS, "sensitivity", "specificity", *_OF_BOTH_CLASSES),
    *("micro_f1_tuned", "macro_f1_tuned"),
)


def earlier_metrics(before: Assessment, after: Assessment) -> Iterator[Row]:
    """Yield the overall metrics that are compared."""
    hidden: list[str] = []
    if before.has_one_label and before.confusion and after.confusion:
        for metric, earlier, later in zip(
            ("sensitivity", "specificity"), before.confusion, after.confusion, strict=False
        ):
            if before.suppression.is_small(abs(earlier - later)):
                hidden += [metric, *_OF_BOTH_CLASSES]
    overall = {row["metric"]: row for row in before.metrics() if row["subgroup"] == "all"}
    for metric in _COMPARED:
        if metric in overall:
            yield estimates.withheld(overall[metric]) if metric in hidden else overall[metric]


def earlier_calibration(before: Assessment, shown: pl.DataFrame | None, prevalence: float | None) -> pl.DataFrame:
    """Return the calibration curve. If the model keeps the order of the scores, it uses only the `shown` points."""
    points = where(before.results.operating_points, by="probability")
    if shown is None:
        points = separated_points(points, before.suppression)
    else:
        counts = ["true_positives", "false_positives"]
        points = points.drop("is_bin_edge").join(shown.select(*counts, "is_bin_edge"), on=counts, maintain_order="left")
    return where(curves(points, points, prevalence), curve="calibration_after")
