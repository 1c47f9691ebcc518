"""Read a database's tables and queries in batches, in one read-only transaction."""

import numbers
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import polars as pl
import sqlalchemy as sa

from forechart.errors import InputError
from forechart.reading.sql.cells import fetch_times_as_text, frame_of
from forechart.reading.sql.connection import connected, explaining
from forechart.reading.sql.source import as_subquery
from forechart.reading.subjects import SubjectFilter
from forechart.study.section import suggestion
from forechart.study.sql import Sql, sql_identifier

# What begins a transaction that cannot write and that sees every table as of one instant.
_READ_ONLY = {
    "postgresql": ["SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY", "SET LOCAL cursor_tuple_fraction = 1"],
    "sqlite": ["PRAGMA query_only = ON", "BEGIN"],
    "mysql": ["START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY"],
    "mariadb": ["START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY"],
    "oracle": ["SET TRANSACTION READ ONLY"],
}
# Each id is sent in up to 11 spellings. SQLite takes 32,766 values, and Oracle 1,000.
_SUBJECTS_PER_STATEMENT = {"postgresql": 2500, "sqlite": 2500}
_SUBJECTS_PER_STATEMENT_ELSEWHERE = 80
_PADDINGS = [(" " * before, " " * after) for before in range(3) for after in range(3)]
_MAX_STATEMENTS = 20  # with no index each is a whole scan, so for more ids the table is read once
_FIRST_BATCH_ROWS, _MAX_BATCH_ROWS = 1000, 20_000
_BATCH_BYTES = 16 * 2**20
_MAX_NAMES_IN_HINT = 30


def escapes_lookup(stored: pl.Series, ids: pl.Series) -> pl.Series:
    """Mark the stored ids that a lookup of their tidy form may not find."""
    return (stored.str.replace(r"^ {0,2}(.*?) {0,2}$", "$1") != ids) & (stored != ids + ".0")


@contextmanager
def read_only(url: str, schemas: Sequence[str] = (), timezone: str | None = None) -> Iterator["Database"]:
    """Connect to a database. Tables that are named without a schema are looked for in `schemas`."""
    with connected(url) as connection:
        with explaining(connection, "The database"):
            for statement in _READ_ONLY.get(connection.dialect.name, []):
                connection.exec_driver_sql(statement)
            if connection.dialect.driver == "psycopg":
                fetch_times_as_text(connection)
            database = Database(connection, schemas)
            if connection.dialect.name == "postgresql":
                # A query converts between times with and without a zone in this zone, and finds tables on this path.
                path = ", ".join(sql_identifier(schema) for schema in database.schemas if schema)
                for name, value in (("TimeZone", timezone or "UTC"), ("search_path", path)):
                    if value:
                        connection.execute(sa.select(sa.func.set_config(name, value, True)))
        yield database


