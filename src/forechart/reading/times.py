"""Dates and times as people write them, brought to one zone."""

from datetime import date, datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

import polars as pl

from forechart.reading.column import Column
from forechart.reading.conventions import Conventions
from forechart.timeline.schema import INSTANT, TIME

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]

_CLOCK = (
    r"(?:(?:t|[ ,:_]+(?:at )?)(?<hour>\d{1,2})[:.h]?(?<minute>\d{2})(?:[:.]?(?<second>\d{2})(?:[.,](?<fraction>\d+))?)?"
    r" ?(?<half>[ap])?(?:\.?m\.?)? ?(?<zone>z|utc|gmt)? ?(?<offset>[+-]\d{2}(?::?\d{2})?)?)?$"
)
_WEEKDAY = r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_SPELLINGS = (
    r"^(?<year>\d{4})[-/. ](?<month>\d{1,2}|[a-z]{3,9})[-/. ](?<day>\d{1,2})",
    r"^(?<year>\d{4})(?<month>\d{2})(?<day>\d{2})",
    r"^(?<first>\d{1,2})(?<mark>[-/.]) ?(?<other>\d{1,2})[-/.] ?(?<year>\d{4}|\d{2})",
    _WEEKDAY + r"(?<day>\d{1,2})(?:st|nd|rd|th)?[-/. ]*(?<month>[a-z]{3,9})[-/., ]*(?<year>\d{4}|\d{2})",
    _WEEKDAY + r"(?<month>[a-z]{3,9})[-/. ]+(?<day>\d{1,2})(?:st|nd|rd|th)?[-/, ]+(?<year>\d{4}|\d{2})",
)


class Times(NamedTuple):
    earliest: pl.Series
    latest: pl.Series  # the end of the day, for a date with no time


def read_times(column: Column, conventions: Conventions, *, births: bool = False) -> Times:
    parts = _parts(column, conventions, births)
    local = parts["local"]
    column.refuse(~local.dt.year().is_between(1700, 2400), "dates lie outside 1700 to 2400", "Empty those cells.")
    if births:
        return Times(local, local)
    # Databases and spreadsheets write a date as its midnight, which would show a day's facts at its start.
    whole_day = parts["dated"] | ((local == local.dt.truncate("1d")) & conventions.midnight_is_a_date)
    local = _in_one_zone(parts.with_columns(dated=whole_day & parts["offset"].is_null()), column, conventions)
    return Times(
        local, pl.select(pl.when(whole_day).then(local + (timedelta(days=1) - INSTANT)).otherwise(local)).to_series()
    )


def _parts(column: Column, conventions: Conventions, births: bool) -> pl.DataFrame:
    """`local`, its `offset` in minutes where one is written, and whether it is `dated` only."""
    values, dtype = column.values, column.values.dtype
    if isinstance(dtype, pl.Datetime) and dtype.time_zone:
        offset = (values.dt.base_utc_offset() + values.dt.dst_offset()).dt.total_minutes().cast(pl.Int32)
        return pl.DataFrame({"local": values.dt.replace_time_zone(None).cast(TIME), "offset": offset, "dated": False})
    if dtype in (pl.Date, pl.Datetime, pl.Null):
        return _without_offsets(values.cast(TIME), dated=dtype == pl.Date)
    if dtype == pl.String:
        plain = values.str.to_datetime("%Y-%m-%d %H:%M:%S", time_unit="us", strict=False)
        widths = values.str.len_bytes()
        if ((widths == 0) | ((widths == 19) & plain.is_not_null())).all():
            return _without_offsets(plain, dated=False)

    text = column.text().str.to_lowercase().str.replace_all(r"\s+", " ").alias("text")
    if births:
        text = text.str.replace(r"^(\d{4})$", "$1-01-01")
    fields = text.to_frame().join(_fields(text.drop_nulls().unique()), on="text", how="left", maintain_order="left")
    fields = _with_day_and_month(fields, column, conventions)
    short_year = fields["year"] < 100
    if births:
        column.refuse(short_year, "birth dates have two-digit years", "Write all four digits.")
    century = pl.when(pl.col("year") + 2000 <= date.today().year + 1).then(2000).otherwise(1900)
    year = pl.when(short_year).then(pl.col("year") + century).otherwise("year")
    hour = pl.when(pl.col("half").is_null()).then("hour").otherwise(pl.col("hour") % 12 + (pl.col("half") == "p") * 12)
    day = pl.format("{}-{}-{}", year, "month", "day").str.to_datetime("%Y-%m-%d", time_unit="us", strict=False)
    clock = pl.duration(hours=hour, minutes="minute", seconds="second", microseconds="fraction", time_unit="us")
    possible = (pl.col("minute") < 60) & (pl.col("second") <= 60) & (clock <= timedelta(days=1))
    parts = fields.select("offset", "dated", local=pl.when(possible).then(day + clock))
    column.refuse(
        text.is_not_null() & parts["local"].is_null(),
        "cells cannot be read as dates",
        "Write them like 2024-03-31 or 2024-03-31 14:05.",
    )
    return parts


