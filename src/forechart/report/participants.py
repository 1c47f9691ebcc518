"""Build the report's section on who was studied and how well they were matched."""

from collections.abc import Iterator

import polars as pl

from forechart.report.blocks import Section, Table, format_number
from forechart.results.shareable import ShareableFindings

_YEARS_PER_AGE_BAND = 5


def participants_section(findings: ShareableFindings) -> Section:
    """Build the participant flow, the cohort characteristics and, for a matched cohort, its balance."""
    tables = findings.participants
    blocks = [
        *_flow_tables(tables.flow),
        _characteristics_table(findings),
        *_balance_tables(tables.balance),
        *_short_age_bands_table(tables.short_bands),
    ]
    return Section("participants", "Participants", blocks)


def _flow_tables(flows: pl.DataFrame) -> Iterator[Table]:
    """Yield each cohort's table of exclusions."""
    caption = "Each rule is applied, in order, to those whom the rules above it left."
    for index, ((cohort,), flow) in enumerate(flows.group_by("cohort", maintain_order=True)):
        rows = []
        for _, unit, role, step, count in flow.iter_rows():
            if role == "start":
                rows.append([unit.capitalize(), step.capitalize(), count])
            else:
                rows.append(["", "Included" if role == "included" else f"excluded: {step}", count])
        title = "Participant flow" if cohort == "all" else f"Participant flow: {cohort}"
        yield Table(f"flow_{cohort}", title, ["Of", "Step", "Count"], rows, caption, text_columns=2, folded=index > 0)


def _characteristics_table(findings: ShareableFindings) -> Table:
    """Tabulate each split's size and demographics."""
    sizes = findings.participants.sizes
    rows = [["Subjects", "", *sizes["subjects"]], ["Moments", "", *sizes["moments"]]]
    if len(findings.labels) == 1:
        rows.append(["Subjects with the outcome", "", *sizes["positive_subjects"]])
    characteristics = findings.participants.characteristics
    for (characteristic,), values in characteristics.group_by("characteristic", maintain_order=True):
        for index, ((value,), by_group) in enumerate(values.group_by("value", maintain_order=True)):
            rows.append([characteristic.capitalize() if index == 0 else "", value, *by_group["subjects"]])
    caption = (
        "Subjects in each split; no subject is in two, and a very small split is counted with another. "
        "Age is that at a subject's first moment."
    )
    if findings.limit and not findings.participants.balance.is_empty():
        caption += (
            " Matching makes a count of subjects a multiple of its cases, "
            f"so a count is hidden if it could stand for {findings.limit} cases or fewer."
        )
    groups = sizes["group"].replace("held_out", "all folds") if findings.folds else sizes["group"]
    return Table("characteristics", "Cohort characteristics", ["", "", *groups], rows, caption, text_columns=2)


def _balance_tables(balances: pl.DataFrame) -> Iterator[Table]:
    """Yield each matched cohort's table that compares its cases with its controls."""
    caption = (
        "A standardised difference within ±0.1 after matching means that cases and controls are alike in that respect."
    )
    for index, ((cohort,), balance) in enumerate(balances.group_by("cohort", maintain_order=True)):
        rows = []
        for (characteristic,), values in balance.group_by("characteristic", maintain_order=True):
            heading = "Mean age" if characteristic == "age" else characteristic.capitalize()
            for number, row in enumerate(values.iter_rows(named=True)):
                differences = [format_number(row["before"], 2), format_number(row["after"], 2)]
                rows.append(
                    [heading if number == 0 else "", row["value"] or "", row["cases"], row["controls"], *differences]
                )
        yield Table(
            f"balance_{cohort}",
            f"Matching balance: {cohort}",
            ["", "", "Cases", "Controls", "Before", "After"],
            rows,
            caption,
            column_groups=[("", 4), ("Standardised difference", 2)],
            text_columns=2,
            folded=index > 0,
        )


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
