"""Place the rows whose times are offsets from their stay's start."""

from typing import NamedTuple

import polars as pl

from forechart.errors import InputError
from forechart.reading import Rows
from forechart.reading.times import Times
from forechart.study.table_sections import EventFiles, NoteFiles
from forechart.timeline.schema import NOMINAL_START, STAY_KEY, TIME

_STARTS = pl.Schema({"subject_id": pl.String(), "stay_id": pl.String(), "start": TIME, "start_known_at": TIME})
_MIXED_FIX = "Give the stays a `start` date, or use `offsets` and `age` in every table."


def stay_starts(rows: Rows) -> Times:
    """Read when each stay began, which is the nominal start if the table does not say."""
    if rows.has("start"):
        return rows.times("start")
    start = pl.repeat(NOMINAL_START, rows.frame.height, dtype=TIME, eager=True)
    return Times(start, start, start.is_null())


class Calendar(NamedTuple):
    """The last table that had dates, and the last that had none."""

    dated_table: str | None = None
    undated_table: str | None = None


class StayClock:
    """Remembers when each stay began, and keeps dated facts apart from those that have no calendar.

    Beside real dates, facts that count from the nominal start would be known years too early or too late.
    """

    def __init__(self, *, has_stays: bool) -> None:
        self.has_stays = has_stays
        self._starts = pl.DataFrame(schema=_STARTS)
        self.calendar = Calendar()
        self._table_of_deaths: str | None = None

    def add_births(self, table: str, subjects: pl.DataFrame) -> None:
        if subjects["birth_date"].is_not_null().any():
            self.calendar = self.calendar._replace(dated_table=table)

    def add_deaths(self, table: str, rows: Rows) -> None:
        if rows.text("death_time").is_not_null().any():
            self._table_of_deaths = table

    def add_calendar(self, table: str, found: Calendar) -> None:
        """Take over what a copy of this clock found when it placed a batch of the table in another process."""
        self.calendar = Calendar(*(new if new == table else own for own, new in zip(self.calendar, found, strict=True)))

    def fault_of_deaths(self) -> tuple[str, str] | None:
        """Return the problem and its fix, if subjects have dates of death in data that has no calendar."""
        undated_table = self.calendar.undated_table
        if not self._table_of_deaths or not undated_table:
            return None
        return (
            f"{self._table_of_deaths} has dates of death, but the offsets of {undated_table} count from no date.",
            "Give the stays a `start` date, or give `died` or `death_time` under [[data.stays]] in their place.",
        )

    def add_stays(self, rows: Rows, stays: pl.DataFrame) -> None:
        """Record the starts of a batch of stays. Raise an InputError for stays that cannot be put in order."""
        self._record_calendar(rows, is_dated=rows.has("start"))
        self._starts = pl.concat([self._starts, stays.select(list(_STARTS)).drop_nulls()])
        if not rows.has("start") and self._starts.unique(STAY_KEY)["subject_id"].is_duplicated().any():
            raise InputError(
                f"{rows.source}: some subjects have several stays, and no `start` says which came first.",
                "Map the stay's id to subject_id in every table, and the patient's id to person_id under "
                "[[data.subjects]].",
            )

    def place(self, rows: Rows, mapping: EventFiles | NoteFiles) -> Rows:
        """Return the rows with their stays' starts, if they count from those. Rows that lack the stay are dropped."""
        if not mapping.offsets:
            if rows.has("time") or rows.has("known_at"):
                self._record_calendar(rows, is_dated=True)
            return rows
        if not self.has_stays:
            self._record_calendar(rows, is_dated=False)
            rows.column("stay_id").refuse(
                rows.ids("stay_id").is_not_null() & (rows.ids("stay_id") != rows.ids("subject_id")),
                "rows count their time from a stay, but the data has no table of stays",
                "Add [[data.stays]], or map the stay's id to subject_id.",
            )
            return rows.counted_from(stay_starts(rows), mapping.offsets)
        starts = self._starts_of(rows)
        has_time = rows.text("time").is_not_null() | rows.text("known_at").is_not_null()
        is_lost = starts["start"].is_null()
        rows = rows.counted_from(Times(starts["start"], starts["start_known_at"], is_lost), mapping.offsets)
        return rows.drop(is_lost & has_time, "its time counts from a stay that is not among the stays")

    def _starts_of(self, rows: Rows) -> pl.DataFrame:
        """Return the start of each row's stay. In a table with no stay ids, that is the subject's only stay."""
        key = STAY_KEY if rows.has("stay_id") else ["subject_id"]
        ids = pl.DataFrame({name: rows.ids(name) for name in key})
        named = self._starts.join(ids, on=key, how="semi")
        starts = named.group_by(key).agg(pl.col("start", "start_known_at").max(), stays=pl.col("start").n_unique())
        found = ids.join(starts, on=key, how="left", maintain_order="left")
        rows.column("time").refuse(
            found["stays"] > 1,
            "offsets could count from more than one start",
            'Name the column that gives their stay, as in columns = { stay_id = "..." }, and list each stay once.',
        )
        return found

    def _record_calendar(self, rows: Rows, *, is_dated: bool) -> None:
        if is_dated:
            self.calendar = self.calendar._replace(dated_table=rows.table)
        else:
            self.calendar = self.calendar._replace(undated_table=rows.table)
            rows.conventions.ledger.assume(f"The data has no calendar, so every stay starts on {NOMINAL_START:%F}.")
        dated_table, undated_table = self.calendar
        if dated_table and undated_table:
            raise InputError(
                f"{dated_table} has dates, but the offsets of {undated_table} count from no date.", _MIXED_FIX
            )
