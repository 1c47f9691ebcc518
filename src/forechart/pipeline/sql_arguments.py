"""Tables that a command is given as SQL, and the table of a database that it writes to."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl

from forechart.errors import InputError, needing_extra
from forechart.reading import ColumnSpec
from forechart.reading.sql import fetch
from forechart.study.data import Data
from forechart.study.section import validated
from forechart.study.sql import VARIABLE, Sql

_TABLE_PREFIX = "table:"
_QUERY_START = re.compile(r"\s*(select\s|with\s.*\bselect\b)", re.IGNORECASE | re.DOTALL)


def is_sql(given: object) -> bool:
    """Check whether an argument is "table:NAME", a query or a .sql file. A file that exists is never a query."""
    if not isinstance(given, str | PathLike):
        return False
    text = str(given)
    is_written_out = text.startswith(_TABLE_PREFIX) or bool(_QUERY_START.match(text))
    return text.lower().endswith(".sql") or (is_written_out and not os.path.exists(text))  # noqa: PTH110


def fetch_argument(given: Any, data: Data | None, name: str, spec: ColumnSpec | None = None) -> pl.DataFrame:
    """Read the table that an argument gives as SQL, or as a dict of `table`, `query` and `files`."""
    label = f"The {name} table"
    if data is None:
        raise InputError(f"{label} is given as SQL, but with no database.", "Add --data, with a study file.")
    if not isinstance(given, Mapping):
        text = str(given)
        if text.startswith(_TABLE_PREFIX):
            given = {"table": text.removeprefix(_TABLE_PREFIX).strip()}
        else:
            given = {"query": _read_query(Path(text)) if text.lower().endswith(".sql") else text}
    return fetch(data, validated(Sql, given, folder=Path(), source=label), label, spec)


def _read_query(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise InputError(f"{path} is not a file.", "Check the path.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None


def refuse_url_in_command(argument: str, option: str) -> None:
    if not VARIABLE.fullmatch(argument):
        raise InputError(
            f"{option} takes the name of a variable, as others can see a URL in a command.",
            f"Write it in single quotes, as in {option} '${{WAREHOUSE_URL}}'.",
        )


@dataclass(frozen=True)
class OutTable:
    """A table to write predictions to, by default in the database that the data is read from."""

    name: str
    url: str | None
    append: bool

    @staticmethod
    def of(name: str | None, url: str | None, append: bool) -> "OutTable | None":
        if not name and (url or append):
            raise InputError(
                "--out-url and --append are for writing to a database.", "Name the table with --out-table."
            )
        return OutTable(name, url, append) if name else None

    def url_for(self, data: Data) -> str:
        if url := self.url or data.url:
            return url
        raise InputError("The data is in files, so nothing says which database to write to.", "Give --out-url.")

    def write(self, batches: Iterable[pl.DataFrame], schema: pl.Schema, data: Data) -> None:
        with needing_extra("sql"):
            from forechart.reading.sql.writing import write_to_table

        write_to_table(self.url_for(data), self.name, batches, schema, append=self.append, timezone=data.timezone)
