"""Results for tasks with one outcome."""

from collections.abc import Iterator

import polars as pl

from forechart.report.attributions import attributions
from forechart.report.blocks import (
    Block,
    Note,
    Section,
    Table,
    figure_or_reason,
    metric_name,
    number,
    with_interval,
)
from forechart.report.drawing import Drawing
from forechart.report.shared import curve_panels, subgroups, training
from forechart.report.summary import overall
from forechart.results.findings import Findings, split_name
from forechart.results.suppression import Suppression
from forechart.study import FREQUENCY_BASELINE
from forechart.typed_tables import first_row, where

_ONE_OUTCOME = "the split does not have both outcomes"
_LEAD_METRICS = (
    *("found_before_onset", "random_found_before_onset", "found_at_first_moment", "missed_before_onset"),
    *(
        "controls_ever_flagged",
        "random_controls_ever_flagged",
        "mean_lead_days",
        "random_mean_lead_days",
        "median_lead_days",
    ),
)
_SHARES_OF_SUBJECTS = ("found_before_onset", "found_at_first_moment", "missed_before_onset", "controls_ever_flagged")
_SAFE_WITH_FEW = (
    "auroc",
    "auprc",
    "auroc_by_patient",
    "brier",
    "calibration_error",
    "observed_over_expected",
)


def one_label_sections(findings: Findings, suppression: Suppression, drawing: Drawing) -> list[Section]:
    sections = [
        Section(
            "results",
            "Results",
            [*_discrimination(findings, suppression, drawing), *subgroups(findings, suppression, drawing)],
        ),
        Section("decisions", "Probabilities and thresholds", [*_decisions(findings, suppression, drawing)]),
        Section("lead", "Lead time", [*_lead_time(findings, suppression, drawing)]),
        Section("features", "What the models rely on", [*attributions(findings, suppression, drawing)]),
        *training(findings, suppression, drawing),
    ]
    return [section for section in sections if section.blocks]


def probability_caveat(findings: Findings) -> str:
    if prevalence := findings.study.evaluation.prevalence:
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


def _has_few(findings: Findings, suppression: Suppression, split: str | None) -> bool:
    """With few cases, a share such as 2/3 gives their counts away."""
    sizes = first_row(where(findings.data.sizes, split=split))
    return sizes is not None and suppression.is_small(sizes["positive_subjects"])


def _metric_table(
    findings: Findings, suppression: Suppression, split: str, cutoff: str, metrics: list[str], models: list[str]
) -> list[list[str]]:
    rows = overall(findings, split=split, cutoff=cutoff)

    cases = where(findings.results.lead_times, split=split, cutoff=cutoff, model=models[0]).height

    def cell(model: str, metric: str) -> str:
        row = first_row(rows.filter(model=model, metric=metric))
        if row is None or row["value"] is None:
            return "no threshold" if row and row["reason"].startswith("no threshold") else with_interval(row)
        if metric not in _SAFE_WITH_FEW and _has_few(findings, suppression, split):
            return "withheld"
        if metric in _SHARES_OF_SUBJECTS:  # beside the number of subjects, a share is a count
            whole = row["subjects"] - row["positive_subjects"] if metric.startswith("controls") else cases
            part = round(row["value"] * whole)
            if suppression.is_small(part) or suppression.is_small(whole - part):
                return f"{suppression.part(part, whole)} of {suppression.count(whole)}"
        return with_interval(row)

    return [
        [metric_name(metric), *(cell(model, metric) for model in models)]
        for metric in metrics
        if metric in rows["metric"]
    ]


def _discrimination(findings: Findings, suppression: Suppression, drawing: Drawing) -> Iterator[Block]:
    splits = findings.test_splits
    rows = [
        [
            split + ("" if cutoff == "all" else f", {cutoff}"),
            *(
                with_interval(first_row(overall(findings, split=split, cutoff=cutoff, model=model, metric="auroc")))
                for model in findings.shown
            ),
        ]
        for split in splits
        for cutoff in findings.cutoffs
    ]
    yield Table(
        "auroc",
        "AUROC in each cohort",
        ["Cohort", *findings.shown],
        rows,
        "Over all moments, with the 95% interval from resampling patients.",
    )
    for curve, title, reading in (
        (
            "roc",
            "ROC curves",
            "A curve nearer the top left finds more cases for the same share of false alarms; the diagonal is chance.",
        ),
        (
            "precision_recall",
            "Precision and recall",
            "A higher curve means that more of the flagged moments are true, at the cohort's own rate of the outcome.",
        ),
    ):
        panels = [
            panel
            for split in splits
            for panel in curve_panels(findings, drawing, curve, split_name(split).capitalize(), split)
        ]
        yield figure_or_reason(title, panels, reading, _ONE_OUTCOME)
    metrics = [
        metric
        for metric in findings.results.metrics["metric"].unique(maintain_order=True)
        if metric not in _LEAD_METRICS
    ]
    for place, (split, cutoff) in enumerate((split, cutoff) for split in splits for cutoff in findings.cutoffs):
        title = f"All metrics: {split_name(split)}" + ("" if cutoff == "all" else f", {cutoff}")
        reading = f"Thresholds were fixed before this cohort was scored. {probability_caveat(findings)}"
        table = _metric_table(findings, suppression, split, cutoff, metrics, findings.shown)
        yield Table(
            f"metrics_{split}_{place + 1}",
            title,
            ["Metric", *findings.shown],
            table,
            reading,
            folded=place > 0,
        )

    order = findings.shown
    pairs = [
        (later, earlier)
        for at, earlier in enumerate(m.name for m in findings.trained)
        for later in order[at + 1 : len(findings.trained)]
    ]
    pairs += [(model.name, findings.baseline) for model in findings.trained if findings.baseline]
    if pairs and findings.results.differences.height:
        rows = [
            [
                f"{model} \u2212 {other}",
                *(
                    with_interval(
                        first_row(
                            where(
                                findings.results.differences,
                                model=model,
                                minus=other,
                                split=split,
                                cutoff=findings.cutoffs[0],
                                metric="auroc",
                            )
                        ),
                        "+",
                    )
                    for split in splits
                ),
            ]
            for model, other in pairs
        ]
        reading = (
            "Both models are scored on the same resamples. An interval that holds zero does not show a difference."
        )
        yield Table("differences", "Paired differences in AUROC", ["Models", *splits], rows, reading)


