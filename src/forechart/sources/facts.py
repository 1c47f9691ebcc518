"""Normalise the values that all sources have: note types, sexes and group names."""

from collections.abc import Sequence

import polars as pl

from forechart.timeline.death_events import DEATH_SUMMARY
from forechart.timeline.schema import SUMMARY, end_of_day

_DISCHARGE_SUMMARY_TYPES = (
    r"(discharge|disch\.?|d/?c)[ _-]*(summ|note|letter|report|doc)|^(ds|discharge)$|epicrisis|^death summ|"
    r"^(loinc/)?(18842-5|11490-0|34105-7)$"
)
# These services write discharge notes too, which are not the discharge summary.
_OTHER_SERVICES = r"social|\bsw\b|advoca|forensic|nurs|pharm|therap|nutri|case manag|plan"
_SEXES = {
    **dict.fromkeys(["f", "female", "woman", "w", "248152002"], "female"),
    **dict.fromkeys(["m", "male", "man", "248153007"], "male"),
    **dict.fromkeys(["o", "x", "other", "non-binary", "nonbinary", "intersex"], "other"),
}
UNKNOWN_SEXES = ["u", "unk", "unknown", "not recorded", "declined", "undisclosed", "?", "no matching concept", "asku"]
_SEX_PREFIX = r"^(genderidentity|sexatbirth)_"  # as in the All of Us surveys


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


def note_columns(types: pl.Series, summary_types: Sequence[str]) -> dict[str, pl.Series]:
    """Return the notes' `code`, and which are the summary of a stay that ended in death, as that code does not say."""
    codes = note_codes(types, summary_types)
    return {"code": codes, "is_death_summary": (codes == SUMMARY) & types.cast(pl.String).str.contains(DEATH_SUMMARY)}


def sexes(written: pl.Series) -> pl.Series:
    """Normalise each value to "female", "male" or "other", or to null if it is not recognised."""
    return (
        written.str.to_lowercase()
        .str.strip_chars()
        .str.replace(_SEX_PREFIX, "")
        .replace_strict(_SEXES, default=None, return_dtype=pl.String)
    )


def normalise_names(names: pl.Series) -> pl.Series:
    """Put names, such as those of races or drugs, in lower case with single spaces."""
    return names.str.to_lowercase().str.replace_all(r"\s+", " ")


def day_end(times: pl.Series) -> pl.Series:
    """Return the last instant of each time's day."""
    return times.to_frame().select(end_of_day(pl.first())).to_series()
