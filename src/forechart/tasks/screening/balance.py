"""Build the paper's Table 1: cases beside controls, with standardised differences before and after matching."""

import math
from collections.abc import Iterator

import polars as pl

from forechart.tasks.screening.matching import DEMOGRAPHICS, UNKNOWN

GROUPS = ("cases", "candidates", "controls")


def balance(cohort: str, cases: pl.DataFrame, candidates: pl.DataFrame, controls: pl.DataFrame) -> pl.DataFrame:
    """Compare cases with controls, in one row per characteristic and value.

    Each table has `age` and the demographics. `candidates` are the controls before matching.
    """
    before_matching = pl.concat([table.select("age", *DEMOGRAPHICS) for table in (cases, candidates)])
    rows = []
    for characteristic, value, measure in _measures(before_matching):
        row: dict[str, object] = {"cohort": cohort, "characteristic": characteristic, "value": value}
        number = measure.cast(pl.Float64)
        means, variances = {}, {}
        for group, table in zip(GROUPS, (cases, candidates, controls), strict=True):
            mean, variance, total = table.select(mean=number.mean(), var=number.var(ddof=0), sum=number.sum()).row(0)
            means[group] = mean or 0.0
            variances[group] = variance or 0.0
            row[f"{group}_mean"] = mean
            row[f"{group}_count"] = None if value is None else round(total)
        # Both differences use the standard deviation from before matching, so that matching cannot improve the
        # figure just by changing the spread.
        pooled_sd = math.sqrt((variances["cases"] + variances["candidates"]) / 2)
        for stage, group in (("before", "candidates"), ("after", "controls")):
            row[f"difference_{stage}"] = (means["cases"] - means[group]) / pooled_sd if pooled_sd else 0.0
        rows.append(row)
    return pl.DataFrame(rows, infer_schema_length=None)


def _measures(people: pl.DataFrame) -> Iterator[tuple[str, str | None, pl.Expr]]:
    """Yield each row's characteristic, its value and the expression to average.

    A demographic's values come commonest first. One that has a single value is left out.
    """
    yield "subjects", "all", pl.col("age").is_not_null()
    yield "age", None, pl.col("age")
    for column in DEMOGRAPHICS:
        counts = people[column].fill_null(UNKNOWN).value_counts()
        values = counts.sort("count", column, descending=[True, False])[column]
        if len(values) > 1:
            for value in values:
                yield column, value, pl.col(column).fill_null(UNKNOWN) == value
