"""Choose the current version of each resource, where an export holds several or deletes one."""

import hashlib
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from forechart.sources.fhir.documents import DELETION, Entry, field_of

# A version with one of these statuses comes after one without, where nothing else orders them.
_FINALITY = {
    **dict.fromkeys(["final", "finished", "completed", "stopped"], 1),
    **dict.fromkeys(["amended", "corrected", "appended"], 2),
    **dict.fromkeys(["entered-in-error", "cancelled"], 3),
}
_FACT_FIELDS = (
    *("code", "value", "component", "content", "conclusion", "presentedForm", "medication", "item"),
    *("subject", "verificationStatus", "class", "period"),
)

_Key = tuple[str, str]  # type and id


class _Version(NamedTuple):
    position: int  # among all entries
    number: int | None
    updated: float | None
    finality: int
    digest: bytes  # of what it says


# What an entry says of a resource: one of its versions, or when it was deleted.
Mention = tuple[_Key, _Version | float]


def timestamp(text: str | None) -> float | None:
    """Parse an instant, only to put it in order with others."""
    try:
        instant = datetime.fromisoformat(text or "")
        return instant.replace(tzinfo=instant.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None


def _version_of(entry: Entry, position: int) -> _Version:
    number = field_of(entry.content, "meta", "versionId")
    facts = sorted((name, repr(value)) for name, value in entry.content.items() if name.startswith(_FACT_FIELDS))
    return _Version(
        position,
        int(number[:30]) if number.isdecimal() else None,
        timestamp(field_of(entry.content, "meta", "lastUpdated")),
        _FINALITY.get(str(entry.content.get("status")), 0),
        hashlib.blake2b(repr(facts).encode(), digest_size=8).digest(),
    )


def mention_in(entry: Entry, position: int) -> Mention | None:
    """Return what `Versions` needs of an entry, or None if it is of a resource with no id."""
    if entry.type != DELETION:
        return ((entry.type, entry.id), _version_of(entry, position)) if entry.id else None
    path, _, resource_id = str(entry.content["url"]).split("/_history")[0].rpartition("/")
    deleted_at = timestamp(field_of(entry.content, "meta", "lastUpdated")) or float("inf")
    return (path.rpartition("/")[2], resource_id), deleted_at


def _is_later(version: _Version, other: _Version) -> bool | None:
    """Compare two versions by number, then by time, then by status. Return None if nothing orders them."""
    for own, others in (
        (version.number, other.number),
        (version.updated, other.updated),
        (version.finality, other.finality),
    ):
        if own is not None and others is not None and own != others:
            return own > others
    return None


class Versions:
    """The current version of each resource, found in one pass over an export."""

    def __init__(self) -> None:
        self.all_are_current = True
        self._current: dict[_Key, _Version] = {}
        self._revised: set[_Key] = set()
        self._unordered: set[_Key] = set()
        self._deleted_at: dict[_Key, float] = {}

    def add(self, mentions: Iterable[Mention]) -> None:
        """Record versions and deletions, in the order of the export."""
        for key, said in mentions:
            if isinstance(said, _Version):
                self._add(key, said)
            else:
                self.all_are_current = False
                self._deleted_at[key] = max(said, self._deleted_at.get(key, said))

    def _add(self, key: _Key, version: _Version) -> None:
        other = self._current.setdefault(key, version)
        if other is version:
            return
        self.all_are_current = False
        is_later = _is_later(version, other)
        if version.digest != other.digest:
            self._revised.add(key)
            if is_later is None:
                self._unordered.add(key)
        if is_later or (is_later is None and version.digest != other.digest):
            self._current[key] = version

    def is_deleted(self, resource_type: str, resource_id: str) -> bool:
        """Check whether a resource was deleted, and not created again afterwards."""
        key = resource_type, resource_id
        if key not in self._deleted_at:
            return False
        version = self._current.get(key)
        return version is None or version.updated is None or version.updated <= self._deleted_at[key]

    def reason_to_drop(self, entry: Entry, position: int) -> str | None:
        """Return why an entry is not the current version of its resource, or None if it is."""
        key = entry.type, entry.id
        if self.all_are_current or key not in self._current:
            return None
        if self.is_deleted(*key):
            return "deleted later"
        if self._current[key].position == position:
            return None
        return "an earlier version of a resource" if key in self._revised else "repeats a resource"

    def was_revised(self, entry: Entry) -> bool:
        """Check whether another version of the resource said something else."""
        return (entry.type, entry.id) in self._revised

    def is_unordered(self, entry: Entry) -> bool:
        return (entry.type, entry.id) in self._unordered
