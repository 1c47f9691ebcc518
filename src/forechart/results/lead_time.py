"""Measure how long before its onset a case is first flagged, and compare that with flagging at random as often."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.results.bootstrap import Estimate, Floats, Resamples, Undefined, ratio

_SECONDS_PER_DAY = 86_400


def lead_times(
    rows: pl.DataFrame, resamples: Resamples, flagged: NDArray[np.bool_] | Undefined
) -> tuple[dict[str, Estimate], pl.DataFrame]:
    """Compute the lead-time metrics, and a table of each case's `longest_days` and `lead_days`.

    These are the days before the onset of the case's first moment, and of its first flag. A flag after the onset
    does not count.
    """
    if isinstance(flagged, Undefined):
        return {"found_before_onset": flagged}, pl.DataFrame()
    moments = _moments_before_onset(rows.with_columns(flagged=flagged))
    if not moments["is_case"].any():
        return {"found_before_onset": Undefined("no case has a moment before its onset")}, pl.DataFrame()
    subjects = _summarise_subjects(moments)
    cases, controls = subjects.filter("is_case"), subjects.filter(~pl.col("is_case"))
    lead_table = cases.select("longest_days", "lead_days").sort("longest_days", "lead_days")
    return _metrics(cases, controls, resamples), lead_table


def _moments_before_onset(rows: pl.DataFrame) -> pl.DataFrame:
    """Return the controls' moments and the cases' moments before their first onset, in order of time."""
    time_to_onset = pl.col("onset_time").min().over("subject") - pl.col("prediction_time")
    rows = rows.with_columns(
        is_case=pl.col("outcome").any().over("subject"),
        days_to_onset=time_to_onset.dt.total_seconds(fractional=True) / _SECONDS_PER_DAY,
    )
    return rows.filter(~pl.col("is_case") | (pl.col("days_to_onset") > 0)).sort("subject", "prediction_time")


def _summarise_subjects(moments: pl.DataFrame) -> pl.DataFrame:
    """Return one row per subject, with what the model did and what random flags at its rate would do on average."""
    flagged, days_to_onset = pl.col("flagged"), pl.col("days_to_onset")
    flag_rate = moments.select(flagged.mean()).item()
    earlier_moments = pl.int_range(pl.len())
    chance_of_first_flag = flag_rate * pl.lit(1 - flag_rate).pow(earlier_moments)
    return moments.group_by("subject", maintain_order=True).agg(
        pl.col("is_case").first(),
        ever_flagged=flagged.any(),
        never_flagged=~flagged.any(),
        flagged_at_first_moment=flagged.first(),
        lead_days=days_to_onset.filter(flagged).max(),
        longest_days=days_to_onset.max(),
        random_ever_flagged=chance_of_first_flag.sum(),
        random_lead_days=(chance_of_first_flag * days_to_onset).sum(),
    )


def _metrics(cases: pl.DataFrame, controls: pl.DataFrame, resamples: Resamples) -> dict[str, Estimate]:
    """Average the subjects' summaries into the metrics. There must be at least one case."""

    def total(subjects: pl.DataFrame, column: str) -> Floats:
        return resamples.total(subjects["subject"].to_numpy(), subjects[column].to_numpy().astype(np.float64))

    def mean(subjects: pl.DataFrame, column: str) -> Floats:
        return ratio(total(subjects, column), resamples.total(subjects["subject"].to_numpy()))

    flagged_cases = cases.filter("ever_flagged")
    mean_lead_days: Estimate
    median_lead_days: Estimate
    if flagged_cases.is_empty():
        mean_lead_days = median_lead_days = Undefined("no case is flagged before its onset")
    else:
        mean_lead_days = mean(flagged_cases, "lead_days")
        median_lead_days = resamples.median(flagged_cases["subject"].to_numpy(), flagged_cases["lead_days"].to_numpy())
    no_controls = Undefined("no controls")
    return {
        "found_before_onset": mean(cases, "ever_flagged"),
        "missed_before_onset": mean(cases, "never_flagged"),
        "found_at_first_moment": mean(cases, "flagged_at_first_moment"),
        "mean_lead_days": mean_lead_days,
        "median_lead_days": median_lead_days,
        "controls_ever_flagged": mean(controls, "ever_flagged") if controls.height else no_controls,
        "random_found_before_onset": mean(cases, "random_ever_flagged"),
        "random_mean_lead_days": ratio(total(cases, "random_lead_days"), total(cases, "random_ever_flagged")),
        "random_controls_ever_flagged": mean(controls, "random_ever_flagged") if controls.height else no_controls,
    }
