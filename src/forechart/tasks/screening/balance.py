"""The paper's Table 1: cases beside controls, with standardised differences before and after matching."""

import math
from collections.abc import Iterator

import polars as pl

from forechart.tasks.screening.matching import DEMOGRAPHICS, UNKNOWN

GROUPS = ("cases", "candidates", "controls")


def balance(cohort: str, cases: pl.DataFrame, candidates: pl.DataFrame, controls: pl.DataFrame) -> pl.DataFrame:
    """Each table has `age` and the demographics. `candidates` are the controls before matching."""
    rows = []
    for characteristic, value, measure in _measures(
        pl.concat([t.select("age", *DEMOGRAPHICS) for t in (cases, candidates)])
    ):
        row: dict[str, object] = {"cohort": cohort, "characteristic": characteristic, "value": value}
        moments = {}
        for group, table in zip(GROUPS, (cases, candidates, controls), strict=True):
            number = measure.cast(pl.Float64)
            mean, variance, total = table.select(mean=number.mean(), var=number.var(ddof=0), sum=number.sum()).row(0)
            moments[group] = mean or 0.0, variance or 0.0
            row |= {f"{group}_mean": mean, f"{group}_count": None if value is None else round(total)}
        # One yardstick for both differences, so that matching cannot improve the figure by its spread alone.
        spread = math.sqrt((moments["cases"][1] + moments["candidates"][1]) / 2)
        for when, group in (("before", "candidates"), ("after", "controls")):
            row[f"difference_{when}"] = (moments["cases"][0] - moments[group][0]) / spread if spread else 0.0
        rows.append(row)
    return pl.DataFrame(rows, infer_schema_length=None)


def _measures(people: pl.DataFrame) -> Iterator[tuple[str, str | None, pl.Expr]]:
    yield "subjects", "all", pl.col("age").is_not_null()
    yield "age", None, pl.col("age")
    for column in DEMOGRAPHICS:
        values = (
            people[column].fill_null(UNKNOWN).value_counts().sort("count", column, descending=[True, False])[column]
        )
        for value in values if len(values) > 1 else ():
            yield column, value, pl.col(column).fill_null(UNKNOWN) == value
