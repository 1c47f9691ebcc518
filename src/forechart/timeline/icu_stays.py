"""Settle the ICU stays, and find the hospital stay that holds each."""

from datetime import timedelta

import polars as pl

from forechart.timeline.billing import PRESUMED_END
from forechart.timeline.intervals import last_to_end
from forechart.timeline.ledger import Ledger, TableAccount
from forechart.timeline.schema import ICU_STAYS, NEVER, STAY_KEY, UNCLASSIFIED, conform

STAGED_ICU_STAYS = pl.Schema(
    {
        **ICU_STAYS,
        "table": pl.String(),
        "is_listed": pl.Boolean(),  # among the stays too, under the same id
        "is_part": pl.Boolean(),  # a time in one bed or unit, which the next one may continue
    }
)
_KEY = ["subject_id", "icu_stay_id"]
_END = pl.col("end").fill_null(NEVER)
_MAX_MOVE = timedelta(hours=1)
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
        pl.col("is_listed", "is_part").fill_null(False),
        start_known_at=pl.coalesce("start_known_at", "start"),
        end=pl.when(~is_filler).then("end"),
    )


def finalize_icu_stays(rows: pl.DataFrame, stays: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
    """Merge the rows of each ICU stay, and fill in `stay_id` where the source names no stay that the timeline has."""
    if rows.is_empty():
        return pl.DataFrame(schema=ICU_STAYS)
    merged = _with_holders(_without_repeats(rows, ledger), stays)
    whole, parts = merged.filter(~pl.col("is_part")), merged.filter("is_part")
    settled = pl.concat([whole, _joined(_outside(parts, whole))], how="diagonal")
    for table, alone in settled.filter(pl.col("stay_id").is_null())["table"].value_counts().iter_rows():
        ledger.table(table).remark("ICU stays lie in no hospital stay", alone)
    return settled.select(list(ICU_STAYS)).sort("subject_id", "start", "icu_stay_id")


def _without_repeats(rows: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
    """Return one row per id and start. Where stays share an id, as that of their admission, later ones get a number."""
    merged = rows.group_by(*_KEY, "start").agg(pl.all().max(), repeats=pl.len() - 1)
    for table, repeats in merged.group_by("table").agg(pl.col("repeats").sum()).iter_rows():
        ledger.table(table).remark("rows repeat an ICU stay: read once", repeats)
    number = pl.col("start").rank("dense").over(_KEY)
    numbered = pl.when(number > 1).then(pl.format("{}/{}", "icu_stay_id", number)).otherwise("icu_stay_id")
    return merged.with_columns(icu_stay_id=numbered).drop("repeats")


def _with_holders(icu_stays: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    """Set `stay_id` to the stay that the source names, else to the admission that was going on, else to its own row."""
    listed = icu_stays.filter("is_listed").select("subject_id", stay_id="icu_stay_id")
    admissions = (
        stays.join(listed, on=STAY_KEY, how="anti")
        .filter(pl.col("stay_type").is_in(["inpatient", UNCLASSIFIED]))
        .select("subject_id", holder="stay_id", admitted="start", left=PRESUMED_END)
        .sort("holder")
    )
    arrival = pl.col("start_known_at") + _EARLY_ARRIVAL
    holders = last_to_end(icu_stays, arrival, admissions, pl.col("admitted"), pl.col("left"))
    holders = holders.filter(pl.col("start") < pl.col("left")).select(*_KEY, "holder")
    named = icu_stays.join(stays, on=STAY_KEY, how="semi").select(*_KEY, named="stay_id")
    found = icu_stays.join(named, on=_KEY, how="left").join(holders, on=_KEY, how="left")
    itself = pl.when("is_listed").then("icu_stay_id")
    return found.with_columns(stay_id=pl.coalesce("named", "holder", itself)).drop("named", "holder")


def _outside(parts: pl.DataFrame, whole: pl.DataFrame) -> pl.DataFrame:
    """Return the parts that overlap no ICU stay that the source also gives whole."""
    pairs = parts.join(whole.select("subject_id", began="start", ended=_END), on="subject_id")
    return parts.join(pairs.filter(pl.col("start") < pl.col("ended"), pl.col("began") < _END), on=_KEY, how="anti")


def _joined(parts: pl.DataFrame) -> pl.DataFrame:
    """Join the parts of a hospital stay that follow each other at once, as a move between beds or units gives."""
    ordered = parts.sort(*STAY_KEY, "start", "icu_stay_id")
    is_first = (pl.col("start") > (_END.cum_max().shift() + _MAX_MOVE).over(STAY_KEY)).fill_null(True)
    joined = ordered.group_by(is_first.cum_sum().alias("run")).agg(pl.exclude("end").first(), end=_END.max())
    return joined.with_columns(end=pl.when(pl.col("end") < NEVER).then("end")).drop("run")
