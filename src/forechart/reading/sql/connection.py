"""Connect to a database. No message from here holds its URL or a cell of its data."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa

from forechart.errors import ForechartError, InputError
from forechart.study.sql import VARIABLE

# These end a wait for a server that has gone without closing the connection.
_POSTGRESQL_DEFAULTS = {"connect_timeout": "30", "keepalives_idle": "60", "keepalives_interval": "10"}
_CAUSES_OF_REFUSAL = {
    r"authenticat|password|login failed|access denied|role .* does not exist": "it refused the user or the password",
    r"database .* does not exist|unknown database": "the server has no database of that name",
    r"timeout|timed out|refused|translate host|resolve host|unreachable": "the server did not answer",
    r"ssl|certificate": "the secure connection failed",
}
_SQL_STATE_CLASSES = {
    "22": "a value could not be converted or computed",
    "23": "a row breaks one of the table's constraints",
    "25": "it tried to write, and the connection is read-only",
    "40": "it collided with another transaction",
    "42": "its user may not do that, or a column has another type",
    "53": "the server ran out of disk or memory",
    "57": "the server cancelled it",
}
_PERMISSION_DENIED = "42501"
_WRITE_FAILURES = {
    _PERMISSION_DENIED: (
        "the database's account may not create or change it",
        "Grant the account that right, or name another account with --out-url.",
    ),
    "25006": ("the connection is read-only", "Name a database and an account that may write, with --out-url."),
    "3F000": ("its schema does not exist", "Create the schema, or name another."),
    "22001": ("a value is too long for its column", "Give the text columns, such as `reasons`, a type with no limit."),
}


def expanded(url: str) -> sa.URL:
    """Return the study's URL, with the value of each environment variable that it names."""

    def value(variable: re.Match[str]) -> str:
        if not os.environ.get(variable[1], "").strip():
            raise InputError(
                f"The environment variable {variable[1]} is not set.",
                "Set it to the database's SQLAlchemy URL, such as postgresql://USER:PASSWORD@HOST/DATABASE.",
            )
        return os.environ[variable[1]].strip()

    try:
        parsed = sa.make_url(VARIABLE.sub(value, url))
    except (sa.exc.ArgumentError, ValueError):
        parsed = None
    if parsed is None or "@" in (parsed.host or ""):
        raise InputError(
            "The database's URL is not a SQLAlchemy URL.",
            "Write it like postgresql://USER:PASSWORD@HOST/DATABASE, with %40 for any @ in the password.",
        )
    if parsed.drivername in ("postgresql", "postgres"):  # the driver that the `sql` extra installs
        parsed = parsed.set(drivername="postgresql+psycopg")
    if parsed.drivername == "postgresql+psycopg":
        parsed = parsed.update_query_dict({**_POSTGRESQL_DEFAULTS, **parsed.normalized_query})
    return parsed


@contextmanager
def connected(url: str) -> Iterator[sa.Connection]:
    """Open one connection. Whatever is not committed by the end of the block is rolled back."""
    parsed = expanded(url)
    # SQLite would create a file that is not there.
    if (
        parsed.get_backend_name() == "sqlite"
        and "uri" not in parsed.query
        and not Path(parsed.database or "").is_file()
    ):
        variable = VARIABLE.fullmatch(url)
        whose = f"The URL in {variable[1]}" if variable else "The database's URL"
        raise InputError(
            f"{whose} names a SQLite file that does not exist.",
            "sqlite:///NAME.db is in the current folder, and an absolute path needs a fourth slash. "
            "forechart never creates a database, so to write to a new one, first make an empty file.",
        )
    try:
        engine = sa.create_engine(parsed, poolclass=sa.NullPool, hide_parameters=True)
        connection = engine.connect()
    except ModuleNotFoundError as error:
        raise ForechartError(f"This database needs the Python package '{error.name}'.", "Install it.") from None
    except sa.exc.NoSuchModuleError:
        raise InputError("SQLAlchemy does not know the URL's kind of database.", "Install its dialect.") from None
    except Exception as error:  # each driver has errors of its own, which name the host and the user
        raise InputError(
            f"The database cannot be reached: {_cause_of_refusal(error)}.",
            "Check the URL, and that this machine may connect.",
        ) from None
    try:
        yield connection
    finally:
        with suppress(sa.exc.SQLAlchemyError):  # a connection that was lost cannot be closed
            connection.close()


def _cause_of_refusal(error: Exception) -> str:
    causes = (cause for pattern, cause in _CAUSES_OF_REFUSAL.items() if re.search(pattern, str(error), re.IGNORECASE))
    return next(causes, f"its driver raised {type(error).__name__}")


@contextmanager
def explaining(
    connection: sa.Connection, label: str, *, touches_rows: bool = True, writes: bool = False
) -> Iterator[None]:
    """Turn a database's error into an InputError about `label`.

    The database's own words can quote a cell, so they are passed on only if the statement touched no row.
    """
    try:
        yield
    except (sa.exc.SQLAlchemyError, connection.dialect.loaded_dbapi.Error) as error:
        cause = getattr(error, "orig", None) or error
        if connection.invalidated or connection.dialect.is_disconnect(cause, connection.connection, None):  # type: ignore[arg-type]
            connection.invalidate()
            raise InputError(
                f"{label}: the connection to the database was lost.",
                "Nothing was saved or replaced. Run the same command again.",
            ) from None
        state = str(getattr(cause, "sqlstate", None) or "")
        if writes and state in _WRITE_FAILURES:
            problem, fix = _WRITE_FAILURES[state]
            raise InputError(f"{label}: {problem}.", fix) from None
        if not touches_rows and state[:2] in ("", "42", "0A"):  # an error of syntax or of names
            words = _without_url(str(cause).strip().partition("\n")[0], connection.engine.url)
            is_denied = state == _PERMISSION_DENIED
            fix = "Grant the account the right to read it." if is_denied else "Check the name or the query."
            raise InputError(f"{label}: the database says: {words}.", fix) from None
        if writes:
            fix = "Its rows are as they were. Check its column types and constraints, or name a new table."
        else:
            fix = "The database's own message may quote patient data. To see it, run the query in your SQL client."
        raise InputError(
            f"{label}: {_SQL_STATE_CLASSES.get(state[:2], 'the database failed')} "
            f"({type(cause).__name__}{f', SQLSTATE {state}' if state else ''}).",
            fix,
        ) from None


def _without_url(message: str, url: sa.URL) -> str:
    for part in filter(None, (url.password, url.host, url.database, url.username)):
        message = re.sub(rf"(?<!\w){re.escape(part)}(?!\w)", "(hidden)", message)
    return message
