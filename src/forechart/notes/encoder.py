"""A Hugging Face encoder or decoder, turning chunks into vectors."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor
from transformers.utils.hub import cached_file

from forechart.errors import StudyError
from forechart.notes.chunking import Chunker
from forechart.notes.config import EncoderConfig
from forechart.notes.quantised import ARCHITECTURES, QuantisedEncoder

SHORT_CHUNK_TOKENS = 24
_LONGEST_CHUNK = 4096
_CPU_BATCH_TOKENS = 512
_GPU_BATCH_TOKENS = 16_384
_MOST_INT8_PARAMETERS = 400_000_000  # an ONNX file holds 2 GB
_MOST_INT8_ERROR = 0.2  # of the differences between sentences
_PROBES = (
    "Creatinine rose overnight, and fluids were started.",
    "No acute fracture or dislocation is seen.",
    "She reports poor sleep and low mood for several weeks.",
    "Blood pressure is 128/76 on lisinopril 10 mg daily.",
    "Extubated this morning without difficulty.",
    "Follow up with primary care in two weeks.",
)


def _load(config: EncoderConfig) -> tuple[Any, Any]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options: dict[str, Any] = {"revision": config.revision, "trust_remote_code": False}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(config.source, **options)
        network, loading = transformers.AutoModel.from_pretrained(
            config.source, dtype=torch.float32, output_loading_info=True, **options
        )
    except Exception as error:  # the hub, the tokenizers and each weight format have their own errors
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
        raise StudyError(
            f"The encoder '{config.source}' cannot be loaded: {reason}",
            "Check its name. With no network, download it elsewhere and give its folder.",
        ) from None
    missing = [key for key in loading["missing_keys"] if "pooler" not in key]
    if missing or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise StudyError(
            f"The encoder '{config.source}' lacks {'some of its weights' if missing else 'its tokenizer'}.",
            "Download all of its files again.",
        )
    return tokenizer, network.get_encoder() if network.config.is_encoder_decoder else network


class TextEncoder:
    def __init__(self, tokenizer: Any, network: Any, config: EncoderConfig) -> None:
        self.tokenizer, self.network = tokenizer, network
        self.width: int = network.config.hidden_size
        # RoBERTa and Longformer spend two positions on padding.
        positions = getattr(network.config, "max_position_embeddings", _LONGEST_CHUNK)
        reserved = 2 if getattr(getattr(network, "embeddings", None), "padding_idx", None) is not None else 0
        self.context: int = min(positions - reserved, tokenizer.model_max_length, _LONGEST_CHUNK)
        self.chunk_tokens = config.chunk_tokens or min(SHORT_CHUNK_TOKENS, self.context)
        if self.chunk_tokens > self.context:
            raise StudyError(
                f"The encoder '{config.source}' takes at most {self.context} tokens.", "Lower chunk_tokens."
            )
        self.chunk = Chunker(tokenizer, self.chunk_tokens)
        self.config = config.model_copy(update={"weights": self._fingerprint(), "chunk_tokens": self.chunk_tokens})

    @classmethod
    def load(cls, config: EncoderConfig) -> Self:
        tokenizer, network = _load(config)
        if not Path(config.source).is_dir():  # the hub's cache names each snapshot after its commit
            cached = cached_file(config.source, "config.json", revision=config.revision, local_files_only=True)
            config = config.model_copy(update={"revision": Path(str(cached)).parent.name})
        encoder = cls(tokenizer, network.to("cuda" if torch.cuda.is_available() else "cpu"), config)
        if config.weights not in (None, encoder.config.weights):
            raise StudyError(
                f"The encoder '{config.source}' is not the one that this model was trained with.",
                "Give the folder of the original with --encoder.",
            )
        if config.precision == "int8" and network.config.model_type not in ARCHITECTURES:
            raise StudyError(f"The encoder '{config.source}' cannot run in int8.", "Remove `precision`.")
        if config.precision is None:
            encoder.config = encoder.config.model_copy(
                update={"precision": "int8" if encoder._suits_int8() else "float32"}
            )
        return encoder

    @cached_property
    def _quantised(self) -> QuantisedEncoder:
        return QuantisedEncoder(self.network, str(self.config.weights))

    def _suits_int8(self) -> bool:
        """On a CPU, if it changes the vectors of a few sentences little. Some encoders' outliers do not survive it."""
        too_large = self.network.num_parameters() > _MOST_INT8_PARAMETERS
        if self.network.device.type != "cpu" or self.network.config.model_type not in ARCHITECTURES or too_large:
            return False
        probes = [chunks[0].tokens for chunks in self.chunk(list(_PROBES))]
        with torch.inference_mode():
            exact = torch.cat([self.pool(torch.tensor([probe])) for probe in probes]).numpy()
        error = np.array(self._quantised.encode(probes, self.config.pooling)) - exact
        return bool(np.linalg.norm(error) < _MOST_INT8_ERROR * np.linalg.norm(exact - exact.mean(0)))

    def changed(self, **config: Any) -> Self:
        """The same network under another config, with its weights fingerprinted afresh."""
        return type(self)(self.tokenizer, self.network, self.config.model_copy(update=config))

    def save(self, folder: Path) -> None:
        self.network.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def pool(self, tokens: Tensor) -> Tensor:
        """Vectors, with gradients, for chunks that are padded on the right with -1."""
        mask = tokens >= 0
        inputs = {
            "input_ids": tokens.where(mask, self.tokenizer.pad_token_id or 0),
            "attention_mask": mask.long(),
        }
        if self.network.config.model_type == "longformer":
            inputs["global_attention_mask"] = torch.zeros_like(tokens)
            inputs["global_attention_mask"][:, 0] = 1
        hidden: Tensor = self.network(**inputs).last_hidden_state.float()  # chunks, tokens, width
        lengths = mask.sum(1)
        if self.config.pooling == "first":
            return hidden[:, 0]
        if self.config.pooling == "last":
            return hidden[torch.arange(len(tokens)), lengths - 1]
        return (hidden * mask[..., None]).sum(1) / lengths[:, None]

    def encode(self, chunks: Sequence[tuple[int, ...]]) -> NDArray[np.float16]:
        """Vectors that are the same to the last bit in any company.

        Matrix products round differently for different shapes. So a chunk's own length decides the
        shape of its batch, and a batch that is not full is filled up.
        """
        if self.config.precision == "int8":
            return np.array(self._quantised.encode(chunks, self.config.pooling), np.float16).reshape(-1, self.width)
        by_shape: dict[tuple[int, bool], list[int]] = defaultdict(list)
        for number, chunk in enumerate(chunks):
            length = self._padded_length(len(chunk))
            # A batch with no padding at all takes another attention kernel, so such chunks go apart.
            by_shape[length, length == len(chunk)].append(number)
        device = self.network.device
        batch_tokens = _CPU_BATCH_TOKENS if device.type == "cpu" else _GPU_BATCH_TOKENS
        vectors = np.empty((len(chunks), self.width), np.float16)
        self.network.eval()
        for (length, _), numbers in by_shape.items():
            rows = max(1, batch_tokens // length)
            for first in range(0, len(numbers), rows):
                batch = numbers[first : first + rows]
                tokens = np.full((rows, length), -1)
                for row, number in enumerate(batch):
                    tokens[row, : len(chunks[number])] = chunks[number]
                tokens[len(batch) :] = tokens[0]
                with (
                    torch.inference_mode(),
                    torch.autocast(device.type, torch.bfloat16, self.config.precision == "bfloat16"),
                ):
                    vectors[batch] = self.pool(torch.from_numpy(tokens).to(device))[: len(batch)].cpu().numpy()
        return vectors

    def _padded_length(self, tokens: int) -> int:
        step = max(4, 2 ** int(math.log2(tokens)) // 8)
        return min(math.ceil(tokens / step) * step, self.chunk_tokens)

    def _fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name, weights in sorted(self.network.state_dict().items()):
            if "pooler" not in name:  # unused, and random where a checkpoint has none
                flat = weights.detach().flatten()
                digest.update(flat[:: max(1, len(flat) // 4096)].float().cpu().numpy().tobytes())
        digest.update(repr(sorted(self.tokenizer.get_vocab().items())).encode())
        return digest.hexdigest()
