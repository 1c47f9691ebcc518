"""The store of note vectors. They are patient data, so only its owner can read it."""

import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from forechart.errors import InputError
from forechart.storage import private_folder

CACHE_FILE = "vectors.sqlite"
_MAX_NOTES_IN_MEMORY = 20_000
_LOCK_TIMEOUT_SECONDS = 600  # other processes may be writing to the same cache
_OWNER_ONLY = 0o600
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)

StoredNote = tuple[bytes, bytes]  # its vectors and its spans


class VectorCache:
    """Note vectors by key, in an SQLite file that several processes may share.

    Each write is one transaction, so a killed process leaves no part of a note. With no folder, the cache is in memory
    and holds only the newest notes.
    """

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._lock = threading.Lock()
        path = ":memory:" if folder is None else _private_file(folder)
        self._database = sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS, check_same_thread=False)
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
            if self.folder is None:
                delete_oldest = "DELETE FROM notes WHERE rowid <= (SELECT max(rowid) FROM notes) - ?"
                self._database.execute(delete_oldest, (_MAX_NOTES_IN_MEMORY,))

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            with self._lock, self._database:
                yield
        except sqlite3.DatabaseError as error:
            if self.folder is None or error.sqlite_errorcode not in _DAMAGED:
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
