"""The store of note vectors. They are patient data, so only its owner can read it."""

import sqlite3
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from forechart.errors import InputError
from forechart.storage import private_folder

CACHE_FILE = "vectors.sqlite"
_MAX_BYTES_IN_MEMORY = 512 * 2**20
_BYTES_PER_ENTRY = 300  # its key, and Python's own
_LOCK_TIMEOUT_SECONDS = 600  # other processes may be writing to the same cache
_OWNER_ONLY = 0o600
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)

StoredNote = tuple[bytes, bytes]  # its vectors and its spans


class MemoryCache:
    """Note vectors by key, in memory. When it is full, the notes that were used longest ago are forgotten."""

    folder = None

    def __init__(self, max_bytes: int = _MAX_BYTES_IN_MEMORY) -> None:
        self._free_bytes = max_bytes
        self._notes = OrderedDict[bytes, StoredNote]()
        self._lock = threading.Lock()

    def read(self, keys: Sequence[bytes]) -> dict[bytes, StoredNote]:
        """Return those of the notes that the cache has."""
        with self._lock:
            found = {key: self._notes[key] for key in keys if key in self._notes}
            for key in found:
                self._notes.move_to_end(key)
        return found

    def write(self, notes: Mapping[bytes, StoredNote]) -> None:
        with self._lock:
            for key, note in notes.items():
                if key not in self._notes:
                    self._notes[key] = note
                    self._free_bytes -= _size(note)
            while self._free_bytes < 0:
                self._free_bytes += _size(self._notes.popitem(last=False)[1])


def _size(note: StoredNote) -> int:
    return _BYTES_PER_ENTRY + sum(map(len, note))


class VectorCache:
    """Note vectors by key, in an SQLite file that several processes may share.

    Each write is one transaction, so a killed process leaves no part of a note.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = threading.Lock()
        self._database = sqlite3.connect(_private_file(folder), timeout=_LOCK_TIMEOUT_SECONDS, check_same_thread=False)
        with self._transaction():
            self._database.execute("CREATE TABLE IF NOT EXISTS notes (key BLOB PRIMARY KEY, vectors BLOB, spans BLOB)")

    def read(self, keys: Sequence[bytes]) -> dict[bytes, StoredNote]:
        """Return those of the notes that the cache has."""
        select = "SELECT vectors, spans FROM notes WHERE key = ?"
        with self._transaction():
            return {key: row for key in keys if (row := self._database.execute(select, (key,)).fetchone())}

    def write(self, notes: Mapping[bytes, StoredNote]) -> None:
        rows = [(key, *note) for key, note in notes.items()]
        with self._transaction():
            self._database.executemany("INSERT OR IGNORE INTO notes VALUES (?, ?, ?)", rows)

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            with self._lock, self._database:
                yield
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode not in _DAMAGED:
                raise
            raise InputError(
                f"{self.folder / CACHE_FILE} is damaged.", "Delete it, and the notes will be encoded again."
            ) from None


def _private_file(folder: Path) -> Path:
    """Create the cache's file if need be, and make it owner-only. SQLite gives its journal the same mode."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and cannot hold a cache.", "Give a folder.")
    # A folder that has other uses, such as a project's, keeps its own permissions.
    if not folder.exists() or all(entry.name.startswith(CACHE_FILE) for entry in folder.iterdir()):
        private_folder(folder)
    path = folder / CACHE_FILE
    path.touch(mode=_OWNER_ONLY)
    path.chmod(_OWNER_ONLY)
    return path


@dataclass(frozen=True)
class CacheUse:
    """A cache that one command uses, with the keys of the notes that it has encoded and of those that it has found."""

    cache: VectorCache
    encoded: set[bytes] = field(default_factory=set)
    found: set[bytes] = field(default_factory=set)

    @property
    def summary(self) -> str:
        return f"Notes: {len(self.encoded):,} encoded, {len(self.found - self.encoded):,} reused from the cache."


_use: ContextVar[CacheUse | None] = ContextVar("cache_use", default=None)


@contextmanager
def using_cache(folder: Path) -> Iterator[CacheUse]:
    """Keep every encoder's vectors in `folder` within the block, whichever cache it was loaded with."""
    with closing(VectorCache(folder)) as cache:
        token = _use.set(use := CacheUse(cache))
        try:
            yield use
        finally:
            _use.reset(token)


def current_use() -> CacheUse | None:
    """Return what the enclosing `using_cache` yields, or None."""
    return _use.get()
