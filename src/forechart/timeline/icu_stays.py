"""Settle the ICU stays, and find the hospital stay that holds each."""

from datetime import timedelta

import polars as pl

from forechart.timeline.billing import PRESUMED_END
from forechart.timeline.intervals import last_to_end
from forechart.timeline.ledger import Ledger, TableAccount
from forechart.timeline.schema import ICU_STAYS, STAY_KEY, UNCLASSIFIED, conform

STAGED_ICU_STAYS = pl.Schema({**ICU_STAYS, "table": pl.String()})
_KEY = ["subject_id", "icu_stay_id"]
_EARLY_ARRIVAL = timedelta(hours=6)  # a unit may log a patient in before the admissions office does


def clean_icu_stays(stays: pl.DataFrame, account: TableAccount) -> pl.DataFrame:
    """Drop the ICU stays that cannot be placed. An end that is not after its start is read as missing."""
    stays = conform(stays, STAGED_ICU_STAYS)
    stays = account.drop(stays, pl.any_horizontal(pl.col(_KEY).is_null()), "no subject or stay id")
    stays = account.drop(stays, pl.col("start").is_null(), "no start")
    account.extend_time_range(stays["start"])
    is_filler = pl.col("end") <= pl.col("start")
    account.remark(
        "ICU stays end as they start, or before: read as having no known end", stays.filter(is_filler).height
    )
    return stays.with_columns(
        start_known_at=pl.coalesce("start_known_at", "start"), end=pl.when(~is_filler).then("end")
    )


def settle_icu_stays(icu_stays: pl.DataFrame, stays: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
    """Merge the rows of each ICU stay, and fill in `stay_id` where the source names no stay that the timeline has."""
    if icu_stays.is_empty():
        return pl.DataFrame(schema=ICU_STAYS)
    merged = icu_stays.group_by(_KEY).agg(
        pl.col("start", "start_known_at").min(),
        pl.col("stay_id", "table").max(),
        end=pl.col("end").max(),
        rows=pl.len(),
    )
    for table, repeats in merged.group_by("table").agg((pl.col("rows") - 1).sum()).iter_rows():
        ledger.table(table).remark(
            "rows repeat an ICU stay: read as one, from the first start to the last end", repeats
        )

    # A source may list an ICU stay among its stays. It then holds itself, unless a hospital stay holds it.
    itself = stays.select(*STAY_KEY).with_columns(icu_stay_id="stay_id", itself="stay_id").drop("stay_id")
    own_rows = stays.join(merged.select("subject_id", "start", stay_id="icu_stay_id"), on=[*STAY_KEY, "start"])
    admissions = stays.join(own_rows, on=STAY_KEY, how="anti").filter(
        pl.col("stay_type").is_in(["inpatient", UNCLASSIFIED])
    )
    admissions = admissions.select("subject_id", holder="stay_id", admitted="start", left=PRESUMED_END).sort("holder")
    holders = last_to_end(
        merged, pl.col("start_known_at") + _EARLY_ARRIVAL, admissions, pl.col("admitted"), pl.col("left")
    ).filter(pl.col("start") < pl.col("left"))
    named = merged.join(stays, on=STAY_KEY, how="semi").select(*_KEY, named="stay_id")
    for found in (
        named,
        holders.select(*_KEY, "holder"),
        itself.join(own_rows, left_on=_KEY, right_on=STAY_KEY, how="semi"),
    ):
        merged = merged.join(found, on=_KEY, how="left")
    settled = merged.with_columns(stay_id=pl.coalesce("named", "holder", "itself"))
    for table, alone in settled.filter(pl.col("stay_id").is_null())["table"].value_counts().iter_rows():
        ledger.table(table).remark("ICU stays lie in no hospital stay", alone)
    return settled.select(list(ICU_STAYS)).sort("subject_id", "start", "icu_stay_id")
