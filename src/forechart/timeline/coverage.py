"""Which outcomes a source records, so that one that it never records is not taken for one that never happened."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Literal

from pydantic import BaseModel

from forechart.errors import InputError, StudyError


class Coverage(BaseModel):
    """What a source records beside its events and stays."""

    # "in_hospital": only deaths during a stay. "all": deaths elsewhere too.
    deaths: Literal["none", "in_hospital", "all"] = "none"
    # How long after a subject's last stay a death is still recorded, where the source documents that.
    death_follow_up: timedelta | None = None
    unreadable_deaths: tuple[str, str] | None = None  # the problem with a column of deaths, and its fix
    icu_stays: bool = False
    subject_columns: list[str] = []  # the names of the further columns that the subjects have, read or not

    # How to supply each, in the source's own terms.
    deaths_fix: str = "Add them to the data."
    icu_stays_fix: str = "Add them to the data."

    def add(self, other: "Coverage") -> None:
        """Add what further rows of the source have shown."""
        if self.deaths != "all" and other.deaths != "none":
            self.deaths = other.deaths
        self.death_follow_up = other.death_follow_up or self.death_follow_up
        self.icu_stays |= other.icu_stays
        self.add_subject_columns(other.subject_columns)

    def add_subject_columns(self, names: Iterable[str]) -> None:
        self.subject_columns = list(dict.fromkeys([*self.subject_columns, *names]))

    def require_deaths(self) -> None:
        """Raise a StudyError if the source records no deaths, and an InputError if some could not be read."""
        if self.unreadable_deaths:
            raise InputError(*self.unreadable_deaths)
        if self.deaths == "none":
            raise StudyError("The data records no deaths.", self.deaths_fix)

    def require_icu_stays(self) -> None:
        """Raise a StudyError if the source records no ICU stays."""
        if not self.icu_stays:
            raise StudyError("The data records no ICU stays.", self.icu_stays_fix)
