"""Build the report's section on who was studied and how well they were matched."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from forechart.report.blocks import (
    Block,
    Figure,
    Panel,
    Paragraph,
    Section,
    Table,
    capitalised,
    format_number,
    listed,
    sentences,
)
from forechart.report.cells import numeric_rows
from forechart.report.flow_diagram import FlowBox, flow_diagram
from forechart.results.shareable import ShareableFindings
from forechart.results.shareable.participants import OLDEST_AGE_SHOWN
from forechart.results.suppression import WITHHELD

_YEARS_PER_AGE_BAND = 5
_FLOW_HEADER = ("Of", "Step", "Count")


def participants_section(findings: ShareableFindings) -> Section:
    """Build who was included, the flow, the cohort characteristics and, for a matched cohort, its balance."""
    tables = findings.participants
    blocks = [
        *_coverage(findings),
        *_flows(findings),
        _characteristics_table(findings),
        *_balance_tables(tables.balance),
        *_short_age_bands_table(tables.short_bands),
    ]
    return Section("participants", "Participants", blocks)


def _coverage(findings: ShareableFindings) -> Iterator[Block]:
    """Yield the ages, years and sites of the whole study in sentences, and of each split in a table."""
    whole, *groups = findings.participants.coverage.to_dicts()
    ages, years = _span(whole["youngest"], whole["oldest"]), _span(whole["first_year"], whole["last_year"])
    if whole["oldest"] == OLDEST_AGE_SHOWN:
        ages += " or over"
    left_out = [f"{whole['ages_left_out']} subjects at each end of the ages"] if ages else []
    left_out += [f"{findings.limit} subjects at each end of the years"] if years else []
    text = sentences(
        findings.task.population,
        ages and f"The subjects were aged {ages} at their first prediction, with a median of {whole['median_age']}.",
        years and f"The predictions were made in {years}, by the dates in the data.",
        f"Sites: {whole['sites']}." if whole["sites"] else "The data records no site.",
        f"So that they point to nobody, these ranges leave out {listed(left_out)}." * bool(findings.limit and left_out),
    )
    yield Paragraph(text, "Who was included")
    headings = {
        "sites": "Sites",
        "first_year": "First year",
        "last_year": "Last year",
        "lower_quartile": "Age, lower quartile",
        "median_age": "Age, median",
        "upper_quartile": "Age, upper quartile",
    }
    columns = [column for column in headings if any(group[column] is not None for group in groups)]
    if columns:
        rows = [
            [
                _group_name(group["group"], findings),
                *(WITHHELD if group[at] is None else str(group[at]) for at in columns),
            ]
            for group in groups
        ]
        header = ["Split", *(headings[column] for column in columns)]
        yield Table("coverage", "Sites, years and ages", header, rows, text_columns=1 + ("sites" in columns))


def _span(first: int | None, last: int | None) -> str:
    if first is None or last is None:
        return ""
    return str(first) if first == last else f"{min(first, last)} to {max(first, last)}"


def _group_name(group: str, findings: ShareableFindings) -> str:
    return "all folds" if findings.folds and group == "held_out" else group


def _flows(findings: ShareableFindings) -> Iterator[Block]:
    """Yield each cohort's flow diagram, and the same counts as a table."""
    caption = "The rules are applied from the top down. Whoever meets several is counted under the first."
    watermark = "Synthetic data" if findings.synthetic else ""
    for index, ((cohort,), flow) in enumerate(findings.participants.flow.group_by("cohort", maintain_order=True)):
        title = "Participant flow" if cohort == "all" else f"Participant flow: {cohort}"
        panels, rows = [], []
        for (unit,), steps in flow.group_by("unit", maintain_order=True):
            boxes = [
                FlowBox(_step_in_words(role, step), count, role == "excluded") for *_, role, step, count in steps.rows()
            ]
            own = [[unit.capitalize(), box.text, box.number] for box in boxes]
            header, *cells = numeric_rows(Table("", "", _FLOW_HEADER, own, text_columns=2)).rows()
            panels.append(
                Panel(
                    f"flow_{cohort}_{unit.replace(' ', '_')}",
                    unit.capitalize(),
                    flow_diagram(capitalised(unit), boxes, watermark),
                    pl.DataFrame(cells, dict.fromkeys(header, pl.String), orient="row"),
                    "; ".join(f"{box.text}: {box.number}" for box in boxes),
                )
            )
            rows += own
        yield Figure(title, panels, caption, folded=index > 0)
        yield Table(f"flow_{cohort}", title, _FLOW_HEADER, rows, caption, text_columns=2, is_on_page=False)


