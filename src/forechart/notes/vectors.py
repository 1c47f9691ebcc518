"""A cache of note vectors, so that each note is encoded once. They are patient data, so only its owner can read it."""

import hashlib
import sqlite3
import threading
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from forechart.notes.config import ENCODER_FOLDER, EncoderConfig
from forechart.progress import step
from forechart.storage import file_fingerprint, fingerprint, private_folder
from forechart.study.models import ModelSettings

if TYPE_CHECKING:
    from forechart.notes.encoder import TextEncoder

_CHARACTERS_PER_COMMIT = 400_000
_MAX_NOTES_IN_MEMORY = 20_000
_LOCK_TIMEOUT_SECONDS = 600  # other processes may be writing to the same cache

_ChunkVectors = dict[tuple[int, ...], NDArray[np.float16]]  # by the chunk's tokens


@dataclass(frozen=True)
class EncodedNote:
    vectors: NDArray[np.float16]  # [chunks, width]
    spans: NDArray[np.int32]  # [chunks, 2]: each chunk's start and stop in the text


def encoder_config(settings: ModelSettings) -> EncoderConfig:
    return EncoderConfig(
        source=settings.encoder,
        revision=settings.encoder_revision,
        chunk_tokens=settings.chunk_tokens,
        pooling=settings.text_pooling,
        precision=settings.precision,
    )


class NoteVectors:
    """Encodes notes, through a cache that is keyed by the text, the encoder's settings and this package's code.

    With no folder, the cache is in memory and holds only the newest notes.
    """

    def __init__(self, encoder: "TextEncoder", folder: Path | None = None) -> None:
        self.encoder = encoder
        self._folder = folder
        settings = encoder.config.model_dump(exclude={"source", "is_local", "revision"})
        code_fingerprints = [file_fingerprint(path) for path in sorted(Path(__file__).parent.glob("*.py"))]
        self._key_prefix = fingerprint(settings, code_fingerprints).encode()
        self._lock = threading.Lock()
        path: Path | str = ":memory:"
        if folder is not None:
            path = private_folder(folder) / "vectors.sqlite"
            path.touch(mode=0o600)
        self._database = sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS, check_same_thread=False)
        self._database.execute("CREATE TABLE IF NOT EXISTS notes (key BLOB PRIMARY KEY, vectors BLOB, spans BLOB)")

    @staticmethod
    def load(config: EncoderConfig, folder: Path | None, *, is_copy: bool = False) -> "NoteVectors":
        """Load an encoder. Trained models that have the same one share it, so an ensemble encodes a note once."""
        from forechart.notes.encoder import TextEncoder  # slow to import, and a model may read no notes

        if config.weights is None:
            return NoteVectors(TextEncoder.load(config), folder)
        # Each member of an ensemble has a copy of a local encoder, and the fingerprint shows that they are the same.
        key = (config.with_source(ENCODER_FOLDER) if is_copy else config, folder)
        return _IN_USE.get(key) or _IN_USE.setdefault(key, NoteVectors(TextEncoder.load(config), folder))

    @classmethod
    def for_model(
        cls, saved: EncoderConfig, model_folder: Path, given: str | None, cache: Path | None
    ) -> "NoteVectors":
        """Load a saved model's encoder. `given` is its folder, if the caller names one."""
        return cls.load(saved.located(model_folder, given), cache, is_copy=saved.is_local and not given)

    @classmethod
    def for_settings(cls, settings: ModelSettings, folder: Path | None) -> "NoteVectors":
        return cls.load(encoder_config(settings), folder)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the config and the folder, so that a cluster's worker loads the encoder itself, once."""
        return _load_once, (self.encoder.config, self._folder)

    def __call__(self, texts: list[str]) -> list[EncodedNote]:
        """Return each text's vectors, encoding those that are not in the cache."""
        with self._lock:
            cached = {text: self._read_cached(text) for text in dict.fromkeys(texts)}
            notes = {text: note for text, note in cached.items() if note is not None}
            if missing := [text for text in cached if text not in notes]:
                notes |= self._encode(missing)
        return [notes[text] for text in texts]

    def _encode(self, texts: list[str]) -> dict[str, EncodedNote]:
        """Encode the texts in batches. Each batch is cached at once, so an interruption loses little."""
        lengths = np.array([len(text) for text in texts])
        batch_numbers = np.cumsum(lengths) // _CHARACTERS_PER_COMMIT
        chunk_vectors: _ChunkVectors = {}
        notes: dict[str, EncodedNote] = {}
        with step("Encoding notes", int(lengths.sum())) as advance:
            for number in np.unique(batch_numbers):
                batch = [texts[index] for index in np.flatnonzero(batch_numbers == number)]
                encoded = self._encode_batch(batch, chunk_vectors)
                self._write_cached(encoded)
                notes |= encoded
                advance(sum(map(len, batch)))
        return notes

    def _encode_batch(self, texts: list[str], chunk_vectors: _ChunkVectors) -> dict[str, EncodedNote]:
        """Encode one batch. `chunk_vectors` is read and extended, so that a repeated chunk is encoded only once."""
        chunked = self.encoder.chunk(texts)
        distinct = dict.fromkeys(chunk.tokens for chunks in chunked for chunk in chunks)
        unseen = [tokens for tokens in distinct if tokens not in chunk_vectors]
        chunk_vectors.update(zip(unseen, self.encoder.encode(unseen), strict=True))
        notes = {}
        for text, chunks in zip(texts, chunked, strict=True):
            vectors = np.array([chunk_vectors[chunk.tokens] for chunk in chunks], np.float16)
            spans = np.array([(chunk.start, chunk.stop) for chunk in chunks], np.int32)
            notes[text] = EncodedNote(vectors.reshape(-1, self.encoder.width), spans.reshape(-1, 2))
        return notes

    def _key(self, text: str) -> bytes:
        return hashlib.sha256(self._key_prefix + text.encode()).digest()

    def _read_cached(self, text: str) -> EncodedNote | None:
        row = self._database.execute("SELECT vectors, spans FROM notes WHERE key = ?", (self._key(text),)).fetchone()
        if row is None:
            return None
        vectors, spans = np.frombuffer(row[0], np.float16), np.frombuffer(row[1], np.int32)
        return EncodedNote(vectors.reshape(-1, self.encoder.width), spans.reshape(-1, 2))

    def _write_cached(self, notes: dict[str, EncodedNote]) -> None:
        rows = [(self._key(text), note.vectors.tobytes(), note.spans.tobytes()) for text, note in notes.items()]
        with self._database:
            self._database.executemany("INSERT OR IGNORE INTO notes VALUES (?, ?, ?)", rows)
            if self._folder is None:
                delete_oldest = "DELETE FROM notes WHERE rowid <= (SELECT max(rowid) FROM notes) - ?"
                self._database.execute(delete_oldest, (_MAX_NOTES_IN_MEMORY,))


_IN_USE = WeakValueDictionary[tuple[EncoderConfig, Path | None], NoteVectors]()


@lru_cache(maxsize=2)
def _load_once(config: EncoderConfig, folder: Path | None) -> NoteVectors:
    return NoteVectors.load(config, folder)
