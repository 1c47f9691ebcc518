"""Note vectors, each made once. They are patient data, so the cache is the owner's alone."""

import hashlib
import sqlite3
import threading
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from forechart.notes.config import EncoderConfig
from forechart.progress import step
from forechart.storage import file_fingerprint, fingerprint, private_folder
from forechart.study.models import ModelSettings

if TYPE_CHECKING:
    from forechart.notes.encoder import TextEncoder

_CHARACTERS_PER_COMMIT = 400_000
_NOTES_HELD_IN_MEMORY = 20_000


@dataclass(frozen=True)
class EncodedNote:
    vectors: NDArray[np.float16]  # chunks, width
    spans: NDArray[np.int32]  # chunks, 2: where each lies in the text


def encoder_config(settings: ModelSettings) -> EncoderConfig:
    return EncoderConfig(
        source=settings.encoder,
        revision=settings.encoder_revision,
        chunk_tokens=settings.chunk_tokens,
        pooling=settings.text_pooling,
        precision=settings.precision,
    )


class NoteVectors:
    """Vectors by the content of a note and the recipe of its encoder. With no folder, only in memory."""

    def __init__(self, encoder: "TextEncoder", folder: Path | None = None) -> None:
        self.encoder = encoder
        self._folder = folder
        settings = encoder.config.model_dump(exclude={"source", "revision"})
        code = [file_fingerprint(path) for path in sorted(Path(__file__).parent.glob("*.py"))]
        self._key_prefix = fingerprint(settings, code).encode()
        self._lock = threading.Lock()
        path: Path | str = ":memory:"
        if folder is not None:
            path = private_folder(folder) / "vectors.sqlite"
            path.touch(mode=0o600)
        self._store = sqlite3.connect(path, timeout=600, check_same_thread=False)
        self._store.execute("CREATE TABLE IF NOT EXISTS notes (key BLOB PRIMARY KEY, vectors BLOB, spans BLOB)")

    @classmethod
    def load(cls, config: EncoderConfig, folder: Path | None) -> Self:
        from forechart.notes.encoder import TextEncoder  # slow to import, and a model may read no notes

        return cls(TextEncoder.load(config), folder)

    @classmethod
    def for_settings(cls, settings: ModelSettings, folder: Path | None) -> Self:
        return cls.load(encoder_config(settings), folder)

    def __reduce__(self) -> tuple[Any, ...]:
        """A cluster's worker gets the config, and loads the encoder once."""
        return _loaded_once, (self.encoder.config, self._folder)

    def __call__(self, texts: list[str]) -> list[EncodedNote]:
        with self._lock:
            known = {text: self._recall(text) for text in dict.fromkeys(texts)}
            notes = {text: note for text, note in known.items() if note is not None}
            if new := [text for text in known if text not in notes]:
                self._encode(new, notes)
        return [notes[text] for text in texts]

    def _encode(self, texts: list[str], notes: dict[str, EncodedNote]) -> None:
        lengths = np.array([len(text) for text in texts])
        rounds = np.cumsum(lengths) // _CHARACTERS_PER_COMMIT
        seen: dict[tuple[int, ...], NDArray[np.float16]] = {}
        with step("Encoding notes", int(lengths.sum())) as advance:
            for number in np.unique(rounds):
                part = [texts[at] for at in np.flatnonzero(rounds == number)]
                chunked = self.encoder.chunk(part)
                fresh = list(dict.fromkeys(c.tokens for chunks in chunked for c in chunks if c.tokens not in seen))
                seen.update(zip(fresh, self.encoder.encode(fresh), strict=True))
                for text, chunks in zip(part, chunked, strict=True):
                    notes[text] = EncodedNote(
                        np.array([seen[chunk.tokens] for chunk in chunks], np.float16).reshape(-1, self.encoder.width),
                        np.array([(chunk.start, chunk.stop) for chunk in chunks], np.int32).reshape(-1, 2),
                    )
                self._remember({text: notes[text] for text in part})
                advance(sum(map(len, part)))

    def _key(self, text: str) -> bytes:
        return hashlib.sha256(self._key_prefix + text.encode()).digest()

    def _recall(self, text: str) -> EncodedNote | None:
        row = self._store.execute("SELECT vectors, spans FROM notes WHERE key = ?", (self._key(text),)).fetchone()
        if row is None:
            return None
        vectors, spans = np.frombuffer(row[0], np.float16), np.frombuffer(row[1], np.int32)
        return EncodedNote(vectors.reshape(-1, self.encoder.width), spans.reshape(-1, 2))

    def _remember(self, notes: dict[str, EncodedNote]) -> None:
        rows = [(self._key(text), note.vectors.tobytes(), note.spans.tobytes()) for text, note in notes.items()]
        with self._store:
            self._store.executemany("INSERT OR IGNORE INTO notes VALUES (?, ?, ?)", rows)
            if self._folder is None:
                oldest = "DELETE FROM notes WHERE rowid <= (SELECT max(rowid) FROM notes) - ?"
                self._store.execute(oldest, (_NOTES_HELD_IN_MEMORY,))


@lru_cache(maxsize=2)
def _loaded_once(config: EncoderConfig, folder: Path | None) -> NoteVectors:
    return NoteVectors.load(config, folder)
