"""What every mapped table shares: where it is, and what its columns are called."""

from typing import Annotated, ClassVar, Self

from pydantic import model_validator

from forechart.study.section import OneOrMore, Section, suggestion


class ColumnMapping(Section):
    """Settings for a table whose `columns` may go by the user's own names."""

    COLUMNS: ClassVar[tuple[str, ...]] = ()

    columns: dict[str, str] = {}

    @model_validator(mode="after")
    def _refuse_unknown_columns(self) -> Self:
        known = (*self.COLUMNS, *getattr(self, "wide", ()))  # only `EventFiles` has wide columns
        for column in self.columns:
            if column not in known:
                raise ValueError(f"'{column}' is no column of this table. {suggestion(column, [*self.COLUMNS])}")
        return self


class MappedFiles(ColumnMapping):
    """Files that hold one kind of table, for `format = "tables"`."""

    files: Annotated[tuple[str, ...], OneOrMore]
