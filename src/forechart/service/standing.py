"""How long a card stands. An empty answer withdraws a card, so one is sent again until feedback or the visit's end."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

import polars as pl

# A chart may not show an encounter yet, and many visits are never closed.
_LONGEST_VISIT = timedelta(hours=24)


@dataclass(frozen=True)
class Encounters:
    """What one call and its chart say of the patient's encounters, by their ids."""

    named: str | None  # by the call
    under_way: dict[str, str]  # each one's type, the latest last
    ended: frozenset[str]

    @classmethod
    def of(
        cls, stays: pl.DataFrame, live_stays: pl.DataFrame, closed: list[str], named: str | None, now: datetime
    ) -> Self:
        """Divide up a chart's `stays`.

        `live_stays` lacks those that are over although they have no end. The status of the `closed` ones says that
        they are over, although a visit with no end is read as lasting all day.
        """
        begun = pl.col("start") <= now
        under_way = live_stays.filter(begun, (pl.col("end") > now).fill_null(True)).sort("start", "stay_id")
        types = dict(under_way.remove(pl.col("stay_id").is_in(closed)).select("stay_id", "stay_type").iter_rows())
        return cls(named, types, frozenset(stays.filter(begun)["stay_id"]).union(closed).difference(types))

    @property
    def current(self) -> str | None:
        """The encounter that a new card belongs to, if there is one."""
        if self.named and self.named not in self.ended:
            return self.named
        return next(reversed(self.under_way), None)

    def keep_card(self, encounter: str | None, age: timedelta) -> bool:
        """Return whether a card that was first shown `age` ago, in this `encounter`, still stands."""
        if encounter in self.ended:
            return False
        if encounter in self.under_way:
            return self.under_way[encounter] == "inpatient" or encounter == self.named or age < _LONGEST_VISIT
        if encounter and self.named:
            return encounter == self.named
        return age < _LONGEST_VISIT
