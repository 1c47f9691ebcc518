"""A feature's value in words that a clinician can read, such as "last ordered 5.8 years ago"."""

import math
import re
from collections.abc import Iterable, Mapping
from datetime import date, timedelta

import numpy as np

from forechart.codes.imaging import CPT_CODE, CPT_RANGES
from forechart.features.history import PLAIN_FACT, THIS_STAY, Feature
from forechart.features.signals import Signal, readable_name
from forechart.study.section import duration

_HOURS_PER_YEAR = 24 * 365.25
_SIGNIFICANT_DIGITS, _ROUGH_DIGITS = 4, 2
# Each unit with its length in hours, and the hours up to which it is used.
_TIME_UNITS = (
    ("minute", 1 / 60, 1),
    ("hour", 1, 48),
    ("day", 24, 24 * 60),
    ("month", _HOURS_PER_YEAR / 12, 2 * _HOURS_PER_YEAR),
)
_VERBS = {"medication": "ordered", "lab": "measured", "vital": "measured"}
_STATISTICS = {
    "sum": "total {}",
    "minimum": "lowest {}",
    "maximum": "highest {}",
    "mean": "average {}",
    "largest change": "largest change {}",
    "total absolute change": "moved by a total of {}",
    "first": "first {}",
    "latest": "latest {}",
}
_NEEDING_ONE_RESULT = ("sum", "minimum", "maximum", "mean", "first", "latest", "hours since latest", "age")
_CLOCKS = {
    "in_stay": ("{} into the stay", "not in a stay"),
    "in_record": ("the record began {} ago", "no earlier record"),
    "after_stay": ("the stay ended {} ago", "the stay has not ended"),
}


def describe_value(feature: Feature, value: float, comparator: str = "") -> str:
    """Put a history or clock feature's value into words, without its signal's name."""
    if feature.statistic in _CLOCKS:
        with_hours, without = _CLOCKS[feature.statistic]
        return without if math.isnan(value) else with_hours.format(describe_hours(value))
    if feature.statistic == PLAIN_FACT:
        return "yes" if value else "no"
    if math.isnan(value):
        return ("none recorded" if feature.statistic in _NEEDING_ONE_RESULT else "too few results") + _when(feature)
    if feature.statistic == "age":
        return _counted(math.floor(value), "year")
    if feature.statistic == "date":
        return f"{date(1970, 1, 1) + timedelta(days=int(value)):%d %b %Y}"
    return _describe_statistic(feature, value, comparator) + _when(feature)


def _describe_statistic(feature: Feature, value: float, comparator: str) -> str:
    verb = _VERBS.get(feature.kind, "recorded")
    match feature.statistic:
        case "hours since latest":
            return f"last {verb} {describe_hours(value)} ago"
        case "count":
            return {0: f"not {verb}", 1: f"{verb} once"}.get(int(value), f"{verb} {value:,.0f} times")
        case "peaks":
            return _counted(value, "peak")
        case "variance":
            return (
                f"varied by about {describe_number(math.sqrt(value), _ROUGH_DIGITS)}" if value > 0 else "did not vary"
            )
        case "last minus first":
            return f"{'rose' if value > 0 else 'fell'} by {describe_number(abs(value))}" if value else "unchanged"
        case "slope per hour":
            direction = "rising" if value > 0 else "falling"
            rate, unit = (abs(value), "hour") if abs(value) >= 1 else (abs(value) * 24, "day")
            return f"{direction} by {describe_number(rate, _ROUGH_DIGITS)} per {unit}" if value else "level"
        case "mean change":
            direction = "rose" if value > 0 else "fell"
            return (
                f"{direction} by about {describe_number(abs(value), _ROUGH_DIGITS)} between results"
                if value
                else "no net change"
            )
        case "mean absolute change":
            return f"moved by about {describe_number(value, _ROUGH_DIGITS)} between results"
    return _STATISTICS[feature.statistic].format(comparator + describe_number(value))


def _when(feature: Feature) -> str:
    if feature.window is None:
        return ""
    if feature.window == THIS_STAY:
        return " in this stay"
    length = describe_hours(duration(feature.window) / timedelta(hours=1))
    return f" in the last {length.removeprefix('1 ')}"


def comparator_of(text: str | None) -> str:
    """Return the "<" of a censored result such as "<40", or nothing. A model reads only the limit."""
    comparator = re.match(r"[<>]=?", text or "")
    return comparator[0] if comparator else ""


def describe_result(signal: Signal, value: float | None, text: str | None) -> str:
    """Write one event as a chart does, such as "Platelets 45 K/uL"."""
    if value is None or not signal.numeric:
        return signal.name
    name, _, unit = signal.name.rpartition(", ")
    has_unit = f"{signal.code} []" not in signal.key
    number = comparator_of(text) + describe_number(value)
    return f"{name} {number} {unit}" if has_unit and name else f"{signal.name} {number}"


def clinical_name(code: str, descriptions: Mapping[str, str]) -> str:
    """Return a code's name. An imaging study that has none is named by its body site."""
    if code not in descriptions and (cpt := re.match(CPT_CODE, code)):
        for site, (first, last) in CPT_RANGES.items():
            if first <= int(cpt[1]) <= last:
                return f"Imaging of the {site} (CPT {cpt[1]})"
    return readable_name(code, descriptions)


def better_names(signals: Iterable[Signal], descriptions: Mapping[str, str]) -> dict[str, str]:
    """Return a name for each code that a model knows only by its number, where one can be found."""
    names = {}
    for signal in signals:
        bare = readable_name(signal.code, {})
        is_bare = signal.name.startswith(bare) and (bare == signal.code or signal.code.startswith("CPT/"))
        if is_bare and (name := clinical_name(signal.code, descriptions)) != bare:
            names[bare] = name
    return names


def describe_hours(hours: float) -> str:
    """Write a duration in the unit that suits its length."""
    for unit, length, limit in _TIME_UNITS:
        if hours < limit:
            return _counted(round(hours / length), unit)
    return _counted(round(hours / _HOURS_PER_YEAR, 1), "year")


def describe_number(value: float, digits: int = _SIGNIFICANT_DIGITS) -> str:
    """Write a number to a few significant digits, and never with an exponent."""
    if abs(value) >= 10**digits:
        return f"{value:,.0f}"
    return np.format_float_positional(float(value), digits, fractional=False, trim="-")


def _counted(count: float, noun: str) -> str:
    return f"{describe_number(count)} {noun}{'' if count == 1 else 's'}"
