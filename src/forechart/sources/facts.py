"""Normalise the values that all sources have: note types, sexes, group names and results."""

from collections.abc import Sequence

import polars as pl

from forechart.timeline.schema import SUMMARY, end_of_day

_DISCHARGE_SUMMARY_TYPES = r"(discharge|disch\.?|d/?c)[ _-]*(summ|note|letter|report|doc)|^(ds|discharge)$|epicrisis"
# These services write discharge notes too, which are not the discharge summary.
_OTHER_SERVICES = r"social|\bsw\b|advoca|forensic|nurs|pharm|therap|nutri|case manag|plan"
_SEXES = {
    **dict.fromkeys(["f", "female", "woman", "w"], "female"),
    **dict.fromkeys(["m", "male", "man"], "male"),
    **dict.fromkeys(["o", "x", "other", "non-binary", "nonbinary", "intersex"], "other"),
}
UNKNOWN_SEXES = ["u", "unk", "unknown", "not recorded", "declined", "undisclosed", "?"]
VITAL_CODES = [
    "LOINC/8867-4",  # heart rate
    "LOINC/9279-1",  # respiratory rate
    "LOINC/8310-5",  # temperature
    "LOINC/8480-6",  # systolic pressure
    "LOINC/8462-4",  # diastolic pressure
    "LOINC/8478-0",  # mean pressure
    "LOINC/85354-9",  # blood pressure panel
    "LOINC/2708-6",  # oxygen saturation
    "LOINC/59408-5",  # oxygen saturation by pulse oximetry
    "LOINC/29463-7",  # weight
    "LOINC/8302-2",  # height
    "LOINC/39156-5",  # body mass index
    "LOINC/72514-3",  # pain score
]
_NUMBER_PAIR = r"^\d{1,3} ?/ ?\d{1,3}$"


def note_codes(types: pl.Series, summary_types: Sequence[str]) -> pl.Series:
    """Turn note types into NOTE/ codes, with one code for every kind of discharge summary.

    `summary_types` lists further types that the study counts as discharge summaries.
    """
    name = pl.first().cast(pl.String).str.to_lowercase().str.replace_all(r"\s+", " ").str.strip_chars()
    looks_like_summary = name.str.contains(_DISCHARGE_SUMMARY_TYPES) & ~name.str.contains(_OTHER_SERVICES)
    is_listed_summary = name.is_in([summary_type.lower().strip() for summary_type in summary_types])
    ordinary_code = "NOTE/" + name.fill_null("note")
    code = pl.when(looks_like_summary | is_listed_summary).then(pl.lit(SUMMARY)).otherwise(ordinary_code)
    return types.to_frame().select(code).to_series()


def sexes(written: pl.Series) -> pl.Series:
    """Normalise each value to "female", "male" or "other", or to null if it is not recognised."""
    return written.str.to_lowercase().replace_strict(_SEXES, default=None, return_dtype=pl.String)


def normalise_names(names: pl.Series) -> pl.Series:
    """Put names, such as those of races or drugs, in lower case with single spaces."""
    return names.str.to_lowercase().str.replace_all(r"\s+", " ")


def split_pressures(events: pl.DataFrame) -> pl.DataFrame:
    """Split a result such as "120/80" into two events, and read a rating such as "7/10" as its first number."""
    text = pl.col("text_value")
    is_pair = pl.col("numeric_value").is_null() & text.str.contains(_NUMBER_PAIR)
    pairs = events.filter(is_pair)
    if pairs.is_empty():
        return events
    first = text.str.extract(r"^(\d+)").cast(pl.Float64, strict=False)
    second = text.str.extract(r"(\d+)$").cast(pl.Float64, strict=False)
    pressures, ratings = pairs.filter(first > second), pairs.filter(first <= second)
    parts = [
        events.filter(~is_pair.fill_null(False)),
        pressures.with_columns(code=pl.col("code") + " systolic", numeric_value=first),
        pressures.with_columns(code=pl.col("code") + " diastolic", numeric_value=second),
        ratings.with_columns(numeric_value=first),
    ]
    return pl.concat(parts, how="vertical_relaxed")


def result_columns(numbers: pl.Series, texts: pl.Series) -> dict[str, pl.Series | pl.Expr]:
    """Return the `numeric_value` and `text_value` of results. The text is kept only where there is no number."""
    return {"numeric_value": numbers, "text_value": pl.when(numbers.is_null()).then(texts)}


def day_end(times: pl.Series) -> pl.Series:
    """Return the last instant of each time's day."""
    return times.to_frame().select(end_of_day(pl.first())).to_series()
