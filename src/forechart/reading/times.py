"""Parse dates and times in their common formats, and convert them to one time zone."""

import re
from datetime import date, datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

import polars as pl

from forechart.reading.column import Column
from forechart.reading.conventions import Conventions
from forechart.reading.inference import Convention, infer
from forechart.timeline.schema import TIME, end_of_day

PLACEHOLDER_REMARK = "placeholder dates, such as 1900-01-01 or 9999-12-31: read as missing"

_MIN_YEAR, _MAX_YEAR = 1700, 2400
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MICROSECOND_DIGITS = 6
_SECONDS_PER_HOUR = 3600

# What databases, spreadsheets and record systems write where they have no date.
_PLACEHOLDER_DATES = [
    *(date(1753, 1, 1), date(1800, 1, 1), date(1840, 12, 31), date(1858, 11, 17), date(1899, 12, 30)),
    *(date(1899, 12, 31), date(1900, 1, 1), date(2079, 6, 6), date(2099, 12, 31)),
]
_FIRST_DAY, _LAST_DAY, *_PLACEHOLDER_DAYS = (
    (day - date(1970, 1, 1)).days for day in (date(_MIN_YEAR, 1, 1), date(_MAX_YEAR, 12, 31), *_PLACEHOLDER_DATES)
)
_LAST_PLACEHOLDER_YEAR_BEFORE, _FIRST_PLACEHOLDER_YEAR_AFTER = 1, 2999
_ZERO_DATE = r"^(0000[-/]00[-/]00|00/00/0000|1900-01-00|0?[01]/0?0/1900|0?0/0?1/1900|-?infinity)\b.*"
_DATE_ORDER = Convention(
    setting="date_order",
    name="date order",
    choices={"dmy": "day-first", "mdy": "month-first"},
    cells="dates",
    ambiguity="could be day-first or month-first",
)

_NUMBER = r"^[-+]?\d+([.,]\d+)?$"
_IF_AGES = ' If they are ages, map them under [[data.subjects]]: columns = { age = "..." }.'
_IF_OFFSETS = (
    " If they count from the start of a stay, give their unit in the table's section of the study, such as "
    'offsets = "minutes" under [[data.events]].'
)

_STANDARD_FORMAT = "%Y-%m-%d %H:%M:%S"
_STANDARD_FORMAT_WIDTH = len("2024-03-31 14:05:00")
# As FHIR writes a date or an instant.
_ISO_8601 = (
    r"^(?P<date>[12][0-9]{3}-[0-9]{2}-[0-9]{2})"
    r"(?:T(?P<clock>(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]{1,9})?)"
    r"(?P<zone>Z|[+-][0-9]{2}:[0-9]{2})?)?$"
)

# These patterns are matched against text in lower case, with single spaces.
_YEAR_ALONE = r"^(\d{4})$"
_OPTIONAL_WEEKDAY = r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DATE_FORMATS = (
    # 2024-03-31 or 2024-mar-31
    r"^(?<year>\d{4})[-/. ](?<month>\d{1,2}|[a-z]{3,9})[-/. ](?<day>\d{1,2})",
    # 20240331
    r"^(?<year>\d{4})(?<month>\d{2})(?<day>\d{2})",
    # 31/03/2024 or 3/31/24. Which of `left` and `middle` is the day is decided for the whole file.
    r"^(?<left>\d{1,2})[-/.] ?(?<middle>\d{1,2})[-/.] ?(?<year>\d{4}|\d{2})",
    # 31st march 2024
    _OPTIONAL_WEEKDAY + r"(?<day>\d{1,2})(?:st|nd|rd|th)?[-/. ]*(?<month>[a-z]{3,9})[-/., ]*(?<year>\d{4}|\d{2})",
    # march 31, 2024
    _OPTIONAL_WEEKDAY + r"(?<month>[a-z]{3,9})[-/. ]+(?<day>\d{1,2})(?:st|nd|rd|th)?[-/, ]+(?<year>\d{4}|\d{2})",
)
_OPTIONAL_TIME_OF_DAY = (
    r"(?:"
    r"(?:t|[ ,:_]+(?:at )?)"  # what separates it from the date
    r"(?<hour>\d{1,2})[:.h]?(?<minute>\d{2})"
    r"(?:[:.]?(?<second>\d{2})(?:[.,](?<fraction>\d+))?)?"
    r" ?(?<am_pm>[ap])?(?:\.?m\.?)?"
    r" ?(?<zone>z|utc|gmt)?"
    r" ?(?<offset>[+-]\d{2}(?::?\d{2})?)?"
    r")?$"
)


