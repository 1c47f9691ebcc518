import itertools
from datetime import datetime, timedelta
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from scipy.stats import ks_2samp

from forechart import InputError, StudyError, match
from forechart.tasks.screening import transport
from forechart.tasks.screening.balance import balance
from forechart.tasks.screening.covariates import Covariates
from forechart.tasks.screening.matching import fit_weights
from forechart.tasks.screening.pool import candidate_pool

WEIGHTS = {"race": {"a": 0.3, "b": 1.1, "c": 0.05}, "ethnicity": {"x": 0.4, "y": 0.2}}
people = st.fixed_dictionaries(
    {"age": st.sampled_from([30, 34, 35]), "race": st.sampled_from("abc"), "ethnicity": st.sampled_from("xy")}
)


def table(rows, prefix):
    return pl.DataFrame(rows).with_columns(subject_id=prefix + pl.int_range(pl.len()).cast(pl.String))


def distance(case, control, weights=WEIGHTS):
    return sum(own[case[name]] + own[control[name]] for name, own in weights.items() if case[name] != control[name])


def merit(counts, total):
    """More controls first, then evener shares, then less distance."""
    return -sum(counts), sum(count**2 for count in counts), round(total, 6)


@settings(max_examples=60)
@given(st.lists(people, min_size=1, max_size=3), st.lists(people, min_size=1, max_size=6), st.integers(1, 2))
def test_matching_equals_brute_force(cases, controls, per_case):
    choices = [
        [None, *(at for at, case in enumerate(cases) if case["age"] // 5 == control["age"] // 5)]
        for control in controls
    ]
    best = min(
        merit(
            counts,
            sum(distance(cases[at], control) for at, control in zip(chosen, controls, strict=True) if at is not None),
        )
        for chosen in itertools.product(*choices)
        if max(counts := [chosen.count(at) for at in range(len(cases))]) <= per_case
    )
    pairs = match(table(cases, "k"), table(controls, "c"), controls_per_case=per_case, weights=WEIGHTS)
    assert pairs["control_id"].is_unique().all()
    total = sum(distance(cases[int(case[1:])], controls[int(control[1:])]) for case, control, _ in pairs.iter_rows())
    assert merit([pairs["case_id"].to_list().count(f"k{at}") for at in range(len(cases))], total) == best
    assert pairs["distance"].sum() == pytest.approx(total)


def dated(count, prefix, random, step=1, races="abc"):
    def days(first, span):
        return [
            datetime(first, 1, 1) + timedelta(days=int(day) // step * step) for day in random.integers(span, size=count)
        ]

    columns = {"birth_date": days(1970, 5000), "index_date": days(2018, 1000), "first_seen": days(2015, 2000)}
    return table(
        {**columns, "race": random.choice(list(races), count), "ethnicity": random.choice(list("xy"), count)},
        prefix,
    )


def age(birth, day):
    return day.year - birth.year - ((day.month, day.day) < (birth.month, birth.day))


@pytest.mark.parametrize("seed", range(60))
def test_dated_matching_reaches_the_dense_optimum(seed, monkeypatch):
    monkeypatch.setattr(transport, "_INITIAL_STEPS", 4)  # so that searches run out of room, and are tried again
    random = np.random.default_rng(seed)
    count, per_case, band = int(random.integers(1, 50)), int(random.choice([1, 3, 6])), int(random.choice([1, 5, 30]))
    candidates = 1 + int(count * per_case * random.choice([0.4, 1, 1.5, 3]))
    # A few distinct dates make groups of subjects, and equal weights make ties.
    step, races = int(random.choice([1, 900])), list("abcdefghijkl")[: random.choice([1, 3, 12])]
    weights = {"race": dict(zip(races, random.choice([0.5, *random.random(seed % 9)], len(races)), strict=True))}
    weights["ethnicity"] = WEIGHTS["ethnicity"]
    cases, controls = dated(count, "k", random, step, races), dated(candidates, "c", random, step, races)

    def cost(case, control):
        bands = {age(person["birth_date"], case["index_date"]) // band for person in (case, control)}
        is_eligible = len(bands) == 1 and control["first_seen"] < case["index_date"]
        return distance(case, control, weights) if is_eligible else np.inf

    control_rows = controls.to_dicts()
    costs = np.array([[cost(case, control) for control in control_rows] for case in cases.to_dicts()])
    empty = np.where(np.eye(count * per_case), np.tile(1e3 * np.arange(1, per_case + 1), count), np.inf)
    dense = np.hstack([np.repeat(costs, per_case, axis=0), empty])  # each further empty place costs more
    optimum = dense[linear_sum_assignment(dense)].sum()
    pairs = match(cases, controls, controls_per_case=per_case, weights=weights, band_years=band, seed=seed)
    found = sum(costs[int(case[1:]), int(control[1:])] for case, control, _ in pairs.iter_rows())
    short = [per_case - pairs["case_id"].to_list().count(case) for case in cases["subject_id"]]
    assert pairs["control_id"].is_unique().all() and min(short) >= 0
    assert found + sum(1e3 * places * (places + 1) / 2 for places in short) == pytest.approx(optimum, abs=1e-5)


def test_equally_near_controls_are_taken_at_random():
    """A leaning to one end of the band or to short records would set the controls apart from the cases."""
    random = np.random.default_rng(0)
    cases = dated(100, "k", random, races="z").with_columns(
        birth_date=datetime(1975, 6, 1), index_date=datetime(2019, 3, 1)
    )
    controls = dated(20_000, "c", random, races="ab")
    pairs = match(cases, controls, on=["race"], weights={"race": dict.fromkeys("abz", 1)})
    in_band = pl.col("birth_date").is_between(datetime(1974, 3, 2), datetime(1979, 3, 1))
    eligible = controls.filter(in_band, pl.col("first_seen") < datetime(2019, 3, 1))
    taken = controls.join(pairs, left_on="subject_id", right_on="control_id")
    for column in ("birth_date", "first_seen"):
        assert ks_2samp(taken[column].to_physical(), eligible[column].to_physical()).pvalue > 0.01
    assert 0.35 < (taken["race"] == "a").mean() < 0.65


def test_ties_fall_by_the_seed_and_not_by_the_order_of_rows():
    cases, controls = table([{"age": 30}] * 3, "k"), table([{"age": 31}] * 90, "c")
    assert match(cases, controls, seed=1).equals(match(cases.reverse(), controls.reverse(), seed=1))
    assert not match(cases, controls, seed=1).equals(match(cases, controls, seed=2))


def test_a_value_that_tells_cases_from_controls_weighs_more():
    cases = pl.DataFrame({"race": list("a" * 80 + "b" * 20), "ethnicity": list("xy" * 50)})
    weights = fit_weights(
        cases, cases.with_columns(pl.col("race").replace({"a": "b", "b": "a"})), ["race", "ethnicity"]
    )
    assert weights["race"]["a"] > 1 > 0.05 > weights["ethnicity"]["x"]


def test_the_candidate_pool_prefers_the_same_race():
    random = np.random.default_rng(1)
    cases = dated(5, "k", random).with_columns(race=pl.lit("a"))
    pool = candidate_pool(cases, dated(900, "c", random), 10, seed=0)
    assert pool["race"].to_list() == ["a"] * 50


@pytest.mark.parametrize("per_case", [2, 300, 2000])
def test_the_candidate_pool_takes_only_the_eligible_and_other_races_last(per_case):
    random = np.random.default_rng(0)
    cases = dated(2, "k", random, races="a").with_columns(
        birth_date=datetime(1970, 6, 1), index_date=datetime(2018, 1, 1)
    )
    controls = dated(3000, "c", random)
    eligible = controls.filter(
        pl.col("birth_date") <= datetime(1980, 6, 1), pl.col("first_seen") < datetime(2018, 1, 1)
    )
    pool = candidate_pool(cases, controls, per_case, seed=0)
    assert pool.height == min(2 * per_case, eligible.height) == pool.join(eligible, on="subject_id").height
    assert pool.filter(race="a").height == min(2 * per_case, eligible.filter(race="a").height)


def test_a_subject_cannot_be_both_case_and_control():
    with pytest.raises(InputError, match="listed twice"):
        match(table([{"age": 30}], "k"), table([{"age": 30}], "k"))


@pytest.mark.parametrize("column", ["plan", "key", "members"])  # the matching has columns of those names too
@pytest.mark.parametrize("weights", [{1: 1, 2.0: 5, None: 2}, {"1.0": 1, "2": 5, "unknown": 2}])
def test_a_number_is_one_value_as_an_integer_and_as_a_float(column, weights):
    cases, controls = table({"age": 30, column: [1]}, "k"), table({"age": 30, column: [1.0, 2.0, np.nan]}, "c")
    pairs = match(cases, controls, on=column, weights={column: weights})
    assert pairs.select("control_id", "distance").rows() == [("c0", 0), ("c2", 3), ("c1", 6)]


@pytest.mark.parametrize(
    ("columns", "weight", "problem"),
    [
        ({}, -1, "weights of 'sex'"),
        ({}, np.nan, "weights of 'sex'"),
        ({"age": np.nan}, 1, "a number in each row of 'age'"),
        ({"age": "30"}, 1, "a number in each row of 'age'"),
        ({"birth_date": "1990-01-01", "index_date": "2020-01-01"}, 1, "dates in 'birth_date'"),
    ],
)
def test_an_unusable_column_or_weight_is_named(columns, weight, problem):
    rows = [{"age": 30, "sex": "female"} | columns]
    with pytest.raises(InputError, match=problem):
        match(table(rows, "k"), table(rows, "c"), weights={"sex": {"female": weight}})


def covariates_of(cases, **columns):
    """Return a timeline's covariates, with the first so many subjects as its cases, and the others as candidates."""
    people = table(columns, "").with_columns(age=30, **dict.fromkeys(["race", "ethnicity", "sex"], pl.lit("same")))
    timeline = SimpleNamespace(subject_columns=lambda names: people.select("subject_id", pl.col(names).cast(pl.String)))
    groups = people.select("subject_id", "age", "race", "ethnicity", "sex")
    return Covariates.fit(timeline, [*columns, "Sex"], people["subject_id"][:cases]), groups[:cases], groups[cases:]


def test_further_columns_are_matched_at_the_dense_optimum():
    random = np.random.default_rng(0)
    plans = random.choice(["a", "b", "c", None], 90).tolist()
    incomes = [None if number % 9 == 0 else float(number) for number in random.permutation(90)]
    covariates, cases, controls = covariates_of(20, plan=plans, income=incomes)
    known = sorted(income for income in incomes[:20] if income is not None)
    edges = [known[(len(known) - 1) * fifth // 5] for fifth in range(1, 5)]

    def apart(one, other):
        sides = [[None if incomes[row] is None else incomes[row] > edge for edge in edges] for row in (one, other)]
        return (plans[one] != plans[other]) + sum(left != right for left, right in zip(*sides, strict=True))

    weights = {column: dict.fromkeys(["a", "b", "c", "unknown", "true", "false"], 0.5) for column in covariates.on}
    pairs = match(*covariates.for_matching(cases, controls), on=covariates.on, weights=weights, controls_per_case=3)
    dense = np.repeat([[apart(case, control) for control in range(20, 90)] for case in range(20)], 3, axis=0)
    found = sum(apart(int(case), int(control)) for case, control, _ in pairs.iter_rows())
    assert found == pairs["distance"].sum() == dense[linear_sum_assignment(dense)].sum() > 0


def test_the_balance_names_bands_by_rank_and_only_the_commonest_values():
    numbers = range(300)
    covariates, cases, controls = covariates_of(
        100,
        bmi=[20.5 + at % 50 for at in numbers],
        home_zip=[10000 + at % 30 for at in numbers],
        kids=[0, 1, None] * 100,
    )
    values = dict(balance("c", covariates, cases, controls, controls).group_by("characteristic").agg("value").rows())
    assert values["bmi"] == [f"band {band} of 5" for band in range(1, 6)]
    assert (len(values["home_zip"]), values["home_zip"][-1]) == (21, "all others")
    assert values["kids"] == ["0", "1", "unknown"]


@pytest.mark.parametrize("written", [lambda number: f"{number / 8}".replace(".", ","), "${:,}".format])
def test_a_quantity_is_banded_alike_however_its_numbers_are_written(written):
    numbers = [900 + 7 * (at % 40) for at in range(300)]
    plain, untidy = (covariates_of(100, income=column)[0] for column in (numbers, list(map(written, numbers))))
    assert untidy.bands and untidy.values.equals(plain.values)


def test_a_column_that_cannot_be_matched_on_is_refused():
    with pytest.raises(StudyError, match="a value of their own in 'name'"):
        covariates_of(10, name=[f"person {number}" for number in range(200)])
    with pytest.raises(StudyError, match="no subject has a value"):
        covariates_of(1, plan=[None, None])
