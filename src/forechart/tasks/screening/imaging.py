"""Radiology studies as events by body site and by timing."""

from collections.abc import Mapping

import holidays
import polars as pl

from forechart.codes.imaging import CPT_CODE, CPT_RANGES
from forechart.errors import StudyError
from forechart.timeline.schema import end_of_day

_SITE_WORDS = {  # each matches the start of a word, and the first site to match is taken
    "breast": "breast|mammo",
    "spine and pelvis": "spine|spinal|lumbar|sacr|coccyx",
    "head and neck": "head|brain|skull|facial|face|maxill|mandib|orbit|nasal|sinus|neck",
    "upper limb": "shoulder|clavic|humer|elbow|forearm|ulna|radius|wrist|hand|finger|thumb|arm|upper (extrem|limb)",
    "lower limb": "hip|femur|knee|tibia|fibula|ankle|foot|toe|leg|lower (extrem|limb)",
    "chest": "chest|thora|rib|lung|cxr",
    "abdomen": "abdom|liver|renal|kidney|kub",
}
_PELVIS_WORD = "pelvi"  # tried last, so that a study of the abdomen and pelvis counts as of the abdomen
_OFFICE_HOURS = (8, 17)  # the first and the last, inclusive
_SATURDAY = 6  # Monday is 1


def holiday_calendar(place: str, years: list[int]) -> holidays.HolidayBase:
    """Return the public holidays of a country or region, such as "US" or "US-MA"."""
    country, _, region = place.partition("-")
    try:
        return holidays.country_holidays(country, subdiv=region or None, years=years)
    except NotImplementedError:
        raise StudyError(f"No holidays are known for '{place}'.", 'Use a code such as "US", "US-MA" or "GB".') from None


def imaging_events(events: pl.DataFrame, descriptions: Mapping[str, str], place: str) -> pl.DataFrame:
    """Derive events from each imaging study: one for its body site, and one for each unusual timing that it has."""
    studies = events.filter(pl.col("kind") == "imaging", pl.col("time").is_not_null())
    if studies.is_empty():
        return studies
    derived = [studies.with_columns(code="SITE/imaging, " + _body_site(studies, descriptions))]
    for timing, has_timing in _unusual_timings(studies, place).items():
        derived.append(studies.filter(has_timing).with_columns(code=pl.lit(f"SITE/imaging {timing}")))
    return pl.concat(derived).with_columns(
        kind=pl.lit("site"),
        numeric_value=pl.lit(None, pl.Float32),
        text_value=pl.lit(None, pl.String),
        description=pl.lit(None, pl.String),
    )


def _body_site(studies: pl.DataFrame, descriptions: Mapping[str, str]) -> pl.Expr:
    """Return a study's body site, from its CPT code or else from the words of its name."""
    cpt = pl.col("code").str.extract(CPT_CODE).cast(pl.Int32)
    by_cpt = [pl.when(cpt.is_between(*bounds)).then(pl.lit(site)) for site, bounds in CPT_RANGES.items()]

    study_descriptions = {code: descriptions[code] for code in studies["code"].unique() if code in descriptions}
    from_dictionary = pl.col("code").replace_strict(study_descriptions, default=None, return_dtype=pl.String)
    name = pl.coalesce(from_dictionary, "description", "code").str.to_lowercase().str.replace_all("_", " ")
    site_words = [*_SITE_WORDS.items(), ("spine and pelvis", _PELVIS_WORD)]
    by_name = [pl.when(name.str.contains(rf"\b({words})")).then(pl.lit(site)) for site, words in site_words]
    return pl.coalesce(*by_cpt, *by_name, pl.lit("unclassified site"))


def _unusual_timings(studies: pl.DataFrame, place: str) -> dict[str, pl.Expr]:
    """Return the test for each unusual timing, by its name. A study with only a date is never out of hours."""
    time = pl.col("time")
    years = studies["time"].dt.year().unique().to_list()
    holiday_dates = pl.Series(list(holiday_calendar(place, years)), dtype=pl.Date)
    is_date_only = (time.dt.time() == pl.time(0)) & (pl.col("known_at") >= end_of_day(time))
    return {
        "at a weekend": time.dt.weekday() >= _SATURDAY,
        "on a holiday": time.dt.date().is_in(holiday_dates.implode()),
        "out of hours": ~time.dt.hour().is_between(*_OFFICE_HOURS) & ~is_date_only,
    }
