"""A throwaway PostgreSQL server on 127.0.0.1, and loading tables into a database, for tests and benchmarks."""

import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import sqlalchemy as sa

USER, PASSWORD = "warehouse_reader", "open-sesame"
_TYPES = {pl.String: sa.Text, pl.Int64: sa.BigInteger, pl.Float64: sa.Double, pl.Boolean: sa.Boolean}
_TYPES |= {pl.Date: sa.Date, pl.Datetime: sa.DateTime}


def postgresql_programs() -> Path | None:
    """Return the folder of PostgreSQL's server programs, which Debian keeps off the PATH."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return Path(found).parent if found else None


@contextmanager
def postgresql() -> Iterator[str]:
    """Start a server with one empty database, and yield its URL."""
    programs = postgresql_programs()
    owner = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:

        def run(program: str, *arguments: str) -> None:
            command = [programs / program, "--pgdata", f"{folder}/data", *arguments]
            subprocess.run(command, user=owner, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        Path(folder, "password").write_text(PASSWORD)
        if owner:
            for path in (folder, f"{folder}/password"):
                shutil.chown(path, owner)
        run("initdb", "-U", USER, "--pwfile=password", "--auth=scram-sha-256", "--no-sync", "-E", "UTF8", "--no-locale")
        options = f"-p {port} -c listen_addresses=127.0.0.1 -c unix_socket_directories='' -c fsync=off"
        run("pg_ctl", "start", "--wait", "--log", "log", "--options", options)
        try:
            yield f"postgresql+psycopg://{USER}:{PASSWORD}@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "stop", "--mode", "immediate")


def execute(url: str, *statements: str) -> list[tuple]:
    """Run and commit statements, and return the last one's rows."""
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        for statement in statements:
            result = connection.exec_driver_sql(statement)
        return [tuple(row) for row in result] if result.returns_rows else []


def load(url: str, name: str, frame: pl.DataFrame, index: str | None = None) -> None:
    """Create a table with a frame's types and rows. Names are in lower case, as PostgreSQL folds them."""
    columns = (sa.Column(column.lower(), _TYPES[dtype.base_type()]) for column, dtype in frame.schema.items())
    table = sa.Table(name.lower(), sa.MetaData(), *columns)
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        table.drop(connection, checkfirst=True)
        table.create(connection)
        if connection.dialect.name == "postgresql":
            with connection.connection.cursor().copy(f'COPY "{table.name}" FROM STDIN (FORMAT csv)') as copy:
                for rows in frame.iter_slices(100_000):
                    copy.write(rows.write_csv(include_header=False))
        elif frame.height:
            connection.execute(table.insert(), frame.rename(str.lower).to_dicts())
        if index:
            sa.Index(f"{table.name}_{index}", table.c[index]).create(connection)
        connection.exec_driver_sql(f'ANALYZE "{table.name}"')
