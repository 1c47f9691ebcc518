"""What every mapped table shares: where it is, and what its columns are called."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from forechart.study.section import OneOrMore, Section, suggestion

_TABLE_IN_QUERY = re.compile(r"""\b(?:from|join)\s+("[^"]+"|'[^']+'|[^\s(),;]+)""", re.IGNORECASE)


def written_names(given: Mapping[str, Any]) -> list[str]:
    """List the files or tables that a section names, before it is validated."""
    files = given.get("files") or given.get("table") or _TABLE_IN_QUERY.findall(str(given.get("query") or ""))
    return [str(name).rpartition("/")[2] for name in (files if isinstance(files, list | tuple) else [files])]


class ColumnMapping(Section):
    """Settings for a table whose `columns` may go by the user's own names."""

    COLUMNS: ClassVar[tuple[str, ...]] = ()

    columns: dict[str, str] = Field(
        {}, description='Your names for the table\'s columns, as in `{ subject_id = "MRN" }`.'
    )

    @model_validator(mode="after")
    def _refuse_unknown_columns(self) -> Self:
        known = (*self.COLUMNS, *getattr(self, "wide", ()))  # only `EventFiles` has wide columns
        for column in self.columns:
            if column not in known:
                raise ValueError(f"'{column}' is no column of this table. {suggestion(column, [*self.COLUMNS])}")
        return self


class MappedFiles(ColumnMapping):
    """One kind of table, for `format = "tables"`: in files, under a name, or as the result of a query."""

    files: Annotated[tuple[str, ...], OneOrMore] = Field(
        (),
        description='The files that hold the table, as names or patterns such as `"labs_*.csv"` within the data\'s '
        "folder. Give one of `files`, `table` and `query`.",
    )
    table: str | None = Field(None, description="The name of the table in the study's database.")
    query: str | None = Field(
        None,
        description="A SELECT statement whose result is the table. The statement reads the study's database, or the "
        "files in the study's data folder.",
    )

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        # A model's card has `files = []` where its study had a query.
        places = sum(map(bool, (self.files, self.table, self.query)))
        if places > 1 or (not places and "files" not in self.model_fields_set):
            raise ValueError("give one of `files`, `table` and `query`.")
        return self

    @property
    def names(self) -> tuple[str, ...]:
        """The names of its files or its table."""
        return (self.table,) if self.table else self.files

    @property
    def title(self) -> str:
        """What messages call it. A query goes by the first table that it reads."""
        names = self.names or [name.strip("\"'`[]") for name in _TABLE_IN_QUERY.findall(self.query or "")[:1]]
        return ", ".join(names) or "query"
