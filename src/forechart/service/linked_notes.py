"""Fetch the text of notes that a chart gives as links to Binary resources, and remember it between calls.

A copy is used only for the client, server, user and patient that it was fetched for, and only while the note that
links to it is unchanged. Unless the link pins the text, the server is asked each time whether the copy is current.
"""

import asyncio
import base64
import copy
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Any

import httpx

from forechart.service.fhir_client import Answer, FhirSession, concurrently, incomplete_chart
from forechart.service.fhir_settings import FhirSettings
from forechart.service.note_copies import MAX_SECONDS_KEPT, Caller, CopyKey, NoteCopies, NoteCopy
from forechart.service.protocol import Refusal
from forechart.sources.fhir import resources as r
from forechart.sources.fhir.attachments import UNDECODABLE, attachments_of, inline_text, is_text, linked_attachments
from forechart.sources.fhir.datatypes import Attachment
from forechart.sources.fhir.documents import Entry
from forechart.sources.fhir.events import note_row
from forechart.sources.fhir.notes import Noted, as_attachment, is_only_linked
from forechart.sources.fhir.statuses import reason_to_drop
from forechart.study.section import duration

_BINARY_PATH = re.compile(r"(?:^|/)Binary/(?P<id>[^/]+)(?P<version>/_history/[^/]+)?$")
# When a call runs out of time, its notes are still fetched, and its retry uses them without asking again.
_BACKGROUND_SECONDS = 120
_MAX_BACKGROUND_CHARTS = 4
_SLOW_CHART_SECONDS = 300


@dataclass(frozen=True)
class _Note:
    """A note whose text is behind links, or in a format that is not read."""

    position: int  # in the chart
    entry: Entry
    resource: Noted
    type: str


@dataclass(frozen=True)
class NotesRead:
    """A chart with its linked notes inline, and the type of each note whose text could not be read."""

    resources: list[Entry]
    unread: list[str]


