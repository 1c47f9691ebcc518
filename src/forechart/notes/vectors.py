"""Encoding notes through a cache, so that each is encoded once."""

import hashlib
import threading
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from forechart.notes.cache import StoredNote, VectorCache, current_use
from forechart.notes.config import ENCODER_FOLDER, EncoderConfig
from forechart.progress import step
from forechart.storage import file_fingerprint, fingerprint
from forechart.study.models import ModelSettings

if TYPE_CHECKING:
    from forechart.notes.encoder import TextEncoder

_CHARACTERS_PER_COMMIT = 400_000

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
    """Encodes notes, through a cache that is keyed by the text, the encoder's settings and this package's code."""

    def __init__(self, encoder: "TextEncoder", folder: Path | None = None) -> None:
        self.encoder = encoder
        self._own_cache = VectorCache(folder)
        settings = encoder.config.model_dump(exclude={"source", "is_local", "revision"})
        code_fingerprints = [file_fingerprint(path) for path in sorted(Path(__file__).parent.glob("*.py"))]
        self._key_prefix = fingerprint(settings, code_fingerprints).encode()
        self._lock = threading.Lock()

    @property
    def _cache(self) -> VectorCache:
        use = current_use()
        return use.cache if use else self._own_cache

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
        return _load_once, (self.encoder.config, self._cache.folder)

    def __call__(self, texts: list[str]) -> list[EncodedNote]:
        """Return each text's vectors, encoding those that are not in the cache."""
        keys = {text: self._key(text) for text in dict.fromkeys(texts)}
        with self._lock:
            found = self._cache.read(list(keys.values()))
            notes = {text: self._from_stored(found[key]) for text, key in keys.items() if key in found}
            if missing := [text for text in keys if text not in notes]:
                notes |= self._encode(missing)
        if use := current_use():
            use.found.update(found)
            use.encoded.update(keys[text] for text in missing)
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
                self._cache.write({self._key(text): _to_stored(note) for text, note in encoded.items()})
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

    def _from_stored(self, stored: StoredNote) -> EncodedNote:
        vectors, spans = np.frombuffer(stored[0], np.float16), np.frombuffer(stored[1], np.int32)
        return EncodedNote(vectors.reshape(-1, self.encoder.width), spans.reshape(-1, 2))


def _to_stored(note: EncodedNote) -> StoredNote:
    return note.vectors.tobytes(), note.spans.tobytes()


_IN_USE = WeakValueDictionary[tuple[EncoderConfig, Path | None], NoteVectors]()


@lru_cache(maxsize=2)
def _load_once(config: EncoderConfig, folder: Path | None) -> NoteVectors:
    return NoteVectors.load(config, folder)
