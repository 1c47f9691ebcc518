"""Build the paper's Table 1: cases beside controls, with standardised differences before and after matching."""

import math
from collections.abc import Iterator, Sequence

import polars as pl

from forechart.tasks.screening.covariates import Covariates
from forechart.tasks.screening.matching import DEMOGRAPHICS

GROUPS = ("cases", "candidates", "controls")
_MAX_VALUES = 20  # per column of `match_on`
_OTHER_VALUES = "all others"
_OWN_ROWS = ("subjects", "age")


def balance(
    cohort: str, covariates: Covariates, cases: pl.DataFrame, candidates: pl.DataFrame, controls: pl.DataFrame
) -> pl.DataFrame:
    """Compare cases with controls, in one row per characteristic and value.

    Each table has `subject_id` and `age`. `candidates` are the controls before matching.
    """
    rows = []
    for characteristic, value, measures in _measures(covariates, (cases, candidates, controls)):
        row: dict[str, object] = {"cohort": cohort, "characteristic": characteristic, "value": value}
        means, variances = {}, {}
        for group, measure in zip(GROUPS, measures, strict=True):
            number = pl.first().cast(pl.Float64)
            summary = measure.to_frame().select(mean=number.mean(), var=number.var(ddof=0), sum=number.sum())
            mean, variance, total = summary.row(0)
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


def _measures(
    covariates: Covariates, groups: Sequence[pl.DataFrame]
) -> Iterator[tuple[str, str | None, list[pl.Series]]]:
    """Yield each row's characteristic, its value and each group's numbers to average.

    A column's values come commonest first, and its bands in order. One that has a single value is left out.
    """
    yield "subjects", "all", [group["age"].is_not_null() for group in groups]
    yield "age", None, [group["age"] for group in groups]
    by_group = [covariates.for_balance(group) for group in groups]
    for position, name in enumerate(covariates.names):
        columns = [own[name].rename("value") for own in by_group]
        counts = pl.concat(columns[:2]).value_counts()
        values = counts.sort("count", "value", descending=[True, False])["value"].to_list()
        if str(position) in covariates.bands:
            values.sort()
        elif name not in DEMOGRAPHICS and len(values) > _MAX_VALUES:
            values = list(dict.fromkeys([*values[:_MAX_VALUES], _OTHER_VALUES]))
            columns = [column.set(~column.is_in(values), _OTHER_VALUES) for column in columns]
        if len(values) > 1:
            characteristic = f"{name} (as listed)" if name in _OWN_ROWS else name
            yield from ((characteristic, value, [column == value for column in columns]) for value in values)