class LinkedNotes:
    """Follows the links of one service's notes. It belongs to one event loop."""

    def __init__(self, settings: FhirSettings, is_needed: Callable[[str], bool]) -> None:
        """`is_needed` says whether notes of a type can change the model's score."""
        self._settings, self._is_needed = settings, is_needed
        self._reuse_seconds = duration(settings.reuse_notes_for).total_seconds()
        self._copies = NoteCopies()
        self._background: dict[Caller, asyncio.Task[Any]] = {}
        self._slow_since: dict[Caller, float] = {}  # when the call began that ran out of time, until one succeeds

    async def inline(self, chart: list[Entry], caller: Caller, session: FhirSession, deadline: float) -> NotesRead:
        """Put each linked note's text into its resource. If this is cancelled, the fetching goes on for a while."""
        candidates = [(at, entry) for at, entry in enumerate(chart) if _may_lack_text(entry)]
        if not candidates:
            return NotesRead(chart, [])
        began = asyncio.get_running_loop().time()
        notes = await asyncio.to_thread(self._without_text, candidates, chart)
        if earlier := self._background.pop(caller, None):
            earlier.cancel()  # what it has fetched is kept, and this call fetches the rest
        job = asyncio.create_task(self._read_all(notes, list(chart), caller, session, deadline + _BACKGROUND_SECONDS))
        job.add_done_callback(lambda done: done.cancelled() or done.exception())  # or asyncio would log the error
        try:
            read = await asyncio.shield(job)
        except asyncio.CancelledError:
            self._continue_in_background(job, caller, began)
            raise
        self._slow_since.pop(caller, None)
        return read

    def _without_text(self, candidates: Sequence[tuple[int, Entry]], chart: list[Entry]) -> list[_Note]:
        """Return the notes that the model needs, and of which the reader would find no text in the chart as it is."""
        binaries, notes = {entry.id for entry in chart if entry.type == "Binary"}, []
        for position, entry in candidates:
            resource = entry.parsed()
            if not isinstance(resource, Noted) or reason_to_drop(entry, resource):
                continue
            attachments = attachments_of(resource)
            links = (_BINARY_PATH.search(attachment.url) for attachment in attachments)
            is_in_chart = any(link and link["id"] in binaries for link in links)
            is_contained = any(part.type == "Binary" for part in entry.contained(resource))
            is_other_format = not any(attachment.data and is_text(attachment) for attachment in attachments)
            if not is_in_chart and not is_contained and (is_other_format or is_only_linked(resource)):
                notes.append(_Note(position, entry, resource, note_row(resource, "")["value"] or "note"))
        return [note for note in notes if self._is_needed(note.type)]

    def _continue_in_background(self, job: asyncio.Task[Any], caller: Caller, began: float) -> None:
        self._background = {other: task for other, task in self._background.items() if not task.done()}
        self._slow_since = {other: at for other, at in self._slow_since.items() if began - at < _SLOW_CHART_SECONDS}
        self._slow_since.setdefault(caller, began)
        if caller in self._background or len(self._background) >= _MAX_BACKGROUND_CHARTS:
            job.cancel()
        else:
            self._background[caller] = job

    async def _read_all(
        self, notes: list[_Note], chart: list[Entry], caller: Caller, session: FhirSession, deadline: float
    ) -> NotesRead:
        unread = []

        async def work(waiting: Iterator[_Note]) -> None:
            for note in waiting:
                if entry := await self._read(note, caller, session, deadline):
                    chart[note.position] = entry
                elif _is_lost(note):
                    unread.append(note.type)

        async with asyncio.timeout_at(deadline):
            waiting = iter(notes)
            await concurrently(work(waiting) for _ in range(min(len(notes), session.connections)))
        return NotesRead(chart, sorted(unread))

    async def _read(self, note: _Note, caller: Caller, session: FhirSession, deadline: float) -> Entry | None:
        """Return a note with the text of its first link that gives any, or None if none does."""
        failure = None
        for attachment in filter(is_text, linked_attachments(note.resource)):
            try:
                url = _binary_url(attachment.url, session)
            except Refusal as refusal:
                if session.server is None or not self._settings.accepts_unread(note.type):
                    failure = refusal
                continue
            found = await self._current_copy(note, attachment, url, caller, session, deadline)
            if isinstance(found, Answer):
                if found.status != HTTPStatus.FORBIDDEN or not self._settings.accepts_suppressed(note.entry.type):
                    failure = incomplete_chart(f"the FHIR server answered {found.status} for a note's Binary")
            elif found.data:
                return _with_text(note, attachment, found.data)
        if failure:
            raise failure
        return None

    async def _current_copy(
        self,
        note: _Note,
        attachment: Attachment,
        url: httpx.URL,
        caller: Caller,
        session: FhirSession,
        deadline: float,
    ) -> NoteCopy | Answer:
        """Return the Binary's text as it is now, or the server's answer if that gives none."""
        now = asyncio.get_running_loop().time()
        key = CopyKey(caller, str(url), hashlib.blake2b(json.dumps(note.entry.content).encode()).digest())
        kept = self._copies.get(key)
        if kept and now - kept.checked_at < self._seconds_trusted(note, attachment, caller, now):
            session.count_bytes(kept.size)
            return kept
        headers = {"If-None-Match": kept.etag} if kept and kept.etag else {}
        answer = await session.get(url, deadline, headers)
        if answer.status == HTTPStatus.NOT_ACCEPTABLE:
            answer = await session.get(url, deadline, {**headers, "Accept": "text/*, application/*"})
        if kept and answer.status == HTTPStatus.NOT_MODIFIED:
            session.count_bytes(kept.size)
            return self._copies.keep(key, replace(kept, checked_at=now))
        if answer.status != HTTPStatus.OK:
            return answer
        data = await asyncio.to_thread(_plain_text_data, answer, attachment)
        return self._copies.keep(key, NoteCopy(data, len(answer.body), answer.headers.get("etag"), now))

    def _seconds_trusted(self, note: _Note, attachment: Attachment, caller: Caller, now: float) -> float:
        """Return for how long a copy is used without asking the server."""
        if "/_history/" in attachment.url or _raw_attachment(note.entry.content, note.resource, attachment).get("hash"):
            return MAX_SECONDS_KEPT
        since_slow_call = now - self._slow_since.get(caller, now)
        return max(self._reuse_seconds, min(since_slow_call, _SLOW_CHART_SECONDS))


