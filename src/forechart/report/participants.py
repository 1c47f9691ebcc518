"""Who was studied, how well they were matched, and what happened to the data."""

from collections.abc import Iterator

import polars as pl

from forechart.report.blocks import Block, Note, Section, Table, number
from forechart.results.findings import Findings, split_name
from forechart.results.suppression import Suppression


def participants(findings: Findings, suppression: Suppression) -> Section:
    return Section(
        "participants",
        "Participants",
        [*_flow(findings, suppression), _characteristics(findings, suppression), *_matching(findings, suppression)],
    )


def _flow(findings: Findings, suppression: Suppression) -> Iterator[Block]:
    for place, ((cohort,), steps) in enumerate(findings.data.flow.group_by("cohort", maintain_order=True)):
        rows = []
        for (unit,), own in steps.group_by("unit", maintain_order=True):
            first, *exclusions = own.iter_rows(named=True)
            blurred = any(suppression.is_small(count) for count in (*own["excluded"], own["remaining"][-1]))
            rows.append(
                [
                    unit.capitalize(),
                    first["step"].capitalize(),
                    (suppression.roughly if blurred else suppression.count)(first["remaining"]),
                ]
            )
            rows += [["", f"excluded: {step['step']}", suppression.count(step["excluded"])] for step in exclusions]
            rows.append(["", "Included", suppression.count(own["remaining"][-1])])
        title = "Participant flow" + ("" if cohort == "all" else f": {cohort}")
        reading = "Each rule is applied, in order, to those whom the rules above it left."
        yield Table(f"flow_{cohort}", title, ["Of", "Step", "Count"], rows, reading, text_columns=2, folded=place > 0)


def _characteristics(findings: Findings, suppression: Suppression) -> Table:
    sizes = findings.data.sizes
    splits = sizes["split"].to_list()
    rows = [
        ["Subjects", "", *map(suppression.count, sizes["subjects"])],
        [
            "Moments",
            "",
            *(
                "withheld" if suppression.is_small(n) else suppression.count(m)
                for n, m in sizes.select("subjects", "moments").iter_rows()
            ),
        ],
    ]
    if len(findings.labels) == 1:
        rows.append(
            [
                "With the outcome",
                "",
                *(suppression.part(*pair) for pair in sizes.select("positive_subjects", "subjects").iter_rows()),
            ]
        )
    for (name,), counts in findings.data.characteristics.group_by("characteristic", maintain_order=True):
        # The name of a group that very few belong to would point to them.
        rare = pl.col("subjects").sum().over("value") <= suppression.limit
        counts = counts.with_columns(value=pl.when(rare).then(pl.lit("all others")).otherwise("value"))
        values = sorted(counts["value"].unique(maintain_order=True), key=lambda value: value == "all others")
        columns = [
            suppression.shares([int(counts.filter(split=split, value=value)["subjects"].sum()) for value in values])
            for split in splits
        ]
        rows += [
            ["" if at else name.capitalize(), value, *(column[at] for column in columns)]
            for at, value in enumerate(values)
        ]
    reading = "Subjects in each split; no subject is in two. Age is that at a subject's first moment."
    return Table("characteristics", "Cohort characteristics", ["", "", *splits], rows, reading, text_columns=2)


