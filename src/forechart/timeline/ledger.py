"""An account of what was read, dropped and assumed, so that nothing vanishes silently."""

from datetime import datetime
from typing import SupportsInt

import polars as pl
from pydantic import BaseModel

NO_TIME = "no time"


class TableAccount(BaseModel):
    """What happened to one table's rows, with the earliest and latest time among them."""

    read: int = 0
    dropped: dict[str, int] = {}
    remarks: dict[str, int] = {}
    first: datetime | None = None
    last: datetime | None = None

    @property
    def kept(self) -> int:
        return self.read - sum(self.dropped.values())

    def count_dropped(self, reason: str, rows: int) -> None:
        if rows:
            self.dropped[reason] = self.dropped.get(reason, 0) + rows

    def remark(self, remark: str, rows: SupportsInt) -> None:
        """Count rows that were kept, but were changed or look doubtful."""
        if rows:
            self.remarks[remark] = self.remarks.get(remark, 0) + int(rows)

    def drop(self, rows: pl.DataFrame, unwanted: pl.Expr, reason: str) -> pl.DataFrame:
        """Return the rows without the `unwanted` ones, which are counted under `reason`. A null counts as wanted."""
        mask = rows.select(unwanted.fill_null(False)).to_series()
        self.count_dropped(reason, int(mask.sum()))
        return rows.filter(~mask) if mask.any() else rows

    def extend_time_range(self, times: pl.Series) -> None:
        """Widen the range from `first` to `last` to include these times."""
        bounds = [t for t in (self.first, self.last, times.min(), times.max()) if isinstance(t, datetime)]
        if bounds:
            self.first, self.last = min(bounds), max(bounds)


class Ledger(BaseModel):
    """Each table's account, and the assumptions that were made while reading."""

    tables: dict[str, TableAccount] = {}
    assumptions: list[str] = []
    # Each UTC offset met while no zone is set, in minutes; None stands for times with no offset.
    offsets: set[int | None] = set()

    def table(self, name: str) -> TableAccount:
        """Return a table's account, which is created on first use."""
        return self.tables.setdefault(name, TableAccount())

    def add_counts(self, other: "Ledger") -> None:
        """Add another ledger's counts of dropped rows and remarks, but not of rows read."""
        for name, account in other.tables.items():
            for reason, rows in account.dropped.items():
                self.table(name).count_dropped(reason, rows)
            for remark, rows in account.remarks.items():
                self.table(name).remark(remark, rows)

    def assume(self, *assumptions: str) -> None:
        """Record the assumptions that are not yet recorded."""
        self.assumptions += [new for new in assumptions if new not in self.assumptions]

    def details(self) -> pl.DataFrame:
        """Return one row per table and drop reason or remark. A table with neither gets one row with nulls."""
        rows: list[tuple[str, int, str | None, int | None]] = []
        for name, account in self.tables.items():
            counts = {f"dropped: {reason}": count for reason, count in account.dropped.items()} | account.remarks
            rows += [(name, account.read, what, count) for what, count in counts.items()]
            if not counts:
                rows.append((name, account.read, None, None))
        schema = {"table": pl.String, "read": pl.Int64, "what": pl.String, "rows": pl.Int64}
        return pl.DataFrame(rows, schema, orient="row")