def _may_lack_text(entry: Entry) -> bool:
    """Check a resource's raw JSON for attachments, other than the usual one of inline plain text."""
    if entry.type not in ("DocumentReference", "DiagnosticReport"):
        return False
    match entry.content.get("content" if entry.type == "DocumentReference" else "presentedForm"):
        case [{"attachment": {"contentType": "text/plain", "data": str(data)}}]:
            return not data
        case attachments:
            return bool(attachments)


def _is_lost(note: _Note) -> bool:
    """Return whether a note with no readable attachment is missed. A lab's report is read from its results."""
    if isinstance(note.resource, r.DiagnosticReport):
        return not note.resource.conclusion.strip() and not note.resource.result
    return True


def _binary_url(link: str, session: FhirSession) -> httpx.URL:
    """Resolve a link to a Binary. The token is not sent to any other address that a chart may hold."""
    if session.server is None:
        raise incomplete_chart("some notes are links, and no allow-listed FHIR server is named")
    url = session.resolve(link)
    if not _BINARY_PATH.search(url.path):
        raise incomplete_chart("a note's link is not to a Binary")
    return url


def _plain_text_data(answer: Answer, link: Attachment) -> str | None:
    """Read a Binary, served raw or as a resource, as the FHIR reader would. Return None for a format that it skips."""
    content_type = answer.headers.get("content-type", "")
    stated_type = (link.content_type if "content_type" in link.model_fields_set else content_type).lower()
    if "json" in content_type or (not content_type and answer.body.startswith(b'{"')):
        resource = answer.resource("a note's Binary")
        binary = Entry("notes", 1, "Binary", resource).parsed()
        if resource.get("resourceType") != "Binary" or not isinstance(binary, r.Binary):
            raise incomplete_chart("a note's link gave something other than a Binary")
        attachment = as_attachment(binary)
    elif answer.body.startswith(b"%PDF-"):  # whatever it is labelled
        return None
    elif "html" in content_type.lower() and "html" not in stated_type:
        raise incomplete_chart("a note's link gave a web page, as a proxy that wants a login does")
    else:
        # The link's own type may say more, such as the charset.
        says_less = content_type in ("", "application/octet-stream") or link.content_type.startswith(content_type)
        data = base64.b64encode(answer.body).decode()
        attachment = link.model_copy(update={"data": data} | ({} if says_less else {"content_type": content_type}))
    if not is_text(attachment):
        return None
    try:
        return base64.b64encode(inline_text([attachment]).encode()).decode()
    except UNDECODABLE:
        raise incomplete_chart("a note's Binary is not text in its stated charset") from None


def _raw_attachment(content: dict[str, Any], resource: Noted, attachment: Attachment) -> dict[str, Any]:
    """Return the JSON of one of a resource's attachments."""
    position = attachments_of(resource).index(attachment)
    is_report = isinstance(resource, r.DiagnosticReport)
    raw: dict[str, Any] = (
        content["presentedForm"][position] if is_report else content["content"][position]["attachment"]
    )
    return raw


def _with_text(note: _Note, attachment: Attachment, data: str) -> Entry:
    name = "presentedForm" if isinstance(note.resource, r.DiagnosticReport) else "content"
    content = {**note.entry.content, name: copy.deepcopy(note.entry.content[name])}
    _raw_attachment(content, note.resource, attachment).update(contentType="text/plain", data=data, url="")
    return replace(note.entry, content=content)
