"""The audit store. Each row is on disk before its answer is sent, and the file is the owner's alone."""

import hashlib
import sqlite3
import threading
import time
from dataclasses import asdict, dataclass, fields, replace
from datetime import timedelta
from pathlib import Path

from forechart.errors import InputError

# The results of a call that was scored.
SHOWN = "shown"
SILENT = "silent"  # a card was due, but the service is in silent mode
REPEAT_SUPPRESSED = "repeat suppressed"
BELOW_THRESHOLD = "below the threshold"

# The results of a call whose chart the model could not read. Their `detail` says why, and may suggest renames.
UNRECOGNISED_CHART = "the model does not recognise the chart's codes"
INCOMPLETE_FEED = "the feed lacks what the model relies on"

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class AuditRecord:
    """One row of the audit store. The fields are its columns, in order, after the time `at`."""

    kind: str  # view, refusal or feedback
    result: str = ""
    service: str | None = None
    status: int = 200
    issuer: str | None = None
    user: str | None = None
    patient: str | None = None
    hook_instance: str | None = None
    card: str | None = None
    model: str | None = None  # a fingerprint
    prediction_time: str | None = None
    scores: str | None = None  # JSON, by label
    deciles: str | None = None  # JSON: how many scores fell in each decile of those in tuning
    detail: str | None = None


_COLUMNS = [field.name for field in fields(AuditRecord)]


class AuditStore:
    """An SQLite file of audit records and of the tokens that have been used. Any thread may call it."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        path.touch(mode=0o600)
        path.chmod(0o600)  # SQLite gives its side files the same mode
        self._lock = threading.Lock()
        self._connection = sqlite3.connect(path, timeout=5, check_same_thread=False)
        try:
            (version,) = self._connection.execute("PRAGMA user_version").fetchone()
            if version > _FORMAT_VERSION:
                raise InputError(f"{path} was written by a newer forechart.", "Upgrade forechart.")
            self._connection.executescript(f"""
                PRAGMA journal_mode = WAL;
                PRAGMA synchronous = FULL;
                PRAGMA user_version = {_FORMAT_VERSION};
                CREATE TABLE IF NOT EXISTS records (at REAL, {", ".join(_COLUMNS)});
                CREATE INDEX IF NOT EXISTS by_patient ON records (service, patient, at);
                CREATE TABLE IF NOT EXISTS tokens (token BLOB PRIMARY KEY, expires REAL);
                CREATE INDEX IF NOT EXISTS by_expiry ON tokens (expires);
            """)
        except sqlite3.DatabaseError:
            raise InputError(f"{path} is not an audit store.", "Give `audit` another path.") from None

    def record_token_use(self, issuer: str, token_id: str, expires: float) -> bool:
        """Remember a token until it expires, and return whether this is its first use."""
        digest = hashlib.sha256(ascii((issuer, token_id)).encode()).digest()
        with self._lock, self._connection:
            self._connection.execute("DELETE FROM tokens WHERE expires < ?", (time.time(),))
            inserted = self._connection.execute("INSERT OR IGNORE INTO tokens VALUES (?, ?)", (digest, expires))
            return inserted.rowcount == 1

    def write(self, *records: AuditRecord) -> None:
        """Append the records in one transaction."""
        with self._lock, self._connection:
            for record in records:
                self._insert(record)

    def write_unless_repeated(self, record: AuditRecord, within: timedelta) -> bool:
        """Record an alert, or that it repeats a recent one, and return whether it is new.

        The check and the write are one transaction, so two calls cannot both be first.
        """
        query = "SELECT 1 FROM records WHERE service = ? AND patient = ? AND at > ? AND issuer = ? AND result = ?"
        with self._lock, self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            since = time.time() - within.total_seconds()
            parameters = (record.service, record.patient, since, record.issuer, record.result)
            is_new = self._connection.execute(query, parameters).fetchone() is None
            self._insert(record if is_new else replace(record, result=REPEAT_SUPPRESSED, card=None))
        return is_new

    def _insert(self, record: AuditRecord) -> None:
        values = (time.time(), *asdict(record).values())
        placeholders = ", ".join("?" for _ in values)
        self._connection.execute(f"INSERT INTO records VALUES ({placeholders})", values)
