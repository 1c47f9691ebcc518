"""Draft the tables that have no dates, and count their times from the start of a stay, as eICU's do."""

from forechart.reading.headers import normalise_name
from forechart.sources.drafting import cells, names
from forechart.sources.drafting.plan import DraftSection, quoted
from forechart.sources.drafting.samples import Sample, is_named_like
from forechart.study.section import GAP

EICU_STAY_ID = "patientunitstayid"

_WHEN_KNOWN = r".*(entered|entry|revised)offset"
_WHEN_ENDED = r".*(stop|end|discharge|resolved)offset"
_UNITS = {"second": "seconds", "minute": "minutes", "hour": "hours", "day": "days"}


def add_offsets(section: DraftSection, sample: Sample) -> bool:
    """Map `time` and `known_at` to offsets, and return whether the table has any.

    Only eICU is known to count from the start of a stay. Elsewhere an "hour" may be the hour of the day.
    """
    offsets = [name for name in sample.matching([names.OFFSET]) if sample.holds(name, cells.NUMBER)]
    offsets = [name for name in offsets if not is_named_like(name, _WHEN_ENDED)]
    if sample.dates or not offsets:
        return False
    known_at = next((name for name in offsets if is_named_like(name, _WHEN_KNOWN)), None)
    time = next((name for name in offsets if name != known_at), offsets[0])
    section.keys["columns"] |= {"time": time} | ({"known_at": known_at} if known_at not in (None, time) else {})
    is_eicu = sample.first([EICU_STAY_ID])
    units = (unit for word, unit in _UNITS.items() if word in normalise_name(time))
    section.keys["offsets"] = next(units, "minutes" if is_eicu else GAP)
    if not is_eicu:
        section.doubts.append(f"It has no dates. Check that {quoted(time)} counts from the start of its stay.")
    return True


def draft_eicu_stays(sample: Sample) -> DraftSection | None:
    """Draft the stays of eICU's table of patients. They have no dates to order them by, so each is its own subject."""
    stay_id, end = sample.first([EICU_STAY_ID]), sample.first(["unitdischargeoffset"])
    if not stay_id or not end:
        return None
    died = {"died": status} if (status := sample.first(["unitdischargestatus"])) else {}
    keys = {"columns": {"stay_id": stay_id, "end": end, **died}, "offsets": "minutes", "stay_type": "icu"}
    return DraftSection("stays", {**sample.place, **keys})
