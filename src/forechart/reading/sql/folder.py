"""Run queries on a folder's files, with DuckDB.

The files are opened by forechart's own readers, so that a query sees the rows that `files` would give.
"""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import polars as pl

from forechart.errors import InputError
from forechart.progress import say, step
from forechart.reading.conventions import Conventions
from forechart.reading.files import read_header, table_name
from forechart.reading.headers import ColumnSpec, normalise_name
from forechart.reading.patterns import matching_files
from forechart.reading.sql.column_types import TYPES, in_each_type
from forechart.reading.sql.source import SqlSource, SqlTable, as_subquery
from forechart.reading.subjects import UNTIDY_ID, SubjectFilter
from forechart.reading.tables import read_rows
from forechart.scratch import scratch_folder
from forechart.study.data import Data
from forechart.study.sql import Sql, quoted
from forechart.timeline import Ledger

_ROWS_PER_BATCH = 100_000
_MEMORY_LIMIT = "1GB"  # a larger join spills into the scratch folder
_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_ERRORS_OF_THE_QUERY = (duckdb.ParserException, duckdb.BinderException, duckdb.CatalogException)
_ERRORS_OF_ACCESS = (duckdb.PermissionException, duckdb.IOException)


@contextmanager
def queryable(data: Data, database: SqlSource | None = None) -> Iterator["Folder"]:
    """Start a DuckDB that can read the data's folder, or copy tables from its `database`, and nothing else."""
    with scratch_folder() as scratch, duckdb.connect(config={**_OFFLINE}) as connection:
        settings = {
            "temp_directory": str(scratch / "spill"),
            "memory_limit": _MEMORY_LIMIT,
            "file_search_path": str(data.path or scratch),
            "TimeZone": data.timezone or "UTC",
            "python_enable_replacements": False,
            "allowed_directories": [str(data.path or scratch), str(scratch)],
            "enable_external_access": False,
            "lock_configuration": True,
        }
        for name, value in settings.items():
            connection.execute(f"SET {name} = ?", [value])
        yield Folder(connection, data, scratch, database)


def tables_in_query(query: str) -> list[str]:
    """List the tables that a query reads from. One that does not parse reads none."""
    with duckdb.connect(config={**_OFFLINE}) as connection:
        ((tree,),) = connection.execute("SELECT json_serialize_sql(?)", [query]).fetchall()
    names = []

    def note_table(node: dict[str, Any]) -> None:
        if node.get("type") == "BASE_TABLE":
            names.append(node["table_name"])

    json.loads(tree, object_hook=note_table)
    return list(dict.fromkeys(names))


def _literal(path: Path) -> str:
    """Write a path as a SQL string in which no character is a wildcard."""
    plain = "".join(f"[{character}]" if character in "*?[" else character for character in str(path))
    return "'" + plain.replace("'", "''") + "'"


