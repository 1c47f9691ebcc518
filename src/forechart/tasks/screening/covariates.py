"""The columns that cases and controls are matched on, as categories that the matching can compare."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from forechart.errors import StudyError
from forechart.tasks.screening.matching import DEMOGRAPHICS, UNKNOWN
from forechart.timeline import Timeline
from forechart.timeline.attributes import STANDARD_COLUMNS, as_numbers, attribute_name

_BANDS = 5
_MAX_DISTINCT_NUMBERS = 10  # a column with more is a quantity, and not a code for a category
_MIN_NUMERIC_FRACTION = 0.9  # the rest, such as "n/a", count as unknown
_MAX_VALUES_PER_SUBJECT = 0.5
_MIN_SUBJECTS_TO_JUDGE = 100
_IS_CODE = re.compile(r"zip|post(al)?code|fips|tract$")
_LEADING_ZERO = r"^0\d"
_UNLIKE_ANY_CASE = "(unlike any case)"


@dataclass(frozen=True)
class Covariates:
    """Each subject's race, ethnicity and sex, and their values in the columns of `match_on`."""

    values: pl.DataFrame  # `subject_id`, then the columns under their positions, as a name could clash with any other
    names: tuple[str, ...]
    bands: dict[str, int]  # the number of bands of each numeric column, by its position

    @classmethod
    def fit(cls, timeline: Timeline, match_on: Sequence[str], cases: pl.Series) -> Self:
        """Read the columns, and cut each numeric one at the quintiles of these cases."""
        by_key: dict[str, str] = {}
        for name in (*DEMOGRAPHICS, *match_on):
            by_key.setdefault(attribute_name(name), name)
        names = tuple(by_key.values())
        table = timeline.subject_columns(names)
        is_case = table["subject_id"].is_in(cases.implode())
        columns, bands = {"subject_id": table["subject_id"]}, {}
        for position, name in enumerate(names):
            values = table[name]
            if (numbers := _as_quantity(values)) is not None:
                values, bands[str(position)] = _banded(numbers, numbers.filter(is_case))
            elif name not in DEMOGRAPHICS:
                _require_categories(values)
            columns[str(position)] = values
        return cls(pl.DataFrame(columns), names, bands)

    def for_matching(self, cases: pl.DataFrame, controls: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Add the columns `on` to both tables. Further values that no case has become one, which keeps profiles few.

        A numeric column becomes one column for each edge between bands, so that a nearer band is a nearer match.
        """
        of_cases = self.values.join(cases, on="subject_id", how="semi")
        columns = []
        for position in self._further:
            value = pl.col(position)
            if position in self.bands:
                columns += [(value > edge).alias(f"{position} > {edge}") for edge in range(1, self.bands[position])]
            else:
                is_shared = value.is_in(of_cases[position].drop_nulls().unique().implode()).fill_null(True)
                columns.append(pl.when(is_shared).then(value).otherwise(pl.lit(_UNLIKE_ANY_CASE)))
        added = self.values.select("subject_id", *columns)
        cases, controls = (group.join(added, on="subject_id", maintain_order="left") for group in (cases, controls))
        return cases, controls

    @property
    def on(self) -> list[str]:
        """The columns to match on, once `for_matching` has added its own."""
        further = [position for position in self._further if position not in self.bands]
        edges = [f"{position} > {edge}" for position, count in self.bands.items() for edge in range(1, count)]
        return [*DEMOGRAPHICS, *further, *edges]

    def for_balance(self, people: pl.DataFrame) -> dict[str, pl.Series]:
        """Return these people's values by the columns' names. A band is named by its rank, as an edge is someone's."""
        own = people.select("subject_id").join(self.values, on="subject_id", maintain_order="left")
        columns = {}
        for position, name in enumerate(self.names):
            values = own[str(position)].cast(pl.String)
            if count := self.bands.get(str(position)):
                values = "band " + values + f" of {count}"
            columns[name] = values.fill_null(UNKNOWN)
        return columns

    @property
    def _further(self) -> list[str]:
        return [str(position) for position in range(len(DEMOGRAPHICS), len(self.names))]


def _as_quantity(values: pl.Series) -> pl.Series | None:
    """Return a column as numbers, if it holds a quantity and not categories or codes."""
    key = attribute_name(values.name)
    if key in STANDARD_COLUMNS or _IS_CODE.search(key) or values.str.contains(_LEADING_ZERO).any():
        return None
    numbers = as_numbers(values)
    is_numeric = numbers.count() >= _MIN_NUMERIC_FRACTION * values.count()
    return numbers if is_numeric and numbers.drop_nulls().n_unique() > _MAX_DISTINCT_NUMBERS else None


def _banded(numbers: pl.Series, of_cases: pl.Series) -> tuple[pl.Series, int]:
    """Return each number's band, counted from 1, and the number of bands. Tied quintiles make fewer."""
    known = (of_cases if of_cases.count() else numbers).drop_nulls().to_numpy()
    edges = np.unique(np.quantile(known, np.arange(1, _BANDS) / _BANDS, method="lower"))
    bands = pl.Series(np.searchsorted(edges, numbers.to_numpy()) + 1)
    return bands.set(numbers.is_null(), None), len(edges) + 1


def _require_categories(values: pl.Series) -> None:
    known = values.drop_nulls()
    if known.is_empty():
        raise StudyError(f"match_on: no subject has a value in '{values.name}'.", "Fill it in, or remove it.")
    if len(known) >= _MIN_SUBJECTS_TO_JUDGE and known.n_unique() > _MAX_VALUES_PER_SUBJECT * len(known):
        raise StudyError(
            f"match_on: most subjects have a value of their own in '{values.name}', so they cannot be matched on it.",
            "Group its values, or write them as plain numbers. Age is always matched.",
        )
