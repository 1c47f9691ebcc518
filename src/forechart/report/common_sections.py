"""Build the parts of a report that every task has: comparisons, curves and training."""

from collections.abc import Iterator
from itertools import product

import polars as pl

from forechart.report.blocks import Block, Figure, Panel, Section, Table, capitalised, format_number, sentences
from forechart.report.comparison import Comparison
from forechart.report.drawing import Plotter
from forechart.results.shareable import ShareableFindings
from forechart.typed_tables import where

_AXIS_LABELS = {
    "roc": ("False-positive rate (1 \u2212 specificity)", "Sensitivity"),
    "precision_recall": ("Sensitivity (recall)", "Positive predictive value"),
    "calibration_before": ("Mean score", "Share with the outcome"),
    "calibration_after": ("Mean probability", "Share with the outcome"),
}
_MAX_UNFOLDED_TRIALS = 12


def overall_metrics(findings: ShareableFindings, **filters: str | None) -> pl.DataFrame:
    """Return the metrics over all subjects, and not over a subgroup, whose columns have the given values."""
    return where(findings.results.metrics, subgroup="all", **filters)


def comparison_of(findings: ShareableFindings) -> Comparison:
    """Return the comparison of a run's models in its test splits."""
    places = list(product(findings.test_splits, findings.cutoffs))
    title, remark = (
        findings.study.report.title,
        sentences(_design(findings), _operating_point(findings), findings.task.cutoffs),
    )
    return Comparison(
        findings.results, places, findings.shown_names, findings.split_name, findings.limit, title, remark
    )


def _design(findings: ShareableFindings) -> str:
    """Say who was scored, in a sentence."""
    split = findings.study.split
    if findings.folds:
        return "Each subject is scored by the model of the fold that held them out, and the folds are pooled."
    if findings.main_split == "tuning":
        return "No subject was held out, so these figures run high."
    if findings.main_split == "held_out" and split.held_out_after:
        return "The split is by date, and no model was fitted on the later subjects."
    if findings.main_split == "held_out" and split.held_out_sites:
        return "The split is by site, and no model was fitted on these sites' subjects."
    return "No model was fitted on these subjects."


def _operating_point(findings: ShareableFindings) -> str:
    """Say what the metrics that depend on a threshold or a prevalence refer to."""
    if len(findings.labels) > 1:
        return "F1 is at a score of 0.5."
    remarks = []
    if (model := findings.models[0]).threshold_rule:
        threshold = "each fold's threshold" if findings.folds else "a threshold"
        remarks.append(f"Sensitivity, specificity and PPV are at {threshold}, set beforehand {model.threshold_reason}.")
    if prevalence := findings.study.evaluation.prevalence:
        remarks.append(f"The Brier score and PPV are for a prevalence of {prevalence:.1%}, and AUPRC is not.")
    elif controls := findings.task.controls_per_case:
        remarks.append(f"AUPRC, the Brier score and PPV reflect the sampling of {controls} controls per case.")
    return " ".join(remarks)


def comparison_tables(findings: ShareableFindings) -> Iterator[Table]:
    """Yield the tables of headline metrics, of paired differences, and of seeds and folds."""
    comparison = comparison_of(findings)
    yield from comparison.results()
    yield from comparison.differences()
    yield from comparison.repeats()


def cutoff_suffix(cutoff: str) -> str:
    """Return the text that follows a split's name in a title. It is empty for a task that has no cutoffs."""
    return "" if cutoff == "all" else f", {cutoff}"


def at_first_cutoff(findings: ShareableFindings) -> str:
    """Return the words that name the first cutoff within a sentence, if the task has cutoffs."""
    return "" if findings.cutoffs[0] == "all" else f" at the cutoff {findings.cutoffs[0]}"


def missing_curve_reason(findings: ShareableFindings) -> str:
    """Return why a split may have no curves."""
    if not findings.limit:
        return "the split does not have both outcomes"
    return f"a curve needs more than {findings.limit} subjects and {2 * findings.limit} predictions with each outcome"


