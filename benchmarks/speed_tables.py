"""Window statistics, matching and the bootstrap."""

from functools import partial

import duckdb
import numpy as np
import polars as pl
from scipy.optimize import linear_sum_assignment
from scipy.special import expit

from forechart import match
from forechart.features.history import History
from forechart.features.signals import Signal
from forechart.features.tabular import TabularFeatures
from forechart.results.assess import AssessmentSettings, assess
from forechart.tasks.screening.matching import fit_weights
from forechart.timeline import TimelineWriter
from timing import compare, side_by_side, timed

_AGGREGATES = {"count": "count", "sum": "sum", "minimum": "min", "maximum": "max"}


def windows() -> None:
    """Both start from tables in memory, and end with the dense matrix that a learner needs."""
    random, codes, subjects = np.random.default_rng(0), 300, 2000

    def times(count: int) -> pl.Series:
        return pl.Series(random.integers(5 * 365 * 86_400, size=count) * 10**6).cast(pl.Datetime("us"))

    events = pl.DataFrame(
        {
            "subject": random.integers(subjects, size=10**6),
            "time": times(10**6),
            "number": random.integers(codes, size=10**6),
        }
    )
    events = events.with_columns(numeric_value=random.normal(size=10**6).astype(np.float32))
    moments = pl.DataFrame({"subject": np.arange(40_000) % subjects, "prediction_time": times(40_000)}).with_row_index(
        "moment"
    )
    reaches = ["true", *(f"time > prediction_time - INTERVAL {days} DAY" for days in (30, 365))]
    columns = ", ".join(
        f"({name}(numeric_value) FILTER ({reach}))::FLOAT" for reach in reaches for name in _AGGREGATES.values()
    )
    database = duckdb.connect()
    for name, table in {"events": events, "moments": moments}.items():
        database.from_arrow(table.to_arrow()).create(name)

    def range_join() -> np.ndarray:
        query = (
            f"SELECT moment, number, {columns} FROM moments m JOIN events e ON m.subject = e.subject AND time <= "
            "prediction_time GROUP BY ALL"
        )
        found = database.sql(query).pl()
        matrix = np.empty((moments.height, codes, 12), np.float32)
        matrix[:] = [0, np.nan, np.nan, np.nan] * 3
        matrix[found["moment"].to_numpy(), found["number"].to_numpy()] = found.drop("moment", "number").to_numpy()
        return matrix.reshape(moments.height, -1)

    writer = TimelineWriter(None)
    writer.add_events("events", events.with_columns(subject_id="subject", code="number", kind=pl.lit("lab")))
    timeline = writer.finish()
    signals = [
        Signal(key=f"{code} []", code=str(code), kind="lab", name=str(code), numeric=True, static=False)
        for code in range(codes)
    ]
    features = TabularFeatures(
        History(signals=signals, windows=["30d", "365d"], lookback="0h", statistics=tuple(_AGGREGATES)),
        [],
        None,
    )
    baseline, expected = timed(range_join, 2)
    ours, found = timed(lambda: features.rows(timeline, moments.with_columns(subject_id="subject")).dense)
    np.testing.assert_allclose(found[::7], expected[::7], atol=1e-5)
    compare("Window statistics against a DuckDB range join", baseline, ours, "8")


def _people(count: int, prefix: str, shares: list[float], random: np.random.Generator) -> pl.DataFrame:
    return pl.DataFrame(
        {
            "subject_id": [f"{prefix}{number}" for number in range(count)],
            "age": random.integers(18, 68, count),
            "race": random.choice(list("abcdef"), count, p=shares),
            "ethnicity": random.choice(list("xyz"), count, p=[0.7, 0.2, 0.1]),
        }
    )


