"""Find each note's text, also where it lies in a Binary of the export, and tell which notes repeat another."""

import hashlib
from collections import defaultdict
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from forechart.errors import InputError
from forechart.reading.rows import MAX_NOTE_CHARACTERS
from forechart.sources.fhir import resources as r
from forechart.sources.fhir.attachments import UNDECODABLE, attachments_of, inline_text, linked_attachments, note_text
from forechart.sources.fhir.datatypes import Attachment, Reference
from forechart.sources.fhir.documents import Entry
from forechart.sources.fhir.versions import timestamp
from forechart.timeline import Ledger

if TYPE_CHECKING:
    from forechart.sources.fhir.links import Links

LINKED_TEXT = "text only behind a URL"
NO_TEXT = "no text, HTML or RTF attachment"
_MIN_FRACTION_UNREAD = 0.1

Noted = r.DocumentReference | r.DiagnosticReport
_NoteKey = tuple[str | None, str | None, bytes]  # subject, encounter and digest of the text


class _Copy(NamedTuple):
    """One copy of a note. The copy known first sorts first, and a document sorts before a report in a tie."""

    known_at: float
    is_report: bool


class NoteIndex:
    """The notes of an export. Only digests are kept, so memory does not grow with their text."""

    def __init__(self) -> None:
        self._unresolved: list[tuple[Reference, Reference, bytes, _Copy]] = []
        self._linking: list[tuple[Entry, Noted]] = []
        self._binary_digests: dict[str, bytes] = {}
        self._first_copies: dict[_NoteKey, _Copy] = {}
        self._waiting: defaultdict[str, list[Entry]] = defaultdict(list)  # by the id of their Binary

    def add(self, entry: Entry, resource: Noted | r.Binary) -> None:
        with suppress(*UNDECODABLE):  # the second pass reports that
            if isinstance(resource, r.Binary):
                if text := inline_text([as_attachment(resource)]):
                    self._binary_digests[entry.id] = _digest(text)
            elif is_only_linked(resource):
                self._linking.append((entry, resource))
            else:
                self._add_copy(resource, _digest(note_text(resource)))

    def _add_copy(self, resource: Noted, digest: bytes) -> None:
        is_report = isinstance(resource, r.DiagnosticReport)
        known_at = timestamp(resource.issued if isinstance(resource, r.DiagnosticReport) else resource.date)
        self._unresolved.append(
            (resource.subject, resource.own_encounter, digest, _Copy(known_at or float("inf"), is_report))
        )

    def extend(self, later: "NoteIndex") -> None:
        """Add the index of later entries. Neither may have been resolved."""
        self._unresolved += later._unresolved
        self._linking += later._linking
        self._binary_digests |= later._binary_digests

    def resolve(self, links: "Links") -> None:
        """Match the notes with their subjects, encounters and Binary resources, once all entries have been added."""
        for entry, resource in self._linking:
            if binary := self.binary_of(resource, links):
                self._waiting[binary].append(entry)
                self._add_copy(resource, self._binary_digests[binary])
        for subject, encounter, digest, copy in self._unresolved:
            key = links.patient_of(subject), links.id_of(encounter, "Encounter"), digest
            self._first_copies[key] = min(copy, self._first_copies.get(key, copy))
        self._linking, self._unresolved = [], []

    def binary_of(self, resource: Noted, links: "Links") -> str | None:
        """Return the id of the Binary in the export that holds a note's text, if it has none of its own."""
        if not is_only_linked(resource):
            return None
        ids = (
            links.id_of(Reference(reference=attachment.url), "Binary") for attachment in linked_attachments(resource)
        )
        return next((binary for binary in ids if binary in self._binary_digests), None)

    def entries_linking(self, binary: str) -> list[Entry]:
        return self._waiting.get(binary, [])

    def is_later_copy(self, resource: Noted, text: str, links: "Links") -> bool:
        """Check whether the other type of resource held the same note first.

        A note that is both a document and a report counts once, as whichever was known first.
        """
        key = links.patient_of(resource.subject), links.id_of(resource.own_encounter, "Encounter"), _digest(text)
        first = self._first_copies.get(key)
        return first is not None and first.is_report != isinstance(resource, r.DiagnosticReport)


def is_only_linked(resource: Noted) -> bool:
    """Check whether a note's attachments have a URL, and no text of their own."""
    attachments = attachments_of(resource)
    if not any(attachment.url for attachment in attachments):
        return False
    with suppress(*UNDECODABLE):
        return not inline_text(attachments)
    return False


def has_many_unread_notes(ledger: Ledger) -> bool:
    """Check whether a tenth or more of an export's documents had no text that could be read."""
    documents = ledger.tables.get("DocumentReference")
    unread = sum(documents.dropped.get(reason, 0) for reason in (LINKED_TEXT, NO_TEXT)) if documents else 0
    return documents is not None and unread >= max(1, _MIN_FRACTION_UNREAD * documents.read)


def as_attachment(binary: r.Binary) -> Attachment:
    return Attachment.model_validate({"contentType": binary.content_type or "text/plain", "data": binary.data})


def checked_text(entry: Entry, resource: Noted, binary: r.Binary | None) -> str:
    """Return a note's text. Raise an InputError if it cannot be decoded or is too long."""
    place = f"{entry.source}, resource {entry.number}"
    try:
        text = (binary and inline_text([as_attachment(binary)])) or note_text(resource)
    except UNDECODABLE:
        raise InputError(
            f"{place}: an attachment is not base64 text in its stated charset.", "Mend or remove it."
        ) from None
    if len(text) > MAX_NOTE_CHARACTERS:
        raise InputError(f"{place}: a note has more than {MAX_NOTE_CHARACTERS:,} characters.", "Remove it.")
    return text


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()
