"""Radiology studies as events by body site and by timing."""

from collections.abc import Mapping

import holidays
import polars as pl

from forechart.errors import StudyError
from forechart.timeline.schema import end_of_day

_CPT_RANGES = {
    "head and neck": (70010, 70559),
    "chest": (71045, 71555),
    "spine and pelvis": (72020, 72295),
    "upper limb": (73000, 73225),
    "lower limb": (73501, 73725),
    "abdomen": (74018, 74190),
    "breast": (77046, 77067),
}
_NAMED_SITES = {  # the first that matches
    "breast": "breast|mammo",
    "spine and pelvis": "spine|spinal|lumbar|sacr|coccyx",
    "head and neck": "head|brain|skull|facial|face|maxill|mandib|orbit|nasal|sinus|neck",
    "upper limb": "shoulder|clavic|humer|elbow|forearm|ulna|radius|wrist|hand|finger|thumb|arm|upper (extrem|limb)",
    "lower limb": "hip|femur|knee|tibia|fibula|ankle|foot|toe|leg|lower (extrem|limb)",
    "chest": "chest|thora|rib|lung|cxr",
    "abdomen": "abdom|liver|renal|kidney|kub",
}
_OFFICE_HOURS = (8, 17)  # first and last


def holiday_calendar(place: str, years: list[int]) -> holidays.HolidayBase:
    country, _, region = place.partition("-")
    try:
        return holidays.country_holidays(country, subdiv=region or None, years=years)
    except NotImplementedError:
        raise StudyError(f"No holidays are known for '{place}'.", 'Use a code such as "US", "US-MA" or "GB".') from None


def imaging_events(events: pl.DataFrame, descriptions: Mapping[str, str], place: str) -> pl.DataFrame:
    studies = events.filter(pl.col("kind") == "imaging", pl.col("time").is_not_null())
    cpt = pl.col("code").str.extract(r"^(?:CPT|HCPCS)/(\d{5})$").cast(pl.Int32)
    own = {code: descriptions[code] for code in studies["code"].unique() if code in descriptions}
    name = (
        pl.coalesce(pl.col("code").replace_strict(own, default=None, return_dtype=pl.String), "description", "code")
        .str.to_lowercase()
        .str.replace_all("_", " ")
    )
    site = pl.coalesce(
        *(pl.when(cpt.is_between(*span)).then(pl.lit(site)) for site, span in _CPT_RANGES.items()),
        *(pl.when(name.str.contains(rf"\b({words})")).then(pl.lit(site)) for site, words in _NAMED_SITES.items()),
        pl.when(name.str.contains(r"\bpelvi")).then(pl.lit("spine and pelvis")),
        pl.lit("unclassified site"),
    )
    time = pl.col("time")
    days_off = pl.Series(list(holiday_calendar(place, studies["time"].dt.year().unique().to_list())), dtype=pl.Date)
    is_date_only = (time.dt.time() == pl.time(0)) & (pl.col("known_at") >= end_of_day(time))
    timings = {
        "at a weekend": time.dt.weekday() >= 6,
        "on a holiday": time.dt.date().is_in(days_off.implode()),
        "out of hours": ~time.dt.hour().is_between(*_OFFICE_HOURS) & ~is_date_only,
    }
    derived = [studies.with_columns(code="SITE/imaging, " + site)]
    derived += [
        studies.filter(when).with_columns(code=pl.lit(f"SITE/imaging {timing}")) for timing, when in timings.items()
    ]
    return pl.concat(derived).with_columns(
        kind=pl.lit("site"),
        numeric_value=pl.lit(None, pl.Float32),
        text_value=pl.lit(None, pl.String),
        description=pl.lit(None, pl.String),
    )
