"""Finding the events that a study names as its outcome."""

import difflib
import re
from collections.abc import Iterator, Sequence

import polars as pl

from forechart.codes.systems import ICD_SYSTEMS, normalise_codes, system_of, undotted, value_of
from forechart.errors import StudyError
from forechart.tasks.outcome.settings import Event
from forechart.timeline import Timeline
from forechart.timeline.schema import IS_LOWER_LIMIT, IS_UPPER_LIMIT

_CODE = pl.col("code")
_MEDS_ICD = r"(?i)^(DIAGNOSIS|PROCEDURE)//ICD//(9|10)//"
_MEDS_UNIT = r"^LAB//[^/]+//(.+)$"
_UNIT = pl.coalesce("unit", _CODE.str.extract(_MEDS_UNIT)).replace("UNK", None)
_ICD_CATEGORY = re.compile(r"(^|/)[A-Z]?\d\w")  # so that a mere letter or digit is no prefix
_SUGGESTIONS = 3
_COLUMNS = ("subject_id", "stay_id", "time", "known_at", "withdrawn_at", "billed_with")


def find_events(events: Sequence[Event], timeline: Timeline, subjects: pl.Series | None = None) -> pl.DataFrame:
    """Return the dated events that meet any of the descriptions. Whether one does depends on its own row alone."""
    codes = _distinct_codes(timeline, subjects)
    found = []
    for event in events:
        is_named = _CODE.is_in(_matching(event, codes).implode())
        found.append(timeline.select(is_named, pl.col("time").is_not_null(), _meets_bound(event), subjects=subjects))
    return pl.concat(found).select(_COLUMNS)


def check_events(events: Sequence[Event], timeline: Timeline) -> list[str]:
    """Raise a StudyError if the data cannot show these events as they are described. Return any warnings."""
    codes = _distinct_codes(timeline, None)
    absent = [code for event in events for code in event.code if _checked_matches(code, codes).is_empty()]
    if len(absent) == sum(len(event.code) for event in events):
        raise StudyError(f"task.outcome: no event has the code '{absent[0]}'.", _nearest(absent[0], codes, timeline))
    warnings = [f"No event has these codes of the outcome: {', '.join(absent)}."] if absent else []
    return [*warnings, *_check_units(events, codes, timeline)]


def _distinct_codes(timeline: Timeline, subjects: pl.Series | None) -> pl.Series:
    is_wanted = pl.lit(True) if subjects is None else pl.col("subject_id").is_in(subjects.implode())
    by_shard = (shard.filter(is_wanted).select(_CODE.unique()).collect() for shard in timeline.shards)
    return pl.concat(by_shard)["code"].unique().drop_nulls()


def _matching(event: Event, codes: pl.Series) -> pl.Series:
    return pl.concat([_matches(written, codes) for written in event.code])


def _matches(written: str, codes: pl.Series) -> pl.Series:
    """Return the codes that a study's code stands for.

    Case, an ICD code's dot and the system may be left out. An ICD code includes those below it, and a MEDS code those
    with further parts, such as a unit.
    """
    as_given = pl.Series([written.strip()])
    kind = as_given.str.extract(_MEDS_ICD).str.to_lowercase()
    wanted: str = normalise_codes(as_given.str.replace(_MEDS_ICD, "ICD$2:"), None, kind)[0].upper().replace("//", "/")
    whole = _CODE.str.to_uppercase().str.replace_all("//", "/", literal=True)
    is_icd, is_meds = system_of(_CODE).is_in(ICD_SYSTEMS), _CODE.str.contains("//", literal=True)
    has_a_category = bool(_ICD_CATEGORY.search(wanted))

    def is_wanted(code: pl.Expr) -> pl.Expr:
        is_below = is_icd & has_a_category & undotted(code).str.starts_with(wanted.replace(".", ""))
        return (code == wanted) | (is_meds & code.str.starts_with(f"{wanted}/")) | is_below.fill_null(False)

    return codes.to_frame("code").filter(is_wanted(whole) | is_wanted(value_of(whole)))["code"]


def _checked_matches(written: str, codes: pl.Series) -> pl.Series:
    """Return `_matches`, unless a code with no system is in several."""
    found = _matches(written, codes).sort().to_frame()
    by_system = found.filter(system_of(_CODE).str.to_uppercase().is_first_distinct())["code"]
    if len(by_system) > 1:
        raise StudyError(
            f"task.outcome: '{written}' could mean {' or '.join(by_system.head(_SUGGESTIONS))}.",
            "Write it with its system, or list all that you mean.",
        )
    return found["code"]


