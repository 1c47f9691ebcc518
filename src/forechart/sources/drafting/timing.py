"""Choose the columns that say when a fact happened and when it was known."""

from forechart.sources.drafting import names
from forechart.sources.drafting.offsets import add_offsets
from forechart.sources.drafting.plan import DraftSection, listed
from forechart.sources.drafting.samples import Sample
from forechart.study.section import GAP

_OF_THE_STAY = (names.ADMISSION, names.CONTACT, names.APPOINTMENT)
_EVERY_ROLE = (
    *(*_OF_THE_STAY, names.DISCHARGE, names.START, names.END, names.VISIT_DAY, names.KNOWN_AT, names.TIME),
    *(names.ORDERED, names.BACKDATED),
)


def add_times(section: DraftSection, sample: Sample, *, is_result: bool) -> None:
    """Map `time` and `known_at` for facts that are charted as they happen, or add a doubt if nothing says when.

    A result or a note is not known when it is ordered, nor when its stay begins.
    """
    if add_offsets(section, sample):
        return
    columns = section.keys["columns"]
    known_at = sample.time(names.KNOWN_AT)
    if known_at and sample.rows.height and not sample.filled(known_at):
        known_at = None  # or no row would ever be known
    own_times = (names.TIME, names.START) if is_result else (names.TIME, names.ORDERED, names.START)
    time = sample.fullest(sample.times(*own_times))
    if time and sample.rows.height and not sample.filled(time):
        time = None
    if not time and known_at:
        time = sample.fullest([*sample.times(names.ORDERED, names.BACKDATED), known_at])
    if not time and not sample.first(names.STAY_ID):
        time = sample.time(names.VISIT_DAY)
    columns["time"] = time or GAP
    if known_at and known_at != time:
        columns["known_at"] = known_at

    known_roles = {*sample.times(*_EVERY_ROLE), *sample.matching([names.OTHER_TIME, names.ANY_ID])}
    unexplained = [name for name in sample.dates if name not in known_roles]
    if not time:
        section.doubts.append(_no_time(sample))
    elif not known_at and (later := [name for name in unexplained if _may_be_later(sample, name, time)]):
        columns["known_at"] = GAP
        section.doubts.append(f"Its rows may not have been known until {listed(later)}. Fill in or remove `known_at`.")


def _may_be_later(sample: Sample, column: str, time: str) -> bool:
    """Check whether a column's dates can come after those of `time`. Only ISO dates are sure to sort as text."""
    is_iso = all(sample.holds(name, r"^\d{4}-\d\d-\d\d") for name in (column, time))
    return not is_iso or bool((sample.rows[column] > sample.rows[time]).any())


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
    return "It has no dates, so nothing says when its rows were known."