def _step_in_words(role: str, step: str) -> str:
    if role == "start":
        return capitalised(step)
    return "Included" if role == "included" else f"excluded: {step}"


def _by_characteristic(table: Table) -> Table:
    """Show a table's first column as headings above its values. Its CSV file keeps the column."""
    groups = [(name, span - (index == 0)) for index, (name, span) in enumerate(table.column_groups)]
    return replace(
        table,
        header=[table.header[0], *table.header[2:]],
        rows=[[value or characteristic, *cells] for characteristic, value, *cells in table.rows],
        row_groups=[characteristic if value else "" for characteristic, value, *_ in table.rows],
        column_groups=groups,
        text_columns=1,
        for_csv=table,
    )


def _characteristics_table(findings: ShareableFindings) -> Table:
    """Tabulate each split's size and demographics."""
    sizes = findings.participants.sizes
    rows = [["Subjects", "", *sizes["subjects"]], ["Moments", "", *sizes["moments"]]]
    if len(findings.labels) == 1:
        rows.append(["Subjects with the outcome", "", *sizes["positive_subjects"]])
    by_value = findings.participants.characteristics.group_by("characteristic", "value", maintain_order=True)
    rows += [[capitalised(name), value, *by_group["subjects"]] for (name, value), by_group in by_value]
    caption = (
        "The table counts the subjects of each split. No subject is in two splits, and a very small split is counted "
        "together with another. A moment is one time of prediction, and age is taken at a subject's first."
    )
    if findings.limit and not findings.participants.balance.is_empty():
        caption += (
            " In a matched cohort, a count of subjects is a multiple of its cases. "
            f"So a count is hidden if it could stand for {findings.limit} cases or fewer."
        )
    header = ["Characteristic", "Value", *(_group_name(group, findings) for group in sizes["group"])]
    return _by_characteristic(Table("characteristics", "Cohort characteristics", header, rows, caption, text_columns=2))


def _balance_tables(balances: pl.DataFrame) -> Iterator[Table]:
    """Yield each matched cohort's table that compares its cases with its controls."""
    caption = "Cases and controls count as alike if their standardised difference after matching is within ±0.1."
    for index, ((cohort,), balance) in enumerate(balances.group_by("cohort", maintain_order=True)):
        rows = [
            [
                "Mean age" if row["characteristic"] == "age" else capitalised(row["characteristic"]),
                row["value"] or "",
                row["cases"],
                row["controls"],
                format_number(row["before"], 2),
                format_number(row["after"], 2),
            ]
            for row in balance.iter_rows(named=True)
        ]
        table = Table(
            f"balance_{cohort}",
            f"Matching balance: {cohort}",
            ["Characteristic", "Value", "Cases", "Controls", "Before", "After"],
            rows,
            caption,
            column_groups=[("", 4), ("Standardised difference", 2)],
            text_columns=2,
            folded=index > 0,
        )
        yield _by_characteristic(table)


def _short_age_bands_table(short_bands: pl.DataFrame) -> Iterator[Table]:
    """Yield the table of age bands that got fewer controls than were sought, if there are any."""
    if short_bands.is_empty():
        return
    rows = [
        [cohort, f"{from_age} to {from_age + _YEARS_PER_AGE_BAND - 1}", cases, controls_per_case]
        for cohort, from_age, cases, controls_per_case in short_bands.iter_rows()
    ]
    yield Table(
        "short_bands",
        "Age bands short of controls",
        ["Cohort", "Ages", "Cases", "Controls a case"],
        rows,
        "These bands had too few eligible controls, which were shared out as evenly as possible.",
        text_columns=2,
        folded=True,
    )
