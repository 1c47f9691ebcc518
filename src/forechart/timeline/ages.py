"""Estimate birth dates from ages, in a way that no later fact can change."""

from datetime import timedelta

import polars as pl

from forechart.timeline.ledger import Ledger
from forechart.timeline.schema import ALWAYS, INSTANT, NEVER, TIME

AGES = pl.Schema(
    {
        "subject_id": pl.String(),
        "age": pl.Float64(),  # in years, so a subject who is 40 is taken for 40.5
        "age_at": TIME,  # null where the source does not say when it held
        "known_at": TIME,
        "at_first_event": pl.Boolean(),  # a source with no table of stays has only its events to date an age by
        "table": pl.String(),
    }
)
_YEAR = timedelta(days=365.25)


def estimate_births(ages: pl.DataFrame, stays: pl.DataFrame, events: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
    """Return each subject's `birth_date` and `birth_known_at`, from the age that was known first.

    An age with no date is taken to hold at the subject's first stay, and is known from then.
    """
    if ages.is_empty():
        return pl.DataFrame(schema={"subject_id": pl.String, "birth_date": TIME, "birth_known_at": TIME})
    known_at = pl.col("known_at")
    of_stays = stays.select("subject_id", first="start", first_known_at="start_known_at", at_first_event=False)
    candidates = [of_stays]
    if ages["at_first_event"].any():
        dated = events.filter(known_at > ALWAYS, known_at < NEVER)
        candidates.append(dated.select("subject_id", first=known_at, first_known_at=known_at, at_first_event=True))
    key = ["subject_id", "at_first_event"]
    records = (
        pl.concat(candidates)
        .group_by(key)
        .agg(pl.col("first", "first_known_at").sort_by("first_known_at", "first").first(), last=pl.col("first").max())
    )
    is_undated = pl.col("age_at").is_null()
    chosen = (
        ages.join(records, on=key, how="left")
        .with_columns(
            at=pl.coalesce("age_at", "first"),
            birth_known_at=pl.when(is_undated).then("first_known_at").otherwise(known_at.fill_null(ALWAYS)),
        )
        .sort("birth_known_at", "at", "age", nulls_last=True)
        .unique("subject_id", keep="first")
    )
    for (table,), subjects in chosen.group_by("table"):
        account = ledger.table(table)
        account.remark("birth dates are estimated from an age", subjects["at"].count())
        account.remark("ages have no stay or event to be dated by, and are not used", subjects["at"].null_count())
        account.warn(
            "ages have no date though the record spans over a year, and are taken to hold at its beginning",
            subjects.filter(is_undated, pl.col("last") - pl.col("first") > _YEAR).height,
            "If they are ages on the day of the export, give that day under [[data.subjects]]: age_at = 2024-03-31.",
        )
    birth_date = pl.col("at") - pl.duration(microseconds=(pl.col("age") * (_YEAR / INSTANT)).cast(pl.Int64))
    return chosen.drop_nulls("at").select(
        "subject_id", birth_date.dt.truncate("1d").alias("birth_date"), "birth_known_at"
    )
