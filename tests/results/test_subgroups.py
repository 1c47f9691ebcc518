import numpy as np
import polars as pl
import pytest

from forechart.results.subgroups import banded, reading_order, subgroups


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.linspace(15, 45, 41), ["under 22", "22 to under 30", "30 to under 38", "38 and over"]),
        ([0] * 80 + [*range(1, 21)], ["under 1", "1 and over"]),
        (range(2000, 2021), ["under 2005", "2005 to under 2010", "2010 to under 2015", "2015 and over"]),
        ([f"{n},5" for n in range(10, 31)], ["under 16", "16 to under 20", "20 to under 26", "26 and over"]),
        (["0"] * 80 + [*map(str, range(1, 21)), ">60", "inf"], ["under 1", "1 and over", ">60", "inf"]),
        ([1.0, 10.0, 2.0], ["1", "2", "10"]),
        (["2020-03-04", "2021-05-06 09:00"], ["2020", "2021"]),
        ([f"0{zip}" for zip in range(2100, 2120)], [f"0{zip}" for zip in range(2100, 2120)]),
    ],
)
def test_many_numbers_become_bands(values, expected):
    groups = banded(pl.Series(values).extend_constant(None, 1))
    assert sorted(groups.drop_nulls().unique(), key=reading_order) == expected and groups[-1] is None


def test_every_row_is_in_one_subgroup_however_many_values_there_are():
    values = pl.Series([f"ward {number}" for number in range(20) for _ in range(number + 1)] + [None])
    members = dict(subgroups(values, np.arange(len(values))))
    assert (sum(members.values()) == 1).all()
    assert (len(members), members["all others"].sum(), members["not recorded"].sum()) == (14, 36, 1)