class Times(NamedTuple):
    """The earliest and the latest instant that each cell could mean."""

    earliest: pl.Series
    latest: pl.Series  # the end of the day, for a date with no time
    is_placeholder: pl.Series  # such a cell, like 1900-01-01, has neither time


def read_times(column: Column, conventions: Conventions, *, births: bool = False) -> Times:
    """Parse a column of dates or times into local time. A date stays that date in any time zone.

    With `births`, a year alone is accepted, a two-digit year is refused, and no time zone is applied.
    """
    if column.values.dtype == pl.Null:  # as for a column that the table lacks
        no_times = column.values.cast(TIME)
        return Times(no_times, no_times, no_times.is_not_null())
    parsed = _parse(column, conventions, births)
    is_placeholder = _find_placeholders(parsed["local"], column)
    if is_placeholder.any():
        parsed = parsed.with_columns(local=pl.when(~is_placeholder).then("local"))
    if births:
        return Times(parsed["local"], parsed["local"], is_placeholder)

    # Databases and spreadsheets write a date as its midnight, in UTC or in the hospital's zone.
    def is_midnight(time: str) -> pl.Expr:
        return (pl.col(time) == pl.col(time).dt.truncate("1d")) & conventions.midnight_is_a_date

    parsed = parsed.with_columns(date_only=pl.col("date_only") | is_midnight("local"))
    parsed = parsed.with_columns(converted=_to_one_zone(parsed, column, conventions))
    parsed = parsed.with_columns(earliest=pl.when("date_only").then("local").otherwise("converted"))
    day_end = pl.when(pl.col("date_only") | is_midnight("earliest")).then(end_of_day(pl.col("earliest")))
    latest = parsed.select(pl.max_horizontal("converted", day_end)).to_series()
    return Times(parsed["earliest"], latest, is_placeholder)


def _is_in_usual_range(times: pl.Series) -> bool:
    """Check cheaply that no time can be a placeholder or out of range, by the first and the last of them."""
    days = times.cast(pl.Date).to_physical()  # Python's dates cannot hold every year
    first, last = days.min(), days.max()
    if not isinstance(first, int) or not isinstance(last, int):
        return True
    return not any(first <= day <= last for day in _PLACEHOLDER_DAYS) and first >= _FIRST_DAY and last <= _LAST_DAY


def _find_placeholders(times: pl.Series, column: Column) -> pl.Series:
    """Mark and count the dates that stand for no date. Raise an InputError for any other that cannot be right."""
    if _is_in_usual_range(times):
        return pl.repeat(False, len(times), eager=True)
    days = times.dt.date()
    years = days.dt.year()
    is_extreme = (years <= _LAST_PLACEHOLDER_YEAR_BEFORE) | (years >= _FIRST_PLACEHOLDER_YEAR_AFTER)
    is_placeholder = (is_extreme | days.is_in(_PLACEHOLDER_DATES)).fill_null(False)
    column.refuse(
        ~is_placeholder & ~years.is_between(_MIN_YEAR, _MAX_YEAR),
        f"dates lie outside {_MIN_YEAR} to {_MAX_YEAR}",
        "Mend or empty those cells.",
    )
    column.origin.account.remark(PLACEHOLDER_REMARK, is_placeholder.sum())
    return is_placeholder


def _parse(column: Column, conventions: Conventions, births: bool) -> pl.DataFrame:
    """Return each cell's `local` time, its UTC `offset` in minutes if it has one, and whether it is `date_only`."""
    values, dtype = column.values, column.values.dtype
    if isinstance(dtype, pl.Datetime) and dtype.time_zone:
        local = values.dt.replace_time_zone(None).cast(TIME)
        offset = (values.dt.base_utc_offset() + values.dt.dst_offset()).dt.total_minutes().cast(pl.Int32)
        return pl.DataFrame({"local": local, "offset": offset, "date_only": False})
    if dtype in (pl.Date, pl.Datetime):
        return _without_offsets(values.cast(TIME), date_only=dtype == pl.Date)
    if dtype == pl.String:
        # The fast path: every cell is empty or in the standard format.
        local = values.str.to_datetime(_STANDARD_FORMAT, time_unit="us", strict=False)
        widths = values.str.len_bytes()
        is_standard = (widths == _STANDARD_FORMAT_WIDTH) & local.is_not_null()
        if ((widths == 0) | is_standard).all():
            return _without_offsets(local, date_only=False)
        if (parsed := _parse_iso_8601(values)) is not None:
            return parsed
    return _parse_any_format(column, conventions, births)


