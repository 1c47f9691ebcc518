"""Settle the periods in which a source records each subject's care."""

from datetime import timedelta

import polars as pl

from forechart.timeline.ledger import Ledger
from forechart.timeline.schema import NEVER

_DAY = timedelta(days=1)
_END = pl.col("end")
_ARE_DERIVED = (
    "Most observation periods end with the subject's last record, so they are not taken for the end of follow-up."
)


def finalize_observation(
    periods: pl.DataFrame, last_seen: pl.DataFrame, deaths: pl.DataFrame, ledger: Ledger
) -> pl.DataFrame:
    """Join the periods that touch or overlap, and end those that go on at NEVER.

    Return none if they were derived from the records. Ending follow-up there would keep only those who came back.
    """
    if periods.is_empty():
        return periods
    ordered = periods.with_columns(_END.fill_null(NEVER)).sort("subject_id", "start")
    is_first = (pl.col("start") - _DAY >= _END.cum_max().shift().over("subject_id")).fill_null(True)
    joined = ordered.group_by(is_first.cum_sum().alias("run")).agg(pl.col("subject_id", "start").first(), _END.max())
    living = joined.join(deaths, on="subject_id", how="anti").group_by("subject_id").agg(_END.max())
    ends_with_the_record = (_END - pl.col("last_seen")).abs() <= _DAY
    if living.join(last_seen, on="subject_id").select(ends_with_the_record.mean() > 0.5).item():
        ledger.assume(_ARE_DERIVED)
        joined = joined.clear()
    return joined.drop("run").sort("subject_id", "start")
