"""Build the report's section on what happened to the data before any model read it."""

import polars as pl

from forechart.report.blocks import Block, Paragraph, Section, Table, capitalised
from forechart.results.shareable import ShareableFindings


def data_quality_section(findings: ShareableFindings) -> Section:
    """Build the counts of rows read, the assumptions about time, and the counts of redactions."""
    assumptions = Paragraph(
        "A model sees a fact only from the time at which it is taken to be known.",
        "When facts count as known",
        [assumption.replace("`", "") for assumption in findings.assumptions],
    )
    blocks: list[Block] = [_rows_read_table(findings), assumptions]
    if findings.accounts.preparation.height:
        blocks.append(_preparation_table(findings.accounts.preparation))
    return Section("data", "Data quality", blocks)


def _rows_read_table(findings: ShareableFindings) -> Table:
    """Tabulate how many rows of each source table were read, dropped and changed."""
    rows = []
    for (table, rows_read), entries in findings.accounts.ledger.group_by("table", "read", maintain_order=True):
        remarks = [f"{count} {what}" for what, count in entries.select("what", "rows").drop_nulls().iter_rows()]
        rows.append([table, "; ".join(remarks) or "all kept", rows_read])
    caption = "Every row that was dropped or changed is counted here. Numbered tables follow the order of the study."
    header = ["Table", "What happened to them", "Rows"]
    entries = findings.accounts.ledger.select("table", pl.col("what").fill_null("all kept"), "read", "rows")
    for_csv = Table("data_quality", "", [*header, "Rows affected"], entries.rows(), text_columns=2)
    return Table("data_quality", "Rows read", header, rows, caption, text_columns=2, for_csv=for_csv)


def _preparation_table(counts: pl.DataFrame) -> Table:
    """Tabulate what each rule of redaction and code mapping changed."""
    rows = [[capitalised(rule), unit, count] for rule, unit, count in counts.iter_rows()]
    caption = "These were removed or changed in the cohort's charts before any model read them."
    return Table("preparation", "Redaction and code mapping", ["Rule", "Unit", "Count"], rows, caption, text_columns=2)
