"""Window statistics and the bootstrap."""

from functools import partial

import duckdb
import numpy as np
import polars as pl
from scipy.special import expit

from forechart.features.history import History
from forechart.features.signals import Signal
from forechart.features.tabular import TabularFeatures
from forechart.results.assess import AssessmentSettings, assess
from forechart.timeline import TimelineWriter
from timing import compare, side_by_side

_STATISTICS = ("count", "sum", "minimum", "maximum")
# Running totals hold until the code's next event, so the whole history needs no grouping of ten million pairs.
_WHOLE_HISTORY = """
FROM moments JOIN (
    SELECT subject, number, time, lead(time, 1, 'infinity') OVER code AS until, count(*) OVER code AS n,
        sum(numeric_value) OVER code AS total, min(numeric_value) OVER code AS low, max(numeric_value) OVER code AS high
    FROM events WINDOW code AS (PARTITION BY subject, number ORDER BY time ROWS UNBOUNDED PRECEDING)
) USING (subject) WHERE time <= prediction_time AND prediction_time < until
"""
_WINDOW = """
SELECT moment, number, count(*) AS n, sum(numeric_value) AS total, min(numeric_value) AS low, max(numeric_value) AS high
FROM moments JOIN events USING (subject)
WHERE time <= prediction_time AND time > prediction_time - INTERVAL {days} DAY GROUP BY ALL
"""


def windows() -> None:
    """Both start from unsorted tables in memory, and end with the dense matrix that a learner needs."""
    random, codes, subjects = np.random.default_rng(0), 300, 2000

    def times(count: int) -> pl.Series:
        return pl.Series((1_500_000_000 + random.integers(5 * 365 * 86_400, size=count)) * 10**6).cast(
            pl.Datetime("us")
        )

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
    database = duckdb.connect(config={"threads": pl.thread_pool_size()})
    database.execute("SET enable_progress_bar = false")
    for name, table in {"events": events, "moments": moments}.items():
        database.from_arrow(table.to_arrow()).create(name)

    def by_duckdb() -> np.ndarray:
        matrix = np.empty((moments.height * codes, 3, 4), np.float32)
        matrix.reshape(moments.height, -1)[:] = np.tile(np.float32([0, np.nan, np.nan, np.nan]), 3 * codes)
        for window, query in enumerate([_WHOLE_HISTORY, _WINDOW.format(days=30), _WINDOW.format(days=365)]):
            found = database.sql(f"SELECT moment * {codes} + number AS cell, n, total, low, high FROM ({query})").pl()
            matrix[found["cell"].to_numpy(), window] = found.drop("cell").cast(pl.Float32).to_numpy(order="c")
        return matrix.reshape(moments.height, -1)

    signals = [
        Signal(key=f"{code} []", code=str(code), kind="lab", name=str(code), numeric=True, static=False)
        for code in range(codes)
    ]
    features = TabularFeatures(
        History(signals=signals, windows=["30d", "365d"], lookback="0h", statistics=_STATISTICS),
        [],
        None,
    )

    def by_forechart() -> np.ndarray:
        writer = TimelineWriter(None)
        writer.add_events("events", events.with_columns(subject_id="subject", code="number", kind=pl.lit("lab")))
        return features.rows(writer.finish(), moments.with_columns(subject_id="subject")).dense

    baseline, ours, expected, found = side_by_side(by_duckdb, by_forechart)
    np.testing.assert_allclose(found[::37], expected[::37], atol=1e-5)
    compare("Window statistics against DuckDB", baseline, ours, "8")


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
