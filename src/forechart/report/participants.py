"""Build the report's section on who was studied and how well they were matched."""

from collections.abc import Iterator

import polars as pl

from forechart.report.blocks import Section, Table, format_number
from forechart.results.findings import Findings
from forechart.results.suppression import Suppression

_POOLED_VALUE = "all others"
_INEXACT_CELL_PREFIXES = ("≤", "about", "withheld")
_YEARS_PER_AGE_BAND = 5


def participants_section(findings: Findings, suppression: Suppression) -> Section:
    """Build the participant flow, the cohort characteristics and, for a matched cohort, its balance."""
    blocks = [
        *_flow_tables(findings, suppression),
        _characteristics_table(findings, suppression),
        *_balance_tables(findings, suppression),
        *_short_age_bands_table(findings, suppression),
    ]
    return Section("participants", "Participants", blocks)


def _flow_tables(findings: Findings, suppression: Suppression) -> Iterator[Table]:
    """Yield each cohort's table of exclusions."""
    caption = "Each rule is applied, in order, to those whom the rules above it left."
    for index, ((cohort,), flow) in enumerate(findings.data.flow.group_by("cohort", maintain_order=True)):
        rows = []
        for (unit,), steps in flow.group_by("unit", maintain_order=True):
            rows += _flow_rows(unit, steps, suppression)
        title = "Participant flow" if cohort == "all" else f"Participant flow: {cohort}"
        yield Table(f"flow_{cohort}", title, ["Of", "Step", "Count"], rows, caption, text_columns=2, folded=index > 0)


def _flow_rows(unit: str, steps: pl.DataFrame, suppression: Suppression) -> list[list[str]]:
    """Return the rows for one unit, such as stays: the starting count, each exclusion, and the count included."""
    start, *exclusions = steps.iter_rows(named=True)
    included = steps["remaining"][-1]
    # The other rows add up to the starting count, which would give a suppressed one away if it were exact.
    if any(suppression.is_small(count) for count in (*steps["excluded"], included)):
        starting_count = suppression.rounded(start["remaining"])
    else:
        starting_count = suppression.count(start["remaining"])
    return [
        [unit.capitalize(), start["step"].capitalize(), starting_count],
        *(["", f"excluded: {step['step']}", suppression.count(step["excluded"])] for step in exclusions),
        ["", "Included", suppression.count(included)],
    ]


def _characteristics_table(findings: Findings, suppression: Suppression) -> Table:
    """Tabulate each split's size and demographics."""
    splits = findings.data.sizes["split"].to_list()
    rows = _size_rows(findings, suppression)
    for (characteristic,), counts in findings.data.characteristics.group_by("characteristic", maintain_order=True):
        rows += _characteristic_rows(characteristic, counts, splits, suppression)
    caption = "Subjects in each split; no subject is in two. Age is that at a subject's first moment."
    return Table("characteristics", "Cohort characteristics", ["", "", *splits], rows, caption, text_columns=2)


def _size_rows(findings: Findings, suppression: Suppression) -> list[list[str]]:
    """Return the rows that count subjects, moments and, for a single label, subjects with the outcome."""
    subjects_row, moments_row, outcome_row = ["Subjects", ""], ["Moments", ""], ["With the outcome", ""]
    has_one_label = len(findings.labels) == 1
    for sizes in findings.data.sizes.iter_rows(named=True):
        subjects = sizes["subjects"]
        subjects_row.append(suppression.count(subjects))
        moments_row.append("withheld" if suppression.is_small(subjects) else suppression.count(sizes["moments"]))
        if has_one_label:
            outcome_row.append(suppression.part(sizes["positive_subjects"], subjects))
    return [subjects_row, moments_row, outcome_row] if has_one_label else [subjects_row, moments_row]


