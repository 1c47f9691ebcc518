"""Read tables and queries through SQL: from a database with SQLAlchemy, or from a folder's files with DuckDB."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import polars as pl

from forechart.errors import needing_extra
from forechart.reading.headers import ColumnSpec
from forechart.reading.sql.source import SqlSource, SqlTable
from forechart.study.data import Data
from forechart.study.sql import Sql


@contextmanager
def sql_source(data: Data) -> Iterator[SqlSource]:
    """Connect to the study's database or, if it has a folder, make the folder's files available to queries."""
    if data.url:
        with needing_extra("sql"):
            from forechart.reading.sql.database import read_only

        with read_only(data.url, data.schemas, data.timezone) as database:
            yield database
    else:
        from forechart.reading.sql.folder import queryable

        with queryable(data) as folder:
            yield folder


def fetch(data: Data, sql: Sql, label: str, spec: ColumnSpec | None = None) -> pl.DataFrame:
    """Read a small table into memory, under its own names: the columns that `spec` asks for, or all."""
    with ExitStack() as stack:
        source = stack.enter_context(sql_source(data))
        if sql.files and data.url:  # a database cannot see a file, so DuckDB joins the two
            from forechart.reading.sql.folder import queryable

            source = stack.enter_context(queryable(data, source))
        return SqlTable(source, sql, label).as_frame(spec)