def _parse_iso_8601(values: pl.Series) -> pl.DataFrame | None:
    """Parse text as `_parse_any_format` does, but faster. Return None unless every cell is strict ISO 8601."""
    if not re.match(_ISO_8601, str(values.first(ignore_nulls=True))):
        return None
    fields = values.str.extract_groups(_ISO_8601).struct.unnest()
    written = pl.col("date") + " " + pl.col("clock").fill_null("00:00:00")
    parsed = fields.select(
        offset=_offset_in_minutes(pl.col("zone").str.replace("Z", "+00", literal=True)),
        date_only=pl.when(pl.col("date").is_not_null()).then(pl.col("clock").is_null()),
        local=written.str.to_datetime(_STANDARD_FORMAT + "%.f", time_unit="us", strict=False),
    )
    return parsed if parsed["local"].null_count() == values.null_count() else None


def _without_offsets(local: pl.Series, *, date_only: bool) -> pl.DataFrame:
    return local.to_frame("local").with_columns(offset=pl.lit(None, pl.Int32), date_only=date_only)


def _parse_any_format(column: Column, conventions: Conventions, births: bool) -> pl.DataFrame:
    """Parse text in any of the known formats. Raise an InputError for a cell that fits none."""
    text = column.text().str.to_lowercase().str.replace_all(r"\s+", " ").alias("text")
    text = text.str.replace(_ZERO_DATE, "1900-01-01").str.replace(r"^0001([-/]0?1[-/]0?1)", "1900$1")
    if births:
        text = text.str.replace(_YEAR_ALONE, "$1-01-01")
    distinct_fields = _extract_fields(text.drop_nulls().unique())
    fields = text.to_frame().join(distinct_fields, on="text", how="left", maintain_order="left")
    fields = _resolve_day_and_month(fields, column, conventions)
    if births:
        column.refuse(fields["year"] < 100, "birth dates have two-digit years", "Write all four digits.")
    parsed = fields.select("offset", "date_only", local=_datetime_from_fields())
    is_unreadable = text.is_not_null() & parsed["local"].is_null()
    fix = "Write them like 2024-03-31 or 2024-03-31 14:05."
    if text.filter(is_unreadable).str.contains(_NUMBER).all():
        fix += _IF_AGES if births else _IF_OFFSETS
    column.refuse(is_unreadable, "cells cannot be read as dates", fix)
    return parsed


def _extract_fields(texts: pl.Series) -> pl.DataFrame:
    """Split each text into year, month, hour and so on, by the first format that it matches."""
    matched = []
    unmatched = texts.to_frame()
    for date_format in _DATE_FORMATS:
        groups = pl.col("text").str.extract_groups(date_format + _OPTIONAL_TIME_OF_DAY)
        attempt = unmatched.with_columns(fields=groups).unnest("fields")
        matched.append(attempt.drop_nulls("year"))
        unmatched = attempt.filter(pl.col("year").is_null()).select("text")

    month_from_name = pl.col("month").str.slice(0, 3).replace_strict(_MONTHS, range(1, 13), default=None)
    microseconds = pl.col("fraction").str.pad_end(_MICROSECOND_DIGITS, "0").str.slice(0, _MICROSECOND_DIGITS)
    zero_if_utc = pl.when(pl.col("zone").is_not_null()).then(0)
    return pl.concat(matched, how="diagonal").select(
        "text",
        "am_pm",
        _to_integer(pl.col("year", "day", "left", "middle")),
        _to_integer(pl.col("hour", "minute", "second")).fill_null(0),
        month=pl.coalesce(_to_integer(pl.col("month")), month_from_name),
        microsecond=_to_integer(microseconds).fill_null(0),
        offset=pl.coalesce(_offset_in_minutes(pl.col("offset")), zero_if_utc).cast(pl.Int32),
        date_only=pl.col("hour").is_null(),
    )


def _to_integer(text: pl.Expr) -> pl.Expr:
    return text.cast(pl.Int32, strict=False)


def _offset_in_minutes(offset: pl.Expr) -> pl.Expr:
    """Convert a UTC offset such as "-05", "+0530" or "+05:30" to minutes."""
    signed_hhmm = offset.str.replace(":", "").str.pad_end(len("+hhmm"), "0")
    minutes = _to_integer(signed_hhmm.str.slice(1, 2)) * 60 + _to_integer(signed_hhmm.str.slice(3, 2))
    return pl.when(signed_hhmm.str.starts_with("-")).then(-minutes).otherwise(minutes)


