"""An account of what was read, dropped and assumed, so that nothing vanishes silently."""

import json
from datetime import datetime
from typing import SupportsInt

import polars as pl
from pydantic import BaseModel

from forechart.timeline.schema import UNCLASSIFIED

NO_TIME = "no time"
NO_START = "no start"
FOOTER = "a footer"
MAPPINGS = pl.Schema({"field": pl.String(), "written": pl.String(), "read_as": pl.String(), "rows": pl.Int64()})
BLANK = "(blank)"
VISIT_CLASS = "visit class"

_MAX_LISTED_PER_FIELD = 40
_MAX_WRITTEN_CHARACTERS = 80


class TableAccount(BaseModel):
    """What happened to one table's rows, with the earliest and latest time among them."""

    read: int = 0
    dropped: dict[str, int] = {}
    remarks: dict[str, int] = {}
    advice: dict[str, str] = {}  # what to do about the remarks that every command warns of
    first: datetime | None = None
    last: datetime | None = None

    @property
    def kept(self) -> int:
        return self.read - sum(self.dropped.values())

    def count_dropped(self, reason: str, rows: int) -> None:
        if rows:
            self.dropped[reason] = self.dropped.get(reason, 0) + rows

    def count_footer(self, rows: int) -> None:
        """Count rows below a table, which no batch holds, as read and dropped."""
        self.read += rows
        self.count_dropped(FOOTER, rows)

    def remark(self, remark: str, rows: SupportsInt) -> None:
        """Count rows that were kept, but were changed or look doubtful."""
        if rows:
            self.remarks[remark] = self.remarks.get(remark, 0) + int(rows)

    def warn(self, remark: str, rows: SupportsInt, advice: str) -> None:
        """Count rows under a remark that every command must show, because the study may need mending."""
        if rows:
            self.remark(remark, rows)
            self.advice[remark] = advice

    def drop(self, rows: pl.DataFrame, unwanted: pl.Expr, reason: str) -> pl.DataFrame:
        """Return the rows without the `unwanted` ones, which are counted under `reason`. A null counts as wanted."""
        mask = rows.select(unwanted.fill_null(False)).to_series()
        self.count_dropped(reason, int(mask.sum()))
        return rows.filter(~mask) if mask.any() else rows

    def extend_time_range(self, times: pl.Series) -> None:
        """Widen the range from `first` to `last` to include these times."""
        self._include(times.min(), times.max())

    def add(self, other: "TableAccount") -> None:
        """Add the counts and the times of further rows of the table."""
        self.read += other.read
        for reason, rows in other.dropped.items():
            self.count_dropped(reason, rows)
        for remark, rows in other.remarks.items():
            self.remark(remark, rows)
        self.advice |= other.advice
        self._include(other.first, other.last)

    def _include(self, *times: object) -> None:
        bounds = [time for time in (self.first, self.last, *times) if isinstance(time, datetime)]
        if bounds:
            self.first, self.last = min(bounds), max(bounds)


class Ledger(BaseModel):
    """Each table's account, how its values were mapped, and the assumptions that were made while reading."""

    tables: dict[str, TableAccount] = {}
    assumptions: list[str] = []
    # Rows by field, value as written, and value as read. These quote the data, so they never go into a report.
    mappings: dict[str, dict[str, dict[str, int]]] = {}
    # The data's one UTC offset while no zone is set, in minutes, once it is met. None stands for times with no offset.
    offsets: set[int | None] = set()

    def table(self, name: str) -> TableAccount:
        """Return a table's account, which is created on first use."""
        if name not in self.tables:
            self.tables[name] = TableAccount()
        return self.tables[name]

    def add(self, other: "Ledger") -> None:
        """Add the ledger of further rows."""
        for name, account in other.tables.items():
            self.table(name).add(account)
        for field, values in other.mappings.items():
            for written, counts in values.items():
                for read_as, rows in counts.items():
                    self.count_mapping(field, written, read_as, rows)
        self.assume(*other.assumptions)
        self.offsets |= other.offsets

    def count_mapping(self, field: str, written: str | None, read_as: str, rows: int) -> None:
        """Count rows in which a field's value, such as the visit class "IMP", was read as another."""
        counts = self.mappings.setdefault(field, {}).setdefault(written or BLANK, {})
        counts[read_as] = counts.get(read_as, 0) + rows

    def count_mappings(self, field: str, written: pl.Series, read_as: pl.Series) -> None:
        """Count each pair of a written value and how it was read. Rows that were not read as anything are skipped."""
        pairs = pl.DataFrame({"written": written, "read_as": read_as}).drop_nulls("read_as")
        for row in pairs.group_by("written", "read_as").len().iter_rows():
            self.count_mapping(field, *row)

    def visit_classes_to_map(self) -> str:
        """Return the setting to fill in for the visit classes that were not recognised, the commonest first."""
        classes = self.mappings.get(VISIT_CLASS, {})
        unknown = sorted((-counts[UNCLASSIFIED], name) for name, counts in classes.items() if UNCLASSIFIED in counts)
        keys = [json.dumps(name[:_MAX_WRITTEN_CHARACTERS], ensure_ascii=False) for _, name in unknown]
        entries = ", ".join(f'{key} = "?"' for key in keys[:_MAX_LISTED_PER_FIELD])
        return (
            'Under [data], give each as "inpatient", "emergency", "outpatient" or "ignore": '
            f"encounter_types = {{ {entries} }}"
        )

    def mapping_table(self) -> pl.DataFrame:
        """Return the commonest mappings of each field, and the total of its others."""
        rows = [
            (field, written[:_MAX_WRITTEN_CHARACTERS], read_as, count)
            for field, values in self.mappings.items()
            for written, counts in values.items()
            for read_as, count in counts.items()
        ]
        ranked = pl.DataFrame(rows, MAPPINGS, orient="row").sort("field", -pl.col("rows"), "written", "read_as")
        is_listed = pl.int_range(pl.len()).over("field") < _MAX_LISTED_PER_FIELD
        others = (
            ranked.filter(~is_listed)
            .group_by("field")
            .agg(written=pl.format("({} others)", pl.len()), read_as=pl.lit(""), rows=pl.col("rows").sum())
        )
        return pl.concat([ranked.filter(is_listed), others]).sort("field", maintain_order=True)

    def warnings(self) -> list[str]:
        """Return a sentence for each remark that comes with advice."""
        return [
            f"{name}: {account.remarks[remark]:,} {remark}. {advice}"
            for name, account in self.tables.items()
            for remark, advice in account.advice.items()
        ]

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
