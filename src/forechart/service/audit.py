"""The audit store. Each row is on disk before its answer is sent, and the file is the owner's alone."""

import hashlib
import sqlite3
import threading
import time
import uuid
from dataclasses import dataclass, fields, replace
from datetime import timedelta
from pathlib import Path

from forechart.errors import InputError
from forechart.service.standing import Encounters

# The results of a call that was scored.
SHOWN = "shown"
SILENT = "silent"  # a card was due, but the service is in silent mode
REPEAT_SUPPRESSED = "repeat suppressed"
HUNG_UP = "the client had hung up"  # a card was due, but nobody would have seen it
BELOW_THRESHOLD = "below the threshold"

MISTIMED = "the model is not meant for this time of the stay"

# The results of a call whose chart the model could not read. Their `detail` says why, and may suggest renames.
UNRECOGNISED_CHART = "the model does not recognise the chart's codes"
INCOMPLETE_FEED = "the feed lacks what the model relies on"
NO_CURRENT_STAY = "no current stay of the kind that the model knows"

_FORMAT_VERSION = 1  # a new table needs no new version, as it is added to any store that lacks it
_OF_PATIENT = "service = ? AND patient = ? AND issuer = ?"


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
    """An SQLite file of audit records, standing cards and used tokens. Any thread may call it."""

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
                CREATE TABLE IF NOT EXISTS standing_cards (
                    service, patient, issuer, card UNIQUE, encounter, since REAL, PRIMARY KEY (service, patient, issuer)
                );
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
        """Append the records in one transaction. Feedback on a card ends its standing."""
        with self._lock, self._connection:
            for record in records:
                self._insert(record)
                if record.kind == "feedback":
                    self._connection.execute(
                        "DELETE FROM standing_cards WHERE card = ? AND service = ? AND issuer = ?",
                        (record.card, record.service, record.issuer),
                    )

    def write_silent_alert(self, record: AuditRecord, repeat_after: timedelta) -> None:
        """Record that a card was due in silent mode, or that it repeats a recent one."""
        with self._lock, self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            is_repeat = self._has_recent(record, SILENT, repeat_after)
            self._insert(replace(record, result=REPEAT_SUPPRESSED if is_repeat else SILENT))

    def issue_card(
        self, record: AuditRecord, encounters: Encounters, repeat_after: timedelta, *, is_due: bool
    ) -> str | None:
        """Record a scored call, and return the uuid of the card that it shows, or None.

        That is the patient's standing card or else, if one `is_due` and none was shown within `repeat_after`, a new
        one. The check and the write are one transaction, so two calls cannot both be first.
        """
        patient, now = (record.service, record.patient, record.issuer), time.time()
        with self._lock, self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            query = f"SELECT card, encounter, since FROM standing_cards WHERE {_OF_PATIENT}"
            card: str | None
            card, encounter, since = self._connection.execute(query, patient).fetchone() or (None, None, now)
            if not (card and encounters.keep_card(encounter, timedelta(seconds=now - since))):
                self._connection.execute(f"DELETE FROM standing_cards WHERE {_OF_PATIENT}", patient)
                if not is_due or self._has_recent(record, SHOWN, repeat_after):
                    self._insert(replace(record, result=REPEAT_SUPPRESSED if is_due else BELOW_THRESHOLD))
                    return None
                card, encounter, since = str(uuid.uuid4()), None, now
            row = (*patient, card, encounter or encounters.current, since)
            self._connection.execute("INSERT OR REPLACE INTO standing_cards VALUES (?, ?, ?, ?, ?, ?)", row)
            self._insert(replace(record, result=SHOWN, card=card))
        return card

    def has_ever_had(self, service: str, result: str) -> bool:
        """Return whether any call of a service has had this result."""
        query = "SELECT 1 FROM records WHERE service = ? AND result = ?"
        with self._lock:
            return self._connection.execute(query, (service, result)).fetchone() is not None

    def close(self) -> None:
        """Close the store, which moves its latest rows from SQLite's side file into the file itself."""
        with self._lock:
            self._connection.close()

    def _has_recent(self, record: AuditRecord, result: str, within: timedelta) -> bool:
        """Return whether a call for the record's service and patient has had this result lately."""
        if not within:
            return False
        query = f"SELECT 1 FROM records WHERE {_OF_PATIENT} AND result = ? AND at > ?"
        parameters = (record.service, record.patient, record.issuer, result, time.time() - within.total_seconds())
        return self._connection.execute(query, parameters).fetchone() is not None

    def _insert(self, record: AuditRecord) -> None:
        values = (time.time(), *(getattr(record, column) for column in _COLUMNS))
        placeholders = ", ".join("?" for _ in values)
        self._connection.execute(f"INSERT INTO records VALUES ({placeholders})", values)
