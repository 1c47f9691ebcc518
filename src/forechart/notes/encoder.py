"""Turning chunks of notes into vectors with a Hugging Face encoder or decoder."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from tokenizers import Tokenizer

from forechart.errors import StudyError
from forechart.notes.batching import PADDING
from forechart.notes.chunking import Chunker, prompt_tokens
from forechart.notes.config import ENCODER_FOLDER, EncoderConfig
from forechart.notes.conventions import with_conventions
from forechart.notes.hub import find_folder
from forechart.notes.pooling import pool_hidden_states
from forechart.notes.summary import EncoderSummary, cache_folder, read_summary, summary_path
from forechart.storage import atomic_write, write_text

if TYPE_CHECKING:
    from torch import Tensor

    from forechart.notes.int8.encoder import Int8Encoder
    from forechart.notes.pretrained import Pretrained

SHORT_CHUNK_TOKENS = 24  # the default length of a chunk, besides any prompt
_MAX_COPIED_PARAMETERS = 1_000_000_000  # 4 GB in each model folder


class TextEncoder:
    """A tokenizer and a pretrained network, which split notes into chunks and give one vector per chunk.

    An int8 encoder that has run on this machine before imports neither torch nor Transformers, which take seconds.
    """

    def __init__(self, summary: EncoderSummary, config: EncoderConfig, pretrained: "Pretrained | None") -> None:
        self._summary, self._loaded = summary, pretrained
        self.width, self.context_length = summary.width, summary.context_length
        if config.precision == "int8" and not summary.can_quantise:
            raise StudyError(f"The encoder '{config.source}' cannot run in int8.", "Remove `precision`.")
        tokenizer, prompt = Tokenizer.from_str(summary.tokenizer), config.prompt or ""
        short_chunk = SHORT_CHUNK_TOKENS + len(prompt_tokens(tokenizer, prompt))
        self.chunk_tokens = config.chunk_tokens or min(short_chunk, self.context_length)
        if self.chunk_tokens > self.context_length:
            raise StudyError(
                f"The encoder '{config.source}' takes at most {self.context_length} tokens.", "Lower chunk_tokens."
            )
        self.chunk = Chunker(tokenizer, self.chunk_tokens, prompt, at_lines=config.version > 1)
        self.config = config.model_copy(update={"weights": summary.fingerprint, "chunk_tokens": self.chunk_tokens})

    @classmethod
    def load(cls, config: EncoderConfig) -> Self:
        """Load the encoder that a config names, and fill in the settings that the config leaves open.

        If the config has a fingerprint, the encoder must match it.
        """
        is_local = Path(config.source).is_dir()
        source = str(Path(config.source).absolute()) if is_local else config.source  # a worker has its own folder
        config = config.model_copy(update={"source": source, "is_local": is_local})
        prefers_int8 = config.precision == "int8" or (config.precision is None and not _has_gpu())
        summary, pretrained = _cached_summary(config) if prefers_int8 else None, None
        if summary is None:
            pretrained = _load_pretrained(config)
            summary = pretrained.summarise(test_int8=prefers_int8)
            if prefers_int8 and summary.can_quantise:
                _cache_summary(config, summary, pretrained)
        old_fingerprint = summary.format_1_fingerprint if config.version == 1 else None
        if config.weights not in (None, summary.fingerprint, old_fingerprint):
            raise StudyError(
                f"The encoder '{config.source}' is not the one that this model was trained with.",
                "Give the folder of the original with --encoder.",
            )
        folder = find_folder(config)
        assert folder, "It has been downloaded."
        resolved = {
            "precision": config.precision or ("int8" if summary.survives_int8 else "float32"),
            "revision": config.revision if config.is_local else folder.name,
        }
        return cls(summary, with_conventions(config, folder).model_copy(update=resolved), pretrained)

    @property
    def _pretrained(self) -> "Pretrained":
        if self._loaded is None:
            copy = _cached_copy(self._summary)
            self._loaded = _load_pretrained(self.config.with_source(str(copy)) if copy.is_dir() else self.config)
        return self._loaded

    @property
    def network(self) -> Any:
        """The torch module that gives each token's hidden state."""
        return self._pretrained.network

    @property
    def tokenizer(self) -> Any:
        """The Transformers tokenizer."""
        return self._pretrained.tokenizer

    @cached_property
    def _int8(self) -> "Int8Encoder":
        from forechart.notes.int8.encoder import Int8Encoder

        return Int8Encoder(lambda: self.network, self._summary.fingerprint, self.config.version)

    def with_config(self, **config: Any) -> Self:
        """Return an encoder with the same network and these changes to its config, fingerprinted afresh."""
        summary = self._loaded.summarise() if self._loaded else self._summary
        return type(self)(summary, self.config.model_copy(update=config), self._loaded)

    def save(self, folder: Path) -> None:
        """Write the network and the tokenizer in Hugging Face's format."""
        self._pretrained.save(folder)

    def store_in(self, model_folder: Path, *, fine_tuned: bool = False) -> EncoderConfig:
        """Copy a local encoder into a model's folder, and return the config to save there, which holds no path.

        An encoder from the hub is only named. So is a very large one, unless the model has its own weights for it.
        """
        if not self.config.is_local and not fine_tuned:
            return self.config
        if fine_tuned or self._summary.parameters <= _MAX_COPIED_PARAMETERS:
            self.save(model_folder / ENCODER_FOLDER)
        return self.config.model_copy(update={"source": ENCODER_FOLDER, "revision": None, "is_local": True})

    def pool(self, tokens: "Tensor") -> "Tensor":
        """Run the network and pool its hidden states to shape [chunks, width], keeping gradients.

        `tokens` has shape [chunks, tokens], and is padded on the right with -1.
        """
        import torch

        vectors: Tensor = self._pool_states(torch, self._pretrained.hidden_states(tokens), tokens != PADDING)
        return vectors

    def encode(self, chunks: Sequence[tuple[int, ...]]) -> NDArray[np.float16]:
        """Return one vector per chunk, the same to the last bit whichever other chunks are encoded with it."""
        if self.config.precision == "int8":
            return self._int8.encode(chunks, partial(self._pool_states, np))
        return self._pretrained.encode(chunks, self.config, self.pool)

    def _pool_states(self, xp: ModuleType, hidden: Any, mask: Any) -> Any:
        return pool_hidden_states(xp, hidden, mask, self.config, self.chunk.prefix_length)


def _load_pretrained(config: EncoderConfig) -> "Pretrained":
    from forechart.notes.pretrained import Pretrained

    return Pretrained.load(config)


def _has_gpu() -> bool:
    if "torch" not in sys.modules and version("torch").endswith("+cpu"):
        return False
    import torch

    return torch.cuda.is_available()


def _cached_summary(config: EncoderConfig) -> EncoderSummary | None:
    folder = find_folder(config)
    summary = read_summary(summary_path(folder)) if folder else None
    return summary if summary and (not config.is_local or _cached_copy(summary).is_dir()) else None


def _cache_summary(config: EncoderConfig, summary: EncoderSummary, pretrained: "Pretrained") -> None:
    folder = find_folder(config)
    if folder and (path := summary_path(folder)):
        with suppress(OSError, SafetensorError):  # a full disk only slows the next start
            if config.is_local and not _cached_copy(summary).is_dir():
                with atomic_write(_cached_copy(summary)) as draft:
                    pretrained.save(draft)
            write_text(path, summary.model_dump_json())


def _cached_copy(summary: EncoderSummary) -> Path:
    """Return where a local encoder is copied to. Its own folder may change or go before its weights are needed."""
    return cache_folder() / summary.fingerprint