def _decisions(findings: Findings, suppression: Suppression, drawing: Drawing) -> Iterator[Block]:
    here = {"split": findings.main_split, "cutoff": findings.cutoffs[0]}
    if caveat := probability_caveat(findings):
        yield Note(caveat)
    if _has_few(findings, suppression, findings.main_split):
        yield Note(
            "Calibration, thresholds and decision curves are not shown: "
            f"at most {suppression.limit} subjects have the outcome."
        )
        return
    panels = curve_panels(findings, drawing, "calibration_before", "Before: raw scores") + curve_panels(
        findings, drawing, "calibration_after", "After: probabilities"
    )
    yield figure_or_reason(
        "Calibration",
        panels,
        "Points on the diagonal mean that of the moments given 30%, 30% have the outcome.",
        "there are too few moments with each outcome",
    )
    for place, model in enumerate(findings.trained):
        if (table := where(findings.results.thresholds, model=model.name, **here)).height:
            rows = [
                [
                    number(row["threshold"]) + (" (chosen)" if row["chosen"] else ""),
                    *(number(row[name]) for name in ("sensitivity", "specificity", "ppv")),
                    number(row["alerts_per_1000"], 0),
                ]
                for row in table.iter_rows(named=True)
            ]
            chosen = (
                f"The threshold was chosen beforehand, for {model.threshold_rule}"
                if model.threshold_rule
                else "No threshold was chosen"
            )
            header = [
                "Probability at least",
                "Sensitivity",
                "Specificity",
                "Positive predictive value",
                "Alerts per 1,000 moments",
            ]
            yield Table(
                f"thresholds_{model.name}",
                f"Thresholds: {model.name}",
                header,
                rows,
                f"{chosen}; the other rows show the trade-off in the {split_name(findings.main_split)}.",
                folded=place > 0,
            )
    points, everyone = (
        where(findings.results.curves, curve="decision", **here),
        where(findings.results.curves, curve="decision_flag_all", model=findings.shown[0], **here),
    )
    panels = []
    if points.height:
        top = max(points["y"].to_numpy().max(), everyone["y"].to_numpy().max(), 1e-3)
        points = points.filter(pl.col("model") != FREQUENCY_BASELINE)
        names = ("Probability at which one would act", "Net benefit (true alerts per moment)")
        panels = drawing.lines(
            "decision",
            split_name(findings.main_split).capitalize(),
            points,
            names,
            limits=(-0.2 * top, 1.1 * top),
            guide=everyone,
        )
    yield figure_or_reason(
        "Decision curves",
        panels,
        "A model is worth using where its line is above both zero (flag no one) and the dotted line (flag everyone).",
        _ONE_OUTCOME,
    )


def _lead_time(findings: Findings, suppression: Suppression, drawing: Drawing) -> Iterator[Block]:
    cutoff = findings.cutoffs[0]
    if not overall(findings, metric="found_before_onset").height:
        return
    models = [name for name in findings.shown if name != FREQUENCY_BASELINE]
    for place, split in enumerate(findings.test_splits):
        rows = _metric_table(findings, suppression, split, cutoff, list(_LEAD_METRICS), models)
        reading = (
            "Given enough visits a coin flags nearly everyone, "
            "so read each figure beside the random flag's and the controls'."
        )
        yield Table(
            f"lead_time_{split}",
            f"Lead time: {split_name(split)}",
            ["Metric", *models],
            rows,
            reading,
            folded=place > 0,
        )
    panels = []
    for model in findings.trained:
        cases = where(findings.results.lead_times, model=model.name, split=findings.main_split, cutoff=cutoff)
        if cases.height > suppression.limit:
            few_missed = suppression.is_small(cases["lead_days"].null_count())
            panels += drawing.leads(f"lead_{model.name}", model.name, cases.drop_nulls() if few_missed else cases)
    yield figure_or_reason(
        "Lead against the longest possible lead",
        panels,
        (
            "Each mark is a case; one on the diagonal was flagged at the first moment on record, "
            "and a few missed cases are not drawn."
        ),
        f"it needs a threshold and more than {suppression.limit} cases",
    )
