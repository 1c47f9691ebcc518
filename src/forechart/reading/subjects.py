"""Keep only the rows of the subjects who are asked for."""

from dataclasses import dataclass

import polars as pl

from forechart.reading.headers import ColumnSpec

_SUBJECT_COLUMNS = ("subject_id", "person_id")
# An id with none of these characters is read just as it is written. `Rows.ids` may tidy any other.
UNTIDY_ID = r"[\s.,+]"
WHOLE_NUMBER = r"^(0|-?[1-9]\d{0,17})$"


def subject_column(spec: ColumnSpec) -> str | None:
    return next((name for name in _SUBJECT_COLUMNS if name in spec.required), None)


@dataclass(frozen=True)
class SubjectFilter:
    """The subjects to read, and the column that holds them.

    A source uses it to skip rows that are surely of others. `read_rows` makes the exact choice among the rest.
    """

    column: str  # by its standard name
    ids: pl.Series

    @staticmethod
    def of(spec: ColumnSpec, ids: pl.Series | None) -> "SubjectFilter | None":
        """Return the filter for a table, or None if everyone is read or its rows are of no subject."""
        column = subject_column(spec)
        return SubjectFilter(column, ids.drop_nulls().unique()) if column and ids is not None else None

    @property
    def numbers(self) -> pl.Series:
        """The ids that a column of numbers could hold."""
        return self.ids.filter(self.ids.str.contains(WHOLE_NUMBER)).cast(pl.Int64)

    def may_match(self, name: str, dtype: pl.DataType) -> pl.Expr:
        """Mark the cells of a column, as they are stored, that could be one of the ids."""
        if dtype.is_signed_integer():
            return pl.col(name).cast(pl.Int64).is_in(self.numbers.implode())
        text = pl.col(name) if dtype == pl.String else pl.col(name).cast(pl.String)
        return text.is_in(self.ids.implode()) | text.str.contains(UNTIDY_ID)
