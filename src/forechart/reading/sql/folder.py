"""Run queries on a folder's files, with DuckDB."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import duckdb
import polars as pl

from forechart.errors import InputError
from forechart.reading.patterns import matching_files
from forechart.reading.sql.parsing import OFFLINE
from forechart.reading.sql.source import SqlSource, as_subquery
from forechart.reading.sql.views import Views
from forechart.reading.subjects import UNTIDY_ID, SubjectFilter
from forechart.scratch import scratch_folder
from forechart.study.data import Data
from forechart.study.sql import Sql, sql_identifier

_ROWS_PER_BATCH = 100_000
_MEMORY_LIMIT = "1GB"  # a larger join spills into the scratch folder
_PLAIN_TYPE = re.compile(r"VARCHAR|U?(TINY|SMALL|BIG)INT|U?INTEGER|FLOAT|DOUBLE|BOOLEAN|DATE|TIMESTAMP[\w ]*|BLOB")
_ERRORS_OF_THE_QUERY = (duckdb.ParserException, duckdb.BinderException, duckdb.CatalogException)
_ERRORS_OF_ACCESS = (duckdb.PermissionException, duckdb.IOException)


@contextmanager
def queryable(data: Data, database: SqlSource | None = None) -> Iterator["Folder"]:
    """Start a DuckDB that can read the data's folder, or copy tables from its `database`, and nothing else."""
    with scratch_folder() as scratch, duckdb.connect(config={**OFFLINE}) as connection:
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
        yield Folder(connection, Views(connection, data, scratch, database), data.path)


class Folder:
    """A `SqlSource` in which each file is a table, by its name with or without its ending."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, views: Views, folder: Path | None) -> None:
        self._connection, self._views, self._folder = connection, views, folder

    def has(self, name: str) -> bool:
        return self._folder is not None and bool(matching_files(self._folder, name))

    def header(self, sql: Sql, label: str) -> list[str]:
        try:
            if len(self._connection.extract_statements(f"SELECT * FROM {as_subquery(sql.as_query())}")) > 1:
                raise InputError(f"{label} has several statements.", "Give one SELECT, with IN (...) in any PIVOT.")
            self._views.prepare(sql, label)
            return self._connection.sql(as_subquery(sql.as_query())).columns  # with no FROM, repeated names are kept
        except _ERRORS_OF_THE_QUERY as error:
            words = " ".join(str(error).partition("\n\nLINE")[0].split())
            raise InputError(f"{label}: DuckDB says: {words}", "Check the query.") from None
        except duckdb.Error as error:
            raise _failure(label, error) from None

    def batches(
        self, sql: Sql, label: str, columns: Sequence[str], subjects: SubjectFilter | None
    ) -> Iterator[pl.DataFrame]:
        try:
            self._views.prepare(sql, label)
            rows = self._connection.sql(
                f"SELECT {', '.join(map(sql_identifier, columns))} FROM {as_subquery(sql.as_query())}"
            )
            if subjects:
                rows = rows.filter(_may_match(subjects, str(rows.types[columns.index(subjects.column)])))
            rows = rows.project(", ".join(map(_as_plain_type, columns, map(str, rows.types))))
            for batch in rows.to_arrow_reader(_ROWS_PER_BATCH):
                yield pl.DataFrame(batch)
        except (duckdb.Error, OSError) as error:  # Arrow passes on an error in a later batch as an OSError
            raise _failure(label, error) from None


def _as_plain_type(name: str, column_type: str) -> str:
    """Return an expression for a column in a type that the readers know."""
    if _PLAIN_TYPE.fullmatch(column_type):
        return sql_identifier(name)
    has_fraction = column_type.startswith("DECIMAL") and not column_type.endswith(",0)")
    return f"CAST({sql_identifier(name)} AS {'DOUBLE' if has_fraction else 'VARCHAR'})"


def _may_match(subjects: SubjectFilter, column_type: str) -> duckdb.Expression:
    """Mark the rows that could be of these subjects, as `SubjectFilter.may_match` does."""
    column = duckdb.SQLExpression(sql_identifier(subjects.column))
    if column_type.endswith(("INT", "INTEGER")):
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
