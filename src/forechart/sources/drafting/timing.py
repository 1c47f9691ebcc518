"""Choose the columns that say when a fact happened and when it was known."""

from collections.abc import Sequence

from forechart.sources.drafting import names
from forechart.sources.drafting.offsets import add_offsets
from forechart.sources.drafting.plan import DraftSection, listed, quoted
from forechart.sources.drafting.samples import Sample
from forechart.study.section import GAP

_OF_THE_STAY = (names.ADMISSION, names.CONTACT, names.APPOINTMENT)
_OTHER_ROLES = (*_OF_THE_STAY, names.DISCHARGE, names.START, names.VISIT_DAY, names.ORDERED, names.BACKDATED)


def add_times(section: DraftSection, sample: Sample, *, is_result: bool) -> None:
    """Map `time` and `known_at` for facts that are charted as they happen, or add a doubt if nothing says when.

    A result or a note is not known when it is ordered, nor when its stay begins.
    """
    if add_offsets(section, sample):
        return
    known_at = next(iter(_in_use(sample, names.KNOWN_AT) or _in_use(sample, names.REPORTED)), None)
    own_times = (names.TIME, names.START) if is_result else (names.TIME, names.ORDERED, names.START)
    time = sample.fullest([name for name in _in_use(sample, *own_times) if name != known_at])
    if not time and known_at:
        time = sample.fullest([*_in_use(sample, names.ORDERED, names.BACKDATED), known_at])
    if not time and not sample.first(names.STAY_ID):
        time = sample.time(names.VISIT_DAY)
    columns = section.keys["columns"]
    columns["time"] = time or GAP
    # A row whose only time is that of its release needs no delay. One that was only created then may still be empty.
    if known_at and (known_at != time or time in sample.times(names.RELEASED)):
        columns["known_at"] = known_at

    if not time:
        section.doubts.append(_no_time(sample))
    elif not known_at and (later := _later_dates(sample, time)):
        columns["known_at"] = GAP
        section.doubts.append(f"Its rows may not have been known until {listed(later)}. Fill in or remove `known_at`.")
    elif not known_at and section.name == "events" and sample.is_named(names.SUMMARIES):
        columns["known_at"] = GAP
        section.doubts.append("It is named like a summary, which is written after the times that it gives.")


def _in_use(sample: Sample, *roles: Sequence[str]) -> list[str]:
    """List the columns of dates for these roles, apart from those that the table's rows leave empty."""
    return [name for name in sample.times(*roles) if sample.filled(name) or not sample.rows.height]


def _later_dates(sample: Sample, time: str) -> list[str]:
    """List the columns of dates that have no known role, and that may come after `time`."""
    explained = {time, *sample.times(*_OTHER_ROLES), *sample.matching([names.OTHER_TIME, names.ANY_ID])}
    return [name for name in sample.dates if name not in explained and _may_be_later(sample, name, time)]


def _may_be_later(sample: Sample, column: str, time: str) -> bool:
    """Compare two columns as text, as far as `time` goes. Only ISO dates are sure to sort so."""
    is_iso = all(sample.holds(name, r"^\d{4}-\d\d-\d\d") for name in (column, time))
    other, own = (sample.rows[name].str.replace("T", " ") for name in (column, time))
    return not is_iso or bool((other.str.head(own.str.len_chars()) > own).any())


def add_billing_times(section: DraftSection, sample: Sample, *, has_stays: bool, is_of_stays: bool) -> None:
    """Map the times of billed codes, which are known when their stay has ended, or add a doubt if nothing says when."""
    if add_offsets(section, sample):
        return
    columns = section.keys["columns"]
    own_time = sample.time(names.TIME, names.START, names.VISIT_DAY)
    time = own_time or sample.time(*_OF_THE_STAY, names.BACKDATED)
    known_at = sample.time(names.KNOWN_AT)
    if not is_of_stays:
        known_at = sample.time(names.DISCHARGE) or known_at
    columns |= {column: name for column, name in {"time": time or known_at, "known_at": known_at}.items() if name}
    if columns.get("known_at") == columns.get("time"):
        columns.pop("known_at", None)
    waits_for_its_stay = has_stays and ("stay_id" in columns or sample.time(*_OF_THE_STAY))
    if not (own_time or known_at or waits_for_its_stay):
        columns["known_at" if time else "time"] = GAP
        section.doubts.append(
            "Codes are assigned after a stay, and nothing says when these stays ended." if time else _no_time(sample)
        )


def _no_time(sample: Sample) -> str:
    if sample.dates:
        return f"Nothing says when its rows were known. Its dates are {listed(sample.dates)}."
    if named := sample.first([*names.TIME, *names.KNOWN_AT]):
        return f"{quoted(named)} holds no dates that can be read. Export them like 2024-03-31 14:05."
    return "It has no dates, so nothing says when its rows were known."
