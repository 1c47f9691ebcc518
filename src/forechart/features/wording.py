"""A feature's value in words that a clinician can read, such as "last ordered 5.8 years ago"."""

import math
from datetime import date, timedelta

import numpy as np

from forechart.features.history import PLAIN_FACT, THIS_STAY, Feature
from forechart.study.section import duration

_HOURS_PER_YEAR = 24 * 365.25
_SIGNIFICANT_DIGITS = 4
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
    "mean change": "changed by {} per result",
    "mean absolute change": "moved by {} per result",
    "largest change": "largest change {}",
    "total absolute change": "moved by {} in all",
    "first": "first {}",
    "latest": "latest {}",
}
_NEEDING_ONE_RESULT = ("sum", "minimum", "maximum", "mean", "first", "latest", "hours since latest", "age")
_CLOCKS = {
    "in_stay": ("{} into the stay", "not in a stay"),
    "in_record": ("the record began {} ago", "no earlier record"),
    "after_stay": ("the stay ended {} ago", "the stay has not ended"),
}


def describe_value(feature: Feature, value: float) -> str:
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
    return _describe_statistic(feature, value) + _when(feature)


def _describe_statistic(feature: Feature, value: float) -> str:
    verb = _VERBS.get(feature.kind, "recorded")
    match feature.statistic:
        case "hours since latest":
            return f"last {verb} {describe_hours(value)} ago"
        case "count":
            return {0: f"not {verb}", 1: f"{verb} once"}.get(int(value), f"{verb} {value:,.0f} times")
        case "peaks":
            return _counted(value, "peak")
        case "variance":
            return f"standard deviation {describe_number(math.sqrt(max(value, 0)))}"
        case "last minus first":
            return f"{'rose' if value > 0 else 'fell'} by {describe_number(abs(value))}" if value else "unchanged"
        case "slope per hour":
            direction = "rising" if value > 0 else "falling"
            return f"{direction} by {describe_number(abs(value))} per hour" if value else "level"
    return _STATISTICS[feature.statistic].format(describe_number(value))


def _when(feature: Feature) -> str:
    if feature.window is None:
        return ""
    if feature.window == THIS_STAY:
        return " in this stay"
    length = describe_hours(duration(feature.window) / timedelta(hours=1))
    return f" in the last {length.removeprefix('1 ')}"


def describe_hours(hours: float) -> str:
    """Write a duration in the unit that suits its length."""
    for unit, length, limit in _TIME_UNITS:
        if hours < limit:
            return _counted(round(hours / length), unit)
    return _counted(round(hours / _HOURS_PER_YEAR, 1), "year")


def describe_number(value: float) -> str:
    """Write a number to a few significant digits, and never with an exponent."""
    if abs(value) >= 10**_SIGNIFICANT_DIGITS:
        return f"{value:,.0f}"
    return np.format_float_positional(float(value), _SIGNIFICANT_DIGITS, fractional=False, trim="-")


def _counted(count: float, noun: str) -> str:
    return f"{describe_number(count)} {noun}{'' if count == 1 else 's'}"
