"""`check`: what a study reads, drops and assumes. It trains nothing."""

import tempfile
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import polars as pl

from forechart.errors import StudyError
from forechart.pipeline.collection import cohort_tables
from forechart.pipeline.folder import claimed
from forechart.pipeline.outputs import check_table_path, write_batches
from forechart.pipeline.preparation import PreparedStudy, open_timeline, require_trainable, set_up
from forechart.pipeline.training import check_models
from forechart.study import StudyLike, load_study
from forechart.timeline import Ledger
from forechart.timeline.schema import EVENTS


@dataclass(frozen=True)
class Check:
    """Counts are exact and times are real, so this is for the data's own team."""

    tables: pl.DataFrame  # table, read, kept, dropped, first, last
    details: pl.DataFrame  # table, what, rows
    assumptions: list[str]
    flow: pl.DataFrame
    sizes: pl.DataFrame
    preparation: pl.DataFrame
    problem: StudyError | None  # what would stop a run, once the data has been read


def check(study: StudyLike, *, removed_text: str | PathLike[str] | None = None) -> Check:
    """Read a study's data and build its cohort. `removed_text` names a file for what redaction takes out."""
    study = load_study(study)
    if removed_text is not None:
        check_table_path(Path(removed_text))
        if study.task is None or study.task.kind != "screening":
            raise StudyError("Only a screening task removes text from notes.", "Leave out --removed-text.")
    tables: dict[str, pl.DataFrame] = {}
    problem = None
    with (
        tempfile.TemporaryDirectory(prefix="forechart-") as scratch,
        claimed(Path(scratch), "check") as folder,
    ):
        ledger = open_timeline(study.data, folder)[0].ledger
        try:
            if study.task:
                setting = set_up(study, folder)
                ledger, tables = setting.timeline.ledger, cohort_tables(setting)
                if removed_text is not None:
                    _write_removed_text(setting, Path(removed_text))
                require_trainable(setting.cohort)
                check_models(setting, list(study.models.values()))
        except StudyError as error:
            problem = error
    flow, sizes, preparation = (tables.get(name, pl.DataFrame()) for name in ("flow", "sizes", "preparation"))
    return Check(*ledger_tables(ledger), ledger.assumptions, flow, sizes, preparation, problem)


def ledger_tables(ledger: Ledger) -> tuple[pl.DataFrame, pl.DataFrame]:
    totals = [(name, a.read, a.kept, a.read - a.kept, a.first, a.last) for name, a in ledger.tables.items()]
    schema = {
        "table": pl.String(),
        **dict.fromkeys(["read", "kept", "dropped"], pl.Int64()),
        "first": EVENTS["time"],
        "last": EVENTS["time"],
    }
    return pl.DataFrame(totals, schema, orient="row"), ledger.details().drop_nulls().drop("read")


def _write_removed_text(setting: PreparedStudy, path: Path) -> None:
    rules = setting.rules
    assert rules
    schema = rules.removed_text(pl.DataFrame(schema=EVENTS)).schema
    write_batches(map(rules.removed_text, setting.timeline.events()), schema, path)
