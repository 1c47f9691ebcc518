"""Write predictions into a database's table, in one transaction."""

from collections.abc import Iterable
from typing import Any

import polars as pl
import sqlalchemy as sa

from forechart.errors import InputError
from forechart.reading.sql.connection import connected, explaining
from forechart.reading.sql.database import Database

_ROWS_PER_INSERT = 10_000


def write_to_table(
    url: str,
    name: str,
    batches: Iterable[pl.DataFrame],
    schema: pl.Schema,
    *,
    append: bool,
    timezone: str | None = None,
) -> None:
    """Replace a table's rows with these, or `append` them. A table that exists is kept, and so are its grants.

    The times are local times in `timezone`, which matters if the table's own column has a zone.
    """
    label = f"The table {name}"
    with connected(url) as connection, explaining(connection, label, writes=True):
        if connection.dialect.name == "sqlite":  # its driver would begin only after the table was created
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        is_zone_set = False
        if timezone and connection.dialect.name == "postgresql":  # or a timestamptz would take the server's zone
            connection.execute(sa.select(sa.func.set_config("TimeZone", timezone, True)))
            is_zone_set = True
        table, names = _table_for(connection, name, label, schema, append, is_zone_set)
        if not append:
            if connection.dialect.name == "postgresql":  # or two jobs at once would both leave their rows
                written = connection.dialect.identifier_preparer.format_table(table)
                connection.exec_driver_sql(f"LOCK TABLE {written} IN EXCLUSIVE MODE")
            connection.execute(table.delete())
        for batch in batches:
            for rows in batch.select(list(schema)).rename(names).iter_slices(_ROWS_PER_INSERT):
                connection.execute(table.insert(), rows.to_dicts())
        connection.commit()


def _table_for(
    connection: sa.Connection, name: str, label: str, schema: pl.Schema, append: bool, is_zone_set: bool
) -> tuple[sa.Table, dict[str, str]]:
    """Return the table, which is created if need be, and its name for each column."""
    found = Database(connection, ()).find(name)
    if found is None:
        namespace, _, table_name = name.rpartition(".")
        columns = (sa.Column(column, _sql_type(dtype)) for column, dtype in schema.items())
        # A name in lower case is written without quotes, so that a query finds it in any case.
        table = sa.Table(table_name.lower(), sa.MetaData(), *columns, schema=namespace.lower() or None)
        with explaining(connection, label, touches_rows=False, writes=True):
            table.create(connection)
        return table, {}
    inspector = sa.inspect(connection)
    existing = {column["name"].lower(): column for column in inspector.get_columns(found.name, found.schema)}
    longest = connection.dialect.max_identifier_length  # PostgreSQL cuts a longer name short
    ours = {column.lower().encode()[:longest].decode(errors="ignore"): column for column in schema}
    if lacking := [column for key, column in ours.items() if key not in existing]:
        raise InputError(
            f"{label} exists, but has no column '{lacking[0]}', so it is left as it is.", "Name a new table."
        )
    if not append and (others := [column["name"] for key, column in existing.items() if key not in ours]):
        raise InputError(
            f"{label} has the column '{others[0]}', whose contents would be lost with its rows.",
            "Name a new table, or add to this one with --append.",
        )
    for key, column in ours.items():
        if _is_local_time(schema[column]) and getattr(existing[key]["type"], "timezone", False) and not is_zone_set:
            raise InputError(
                f"{label} stores '{column}' with a time zone, and the database would guess the zone of the times.",
                "Give the column a type with no zone. On PostgreSQL, you can instead set `timezone` under [data].",
            )
    names = {column: existing[key]["name"] for key, column in ours.items()}
    # A column that is empty tonight has no type of its own, and takes the table's.
    columns = (
        sa.Column(names[column], existing[key]["type"] if schema[column] == pl.Null else _sql_type(schema[column]))
        for key, column in ours.items()
    )
    return sa.Table(found.name, sa.MetaData(), *columns, schema=found.schema), names


def _is_local_time(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.Datetime) and dtype.time_zone is None


def _sql_type(dtype: pl.DataType) -> sa.types.TypeEngine[Any]:
    if isinstance(dtype, pl.Datetime):
        return sa.DateTime(timezone=dtype.time_zone is not None)
    if dtype.is_integer():
        return sa.BigInteger()
    if dtype.is_numeric():
        return sa.Double()
    others: dict[Any, sa.types.TypeEngine[Any]] = {pl.Boolean: sa.Boolean(), pl.Date: sa.Date(), pl.Time: sa.Time()}
    return others.get(dtype.base_type(), sa.UnicodeText())
