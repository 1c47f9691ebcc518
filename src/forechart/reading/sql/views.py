"""Make the tables that a query names into views of DuckDB.

Files are opened by forechart's own readers, so that a query sees the rows that `files` would give.
"""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import duckdb
import polars as pl

from forechart.errors import InputError
from forechart.progress import say, step
from forechart.reading.conventions import Conventions
from forechart.reading.files import read_header, table_name
from forechart.reading.headers import ColumnSpec, normalise_name
from forechart.reading.patterns import matching_files
from forechart.reading.sql.column_types import TypedColumn, refuse_misleading_comparisons
from forechart.reading.sql.parsing import QueryParts, parse
from forechart.reading.sql.source import SqlSource, SqlTable
from forechart.reading.tables import read_rows
from forechart.study.data import Data
from forechart.study.sql import Sql, sql_identifier
from forechart.timeline import Ledger


class Views:
    """The views of one connection. They are of files or, with a `database`, of copies of its tables."""

    def __init__(
        self, connection: duckdb.DuckDBPyConnection, data: Data, scratch: Path, database: SqlSource | None
    ) -> None:
        self._connection, self._data, self._scratch, self._database = connection, data, scratch, database
        self._copies = (scratch / f"{number}.parquet" for number in itertools.count())
        self._current: Sql | None = None

    def prepare(self, sql: Sql, label: str) -> None:
        """Replace the views with those of this query, whose types depend on what it does with each column."""
        if sql == self._current:
            return
        self._current = None
        for path in self._scratch.glob("*.parquet"):
            path.unlink()
        parts, words = parse(sql.as_query()), self._words_of(sql)
        columns: list[TypedColumn] = []
        whole_numbers: set[str] = set()
        for schema, name in parts.tables:
            if paths := self._files(name, sql.files):
                select = self._select_from(paths, words, parts, columns)
            elif self._database and self._database.has(table := f"{schema}.{name}".removeprefix(".")):
                copy = next(self._copies)  # of only the columns that the query names
                SqlTable(self._database, Sql(table=table), table).as_frame(words).write_parquet(copy)
                select = f"SELECT * FROM {_read_parquet([copy])}"
            else:
                continue
            view = f"{sql_identifier(schema or 'main')}.{sql_identifier(name)}"
            self._connection.execute(f"CREATE SCHEMA IF NOT EXISTS {sql_identifier(schema or 'main')}")
            self._connection.execute(f"CREATE OR REPLACE VIEW {view} AS {select}")
            rows = self._connection.sql(select)
            whole_numbers |= {
                one.lower() for one, kind in zip(rows.columns, rows.types, strict=True) if "INT" in str(kind)
            }
        refuse_misleading_comparisons(columns, whole_numbers, label)
        self._current = sql

    def _words_of(self, sql: Sql) -> ColumnSpec:
        """Return the names that the query or its mapping may use, which tell a header from a title above it."""
        query, data = sql.as_query(), self._data
        mappings = [one for one in (*data.subjects, *data.stays, *data.events, *data.notes) if one.query == query]
        mapped = [one.columns.get(name, name) for one in mappings for name in one.COLUMNS]
        words = ColumnSpec([], [*re.findall(r'"([^"]+)"', query), *re.findall(r"\w+", query), *mapped])
        markers = [one.end_marker for one in data.notes if one.query == query and one.end_marker]
        return replace(words, end_marker=markers[0]) if markers else words

    def _files(self, name: str, own_files: Sequence[Path]) -> list[Path]:
        paths = [path for path in own_files if name.lower() in (path.name.lower(), table_name(path).lower())]
        if absent := [path for path in paths if not path.is_file()]:
            raise InputError(f"{absent[0]} is not a file.", "Check the path. It starts at the study's folder.")
        return paths or (matching_files(self._data.path, name) if self._data.path else [])

    def _select_from(self, paths: list[Path], words: ColumnSpec, query: QueryParts, typed: list[TypedColumn]) -> str:
        """Return a SELECT of a table's rows. Any format but Parquet is converted, and its columns added to `typed`."""
        folder = self._data.path or self._scratch
        if all(path.suffix.lower() == ".parquet" and path.resolve().is_relative_to(folder) for path in paths):
            return f"SELECT * FROM {_read_parquet(paths)}"
        headers = (name.strip() for path in paths for name in read_header(path, words, self._data.encoding))
        names = {normalise_name(name): name for name in headers if normalise_name(name)}
        if not names:
            raise InputError(f"{paths[0]} is empty, without even a header.", "Export it again, or remove it.")
        columns = [TypedColumn(name, query) for name in names.values()]
        parts = self._convert(paths, replace(words, optional=list(names.values())), columns)
        typed += columns
        selected = ", ".join(
            f"{_stored_form(position, column)} AS {sql_identifier(column.name)}"
            for position, column in enumerate(columns)
        )
        return f"SELECT {selected} FROM {_read_parquet(parts)}" if parts else f"SELECT {selected} WHERE false"

    def _convert(self, paths: list[Path], spec: ColumnSpec, columns: list[TypedColumn]) -> list[Path]:
        """Write each batch as Parquet, with each column in every type that fits it so far."""
        conventions = Conventions.of(self._data, Ledger())
        parts: list[Path] = []
        with step(f"Opening {paths[0].name}") as advance:
            for rows in read_rows(paths, spec, conventions):
                forms = {
                    f"{position} {kind}": cells
                    for position, column in enumerate(columns)
                    for kind, cells in column.in_each_type(rows).items()
                }
                parts.append(next(self._copies))
                pl.DataFrame(forms).write_parquet(parts[-1], compression="lz4")
                advance(rows.frame.height)
        for table, account in conventions.ledger.tables.items():
            for reason, count in account.dropped.items():
                say(f"{table}: {count:,} of {account.read:,} rows dropped before the query: {reason}")
        return parts


def _stored_form(position: int, column: TypedColumn) -> str:
    """Return the expression that reads a converted column in its final type."""
    return "NULL" if column.type == "empty" else sql_identifier(f"{position} {column.type}")


def _read_parquet(paths: list[Path]) -> str:
    return f"read_parquet([{', '.join(map(_literal, paths))}], union_by_name = true, hive_partitioning = false)"


def _literal(path: Path) -> str:
    """Write a path as a SQL string in which no character is a wildcard."""
    plain = "".join(f"[{character}]" if character in "*?[" else character for character in str(path))
    return "'" + plain.replace("'", "''") + "'"
