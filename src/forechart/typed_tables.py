"""Sets of result tables with fixed names and columns.

A table that was not produced is empty, and still has its columns. So a misspelt table or column is an error, where a
dict of frames would let a section of the report vanish.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Any, Self

import polars as pl

TEXT, COUNT, NUMBER, FLAG = pl.String(), pl.Int64(), pl.Float64(), pl.Boolean()


def table(**columns: pl.DataType) -> Any:
    """Declare a field of a `Tables` class, with its columns."""
    schema = pl.Schema(columns)
    empty = cache(lambda: pl.DataFrame(schema=schema))  # making one is slow, and a run needs hundreds
    return field(default_factory=lambda: empty().clone(), metadata={"schema": schema, "empty": empty})


def where(rows: pl.DataFrame, **values: str | None) -> pl.DataFrame:
    """Return the rows whose columns have these values."""
    return rows.filter(*(pl.col(name).eq_missing(value) for name, value in values.items()))


def first_row(rows: pl.DataFrame) -> dict[str, Any] | None:
    return rows.row(0, named=True) if rows.height else None


@dataclass(frozen=True)
class Tables:
    """The base of a dataclass whose fields are all declared with `table`."""

    def __post_init__(self) -> None:
        for declared in fields(self):
            given, schema = getattr(self, declared.name), declared.metadata["schema"]
            typed = given.select(list(schema)).cast(schema) if given.height else declared.metadata["empty"]().clone()
            object.__setattr__(self, declared.name, typed)

    @classmethod
    def from_rows(cls, **tables: Iterable[tuple[Any, ...] | dict[str, Any]]) -> Self:
        """Make tables from their rows. A dict may have other keys too, and the columns that it lacks are null."""
        schemas = {declared.name: declared.metadata["schema"] for declared in fields(cls)}
        return cls(**{name: pl.DataFrame(list(rows), schemas[name], orient="row") for name, rows in tables.items()})

    @classmethod
    def concat(cls, parts: Iterable[Self]) -> Self:
        everything = [cls(), *parts]
        return cls(**{name: pl.concat(getattr(part, name) for part in everything) for name in cls._names()})

    def map(self, change: Callable[[pl.DataFrame], pl.DataFrame]) -> Self:
        """Return these tables with the same change made to each."""
        return type(self)(**{name: change(getattr(self, name)) for name in self._names()})

    def save(self, folder: Path) -> None:
        for name in self._names():
            getattr(self, name).write_parquet(folder / f"{name}.parquet")

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(**{name: pl.read_parquet(folder / f"{name}.parquet", glob=False) for name in cls._names()})

    @classmethod
    def _names(cls) -> list[str]:
        return [declared.name for declared in fields(cls)]