def curve_caption(findings: ShareableFindings, caption: str) -> str:
    """Add to a curve's caption why a small split's curve has few points, and which seed it is of."""
    if findings.results.seeds.height:
        caption += " A model with several seeds is drawn by its first."
    if not findings.limit:
        return caption
    return f"{caption} Two points are merged if {findings.limit} or fewer predictions of an outcome lie between them."


def curve_panels(
    findings: ShareableFindings, plotter: Plotter, curve: str, title: str, split: str | None = None
) -> list[Panel]:
    """Draw one kind of curve for all models at the first cutoff, by default in the main split."""
    split = split or findings.main_split
    points = where(findings.results.curves, curve=curve, split=split, cutoff=findings.cutoffs[0])
    is_calibration = curve.startswith("calibration")
    headline = overall_metrics(findings, split=split, cutoff=findings.cutoffs[0], metric=findings.headline_metric)
    has_both_outcomes = headline["reason"].has_nulls()
    if points.is_empty() and has_both_outcomes and not is_calibration:
        return plotter.withheld(f"{curve}_{split}", title)
    return plotter.lines(
        f"{curve}_{split}",
        title,
        points,
        _AXIS_LABELS[curve],
        y_limits=None if is_calibration else (0, 1.02),
        diagonal=curve != "precision_recall",
        markers=is_calibration,
    )


def training_section(findings: ShareableFindings, plotter: Plotter) -> Section:
    """Build the section on loss curves, chosen labs and the hyperparameter search. It may have no blocks."""
    blocks: list[Block] = []
    if findings.training.epochs.height:
        blocks.append(_loss_figure(findings, plotter))
    blocks += _lab_tables(findings)
    if findings.training.search.height:
        blocks.append(_search_table(findings.training.search))
    return Section("training", "Training", blocks)


def _loss_figure(findings: ShareableFindings, plotter: Plotter) -> Figure:
    """Draw the training and tuning loss per epoch."""
    epochs = findings.training.epochs
    panels = []
    for split in ("train", "tuning"):
        panels += plotter.lines(
            f"loss_{split}",
            capitalised(findings.split_name(split)),
            epochs.with_columns(x="epoch", y=f"{split}_loss"),
            ("Epoch", "Weighted temporal loss"),
            markers=True,
            integer_x=True,
        )
    best_epochs = epochs.filter("kept", pl.col("model").is_in(findings.shown_names)).select("model", "epoch")
    kept = ", ".join(f"{model} {epoch}" for model, epoch in best_epochs.iter_rows())
    caption = f"A tuning loss that turns upward shows overfitting. Each model keeps its best epoch: {kept}."
    return Figure("Training curves", panels, caption)


def _lab_tables(findings: ShareableFindings) -> Iterator[Table]:
    """Yield a table of the labs that each model chose, unless an earlier model has the same table."""
    header = ["Lab", "Training stays", "Labels it matters to", "Of those, hard labels"]
    caption = (
        "Where labs were selected, a lab counts for a label when it is among the largest coefficients of "
        "that label's regression."
    )
    already_listed: list[pl.DataFrame] = []
    for (model,), model_labs in findings.training.labs.group_by("model", maintain_order=True):
        labs = model_labs.drop("model")
        if model not in findings.shown_names or any(labs.equals(earlier) for earlier in already_listed):
            continue
        already_listed.append(labs)
        rows = [
            [
                lab["lab"],
                lab["stays"],
                format_number(lab.get("codes"), 0),
                format_number(lab.get("hard_codes"), 0),
            ]
            for lab in labs.iter_rows(named=True)
        ]
        yield Table(f"labs_{model}", f"Labs chosen: {model}", header, rows, caption)


def _search_table(trials: pl.DataFrame) -> Table:
    """Tabulate the trials of the hyperparameter search."""
    rows = []
    for trial in trials.iter_rows(named=True):
        mark = "chosen" if trial["chosen"] else ""
        rows.append([trial["model"], trial["label"], trial["settings"], mark, format_number(trial["auroc"])])
    return Table(
        "search",
        "Settings searched",
        ["Model", "Label", "Settings", "Choice", "AUROC"],
        rows,
        "Settings were compared by cross-validation within the training split, by subject or matched set.",
        text_columns=4,
        folded=len(rows) > _MAX_UNFOLDED_TRIALS,
    )
