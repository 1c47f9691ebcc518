"""Matching controls to cases: in the same age band, at the least total demographic distance."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression

from forechart.errors import InputError
from forechart.tasks.screening.transport import Groups, Integers, transport

Weights = Mapping[str, Mapping[str, float]]  # by column and value

DEMOGRAPHICS = ("race", "ethnicity", "sex")
UNKNOWN = "unknown"
_POOL_YEARS = 10
_DISTANCE_STEPS = 10**9  # whole numbers make ties exact
_LEAST_WEIGHT = 0.01  # so that like is preferred to unlike even where the regression sees no difference


def fit_weights(cases: pl.DataFrame, controls: pl.DataFrame, on: Sequence[str]) -> dict[str, dict[str, float]]:
    """How far each demographic value tells cases from controls: its logistic coefficient's size."""
    people = pl.concat([_profiles(cases, on).with_columns(case=True), _profiles(controls, on).with_columns(case=False)])
    counts = people.group_by(pl.all()).len().sort(pl.all())
    values = [(column, value) for column in on for value in counts[column].unique().sort()]
    weights: dict[str, dict[str, float]] = {column: {} for column in on}
    if values and counts["case"].n_unique() == 2:
        indicators = np.stack([(counts[column] == value).to_numpy() for column, value in values], axis=1)
        fitted = LogisticRegression(max_iter=1000).fit(indicators, counts["case"], sample_weight=counts["len"])
        for (column, value), coefficient in zip(values, fitted.coef_[0], strict=True):
            weights[column][value] = max(_LEAST_WEIGHT, round(abs(float(coefficient)), 4))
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
    """Match controls to cases without replacement, and return `case_id, control_id, distance`.

    Both tables need `subject_id`, and either `age` or `birth_date`. With birth dates, cases need an
    `index_date` at which both ages are taken, and a control with a `first_seen` must have been seen before it.
    The distance adds up the weights of the values in which two subjects differ in the columns `on`.
    """
    on = (
        [name for name in DEMOGRAPHICS if name in cases.columns and name in controls.columns]
        if on is None
        else list(on)
    )
    dated = "index_date" in cases.columns and "birth_date" in controls.columns
    case_keys = ["birth_date", "index_date"] if dated else ["age"]
    control_keys = ["birth_date", *(["first_seen"] if "first_seen" in controls.columns else [])] if dated else ["age"]
    _check(cases, controls, case_keys, control_keys, on)
    if controls_per_case < 1 or band_years < 1:
        raise InputError("controls_per_case and band_years must be at least 1.")
    if cases.is_empty() or controls.is_empty():
        return pl.DataFrame(
            schema={
                "case_id": cases["subject_id"].dtype,
                "control_id": controls["subject_id"].dtype,
                "distance": pl.Float64,
            }
        )
    weights = weights or fit_weights(cases, controls, on)
    random = np.random.default_rng(seed)

    # In a date's digits, a year is 10,000, so a band of ages on a day is a range of birth dates.
    if dated:
        band = (_digits("index_date") - _digits("birth_date")) // (10_000 * band_years)
        latest = _digits("index_date") - band * 10_000 * band_years
        case_rule = [
            (latest - 10_000 * band_years + 1).alias("low"),
            latest.alias("high"),
            _instant("index_date").alias("until"),
        ]
        control_rule = [
            _digits("birth_date").alias("key"),
            (_instant("first_seen") if "first_seen" in control_keys else pl.lit(-(2**62))).alias("seen"),
        ]
    else:
        band = (pl.col("age") // band_years).cast(pl.Int64)
        case_rule = [band.alias("low"), band.alias("high"), pl.lit(1).alias("until")]
        control_rule = [band.alias("key"), pl.lit(0).alias("seen")]
    case_groups, control_groups = (
        _grouped(cases, case_rule, on, random),
        _grouped(controls, control_rule, on, random),
    )
    ours, theirs, distances = _distances(case_groups, control_groups, on, weights)
    sizes = [groups["members"].list.len().to_numpy().astype(np.int64) for groups in (case_groups, control_groups)]
    keys = control_groups["key"].to_numpy()
    shipped = transport(
        Groups(sizes[0], ours, case_groups["until"].to_numpy().astype(np.int64)),
        Groups(sizes[1], theirs, control_groups["seen"].to_numpy().astype(np.int64)),
        np.stack(
            [np.searchsorted(keys, case_groups["low"]), np.searchsorted(keys, case_groups["high"], "right")], axis=1
        ),
        np.rint(distances / max(distances.max(), 1e-9) * _DISTANCE_STEPS).astype(np.int64),
        controls_per_case,
        random.random(cases.height * controls_per_case),
    )

    # Deal each group's controls to its cases in turn, which keeps the shares even within the group.
    case_group, control_group = np.repeat(shipped[:, :2], shipped[:, 2], axis=0).T
    pairs = pl.DataFrame(
        {
            "case_group": case_group,
            "control_group": control_group,
            "distance": distances[ours[case_group], theirs[control_group]],
        }
    )
    pairs = pairs.sort("case_group", "distance", "control_group")
    return pl.DataFrame(
        {
            "case_id": _dealt(case_groups, pairs["case_group"]),
            "control_id": _dealt(control_groups, pairs["control_group"]),
            "distance": pairs["distance"],
        }
    ).sort("case_id", "distance", "control_id")


def _dealt(groups: pl.DataFrame, numbers: pl.Series) -> pl.Series:
    """For each group number, the next of that group's members, starting over after the last."""
    sizes = groups["members"].list.len().to_numpy().astype(np.int64)
    turn = numbers.to_frame("group").select(pl.int_range(pl.len()).over("group")).to_series().to_numpy()
    own = numbers.to_numpy()
    return groups["members"].explode().gather((np.cumsum(sizes) - sizes)[own] + turn % sizes[own])


def candidate_pool(cases: pl.DataFrame, controls: pl.DataFrame, per_case: int, seed: int) -> pl.DataFrame:
    """The paper's first step: for each case, a random few controls of the same race within ten years of age."""
    random = np.random.default_rng(seed)
    controls = controls.sort("birth_date", "subject_id")
    births, seen = (
        controls.select(_digits("birth_date")).to_series().to_numpy(),
        controls["first_seen"].to_physical().to_numpy(),
    )
    races = controls["race"].fill_null(UNKNOWN).to_numpy()
    free = np.ones(controls.height, bool)
    for birth, race, index in (
        cases.sort("subject_id")
        .select(_digits("birth_date"), pl.col("race").fill_null(UNKNOWN), _instant("index_date"))
        .iter_rows()
    ):
        near = np.arange(*np.searchsorted(births, [birth - _POOL_YEARS * 10_000, birth + _POOL_YEARS * 10_000 + 1]))
        near = random.permutation(near[free[near] & (seen[near] < index)])
        free[near[np.argsort(races[near] != race, kind="stable")[:per_case]]] = False
    return controls.filter(~free)


def _check(
    cases: pl.DataFrame, controls: pl.DataFrame, case_keys: list[str], control_keys: list[str], on: list[str]
) -> None:
    for name, table, keys in (("cases", cases, case_keys), ("controls", controls, control_keys)):
        for column in ("subject_id", *keys, *on):
            if column not in table.columns or (column not in on and table[column].has_nulls()):
                raise InputError(f"The {name} need a filled column '{column}'.", "See help(forechart.match).")
    if pl.concat([cases["subject_id"].cast(pl.String), controls["subject_id"].cast(pl.String)]).is_duplicated().any():
        raise InputError("A subject is listed twice among the cases and controls.", "Keep one row a subject.")


def _digits(column: str) -> pl.Expr:
    day = pl.col(column).dt
    return day.year().cast(pl.Int64) * 10_000 + day.month().cast(pl.Int64) * 100 + day.day()


def _instant(column: str) -> pl.Expr:
    return pl.col(column).cast(pl.Datetime("us")).to_physical()


def _profiles(people: pl.DataFrame, on: Sequence[str]) -> pl.DataFrame:
    return people.select(pl.repeat(0, pl.len()).alias("(all)"), pl.col(list(on)).cast(pl.String).fill_null(UNKNOWN))


def _grouped(people: pl.DataFrame, rule: list[pl.Expr], on: list[str], random: np.random.Generator) -> pl.DataFrame:
    """Subjects that the matching cannot tell apart, each group's members in a seeded order."""
    keyed = people.select(*rule, pl.col(on).cast(pl.String).fill_null(UNKNOWN), members="subject_id").sort("members")
    keys = keyed.columns[:-1]
    return keyed[random.permutation(keyed.height)].group_by(keys).agg("members").sort(keys)


def _distances(
    cases: pl.DataFrame, controls: pl.DataFrame, on: list[str], weights: Weights
) -> tuple[Integers, Integers, NDArray[np.float64]]:
    """Each group's profile, and the distances between the two sides' profiles."""
    numbers: list[NDArray[np.int64]] = []
    profiles = []
    for groups in (cases, controls):
        own = _profiles(groups, on)
        numbers.append(own.select(pl.struct(pl.all()).rank("dense") - 1).to_series().to_numpy().astype(np.int64))
        profiles.append(own.unique().sort(pl.all()))
    table = np.zeros((profiles[0].height, profiles[1].height))
    for column in on:
        ours, theirs = (np.array(profile[column].to_list(), object) for profile in profiles)
        known = weights.get(column, {})
        first, second = (np.array([known.get(value, _LEAST_WEIGHT) for value in values]) for values in (ours, theirs))
        table += (ours[:, None] != theirs) * (first[:, None] + second)
    return numbers[0], numbers[1], table
