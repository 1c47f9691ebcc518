"""Tell the user what reading the data left out, changed or could not understand."""

from collections.abc import Iterable
from pathlib import Path

from forechart.progress import say, warn
from forechart.sources import queried_files
from forechart.sources.unread import unread_files
from forechart.study import Study
from forechart.study.data import Data
from forechart.tasks.split_files import split_files
from forechart.timeline import Ledger


def other_inputs(study: Study) -> list[Path]:
    """List the files that a study reads beside its data: labels, cases and splits."""
    if study.task is None:
        return []
    queries = [sql.as_query() for sql in study.task.sql_tables()]
    joined = [path for sql in study.task.sql_tables() for path in sql.files]
    return [*split_files(study), *study.task.input_files(), *joined, *queried_files(study.data, queries)]


def reading_warnings(data: Data, ledger: Ledger, read_elsewhere: Iterable[Path] = ()) -> tuple[list[str], str | None]:
    """Return what may call for a change to the study, and a remark on any other files that are not read."""
    unread = unread_files(data, read_elsewhere)
    return [*ledger.warnings(), *filter(None, [unread.warning()])], unread.remark()


def announce_reading(data: Data, ledger: Ledger, read_elsewhere: Iterable[Path] = ()) -> None:
    """Warn of what may call for a change to the study, and say what else was changed or not read."""
    warnings, remark = reading_warnings(data, ledger, read_elsewhere)
    for table, account in ledger.tables.items():
        for what, rows in account.remarks.items():
            if what not in account.advice:
                say(f"{table}: {rows:,} {what}")
    if remark:
        say(remark)
    for warning in warnings:
        warn(warning)


def dropped_rows(ledger: Ledger) -> list[str]:
    return [
        f"{table}: {rows:,} of {account.read:,} rows dropped: {reason}"
        for table, account in ledger.tables.items()
        for reason, rows in account.dropped.items()
    ]