def _without_offsets(local: pl.Series, *, dated: bool) -> pl.DataFrame:
    return local.to_frame("local").with_columns(offset=pl.lit(None, pl.Int32), dated=dated)


def _fields(spellings: pl.Series) -> pl.DataFrame:
    found, left = [], spellings.to_frame()
    for spelling in _SPELLINGS:
        tried = left.with_columns(fields=pl.col("text").str.extract_groups(spelling + _CLOCK)).unnest("fields")
        found.append(tried.drop_nulls("year"))
        left = tried.filter(pl.col("year").is_null()).select("text")

    def number(text: pl.Expr) -> pl.Expr:
        return text.cast(pl.Int32, strict=False)

    digits = pl.col("offset").str.replace(":", "").str.pad_end(5, "0")
    minutes = number(digits.str.slice(1, 2)) * 60 + number(digits.str.slice(3, 2))
    signed = pl.when(digits.str.starts_with("-")).then(-minutes).otherwise(minutes)
    named_month = pl.col("month").str.slice(0, 3).replace_strict(_MONTHS, range(1, 13), default=None)
    return pl.concat(found, how="diagonal").select(
        "text",
        "half",
        "mark",
        number(pl.col("year", "day", "first", "other")),
        number(pl.col("hour", "minute", "second")).fill_null(0),
        month=pl.coalesce(number(pl.col("month")), named_month),
        fraction=number(pl.col("fraction").str.pad_end(6, "0").str.slice(0, 6)).fill_null(0),
        offset=pl.coalesce(signed, pl.when(pl.col("zone").is_not_null()).then(0)).cast(pl.Int32),
        dated=pl.col("hour").is_null(),
    )


def _with_day_and_month(fields: pl.DataFrame, column: Column, conventions: Conventions) -> pl.DataFrame:
    first, other = fields["first"], fields["other"]
    order = conventions.date_order or column.inferred_format.get("date_order")
    if order is None:
        if (first > 12).any():
            column.refuse(other > 12, "dates are month-first among day-first ones", "Write them all one way.")
            order = column.inferred_format["date_order"] = "dmy"
        elif (other > 12).any():
            order = column.inferred_format["date_order"] = "mdy"
        else:
            column.refuse(
                first != other,
                "dates could be day-first or month-first",
                'Set date_order = "dmy" or "mdy" under [data].',
            )
    day, month = ("first", "other") if order == "dmy" else ("other", "first")
    return fields.with_columns(day=pl.coalesce("day", day), month=pl.coalesce("month", month))


def _in_one_zone(parts: pl.DataFrame, column: Column, conventions: Conventions) -> pl.Series:
    local, offset = parts["local"], parts["offset"]
    if conventions.timezone is None:
        timed = local.is_not_null() & ~parts["dated"]
        conventions.ledger.offsets.update(offset.filter(timed).unique())
        if len(conventions.ledger.offsets) > 1:
            column.fail(
                timed,
                "times cannot be put in order, as the data mixes UTC offsets, or times with and without one",
                'Set the hospital\'s zone under [data], such as timezone = "America/New_York".',
            )
        return local
    if offset.is_null().all():
        return local
    # Python's zones follow their rules into any year. Those of polars stop before MIMIC's shifted dates.
    zone = ZoneInfo(conventions.timezone)
    instants = parts.select(pl.col("local") - pl.duration(minutes="offset")).to_series().dt.replace_time_zone("UTC")
    distinct = instants.drop_nulls().unique()
    walls = [wall_clock(instant, zone) for instant in distinct]
    return instants.replace_strict(distinct, walls, default=None, return_dtype=TIME).fill_null(local)


def wall_clock(instant: datetime, zone: ZoneInfo) -> datetime:
    """Local time, in which a later instant is always a later time.

    When clocks go back an hour comes twice. Its second pass is squeezed into the last second of its first.
    """
    local = instant.astimezone(zone).replace(tzinfo=None)
    if not local.fold:
        return local
    hour = local.replace(minute=0, second=0, microsecond=0, fold=0)
    return hour + timedelta(seconds=3599) + (local - hour) / 3600
