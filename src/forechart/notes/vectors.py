"""Encoding notes through a cache, so that each is encoded once."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from forechart.batching import batches_by_length
from forechart.notes.cache import MemoryCache, StoredNote, VectorCache, current_use
from forechart.notes.chunking import Chunk
from forechart.notes.config import ENCODER_FOLDER, EncoderConfig
from forechart.notes.summary import package_fingerprint
from forechart.progress import step
from forechart.storage import fingerprint
from forechart.study.models import ModelSettings

if TYPE_CHECKING:
    from forechart.notes.encoder import TextEncoder

_CHARACTERS_PER_COMMIT = 400_000
_CHARACTERS_PER_WARMING_COMMIT = 40_000
_TOKENS_PER_WARMING_STEP = 2048
_MAX_RECENT_TOKENS = 720_000  # about 25 MB, as tuples

_ChunkVectors = dict[tuple[int, ...], NDArray[np.float16]]  # by the chunk's tokens


@dataclass(frozen=True)
class EncodedNote:
    vectors: NDArray[np.float16]  # [chunks, width]
    spans: NDArray[np.int32]  # [chunks, 2]: each chunk's start and stop in the text


class NotEncoded(Exception):
    """Some notes were asked for within `cached_only`, and are not in the cache."""

    def __init__(self, vectors: "NoteVectors", texts: list[str]) -> None:
        super().__init__(f"{len(texts):,} notes have not been encoded.")
        self.vectors, self.texts = vectors, texts


_may_encode = ContextVar("may_encode", default=True)


@contextmanager
def cached_only() -> Iterator[None]:
    """Within the block, raise `NotEncoded` where a note would be encoded, so that the caller can do that elsewhere."""
    token = _may_encode.set(False)
    try:
        yield
    finally:
        _may_encode.reset(token)


def encoder_config(settings: ModelSettings) -> EncoderConfig:
    return EncoderConfig(
        source=settings.encoder,
        revision=settings.encoder_revision,
        chunk_tokens=settings.chunk_tokens,
        pooling=settings.text_pooling,
        prompt=settings.text_prompt,
        precision=settings.precision,
    )


class NoteVectors:
    """Encodes notes, through a cache that is keyed by the text, the encoder's settings and this package's code."""

    def __init__(self, encoder: "TextEncoder", folder: Path | None = None) -> None:
        self.encoder = encoder
        self._own_cache = VectorCache(folder) if folder else MemoryCache()
        settings = encoder.config.model_dump(exclude={"source", "is_local", "revision"})
        self._key_prefix = fingerprint(settings, package_fingerprint()).encode()
        self._recent_chunks: _ChunkVectors = {}  # many notes repeat a chunk of another
        self._lock = threading.Lock()  # held while the tokenizer or the network runs

    @property
    def _cache(self) -> VectorCache | MemoryCache:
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
        found = self._cache.read(list(keys.values()))
        notes = {text: self._from_stored(found[key]) for text, key in keys.items() if key in found}
        if missing := [text for text in keys if text not in notes]:
            if not _may_encode.get():
                raise NotEncoded(self, missing)
            with self._lock:
                notes |= self._encode(missing)
        if use := current_use():
            use.found.update(found)
            use.encoded.update(keys[text] for text in missing)
        return [notes[text] for text in texts]

    def warm(self, texts: list[str]) -> Iterator[None]:
        """Encode texts into the cache, and yield after each short step, so that the caller can pause or stop."""
        chunk_vectors: _ChunkVectors = {}
        for batch in batches_by_length(texts, _CHARACTERS_PER_WARMING_COMMIT):
            found = self._cache.read([self._key(text) for text in batch])
            missing = [text for text in batch if self._key(text) not in found]
            with self._lock:
                chunked = self.encoder.chunk(missing)
            unseen = sorted(_unseen(chunked, chunk_vectors), key=len)  # the encoder batches chunks of like length
            for some in batches_by_length(unseen, _TOKENS_PER_WARMING_STEP):
                yield
                with self._lock:
                    chunk_vectors.update(zip(some, self.encoder.encode(some), strict=True))
            self._store(missing, chunked, chunk_vectors)

    def _encode(self, texts: list[str]) -> dict[str, EncodedNote]:
        """Encode the texts in batches. Each batch is cached at once, so an interruption loses little."""
        chunk_vectors = self._recent_chunks
        notes: dict[str, EncodedNote] = {}
        with step("Encoding notes", sum(map(len, texts))) as advance:
            for batch in batches_by_length(texts, _CHARACTERS_PER_COMMIT):
                if len(chunk_vectors) * self.encoder.chunk_tokens > _MAX_RECENT_TOKENS:
                    chunk_vectors.clear()
                chunked = self.encoder.chunk(batch)
                unseen = _unseen(chunked, chunk_vectors)
                chunk_vectors.update(zip(unseen, self.encoder.encode(unseen), strict=True))
                notes |= self._store(batch, chunked, chunk_vectors)
                advance(sum(map(len, batch)))
        return notes

    def _store(
        self, texts: list[str], chunked: list[list[Chunk]], chunk_vectors: _ChunkVectors
    ) -> dict[str, EncodedNote]:
        """Put each text's chunk vectors together, and write them to the cache."""
        notes = {}
        for text, chunks in zip(texts, chunked, strict=True):
            vectors = np.array([chunk_vectors[chunk.tokens] for chunk in chunks], np.float16)
            spans = np.array([(chunk.start, chunk.stop) for chunk in chunks], np.int32)
            notes[text] = EncodedNote(vectors.reshape(-1, self.encoder.width), spans.reshape(-1, 2))
        self._cache.write({self._key(text): _to_stored(note) for text, note in notes.items()})
        return notes

    def _key(self, text: str) -> bytes:
        return hashlib.sha256(self._key_prefix + text.encode()).digest()

    def _from_stored(self, stored: StoredNote) -> EncodedNote:
        vectors, spans = np.frombuffer(stored[0], np.float16), np.frombuffer(stored[1], np.int32)
        return EncodedNote(vectors.reshape(-1, self.encoder.width), spans.reshape(-1, 2))


def _unseen(chunked: list[list[Chunk]], chunk_vectors: _ChunkVectors) -> list[tuple[int, ...]]:
    """Return the tokens of each distinct chunk that has no vector yet."""
    distinct = dict.fromkeys(chunk.tokens for chunks in chunked for chunk in chunks)
    return [tokens for tokens in distinct if tokens not in chunk_vectors]


def _to_stored(note: EncodedNote) -> StoredNote:
    return note.vectors.tobytes(), note.spans.tobytes()


_IN_USE = WeakValueDictionary[tuple[EncoderConfig, Path | None], NoteVectors]()


@lru_cache(maxsize=2)
def _load_once(config: EncoderConfig, folder: Path | None) -> NoteVectors:
    return NoteVectors.load(config, folder)
