"""Say for whom a model works less well, and which groups are too small to judge."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import polars as pl

from forechart.report.blocks import (
    Block,
    Figure,
    Paragraph,
    Section,
    Table,
    capitalised,
    format_number,
    listed,
    metric_name,
    sentences,
    with_interval,
)
from forechart.report.common_sections import at_first_cutoff, comparison_of
from forechart.report.drawing import Plotter
from forechart.results.fairness import FALSE_ALARM_RATE
from forechart.results.shareable import ShareableFindings
from forechart.results.shareable.estimates import EXACT
from forechart.results.subgroups import MIN_SUBJECTS_TO_JUDGE
from forechart.typed_tables import first_row, where

_CHANCE_AUROC = 0.5
_MAX_GAPS_NAMED = 3  # per metric, in the opening
_EVERYONE = "Everyone"


def fairness_answer(findings: ShareableFindings) -> str:
    """Name the groups for which the first model does worse than for everyone, and those that cannot be judged."""
    own = where(findings.fairness.metrics, model=findings.models[0].name)
    if gaps := [gap for metric in _metrics(findings) if (gap := _gaps(where(own, metric=metric), metric))]:
        found = sentences(*gaps, "With many groups, a gap can be chance.")
    else:
        found = without_gaps(own, _metrics(findings))
    return sentences(
        f"The {len(findings.test_splits)} test cohorts are pooled here." * (len(findings.test_splits) > 1),
        found,
        "No group is too small to judge." * (findings.fairness.too_small.is_empty() and own["group"].count() > 0),
        _not_judged(findings),
    )


def without_gaps(rows: pl.DataFrame, metrics: Sequence[str]) -> str:
    """Say by which characteristics no group does worse. One with a single judged group shows nothing either way."""
    groups = rows.drop_nulls("group").filter(pl.col("group").n_unique().over("characteristic") > 1)
    if groups.is_empty():
        return "No group can be compared with another."
    spans = [span for metric in metrics if (span := _span(where(groups, metric=metric), metric))]
    compared = listed(groups["characteristic"].unique(maintain_order=True).to_list())
    return sentences(
        f"Among the groups by {compared} that can be judged, the model does not do clearly worse for any.",
        f"Across them, {listed(spans)}." * bool(spans),
    )


def _span(rows: pl.DataFrame, metric: str) -> str:
    """Say between which values a metric lies, unless some group has no exact one."""
    if rows["value"].has_nulls():
        return ""
    low, high = (format_number(value, 2) for value in rows["value"].sort().gather([0, -1]))
    return f"the {_in_a_sentence(metric)} is {low if low == high else f'{low} to {high}'}"


def _in_a_sentence(metric: str) -> str:
    name = metric_name(metric)
    return name if name.isupper() else name[0].lower() + name[1:]


def _metrics(findings: ShareableFindings) -> tuple[str, ...]:
    return findings.headline_metric, "sensitivity", FALSE_ALARM_RATE


def _gaps(rows: pl.DataFrame, metric: str) -> str:
    """Say which groups do clearly worse on one metric, the worst first."""
    is_higher = metric == FALSE_ALARM_RATE
    worse = rows.filter("is_worse").sort(pl.coalesce("value", "low"), descending=is_higher).to_dicts()
    if not worse:
        return ""
    named = [f"{row['characteristic']} {_quoted(row['group'])} ({_bare(row)})" for row in worse[:_MAX_GAPS_NAMED]]
    if more := len(worse) - len(named):
        named.append(f"{more} more")
    everyone = _bare(where(rows, group=None).row(0, named=True))
    direction = "higher" if is_higher else "lower"
    return f"The {_in_a_sentence(metric)} is {everyone} overall, and {direction} for {listed(named)}."


def _bare(row: dict[str, object]) -> str:
    return with_interval(row | {"low": None} if row["form"] == EXACT else row)


def _quoted(group: str | None) -> str:
    return f"“{group}”" if group else "values too rare to name"


def _not_judged(findings: ShareableFindings) -> str:
    """Name the groups that are too small, and the characteristics that the data lacks."""
    parts = [
        f"{characteristic} {listed([*map(_quoted, own['group'])])}"
        for (characteristic,), own in findings.fairness.too_small.group_by("characteristic", maintain_order=True)
    ]
    unrecorded = findings.fairness.unrecorded["characteristic"].to_list()
    return sentences(
        f"These groups are too small to judge: {'; '.join(parts)}." * bool(parts),
        f"The data does not record {listed(unrecorded, 'or')}." * bool(unrecorded),
    )


def fairness_section(findings: ShareableFindings, plotter: Plotter) -> Section:
    """Build the pooled figure and tables, and after them the AUROC of each split and cutoff."""
    least = max(MIN_SUBJECTS_TO_JUDGE, findings.limit + 1)
    introduction = sentences(
        _scope(findings),
        f"A group is judged if at least {least} of its subjects have each outcome.",
        _not_judged(findings),
    )
    blocks: list[Block] = [Paragraph(introduction)]
    if findings.fairness.metrics["group"].count():
        blocks += [*_tables(findings), *_forest(findings, plotter)]
    for table in replace(comparison_of(findings), models=[model.name for model in findings.trained]).subgroups():
        pointer = f"The file tables/{table.name}.csv has each group's AUROC in each split and at each cutoff."
        blocks += [replace(table, is_on_page=False), Paragraph(pointer)]
    return Section("groups", "Subgroups", blocks)


def _scope(findings: ShareableFindings) -> str:
    splits = listed([f"the {findings.split_name(split)}" for split in findings.test_splits])
    if len(findings.test_splits) == 1:
        return f"These figures are for {splits}{at_first_cutoff(findings)}."
    return f"These figures pool {splits}{at_first_cutoff(findings)}. No subject is counted twice."


def _tables(findings: ShareableFindings) -> Iterator[Table]:
    metrics = _metrics(findings)
    caption = sentences(
        "The false-alarm rate is the fraction of predictions without the outcome that were flagged.",
        "Each label of each prediction counts once." * (len(findings.labels) > 1),
        "Under each figure is its 95% interval.",
        "A group is clearly worse if the 95% interval of its difference from everyone excludes zero.",
        "Among many groups, one may be so by chance.",
        "A rate that would reveal a small count is given as a range." * bool(findings.limit),
    )
    for index, ((model,), own) in enumerate(findings.fairness.metrics.group_by("model", maintain_order=True)):
        rows, headings, written = [], [], []
        for (characteristic, group), estimates in own.group_by("characteristic", "group", maintain_order=True):
            cells = [with_interval(first_row(where(estimates, metric=metric))) for metric in metrics]
            worse = ", ".join(metric_name(metric) for metric in estimates.filter("is_worse")["metric"])
            rows.append([f"{group} (clearly worse: {worse})" if worse else group or _EVERYONE, *cells])
            headings.append(capitalised(characteristic or ""))
            written.append([characteristic or "all", group or "all", worse, *cells])
        name = f"fairness_{model}"
        parts = dict.fromkeys(metrics, ("low", "high", "reason"))
        header = ["characteristic", "group", "clearly_worse", *metrics]
        yield Table(
            name,
            f"Performance by group: {model}",
            ["Group", *map(metric_name, metrics)],
            rows,
            caption,
            row_groups=headings,
            folded=index > 0,
            for_csv=Table(name, "", header, written, text_columns=3, csv_parts=parts),
        )


def _forest(findings: ShareableFindings, plotter: Plotter) -> Iterator[Figure]:
    metric, row = findings.headline_metric, pl.concat_str("characteristic", "group", separator=": ").fill_null("all")
    points = where(findings.fairness.metrics, metric=metric).with_columns(row=row)
    title = "Pooled cohorts" if len(findings.test_splits) > 1 else capitalised(findings.split_name(findings.main_split))
    if panels := plotter.forest("subgroups", title, points, metric_name(metric), _CHANCE_AUROC):
        caption = "Each line is a 95% interval. The tables above say which groups a model serves clearly worse."
        yield Figure(f"{metric_name(metric)} by group", panels, caption)
