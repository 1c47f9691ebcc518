"""How long before its onset a case is first flagged, and what a coin flagging as often would achieve."""

import numpy as np
import polars as pl

from forechart.results.bootstrap import Estimate, Floats, Resamples, Undefined, ratio


def lead_times(
    rows: pl.DataFrame, resamples: Resamples, threshold: Estimate | float
) -> tuple[dict[str, Estimate], pl.DataFrame]:
    """The metrics, and each case's `longest_days` and `lead_days`. A flag after the onset finds nothing."""
    if not isinstance(threshold, float):
        return {"found_before_onset": threshold}, pl.DataFrame()
    rows = rows.with_columns(
        flagged=pl.col("probability") >= threshold, is_case=pl.col("outcome").any().over("subject")
    )
    rows = rows.with_columns(
        lead=(pl.col("onset_time").min().over("subject") - pl.col("prediction_time")).dt.total_seconds(fractional=True)
        / 86_400
    )
    rows = rows.filter(~pl.col("is_case") | (pl.col("lead") > 0)).sort("subject", "prediction_time")
    if not rows["is_case"].any():
        return {"found_before_onset": Undefined("no case has a moment before its onset")}, pl.DataFrame()
    rate = rows.select(pl.col("flagged").mean()).item()
    first_by_chance = rate * pl.lit(1 - rate).pow(pl.int_range(pl.len()))
    subjects = rows.group_by("subject", maintain_order=True).agg(
        pl.col("is_case").first(),
        found=pl.col("flagged").any(),
        at_once=pl.col("flagged").first(),
        lead_days=pl.col("lead").filter("flagged").max(),
        longest_days=pl.col("lead").max(),
        by_chance=first_by_chance.sum(),
        lead_by_chance=(first_by_chance * pl.col("lead")).sum(),
    )
    cases, controls = subjects.filter("is_case"), subjects.filter(~pl.col("is_case"))
    found = cases.filter("found")

    def total(table: pl.DataFrame, column: str) -> Floats:
        return resamples.total(table["subject"].to_numpy(), table[column].to_numpy().astype(np.float64))

    def mean(table: pl.DataFrame, column: str, nobody: str = "") -> Estimate:
        return (
            ratio(total(table, column), resamples.total(table["subject"].to_numpy()))
            if table.height
            else Undefined(nobody)
        )

    unfound = "no case is flagged before its onset"
    metrics = {
        "found_before_onset": mean(cases, "found"),
        "missed_before_onset": mean(cases.with_columns(missed=~pl.col("found")), "missed"),
        "found_at_first_moment": mean(cases, "at_once"),
        "mean_lead_days": mean(found, "lead_days", unfound),
        "median_lead_days": resamples.median(found["subject"].to_numpy(), found["lead_days"].to_numpy())
        if found.height
        else Undefined(unfound),
        "controls_ever_flagged": mean(controls, "found", "no controls"),
        "random_found_before_onset": mean(cases, "by_chance"),
        "random_mean_lead_days": ratio(total(cases, "lead_by_chance"), total(cases, "by_chance")),
        "random_controls_ever_flagged": mean(controls, "by_chance", "no controls"),
    }
    return metrics, cases.select("longest_days", "lead_days").sort("longest_days", "lead_days")
