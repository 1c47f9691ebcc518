"""Read the ids and the pairs of date and datetime columns that all OMOP tables have."""

from collections.abc import Sequence
from datetime import timedelta

import polars as pl

from forechart.reading import ColumnSpec, Rows

_MAX_HOURS_BEHIND_UTC = 11


def table_spec(required: Sequence[str], optional: Sequence[str], *time_prefixes: str) -> ColumnSpec:
    """Return a table's columns. For each of the `time_prefixes`, it needs a _date column, a _datetime one or both."""
    dates = {f"{prefix}_date": [f"{prefix}_datetime"] for prefix in time_prefixes}
    datetimes = [f"{prefix}_datetime" for prefix in time_prefixes]
    return ColumnSpec([*required, *dates], [*optional, *datetimes], aliases=dates, can_be_renamed=False)


def paired_times(rows: Rows, prefix: str) -> pl.DataFrame:
    """Read a pair of _datetime and _date columns, as the `time` and the `latest` instant that it could mean.

    Where the two disagree, the _datetime is a filler or a placeholder, and the later one holds.
    """
    timed = rows.times(f"{prefix}_datetime")
    is_one_column = rows.headers.get(f"{prefix}_date") == rows.headers.get(f"{prefix}_datetime")
    dated = timed if is_one_column else rows.times(f"{prefix}_date")
    times = pl.DataFrame(
        {"time": timed.earliest, "latest": timed.latest, "date": dated.earliest, "date_end": dated.latest}
    )
    # The date may be that of UTC, where the time has been converted.
    slack = timedelta(hours=_MAX_HOURS_BEHIND_UTC if rows.conventions.timezone else 0)
    is_earlier = (pl.col("latest") + slack < pl.col("date")).fill_null(False)
    rows.account.remark(
        "have a time on an earlier day than their date: read at the date", times.filter(is_earlier).height
    )
    takes_date = is_earlier | pl.col("time").is_null()
    return times.select(
        time=pl.when(takes_date).then("date").otherwise("time"),
        latest=pl.when(takes_date).then("date_end").otherwise("latest"),
        is_placeholder=timed.is_placeholder | dated.is_placeholder,
    )


def id_columns(rows: Rows) -> pl.DataFrame:
    """Return the rows' `subject_id` and `stay_id`. A visit id of 0 means that there is no visit."""
    return pl.DataFrame(
        {
            "subject_id": rows.ids("person_id"),
            "stay_id": rows.ids("visit_occurrence_id").replace("0", None),
            "file": rows.files,
        }
    )


def map_ids(ids: pl.Series, values: dict[str, str]) -> pl.Series:
    """Replace each id with its value, or with null if it has none."""
    return ids.replace_strict(values, default=None, return_dtype=pl.String)
