"""Resolve references between resources. This takes a first pass, as a target may come anywhere in an export."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from forechart.sources.fhir.attachments import note_text
from forechart.sources.fhir.documents import Entry
from forechart.sources.fhir.resources import (
    Clinical,
    DiagnosticReport,
    DocumentReference,
    Encounter,
    Medication,
    Reference,
    Resource,
)

_STAY_TYPES = {
    "encounter-hosp": "inpatient",  # MIMIC's admissions, whose class says something else
    **dict.fromkeys(["IMP", "ACUTE", "NONAC", "OBSENC", "SS"], "inpatient"),
    "EMER": "emergency",
}
_VOID_STATUSES = ("entered-in-error", "cancelled", "not-done", "planned", "draft", "preparation")
_REFERENCED_TYPES = ("Patient", "Encounter", "Medication")
_INDEXED_TYPES = ("Encounter", "Medication", "DocumentReference", "DiagnosticReport")
_MAX_ENCOUNTER_DEPTH = 8

_NoteKey = tuple[str | None, str | None, bytes]  # subject, encounter and digest of the text


class _NoteCopy(NamedTuple):
    """One copy of a note. The copy known first sorts first, and a document sorts before a report in a tie."""

    known_at: float
    is_report: bool


def is_void(resource: Resource) -> bool:
    """Check whether a resource's status says that it did not happen, or has not happened yet."""
    return resource.status in _VOID_STATUSES or getattr(resource, "doc_status", "") in _VOID_STATUSES


class Links:
    """An index of the medications, encounters and notes in an export, built from one pass over its entries."""

    def __init__(self, entries: Iterable[Entry], encounter_types: Mapping[str, str]) -> None:
        self.medications: dict[str, Medication] = {}
        self._study_stay_types = encounter_types
        self._id_by_urn: dict[str, str] = {}
        self._encounters: set[str] = set()
        self._parent_encounters: dict[str, Reference] = {}
        self._first_copies: dict[_NoteKey, _NoteCopy] = {}

        notes = []
        for entry in entries:
            if entry.full_url.startswith("urn:") and entry.type in _REFERENCED_TYPES:
                self._id_by_urn[entry.full_url] = resource_id(entry, entry.parsed())
            if entry.type not in _INDEXED_TYPES:
                continue
            resource = entry.parsed()
            if is_void(resource):
                continue
            if isinstance(resource, Medication):
                self.medications[resource_id(entry, resource)] = resource
            elif isinstance(resource, Encounter):
                self._index_encounter(resource_id(entry, resource), resource)
            elif isinstance(resource, DocumentReference | DiagnosticReport):
                with suppress(ValueError, LookupError, AssertionError):  # the second pass reports undecodable text
                    digest = _digest(note_text(resource))
                    notes.append((resource.subject, encounter_of(resource), digest, _note_copy(resource)))

        # The notes' references can be resolved only now that every entry has been seen.
        for subject, encounter, digest, copy in notes:
            key = self.id_of(subject), self.id_of(encounter), digest
            self._first_copies[key] = min(copy, self._first_copies.get(key, copy))

    def _index_encounter(self, encounter_id: str, encounter: Encounter) -> None:
        """Record an encounter and the one that it is part of. An emergency visit always stays a stay of its own."""
        stay_type = self.stay_type(encounter)
        if stay_type == "ignore":
            return
        self._encounters.add(encounter_id)
        if encounter.part_of.reference and stay_type != "emergency":
            self._parent_encounters[encounter_id] = encounter.part_of

    def id_of(self, reference: Reference) -> str | None:
        """Return the id of the resource that a reference points to, or None if the reference is empty."""
        url = reference.reference
        return self._id_by_urn.get(url) or _id_in_url(url.split("/_history")[0]) or None

    def has_encounter(self, encounter: str | None) -> bool:
        return encounter in self._encounters

    def stay_of(self, encounter: str | None) -> str | None:
        """Return the id of the outermost encounter that contains this one, as an admission contains an ICU stay."""
        for _ in range(_MAX_ENCOUNTER_DEPTH):
            if encounter not in self._parent_encounters:
                break
            parent = self.id_of(self._parent_encounters[encounter])
            if parent not in self._encounters:
                break
            encounter = parent
        return encounter

    def stay_type(self, encounter: Encounter) -> str:
        """Classify an encounter by its class or an identifier's system. The study's types override the defaults."""
        for stay_types in (self._study_stay_types, _STAY_TYPES):
            for name, stay_type in stay_types.items():
                if name == encounter.class_.code:
                    return stay_type
                if any(identifier.system.endswith(name) for identifier in encounter.identifier):
                    return stay_type
        return "outpatient"

    def is_later_copy(self, resource: DocumentReference | DiagnosticReport, text: str) -> bool:
        """Check whether the other type of resource held the same note first.

        A note that is both a document and a report counts once, as whichever was known first.
        """
        key = self.id_of(resource.subject), self.id_of(encounter_of(resource)), _digest(text)
        return self._first_copies[key].is_report != isinstance(resource, DiagnosticReport)


def resource_id(entry: Entry, resource: Resource) -> str:
    """Return a resource's id, or else the id in its Bundle entry's URL, or else an empty string."""
    return resource.id or _id_in_url(entry.full_url)


def encounter_of(resource: Clinical) -> Reference:
    """Return the reference to a resource's encounter, which a DocumentReference keeps in its context."""
    if isinstance(resource, DocumentReference) and resource.context.encounter:
        return resource.context.encounter[0]
    return resource.encounter


def _id_in_url(url: str) -> str:
    return url.rpartition("/")[2].removeprefix("urn:uuid:")


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _note_copy(resource: DocumentReference | DiagnosticReport) -> _NoteCopy:
    """Describe one copy of a note. One with no readable time sorts last."""
    is_report = isinstance(resource, DiagnosticReport)
    time_text = resource.issued if isinstance(resource, DiagnosticReport) else resource.date
    try:
        known_at = datetime.fromisoformat(time_text or "")
        return _NoteCopy(known_at.replace(tzinfo=known_at.tzinfo or UTC).timestamp(), is_report)
    except (ValueError, OverflowError):
        return _NoteCopy(float("inf"), is_report)
