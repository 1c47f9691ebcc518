"""The rules for results that every source shares: what a value is, and when it was known."""

from collections.abc import Mapping
from datetime import timedelta

import polars as pl

from forechart.codes.systems import value_of
from forechart.reading.numbers import numbers_in_text
from forechart.study.data import Data
from forechart.study.section import duration
from forechart.timeline import TableAccount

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
# What record systems write where a result is not a number. Lower runs of nines can be real.
PLACEHOLDER_NUMBERS = [*(10.0**digits - 1 for digits in range(6, 11)), *(1 - 10.0**digits for digits in range(3, 11))]
NO_VALUE = "results have no value"

_VITAL_NAME = (
    r"(?i)^(hr|heart.?rate|pulse(.?rate)?|rr|resp(iratory)?(.?rate)?|temp(erature)?|(ni)?(sys|dias)?.?(a?bp|map)|[sdm]bp|"
    r"((systolic|diastolic).)?blood.?pressure|spo2|o2.?sat|weight|height|bmi|gcs|pain(.?score)?)"
    r"( systolic| diastolic)?$"
)
COMPARATOR = r"^\s*([<>\uff1c\uff1e]=?|[≤≥])\s*(?:[-+\u2212.,\d]|$)"
_ASCII_COMPARATORS = {"≤": "<=", "≥": ">=", "\uff1c": "<", "\uff1e": ">"}
_NUMBER_PAIR = r"(?i)^(\d{1,3}) ?/ ?(\d{1,3})( ?mm ?hg)?$"
_LOWEST_SYSTOLIC, _LOWEST_DIASTOLIC = 25, 5  # of the pulmonary artery
_RATING_SCALES = [5.0, 10.0, 15.0, 30.0]  # the tops of the usual scales of strength, pain, coma and cognition
_REPORT_TYPES = (
    r"(?i)radiolog|imaging|x-?ray|radiograph|\b(rad|cta?|mr[ia]?|us|pet|cxr|xr|e[ck]g|eeg|echo|tte)\b|ultraso|echocardio|electrocardio|"
    r"mammogra"
)
_CULTURES_AND_PATHOLOGY = (
    r"(?i)cultur|cult\b|c ?& ?s\b|microbiol|\bmicro\b|\b[a-z]{0,3}cx\b|\bpath\b|pap smear|"
    r"OMOP/(3023368|3026008|3025941|3003714|3002619|3016727|3023419|3016914)\b|"
    r"susceptib|(bacteria|fungus|organism|virus) identified|mrsa|gram stain|"
    r"pathology|cytolog|histolog|biopsy|"
    r"LOINC/(600-7|601-5|604-9|606-4|611-4|624-7|625-4|626-2|630-4|634-6|635-3|6462-6|6463-4|11475-1|17928-3|17934-1|580-1|543-9|"
    r"43409-2|18725-2|11526-1|11529-5|22634-0|22637-3|60568-3)\b"
)
# In the MIMIC-IV demo, nine in ten of these cultures are reported within so long.
_SLOW_CULTURES = {
    r"(?i)\bfung|mycolog|LOINC/(580-1|601-5)\b": timedelta(days=23),
    r"(?i)acid.?fast|\b(afb|tb)\b|mycobact|LOINC/543-9\b": timedelta(days=66),
}


def result_columns(numbers: pl.Series, texts: pl.Series, account: TableAccount) -> dict[str, pl.Series | pl.Expr]:
    """Return the `numeric_value` and `text_value` of results.

    A number keeps a text only if it is censored, as in "<40". A placeholder such as 9999999 gives way to the text.
    """
    is_placeholder = numbers.is_in(PLACEHOLDER_NUMBERS).fill_null(False)
    if is_placeholder.any():
        account.warn(
            "results are placeholders, such as 9999999: read as having no number",
            is_placeholder.sum(),
            "If the export has those results as text, read that column too.",
        )
        in_text = numbers_in_text(texts)
        is_repeated = in_text.is_in(PLACEHOLDER_NUMBERS)
        texts = pl.select(pl.when(is_placeholder & is_repeated).then(None).otherwise(texts)).to_series()
        numbers = pl.select(pl.when(~is_placeholder).then(numbers).when(~is_repeated).then(in_text)).to_series()
    censored = _censored_results(numbers, texts)
    account.remark("results are censored, such as <5: models read the limit", censored.count())
    return {"numeric_value": numbers, "text_value": pl.when(numbers.is_null()).then(texts).otherwise(censored)}


def _censored_results(numbers: pl.Series, texts: pl.Series) -> pl.Series:
    """Write each number whose text starts with a comparator in one form, such as "<=0.5". Any other row is null."""
    texts = texts.cast(pl.String)
    if not texts.str.contains(COMPARATOR).any():
        return texts.clear(len(texts))
    comparators = texts.str.extract(COMPARATOR).str.replace_many(_ASCII_COMPARATORS)
    return comparators + numbers.cast(pl.Float32).cast(pl.String).str.strip_suffix(".0")


def has_value() -> pl.Expr:
    return pl.col("numeric_value").is_not_null() | pl.col("text_value").is_not_null()


