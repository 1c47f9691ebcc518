"""The parts of a report that every task has: curves, subgroups and training."""

from collections.abc import Iterator

import polars as pl

from forechart.report.blocks import (
    Block,
    Figure,
    Panel,
    Section,
    Table,
    figure_or_reason,
    metric_name,
    number,
)
from forechart.report.drawing import Drawing
from forechart.results.findings import Findings, split_name
from forechart.results.suppression import Suppression
from forechart.typed_tables import where

_AXES = {
    "roc": ("False-positive rate (1 \u2212 specificity)", "Sensitivity"),
    "precision_recall": ("Sensitivity (recall)", "Positive predictive value (precision)"),
    "calibration_before": ("Mean score", "Share with the outcome"),
    "calibration_after": ("Mean probability", "Share with the outcome"),
}


def curve_panels(findings: Findings, drawing: Drawing, curve: str, title: str, split: str | None = None) -> list[Panel]:
    split = split or findings.main_split
    points = where(findings.results.curves, curve=curve, split=split, cutoff=findings.cutoffs[0])
    is_calibration = curve.startswith("calibration")
    return drawing.lines(
        f"{curve}_{split}",
        title,
        points,
        _AXES[curve],
        limits=None if is_calibration else (0, 1.02),
        diagonal=curve != "precision_recall",
        markers=is_calibration,
    )


def subgroups(findings: Findings, suppression: Suppression, drawing: Drawing) -> Iterator[Block]:
    metrics = where(
        findings.results.metrics, split=findings.main_split, cutoff=findings.cutoffs[0], metric=findings.headline_metric
    )
    if metrics.is_empty() or metrics["subgroup"].n_unique() == 1:
        return
    points = suppression.large_enough(
        metrics.filter(pl.col("model").is_in([model.name for model in findings.trained])),
        one_label=len(findings.labels) == 1,
    )
    points = points.drop_nulls("value").with_columns(row="subgroup")
    name = metric_name(findings.headline_metric)
    panels = (
        drawing.forest("subgroups", split_name(findings.main_split).capitalize(), points, name, 0.5, wide=True)
        if points["row"].n_unique() > 1
        else []
    )
    yield figure_or_reason(
        "Subgroups",
        panels,
        (
            "A group whose interval lies well to the left of the others is served worse; "
            f"groups with up to {suppression.limit} subjects with either outcome are left out."
        ),
        f"no subgroup has more than {suppression.limit} subjects with each outcome",
        wide=True,
    )


def training(findings: Findings, suppression: Suppression, drawing: Drawing) -> list[Section]:
    blocks: list[Block] = []
    if (epochs := findings.training.epochs).height:
        panels = [
            panel
            for part in ("train", "tuning")
            for panel in drawing.lines(
                f"loss_{part}",
                split_name(part).capitalize(),
                epochs.with_columns(x="epoch", y=f"{part}_loss"),
                ("Epoch", "Weighted temporal loss"),
                markers=True,
                whole_x=True,
            )
        ]
        kept = ", ".join(
            f"{model} {epoch}"
            for model, epoch in epochs.filter("kept", pl.col("model").is_in(findings.shown))
            .select("model", "epoch")
            .iter_rows()
        )
        blocks.append(
            Figure(
                "Training curves",
                panels,
                f"A tuning loss that turns upward shows overfitting, so the best epoch is kept ({kept}).",
            )
        )
    listed: list[pl.DataFrame] = []
    for (model,), labs in findings.training.labs.group_by("model", maintain_order=True):
        if model in findings.shown and not any(labs.drop("model").equals(earlier) for earlier in listed):
            listed.append(labs.drop("model"))
            rows = [
                [
                    lab["lab"],
                    suppression.count(lab.get("stays")),
                    number(lab.get("codes"), 0),
                    number(lab.get("hard_codes"), 0),
                ]
                for lab in labs.iter_rows(named=True)
            ]
            reading = (
                "Where labs were selected, a lab counts for a label when it is among the largest coefficients of "
                "that label's regression."
            )
            blocks.append(
                Table(
                    f"labs_{model}",
                    f"Labs chosen: {model}",
                    ["Lab", "Training stays", "Labels it matters to", "Of those, hard labels"],
                    rows,
                    reading,
                )
            )
    if (trials := findings.training.search).height:
        rows = [
            [t["model"], t["label"], t["settings"], number(t["auroc"]), "chosen" if t["chosen"] else ""]
            for t in trials.iter_rows(named=True)
        ]
        reading = "Cross-validation within the training split, with each subject or matched set kept in one fold."
        blocks.append(
            Table(
                "search",
                "Settings searched",
                ["Model", "Label", "Settings", "AUROC", ""],
                rows,
                reading,
                text_columns=3,
                folded=len(rows) > 12,
            )
        )
    return [Section("training", "Training", blocks)] if blocks else []
