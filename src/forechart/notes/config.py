"""The settings that decide how note vectors are computed."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, model_validator

from forechart.errors import StudyError

ENCODER_FOLDER = "encoder"  # within a model folder

Pooling = Literal["mean", "first", "last", "max", "weighted_mean", "sum_over_sqrt_length"]


class EncoderConfig(BaseModel, frozen=True):
    """Identifies a text encoder and how it is run.

    A model stores this, so that it is never given vectors that were computed in another way.
    """

    source: str  # a Hugging Face model name, or a folder
    is_local: bool = False  # if so, a saved config names no folder: the model's folder has a copy of the encoder
    revision: str | None = None
    weights: str | None = None  # a fingerprint of the weights and the tokenizer
    chunk_tokens: int | None = None
    pooling: Pooling | None = None  # if None, the encoder's own is used, with its normalisation
    normalise: bool = False  # whether each vector is scaled to length 1
    prompt: str | None = None  # the text before each chunk; if None, the encoder's own
    pools_prompt: bool = True
    precision: Literal["float32", "bfloat16", "int8"] | None = None  # if None, it is chosen when the encoder loads
    # Version 1, of format-1 models, has one int8 scale per chunk, and computes bfloat16 from float32 weights.
    version: Literal[1, 2] = 2

    @model_validator(mode="before")
    @classmethod
    def _read_format_1(cls, fields: Any) -> Any:
        """Complete a config that was saved before it had a version."""
        if isinstance(fields, dict) and fields.get("weights") and "version" not in fields:
            return {"version": 1, "prompt": "", **fields}
        return fields

    def with_source(self, source: str | None) -> Self:
        """Return a config that loads the same weights from another source, or this config if `source` is None."""
        return self.model_copy(update={"source": source, "revision": None}) if source else self

    def located(self, model_folder: Path, given: str | None) -> Self:
        """Return a saved config with the place to load from: the `given` one, or else the model's copy or the hub."""
        if given or not self.is_local:
            return self.with_source(given)
        if not (model_folder / ENCODER_FOLDER).is_dir():
            raise StudyError(
                f"The text encoder was too large to be copied into {model_folder}.",
                "Give its folder with --encoder, or with `encoder=` in Python.",
            )
        return self.with_source(str(model_folder / ENCODER_FOLDER))