def _matching(findings: Findings, suppression: Suppression) -> Iterator[Block]:
    for place, ((cohort,), table) in enumerate(findings.cohort.balance.group_by("cohort", maintain_order=True)):
        rows = []
        for (name,), own in table.group_by("characteristic", maintain_order=True):
            if name == "age":
                few = suppression.is_small(table["cases_count"][0])
                cells = [["withheld" if few else number(own[f"{group}_mean"][0], 1)] for group in ("cases", "controls")]
            else:
                own = own.filter(pl.col("cases_count") + pl.col("candidates_count") > suppression.limit)
                cells = [suppression.shares(own[f"{group}_count"].to_list()) for group in ("cases", "controls")]
            for at, row in enumerate(own.iter_rows(named=True)):
                counts = [column[at].removesuffix(" (100%)") for column in cells]
                exact = name != "subjects" and not any(cell.startswith(("≤", "about", "withheld")) for cell in counts)
                differences = [number(row[f"difference_{when}"], 2) if exact else "" for when in ("before", "after")]
                rows.append(
                    [
                        "" if at else "Mean age" if name == "age" else name.capitalize(),
                        "" if name == "subjects" else row["value"] or "",
                        *counts,
                        *differences,
                    ]
                )
        yield Table(
            f"balance_{cohort}",
            f"Matching balance: {cohort}",
            ["", "", "Cases", "Controls", "Before", "After"],
            rows,
            (
                "A standardised difference within ±0.1 after matching means that cases and controls are alike in "
                "that respect."
            ),
            groups=[("", 4), ("Standardised difference", 2)],
            text_columns=2,
            folded=place > 0,
        )
    if (short := findings.cohort.age_bands.filter(pl.col("controls") < pl.col("wanted"))).height:
        rows = [
            [
                band["cohort"],
                f"{band['from_age']} to {band['from_age'] + 4}",
                suppression.count(band["cases"]),
                "withheld" if suppression.is_small(band["cases"]) else number(band["controls"] / band["cases"], 1),
            ]
            for band in short.iter_rows(named=True)
        ]
        reading = "These bands had too few eligible controls, which were shared out as evenly as possible."
        yield Table(
            "short_bands",
            "Age bands short of controls",
            ["Cohort", "Ages", "Cases", "Controls a case"],
            rows,
            reading,
            text_columns=2,
            folded=True,
        )


def data_quality(findings: Findings, suppression: Suppression) -> Section:
    rows = []
    # A table's size is where a flow starts, so it would give away an exclusion that the flow suppresses.
    size = suppression.roughly if any(map(suppression.is_small, findings.data.flow["excluded"])) else suppression.count
    for (table, read), own in findings.data.ledger.group_by("table", "read", maintain_order=True):
        notes = [
            f"{suppression.count(count)} {what}" for what, count in own.select("what", "rows").drop_nulls().iter_rows()
        ]
        rows.append([table, "; ".join(notes) or "all kept", size(read)])
    blocks: list[Block] = [
        Table(
            "data_quality",
            "Rows read",
            ["Table", "What happened to them", "Rows"],
            rows,
            "Every row that was dropped or changed is counted here.",
            text_columns=2,
        ),
        Note(
            "A model sees a fact only from the time at which it is taken to be known.",
            "When facts count as known",
            [assumption.replace("`", "") for assumption in findings.assumptions],
        ),
    ]
    if (removed := findings.data.preparation).height:
        rows = [
            [rule[:1].upper() + rule[1:], unit, suppression.count(count)] for rule, unit, count in removed.iter_rows()
        ]
        reading = "What was removed or changed in the cohort's whole charts before any model read them."
        blocks.append(
            Table(
                "preparation",
                "Redaction and code mapping",
                ["Rule", "Unit", "Count"],
                rows,
                reading,
                text_columns=2,
            )
        )
    if (audit := findings.leaks) is not None and audit.height:
        rows = [[row["feature"], row["finding"], row["label"], row["cutoff"]] for row in audit.iter_rows(named=True)]
        reading = (
            f"In the {split_name('train')}, each of these all but decides a label. "
            "Check that it was truly known in time."
        )
        blocks.append(
            Table(
                "leak_audit",
                "Leak audit",
                ["Feature", "Finding", "Label", "Cutoff"],
                rows,
                reading,
                text_columns=4,
            )
        )
    elif audit is not None:
        blocks.append(
            Note(
                "No single event or note type all but decides a label that has at least 10 training subjects "
                "with each outcome.",
                "Leak audit",
            )
        )
    return Section("data", "Data quality", blocks)
