"""Draft the time zone, from the UTC offsets that the times carry."""

import re
from collections.abc import Iterable
from datetime import datetime
from zoneinfo import ZoneInfo

from forechart.sources.drafting import cells
from forechart.sources.drafting.plan import DraftSection
from forechart.study.section import GAP

TIME_OF_DAY = re.compile(
    r"(?P<local>\d{4}-\d\d-\d\d[T ]\d\d:\d\d)(:\d\d([.,]\d+)?)? ?(?P<offset>Z|UTC|GMT|[+-]\d\d(:?\d\d)?)?"
)
_ENDS_WITH_OFFSET = re.compile(r"\d:\d\d([.,]\d+)? ?([ap]m ?)?(z|utc|gmt|[+-]\d\d(:?\d\d)?)$", re.IGNORECASE)
_HAS_TIME_OF_DAY = re.compile(r"[T ](?!00:00(:00)?(\.0+)?$)\d\d?:\d\d")
# One zone for each common set of rules. Any zone with the same offsets would give the same times.
_ZONES = (
    *("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles", "America/Phoenix"),
    *("America/Anchorage", "Pacific/Honolulu", "America/Halifax", "America/Sao_Paulo", "Europe/London"),
    *("Europe/Berlin", "Europe/Helsinki", "Asia/Jerusalem", "Africa/Johannesburg", "Asia/Riyadh", "Asia/Dubai"),
    *("Asia/Kolkata", "Asia/Bangkok", "Asia/Singapore", "Asia/Tokyo", "Australia/Adelaide", "Australia/Sydney"),
    *("Australia/Brisbane", "Pacific/Auckland"),
)
_MAX_TIMES = 1000


def draft_time_zone(data: DraftSection, times: Iterable[str]) -> None:
    """Add `timezone` to [data] if any of these cells has a UTC offset."""
    timed = sorted({time for time in times if _HAS_TIME_OF_DAY.search(time)})
    with_offsets = [time for time in timed if _ENDS_WITH_OFFSET.search(time)]
    if not with_offsets:
        return
    instants = [instant for time in with_offsets[:: len(with_offsets) // _MAX_TIMES + 1] if (instant := _parsed(time))]
    local = [instant for instant in instants if instant.utcoffset()]
    if zone := _zone_of(local):
        data.keys["timezone"] = zone
        data.remarks.append(f"The times have the UTC offsets of {zone}. Check that `timezone` is the hospital's.")
    elif len(with_offsets) == len(timed):
        data.keys["timezone"] = "UTC"
        data.remarks.append(
            'The times do not show the hospital\'s zone. Set `timezone` to it, such as "America/New_York", '
            "or days will end at midnight UTC."
        )
    else:  # a wrong zone would move some facts against the others
        data.keys["timezone"] = GAP
        data.remarks.append(
            "Some times have a UTC offset and some have none. Fill in `timezone` with the hospital's zone, "
            'such as "America/New_York".'
        )


def _parsed(time: str) -> datetime | None:
    parts = TIME_OF_DAY.match(time)
    if not parts or not parts["offset"]:
        return None
    try:
        return datetime.fromisoformat(parts["local"] + ("Z" if parts["offset"].isalpha() else parts["offset"]))
    except ValueError:
        return None


def _zone_of(instants: list[datetime]) -> str | None:
    """Return the zone that best agrees with the instants' offsets, if it does with nearly all."""

    def agreeing(name: str) -> int:
        return sum(instant.replace(tzinfo=ZoneInfo(name)).utcoffset() == instant.utcoffset() for instant in instants)

    best = max(_ZONES, key=agreeing)
    return best if instants and agreeing(best) >= cells.MOST * len(instants) else None