class Folder:
    """A `SqlSource` in which each file is a table, by its name with or without its ending."""

    def __init__(
        self, connection: duckdb.DuckDBPyConnection, data: Data, scratch: Path, database: SqlSource | None
    ) -> None:
        self._connection, self._data, self._scratch, self._database = connection, data, scratch, database
        self._viewed: set[str] = set()
        self._copies = (scratch / f"{number}.parquet" for number in itertools.count())

    def has(self, name: str) -> bool:
        return bool(matching_files(self._data.folder, name))

    def header(self, sql: Sql, label: str) -> list[str]:
        try:
            statement = f"SELECT * FROM {self._relation(sql)}"
            if len(self._connection.extract_statements(statement)) > 1:
                raise InputError(f"{label} has several statements.", "Give one SELECT.")
            return self._connection.sql(statement).columns
        except _ERRORS_OF_THE_QUERY as error:
            words = " ".join(str(error).partition("\n\nLINE")[0].split())
            raise InputError(f"{label}: DuckDB says: {words}", "Check the query.") from None
        except duckdb.Error as error:
            raise _failure(label, error) from None

    def batches(
        self, sql: Sql, label: str, columns: Sequence[str], subjects: SubjectFilter | None
    ) -> Iterator[pl.DataFrame]:
        try:
            rows = self._connection.sql(f"SELECT {', '.join(map(quoted, columns))} FROM {self._relation(sql)}")
            if subjects:
                rows = rows.filter(_may_match(subjects, str(rows.types[columns.index(subjects.column)])))
            for batch in rows.to_arrow_reader(_ROWS_PER_BATCH):
                yield pl.DataFrame(batch).with_columns(pl.selectors.decimal().cast(pl.Float64))
        except (duckdb.Error, OSError) as error:  # Arrow passes on an error in a later batch as an OSError
            raise _failure(label, error) from None

    def _relation(self, sql: Sql) -> str:
        """Make a view of each file that the query names, and return the query as a table."""
        query = sql.as_query()
        words = ColumnSpec([], re.findall(r'"([^"]+)"', query) + re.findall(r"\w+", query))
        for name in tables_in_query(query):
            if name.lower() not in self._viewed and (select := self._select(name, sql.files, words)):
                self._connection.execute(f"CREATE VIEW {quoted(name)} AS {select}")
                self._viewed.add(name.lower())
        return as_subquery(query)

    def _select(self, name: str, own_files: Sequence[Path], words: ColumnSpec) -> str | None:
        """Return a SELECT of the table of this name, if there is one."""
        paths = [path for path in own_files if name.lower() in (path.name.lower(), table_name(path).lower())]
        if self._data.path and not paths:
            paths = matching_files(self._data.path, name)
        if paths:
            return self._select_from(paths, words)
        if self._database and self._database.has(name):  # only the columns that the query names are copied
            copy = next(self._copies)
            SqlTable(self._database, Sql(table=name), name).as_frame(words).write_parquet(copy)
            return f"SELECT * FROM {_read_parquet([copy])}"
        return None

    def _select_from(self, paths: list[Path], words: ColumnSpec) -> str:
        """Return a SELECT of a table's rows. Any format but Parquet is first converted to that."""
        if absent := [path for path in paths if not path.is_file()]:
            raise InputError(f"{absent[0]} is not a file.", "Check the path. It starts at the study's folder.")
        if all(
            path.suffix.lower() == ".parquet" and path.resolve().is_relative_to(self._data.path or self._scratch)
            for path in paths
        ):
            return f"SELECT * FROM {_read_parquet(paths)}"
        # The query's own words tell the header from a title above it.
        names = [name.strip() for name in read_header(paths[0], words, self._data.encoding) if normalise_name(name)]
        if not names:
            raise InputError(f"{paths[0]} is empty, without even a header.", "Export it again, or remove it.")
        parts, types = self._convert(paths, names)
        if not parts:
            return f"SELECT {', '.join(f'NULL AS {quoted(name)}' for name in names)} WHERE false"
        columns = [
            f"{'NULL' if kind == 'empty' else quoted(f'{position} {kind}')} AS {quoted(name)}"
            for position, (name, kind) in enumerate(zip(names, types, strict=True))
        ]
        return f"SELECT {', '.join(columns)} FROM {_read_parquet(parts)}"

    def _convert(self, paths: list[Path], names: list[str]) -> tuple[list[Path], list[str]]:
        """Write each batch in every type that fits it. Return the files, and the type that fits all of each column."""
        conventions = Conventions.of(self._data, Ledger())
        fitting = [set(TYPES) for _ in names]
        parts: list[Path] = []
        with step(f"Opening {paths[0].name}") as advance:
            for rows in read_rows(paths, ColumnSpec(names, can_be_renamed=False), conventions):
                columns: dict[str, pl.Series] = {}
                for position, name in enumerate(names):
                    is_settled = fitting[position] == {TYPES[-1]}
                    forms = in_each_type(rows, name, is_text=is_settled)
                    fitting[position] &= set(forms)
                    columns |= {f"{position} {kind}": forms[kind] for kind in fitting[position]}
                parts.append(next(self._copies))
                pl.DataFrame(columns).write_parquet(parts[-1], compression="lz4")
                advance(rows.frame.height)
        for table, account in conventions.ledger.tables.items():
            for reason, count in account.dropped.items():
                say(f"{table}: {count:,} of {account.read:,} rows dropped before the query: {reason}")
        return parts, [next(kind for kind in TYPES if kind in kinds) for kinds in fitting]


def _read_parquet(paths: list[Path]) -> str:
    return f"read_parquet([{', '.join(map(_literal, paths))}], union_by_name = true, hive_partitioning = false)"


def _may_match(subjects: SubjectFilter, column_type: str) -> duckdb.Expression:
    """Mark the rows that could be of these subjects, as `SubjectFilter.may_match` does."""
    column = duckdb.SQLExpression(quoted(subjects.column))
    if "INT" in column_type:
        return column.isin(*map(duckdb.ConstantExpression, [None, *subjects.numbers]))
    text = column.cast(duckdb.sqltypes.VARCHAR)
    is_untidy = duckdb.FunctionExpression("regexp_matches", text, duckdb.ConstantExpression(UNTIDY_ID))
    return text.isin(*map(duckdb.ConstantExpression, [None, *subjects.ids])) | is_untidy


def _failure(label: str, error: Exception) -> InputError:
    """Explain an error whose own message may quote a cell."""
    if isinstance(error, _ERRORS_OF_ACCESS):
        return InputError(f"{label} reads a file that is absent, damaged or outside the data's folder.", "Check it.")
    return InputError(
        f"{label} failed on one of the rows ({type(error).__name__}).",
        "A column with any cell that is no number or date is text. Compare it with text, or convert it with TRY_CAST.",
    )
