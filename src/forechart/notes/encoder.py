"""Turning chunks of notes into vectors with a Hugging Face encoder or decoder."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from numpy.typing import NDArray
from torch import Tensor

from forechart.errors import StudyError
from forechart.notes.chunking import Chunker
from forechart.notes.config import ENCODER_FOLDER, EncoderConfig
from forechart.notes.quantised import ARCHITECTURES, QuantisedEncoder

SHORT_CHUNK_TOKENS = 24  # the default length of a chunk
_MAX_CHUNK_TOKENS = 4096
_CPU_BATCH_TOKENS = 512
_GPU_BATCH_TOKENS = 16_384
_PADDED_LENGTHS_PER_DOUBLING = 8
_MIN_PADDING_STEP = 4
_FINGERPRINT_SAMPLES_PER_TENSOR = 4096
_MAX_REASON_CHARACTERS = 200
_MAX_INT8_PARAMETERS = 400_000_000  # an ONNX file holds 2 GB
_MAX_COPIED_PARAMETERS = 1_000_000_000  # 4 GB in each model folder
_MAX_INT8_ERROR = 0.2  # as a fraction of the differences between the probe sentences' vectors
_PROBE_SENTENCES = (
    "Creatinine rose overnight, and fluids were started.",
    "No acute fracture or dislocation is seen.",
    "She reports poor sleep and low mood for several weeks.",
    "Blood pressure is 128/76 on lisinopril 10 mg daily.",
    "Extubated this morning without difficulty.",
    "Follow up with primary care in two weeks.",
)


def _load_pretrained(config: EncoderConfig) -> tuple[Any, Any]:
    """Load a tokenizer and its network, and refuse a download that is incomplete."""
    if Path(config.source).is_absolute() and not Path(config.source).is_dir():
        raise StudyError(
            f"The encoder's folder {config.source} is not there.",
            "If it has moved, give its new place with --encoder, or with `encoder=` in Python.",
        )
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # Given a name, the hub's client goes to the network even for files that it has, and a firewall makes it wait.
    if snapshot := _cached_snapshot(config):
        with suppress(StudyError):  # the download may have been cut short
            return _load_files(config.with_source(str(snapshot)))
    return _load_files(config)


def _cached_snapshot(config: EncoderConfig) -> Path | None:
    """Return the folder in the hub's cache that has this encoder, if any. It is named after the commit."""
    if not Path(config.source).is_dir():
        with suppress(ValueError, OSError):  # not a name on the hub, or a cache that cannot be read
            cached = try_to_load_from_cache(config.source, "config.json", revision=config.revision)
            return Path(cached).parent if isinstance(cached, str) else None
    return None


def _load_files(config: EncoderConfig) -> tuple[Any, Any]:
    options: dict[str, Any] = {"revision": config.revision, "trust_remote_code": False}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(config.source, **options)
        network, loading_info = transformers.AutoModel.from_pretrained(
            config.source, dtype=torch.float32, output_loading_info=True, **options
        )
    except Exception as error:  # the hub, the tokenizers and each weight format have their own errors
        lines = str(error).strip().splitlines()
        reason = lines[0] if lines else type(error).__name__
        raise StudyError(
            f"The encoder '{config.source}' cannot be loaded: {reason[:_MAX_REASON_CHARACTERS]}",
            "Check its name. With no network, download it elsewhere and give its folder.",
        ) from None
    lacks_weights = any("pooler" not in key for key in loading_info["missing_keys"])  # the pooler is not used
    lacks_vocabulary = len(tokenizer) <= len(tokenizer.all_special_ids)
    if lacks_weights or lacks_vocabulary:
        raise StudyError(
            f"The encoder '{config.source}' lacks {'some of its weights' if lacks_weights else 'its tokenizer'}.",
            "Download all of its files again.",
        )
    return tokenizer, network


def _context_length(tokenizer: Any, network: Any) -> int:
    """Return the most tokens that one chunk can have with this network."""
    positions = getattr(network.config, "max_position_embeddings", _MAX_CHUNK_TOKENS)
    embeddings = getattr(network, "embeddings", None)
    if getattr(embeddings, "padding_idx", None) is not None:
        positions -= 2  # RoBERTa and Longformer spend two positions on padding
    return int(min(positions, tokenizer.model_max_length, _MAX_CHUNK_TOKENS))