def matching() -> None:
    """The baseline solves each age band alone, which is all that the bands allow."""
    random = np.random.default_rng(0)

    def population(cases: int) -> tuple[pl.DataFrame, pl.DataFrame]:
        return _people(cases, "k", [0.35, 0.3, 0.15, 0.1, 0.05, 0.05], random), _people(
            10 * cases, "c", [0.6, 0.12, 0.1, 0.1, 0.04, 0.04], random
        )

    cases, controls = population(4000)
    weights = fit_weights(cases, controls, ["race", "ethnicity"])

    def dense() -> float:
        total = 0.0
        for band in (cases["age"] // 5).unique():
            ours, theirs = (people.filter(pl.col("age") // 5 == band) for people in (cases, controls))
            costs = np.zeros((ours.height, theirs.height))
            for name, own in weights.items():
                first, second = (people[name].replace_strict(own).to_numpy() for people in (ours, theirs))
                costs += (ours[name].to_numpy().astype("U1")[:, None] != theirs[name].to_numpy().astype("U1")) * (
                    first[:, None] + second
                )
            costs = np.repeat(costs, 6, axis=0)
            total += costs[linear_sum_assignment(costs)].sum()
        return total

    baseline, optimum = timed(dense, 1)
    ours, pairs = timed(lambda: match(cases, controls, weights=weights))
    np.testing.assert_allclose(pairs["distance"].sum(), optimum)
    compare("Matching 4,000 cases from 40,000 against dense assignment", baseline, ours, "10")
    many = population(100_000)
    seconds, pairs = timed(lambda: match(*many), 1)
    print(f"Matching 100,000 cases from 1,000,000: {pairs.height:,} pairs in {seconds:.2g} s")

    def dated(people: pl.DataFrame) -> pl.DataFrame:
        def days(first: int, span: int) -> pl.Series:
            return pl.Series(first + random.integers(span, size=people.height)).cast(pl.Date)

        return people.with_columns(
            birth_date=days(-7000, 18_000), index_date=days(17_000, 2000), first_seen=days(15_000, 2500)
        )

    seconds, pairs = timed(lambda: match(dated(cases), dated(controls)), 1)
    print(f"Matching 4,000 cases from 40,000, each at its own index date: {pairs.height:,} pairs in {seconds:.2g} s")


def bootstrap() -> None:
    """Both start from a table of predictions, draw the same resamples, and end with the intervals of two metrics."""
    for subjects, rows in ((1200, 20_000), (30_000, 100_000)):
        random = np.random.default_rng(0)
        subject = random.integers(subjects, size=rows)
        score = random.normal(size=rows) + (subject % 7 == 0)
        predictions = pl.DataFrame({"subject_id": subject.astype(str), "outcome": subject % 7 == 0}).with_columns(
            score=score,
            probability=expit(score),
            prediction_time=pl.int_range(rows).cast(pl.Datetime),
            **dict.fromkeys(["model", "split", "cutoff", "label", "stay_id"], pl.lit("one")),
        )
        baseline, ours, expected, found = side_by_side(
            partial(_sort_once, predictions),
            partial(assess, predictions.lazy(), AssessmentSettings(headline_only=True)),
        )
        np.testing.assert_allclose(found.metrics.select("low", "high"), expected)
        compare(f"1,000 resamples of {subjects:,} patients against sort-once numpy", baseline, ours, "1")


def _sort_once(predictions: pl.DataFrame) -> np.ndarray:
    """The intervals of the AUROC and the average precision. This baseline is spared tied scores."""
    ranked = predictions.select(pl.col("subject_id").rank("dense") - 1, "outcome", "score").sort(-pl.col("score"))
    subject, positives = ranked["subject_id"].to_numpy().astype(np.intp), np.flatnonzero(ranked["outcome"])
    random, subjects, areas = np.random.default_rng(0), subject.max() + 1, []
    for _ in range(1000):
        weights = np.bincount(random.integers(subjects, size=subjects), minlength=subjects)[subject]
        flagged, found = weights.cumsum(), weights[positives]
        true_positives, at_positives = found.cumsum(), flagged[positives]
        pairs = true_positives[-1] * (flagged[-1] - true_positives[-1])
        precision = found @ (true_positives / at_positives.clip(1)) / true_positives[-1]
        areas.append([1 - found @ (at_positives - true_positives) / pairs, precision])
    return np.quantile(areas, [0.025, 0.975], axis=0).T
