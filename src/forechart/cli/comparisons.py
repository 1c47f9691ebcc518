"""Lay out the exact means over seeds and folds, and the paired differences, for a terminal."""

import polars as pl

from forechart.report.blocks import MINUS_SIGN, metric_name, with_interval
from forechart.results.left_out import IS_DEVELOPMENT
from forechart.results.tables import PAIRED_WITH

_PLACE = ("model", "split", "cutoff")


def comparisons(metrics: pl.DataFrame) -> dict[str, pl.DataFrame]:
    """Return, by title, the tables of AUROC that the rows of `metrics.csv` give. A table may be empty."""
    auroc = "micro_auroc" if "micro_auroc" in metrics["metric"] else "auroc"
    name, held_out = metric_name(auroc), metrics.remove(IS_DEVELOPMENT)
    tables = {}
    for repeats in ("seeds", "folds"):
        means, deviations = (
            held_out.filter(metric=f"{auroc}_{part}_over_{repeats}", subgroup="all") for part in ("mean", "sd")
        )
        rows = means.join(deviations.select(*_PLACE, sd="value"), on=_PLACE, maintain_order="left")
        tables[f"{name} over {repeats}: mean ± standard deviation"] = _cells(rows, name)

    pairs = held_out.filter(metric=f"{auroc}_difference").with_columns(
        minus=pl.col("subgroup").str.strip_prefix(PAIRED_WITH)
    )
    pairs = pairs.filter(
        pl.concat_list("model", "minus").list.sort().list.join("\n").is_first_distinct().over(_PLACE[1:])
    )
    pairs = pairs.with_columns(model=pl.col("model") + f" {MINUS_SIGN} " + pl.col("minus"))
    tables[f"Paired differences in {name}, on shared moments"] = _cells(pairs, name, "+").with_columns(
        pairs["subjects"]
    )
    return tables


def _cells(rows: pl.DataFrame, name: str, sign: str = "") -> pl.DataFrame:
    cells = [with_interval(row, sign) for row in rows.iter_rows(named=True)]
    places = [column for column in _PLACE if (rows[column] != "all").any() or column == "model"]
    return rows.select(*places, pl.Series(name, cells, pl.String))