def split_pressures(events: pl.DataFrame) -> pl.DataFrame:
    """Split a result such as "120/80" into two events, and read a rating such as "7/10" as its first number.

    Any other pair, such as the titre 1/160, stays text.
    """
    text = pl.col("text_value")
    is_pair = pl.col("numeric_value").is_null() & text.str.contains(_NUMBER_PAIR)
    pairs = events.filter(is_pair)
    if pairs.is_empty():
        return events
    first, second = (text.str.extract(_NUMBER_PAIR, group).cast(pl.Float64, strict=False) for group in (1, 2))
    is_pressure = ((first > second) & (first >= _LOWEST_SYSTOLIC) & (second >= _LOWEST_DIASTOLIC)).fill_null(False)
    is_rating = (first <= second) & second.is_in(_RATING_SCALES)
    pressures = pairs.filter(is_pressure)
    parts = [
        events.filter(~is_pair.fill_null(False)),
        pressures.with_columns(code=pl.col("code") + " systolic", numeric_value=first),
        pressures.with_columns(code=pl.col("code") + " diastolic", numeric_value=second, is_extra=True),
        pairs.filter(~is_pressure).with_columns(numeric_value=pl.when(is_rating).then(first)),
    ]
    return pl.concat(parts, how="diagonal_relaxed")


def is_vital_sign(codes: pl.Series) -> pl.Series:
    """Check whether each code is that of a vital sign, or its usual name. Those are known as they are taken."""
    distinct = codes.unique().to_frame("code")
    vitals = distinct.filter(pl.col("code").is_in(VITAL_CODES) | value_of(pl.col("code")).str.contains(_VITAL_NAME))
    return codes.is_in(vitals["code"].implode())


def is_report(note_type: pl.Expr) -> pl.Expr:
    """Return whether a note's type is that of a report, which bears its study's time and is written later."""
    return (
        note_type.str.replace_all("_", " ").str.contains(f"{_REPORT_TYPES}|{_CULTURES_AND_PATHOLOGY}").fill_null(False)
    )


def with_known_at(
    events: pl.DataFrame, data: Data, account: TableAccount, dictionary: Mapping[str, str] | None = None
) -> pl.DataFrame:
    """Fill in `known_at` where the source gave none, or one before the event's `time`.

    An event is then known at the `latest` instant that its time could mean. One marked `is_result` is known a delay
    after that, which its `code`, its `wording` and its name in the `dictionary` decide.
    """
    is_too_early = (pl.col("known_at") < pl.col("time")).fill_null(False)
    lacks_known_at = pl.col("known_at").is_null() | is_too_early
    is_delayed = lacks_known_at & pl.col("is_result").fill_null(False) & pl.col("time").is_not_null()
    if "wording" not in events.columns:
        events = events.with_columns(wording=pl.lit(None, pl.String))
    is_counted = ~pl.col("is_extra").fill_null(False) if "is_extra" in events.columns else pl.lit(True)
    remarks = {
        "known before they happened: read as not saying when": is_too_early,
        "results have no result time: known after lab_delay or culture_delay": is_delayed,
        "results are known at their own time, as the data says": pl.col("is_result")
        & (pl.col("known_at") == pl.col("time")),
    }
    counts = events.select((applies & is_counted).sum().alias(remark) for remark, applies in remarks.items())
    for remark, rows in counts.row(0, named=True).items():
        account.remark(remark, rows)

    delay = pl.lit(duration(data.lab_delay))
    if (slow := _slow_results(events.lazy().filter(is_delayed), data, dictionary)).height:
        events = events.join(slow, on=["code", "wording"], how="left", nulls_equal=True, maintain_order="left")
        delay = pl.coalesce("delay", delay)
    latest = pl.col("latest")
    known_at = pl.when(is_delayed).then(latest + delay).when(lacks_known_at).then(latest).otherwise("known_at")
    return events.with_columns(known_at=known_at)


def _slow_results(results: pl.LazyFrame, data: Data, dictionary: Mapping[str, str] | None) -> pl.DataFrame:
    """Return the `code`, `wording` and `delay` of the cultures and pathology among these results."""
    distinct = results.select("code", "wording").unique().collect()
    if distinct.is_empty():
        return distinct
    names = pl.Series(
        [None if dictionary is None else dictionary.get(code) for code in distinct["code"]], dtype=pl.String
    )
    words = pl.concat_str("code", "wording", pl.lit(names), separator=" ", ignore_nulls=True).str.replace_all("_", " ")
    culture_delay = duration(data.culture_delay)
    slower = (pl.when(words.str.contains(name)).then(delay) for name, delay in _SLOW_CULTURES.items() if culture_delay)
    longest = pl.when(words.str.contains(_CULTURES_AND_PATHOLOGY)).then(pl.max_horizontal(culture_delay, *slower))
    slow = distinct.with_columns(delay=longest).drop_nulls("delay")
    return slow.with_columns(delay=pl.max_horizontal("delay", duration(data.lab_delay)))


def delay_assumption(data: Data) -> str:
    return (
        f"A lab or report with no result time is known {data.lab_delay} after its own time (lab_delay), "
        f"and a culture or pathology {data.culture_delay} after it (culture_delay)."
    )
