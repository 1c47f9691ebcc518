"""Draw the paper's pool of candidates, from which controls are then matched."""

import numpy as np
import polars as pl

from forechart.tasks.screening.control_trees import Integers
from forechart.tasks.screening.matching import ONE_YEAR, UNKNOWN, microseconds, yyyymmdd

_AGE_RANGE = 10 * ONE_YEAR
_DRAWN = np.iinfo(np.int64).max  # as a `first_seen`, it makes a control eligible for nobody
_TRIES_PER_CONTROL = 16
_COMPACTIONS = 100
_NOBODY = np.zeros(0, np.int64)


def candidate_pool(cases: pl.DataFrame, controls: pl.DataFrame, per_case: int, seed: int) -> pl.DataFrame:
    """Draw `per_case` random controls for each case, within ten years of age and of the same race where possible.

    This is the paper's first step. Each control is drawn once at most, and was seen before the case's index date.
    """
    random, race = np.random.default_rng(seed), pl.col("race").fill_null(UNKNOWN)
    controls = controls.sort("birth_date", "subject_id")
    births = controls.select(yyyymmdd("birth_date")).to_series().to_numpy()
    first_seen = controls.select(microseconds("first_seen")).to_series().to_numpy().copy()
    rows = controls.select(race, row=pl.int_range(pl.len()))
    by_race = {name: group["row"].to_numpy() for (name,), group in rows.group_by("race")}
    everyone = np.arange(controls.height)

    def draw(among: Integers, age_range: Integers, index_date: int, count: int) -> int:
        """Draw up to `count` eligible controls among these rows, and return how many there were."""
        start, stop = among.searchsorted(age_range)
        tries = _TRIES_PER_CONTROL * count
        eligible = _NOBODY
        if stop - start > tries:  # a small sample usually has enough, and saves looking at everyone
            sample = among[start + random.choice(stop - start, tries, replace=False)]
            eligible = sample[first_seen[sample] < index_date]
        if len(eligible) < count:
            eligible = among[start:stop][first_seen[among[start:stop]] < index_date]
            eligible = random.choice(eligible, min(count, len(eligible)), replace=False)
        first_seen[eligible[:count]] = _DRAWN
        return min(count, len(eligible))

    case_rows = cases.sort("subject_id").select(yyyymmdd("birth_date"), race, microseconds("index_date"))
    for some_cases in case_rows.iter_slices(1 + cases.height // _COMPACTIONS):
        for birth, name, index_date in some_cases.iter_rows():
            age_range = births.searchsorted([birth - _AGE_RANGE, birth + _AGE_RANGE + 1])
            if lacking := per_case - draw(by_race.get(name, _NOBODY), age_range, index_date, per_case):
                draw(everyone, age_range, index_date, lacking)
        by_race = {name: members[first_seen[members] != _DRAWN] for name, members in by_race.items()}
        everyone = everyone[first_seen[everyone] != _DRAWN]
    return controls.filter(first_seen == _DRAWN)
