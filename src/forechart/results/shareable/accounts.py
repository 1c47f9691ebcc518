"""Suppress the account of the rows that were read, dropped and changed, and take the user's file names out of it."""

from dataclasses import dataclass

import polars as pl

from forechart.results.findings import Findings
from forechart.results.shareable.plan import Plan
from forechart.results.table_names import shareable_name
from forechart.typed_tables import TEXT, Tables, table


@dataclass(frozen=True)
class AccountTables(Tables):
    """What happened to the data on its way in, with each count as the text that is shown."""

    ledger: pl.DataFrame = table(table=TEXT, read=TEXT, what=TEXT, rows=TEXT)
    preparation: pl.DataFrame = table(rule=TEXT, unit=TEXT, count=TEXT)


def account_tables(findings: Findings, plan: Plan) -> AccountTables:
    count = plan.for_accounts.count
    return AccountTables.from_rows(
        ledger=(
            (shareable_name(name, findings.study), count(read), what, count(rows))
            for name, read, what, rows in findings.data.ledger.iter_rows()
        ),
        preparation=((rule, unit, count(changes)) for rule, unit, changes in findings.data.preparation.iter_rows()),
    )


def without_file_names(sentence: str, findings: Findings) -> str:
    """Rename the table that a sentence about reading begins with."""
    for name in findings.data.ledger["table"].unique():
        if sentence.startswith(f"{name}: "):
            return shareable_name(name, findings.study) + sentence.removeprefix(name)
    return sentence