def _resolve_day_and_month(fields: pl.DataFrame, column: Column, conventions: Conventions) -> pl.DataFrame:
    """Fill in the day and month of dates such as 03/04/2024, by the file's date order."""
    order: pl.Series | str | None = conventions.date_order
    left, middle = fields["left"], fields["middle"]
    if order is None and left.is_not_null().any():
        # A number that is too large for a month shows the order.
        is_placeholder = (fields["year"] >= _FIRST_PLACEHOLDER_YEAR_AFTER).fill_null(False)
        is_day_first, is_month_first = left > len(_MONTHS), middle > len(_MONTHS)
        votes = {"dmy": is_day_first & ~is_placeholder, "mdy": is_month_first & ~is_placeholder}
        ambiguous = (left != middle) & ~is_day_first & ~is_month_first
        order = infer(_DATE_ORDER, column, votes, ambiguous, conventions.ledger)
    # A placeholder may be written the other way round from the file's own dates.
    is_far_future = pl.col("year") >= _FIRST_PLACEHOLDER_YEAR_AFTER
    starts_with_day = pl.when(is_far_future).then(left > len(_MONTHS)).otherwise(pl.lit(order, pl.String) == "dmy")
    return fields.with_columns(
        day=pl.coalesce("day", pl.when(starts_with_day).then("left").otherwise("middle")),
        month=pl.coalesce("month", pl.when(starts_with_day).then("middle").otherwise("left")),
    )


def _datetime_from_fields() -> pl.Expr:
    """Combine the extracted fields into a datetime, which is null if no such date or time exists."""
    year = _four_digit_year(pl.col("year"))
    day = pl.format("{}-{}-{}", year, "month", "day").str.to_datetime("%Y-%m-%d", time_unit="us", strict=False)
    hour_from_am_pm = pl.col("hour") % 12 + (pl.col("am_pm") == "p") * 12
    hour = pl.when(pl.col("am_pm").is_null()).then("hour").otherwise(hour_from_am_pm)
    time_of_day = pl.duration(
        hours=hour, minutes="minute", seconds="second", microseconds="microsecond", time_unit="us"
    )
    # A leap second and 24:00 are both allowed.
    is_valid = (pl.col("minute") < 60) & (pl.col("second") <= 60) & (time_of_day <= timedelta(days=1))
    return pl.when(is_valid).then(day + time_of_day)


def _four_digit_year(year: pl.Expr) -> pl.Expr:
    """Put a two-digit year in this century, unless that would be later than next year."""
    century = pl.when(year + 2000 <= date.today().year + 1).then(2000).otherwise(1900)
    return pl.when(year < 100).then(year + century).otherwise(year)


def _to_one_zone(parsed: pl.DataFrame, column: Column, conventions: Conventions) -> pl.Series:
    """Convert the times that have a UTC offset to the study's time zone, and leave the others as they are."""
    local = parsed["local"]
    if conventions.timezone is None:
        _refuse_mixed_offsets(parsed, column, conventions)
        return local
    if parsed["offset"].is_null().all():
        return local
    in_utc = parsed.select(pl.col("local") - pl.duration(minutes="offset")).to_series()
    return to_wall_clock(in_utc, ZoneInfo(conventions.timezone)).fill_null(local)


def to_wall_clock(in_utc: pl.Series, zone: ZoneInfo) -> pl.Series:
    """Convert times in UTC to local time, as `wall_clock` does."""
    # Python's zones follow their rules into any year. Those of polars stop before MIMIC's shifted dates.
    instants = in_utc.dt.replace_time_zone("UTC")
    distinct_instants = instants.drop_nulls().unique()
    converted = [wall_clock(instant, zone) for instant in distinct_instants]
    return instants.replace_strict(distinct_instants, converted, default=None, return_dtype=TIME)


def _refuse_mixed_offsets(parsed: pl.DataFrame, column: Column, conventions: Conventions) -> None:
    """Record the dataset's UTC offset in the ledger, and raise an InputError for times that have another."""
    has_time_of_day = parsed["local"].is_not_null() & ~parsed["date_only"]
    offsets, seen = parsed["offset"].filter(has_time_of_day), conventions.ledger.offsets
    if offsets.is_empty():
        return
    if not seen:
        seen.add(offsets.mode().sort()[0])
    differs = has_time_of_day & parsed["offset"].ne_missing(pl.Series(list(seen), dtype=pl.Int32))
    if differs.any():
        column.fail(
            differs,
            "times differ from the rest: the data mixes UTC offsets, or times with and without one",
            'Set the hospital\'s zone under [data], such as timezone = "America/New_York".',
        )


def wall_clock(instant: datetime, zone: ZoneInfo) -> datetime:
    """Convert an instant to local time, such that a later instant is always a later time.

    When clocks go back, an hour comes twice. Its second pass is squeezed into the last second of its first.
    """
    local = instant.astimezone(zone).replace(tzinfo=None)
    if not local.fold:
        return local
    hour_start = local.replace(minute=0, second=0, microsecond=0, fold=0)
    last_second = hour_start + timedelta(seconds=_SECONDS_PER_HOUR - 1)
    return last_second + (local - hour_start) / _SECONDS_PER_HOUR
