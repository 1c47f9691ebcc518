"""Matching as `run` and `forechart.match` both do it: each case at its own index date."""

import time
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from forechart import match
from forechart.tasks.screening.matching import Weights, fit_weights, yyyymmdd
from forechart.tasks.screening.pool import candidate_pool
from timing import compare, side_by_side


class Shape(NamedTuple):
    candidates_per_case: int = 10
    controls_per_case: int = 6
    band_years: int = 5
    further_columns: tuple[int, ...] = ()  # the number of values of each
    younger_cases: bool = False
    pool: bool = False


_SHAPES = {
    "six controls each from ten times as many, in 18 strata": Shape(),
    "through the paper's pool, from twenty times as many": Shape(candidates_per_case=20, pool=True),
    "one control each from twice as many": Shape(candidates_per_case=2, controls_per_case=1),
    "half as many candidates as are needed": Shape(candidates_per_case=3),
    "bands of one year": Shape(band_years=1),
    "bands of thirty years": Shape(band_years=30),
    "younger cases, in 36 strata": Shape(candidates_per_case=20, further_columns=(2,), younger_cases=True),
}


def _population(count: int, shape: Shape) -> tuple[pl.DataFrame, pl.DataFrame, list[str]]:
    """Return cases and candidates, which differ in most columns, and the columns to match on."""
    random = np.random.default_rng(1)

    def people(size: int, are_cases: bool) -> pl.DataFrame:
        def dates(first_day: int, days: np.ndarray) -> pl.Series:
            return pl.Series(first_day + days.astype(int)).cast(pl.Date)

        races = [0.35, 0.3, 0.15, 0.1, 0.05, 0.05] if are_cases else [0.6, 0.12, 0.1, 0.1, 0.04, 0.04]
        births = random.beta(3, 1.6, size) if are_cases and shape.younger_cases else random.random(size)
        columns = {
            "subject_id": ("k" if are_cases else "c") + pl.int_range(size, eager=True).cast(pl.String),
            "birth_date": dates(-7000, 18_000 * births),
            "index_date": dates(17_000, 2000 * random.random(size)),
            "first_seen": dates(15_000, 3500 * random.random(size)),
            "race": random.choice(list("abcdef"), size, p=races),
            "ethnicity": random.choice(list("xyz"), size, p=[0.7, 0.2, 0.1]),
        }
        for number, values in enumerate(shape.further_columns):
            columns[f"column {number}"] = (values * random.random(size) ** (1.5 if are_cases else 1)).astype(int)
        return pl.DataFrame(columns)

    cases = people(count, True)
    return cases, people(count * shape.candidates_per_case, False), cases.columns[4:]


def _sparse_optimum(cases: pl.DataFrame, controls: pl.DataFrame, weights: Weights) -> float:
    """scipy's assignment of the eligible pairs, which beats its dense one. Dated bands overlap, so all go together."""
    birth, index_date = cases.select(yyyymmdd("birth_date"), yyyymmdd("index_date")).to_numpy().T[:, :, None]
    births = controls.select(yyyymmdd("birth_date")).to_series().to_numpy()
    youngest = index_date - (index_date - birth) // 50_000 * 50_000
    is_seen = controls["first_seen"].to_numpy() < cases["index_date"].to_numpy()[:, None]
    case, control = np.nonzero((births <= youngest) & (births > youngest - 50_000) & is_seen)
    costs = np.ones(len(case))  # a zero would be no edge
    for name, by_value in weights.items():
        numbers = [people[name].cast(pl.Enum(list(by_value))).to_physical().to_numpy() for people in (cases, controls)]
        own = np.rint(np.array(list(by_value.values())) * 10_000)
        costs += ((own[:, None] + own) * (1 - np.eye(len(own))))[numbers[0][case], numbers[1][control]]
    slots = sparse.csr_array((costs, (case, control)), is_seen.shape)[np.repeat(np.arange(cases.height), 6)]
    return (slots[min_weight_full_bipartite_matching(slots)] - 1).sum() / 10_000


def _time(count: int, name: str, shape: Shape, target: str) -> None:
    cases, controls, on = _population(count, shape)
    started = time.process_time()
    weights = fit_weights(cases, controls, on)
    if shape.pool:
        controls = candidate_pool(cases, controls, 10, seed=0)
    pairs = match(
        cases, controls, on=on, weights=weights, controls_per_case=shape.controls_per_case, band_years=shape.band_years
    )
    seconds = time.process_time() - started
    print(
        f"{count:,} cases, {name}: {pairs.height:,} pairs in {seconds:.1f} CPU-seconds (target: {target})", flush=True
    )


def matching() -> None:
    cases, controls, on = _population(2000, Shape())
    weights = fit_weights(cases, controls, on)
    baseline, ours, optimum, pairs = side_by_side(
        lambda: _sparse_optimum(cases, controls, weights), lambda: match(cases, controls, weights=weights), runs=2
    )
    np.testing.assert_allclose(pairs["distance"].sum(), optimum)
    compare("Matching 2,000 cases from 20,000 against scipy's sparse assignment", baseline, ours, "10")
    for name, shape in _SHAPES.items():
        _time(40_000, name, shape, "20")
    _time(10_000, "in 1,800 strata", Shape(further_columns=(2, 5, 10)), "none")
