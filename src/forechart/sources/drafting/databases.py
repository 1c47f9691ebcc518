"""List a database's tables, and read the start of each."""

import polars as pl

from forechart.errors import InputError
from forechart.reading.sql import sql_source
from forechart.reading.sql.source import SqlSource
from forechart.sources.drafting import names
from forechart.sources.drafting.plan import DraftTable
from forechart.sources.drafting.samples import SAMPLE_ROWS, Sample, named_rows
from forechart.study.data import Data
from forechart.study.sql import Sql

_MAX_TABLES = 200  # a whole warehouse has thousands
_TELLING_NAME = "|".join([names.SUBJECTS, names.STAYS, names.NOTES, names.EVENTS, *names.KIND_BY_TABLE.values()])


def sample_database(url: str) -> list[Sample | DraftTable]:
    """Sample the tables and views of the default schema. One that cannot be read is returned with the reason."""
    from forechart.reading.sql.database import Database

    data = Data(format="tables", url=url)
    found: list[Sample | DraftTable] = []
    with sql_source(data) as source:
        assert isinstance(source, Database)
        tables = [Sample(name, name, {"table": name}, pl.DataFrame()) for name in sorted(source.table_names())]
    if len(tables) > _MAX_TABLES:
        tables.sort(key=lambda table: (not table.is_named(_TELLING_NAME), len(table.name)))
    waiting = [table.name for table in tables[:_MAX_TABLES]]
    while waiting:
        with sql_source(data) as source:
            while waiting:
                name = waiting.pop(0)
                try:
                    found.append(Sample(name, name, {"table": name}, _first_rows(source, name)))
                except InputError as error:
                    found.append(DraftTable(name, reason=error.problem))
                    break  # an error ends the transaction, so the rest need a new one
    if others := len(tables) - len(found):
        reason = f"{others:,} more tables were not opened. Draft from a schema that has views of those that you need."
        found.append(DraftTable("*", reason=reason))
    return found


def _first_rows(source: SqlSource, name: str) -> pl.DataFrame:
    table = Sql(table=name)
    header = source.header(table, "It cannot be read")
    no_rows = pl.DataFrame(schema={str(position): pl.String for position in range(len(header))})
    rows = next(source.batches(table, "It cannot be read", header, None), no_rows)
    return named_rows(header, rows.head(SAMPLE_ROWS))
