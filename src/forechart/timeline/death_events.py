"""Recognise a death in the events, note types and discharge dispositions of any source, as no model may see one."""

import polars as pl

from forechart.timeline.schema import IS_NOTE, end_of_day

NEVER_AN_INPUT = "a death, which is never an input"

_FATAL_WORD = r"\b(died|dead|death|deceased|expired|non.?survivor)\b"
_DENIED = rf"(?i)\b(not|no|never)\b.*{_FATAL_WORD}"
_FATAL = rf"(?i)^(exp|20|40|41|42)$|{_FATAL_WORD}"  # the numbers are the UB-04's
_UNKNOWN = r"(?i)^(u|unk|un|ni|ot|oth|other|no matching concept)$|unknown|\bnot\b"

# Under another system, such as FAMILY_HISTORY, the same word may be about anyone.
_OWN_SYSTEM = r"((source|local|event|outcome|adt|status|disposition|(hospital.)?discharge)/+)?"
_DEATH = (
    rf"(?i)^(meds_death(/.*)?|{_OWN_SYSTEM}((patient|(in.?)?hospital|icu).)?(death|died|dead|deceased|mortality)|"
    r"(patient|disposition|(hospital.)?discharge)[ _/]+expired|"
    r"SNOMED/(419620001|419099009|397709008|183676005)|OMOP/(4306655|4216643))$"
)
# These show that the subject died, but are written at some other time.
_PAPERS = r"(?i)^(LOINC/(69453-9|69409-1|79378-6|81956-5)|SNOMED/308646001|(cause|date).of.death)$"
_DISPOSITION = r"(?i)discharge.?(disposition|status|location|destination)$|^LOINC/55128-3$"
_NO = r"(?i)^(no|n|false|f|alive|survived|none)$"

_DEATH_NOTE = r"(?i)^NOTE/(death$|.*\b(death (note|report|certif)|expiration note|pronouncement|autopsy|post.?mortem))"
DEATH_SUMMARY = r"(?i)\b(death|deceased|expir)"  # in the type of a discharge summary


def is_fatal(disposition: pl.Expr) -> pl.Expr:
    """Return whether a stay with this discharge disposition ended in death, or null if it does not say."""
    words = disposition.str.replace_all("_", " ")
    return (
        pl.when(words.str.contains(_DENIED))
        .then(False)
        .when(words.str.contains(_FATAL))
        .then(True)
        .when(~words.str.contains(_UNKNOWN))
        .then(False)
    )


def _has_code(codes: pl.Series, pattern: str) -> pl.Expr:
    return pl.col("code").is_in(codes.filter(codes.str.contains(pattern)).implode())


def is_about_death(events: pl.DataFrame) -> pl.Expr:
    """Mark the events that say whether the subject died. One with any other number, such as a risk, does not."""
    codes, number = events["code"].unique(), pl.col("numeric_value")
    if not codes.str.contains(f"{_DEATH}|{_PAPERS}|{_DISPOSITION}").any():
        return pl.lit(False)
    is_flag = _has_code(codes, f"{_DEATH}|{_PAPERS}") & (number.is_null() | number.is_in([0.0, 1.0]))
    is_disposition = is_fatal(pl.when(_has_code(codes, _DISPOSITION)).then("text_value"))
    return ((is_flag | is_disposition) & ~IS_NOTE.fill_null(False)).fill_null(False)


def is_note_of_death(events: pl.DataFrame) -> pl.Expr:
    """Mark the notes that only the dead have, whatever time they bear."""
    return _has_code(events["code"].filter(events["kind"] == "note").unique(), _DEATH_NOTE)


def deaths_among(events: pl.DataFrame) -> pl.DataFrame:
    """Turn the events that `is_about_death` marks into records of death, without those that deny one.

    A bill, a disposition and a flag on a stay bear any time of that stay, so they say only that it ended in death.
    """
    code, time, text = pl.col("code"), pl.col("time"), pl.col("text_value")
    is_denied = (pl.col("numeric_value") == 0) | text.str.contains(_NO) | text.str.contains(_DENIED)
    has_value = pl.col("numeric_value").is_not_null() | text.is_not_null()
    is_paper = code.str.contains(_PAPERS)
    is_of_stay = pl.col("stay_id").is_not_null() & ~is_paper
    is_of_stay &= time.is_null() | has_value | pl.col("billing").fill_null(False)
    is_timed = ~is_of_stay & ~is_paper
    is_date = (time == time.dt.truncate("1d")) & (pl.col("known_at") > time)
    return events.filter(~is_denied.fill_null(False)).select(
        "subject_id",
        earliest=pl.when(is_timed).then(time),
        latest=pl.when(is_timed).then(pl.when(is_date).then(end_of_day(time)).otherwise(time)),
        stay_id=pl.when(is_of_stay).then("stay_id"),
    )
