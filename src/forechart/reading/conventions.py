"""Hold the settings for parsing a dataset's files, which the files alone cannot show."""

from dataclasses import dataclass, field
from typing import Self

from forechart.study.data import Data
from forechart.timeline import Ledger


@dataclass(frozen=True)
class Conventions:
    """A dataset's encoding and its formats of dates and numbers, with the ledger that counts what is read."""

    encoding: str = "utf-8"
    date_order: str | None = None
    decimal: str | None = None
    timezone: str | None = None
    midnight_is_a_date: bool = True
    ledger: Ledger = field(default_factory=Ledger)

    @classmethod
    def of(cls, data: Data, ledger: Ledger) -> Self:
        """Take the conventions from a study's [data] section."""
        return cls(data.encoding, data.date_order, data.decimal, data.timezone, data.midnight == "date", ledger)
