"""The settings that name a database, or one of its tables, or a query."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Discriminator, Field, PlainSerializer, Tag, ValidationInfo, model_validator

from forechart.study.section import OneOrMore, Section, StudyPath

VARIABLE = re.compile(r"\$\{(\w+)\}")
_URL_START = re.compile(r"[a-z][\w+]+:/", re.IGNORECASE)  # a `Path` keeps only one of the two slashes
_RELATIVE_SQLITE = re.compile(r"(sqlite[\w+]*:///)(?![/$]|file:|\w:)(.+)")
_UNNAMED_URL = "${DATABASE_URL}"


def names_a_database(given: str) -> bool:
    """Check whether a text is a URL, or stands for one as ${WAREHOUSE_URL} does, and so is no path."""
    return bool(VARIABLE.fullmatch(given) or _URL_START.match(given))


def sql_identifier(name: str) -> str:
    """Quote the name of a table or a column, as standard SQL does."""
    return '"' + name.replace('"', '""') + '"'


def _checked_url(url: str, info: ValidationInfo) -> str:
    if not VARIABLE.search(url) and "://" not in url:
        raise ValueError('write it like "${WAREHOUSE_URL}", and put the SQLAlchemy URL in that environment variable.')
    if relative := _RELATIVE_SQLITE.fullmatch(url):
        folder: Path = (info.context or {}).get("folder", Path())
        return f"{relative[1]}{(folder / relative[2]).resolve()}"
    return url


def _as_stored(url: str) -> str:
    """Return what a run's copy of the study says for the URL: only ever the name of a variable."""
    return url if VARIABLE.fullmatch(url) else _UNNAMED_URL


DatabaseUrl = Annotated[str, AfterValidator(_checked_url), PlainSerializer(_as_stored, when_used="json")]


class Sql(Section):
    """A table by its name, or a query. Either is taken from the study's database or from its folder's files."""

    table: str | None = Field(
        None,
        description="The name of a table in the study's database, or of a file in the study's data folder. Give "
        "either `table` or `query`.",
    )
    query: str | None = Field(
        None, description="A SELECT statement that reads the study's database, or the files in the study's data folder."
    )
    files: Annotated[tuple[StudyPath, ...], OneOrMore] = Field(
        (),
        description="Further files that the query reads as tables, such as an enrolment list that is kept outside the "
        "warehouse.",
    )

    @model_validator(mode="after")
    def _table_or_query(self) -> Self:
        if bool(self.table) == bool(self.query):
            raise ValueError("give either `table` or `query`.")
        if self.files and not self.query:
            raise ValueError("`files` are for a `query` to read. To read one as it is, give just its path.")
        return self

    def as_query(self) -> str:
        """Return it as a query on a folder's files."""
        return self.query or f"SELECT * FROM {sql_identifier(self.table or '')}"

    def __str__(self) -> str:
        return f"The table {self.table}" if self.table else "The query"


def _kind_of_place(given: Any) -> str:
    return "(sql)" if isinstance(given, dict | Sql) else "(path)"


# Where a task finds a table: "cases.csv", { table = "CASES" } or { query = "SELECT ..." }.
Place = Annotated[Annotated[StudyPath, Tag("(path)")] | Annotated[Sql, Tag("(sql)")], Discriminator(_kind_of_place)]
