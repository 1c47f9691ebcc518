"""When each subject's condition first reached the record, and the days on which subjects were seen."""

from datetime import timedelta
from pathlib import Path

import polars as pl

from forechart.errors import InputError
from forechart.reading import ColumnSpec
from forechart.tasks.context import CohortContext
from forechart.tasks.screening.settings import CaseSource
from forechart.timeline import Timeline
from forechart.timeline.billing import PRESUMED_END
from forechart.timeline.ids import look_alikes
from forechart.timeline.schema import STAY_KEY, TIME, end_of_day

_DAY = "1d"


def read_enrolments(source: CaseSource, cohort: str, context: CohortContext) -> pl.DataFrame:
    """Read a table of cases, and return each enrolled subject's first `report_date`."""
    assert source.cases
    name = source.cases.name if isinstance(source.cases, Path) else f"{cohort} cases"
    known_ids = context.timeline.subjects["subject_id"]
    context.conventions.ledger.tables.pop(name, None)  # several cohorts may share one table
    parts = []
    for rows in context.rows(source.cases, ColumnSpec(CaseSource.COLUMNS, renamed=source.columns), name):
        report_dates = rows.require("report_date", rows.times("report_date").earliest)
        rows.account.extend_time_range(report_dates)
        subject_ids = rows.require("subject_id", rows.ids("subject_id"))
        parts.append(pl.DataFrame({"subject_id": subject_ids, "report_date": report_dates}))
    if not parts:
        raise InputError(f"{source.cases} has no rows.", "List the cases under subject_id and report_date.")
    enrolled = pl.concat(parts).group_by("subject_id").agg(pl.col("report_date").min())

    if near_matches := len(look_alikes(enrolled["subject_id"], known_ids)):
        raise InputError(
            f"{source.cases}: {near_matches} ids differ from the data's only in leading zeros or letter case, "
            "so those cases could be taken for controls.",
            "Write the ids as the data does. Excel drops leading zeros unless the column is text.",
        )
    return enrolled


def index_dates(signs: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    """Return each subject's `index_date`: the midnight before the episode of care that holds their first sign."""
    signs = signs.join(stays.select(*STAY_KEY, "start"), on=STAY_KEY, how="left")
    first_day = pl.min_horizontal("time", "start").min().dt.truncate(_DAY)
    dates = signs.group_by("subject_id").agg(index_date=first_day)
    extents = _stay_extents(stays.join(dates, on="subject_id", how="semi"))

    # An emergency visit can run into the admission that holds the sign, so step back until no stay covers the date.
    covers_date = (pl.col("began") < pl.col("index_date")) & (pl.col("ended") >= pl.col("index_date"))
    while True:
        covering = dates.join(extents, on="subject_id").filter(covers_date)
        if covering.is_empty():
            return dates
        earlier_dates = covering.group_by("subject_id").agg(index_date=pl.col("began").min())
        dates = dates.update(earlier_dates, on="subject_id")


def _stay_extents(stays: pl.DataFrame) -> pl.DataFrame:
    """Return the day on which each stay `began`, and when it `ended`. A visit lasts until any admission it led to."""
    admissions = stays.select("subject_id", admission_id="stay_id", admitted="start")
    return stays.join(admissions, on=["subject_id", "admission_id"], how="left").select(
        "subject_id",
        began=pl.col("start").dt.truncate(_DAY),
        ended=pl.max_horizontal(PRESUMED_END, "admitted"),
    )


def visit_moments(prepared: Timeline, moment: str, subjects: pl.Series | None = None) -> pl.DataFrame:
    """Return one moment per day on which a subject's prepared chart shows care: its start, the arrival, or its end."""
    day = pl.col("time").dt.truncate(_DAY)
    # A bill's date, an address and a note that is written up later are no sign that anyone was there.
    is_care = (
        pl.col("time").is_not_null()
        & pl.col("billed_with").is_null()
        & ~pl.col("kind").is_in(["area", "address", "demographic"])
    )
    marks_a_visit = pl.col("known_at") < day + timedelta(days=1)
    if moment != "day_end":
        marks_a_visit &= ~pl.col("code").str.starts_with("VISIT_END/")

    first_visit_start = pl.col("time").filter(pl.col("code").str.starts_with("VISIT/")).min()
    arrival = pl.coalesce(first_visit_start, pl.col("time").min())
    prediction_time = {"day_start": pl.col("day"), "arrival": pl.col("arrival"), "day_end": end_of_day(pl.col("day"))}[
        moment
    ]

    parts = [pl.DataFrame(schema={"subject_id": pl.String, "prediction_time": TIME})]
    for events in prepared.events(is_care, subjects=subjects):
        days = events.filter(marks_a_visit).group_by("subject_id", day.alias("day")).agg(arrival=arrival)
        parts.append(days.select("subject_id", prediction_time=prediction_time))
    return pl.concat(parts)
