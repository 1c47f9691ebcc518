"""Match controls to cases in the same age band, at the least total demographic distance."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder

from forechart.errors import InputError
from forechart.tasks.screening.control_trees import Integers
from forechart.tasks.screening.transport import CaseGroups, ControlGroups, transport

Weights = Mapping[str, Mapping[Any, float]]  # by column and value

DEMOGRAPHICS = ("race", "ethnicity", "sex")
UNKNOWN = "unknown"
_COST_SCALE = 10**9  # distances become whole numbers up to this, which makes ties exact
_MIN_DISTANCE_SCALE = 1e-9  # avoids dividing by zero where all distances are zero
_MIN_WEIGHT = 0.01  # so that like is preferred to unlike even where the regression sees no difference
_WEIGHT_DECIMALS = 4
ONE_YEAR = 10_000  # in a date written as the number YYYYMMDD
_BEFORE_ANY_DATE = -(2**62)


class _Eligibility(NamedTuple):
    """Which controls a case may have: those with `low <= key <= high` and `seen < until`."""

    case_inputs: list[str]  # the columns that the cases must have
    control_inputs: list[str]
    case_columns: list[pl.Expr]  # `low`, `high` and `until`
    control_columns: list[pl.Expr]  # `key` and `seen`


def fit_weights(cases: pl.DataFrame, controls: pl.DataFrame, on: Sequence[str]) -> dict[str, dict[str, float]]:
    """Weight each demographic value by how well it tells cases from controls.

    The weight is the absolute value of its coefficient in a logistic regression.
    """
    people = pl.concat([_profiles(cases, on).with_columns(case=True), _profiles(controls, on).with_columns(case=False)])
    counts = people.group_by(pl.all()).len().sort(pl.all())
    features = [(column, value) for column in on for value in counts[column].unique().sort()]
    weights: dict[str, dict[str, float]] = {column: {} for column in on}
    has_both_classes = counts["case"].n_unique() == 2
    if features and has_both_classes:
        one_hot = OneHotEncoder().fit_transform(counts.select(on).to_numpy())  # sparse, and in the features' order
        regression = LogisticRegression(max_iter=1000).fit(one_hot, counts["case"], sample_weight=counts["len"])
        for (column, value), coefficient in zip(features, regression.coef_[0], strict=True):
            weights[column][value] = max(_MIN_WEIGHT, round(abs(float(coefficient)), _WEIGHT_DECIMALS))
    return weights


def match(
    cases: pl.DataFrame,
    controls: pl.DataFrame,
    *,
    controls_per_case: int = 6,
    on: Sequence[str] | None = None,
    weights: Weights | None = None,
    band_years: int = 5,
    seed: int = 0,
) -> pl.DataFrame:
    """Match controls to cases without replacement, within age bands and at the least total distance.

    `forechart.match` describes the parameters and the result.
    """
    if on is None:
        on = [name for name in DEMOGRAPHICS if name in cases.columns and name in controls.columns]
    on = [on] if isinstance(on, str) else list(dict.fromkeys(on))
    if "index_date" in cases.columns and "birth_date" in controls.columns:
        eligibility = _eligibility_by_birth_date(band_years, has_first_seen="first_seen" in controls.columns)
    else:
        eligibility = _eligibility_by_age(band_years)
    _check_tables(cases, controls, eligibility, on)
    if controls_per_case < 1 or band_years < 1:
        raise InputError("controls_per_case and band_years must be at least 1.")
    if cases.is_empty() or controls.is_empty():
        id_types = {"case_id": cases["subject_id"].dtype, "control_id": controls["subject_id"].dtype}
        return pl.DataFrame(schema={**id_types, "distance": pl.Float64})

    # Under names of our own, these columns cannot clash with those that the matching adds.
    names = {column: f"(on {number})" for number, column in enumerate(on)}
    if weights:
        weights = {name: _weights_by_text(weights.get(column, {}), cases[column]) for column, name in names.items()}
    cases, controls = (
        people.with_columns(_as_text(people[column]).alias(name) for column, name in names.items())
        for people in (cases, controls)
    )
    on = list(names.values())
    weights = weights or fit_weights(cases, controls, on)
    random = np.random.default_rng(seed)
    case_groups = _group_interchangeable(cases, eligibility.case_columns, on, random)
    control_groups = _group_interchangeable(controls, eligibility.control_columns, on, random)
    pairs = _match_groups(case_groups, control_groups, on, weights, controls_per_case, random)

    # Deal each group's controls to its cases in turn, nearest first, which keeps the numbers even within the group.
    pairs = pairs.sort("case_group", "distance", "control_group")
    return pl.DataFrame(
        {
            "case_id": _members_in_turn(case_groups, pairs["case_group"]),
            "control_id": _members_in_turn(control_groups, pairs["control_group"]),
            "distance": pairs["distance"],
        }
    ).sort("case_id", "distance", "control_id")


def _eligibility_by_age(band_years: int) -> _Eligibility:
    """Allow a case the controls in the same age band. The dates are constants that allow every pair."""
    band = (pl.col("age") // band_years).cast(pl.Int64)
    return _Eligibility(
        case_inputs=["age"],
        control_inputs=["age"],
        case_columns=[band.alias("low"), band.alias("high"), pl.lit(1).alias("until")],
        control_columns=[band.alias("key"), pl.lit(0).alias("seen")],
    )


def _eligibility_by_birth_date(band_years: int, *, has_first_seen: bool) -> _Eligibility:
    """Allow a case the controls who were in the same age band on its index date, and had been seen by then.

    With dates written as YYYYMMDD, a band of ages on a given day is a range of birth dates.
    """
    band_width = band_years * ONE_YEAR
    band = (yyyymmdd("index_date") - yyyymmdd("birth_date")) // band_width
    latest_birth = yyyymmdd("index_date") - band * band_width
    earliest_birth = latest_birth - band_width + 1
    first_seen = microseconds("first_seen") if has_first_seen else pl.lit(_BEFORE_ANY_DATE)
    return _Eligibility(
        case_inputs=["birth_date", "index_date"],
        control_inputs=["birth_date", "first_seen"] if has_first_seen else ["birth_date"],
        case_columns=[
            earliest_birth.alias("low"),
            latest_birth.alias("high"),
            microseconds("index_date").alias("until"),
        ],
        control_columns=[yyyymmdd("birth_date").alias("key"), first_seen.alias("seen")],
    )


def yyyymmdd(column: str) -> pl.Expr:
    date = pl.col(column).dt
    return date.year().cast(pl.Int64) * ONE_YEAR + date.month().cast(pl.Int64) * 100 + date.day()


def microseconds(column: str) -> pl.Expr:
    return pl.col(column).cast(pl.Datetime("us")).to_physical()


def _check_tables(cases: pl.DataFrame, controls: pl.DataFrame, eligibility: _Eligibility, on: list[str]) -> None:
    """Raise an InputError for an unusable column or a repeated subject. Only the columns `on` may have nulls."""
    tables = (("cases", cases, eligibility.case_inputs), ("controls", controls, eligibility.control_inputs))
    for name, table, inputs in tables:
        for column in ("subject_id", *inputs, *on):
            if column not in table.columns or (column not in on and table[column].has_nulls()):
                raise InputError(f"The {name} need a filled column '{column}'.", "See help(forechart.match).")
        for values in table.select(inputs) if table.height else ():
            if values.name == "age" and not (values.dtype.is_numeric() and values.cast(pl.Float64).is_finite().all()):
                raise InputError(f"The {name} need a number in each row of 'age'.", "Convert it, and fill its gaps.")
            if values.name != "age" and values.dtype not in (pl.Date, pl.Datetime):
                raise InputError(f"The {name} need dates in '{values.name}'.", "Convert it to a type for dates.")
    subject_ids = pl.concat([cases["subject_id"].cast(pl.String), controls["subject_id"].cast(pl.String)])
    if subject_ids.is_duplicated().any():
        raise InputError("A subject is listed twice among the cases and controls.", "Keep one row a subject.")


def _as_text(values: pl.Series) -> pl.Series:
    """Write a column's values as text, with 1.0 as 1. pandas turns whole numbers into floats if one is missing."""
    if values.dtype.is_float():
        values = values.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return values.cast(pl.String).fill_null(UNKNOWN)


