"""Draw the deaths, ICU transfers and insurance of the simulated inpatients, from the illnesses that they have."""

import math
import random
from collections.abc import Mapping
from datetime import datetime, timedelta

_MINUTE, _DAY = timedelta(minutes=1), timedelta(days=1)

# What each acute illness, by its ICD-9 code, adds to the log odds of dying and of needing intensive care.
_GRAVITY = {"0389": 2.2, "51881": 2.2, "5849": 1.6, "2762": 1.4, "41071": 1.4, "4280": 0.7, "2875": 0.7, "2851": 0.5}
_GRAVITY_PER_DECADE, _TYPICAL_AGE = 0.35, 56
_DEATH_IN_STAY, _DEATH_WITHIN_A_YEAR, _ICU = -4.6, -3.8, -3.2  # log odds, with no acute illness and at a typical age
_DAYS_TO_DEATH = 60  # the mean, after discharge
_DAYS_OF_FOLLOW_UP = 365
_DIRECT_ICU_FRACTION = 0.2
_DAYS_TO_ICU = (0.5, 3)  # from the onset of the most severe illness
_DAYS_IN_ICU = (1, 4)
_MEDICARE_AGE = 65
_INSURANCE_WEIGHTS = {"Private": 6, "Medicaid": 3, "Medicare": 1}

Onsets = Mapping[str, datetime]  # of a stay's acute illnesses, by their code


class Outcomes:
    """Draws outcomes from a random generator of its own, so that they change nothing else in the simulation."""

    def __init__(self, seed: int) -> None:
        self._rng = random.Random(f"outcomes {seed}")

    def insurance(self, age: int) -> str:
        if age >= _MEDICARE_AGE:
            return "Medicare"
        return self._rng.choices(list(_INSURANCE_WEIGHTS), list(_INSURANCE_WEIGHTS.values()))[0]

    def dies_in_stay(self, onsets: Onsets, age: int) -> bool:
        return self._happens(_DEATH_IN_STAY, onsets, age)

    def later_death(self, onsets: Onsets, age: int, discharged: datetime) -> datetime | None:
        """Return when a patient dies, if that is within a year of their last discharge."""
        days = 1 + self._rng.expovariate(1 / _DAYS_TO_DEATH)
        dies = self._happens(_DEATH_WITHIN_A_YEAR, onsets, age) and days < _DAYS_OF_FOLLOW_UP
        return discharged + days * _DAY if dies else None

    def icu_stay(
        self, onsets: Onsets, age: int, admitted: datetime, discharged: datetime
    ) -> tuple[datetime, datetime] | None:
        """Return the start and end of a stay's time in intensive care, if it has any."""
        if not self._happens(_ICU, onsets, age):
            return None
        most_severe = max(onsets, key=lambda code: _GRAVITY.get(code, 0), default=None)
        start = (onsets[most_severe] if most_severe else admitted) + self._rng.uniform(*_DAYS_TO_ICU) * _DAY
        if self._rng.random() < _DIRECT_ICU_FRACTION:
            start = admitted
        start = admitted + (start - admitted) // _MINUTE * _MINUTE
        end = start + self._rng.uniform(*_DAYS_IN_ICU) * _DAY // _MINUTE * _MINUTE
        return (start, min(end, discharged)) if start < discharged else None

    def _happens(self, base: float, onsets: Onsets, age: int) -> bool:
        log_odds = (
            base + sum(_GRAVITY.get(code, 0) for code in onsets) + _GRAVITY_PER_DECADE * (age - _TYPICAL_AGE) / 10
        )
        return self._rng.random() < 1 / (1 + math.exp(-log_odds))