class Database:
    """A `SqlSource` for an open connection."""

    def __init__(self, connection: sa.Connection, schemas: Sequence[str]) -> None:
        self._connection = connection
        self.schemas: Sequence[str | None] = [self._schema_named(name) for name in schemas] or [None]
        self._names_by_schema: dict[str | None, list[str]] = {}

    def table_names(self) -> list[str]:
        """List the tables and views that can be named without a schema."""
        return [name for schema in self.schemas for name in self._names_in(schema)]

    def find(self, name: str) -> sa.TableClause | None:
        """Return the table or view that is named "TABLE" or "SCHEMA.TABLE", in any letter case."""
        written_schema, _, table = name.rpartition(".")
        for schema in [self._schema_named(written_schema)] if written_schema else self.schemas:
            if found := _in_any_case(table, self._names_in(schema)):
                return sa.table(found, schema=schema)
        return None

    def has(self, name: str) -> bool:
        return self.find(name) is not None

    def header(self, sql: Sql, label: str) -> list[str]:
        statement = sa.select(sa.text("*")).select_from(self._relation(sql, label)).where(sa.false())
        with explaining(self._connection, label, touches_rows=False), self._cursor(statement) as result:
            # SQLite numbers a repeated name, which would hide that it is ambiguous.
            is_sqlite = self._connection.dialect.name == "sqlite"
            return [re.sub(r":\d+$", "", name) if is_sqlite else name for name in result.keys()]  # noqa: SIM118

    def batches(
        self, sql: Sql, label: str, columns: Sequence[str], subjects: SubjectFilter | None
    ) -> Iterator[pl.DataFrame]:
        relation = self._relation(sql, label)
        statement: Any = sa.select(*map(sa.column, columns)).select_from(relation)
        with explaining(self._connection, label):
            for condition in self._conditions(relation, subjects) if subjects else [sa.true()]:
                yield from self._stream(statement.where(condition))

    def _cursor(self, statement: sa.Select[Any]) -> sa.CursorResult[Any]:
        """Open a server-side cursor. PostgreSQL allows only one statement in one, so a query cannot COMMIT."""
        return self._connection.execute(statement, execution_options={"stream_results": True, "max_row_buffer": 1})

    def _stream(self, statement: sa.Select[Any]) -> Iterator[pl.DataFrame]:
        """Yield a statement's rows in batches, which are sized by bytes, as notes can be long."""
        result = self._cursor(statement)
        try:
            is_postgresql = self._connection.dialect.driver == "psycopg"
            types = [column[1] for column in result.cursor.description] if is_postgresql else []
            # SQLAlchemy holds back the first row. The driver gives the others twice as fast without it.
            rows: Any = [*result.fetchmany(1)]
            rows += result.cursor.fetchmany(_FIRST_BATCH_ROWS) if rows else []
            while rows:
                batch = frame_of(rows, types)
                size = max(1, min(int(_BATCH_BYTES * batch.height / (batch.estimated_size() or 1)), _MAX_BATCH_ROWS))
                yield batch
                rows = result.cursor.fetchmany(size)
        finally:
            with suppress(Exception):  # a reader that has failed gets here after the connection is closed
                result.close()

    def _conditions(self, relation: Any, subjects: SubjectFilter) -> list[sa.ColumnElement[bool]]:
        """Return conditions that between them select the subjects' rows, in a form that an index can answer."""
        column = sa.column(subjects.column)  # type: ignore[var-annotated]
        example = self._connection.scalar(sa.select(column).select_from(relation).where(column.is_not(None)).limit(1))
        if example is None:
            return []
        size = _SUBJECTS_PER_STATEMENT.get(self._connection.dialect.name, _SUBJECTS_PER_STATEMENT_ELSEWHERE)
        if len(subjects.ids) > size * _MAX_STATEMENTS:
            return [sa.true()]
        # A database may take 007, 7 and " 7" for one id. They share a statement, or its rows would come twice.
        ids = subjects.ids.to_frame("id")
        alike = pl.col("id").str.strip_chars_start("0").str.to_lowercase().rank("dense") - 1
        chunks = (SubjectFilter(subjects.column, chunk["id"]) for _, chunk in ids.group_by(chunk=alike // size))
        # With no type, PostgreSQL reads each id as the column's own, and so ignores the padding of a CHAR column.
        return [
            column.in_(sa.bindparam("ids", stored, sa.types.NullType(), expanding=True))
            for chunk in chunks
            if (stored := self._ids_as_stored(chunk, example))
        ]

    def _ids_as_stored(self, subjects: SubjectFilter, example: Any) -> list[Any]:
        """Write the ids in each way that a column with this example may have them."""
        texts, whole_numbers = subjects.ids.to_list(), subjects.numbers.to_list()
        is_loosely_typed = self._connection.dialect.name == "sqlite"
        if isinstance(example, uuid.UUID):
            return [
                uuid.UUID(text) for text in texts if re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", text)
            ]
        if isinstance(example, numbers.Number) and not is_loosely_typed:
            return whole_numbers
        spellings = {f"{before}{text}{after}" for text in texts for before, after in _PADDINGS}
        spellings |= {f"{text}.0" for text in texts}
        return sorted(spellings) + (whole_numbers if is_loosely_typed else [])

    def _relation(self, sql: Sql, label: str) -> Any:
        if sql.query:
            return sa.text(as_subquery(sql.query).replace(":", r"\:") + " given")  # a colon would mark a parameter
        assert sql.table
        if (table := self.find(sql.table)) is not None:
            return table
        names = self.table_names()
        hint = suggestion(sql.table, [name.lower() for name in names]) if 0 < len(names) <= _MAX_NAMES_IN_HINT else ""
        raise InputError(
            f"{label}: the database shows no table or view '{sql.table}'.",
            f"{hint} Name one in another schema as SCHEMA.TABLE, or set `schemas` under [data].".strip(),
        )

    @cached_property
    def _inspector(self) -> sa.Inspector:
        return sa.inspect(self._connection)

    def _schema_named(self, name: str) -> str:
        with explaining(self._connection, "The database", touches_rows=False):
            return _in_any_case(name, self._inspector.get_schema_names()) or name

    def _names_in(self, schema: str | None) -> list[str]:
        if schema not in self._names_by_schema:
            with explaining(self._connection, "The database", touches_rows=False):
                names = [*self._inspector.get_table_names(schema), *self._inspector.get_view_names(schema)]
                with suppress(NotImplementedError):  # few databases have them
                    names += self._inspector.get_materialized_view_names(schema)
            self._names_by_schema[schema] = names
        return self._names_by_schema[schema]


def _in_any_case(name: str, names: Sequence[str]) -> str | None:
    return name if name in names else next((other for other in names if other.lower() == name.lower()), None)