def _weights_by_text(weights: Mapping[Any, float], column: pl.Series) -> dict[str, float]:
    """Return a column's weights by the text of each value. Raise an InputError for one that gives no distance."""
    if not all(0 <= weight < math.inf for weight in weights.values()):
        raise InputError(f"The weights of '{column.name}' must be finite, and at least 0.")
    texts = (value if isinstance(value, str) else _as_text(pl.Series([value])).item() for value in weights)
    if column.dtype.is_numeric():
        texts = (text.removesuffix(".0") for text in texts)
    return dict(zip(texts, weights.values(), strict=True))


def _profiles(people: pl.DataFrame, on: Sequence[str]) -> pl.DataFrame:
    """Return each row's profile, which is its values in the columns `on`.

    A constant column keeps the rows in the frame even if `on` is empty.
    """
    return people.select(pl.repeat(0, pl.len()).alias("(all)"), *(_as_text(people[column]) for column in on))


def _group_interchangeable(
    people: pl.DataFrame, eligibility_columns: list[pl.Expr], on: list[str], random: np.random.Generator
) -> pl.DataFrame:
    """Group the subjects that the matching cannot tell apart, with each group's `members` in a seeded random order."""
    subjects = people.select(*eligibility_columns, pl.col(on), members="subject_id").sort("members")
    keys = subjects.drop("members").columns
    shuffled = subjects[random.permutation(subjects.height)]
    return shuffled.group_by(keys).agg("members").sort(keys)


