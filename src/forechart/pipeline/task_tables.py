"""Fetch a task's tables of cases or labels through SQL, and keep them with the run."""

from pathlib import Path

import polars as pl

from forechart.reading import ColumnSpec
from forechart.reading.sql import fetch
from forechart.storage import atomic_write, fingerprint
from forechart.study.data import Data
from forechart.study.sql import Sql


class TaskTables:
    """Fetches a task's tables, saves each in the run's folder, and records its fingerprint.

    With `as_stored`, a table that the run has already fetched is not asked for again.
    """

    def __init__(self, data: Data, folder: Path, *, as_stored: bool) -> None:
        self._data, self._folder, self._as_stored = data, folder, as_stored
        self.fingerprints: dict[str, str] = {}

    def __call__(self, sql: Sql, spec: ColumnSpec, name: str) -> pl.DataFrame:
        path = self._folder / f"fetched-{fingerprint(sql.table, sql.query, name)[:16]}.parquet"
        if not (self._as_stored and path.is_file()):
            frame = fetch(self._data, sql, f"The {name} table", spec)
            with atomic_write(path) as draft:
                frame.sort(pl.all()).write_parquet(draft)
        frame = pl.read_parquet(path, glob=False)
        self.fingerprints[f"({name})"] = fingerprint(frame.columns, frame.hash_rows().to_list())
        return frame
