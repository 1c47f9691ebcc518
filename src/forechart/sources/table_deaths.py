"""Read the deaths that an extract's tables of subjects and stays record."""

from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl

from forechart.errors import InputError
from forechart.reading import Rows
from forechart.reading.inference import UnsettledConventionError
from forechart.reading.numbers import BOOLEANS
from forechart.sources.context import SourceContext
from forechart.study.cell_values import CodedFiles
from forechart.timeline.death_events import is_fatal
from forechart.timeline.deaths import IS_DURING_STAY

# The usual names of these columns, which need no mapping.
ALIASES = {
    "death_time": ("death_datetime", "death_dttm", "time_of_death", "death_date", "date_of_death", "death_dt", "dod"),
    "died": ("hospital_expire_flag", "in_hospital_death", "hospital_death", "died_in_hospital", "hospital_mortality"),
    "deceased": ("is_deceased", "died", "dead", "vital_status"),
}
FIX = (
    'Map them under [[data.subjects]], as in columns = { death_time = "DOD" }, or under [[data.stays]], as in '
    'columns = { died = "EXPIRED" }.'
)


def add_deaths(rows: Rows, owners: pl.DataFrame, mapping: CodedFiles, context: SourceContext) -> pl.Series:
    """Add the times of death and the `deceased` flags of decoded rows. Return whether each row's stay `died`.

    `owners` has the subject or the stay that each row was read as.
    """
    writer, subjects = context.writer, owners.select("subject_id")
    died = pl.repeat(None, subjects.height, dtype=pl.Boolean, eager=True)
    if rows.has("death_time"):
        with _unless_unreadable(rows, "death_time", mapping, context):
            times = rows.times("death_time")
            deaths = owners.with_columns(earliest=times.earliest, latest=times.latest).drop_nulls("earliest")
            # A table of stays has either each one's own time of death, or its patient's on every row.
            in_stays = "start" in owners.columns and deaths.select(IS_DURING_STAY.all(ignore_nulls=False)).item()
            writer.add_deaths(rows.table, deaths.select("subject_id", "earliest", "latest"), in_stays=bool(in_stays))
    if rows.has("deceased"):
        with _unless_unreadable(rows, "deceased", mapping, context):
            writer.add_deaths(rows.table, subjects.filter(_flags(rows, "deceased", mapping)))
    if rows.has("died"):
        with _unless_unreadable(rows, "died", mapping, context):
            died = _flags(rows, "died", mapping)
            rows.account.remark("stays do not say whether the patient died: read as no death", died.null_count())
            writer.add_deaths(rows.table, subjects.clear(), in_stays=True)
    return died


@contextmanager
def _unless_unreadable(rows: Rows, column: str, mapping: CodedFiles, context: SourceContext) -> Iterator[None]:
    """Put off the error of a column that was found by its name alone, until a study needs the deaths."""
    try:
        yield
    except InputError as error:
        may_be_settled = isinstance(error, UnsettledConventionError) and context.subjects is not None
        if column in mapping.columns or column in mapping.values or may_be_settled:
            raise
        context.writer.coverage.unreadable_deaths = (error.problem, error.fix)
        remark = f"rows' deaths are not known, as '{rows.headers[column]}' cannot be read"
        rows.account.warn(remark, rows.frame.height, error.fix)


def _flags(rows: Rows, column: str, mapping: CodedFiles) -> pl.Series:
    """Read yes or no, or words such as "Expired" and "Home". Beside those that `values` lists, any code means no."""
    cells = rows.text(column).str.to_lowercase()
    if column in mapping.values:
        return pl.select(pl.when(cells != "unknown").then(cells == "yes")).to_series()
    flags = cells.replace_strict(BOOLEANS, default=None, return_dtype=pl.Boolean)
    worded = pl.select(is_fatal(pl.lit(cells))).to_series()
    # Among flags, a word that names no death is more likely a slip than a place of discharge.
    is_understood = cells.str.contains(r"^(u$|\p{L}.*\p{L}{2})") & (worded.fill_null(True) | flags.is_null().all())
    rows.column(column).refuse(
        flags.is_null() & cells.is_not_null() & ~is_understood,
        "cells do not say in words or as yes or no whether the patient died",
        f'Say which codes mean a death, as in values.{column} = {{ 20 = "yes" }}.',
    )
    return flags.fill_null(worded)
