"""A screening study's rules of eligibility in words."""

from collections.abc import Iterable
from itertools import groupby

from forechart.tasks.redaction.condition import Condition
from forechart.tasks.screening.settings import CaseSource


def ages_in_words(condition: Condition) -> str:
    """Return the eligible ages, as in "18 or over"."""
    youngest = condition.min_age or 0
    return f"{youngest} or over" if condition.max_age is None else f"{youngest} to {condition.max_age}"


def population_in_words(condition: Condition) -> str:
    """Say who can be a case or a control, unless anyone can."""
    rules = [f"recorded as {' or '.join(condition.sexes)}"] if condition.sexes else []
    if condition.min_age or condition.max_age is not None:
        rules.append(f"aged {ages_in_words(condition)}")
    return f"Patients were eligible if they were {' and '.join(rules)}." if rules else ""


def other_years_in_words(source: CaseSource) -> str:
    """Say when a case was reported who is excluded for the year, as in "not reported in 2017 to 2019 or 2021"."""
    if source.years:
        return f"not reported in {_spans(set(source.years) - set(source.exclude_years))}"
    return f"reported in {_spans(source.exclude_years)}"


def _spans(years: Iterable[int]) -> str:
    """List years, with each unbroken run as its first and last."""
    numbered = enumerate(sorted(set(years)))
    runs = [[year for _, year in run] for _, run in groupby(numbered, lambda pair: pair[1] - pair[0])]
    return " or ".join(str(run[0]) if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs)