def _nearest(written: str, codes: pl.Series, timeline: Timeline) -> str:
    """Suggest the codes that are spelt most alike, or whose description has the words."""
    if re.search(r"(?i)death|\bdied\b", written):
        return 'A death is never an event. To predict it, write outcome = "death".'
    described = timeline.codes.filter(
        pl.col("description").str.to_lowercase().str.contains(written.lower(), literal=True)
    ).sort(pl.col("description").str.len_chars(), "code")
    nearest = described["code"].head(_SUGGESTIONS).to_list()
    nearest = nearest or difflib.get_close_matches(written, codes.sort().to_list(), _SUGGESTIONS)
    if not nearest:
        return "Write the code as the data does."
    descriptions = timeline.descriptions()
    named = (f"'{code}' ({descriptions[code]})" if code in descriptions else f"'{code}'" for code in nearest)
    return f"Did you mean {' or '.join(named)}?"


def _plain(unit: pl.Expr) -> pl.Expr:
    """Return a unit without what only its spelling decides."""
    return unit.str.to_lowercase().str.replace_all(r"\s", "").str.replace_all("[µμ]|mc|micro", "u")


def _has_unit(event: Event) -> pl.Expr:
    return (_plain(_UNIT) == _plain(pl.lit(event.unit))).fill_null(False) if event.unit else pl.lit(True)


def _meets_bound(event: Event) -> pl.Expr:
    """Return whether a result surely lies strictly beyond the bound, which is rounded as the values were.

    So the censored result "<40" is below 40, but it is neither below 30 nor above 20.
    """
    value = pl.col("numeric_value")
    excludes_its_limit = pl.col("text_value").str.contains("^[<>][^=]").fill_null(False)
    sides = []
    if event.above is not None:
        above = pl.lit(event.above, pl.Float32)
        sides.append(~IS_UPPER_LIMIT & ((value > above) | ((value == above) & excludes_its_limit)))
    if event.below is not None:
        below = pl.lit(event.below, pl.Float32)
        sides.append(~IS_LOWER_LIMIT & ((value < below) | ((value == below) & excludes_its_limit)))
    if not sides:
        return pl.lit(True)
    return (pl.all_horizontal(sides) if event.is_a_range else pl.any_horizontal(sides)) & _has_unit(event)


def _check_units(events: Sequence[Event], codes: pl.Series, timeline: Timeline) -> Iterator[str]:
    """Refuse a bound that no value, or values in several units, would be compared with. Warn of values passed over."""
    bounded = [(event, _CODE.is_in(_matching(event, codes).implode())) for event in events if event.has_bound]
    if not bounded:
        return
    is_measured = pl.any_horizontal(is_named for _, is_named in bounded) & pl.col("numeric_value").is_not_null()
    by_shard = [shard.filter(is_measured).select("code", "unit").unique().collect() for shard in timeline.shards]
    measured = pl.concat(by_shard).unique().with_columns(unit=_UNIT)

    def units(where: pl.Expr) -> list[str]:
        named = measured.filter(where).drop_nulls("unit").sort("unit")
        return named.filter(_plain(pl.col("unit")).is_first_distinct())["unit"].to_list()

    is_compared = pl.any_horizontal(is_named & _has_unit(event) for event, is_named in bounded)
    if measured.filter(is_compared).is_empty():
        found = units(pl.lit(True))
        raise StudyError(
            f"task.outcome: no event has a number to compare with {bounded[0][0].in_words()}.",
            f"The values are in {', '.join(found)}." if found else "Leave out the bound, or the `unit`.",
        )
    for event, is_named in bounded:
        if not event.unit and len(found := units(is_named)) > 1:
            raise StudyError(
                f"task.outcome: the values of '{event.code[0]}' are in several units ({', '.join(found)}).",
                f'List a bound for each, as in outcome = [{{ code = "{event.code[0]}", above = 1, '
                f'unit = "{found[0]}" }}, ...].',
            )
    if measured.filter(~is_compared).height:
        yield "Some values of the outcome's code have no unit, or one for which it gives no bound. They never count."
