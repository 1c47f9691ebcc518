"""When each subject's abuse first reached the record, and the days on which subjects were seen."""

from datetime import timedelta

import polars as pl

from forechart.errors import InputError
from forechart.reading import ColumnSpec, Conventions, read_rows
from forechart.tasks.redaction.condition import Condition
from forechart.tasks.screening.settings import CaseSource
from forechart.timeline import Timeline
from forechart.timeline.billing import PRESUMED_END
from forechart.timeline.schema import STAY_KEY, TIME, end_of_day

_DAY = "1d"


def read_enrolments(source: CaseSource, conventions: Conventions, known_ids: pl.Series) -> pl.DataFrame:
    """Each enrolled subject's first `report_date`."""
    assert source.cases
    conventions.ledger.tables.pop(source.cases.name, None)  # several cohorts may share one table
    parts = []
    for rows in read_rows(source.cases, ColumnSpec(CaseSource.COLUMNS, renamed=source.columns), conventions):
        reported = rows.require("report_date", rows.times("report_date").earliest)
        rows.account.cover(reported)
        parts.append(
            pl.DataFrame({"subject_id": rows.require("subject_id", rows.ids("subject_id")), "report_date": reported})
        )
    if not parts:
        raise InputError(f"{source.cases} has no rows.", "List the cases under subject_id and report_date.")
    enrolled = pl.concat(parts).group_by("subject_id").agg(pl.col("report_date").min())
    unknown = enrolled["subject_id"].filter(~enrolled["subject_id"].is_in(known_ids.implode()))
    if respelt := _loosely(unknown).is_in(_loosely(known_ids).implode()).sum():
        raise InputError(
            f"{source.cases}: {respelt} ids differ from the data's only in leading zeros or letter case, "
            "so those cases could be taken for controls.",
            "Write the ids as the data does. Excel drops leading zeros unless the column is text.",
        )
    return enrolled


def _loosely(ids: pl.Series) -> pl.Series:
    return ids.str.strip_chars_start("0").str.to_lowercase()


def recorded_signs(timeline: Timeline, condition: Condition) -> pl.DataFrame:
    """Case codes and positive screens, by when they happened rather than when they were billed."""
    parts = [pl.DataFrame(schema={**dict.fromkeys(STAY_KEY, pl.String), "time": TIME, "coded": pl.Boolean})]
    for events in timeline.events(pl.col("kind") != "note"):
        codes = events.select(pl.col("code").unique())
        events = events.join(codes.filter(condition.is_hidden_code()), on="code")
        case_codes = codes.filter(condition.is_case_code())["code"]
        coded = pl.col("code").is_in(case_codes.implode())
        parts.append(events.filter(coded | condition.is_positive_screen()).select(*STAY_KEY, "time", coded=coded))
    return pl.concat(parts)


def index_dates(signs: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    """The start of the day on which the episode of care that holds each subject's first sign began."""
    starts = signs.join(stays.select(*STAY_KEY, "start"), on=STAY_KEY, how="left")
    index = starts.group_by("subject_id").agg(index_date=pl.min_horizontal("time", "start").min().dt.truncate(_DAY))
    spans = stays.join(index, on="subject_id", how="semi").join(
        stays.select("subject_id", admission_id="stay_id", admitted="start"),
        on=["subject_id", "admission_id"],
        how="left",
    )
    spans = spans.select(
        "subject_id",
        began=pl.col("start").dt.truncate(_DAY),
        ended=pl.max_horizontal(PRESUMED_END, "admitted"),
    )
    while True:  # an emergency visit can run into the admission that holds the sign
        holding = index.join(spans, on="subject_id").filter(
            pl.col("began") < pl.col("index_date"), pl.col("ended") >= pl.col("index_date")
        )
        if holding.is_empty():
            return index
        index = index.update(holding.group_by("subject_id").agg(index_date=pl.col("began").min()), on="subject_id")


def visit_moments(prepared: Timeline, moment: str, subjects: pl.Series | None = None) -> pl.DataFrame:
    """A moment for each day on which a subject's prepared chart shows care: at its end, or on arrival."""
    day = pl.col("time").dt.truncate(_DAY)
    # A bill's date, an address and a note that is written up later are no sign that anyone was there.
    is_care = (
        pl.col("time").is_not_null()
        & pl.col("billed_with").is_null()
        & ~pl.col("kind").is_in(["area", "address", "demographic"])
    )
    parts = [pl.DataFrame(schema={"subject_id": pl.String, "prediction_time": TIME})]
    for events in prepared.events(is_care, subjects=subjects):
        days = events.filter(
            pl.col("known_at") < day + timedelta(days=1),
            ~pl.col("code").str.starts_with("VISIT_END/") | (moment == "day_end"),
        )
        arrival = pl.coalesce(
            pl.col("time").filter(pl.col("code").str.starts_with("VISIT/")).min(), pl.col("time").min()
        )
        seen = days.group_by("subject_id", day.alias("day")).agg(arrival=arrival)
        parts.append(
            seen.select("subject_id", prediction_time="arrival" if moment == "arrival" else end_of_day(pl.col("day")))
        )
    return pl.concat(parts)