def _group_sizes(groups: pl.DataFrame) -> Integers:
    return groups["members"].list.len().to_numpy().astype(np.int64)


def _match_groups(
    case_groups: pl.DataFrame,
    control_groups: pl.DataFrame,
    on: list[str],
    weights: Weights,
    controls_per_case: int,
    random: np.random.Generator,
) -> pl.DataFrame:
    """Solve the matching between groups. Return `case_group`, `control_group` and `distance` per matched pair."""
    case_profiles, profile_of_case_group = _distinct_profiles(case_groups, on)
    control_profiles, profile_of_control_group = _distinct_profiles(control_groups, on)
    distances = _profile_distances(case_profiles, control_profiles, on, weights)
    costs = np.rint(distances / max(distances.max(), _MIN_DISTANCE_SCALE) * _COST_SCALE).astype(np.int64)

    case_group, control_group = transport(
        CaseGroups(_group_sizes(case_groups), profile_of_case_group, *_integers(case_groups, "low", "high", "until")),
        ControlGroups(
            _group_sizes(control_groups), profile_of_control_group, *_integers(control_groups, "key", "seen")
        ),
        costs,
        controls_per_case,
        random,
    )
    distance = distances[profile_of_case_group[case_group], profile_of_control_group[control_group]]
    return pl.DataFrame({"case_group": case_group, "control_group": control_group, "distance": distance})


def _integers(groups: pl.DataFrame, *columns: str) -> list[Integers]:
    return [groups[column].to_numpy().astype(np.int64) for column in columns]


def _distinct_profiles(groups: pl.DataFrame, on: list[str]) -> tuple[pl.DataFrame, Integers]:
    """Return the distinct profiles in sorted order, and each group's row number among them."""
    profiles = _profiles(groups, on)
    numbers = profiles.select(pl.struct(pl.all()).rank("dense") - 1).to_series().to_numpy().astype(np.int64)
    return profiles.unique().sort(pl.all()), numbers


def _profile_distances(
    case_profiles: pl.DataFrame, control_profiles: pl.DataFrame, on: list[str], weights: Weights
) -> NDArray[np.float64]:
    """Compute the distance between each case profile and each control profile.

    Each column in which the two differ adds the weights of both values.
    """
    distances = np.zeros((case_profiles.height, control_profiles.height))
    for column in on:
        weight_by_value = weights.get(column, {})
        values, numbers = np.unique(pl.concat([case_profiles[column], control_profiles[column]]), return_inverse=True)
        value_weights = np.array([weight_by_value.get(value, _MIN_WEIGHT) for value in values])
        of_cases, of_controls = numbers[: case_profiles.height, None], numbers[case_profiles.height :]
        distances += (of_cases != of_controls) * (value_weights[of_cases] + value_weights[of_controls])
    return distances


def _members_in_turn(groups: pl.DataFrame, group_numbers: pl.Series) -> pl.Series:
    """For each group number, return the next of that group's members, starting over after the last."""
    sizes = _group_sizes(groups)
    starts = np.cumsum(sizes) - sizes
    group = group_numbers.to_numpy()
    turn = group_numbers.to_frame("group").select(pl.int_range(pl.len()).over("group")).to_series().to_numpy()
    return groups["members"].explode().gather(starts[group] + turn % sizes[group])
