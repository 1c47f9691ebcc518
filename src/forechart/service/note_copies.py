"""Remember the text of notes between calls, in memory and within a limit."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

MAX_SECONDS_KEPT = 24 * 3600
_MAX_CHARACTERS_KEPT = 128 * 2**20
_CHARACTERS_PER_KEY = 500  # about what a copy takes beside its text


class Caller(NamedTuple):
    """Who is looking at whose chart, on which server."""

    issuer: str
    server: str
    user: str
    patient: str


class CopyKey(NamedTuple):
    caller: Caller
    url: str
    note_digest: bytes  # of the resource that links to it


@dataclass(frozen=True)
class NoteCopy:
    data: str | None  # the plain text in base64, or None if the Binary is in a format that is not read
    size: int  # of the server's answer
    etag: str | None
    checked_at: float

    @property
    def characters(self) -> int:
        return len(self.data or "") + _CHARACTERS_PER_KEY


class NoteCopies:
    """A cache that first forgets the copy that has gone longest without being checked."""

    def __init__(self) -> None:
        self._copies: OrderedDict[CopyKey, NoteCopy] = OrderedDict()
        self._characters = 0

    def get(self, key: CopyKey) -> NoteCopy | None:
        return self._copies.get(key)

    def keep(self, key: CopyKey, new: NoteCopy) -> NoteCopy:
        """Remember a copy, and forget those that are too old or do not fit."""
        self._forget(key)
        self._copies[key] = new
        self._characters += new.characters
        while self._copies:
            oldest_key, oldest = next(iter(self._copies.items()))
            if self._characters <= _MAX_CHARACTERS_KEPT and new.checked_at - oldest.checked_at < MAX_SECONDS_KEPT:
                break
            self._forget(oldest_key)
        return new

    def _forget(self, key: CopyKey) -> None:
        if kept := self._copies.pop(key, None):
            self._characters -= kept.characters
