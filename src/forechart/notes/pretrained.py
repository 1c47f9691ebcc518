"""A Hugging Face network and its tokenizer, loaded in torch. This module is slow to import."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor

from forechart.errors import StudyError
from forechart.notes.batching import CPU_LIMITS, GPU_LIMITS, PADDING, batches
from forechart.notes.config import EncoderConfig
from forechart.notes.fingerprints import encoder_fingerprint, format_1_fingerprint
from forechart.notes.hub import download_folder, find_folder
from forechart.notes.int8.probe import survives_int8
from forechart.notes.int8.weights import can_quantise
from forechart.notes.summary import EncoderSummary

_MAX_CHUNK_TOKENS = 4096
_MAX_REASON_CHARACTERS = 200
_T5_FAMILY = ("t5", "mt5", "umt5")  # their encoders are also published without a decoder


@dataclass(frozen=True)
class Pretrained:
    """A Transformers tokenizer and model."""

    tokenizer: Any
    model: Any  # with any decoder, without which most encoder-decoder models cannot be loaded again

    @classmethod
    def load(cls, config: EncoderConfig) -> Self:
        """Load it in the config's precision, and download it if need be."""
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        # Otherwise Transformers asks a web service to convert a model that has only .bin weights.
        os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
        folder = find_folder(config)
        if folder and not Path(config.source).is_dir():
            with suppress(StudyError):  # the download may have been cut short
                return cls(*_load_files(config.with_source(str(folder))))
        return cls(*_load_files(config))

    @property
    def network(self) -> Any:
        """The part of the model that gives each token's hidden state."""
        has_decoder = self.model.config.is_encoder_decoder or self.model.config.model_type in _T5_FAMILY
        return self.model.get_encoder() if has_decoder else self.model

    def summarise(self, *, test_int8: bool = False) -> EncoderSummary:
        """Return what is needed of the encoder besides its weights, with fingerprints of those as they are now."""
        tokenizer = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return EncoderSummary(
            fingerprint=encoder_fingerprint(self.network, tokenizer),
            format_1_fingerprint=format_1_fingerprint(self.network, tokenizer.get_vocab()),
            width=self.network.config.hidden_size,
            context_length=self._context_length(),
            parameters=self.model.num_parameters(),
            can_quantise=can_quantise(self.network),
            survives_int8=test_int8 and can_quantise(self.network) and survives_int8(self.network, self.tokenizer),
            tokenizer=tokenizer.to_str(),
        )

    def _context_length(self) -> int:
        """Return the most tokens that one chunk can have."""
        positions = getattr(self.network.config, "max_position_embeddings", _MAX_CHUNK_TOKENS)
        embeddings = getattr(self.network, "embeddings", None)
        if getattr(embeddings, "padding_idx", None) is not None:
            positions -= 2  # RoBERTa and Longformer spend two positions on padding
        return int(min(positions, self.tokenizer.model_max_length, _MAX_CHUNK_TOKENS))

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def hidden_states(self, tokens: Tensor) -> Tensor:
        """Return float32 states with shape [chunks, tokens, width] for tokens that are padded on the right."""
        mask = tokens != PADDING
        inputs = {"input_ids": tokens.where(mask, self.tokenizer.pad_token_id or 0), "attention_mask": mask.long()}
        if self.network.config.model_type == "longformer":
            inputs["global_attention_mask"] = torch.zeros_like(tokens)
            inputs["global_attention_mask"][:, 0] = 1
        hidden: Tensor = self.network(**inputs).last_hidden_state.float()
        return hidden[:, : tokens.shape[1]]

    def encode(
        self, chunks: Sequence[tuple[int, ...]], config: EncoderConfig, pool: Callable[[Tensor], Tensor]
    ) -> NDArray[np.float16]:
        """Return one vector per chunk. `pool` turns a batch of padded tokens into vectors."""
        network, device = self.network.eval(), self.network.device
        limits = CPU_LIMITS if device.type == "cpu" else GPU_LIMITS
        needs_casting = config.precision == "bfloat16" and network.dtype != torch.bfloat16
        vectors = np.empty((len(chunks), network.config.hidden_size), np.float16)
        with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16, needs_casting):
            for batch, tokens in batches(chunks, limits, network.config, config.chunk_tokens or _MAX_CHUNK_TOKENS):
                vectors[batch] = pool(torch.from_numpy(tokens).to(device))[: len(batch)].cpu().numpy()
        return vectors


def _load_files(config: EncoderConfig) -> tuple[Any, Any]:
    """Load a tokenizer and its model, and refuse a download that is incomplete."""
    options: dict[str, Any] = {"revision": config.revision, "cache_dir": download_folder(), "trust_remote_code": False}
    dtype = torch.bfloat16 if config.precision == "bfloat16" and config.version > 1 else torch.float32
    try:
        settings = _for_encoding(transformers.AutoConfig.from_pretrained(config.source, **options))
        tokenizer = transformers.AutoTokenizer.from_pretrained(config.source, **options)
        is_t5 = settings.model_type in _T5_FAMILY
        model_class: Any = transformers.AutoModelForTextEncoding if is_t5 else transformers.AutoModel
        model, loading_info = model_class.from_pretrained(
            config.source, config=settings, dtype=dtype, output_loading_info=True, **options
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
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise StudyError(
            f"The tokenizer of the encoder '{config.source}' cannot say where in a note each token lies.",
            "Choose an encoder that has a tokenizer.json.",
        )
    # The weights of an int8 encoder are only read.
    return tokenizer, model.to("cuda" if torch.cuda.is_available() and config.precision != "int8" else "cpu")


def _for_encoding(settings: Any) -> Any:
    """Change a model's settings so that it keeps nothing from one chunk to the next."""
    settings.use_cache = False  # the KV cache serves only to generate text
    if getattr(settings, "attention_type", None) == "block_sparse":
        settings.attention_type = "original_full"  # BigBird would switch to this for good at its first short chunk
    if getattr(settings, "hash_seed", 0) is None:
        settings.hash_seed = 0  # Reformer would hash at random
    return settings