class TextEncoder:
    """A tokenizer and a pretrained network, which split notes into chunks and give one vector per chunk."""

    def __init__(self, tokenizer: Any, pretrained: Any, config: EncoderConfig) -> None:
        network = pretrained.get_encoder() if pretrained.config.is_encoder_decoder else pretrained
        self.tokenizer, self.network = tokenizer, network
        self._pretrained = pretrained  # an encoder that is saved without its decoder cannot be loaded again
        self.width: int = network.config.hidden_size
        self.context_length = _context_length(tokenizer, network)
        self.chunk_tokens = config.chunk_tokens or min(SHORT_CHUNK_TOKENS, self.context_length)
        if self.chunk_tokens > self.context_length:
            raise StudyError(
                f"The encoder '{config.source}' takes at most {self.context_length} tokens.", "Lower chunk_tokens."
            )
        self.chunk = Chunker(tokenizer, self.chunk_tokens)
        self.config = config.model_copy(update={"weights": self._fingerprint(), "chunk_tokens": self.chunk_tokens})

    @classmethod
    def load(cls, config: EncoderConfig) -> Self:
        """Load the encoder that a config names, and fill in the settings that the config leaves open.

        If the config has a fingerprint, the weights must match it.
        """
        tokenizer, network = _load_pretrained(config)
        config = config.model_copy(update={"is_local": Path(config.source).is_dir()})
        if snapshot := _cached_snapshot(config):
            config = config.model_copy(update={"revision": snapshot.name})
        encoder = cls(tokenizer, network.to("cuda" if torch.cuda.is_available() else "cpu"), config)
        if config.weights not in (None, encoder.config.weights):
            raise StudyError(
                f"The encoder '{config.source}' is not the one that this model was trained with.",
                "Give the folder of the original with --encoder.",
            )
        if config.precision == "int8" and encoder.network.config.model_type not in ARCHITECTURES:
            raise StudyError(f"The encoder '{config.source}' cannot run in int8.", "Remove `precision`.")
        if config.precision is None:
            precision = "int8" if encoder._can_use_int8() else "float32"
            encoder.config = encoder.config.model_copy(update={"precision": precision})
        return encoder

    @cached_property
    def _quantised(self) -> QuantisedEncoder:
        return QuantisedEncoder(self.network, str(self.config.weights))

    def _can_use_int8(self) -> bool:
        """Return whether the network is on a CPU, and int8 barely changes the vectors of a few probe sentences.

        Some encoders have outliers that do not survive quantisation.
        """
        too_large = self.network.num_parameters() > _MAX_INT8_PARAMETERS
        if self.network.device.type != "cpu" or self.network.config.model_type not in ARCHITECTURES or too_large:
            return False
        probes = [chunks[0].tokens for chunks in self.chunk(list(_PROBE_SENTENCES))]
        with torch.inference_mode():
            exact = torch.cat([self.pool(torch.tensor([probe])) for probe in probes]).numpy()
        error = np.array(self._quantised.encode(probes, self.config.pooling)) - exact
        return bool(np.linalg.norm(error) < _MAX_INT8_ERROR * np.linalg.norm(exact - exact.mean(0)))

    def with_config(self, **config: Any) -> Self:
        """Return an encoder with the same network and these changes to its config, fingerprinted afresh."""
        return type(self)(self.tokenizer, self._pretrained, self.config.model_copy(update=config))

    def save(self, folder: Path) -> None:
        """Write the network and the tokenizer in Hugging Face's format."""
        self._pretrained.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def store_in(self, model_folder: Path, *, fine_tuned: bool = False) -> EncoderConfig:
        """Copy a local encoder into a model's folder, and return the config to save there, which holds no path.

        An encoder from the hub is only named. So is a very large one, unless the model has its own weights for it.
        """
        if not self.config.is_local and not fine_tuned:
            return self.config
        if fine_tuned or self._pretrained.num_parameters() <= _MAX_COPIED_PARAMETERS:
            self.save(model_folder / ENCODER_FOLDER)
        return self.config.model_copy(update={"source": ENCODER_FOLDER, "revision": None, "is_local": True})

    def pool(self, tokens: Tensor) -> Tensor:
        """Run the network and pool its hidden states to shape [chunks, width], keeping gradients.

        `tokens` has shape [chunks, tokens], and is padded on the right with -1.
        """
        mask = tokens >= 0
        inputs = {
            "input_ids": tokens.where(mask, self.tokenizer.pad_token_id or 0),
            "attention_mask": mask.long(),
        }
        if self.network.config.model_type == "longformer":
            inputs["global_attention_mask"] = torch.zeros_like(tokens)
            inputs["global_attention_mask"][:, 0] = 1
        hidden: Tensor = self.network(**inputs).last_hidden_state.float()  # [chunks, tokens, width]
        lengths = mask.sum(1)
        if self.config.pooling == "first":
            return hidden[:, 0]
        if self.config.pooling == "last":
            return hidden[torch.arange(len(tokens)), lengths - 1]
        return (hidden * mask[..., None]).sum(1) / lengths[:, None]

    def encode(self, chunks: Sequence[tuple[int, ...]]) -> NDArray[np.float16]:
        """Return one vector per chunk, the same to the last bit whichever other chunks are encoded with it.

        Matrix products round differently for different shapes. So a chunk's length alone decides the
        shape of its batch, and a batch that is not full is filled up.
        """
        if self.config.precision == "int8":
            return np.array(self._quantised.encode(chunks, self.config.pooling), np.float16).reshape(-1, self.width)
        indices_by_shape: dict[tuple[int, bool], list[int]] = defaultdict(list)
        for index, chunk in enumerate(chunks):
            length = self._padded_length(len(chunk))
            # A batch with no padding at all takes another attention kernel, so such chunks are batched apart.
            is_unpadded = length == len(chunk)
            indices_by_shape[length, is_unpadded].append(index)

        batch_tokens = _CPU_BATCH_TOKENS if self.network.device.type == "cpu" else _GPU_BATCH_TOKENS
        vectors = np.empty((len(chunks), self.width), np.float16)
        self.network.eval()
        for (length, _), indices in indices_by_shape.items():
            batch_size = max(1, batch_tokens // length)
            for first in range(0, len(indices), batch_size):
                batch = indices[first : first + batch_size]
                vectors[batch] = self._encode_batch([chunks[index] for index in batch], batch_size, length)
        return vectors

    def _encode_batch(self, chunks: list[tuple[int, ...]], batch_size: int, length: int) -> NDArray[np.float32]:
        """Encode chunks in a batch of exactly this shape, whose spare rows repeat the first chunk."""
        tokens = np.full((batch_size, length), -1)
        for row, chunk in enumerate(chunks):
            tokens[row, : len(chunk)] = chunk
        tokens[len(chunks) :] = tokens[0]
        device = self.network.device
        with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16, self.config.precision == "bfloat16"):
            return self.pool(torch.from_numpy(tokens).to(device))[: len(chunks)].cpu().numpy()

    def _padded_length(self, tokens: int) -> int:
        """Round a chunk's length up to one of a few lengths, so that similar chunks can be batched together."""
        power_of_two = 2 ** int(math.log2(tokens))
        step: int = max(_MIN_PADDING_STEP, power_of_two // _PADDED_LENGTHS_PER_DOUBLING)
        return min(math.ceil(tokens / step) * step, self.chunk_tokens)

    def _fingerprint(self) -> str:
        """Hash the vocabulary and an evenly spaced sample of each weight tensor."""
        digest = hashlib.sha256()
        for name, weights in sorted(self.network.state_dict().items()):
            if "pooler" not in name:  # unused, and random where a checkpoint has none
                flat = weights.detach().flatten()
                stride = max(1, len(flat) // _FINGERPRINT_SAMPLES_PER_TENSOR)
                digest.update(flat[::stride].float().cpu().numpy().tobytes())
        digest.update(repr(sorted(self.tokenizer.get_vocab().items())).encode())
        return digest.hexdigest()