def _characteristic_rows(
    characteristic: str, counts: pl.DataFrame, splits: list[str], suppression: Suppression
) -> list[list[str]]:
    """Return one row per value of a characteristic, with the rare values pooled in the last row."""
    # The name of a group that very few belong to would point to them.
    is_rare = pl.col("subjects").sum().over("value") <= suppression.limit
    counts = counts.with_columns(value=pl.when(is_rare).then(pl.lit(_POOLED_VALUE)).otherwise("value"))
    values = sorted(counts["value"].unique(maintain_order=True), key=lambda value: value == _POOLED_VALUE)
    columns = []
    for split in splits:
        subjects_per_value = [int(counts.filter(split=split, value=value)["subjects"].sum()) for value in values]
        columns.append(suppression.counts_with_percentages(subjects_per_value))
    rows = []
    for index, value in enumerate(values):
        heading = characteristic.capitalize() if index == 0 else ""
        rows.append([heading, value, *(column[index] for column in columns)])
    return rows


def _balance_tables(findings: Findings, suppression: Suppression) -> Iterator[Table]:
    """Yield each matched cohort's table that compares its cases with its controls."""
    caption = (
        "A standardised difference within ±0.1 after matching means that cases and controls are alike in that respect."
    )
    for index, ((cohort,), balance) in enumerate(findings.cohort.balance.group_by("cohort", maintain_order=True)):
        has_few_cases = suppression.is_small(balance["cases_count"][0])  # the first row counts all subjects
        rows = []
        for (characteristic,), values in balance.group_by("characteristic", maintain_order=True):
            rows += _balance_rows(characteristic, values, suppression, has_few_cases)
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


def _balance_rows(
    characteristic: str, values: pl.DataFrame, suppression: Suppression, has_few_cases: bool
) -> list[list[str]]:
    """Return one row per value of a characteristic: its cases, its controls and their standardised differences."""
    if characteristic == "age":
        heading = "Mean age"
        case_cells = ["withheld" if has_few_cases else format_number(values["cases_mean"][0], 1)]
        control_cells = ["withheld" if has_few_cases else format_number(values["controls_mean"][0], 1)]
    else:
        heading = characteristic.capitalize()
        values = values.filter(pl.col("cases_count") + pl.col("candidates_count") > suppression.limit)
        case_cells = suppression.counts_with_percentages(values["cases_count"].to_list())
        control_cells = suppression.counts_with_percentages(values["controls_count"].to_list())

    is_total = characteristic == "subjects"
    rows = []
    for index, row in enumerate(values.iter_rows(named=True)):
        cells = [case_cells[index].removesuffix(" (100%)"), control_cells[index].removesuffix(" (100%)")]
        # A suppressed count could be worked out from a standardised difference.
        if is_total or any(cell.startswith(_INEXACT_CELL_PREFIXES) for cell in cells):
            differences = ["", ""]
        else:
            differences = [format_number(row["difference_before"], 2), format_number(row["difference_after"], 2)]
        value = "" if is_total else (row["value"] or "")
        rows.append([heading if index == 0 else "", value, *cells, *differences])
    return rows


def _short_age_bands_table(findings: Findings, suppression: Suppression) -> Iterator[Table]:
    """Yield the table of age bands that got fewer controls than were sought, if there are any."""
    short_bands = findings.cohort.age_bands.filter(pl.col("controls") < pl.col("wanted"))
    if short_bands.is_empty():
        return
    rows = []
    for band in short_bands.iter_rows(named=True):
        ages = f"{band['from_age']} to {band['from_age'] + _YEARS_PER_AGE_BAND - 1}"
        cases = band["cases"]
        controls_per_case = "withheld" if suppression.is_small(cases) else format_number(band["controls"] / cases, 1)
        rows.append([band["cohort"], ages, suppression.count(cases), controls_per_case])
    yield Table(
        "short_bands",
        "Age bands short of controls",
        ["Cohort", "Ages", "Cases", "Controls a case"],
        rows,
        "These bands had too few eligible controls, which were shared out as evenly as possible.",
        text_columns=2,
        folded=True,
    )
