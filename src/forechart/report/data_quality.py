"""Build the report's section on what happened to the data before any model read it."""

import polars as pl

from forechart.report.blocks import Block, Paragraph, Section, Table
from forechart.results.findings import split_name
from forechart.results.shareable import ShareableFindings


def data_quality_section(findings: ShareableFindings) -> Section:
    """Build the counts of rows read, the assumptions about time, the counts of redactions, and the leak audit."""
    assumptions = Paragraph(
        "A model sees a fact only from the time at which it is taken to be known.",
        "When facts count as known",
        [assumption.replace("`", "") for assumption in findings.assumptions],
    )
    blocks: list[Block] = [_rows_read_table(findings), assumptions]
    if findings.accounts.preparation.height:
        blocks.append(_preparation_table(findings.accounts.preparation))
    if findings.leaks is not None:
        blocks.append(_leak_audit(findings.leaks))
    return Section("data", "Data quality", blocks)


def _rows_read_table(findings: ShareableFindings) -> Table:
    """Tabulate how many rows of each source table were read, dropped and changed."""
    rows = []
    for (table, rows_read), entries in findings.accounts.ledger.group_by("table", "read", maintain_order=True):
        remarks = [f"{count} {what}" for what, count in entries.select("what", "rows").drop_nulls().iter_rows()]
        rows.append([table, "; ".join(remarks) or "all kept", rows_read])
    caption = "Every row that was dropped or changed is counted here. Numbered tables follow the order of the study."
    return Table("data_quality", "Rows read", ["Table", "What happened to them", "Rows"], rows, caption, text_columns=2)


def _preparation_table(counts: pl.DataFrame) -> Table:
    """Tabulate what each rule of redaction and code mapping changed."""
    rows = [[rule[:1].upper() + rule[1:], unit, count] for rule, unit, count in counts.iter_rows()]
    caption = "What was removed or changed in the cohort's whole charts before any model read them."
    return Table("preparation", "Redaction and code mapping", ["Rule", "Unit", "Count"], rows, caption, text_columns=2)


def _leak_audit(leaks: pl.DataFrame) -> Block:
    """Tabulate the possible leaks, or say that there are none."""
    if leaks.is_empty():
        return Paragraph(
            "No single event or note type all but decides a label that has at least 10 training subjects "
            "with each outcome.",
            "Leak audit",
        )
    rows = leaks.select("feature", "finding", "label", "cutoff").rows()
    caption = (
        f"In the {split_name('train')}, each of these all but decides a label. Check that it was truly known in time."
    )
    return Table("leak_audit", "Leak audit", ["Feature", "Finding", "Label", "Cutoff"], rows, caption, text_columns=4)
