"""The columns of a timeline. Times are local to one zone, to the microsecond; ids are text."""

from datetime import datetime, timedelta

import polars as pl

TIME = pl.Datetime("us")
INSTANT = timedelta(microseconds=1)
ALWAYS = datetime(1, 1, 1)
NEVER = datetime(9999, 1, 1)

EVENTS = pl.Schema(
    {
        "subject_id": pl.String(),
        "time": TIME,  # null for a static fact
        "known_at": TIME,  # ALWAYS for a static fact
        "kind": pl.String(),
        "code": pl.String(),  # SYSTEM/value, where the code has a system
        "numeric_value": pl.Float32(),
        "text_value": pl.String(),  # a censored result has both: 40 and "<40"
        "unit": pl.String(),
        "stay_id": pl.String(),
        "billed_with": pl.String(),  # the stay whose closing releases a billing code
        "description": pl.String(),  # the row's own wording of its code; dictionaries go in `Timeline.codes`
        "withdrawn_at": TIME,  # from when the chart no longer showed it, as for a diagnosis that was refuted
        "table": pl.String(),  # of the source, as the ledger names it; for the leak checks, and never a feature
    }
)
STAYS = pl.Schema(
    {
        "subject_id": pl.String(),
        "stay_id": pl.String(),
        "start": TIME,
        "end": TIME,  # null while the stay is open
        "stay_type": pl.String(),
        "start_known_at": TIME,
        "admission_id": pl.String(),  # the inpatient stay that a visit led to, or lay within
        "first_summary": TIME,
        "closed_at": TIME,  # the `end` cutoff
    }
)
SUBJECTS = pl.Schema(
    {
        "subject_id": pl.String(),
        "person_id": pl.String(),  # where one person is several subjects; they are kept in one split
        "birth_date": TIME,
        "sex": pl.String(),
        "race": pl.String(),
        "ethnicity": pl.String(),
        "zip": pl.String(),
        "site": pl.String(),
        # When each was entered. Null, where the source does not say, means that it was always known.
        "birth_known_at": TIME,
        "sex_known_at": TIME,
        "race_known_at": TIME,
        "ethnicity_known_at": TIME,
    }
)
DEATHS = pl.Schema(
    {
        "subject_id": pl.String(),
        # Equal for an exact time, and a day's bounds for a date. A death with no date at all lies between the
        # subject's last record and NEVER.
        "earliest": TIME,
        "latest": TIME,
        "stay_id": pl.String(),  # where the source says in which stay they died
    }
)
ICU_STAYS = pl.Schema(
    {
        "subject_id": pl.String(),
        "icu_stay_id": pl.String(),  # also a `stay_id`, where the source lists ICU stays among its stays
        "stay_id": pl.String(),  # the stay that holds it; for a listed one that no other holds, its own
        "start": TIME,
        "end": TIME,  # null if it is open, or not known
        "start_known_at": TIME,  # the end of the day, for a start that is only a date
    }
)
OBSERVED = pl.Schema({"subject_id": pl.String(), "start": TIME, "end": TIME})
DEMOGRAPHICS = ("sex", "race", "ethnicity")
UNDATED = pl.Schema({"table": pl.String(), "code": pl.String(), "rows": pl.Int64()})
ERASED = pl.Schema({"subject_id": pl.String(), "table": pl.String()})
MOMENTS = pl.Schema({"subject_id": pl.String(), "stay_id": pl.String(), "prediction_time": TIME, "cutoff": pl.String()})
NOMINAL_START = datetime(2000, 1, 1)  # of every stay, in data that has no calendar
MIN_SUBJECTS = 3  # a code or value that fewer subjects have could identify them

STAY_KEY = ["subject_id", "stay_id"]
# Every column takes part, so that the order of rows in a file can never reach a score.
EVENT_ORDER = ["known_at", "time", "kind", "code", "unit", "numeric_value", "text_value", "stay_id", "description"]

# These kinds have rules of their own for rows with no time.
KEPT_IF_UNDATED = pl.col("kind").is_in(["demographic", "address", "area"])

UNCLASSIFIED = "unclassified"  # the type of a stay whose class is blank or not recognised
SUMMARY = "NOTE/discharge summary"
BILLING_SYSTEMS = ("ICD[^/]*", "DRG", "HCPCS", "CPT")
IS_NOTE = pl.col("kind") == "note"
# Beside a number, these mark a censored result, whose true value is at most or at least that number.
IS_UPPER_LIMIT = pl.col("text_value").str.starts_with("<").fill_null(False)
IS_LOWER_LIMIT = pl.col("text_value").str.starts_with(">").fill_null(False)
IS_STANDING = pl.col("withdrawn_at").is_null()
IS_BILLING = pl.col("code").str.contains(f"^({'|'.join(BILLING_SYSTEMS)})/")


def conform(frame: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """Select and cast exactly the schema's columns, with nulls for those that the frame lacks."""
    present = frame.schema
    if present == schema:
        return frame
    missing = [pl.lit(None, dtype).alias(name) for name, dtype in schema.items() if name not in present]
    casts = [pl.col(name).cast(dtype) for name, dtype in schema.items() if present.get(name, dtype) != dtype]
    return frame.with_columns(*missing, *casts)[list(schema)]


def end_of_day(time: pl.Expr) -> pl.Expr:
    """Return the last microsecond of each time's day."""
    return time.dt.truncate("1d") + (timedelta(days=1) - INSTANT)


def years_between(birth: pl.Expr, time: pl.Expr) -> pl.Expr:
    """Return the age in completed years.

    With dates written as YYYYMMDD, that is their difference without its last four digits.
    """

    def as_yyyymmdd(date: pl.Expr) -> pl.Expr:
        return date.dt.year() * 10_000 + date.dt.month().cast(pl.Int32) * 100 + date.dt.day()

    return (as_yyyymmdd(time) - as_yyyymmdd(birth)) // 10_000
