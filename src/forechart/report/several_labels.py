"""Results for tasks with several labels."""

from collections.abc import Iterator

import polars as pl

from forechart.report import published
from forechart.report.blocks import (
    Block,
    Figure,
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
from forechart.typed_tables import first_row, where

_TABLE_1 = {"micro_f1": "F1", "micro_auroc": "AUC", "precision_at_5": "P@5"}


def several_label_sections(findings: Findings, suppression: Suppression, drawing: Drawing) -> list[Section]:
    first = findings.cutoffs[0]
    at = f"{split_name(findings.main_split)}" + ("" if first == "all" else f", {first}")
    panels = curve_panels(findings, drawing, "roc", "ROC") + curve_panels(
        findings, drawing, "precision_recall", "Precision and recall"
    )
    calibration = curve_panels(findings, drawing, "calibration_before", "Raw scores") + curve_panels(
        findings, drawing, "calibration_after", "Calibrated probabilities"
    )
    results = [
        *_paper_tables(findings),
        *_over_time(findings, suppression, drawing),
        *_with_intervals(findings),
        figure_or_reason(
            f"Ranking of all moment and label pairs ({at})",
            panels,
            "A curve nearer the top ranks true labels above false ones more often.",
            "no label has both outcomes",
        ),
        figure_or_reason(
            f"Calibration ({at})",
            calibration,
            "Points on the diagonal mean that a label given 30% turns out true 30% of the time.",
            "there are too few predictions",
        ),
        *_modalities(findings, drawing),
        _by_code(findings, suppression),
        *subgroups(findings, suppression, drawing),
    ]
    return [Section("results", "Results", results), *training(findings, suppression, drawing)]


def _cutoff_name(cutoff: str) -> str:
    names = {"end": "Last day", "before_summary": "Before summary", "all": "All moments"}
    return names.get(cutoff, f"0\u2013{cutoff[:-1]} days" if cutoff[:-1].isdigit() and cutoff.endswith("d") else cutoff)


def _percent(findings: Findings, section: str, **equal: str | None) -> str:
    """The mean over seeds, with its standard deviation where there are several."""
    names = [model.name for model in findings.models if model.section == section]
    values = overall(findings, **equal).filter(pl.col("model").is_in(names))["value"].drop_nulls().to_numpy() * 100
    if not len(values):
        return "missing"
    return number(values.mean(), 1) + (f" ±{values.std(ddof=1):.1f}" if len(values) > 1 else "")


def _paper_tables(findings: Findings) -> Iterator[Block]:
    cutoffs = [cutoff for cutoff in reversed(findings.cutoffs) if cutoff != "before_summary"] or list(findings.cutoffs)
    rows = [
        [
            section,
            *(
                _percent(findings, section, split=findings.main_split, cutoff=c, metric=m)
                for c in cutoffs
                for m in _TABLE_1
            ),
        ]
        for section in findings.shown
    ]
    seeds = (
        " Where a model has several seeds, their mean ± standard deviation."
        if len(findings.shown) < len(findings.models)
        else ""
    )
    theirs = (
        " Rows or columns marked published are the MIHST paper's, and were not measured here."
        if findings.is_paper_benchmark
        else ""
    )
    for name, figures in published.TABLE_1.items() if findings.is_paper_benchmark else ():
        by_cutoff = {
            cutoff: figures.split()[3 * at : 3 * at + 3] for at, cutoff in enumerate(published.TABLE_1_CUTOFFS)
        }
        rows.append(
            [
                f"{name} (published)",
                *(cell for cutoff in cutoffs for cell in by_cutoff.get(cutoff) or [""] * 3),
            ]
        )
    yield Table(
        "table_1",
        f"Table 1. Performance in the {split_name(findings.main_split)}",
        ["Model", *[*_TABLE_1.values()] * len(cutoffs)],
        rows,
        (
            "Micro-F1 at a score of 0.5, micro-AUC and precision among the top five labels, in percent; "
            f"higher is better.{seeds}{theirs}"
        ),
        groups=[("", 1), *((_cutoff_name(cutoff), 3) for cutoff in cutoffs)],
    )
    if overall(findings, split="tuning").height:
        columns = {
            s: [_percent(findings, s, split="tuning", cutoff=c, metric="micro_f1") for c in findings.cutoffs]
            for s in findings.shown
        }
        for name, figures in published.TABLE_2.items() if findings.is_paper_benchmark else ():
            known = dict(zip(published.TABLE_2_CUTOFFS, figures.split(), strict=True))
            columns[f"{name} (published)"] = [known.get(cutoff, "") for cutoff in findings.cutoffs]
        rows = [
            [_cutoff_name(cutoff), *(column[at] for column in columns.values())]
            for at, cutoff in enumerate(findings.cutoffs)
        ]
        reading = (
            "For comparing variants, in percent. Training stopped on this split, "
            f"so its figures run a little high.{seeds}{theirs}"
        )
        yield Table("table_2", "Table 2. Micro-F1 in the tuning split", ["Cutoff", *columns], rows, reading)


def _over_time(findings: Findings, suppression: Suppression, drawing: Drawing) -> Iterator[Block]:
    if findings.course is not None:
        points = findings.course.with_columns(x="days", y="value")
        yield figure_or_reason(
            "Performance against time since admission",
            drawing.lines(
                "course",
                split_name(findings.main_split).capitalize(),
                points,
                ("Days since admission", metric_name(findings.headline_metric)),
                markers=True,
            ),
            (
                "A rising line means that the forecast improves as the chart fills; "
                "a stay that has ended is scored just before its summary."
            ),
            "no label has both outcomes",
        )
    if (ended := where(findings.cohort.cutoffs, split=findings.main_split)).height:
        rows = [
            [
                row["cutoff"],
                suppression.count(row["stays"]),
                suppression.part(row["ended"], row["stays"]),
                number(row["median_hours"] / 24, 1),
            ]
            for row in ended.iter_rows(named=True)
        ]
        reading = (
            "Every stay is scored at every cutoff. For a stay that has already ended, "
            "a forecast comes too late to act on."
        )
        yield Table(
            "cutoffs",
            "Stays already over at each cutoff",
            ["Cutoff", "Stays", "Already ended", "Median days since admission"],
            rows,
            reading,
        )


def _with_intervals(findings: Findings) -> Iterator[Block]:
    main = overall(findings, split=findings.main_split)
    for place, metric in enumerate(main["metric"].unique(maintain_order=True) if main.height else ()):
        rows = [
            [
                model,
                *(
                    with_interval(first_row(main.filter(model=model, cutoff=c, metric=metric)))
                    for c in findings.cutoffs
                ),
            ]
            for model in findings.shown
        ]
        reading = "Under each figure is its 95% interval from resampling patients."
        yield Table(
            metric,
            f"{metric_name(metric)} by cutoff",
            ["Model", *findings.cutoffs],
            rows,
            reading,
            folded=place > 0,
        )


def _modalities(findings: Findings, drawing: Drawing) -> Iterator[Block]:
    panels = []
    for model in findings.trained:
        for other in findings.trained:
            if other.name in model.same_but_for_inputs and set(other.inputs) < set(model.inputs):
                added = " and ".join(name for name in model.inputs if name not in other.inputs)
                gains = where(
                    findings.results.differences,
                    model=model.name,
                    minus=other.name,
                    split=findings.main_split,
                    metric="micro_auroc",
                )
                if gains.height:
                    title = f"Adding {added} to {other.name}"
                    panels += drawing.forest(
                        f"gain_{model.name}_over_{other.name}",
                        title,
                        gains.with_columns(row="cutoff"),
                        "Gain in micro-AUROC",
                        0,
                    )
    if panels:
        yield Figure(
            "What each modality adds",
            panels,
            "An interval wholly to the right of zero means that the added input helps at that cutoff.",
        )
    elif any(len(model.inputs) > 1 for model in findings.trained):
        yield Note(
            "This figure cannot be drawn: it needs two models that differ only in their inputs.",
            "What each modality adds",
        )


def _by_code(findings: Findings, suppression: Suppression) -> Block:
    model = findings.shown[0]
    table = where(findings.results.labels, model=model, split=findings.main_split)
    if table.is_empty():
        return Note("This table cannot be made: there are no predictions to evaluate.", "Results by label")
    cutoffs = list(dict.fromkeys([findings.cutoffs[0], findings.cutoffs[-1]]))
    descriptions = findings.descriptions
    by_cutoff = {(row["label"], row["cutoff"]): row for row in table.iter_rows(named=True)}
    counts = table.group_by("label").agg(pl.col("positive_subjects").max())
    # Sorted by the count as shown, or the order would tell suppressed counts apart.
    counts = counts.sort(
        pl.col("positive_subjects").clip(lower_bound=suppression.limit), "label", descending=[True, False]
    )
    rows = []
    for label, count in counts.iter_rows():
        cells = []
        for cutoff in cutoffs:
            row = by_cutoff.get((label, cutoff))
            shown = row and with_interval(
                {**row, "metric": "auroc", "value": row["auroc"], "reason": "one outcome only"}
            )
            cells += (
                ["withheld", ""] if suppression.is_small(count) else [shown or "", number(row["f1"]) if row else ""]
            )
        rows.append([label, descriptions.get(label, ""), suppression.count(count), *cells])
    return Table(
        "by_label",
        f"Results by label: {model}",
        ["Label", "Description", "Subjects with it", *["AUROC", "F1"] * len(cutoffs)],
        rows,
        (
            "The commonest labels come first. A rare label has a wide interval, "
            "so compare intervals and not single figures."
        ),
        groups=[("", 3), *((_cutoff_name(cutoff), 2) for cutoff in cutoffs)],
        text_columns=2,
        folded=len(rows) > 60,
    )
